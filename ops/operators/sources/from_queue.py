"""`from_queue`."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Final

from ops.operators.sources.async_reading import AsyncIteratorStage
from ops.plan import Op, immutable_part, opaque, tuning
from ops.runtime import Scope, Stage


class _NoSentinel:
    def __repr__(self) -> str:
        return "<none>"


NO_SENTINEL: Final[object] = _NoSentinel()

_SHUT_DOWN = getattr(asyncio, "QueueShutDown", ())  # Since Python 3.13.


class FromQueue(Op):
    """Takes from a queue until `sentinel`, or until it is shut down."""

    queue: asyncio.Queue[Any] = opaque()
    sentinel: object = opaque()
    acknowledges: bool = tuning()

    holds_data = True

    def arguments(self) -> dict[str, Any]:
        return {"sentinel": immutable_part(self.sentinel)}

    def lower(self, scope: Scope) -> Stage:
        reader = AsyncIteratorStage(scope, self._items(), "live")
        if not self.acknowledges:
            return reader
        # Not at the top, so that a run with no such source loads none of it.
        from ops.operators.sources.queue_acks import QueueAcksStage

        return QueueAcksStage(scope, reader, self.queue)

    async def _items(self) -> AsyncIterator[Any]:
        queue, sentinel = self.queue, self.sentinel
        by_value = isinstance(sentinel, str | bytes | int | float)
        while True:
            try:
                item = await queue.get()
            except _SHUT_DOWN:
                return
            if item is sentinel or (by_value and type(item) is type(sentinel) and item == sentinel):
                queue.task_done()
                return
            if not self.acknowledges:
                queue.task_done()
            yield item
