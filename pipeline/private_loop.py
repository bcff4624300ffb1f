"""An event loop in a thread of its own, which plain code can call even under Ctrl-C.

A `KeyboardInterrupt` can come between any two steps of the main thread. That leaves the lock of a
`Condition` held or a `Future` half set, and so also breaks anyio's portal and `Thread.start`.
Here a caller only sets attributes, wakes the loop and waits on a `SimpleQueue`. Each of these is
one step, and can be repeated.
"""

import _thread
import asyncio
import contextlib
import contextvars
import sys
import threading
from collections.abc import Awaitable, Callable
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from ops.runtime import Worker, post, resolve

R = TypeVar("R")

_SIGNAL_SECONDS = 0.1
"""A signal that comes just before a wait, or to another thread, does not end the wait. Its
handler runs after this long at most."""

_spent: list[object] = []
"""Closed loops and their threads, for the next such thread to free. That runs Python code, in
which the main thread would swallow an interrupt."""


class Request(Generic[R]):
    """One call of an async function, in the context of whoever made the request."""

    _result: R

    def __init__(self, function: Callable[[], Awaitable[R]]) -> None:
        self.started = self.done = self.cancelled = False
        self.withdrawn = False
        """Whether the caller was interrupted, and wants the call cancelled."""
        self.error: BaseException | None = None
        self.context = contextvars.copy_context()
        self.wakeups: SimpleQueue[None] = SimpleQueue()
        self._function = function
        self._cancellable: asyncio.Task[Any] | None = None

    def result(self) -> R:
        """What the call returned. Its error is raised once, and not kept."""
        if self.error is None:
            return self._result
        try:
            raise self.error
        finally:
            self.error = None  # Its traceback refers to this request.

    async def run(self) -> None:
        """Make the call. Nothing is raised, since `SystemExit` would end the loop."""
        self._cancellable = asyncio.current_task()
        try:
            if self.withdrawn:
                raise asyncio.CancelledError
            self._result = await self._function()
        except asyncio.CancelledError:
            self.cancelled = True
            self.error = RuntimeError("the stream is closed")
        except BaseException as error:
            self.error = error
        del self._function
        self._cancellable = None
        self.done = True
        self.wakeups.put(None)

    def cancel(self) -> None:
        """On the loop, cancel the call if it is running: once only, so that it can clean up."""
        if (task := self._cancellable) is not None:
            self._cancellable = None
            task.cancel()


class PrivateLoop:
    """Runs requests, each in a task, from `start` until `close`.

    Invariant: a caller changes an attribute and then looks at `_loop` or `_ended`, while the
    thread sets those and then looks at the attributes. So one of them sees what the other did.
    """

    def __init__(self) -> None:
        self.thread_id: int | None = None
        self._thread: threading.Thread | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._requests: dict[Request[Any], None] = {}
        self._tasks: dict[asyncio.Task[None], Request[Any]] = {}
        self._last: Request[None] | None = None
        self._last_is_awaited = False
        self._ended = False
        self._failure: BaseException | None = None

    def start(self) -> None:
        """Start the thread. If that fails, this or the first `run` raises."""
        self._thread = threading.Thread(target=self._main, name="aiodataset-loop", daemon=True)
        # `Thread.start` waits on an `Event`, so it is left to a thread that gets no signals.
        _thread.start_new_thread(self._start_thread, (self._thread,))

    def run(self, request: Request[Any]) -> None:
        """Wait until `request` is done. If that is interrupted, it is cancelled.

        It can then be waited for again, since it may have had its outcome already.
        """
        try:
            if not request.done:
                self._requests[request] = None
                self._wake()
            while not (request.done or self._ended):
                _wait(request.wakeups)
        except BaseException:
            if not request.done:
                request.withdrawn = True
                self._wake()
            raise
        if not request.done:
            raise self._failure or RuntimeError("the stream is closed")

    def close(self, last: Callable[[], Awaitable[None]]) -> None:
        """Call `last`, end the loop and wait for its thread. An interrupt only ends the wait."""
        wait = not (self.owns_this_thread() or sys.is_finalizing())
        try:
            if self._last is None:
                self._last_is_awaited = wait
                self._last = Request(last)
            self._wake()
        except BaseException:
            self._last = self._last or Request(last)
            self._wake()
            raise
        # Without a loop nothing has been run, and the thread, if there is one, ends by itself.
        if wait and self._loop is not None:
            while not self._ended:
                _wait(self._last.wakeups)
            if self._thread is not None:
                self._thread.join()
            if self._last.error is not None:
                self._last.result()

    def owns_this_thread(self) -> bool:
        """Whether the caller is on the loop, or in a thread that works for it."""
        if threading.get_ident() == self.thread_id:
            return True
        thread = threading.current_thread()
        return isinstance(thread, Worker) and thread.loop is self._loop

    def _wake(self) -> None:
        if self._loop is not None:
            post(self._loop, self._look)

    def _start_thread(self, thread: threading.Thread) -> None:
        try:
            thread.start()
        except BaseException as error:
            self._end(error)

    def _main(self) -> None:
        self.thread_id = threading.get_ident()
        _spent.clear()
        try:
            import anyio

            anyio.run(self._serve)
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)
        if self._last is not None and self._last.error is not None and not self._last_is_awaited:
            self._last.result()  # For `threading.excepthook`, as nobody else would see it.

    def _end(self, failure: BaseException | None) -> None:
        self.thread_id, self._failure = None, failure
        _spent.append((self._loop, self._thread))
        self._ended = True
        for request in [*self._requests.copy(), self._last]:
            if request is not None:
                request.wakeups.put(None)

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        self._closing: asyncio.Future[None] = loop.create_future()
        self._loop = loop
        self._look()
        await self._closing
        # An opening that was interrupted must not go on beside the closing.
        if cancelled := [task for task, request in self._tasks.items() if request.withdrawn]:
            await asyncio.wait(cancelled)
        if self._last is not None:
            await loop.create_task(self._last.run(), context=self._last.context)

    def _look(self) -> None:
        """Act on whatever callers have changed."""
        closing = self._last is not None
        for request in self._requests.copy():
            if request.done:
                del self._requests[request]
            elif not (request.started or closing):
                request.started = True
                task = asyncio.create_task(request.run(), context=request.context)
                self._tasks[task] = request
                task.add_done_callback(self._forget)
            elif request.withdrawn:
                request.cancel()
        if closing:
            resolve(self._closing)

    def _forget(self, task: asyncio.Task[None]) -> None:
        if (request := self._tasks.pop(task)).done:
            self._requests.pop(request, None)


def _wait(wakeups: SimpleQueue[None]) -> None:
    with contextlib.suppress(Empty):
        wakeups.get(timeout=_SIGNAL_SECONDS)
