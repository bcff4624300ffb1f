"""`take`, `skip` and `enumerate`: the operators that go by an element's position."""

from itertools import count
from typing import Any, ClassVar, TypeVar

import numpy as np

from ops.elements import Spec
from ops.operators.indexed.operators import Picking
from ops.plan import INFINITE, UNKNOWN, Op, Picker, Properties, Stride
from ops.runtime import PASSING, ChunkStage, Holding, Scope, Stage

OpT = TypeVar("OpT", bound=Op)

INTEGER = Spec((), np.int64)
_ALL = 2**63


class Take(Picking):
    """Keeps the first `count` elements, or with -1 all."""

    count: int

    def derive(self, given: Properties) -> Properties:
        if self.count < 0 or given.cardinality == UNKNOWN:
            return given
        endless = given.cardinality == INFINITE
        return given.with_count(self.count if endless else min(self.count, given.cardinality))

    def picker(self, scope: Scope, length: int) -> Picker:
        return Stride(range(length)[: None if self.count < 0 else self.count])

    def input_scope(self, scope: Scope) -> Scope:
        return super().input_scope(scope)._replace(on_demand=scope.on_demand or self.count >= 0)

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _TakeStage(scope, upstream, _ALL if self.count < 0 else self.count)


class _TakeStage(Stage):
    """Stops its input as soon as the last element is out."""

    passive = True
    saved = ("_left",)

    def __init__(self, scope: Scope, upstream: Stage, count: int) -> None:
        super().__init__(scope, upstream)
        self._left = count

    def holding(self, supplier: Stage) -> Holding:
        return PASSING

    async def _pull(self, n: int) -> list[Any]:
        if not self._left:
            await self.upstream.close()
            return []
        chunk = await self.upstream.pull(min(n, self._left))
        self._left -= len(chunk)
        if not self._left:
            self.upstream.stop()
        return chunk


class Skip(Picking):
    """Drops the first `count` elements, or with -1 all."""

    count: int

    def derive(self, given: Properties) -> Properties:
        if self.count < 0:
            return given.with_count(0)
        return given.recounted(lambda n: max(0, n - self.count))

    def picker(self, scope: Scope, length: int) -> Picker:
        return Stride(range(0 if self.count < 0 else length)[self.count :])

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        if self.count < 0:
            return _TakeStage(scope, upstream, 0)
        return _SkipStage(scope, upstream, self)


class _SkipStage(ChunkStage[Skip]):
    passive = True
    saved = ("out", "_left")

    def setup(self) -> None:
        self._left = self.op.count

    def needs(self, n: int) -> int:
        return self._left + n

    def absorb(self, chunk: list[Any]) -> list[Any]:
        skipped = min(self._left, len(chunk))
        self._left -= skipped
        del chunk[:skipped]
        return chunk


class CountingStage(ChunkStage[OpT]):
    """Keeps count of positions. A failed element uses one, so that it moves no other."""

    saved: ClassVar[tuple[str, ...]] = ("out", "position")

    def __init__(
        self, scope: Scope, upstream: Stage, op: OpT, start: int = 0, step: int = 1
    ) -> None:
        super().__init__(scope, upstream, op)
        self.position = start
        self.step = step

    def failed(self) -> None:
        self.position += self.step

    def advance(self, chunk: list[Any]) -> int:
        """Return the position of the chunk's first element, and move past its last."""
        self.position += len(chunk) * self.step
        return self.position - len(chunk) * self.step


class Enumerate(Op):
    """Gives `(position, element)`."""

    start: int

    one_to_one = True

    def derive(self, given: Properties) -> Properties:
        return given.with_spec((INTEGER, given.spec))

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return EnumerateStage(scope, upstream, self, self.start)


class EnumerateStage(CountingStage[Op]):
    def absorb(self, chunk: list[Any]) -> list[Any]:
        return list(zip(count(self.advance(chunk), self.step), chunk, strict=False))
