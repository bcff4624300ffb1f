"""Turns a plan that gives rows into one that gives the same rows in blocks."""

from typing import Any

from ops.operators.columns.distributing import DistributeBlocksStage
from ops.operators.columns.selecting import SelectStage
from ops.operators.columns.shuffling import BlockShuffleStage
from ops.operators.distribute import Distribute
from ops.operators.indexed.operators import ByPosition
from ops.operators.partition import Shard
from ops.operators.shuffle import Shuffle
from ops.operators.slicing import Skip, Take
from ops.operators.sources.in_memory import RowNumbers
from ops.plan import ColumnSource, Op, StandIn
from ops.runtime import Scope, Stage


def on_columns(root: Op) -> Op | None:
    """The plan that gives the rows of `root` in blocks, if all its operators can."""
    ops = list(root.walk())
    if not all(map(_can_work_on_blocks, ops)):
        return None
    done: list[Op] = []
    for op in ops:
        inputs = tuple([done.pop() for _ in op.inputs][::-1])
        inputs = op.inputs if isinstance(op, ByPosition) else inputs  # It runs those itself.
        done.append(OnColumns(op.label, inputs, (op.with_inputs(*inputs),)))
    return done[0]


def _can_work_on_blocks(op: Op) -> bool:
    if not isinstance(op, ByPosition):
        return op.keeps_columns or isinstance(op, RowNumbers)
    # Rows of several sources would have to be merged one by one.
    while len(op.inputs) == 1 and not isinstance(op.inputs[0], ByPosition):
        op = op.inputs[0]
    return op.properties.columns and len(op.inputs) < 2


class OnColumns(StandIn):
    """Stands for an operator that takes and gives blocks."""

    runs = "in columns"

    @property
    def opens_inputs(self) -> bool:  # type: ignore[override]
        return self.parts[0].opens_inputs

    def why_rows(self) -> None:
        return None

    def lower(self, scope: Scope, *inputs: Stage) -> Stage:
        match op := self.parts[0]:
            case ColumnSource():
                stage = op.lower_to_blocks(scope)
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

    async def _pull(self, n: int) -> list[Any]:
        blocks = await self.upstream.pull(n)
        self.meter.elements += sum(map(len, blocks)) - len(blocks)
        return blocks
