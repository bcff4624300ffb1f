"""Blocking use: a thin bridge to a stream that runs on a private loop."""

from __future__ import annotations

import asyncio
import contextvars
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from ops.runtime import Worker, compat, start_thread
from pipeline.stats import Stats
from pipeline.stream import Stream

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal

T = TypeVar("T", covariant=True)
R = TypeVar("R")

_CHUNK_SECONDS = 0.005
"""The consumer's seconds for a chunk. It holds up no loop, and each chunk costs a hand-over."""


class BlockingStream(Generic[T]):
    """An opened dataset for plain code, with the methods of `Stream`, blocking."""

    def __init__(self, stream: Stream[T]) -> None:
        self._stream = stream
        self._ready = stream._ready
        stream._chunk_seconds = _CHUNK_SECONDS
        self._portal: BlockingPortal | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        from anyio.from_thread import start_blocking_portal

        self._stream._context = contextvars.copy_context()
        loop = start_blocking_portal()
        self._portal = loop.__enter__()
        # This also runs at exit, which a portal inside a suspended generator would hang.
        self._finalizer: Any = weakref.finalize(self, _shut_down, self._stream, self._portal, loop)
        try:
            self._call(self._stream.__aenter__)
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._portal = None
        if registered := self._finalizer.detach():
            _, shut_down, arguments, _ = registered
            shut_down(*arguments, None if kind is GeneratorExit else error)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        with self._lock:
            if not self._ready and not self._call(self._stream._refill):
                raise StopIteration
            return self._ready.pop()

    def finish(self) -> None:
        """As `Stream.finish`."""
        self._stream.finish()

    def stats(self) -> Stats:
        """As `Stream.stats`."""
        return self._stream.stats()

    def snapshot(self) -> bytes:
        """As `Stream.snapshot`."""
        return self._call(self._stream.snapshot)

    def save(self) -> None:
        """As `Stream.save`."""
        self._call(self._stream.save)

    def _call(self, method: Callable[[], Coroutine[Any, Any, R]]) -> R:
        if self._portal is None:
            raise RuntimeError("the stream is not open: use `with dataset.open_sync() as stream`")
        return _run(self._portal, method)

    def _elements(self) -> Iterator[T]:
        """Open, read and close. The generator closes the stream when it is dropped."""
        ready = self._ready
        with self:
            while self._call(self._stream._refill):
                while ready:
                    yield ready.pop()


def _run(portal: BlockingPortal, method: Callable[..., Coroutine[Any, Any, R]], *args: object) -> R:
    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await method(*args), None
        except (Exception, SystemExit, KeyboardInterrupt) as error:  # These would end the loop.
            return None, error

    future = portal.start_task_soon(outcome)
    try:
        result, error = future.result()
    finally:
        future.cancel()  # After Ctrl-C. A cancelled read loses nothing.
    if error is not None:
        raise error
    return cast(R, result)


def _shut_down(stream: Stream[Any], portal: BlockingPortal, loop: Any, pending: Any = None) -> None:
    """Close the stream, and then leave the context manager of its private `loop`."""
    if stream._opened and _is_thread_of(stream._run.loop):
        # The cycle collector has dropped the stream here, on a thread that closing waits for.
        start_thread("aiodataset-closing", partial(_shut_down, stream, portal, loop))
        return
    try:
        if stream._opened:
            _run(portal, stream._close, pending)
    finally:
        loop.__exit__(None, None, None)


def _is_thread_of(loop: asyncio.AbstractEventLoop) -> bool:
    thread = threading.current_thread()
    return (thread.loop if isinstance(thread, Worker) else compat.running_loop()) is loop
