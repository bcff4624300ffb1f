"""`unbatch` and `rebatch`: takes batches apart."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ops.calls import MapStage, SizedMapStage, Step
from ops.calls.steps import new_record
from ops.elements import Piece, concatenate, rows, structure
from ops.elements.arrays import LIGHT_BYTES
from ops.plan import UNKNOWN, ColumnSource, Op, Properties
from ops.runtime import Determinism, Holding, Scope, Stage, State, estimate_bytes


class Measured(NamedTuple):
    """An element with its length."""

    length: int
    element: Any


class MeasureStep(Step):
    """Gives each element with the length that the function finds."""

    kind, gives = "general", Measured

    def finish(self, element: Any, result: Any) -> Measured:
        return new_record(Measured, (result, element))


class Unbatch(Op):
    """Gives the rows of each element."""

    makes_columns = True

    @property
    def keeps_columns(self) -> bool:  # type: ignore[override]
        """Whether its batches were made of a table, and so are likely to be dicts of arrays."""
        origin = self.inputs[0].origin()
        is_reader = isinstance(origin, ColumnSource) and not origin.picks_positions
        return is_reader or origin.properties.columns

    def derive(self, given: Properties) -> Properties:
        shapes = [leaf.shape for _, leaf in structure.leaves(given.spec) if leaf and leaf.shape]
        length = next((shape[0] for shape in shapes if shape[0] is not None), given.rows)
        given = given.recounted(length.__mul__) if length else given.with_count(UNKNOWN)
        return given.reshaped(lambda shape: shape[1:])

    def pass_on(self, given: Determinism) -> Determinism:
        # Straight after a map, the number of rows is the function's choice.
        return (given.selected() if self.inputs[0].one_to_one else given).unbatched()

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _UnbatchStage(scope, upstream, self)


class Rebatch(Op):
    """Gives batches whose numbers of rows cycle through `batch_size`."""

    batch_size: list[int]
    drop_remainder: bool

    def derive(self, given: Properties) -> Properties:
        fixed = self.drop_remainder and len(set(self.batch_size)) == 1
        length = self.batch_size[0] if fixed else None
        return given.with_count(UNKNOWN).reshaped(lambda shape: (length, *shape[1:]))

    def pass_on(self, given: Determinism) -> Determinism:
        return super().pass_on(given.unbatched())

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        pieces = _RebatchStage(scope, upstream, self)
        return SizedMapStage(scope, pieces, Step.ours(concatenate, self.label), _are_heavy)


class RowsStage(Stage):
    """Goes through the rows of batches."""

    saved: ClassVar[tuple[str, ...]] = ("_batches", "_offset")

    def __init__(self, scope: Scope, upstream: Stage, op: Op) -> None:
        super().__init__(scope, MapStage(scope, upstream, [MeasureStep.ours(rows.count, op.label)]))
        self._batches: list[Measured] = []
        self._offset = 0
        """How many rows of the first batch have been taken."""
        self._typical = 0
        """The length of the last batch, by which to guess how many to pull."""

    def holding(self, supplier: Stage) -> Holding:
        return Holding(len(self._batches))

    async def _restore(self, state: State) -> None:
        await super()._restore(state | {"batches": list(map(Measured._make, state["batches"]))})

    async def _refill(self, rows_wanted: int) -> bool:
        guess = self._typical and not self.scope.on_demand
        self._batches = await self.upstream.pull(1 + rows_wanted // self._typical if guess else 1)
        if self._batches:
            self._typical = max(1, self._batches[-1].length)
        return bool(self._batches)

    def _pieces(self, count: int) -> tuple[list[Piece], int]:
        """Take up to `count` rows from the batches at hand. Also return how many are missing."""
        pieces = []
        start, used = self._offset, 0
        for length, batch in self._batches:
            if length - start > count:
                if count:
                    pieces.append((batch, start, start + count))
                start, count = start + count, 0
                break
            if length > start:
                pieces.append((batch, start, length))
            count -= length - start
            start, used = 0, used + 1
        self._offset = start
        del self._batches[:used]
        return pieces, count


class _UnbatchStage(RowsStage):
    async def _pull(self, n: int) -> list[Any]:
        chunk: list[Any] = []
        while not chunk and (self._batches or await self._refill(n)):
            for batch, start, stop in self._pieces(n)[0]:
                part = slice(start, stop)
                chunk.extend(batch[part] if type(batch) is np.ndarray else rows.cut(batch, part))
        return chunk


class _RebatchStage(RowsStage):
    """Gives the list of pieces for each new batch."""

    saved = (*RowsStage.saved, "_index", "_held", "_missing")

    def __init__(self, scope: Scope, upstream: Stage, op: Rebatch) -> None:
        super().__init__(scope, upstream, op)
        self._sizes = op.batch_size
        self._drop_remainder = op.drop_remainder
        self._index = 0
        self._held: list[Piece] = []
        self._missing = self._sizes[0]
        self._used_up = 0
        """How many batches have been used up since the first piece in `_held` was cut."""

    def holding(self, supplier: Stage) -> Holding:
        return Holding(len(self._batches) + (max(1, self._used_up) if self._held else 0))

    async def _pull(self, n: int) -> list[Any]:
        groups: list[Any] = []
        while not groups:
            if not (self._batches or await self._refill(n * self._missing)):
                is_due = self._held and not self._drop_remainder and self.may_flush()
                return [self._close_group()] if is_due else []
            while self._batches and len(groups) < n:
                before = len(self._batches)
                pieces, self._missing = self._pieces(self._missing)
                self._used_up = (self._used_up if self._held else 0) + before - len(self._batches)
                self._held += pieces
                if not self._missing:
                    groups.append(self._close_group())
        return groups

    def _close_group(self) -> list[Piece]:
        self._index = (self._index + 1) % len(self._sizes)
        self._missing = self._sizes[self._index]
        held, self._held = self._held, []
        return held


def _are_heavy(pieces: Sequence[Piece]) -> bool:
    """Whether joining `pieces` could hold the loop for too long."""
    return len(pieces) * estimate_bytes(pieces[0][0]) > LIGHT_BYTES
