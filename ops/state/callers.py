"""The two ways to wait for an actor: as a task, or as a thread.

An actor's methods are written once, as coroutines that wait only through a `Caller`.
`ThreadCaller` blocks where `TaskCaller` suspends, so with it the same coroutine runs to its end
in one step, and needs no event loop.
"""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol, TypeVar

from ops.state.mailbox import Cost, Mailbox
from ops.state.reply import Reply

T = TypeVar("T")


class Send(Protocol):
    """Sends a message to the mailbox, and gives its result."""

    def __call__(self, cost: Cost, apply: Callable[..., T], /, *args: Any) -> Awaitable[T]: ...


class Caller(Protocol):
    """All that a method may wait for."""

    blocks: bool

    @property
    def read(self) -> Send:
        """For a message that does no harm if it is broken off."""

    @property
    def write(self) -> Send:
        """For a message that must not be broken off."""

    async def wait(self, reply: Reply[Any]) -> None:
        """Return once `reply` is done."""

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function, sync or async, that may be slow or a user's. No loop is held up."""

    def spawn(self, work: Coroutine[Any, Any, None], done: Callable[[], None]) -> None:
        """Start `work`, to go on even if the caller leaves. Call `done` however it ends."""


class TaskCaller:
    """Waits on the running event loop."""

    blocks = False

    def __init__(self, mailbox: Mailbox) -> None:
        self.read = self.write = mailbox.send
        self._tasks: set[asyncio.Task[None]] = set()

    async def wait(self, reply: Reply[Any]) -> None:
        await reply.wait()

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*args)
        reply: Reply[Any] = Reply()

        def errand() -> None:
            reply.compute(function, *args)
            reply.announce()

        _Errand(errand).start()
        await reply.wait()
        result = reply.take()
        return await result if inspect.isawaitable(result) else result

    def spawn(self, work: Coroutine[Any, Any, None], done: Callable[[], None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # The loop itself holds a task only weakly.
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: done())


class ThreadCaller:
    """Blocks the calling thread."""

    blocks = True

    def __init__(self, mailbox: Mailbox, reads_write: bool) -> None:
        self._mailbox = mailbox
        self._reads_write = reads_write

    async def read(self, cost: Cost, apply: Callable[..., T], /, *args: Any) -> T:
        if self._reads_write:
            return await self.write(cost, apply, *args)
        return self._mailbox.call(cost, apply, *args, here=True)

    async def write(self, cost: Cost, apply: Callable[..., T], /, *args: Any) -> T:
        # Signal handlers run on the main thread. One that raises, as Ctrl-C's does, would
        # leave a write there half done.
        here = threading.current_thread() is not threading.main_thread()
        return self._mailbox.call(cost, apply, *args, here=here)

    async def wait(self, reply: Reply[Any]) -> None:
        reply.block()

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        result = function(*args)
        return asyncio.run(_awaited(result)) if inspect.isawaitable(result) else result

    def spawn(self, work: Coroutine[Any, Any, None], done: Callable[[], None]) -> None:
        def errand() -> None:
            try:
                complete(work)
            finally:
                done()

        _Errand(errand).start()


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that waits only through a `ThreadCaller`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking call was suspended")


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable


class _Errand(threading.Thread):
    """A thread for one call, in the context of whoever asked for it."""

    busy = True

    def __init__(self, errand: Callable[[], None]) -> None:
        run = contextvars.copy_context().run
        super().__init__(target=run, args=[errand], name="aiodataset-errand", daemon=True)
