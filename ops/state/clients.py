"""The two ways to talk to an actor: from a task, or from a thread that blocks.

An actor's methods are written once, as coroutines that wait only through a `Client`.
`BlockingClient` blocks wherever `AsyncClient` suspends. So with it, the same coroutine finishes
in its first step and needs no event loop, which is how `actor.sync` works.
"""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from ops.runtime.methods import awaited
from ops.runtime.threads import start_thread
from ops.state.mailbox import NOT_SENT, Cost, Mailbox
from ops.state.reply import Reply

T = TypeVar("T")


class AsyncClient:
    """Waits on the running event loop.

    `read` and `write` send a message, and give its result. They differ only in `BlockingClient`.
    `try_read` gives the result of a tiny message at once, or else `NOT_SENT`.
    """

    blocks = False

    def __init__(self, mailbox: Mailbox) -> None:
        self.read = self.write = mailbox.send
        self.try_read = mailbox.try_send
        self._tasks: set[asyncio.Task[None]] = set()

    async def wait(self, reply: Reply[Any]) -> None:
        """Return once `reply` is done."""
        await reply.wait()

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function, sync or async, that may be slow. A sync one runs in a new thread."""
        if inspect.iscoroutinefunction(function):
            return await function(*args)
        reply: Reply[Any] = Reply()
        _call_in_thread(partial(reply.compute, function, *args), reply.notify)
        await reply.wait()
        return await awaited(reply.take())

    def spawn(self, work: Coroutine[Any, Any, None], done: Callable[[], None]) -> None:
        """Start `work`, which goes on even if the caller leaves. Call `done` however it ends."""
        task = asyncio.Task(work)  # An eager task factory would run it before it is registered.
        self._tasks.add(task)  # The loop itself holds a task only weakly.
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: done())


class BlockingClient:
    """Has the methods of `AsyncClient`, but they block the calling thread and never suspend."""

    blocks = True

    def __init__(self, mailbox: Mailbox, reads_mutate: bool) -> None:
        self._mailbox = mailbox
        self._reads_mutate = reads_mutate

    async def read(self, cost: Cost, apply: Callable[..., T], /, *args: Any) -> T:
        """Send a message that changes nothing, and so does no harm if it is interrupted."""
        if self._reads_mutate:
            return await self.write(cost, apply, *args)
        return self._mailbox.call(cost, apply, *args, inline=True)

    def try_read(self, apply: Callable[[Any], Any], argument: Any, /) -> Any:
        """Leave every message to `read`, which may block."""
        return NOT_SENT

    async def write(self, cost: Cost, apply: Callable[..., T], /, *args: Any) -> T:
        """Send a message that must not be interrupted."""
        # Signal handlers run on the main thread. One that raises, as Ctrl-C's does, would leave a
        # write there half done. So the main thread leaves its writes to the mailbox's thread.
        inline = threading.current_thread() is not threading.main_thread()
        return self._mailbox.call(cost, apply, *args, inline=inline)

    async def wait(self, reply: Reply[Any]) -> None:
        reply.block()

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        result = function(*args)
        return asyncio.run(_as_coroutine(result)) if inspect.isawaitable(result) else result

    def spawn(self, work: Coroutine[Any, Any, None], done: Callable[[], None]) -> None:
        _call_in_thread(partial(run_blocking, work), done)


Client = AsyncClient | BlockingClient


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that waits only through a `BlockingClient`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking call was suspended")


async def _as_coroutine(awaitable: Awaitable[T]) -> T:
    return await awaitable


def _call_in_thread(function: Callable[[], None], done: Callable[[], None]) -> None:
    """Call `function` in a new thread and a copy of this context, and `done` however it ends."""
    context = contextvars.copy_context()

    def job() -> None:
        try:
            context.run(function)
        finally:
            done()

    start_thread("aiodataset-call", job)
