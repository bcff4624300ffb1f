"""The base of the stages that turn chunks into chunks with plain code of our own."""

import math
from abc import abstractmethod
from time import perf_counter
from typing import Any, ClassVar, Generic, TypeVar

from ops.runtime.failure import Failure
from ops.runtime.holding import Holding
from ops.runtime.scope import Scope
from ops.runtime.stage import Stage

T = TypeVar("T")
OpT = TypeVar("OpT")


class ChunkStage(Stage, Generic[OpT]):
    """Absorbs its input a chunk at a time, and is flushed at the end.

    A failure upstream passes through, and leaves what has been gathered in place.
    """

    saved: ClassVar[tuple[str, ...]] = ("out",)
    buffers = saved

    def __init__(self, scope: Scope, upstream: Stage, op: OpT) -> None:
        super().__init__(scope, upstream)
        self.op = op
        self.out: list[Any] = []
        self.setup()

    def setup(self) -> None:
        """Give the stage's own attributes their first values."""

    @abstractmethod
    def absorb(self, chunk: list[Any]) -> list[Any]:
        """The output that `chunk` completes."""

    def flush(self, n: int) -> list[Any]:
        """More output, after the input has ended. It is asked until it has none."""
        return []

    def needs(self, n: int) -> int:
        """How many more inputs are certain to be needed for `n` outputs."""
        return n

    def failed(self) -> None:
        """Take note of a failure in the input."""

    def held(self) -> float:
        """How many elements have come since the oldest that is in no output yet, counting that.

        One that has nothing to flush is taken to hold nothing.
        """
        return 0 if type(self).flush is ChunkStage.flush else math.inf

    def holding(self, supplier: Stage) -> Holding:
        return Holding(self.held(), len(self.out))

    async def _pull(self, n: int) -> list[Any]:
        while not self.out:
            try:
                chunk = await self.upstream.pull(max(1, self.needs(n)))
            except Failure:
                self.failed()
                raise
            if not (chunk or self.may_flush()):
                break
            start, ended = perf_counter(), not chunk
            self.out = self.flush(n) if ended else self.absorb(chunk)
            self.meter.add_work(perf_counter() - start)
            if ended:
                # Flushing may take long, and needs no thread of theirs.
                if not (self.run.finishing or self.run.keeps_ended_inputs):
                    self.upstream.stop()
                break
        return take_first(self.out, n)


def take_first(elements: list[T], n: int) -> list[T]:
    """Remove up to `n` elements from the start of a list, and return them."""
    first = elements[:n]
    del elements[:n]
    return first
