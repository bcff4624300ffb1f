"""Blocking use: a thin bridge to a stream that runs on a private loop."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Generic, Self, TypeVar

from pipeline.private_loop import PrivateLoop, Request
from pipeline.stats import Stats
from pipeline.stream import Stream

T = TypeVar("T", covariant=True)
R = TypeVar("R")

_CHUNK_SECONDS = 0.005
"""The consumer's seconds for a chunk. It holds up no loop, and each chunk costs a hand-over."""

_NOTHING: Any = object()

_entered: dict[weakref.ref[BlockingStream[Any]], None] = {}
"""The streams that a forked child must disown. A `WeakSet` would run Python code as one is freed,
and an interrupt that comes in there is swallowed."""
_inherited: list[object] = []
"""What a forked child has of its parent's runs. Freeing it could run their clean-up here."""


class BlockingStream(Generic[T]):
    """An opened dataset for plain code, with the methods of `Stream`, blocking.

    Ctrl-C cancels the call that is waiting, and an interrupted read loses nothing. The stream
    belongs to the process that opened it: a forked child cannot use it, and does not close it.
    """

    def __init__(self, stream: Stream[T]) -> None:
        self._stream = stream
        self._ready = stream._ready
        stream._chunk_seconds = _CHUNK_SECONDS
        self._loop = PrivateLoop()
        self._lock = threading.RLock()  # It knows its owner, so a release can be tried blindly.
        self._read: Request[bool] | None = None
        """The read whose outcome has not been delivered, which an interrupt leaves here."""
        self._finalizer: weakref.finalize[Any, Any] | None = None
        self._open = self._forked = False

    def __enter__(self) -> Self:
        if self._finalizer is not None:
            raise RuntimeError("a stream runs only once; call open_sync() again for another run")
        self._stream._context = contextvars.copy_context()
        _entered[weakref.ref(self, _entered.pop)] = None
        try:
            # This also runs at exit, for a stream that is inside a suspended generator.
            self._finalizer = weakref.finalize(self, _shut_down, self._stream, self._loop)
            self._open = True
            self._loop.start()
            self._call(self._stream.__aenter__)
            return self
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._open = False
        if self._finalizer is not None and self._finalizer.alive:
            _shut_down(
                self._stream, self._loop, None if kind is GeneratorExit else error, kind is None
            )
            self._finalizer.detach()  # Only now, so that it makes up for an interrupted closing.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        ready, element, entered = self._ready, _NOTHING, False
        # Before the lock, which a reader that waits for this very caller would be holding.
        if not ready or threading.get_ident() == self._loop.thread_id:
            self._check_caller(reading=True)
        try:
            with self._lock:
                entered = True
                if not ready and not self._refill():
                    raise StopIteration
                # Not `pop`: an interrupt comes as a call returns, before its result is stored.
                element = ready[-1]
                del ready[-1]
        except BaseException:
            if element is not _NOTHING:
                ready.append(element)
            elif not entered:  # In Python 3.14, an interrupt can come just as `with` has the lock.
                with contextlib.suppress(RuntimeError):
                    self._lock.release()
            raise
        return element

    def finish(self, *, flush: bool = True) -> None:
        """As `Stream.finish`."""
        if not self._forked:  # A child inherits its parent's signal handlers.
            self._stream.finish(flush=flush)

    def stats(self) -> Stats:
        """As `Stream.stats`."""
        return self._stream.stats()

    def snapshot(self) -> bytes:
        """As `Stream.snapshot`."""
        return self._call(self._stream.snapshot)

    def save(self) -> None:
        """As `Stream.save`."""
        self._call(self._stream.save)

    def _call(self, method: Callable[[], Awaitable[R]]) -> R:
        self._check_caller(reading=False)
        self._loop.run(request := Request(method))
        return request.result()

    def _refill(self) -> bool:
        self._check_caller(reading=True)
        if (read := self._read) is not None:
            self._loop.run(read)
            # Only its error is still due. Its elements went to `_ready`, and may have been taken.
            if read.cancelled or read.error is None:
                read = None
        if read is None:
            read = self._read = Request(partial(self._stream._refill, threading.current_thread()))
            self._loop.run(read)
        try:
            return read.result()
        finally:
            if read.error is None:  # Or else an interrupt has come before it was raised.
                self._read = None

    def _check_caller(self, *, reading: bool) -> None:
        if self._forked:
            raise RuntimeError(
                "this stream or iterator was opened before a fork, and runs only in the parent. "
                "Open the dataset again in the child, with iter(dataset) or dataset.open_sync()."
            )
        if not self._open:
            raise RuntimeError("the stream is not open: use `with dataset.open_sync() as stream`")
        on_loop = threading.get_ident() == self._loop.thread_id
        if on_loop or (reading and self._loop.owns_this_thread()):
            raise RuntimeError(
                "a function of a pipeline cannot read or save that pipeline's own stream, as each "
                "would wait for the other. Do that in the code that opened the stream."
            )

    def _elements(self) -> Iterator[T]:
        """Open, read and close. The generator closes the stream when it is dropped."""
        ready = self._ready
        with self:
            while self._refill():
                while ready:
                    yield ready.pop()

    def _disown(self) -> None:
        """In a forked child, which has no thread of the run: leave the run to the parent."""
        if self._finalizer is not None and self._finalizer.detach():
            _inherited.append((self._stream, self._loop, self._ready[:]))
            self._ready.clear()
            self._forked = True


def _shut_down(
    stream: Stream[Any], loop: PrivateLoop, pending: Any = None, cleanly: bool = False
) -> None:
    loop.close(partial(_close, stream, pending, cleanly))


async def _close(stream: Stream[Any], pending: BaseException | None, cleanly: bool) -> None:
    if stream._opened:
        await stream._close(pending, cleanly=cleanly)


def _after_fork() -> None:
    for reference in list(_entered):
        if (stream := reference()) is not None:
            stream._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
