"""The two kinds of operator that an indexed dataset is made of, and the rewrite that joins them."""

from __future__ import annotations

from ops.operators.indexed.stage import IndexedBlocksStage, IndexedStage, RowQueue
from ops.plan import READ_BY_POSITION, ColumnSource, Op, Picker, StandIn, opaque
from ops.runtime import Scope, Stage


class IndexedSource(ColumnSource):
    """A source of a known length, whose rows can be read in any order."""

    picks_positions = True

    def length(self) -> int:
        """The number of rows, as a run opens."""
        return self.properties.cardinality

    def reader(self, scope: Scope, rows: RowQueue) -> Stage:
        """The stage that gives an element or a failure for each row number that `rows` gives.

        It is never saved. What it has read ahead is read again after a resume.
        """
        raise NotImplementedError

    def block_reader(self, scope: Scope, rows: RowQueue) -> Stage:
        """As `reader`, for blocks of those rows, if this source `keeps_columns`."""
        raise NotImplementedError

    def pauses(self, scope: Scope) -> bool:
        """See `Stage.pauses`."""
        return True

    def lower(self, scope: Scope) -> Stage:
        return IndexedStage(scope, self)

    def lower_to_blocks(self, scope: Scope) -> Stage:
        return IndexedBlocksStage(scope, self)


class Picking(Op):
    """Picks elements by their position alone. Of an indexed input, it reads no others."""

    positional = picks_positions = keeps_columns = True

    def rewrite(self, enabled: frozenset[str]) -> Op:
        return (
            self.by_position() if self.properties.indexed and READ_BY_POSITION in enabled else self
        )

    def by_position(self) -> Op:
        """The operator that runs this one and all before it as one stage."""
        return ByPosition(self.label, self.inputs, (self,))


class ByPosition(StandIn, ColumnSource):
    """Stands for a `Picking` operator with an indexed input."""

    parts: tuple[Picking] = opaque()

    runs = "by position"
    positional = picks_positions = keeps_columns = opens_inputs = True

    def picker(self, scope: Scope, length: int) -> Picker:
        return self.parts[0].picker(scope, length)

    def lower(self, scope: Scope) -> Stage:
        return IndexedStage(scope, self)

    def lower_to_blocks(self, scope: Scope) -> Stage:
        return IndexedBlocksStage(scope, self)
