"""Sources over an object that outlives the run: an iterable, an iterator or a queue."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Final

from ops.operators.async_iterators import AsyncIteratorSource
from ops.operators.containers import Broken
from ops.operators.inner import read
from ops.runtime.run import Scope
from ops.runtime.stage import Source, Stage


class _NoSentinel:
    def __repr__(self) -> str:
        return "<none>"


NO_SENTINEL: Final[object] = _NoSentinel()

_SHUT_DOWN = getattr(asyncio, "QueueShutDown", ())  # Since Python 3.13.


def iterable_source(iterable: Any, executor: str, resume: str | None) -> Source:
    """Reads `iterable` in each run, or just in the first if it is an iterator."""
    streams = sys.modules.get("anyio.streams.memory")
    if streams is not None and isinstance(iterable, streams.MemoryObjectReceiveStream):
        # Like a queue, it stays open: what the run did not take is still there for its owner.
        return lambda scope: AsyncIteratorSource(scope, _receive(iterable.__anext__), "live")

    once = isinstance(iterable, Iterator | AsyncIterator) and resume != "live"
    used = False

    def build(scope: Scope) -> Stage[Any]:
        nonlocal used
        finished = getattr(iterable, "gi_frame", getattr(iterable, "ag_frame", True)) is None
        rewinds = scope.run.restored and hasattr(iterable, "load_state_dict")
        if finished or (once and used and not rewinds):
            return Broken(
                scope,
                RuntimeError(
                    f"this {type(iterable).__name__} is an iterator, and has been used up. To run "
                    "a dataset again, or to repeat it, use from_generator(function) or a list."
                ),
            )
        used = True
        return read(scope, iterable, executor, resume)

    return build


async def _receive(receive: Callable[[], Awaitable[Any]]) -> AsyncIterator[Any]:
    while True:
        try:
            item = await receive()
        except StopAsyncIteration:
            return
        yield item


def queue_source(queue: asyncio.Queue[Any], sentinel: object) -> Source:
    """Takes from `queue` until `sentinel` or its shutdown."""

    async def items() -> AsyncIterator[Any]:
        while True:
            try:
                item = await queue.get()
            except _SHUT_DOWN:
                return
            queue.task_done()
            if item is sentinel or (by_value and type(item) is type(sentinel) and item == sentinel):
                return
            yield item

    by_value = isinstance(sentinel, str | bytes | int | float)
    return lambda scope: AsyncIteratorSource(scope, items(), "live")
