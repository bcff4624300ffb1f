"""`flat_map` and the interleaves on blocks.

Their usual stages decide the order, and so the places of errors too. But an inner dataset that is
a table's reader gives them no rows. For each row of a block it gives the same *placeholder*. An
input's elements stay in order, so wherever one comes out, it stands for the block's next row.
"""

from functools import cached_property
from typing import Any

import numpy as np

from ops.elements.block import Block
from ops.operators.fan_in import FanInStage, Schedule
from ops.operators.fan_in_input import Input
from ops.operators.flat_map import FlatMap
from ops.operators.inner_datasets import InnerStage, OpenStep
from ops.operators.interleave import Interleave
from ops.plan import ColumnSource, InnerDataset, Op, Plan, StandIn
from ops.runtime import NOTHING, Holding, Scope, Snapshot, Stage, State, estimate_bytes

_LEAST_CAPACITY = 2048
"""Where an input's tuned buffer starts. Each pull has a fixed cost, which many rows must share."""
_ROWS_AT_A_TIME = 256


def lower_to_blocks(op: FlatMap, scope: Scope, upstream: Stage) -> Stage:
    """The stage that gives the elements of `op` in blocks, whatever its inner datasets are."""
    within = scope._replace(bindings={**scope.bindings, op.step: _with_placeholders})
    if isinstance(op, Interleave):
        return _CollectStage(scope, op.lower(within, upstream, local=_FanInStage))
    return _CollectStage(scope, op.lower(within, upstream))


class _Placeholder:
    """Stands for each row of a block in turn."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._taken = 0

    @cached_property
    def nbytes(self) -> int:
        """The size of a row, by which a buffer limits itself."""
        return sum(map(estimate_bytes, self._block.arrays)) // len(self._block)

    def take(self, count: int) -> Block:
        self._taken += count
        return self._block[self._taken - count : self._taken]

    def rest(self) -> Block:
        return self._block[self._taken :]


def _with_placeholders(inner: InnerDataset) -> InnerDataset:
    """What to read in place of `inner`. Only a bare reader saves blocks as it would save rows."""
    match list(inner._operators()):
        case [ColumnSource(keeps_columns=True) as reader]:
            return _Table(reader)
    return inner


class _Table(InnerDataset):
    def __init__(self, reader: Op) -> None:
        self._plan = Plan(_ReadPlaceholders(reader.label, (), (reader,)))

    def _build_inner(self, scope: Scope) -> Stage:
        return self._plan.build_inner(scope)


class _ReadPlaceholders(StandIn):
    def lower(self, scope: Scope) -> Stage:
        [reader] = self.parts
        assert isinstance(reader, ColumnSource)
        return _PlaceholderStage(scope, reader.lower_to_blocks(scope))


class _PlaceholderStage(Stage):
    """A checkpoint holds just its reader, as if that gave rows."""

    passive = True

    async def _pull(self, n: int) -> list[Any]:
        blocks = await self.upstream.pull(n)
        return [_Placeholder(blocks[0])] * len(blocks[0]) if blocks else []

    def save(self, snapshot: Snapshot) -> State:
        return self.upstream.save(snapshot)

    async def _restore(self, state: State) -> None:
        await self.upstream.restore(state)


class _FanInStage(FanInStage):
    def __init__(self, scope: Scope, upstream: Stage, step: OpenStep, schedule: Schedule) -> None:
        super().__init__(scope, upstream, step, schedule._replace(min_capacity=_LEAST_CAPACITY))

    def _add(self, inner: InnerStage) -> Input:
        self.inputs.append(added := _Input(inner, self._common, self._fits))
        return added


class _Input(Input):
    """Saves the rows of its placeholders as blocks: to make them here would hold the loop."""

    def save(self, snapshot: Snapshot) -> State:
        state = super().save(snapshot)
        if self.items and type(self.items[-1]) is _Placeholder:
            # Only a resumed input has rows too, and those come first.
            rows = [each for each in self.items if type(each) is not _Placeholder]
            placeholders = dict.fromkeys(self.items[len(rows) :])
            state |= {"ready": rows, "blocks": [each.rest().plain() for each in placeholders]}
        return state


class _CollectStage(Stage):
    """Makes a block of each chunk."""

    def holding(self, supplier: Stage) -> Holding:
        return NOTHING

    async def _pull(self, n: int) -> list[Any]:
        chunk = await self.upstream.pull(n)
        return [_block_of(chunk)] if chunk else []

    async def _restore(self, state: State) -> None:
        # The inputs get rows, since they may now be those of another executor.
        nested = state["inputs"][0] or {}
        for _, saved in filter(None, [*nested.get("slots", ()), *nested.get("line", ())]):
            for plain in (saved or {}).pop("blocks", ()):
                await self._add_rows(saved["ready"], Block(*plain))
        await super()._restore(state)

    async def _add_rows(self, rows: list[Any], block: Block) -> None:
        for start in range(0, len(block), _ROWS_AT_A_TIME):
            if self.run.slicer.spent():
                await self.run.slicer.next_slice()
            rows += block[start : start + _ROWS_AT_A_TIME].rows()


def _block_of(chunk: list[Any]) -> Block:
    """The rows that a chunk has, or that its placeholders stand for."""
    kinds = set(map(type, chunk))
    if _Placeholder not in kinds:
        return Block.of_rows(chunk, ())
    owners = chunk
    if len(kinds) > 1:  # The rows have no owner.
        owners = [each if type(each) is _Placeholder else None for each in chunk]
    if owners[0] is owners[-1] and owners.count(owners[0]) == len(owners):
        return _Placeholder.take(owners[0], len(owners))
    identities = np.fromiter(map(id, owners), np.uintp, len(owners))
    order = identities.argsort(kind="stable")
    parts = [
        Block.of_rows([chunk[place] for place in places], ())
        if (owner := owners[places[0]]) is None
        else owner.take(len(places))
        for places in np.split(order, np.flatnonzero(np.diff(identities[order])) + 1)
    ]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return Block.join(parts)[places]
