"""Turns a plan that gives rows into one that gives the same rows in blocks."""

from typing import Any

from ops.operators.columns import nesting
from ops.operators.columns.distributing import DistributeBlocksStage
from ops.operators.columns.selecting import SelectStage
from ops.operators.columns.shuffling import BlockShuffleStage
from ops.operators.columns.unbatching import UnbatchToBlocksStage
from ops.operators.distribute import Distribute
from ops.operators.flat_map import FlatMap
from ops.operators.indexed.operators import ByPosition
from ops.operators.partition import Shard
from ops.operators.shuffle import Shuffle
from ops.operators.slicing import Skip, Take
from ops.operators.sources.in_memory import RowNumbers
from ops.operators.unbatch import Unbatch
from ops.plan import ColumnSource, Op, StandIn
from ops.plan.compiler import MAKE_COLUMNS
from ops.runtime import PASSING, Holding, Scope, Stage


def on_columns(root: Op, enabled: frozenset[str] = frozenset()) -> Op | None:
    """The plan that gives the rows of `root` in blocks, if all its operators can."""
    ops, unvisited = [], [root]
    while unvisited:
        ops.append(op := unvisited.pop())
        if not _can_work_on_blocks(op, enabled):
            return None
        unvisited += _block_inputs(op)
    done: list[Op] = []
    for op in reversed(ops):
        inputs = tuple([done.pop() for _ in _block_inputs(op)][::-1]) or op.inputs
        done.append(OnColumns(op.label, inputs, (op.with_inputs(*inputs),)))
    return done[0]


def _block_inputs(op: Op) -> tuple[Op, ...]:
    """Those that are to give it blocks. `ByPosition` runs its inputs itself."""
    return () if op.makes_columns or isinstance(op, ByPosition) else op.inputs


def _can_work_on_blocks(op: Op, enabled: frozenset[str]) -> bool:
    if op.makes_columns:
        return op.properties.columns and MAKE_COLUMNS in enabled
    if not isinstance(op, ByPosition):
        return op.keeps_columns or isinstance(op, RowNumbers)
    # Rows of several sources would have to be merged one by one.
    while len(op.inputs) == 1:
        op = op.inputs[0]
    return op.properties.columns and not op.inputs


class OnColumns(StandIn):
    """Stands for an operator that takes and gives blocks."""

    runs = "in columns"

    @property
    def opens_inputs(self) -> bool:  # type: ignore[override]
        return self.parts[0].opens_inputs

    def why_rows(self) -> str | None:
        return self.parts[0].why_rows() if self.parts[0].makes_columns else None

    def lower(self, scope: Scope, *inputs: Stage) -> Stage:
        match op := self.parts[0]:
            case ColumnSource():
                stage = op.lower_to_blocks(scope)
            case FlatMap():
                stage = nesting.lower_to_blocks(op, scope, inputs[0])
            case Unbatch():
                stage = UnbatchToBlocksStage(scope, inputs[0], op)
            case Shuffle():
                stage = BlockShuffleStage(scope, inputs[0], op)
            case Take() | Skip() | Shard():
                stage = SelectStage(scope, inputs[0], op)
            case Distribute():
                stage = DistributeBlocksStage(scope, inputs[0], op)
            case _:  # `repeat` and `concatenate` pass on whatever they get.
                stage = op.lower(scope)
        return _CountRows(scope, stage)


class _CountRows(Stage):
    """Makes the statistics count rows, and not blocks."""

    passive = True

    def holding(self, supplier: Stage) -> Holding:
        return PASSING

    async def _pull(self, n: int) -> list[Any]:
        blocks = await self.upstream.pull(n)
        self.meter.elements += sum(map(len, blocks)) - len(blocks)
        return blocks
