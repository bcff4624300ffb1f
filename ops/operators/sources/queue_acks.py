"""Calls `task_done` for the items of a `from_queue` once they are done."""

import asyncio
from typing import Any

from ops.acks.tracker import AcknowledgingStage
from ops.runtime import Scope, Stage, State


class QueueAcksStage(AcknowledgingStage):
    """A queue delivers nothing twice, so a checkpoint holds its items as any others."""

    def __init__(self, scope: Scope, reader: Stage, queue: asyncio.Queue[Any]) -> None:
        super().__init__(scope, reader)
        self._queue = queue
        self._acknowledged = 0

    @property
    def acknowledged(self) -> int:
        return self._acknowledged

    async def _pull(self, n: int) -> list[Any]:
        self.track()
        chunk = await self.upstream.pull(n)
        self.taken += len(chunk)
        self.ended = not (chunk or self.is_paused())
        return chunk

    def acknowledge(self, position: int) -> None:
        while self._acknowledged < position:
            self._acknowledged += 1
            self._queue.task_done()

    async def _restore(self, state: State) -> None:
        await super()._restore(state)
        self._acknowledged = self.upstream.buffered  # An earlier run took those from its queue.
