"""The iterator of `async for x in dataset`, which no `async with` closes."""

import asyncio
import weakref
from typing import Any, TypeVar

from ops.runtime import on_loop
from pipeline.stream import Reading, Stream

T = TypeVar("T", covariant=True)

_closing: set[asyncio.Task[None]] = set()


class BareIterator(Reading[T]):
    """What `async for x in dataset` reads: a stream that closes itself.

    It closes at the end, when an error or a cancellation passes through it, or when it is
    dropped. No task refers to it, so that takes no help from the cycle collector.
    """

    def __init__(self, stream: Stream[T]) -> None:
        self._stream = stream
        self._ready = stream._ready
        self._closed = False
        self._finalizer = weakref.finalize(self, _abandon, stream)

    async def aclose(self) -> None:
        """Stop the pipeline, and wait until it has."""
        await self._close(None)

    async def _refill(self) -> bool:
        if self._closed:
            return False
        try:
            if not self._stream._opened:
                await self._stream.__aenter__()
            if await self._stream._refill():
                return True
        except GeneratorExit:
            raise
        except BaseException as error:
            await self._close(error)
            raise
        await self._close(None)
        return False

    async def _close(self, pending: BaseException | None) -> None:
        self._closed = True
        if self._finalizer.detach() and self._stream._opened:
            await self._stream._close(pending)


def _abandon(stream: Stream[Any]) -> None:
    if not stream._opened:
        return
    loop = stream._run.loop

    def close_in_background() -> None:
        stream._stop()
        task = loop.create_task(stream._close(None), name="aiodataset: closing")
        _closing.add(task)
        task.add_done_callback(_closing.discard)

    if loop.is_closed():
        stream._run.threads.retire()
    else:
        on_loop(loop, close_in_background)
