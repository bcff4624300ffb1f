"""One input of the fan-in scheduler."""

import asyncio
from functools import cached_property
from typing import NamedTuple

from ops.operators.inner_datasets import InnerStage
from ops.runtime import ChunkSizer, ReadAhead, Signal
from ops.runtime.read_ahead import MAX_TUNED_CAPACITY


class Common(NamedTuple):
    """What all the inputs of one stage have in common."""

    capacity: int
    min_tuned: int
    """The capacity from which a tuned buffer starts."""
    changed: Signal | None
    """One for all, if the consumer takes from whichever is ready."""
    room_for_inputs: Signal
    permits: asyncio.Semaphore | None


class Input(ReadAhead):
    """One open inner dataset, with its buffer."""

    def __init__(self, inner: InnerStage, common: Common, fits: int) -> None:
        capacity, self._min_tuned, changed, self._room_for_inputs, self._permits = common
        super().__init__(inner.scope, inner, capacity, changed)
        self.inner = inner
        self.fits = fits

    @cached_property
    def _sizer(self) -> ChunkSizer:
        return ChunkSizer(self.run.loop)

    def start(self) -> None:
        if self._permits is None and not self.started:
            self.inner.may_write_to(self, self._room)
        super().start()

    def fill_or_start(self) -> None:
        """Take in a small file at once, with no task and no reader; or else begin to read ahead."""
        most = MAX_TUNED_CAPACITY if self._tuner else self._capacity
        if self.run.finishing or (elements := self.inner.take_all(most)) is None:
            return self.start()
        self.items += elements
        self.ended = self.started = True
        return self.changed.notify()

    def is_paused_and_empty(self) -> bool:
        """Whether it has paused, and has nothing left to give. It then keeps its slot."""
        return self.ended and not (self.items or self.failure or self.inner.stopped)

    def is_used_up(self) -> bool:
        """Whether all its elements have been taken, and it only waits to give up its slot."""
        return self.ended and self.inner.stopped and not (self.items or self.failure)

    def can_take_turn(self) -> bool:
        """Whether it has an element or a failure, or has ended and can give up its slot."""
        return self.ready() and not self.is_paused_and_empty()

    async def fetch(self, n: int) -> int:
        if self._permits is None:
            count = await super().fetch(n)
        else:
            # The permit is kept until all that was asked for has come, since the input
            # goes on working for the rest after it has delivered a part.
            async with self._permits:
                count, n = 0, min(n, self._sizer.size)
                self._sizer.start()
                while count < n and (more := await super().fetch(n - count)):
                    count += more
                    self.changed.notify()
                self._sizer.stop(count)
        if self.ended:
            self._room_for_inputs.notify()
        return count
