"""Turns a plan that gives rows into one that gives the same rows in blocks."""

from typing import Any

from ops.operators.columns.selecting import SelectStage
from ops.operators.columns.shuffling import BlockShuffleStage
from ops.operators.partition import Shard
from ops.operators.shuffle import Shuffle
from ops.operators.slicing import Skip, Take
from ops.operators.sources.in_memory import RowNumbers
from ops.plan import ColumnSource, Op, Properties, opaque
from ops.runtime import Determinism, Label, Scope, Stage


def on_columns(root: Op) -> Op | None:
    """The plan that gives the rows of `root` in blocks, if all its operators can."""
    if not all(op.keeps_columns or isinstance(op, RowNumbers) for op in root.walk()):
        return None
    done: list[Op] = []
    for op in root.walk():
        inputs = tuple([done.pop() for _ in op.inputs][::-1])
        done.append(OnColumns(op.label, inputs, (op.with_inputs(*inputs),)))
    return done[0]


class OnColumns(Op):
    """Stands for an operator that takes and gives blocks."""

    parts: tuple[Op] = opaque()

    @property
    def opens_inputs(self) -> bool:  # type: ignore[override]
        return self.parts[0].opens_inputs

    def derive(self, given: Properties) -> Properties:
        return self.parts[0].properties

    def pass_on(self, given: Determinism) -> Determinism:
        return self.parts[0].pass_on(given)

    def input_scope(self, scope: Scope) -> Scope:
        return self.parts[0].input_scope(scope)

    def explained(self) -> tuple[list[Label], list[str]]:
        labels, details = self.parts[0].explained()
        return labels, [*details, "in columns"]

    def lower(self, scope: Scope, *inputs: Stage) -> Stage:
        match op := self.parts[0]:
            case ColumnSource():
                stage = op.lower_to_blocks(scope)
            case Shuffle():
                stage = BlockShuffleStage(scope, inputs[0], op)
            case Take() | Skip() | Shard():
                stage = SelectStage(scope, inputs[0], op)
            case _:  # `repeat` and `concatenate` pass on whatever they get.
                stage = op.lower(scope)
        return _CountRows(scope, stage)


class _CountRows(Stage):
    """Makes the statistics count rows, and not blocks."""

    passive = True

    async def _pull(self, n: int) -> list[Any]:
        blocks = await self.upstream.pull(1)
        self.meter.elements += sum(map(len, blocks)) - len(blocks)
        return blocks
