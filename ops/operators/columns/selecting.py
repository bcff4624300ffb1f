"""`take`, `skip` and `shard` on blocks."""

from typing import Any, cast

from ops.operators.partition import Shard
from ops.plan import ENDLESS, Op, Stride
from ops.runtime import PASSING, Failure, Holding, Scope, Stage


class SelectStage(Stage):
    """Keeps the rows at the positions that the operator picks."""

    saved = ("_position",)

    def __init__(self, scope: Scope, upstream: Stage, op: Op) -> None:
        super().__init__(scope, upstream)
        self._picked = cast(Stride, op.picker(scope, ENDLESS))
        self._counts_failures = isinstance(op, Shard)
        self._position = 0

    def holding(self, supplier: Stage) -> Holding:
        return PASSING

    async def _pull(self, n: int) -> list[Any]:
        while not self._picked.ends_before(self._position):
            try:
                blocks = await self.upstream.pull(self._picked.span_of(n, self._position))
            except Failure:
                self._position += self._counts_failures
                raise
            if not blocks:
                return []
            kept = blocks[0][self._picked.seen_from(self._position)]
            self._position += len(blocks[0])
            if self._picked.ends_before(self._position):
                self.upstream.stop()
            if len(kept):
                return [kept]
        await self.upstream.close()
        return []
