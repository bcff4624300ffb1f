"""How a thread waits for the network: for several requests at once, or until its stream closes."""

import asyncio
import errno
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import aclosing, closing, suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar

from ops.runtime.threads import post, start_thread

T = TypeVar("T")
R = TypeVar("R")

REQUESTS_AT_ONCE = 16
REQUEST_BYTES = 8 * 2**20
"""How much of a remote file one request fetches, and the most of it that is held."""


def side_by_side(work: Callable[[T], R], tasks: Sequence[T], *, remote: bool) -> list[R]:
    """The result of each task, or the first error. If they are `remote`, several run at once."""
    waiting, results, errors = deque(enumerate(tasks)), dict[int, R](), dict[int, Exception]()

    def work_on() -> None:
        with suppress(IndexError):
            while not errors:
                number, task = waiting.popleft()
                try:
                    results[number] = work(task)
                except Exception as error:
                    errors[number] = error

    helpers = []
    try:
        with suppress(RuntimeError):  # Without more threads, it only takes longer.
            for _ in range(min(len(tasks), REQUESTS_AT_ONCE) - 1 if remote else 0):
                helpers.append(start_thread("aiodataset-request", work_on))
        work_on()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(tasks))]


class Waiter:
    """The waits of one thread. Any other thread can `stop` them, for good."""

    def __init__(self) -> None:
        self._stopped = False
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    def stop(self) -> None:
        self._stopped = True
        self._wake()

    def sleep(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        self._raise_if_stopped()
        while (left := deadline - monotonic()) > 0:
            with suppress(Empty):
                self._wakeups.get(timeout=left)
            self._raise_if_stopped()

    def run(self, loop: asyncio.AbstractEventLoop, job: Callable[[], Awaitable[T]]) -> T:
        """The result of a coroutine, which runs on the loop of another thread."""

        async def result() -> AsyncGenerator[T]:
            yield await job()

        with closing(self.iterate(loop, result())) as results:
            return next(results)

    def iterate(self, loop: asyncio.AbstractEventLoop, items: AsyncGenerator[T]) -> Generator[T]:
        """The items of a generator that runs on the loop of another thread, a request ahead.

        It has to run ahead, since aiohttp drops what it has buffered when a connection breaks.
        """
        buffer = _Buffer(self._wake)
        filling = asyncio.run_coroutine_threadsafe(buffer.fill(items), loop)
        try:
            while True:
                self._raise_if_stopped()
                if not buffer.items:
                    self._wakeups.get()
                elif (item := buffer.take(loop)) is _END:
                    return
                elif isinstance(item, Exception):
                    raise item
                else:
                    yield item
        finally:
            filling.cancel()

    def _wake(self) -> None:
        if self._wakeups.empty():  # One wake-up serves all that has happened by then.
            self._wakeups.put(None)

    def _raise_if_stopped(self) -> None:
        if self._stopped:
            raise OSError(errno.ECANCELED, "The stream was closed")


_END = object()


class _Buffer:
    """Items on their way from a loop to a thread. Each side writes only its own count."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.items: deque[Any] = deque()
        self._wake = wake
        self._bytes_put = self._bytes_taken = 0
        self._room: asyncio.Event | None = None

    async def fill(self, items: AsyncGenerator[Any]) -> None:
        last: object = _END
        try:
            async with aclosing(items):
                async for item in items:
                    self._bytes_put += len(item) if type(item) is bytes else 0
                    self.items.append(item)
                    self._wake()
                    await self._wait_for_room()
        except Exception as error:
            last = error
        except BaseException:
            last = ConnectionAbortedError(errno.ECONNABORTED, "The request was cancelled")
            raise
        finally:
            self.items.append(last)
            self._wake()

    async def _wait_for_room(self) -> None:
        while self._is_full():
            # This offers the event and then counts again; `take` counts and then looks for the
            # event. So at least one of the two sees what the other did.
            self._room = asyncio.Event()
            if self._is_full():
                await self._room.wait()
            self._room = None

    def _is_full(self) -> bool:
        return self._bytes_put - self._bytes_taken > REQUEST_BYTES

    def take(self, loop: asyncio.AbstractEventLoop) -> Any:
        item = self.items.popleft()
        self._bytes_taken += len(item) if type(item) is bytes else 0
        if (room := self._room) is not None:
            post(loop, room.set)
        return item
