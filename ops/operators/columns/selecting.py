"""`take`, `skip`, `shard` and the grouping for `batch`, on blocks."""

from typing import Any, cast

from ops.elements.block import Block
from ops.operators.partition import Shard
from ops.plan import ENDLESS, Op, Stride
from ops.runtime import ChunkStage, Failure, Scope, Snapshot, Stage, State

_GROUPS_AT_A_TIME = 8


class SelectStage(Stage):
    """Keeps the rows at the positions that the operator picks."""

    saved = ("_position",)

    def __init__(self, scope: Scope, upstream: Stage, op: Op) -> None:
        super().__init__(scope, upstream)
        self._picked = cast(Stride, op.picker(scope, ENDLESS))
        self._counts_failures = isinstance(op, Shard)
        self._position = 0

    async def _pull(self, n: int) -> list[Any]:
        while not self._picked.ends_before(self._position):
            try:
                blocks = await self.upstream.pull(1)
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


class GroupStage(ChunkStage[Any]):
    """Gives each batch's rows as a list of blocks, in their `plain` form."""

    buffers = ()

    def setup(self) -> None:
        self._size: int = self.op.batch_size
        self._held: list[Block] = []
        self._rest: list[Block] = []
        """What has been pulled and not yet grouped. A block may be enough for many small groups."""

    @property
    def buffered(self) -> int:
        return sum(map(len, self._held + self._rest)) + len(self.out) * self._size

    async def _pull(self, n: int) -> list[Any]:
        while self._rest and not self.out:
            self.out = self.absorb([self._rest.pop()])
        return await super()._pull(n)

    def needs(self, n: int) -> int:
        return 1

    def absorb(self, chunk: list[Block]) -> list[Any]:
        [block] = chunk
        groups: list[Any] = []
        missing = self._size - sum(map(len, self._held))
        while len(block) >= missing and len(groups) < _GROUPS_AT_A_TIME:
            self._held.append(block[:missing])
            groups += self._close_group()
            block, missing = block[missing:], self._size
        if len(block):
            (self._held if len(block) < missing else self._rest).append(block)
        return groups

    def flush(self, n: int) -> list[Any]:
        return self._close_group() if self._held and not self.op.drop_remainder else []

    def _close_group(self) -> list[Any]:
        held, self._held = self._held, []
        return [[block.plain() for block in held]]

    def on_stop(self) -> None:
        self._held, self._rest = [], []

    def save(self, snapshot: Snapshot) -> State:
        blocks = [block.plain() for block in self._held + self._rest]
        return super().save(snapshot) | {"blocks": blocks}

    async def _restore(self, state: State) -> None:
        await super()._restore(state)
        if blocks := [Block(*plain) for plain in state["blocks"]]:
            self._rest = [Block.join(blocks)]
