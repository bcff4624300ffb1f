"""Blocking use: a thin bridge to a stream that runs on a private loop."""

from __future__ import annotations

import asyncio
import contextvars
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from ops.runtime import compat
from ops.runtime.placement import about_to_block
from ops.runtime.threads import Worker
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
        private_loop = start_blocking_portal()
        self._portal = private_loop.__enter__()
        # This also runs at exit, which a portal inside a suspended generator would hang.
        self._finalizer: weakref.finalize[..., Self] = weakref.finalize(
            self, _shut_down, self._stream, self._portal, private_loop
        )
        try:
            self._call(self._stream.__aenter__)
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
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
            element: T = self._ready.pop()
            return element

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

    about_to_block()
    future = portal.start_task_soon(outcome)
    try:
        result, error = future.result()
    finally:
        future.cancel()  # After Ctrl-C. A cancelled read loses nothing.
    if error is not None:
        raise error
    returned: R = result
    return returned


def _shut_down(
    stream: Stream[Any],
    portal: BlockingPortal,
    private_loop: AbstractContextManager[object],
    pending: BaseException | None = None,
) -> None:
    if stream._opened and _is_thread_of(stream._run.loop):
        # The cycle collector has dropped the stream here, on a thread that closing waits for.
        threading.Thread(
            target=_shut_down, args=(stream, portal, private_loop), daemon=True
        ).start()
        return
    try:
        if stream._opened:
            _run(portal, stream._close, pending)
    finally:
        private_loop.__exit__(None, None, None)


def _is_thread_of(loop: asyncio.AbstractEventLoop) -> bool:
    thread = threading.current_thread()
    return (thread.loop if isinstance(thread, Worker) else compat.running_loop()) is loop
