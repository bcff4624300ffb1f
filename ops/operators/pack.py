"""`pack`: fills rows of one length with sequences of many.

It takes three stages. The first checks each element and makes arrays of it, so that a bad one
fails alone. The second decides which segments make a row, and the third copies them into it.
"""

from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from ops.calls import DROP, Function, SizedMapStage, Step
from ops.elements import Spec, sequences, structure
from ops.elements.arrays import LIGHT_BYTES
from ops.elements.sequence_pool import SequencePool
from ops.elements.sequences import Fields, Layout, length_of
from ops.pieces import PIECE
from ops.plan import INFINITE, UNKNOWN, Op, Properties
from ops.runtime import ChunkStage, Scope, Snapshot, Stage, State

Row = list[Fields]
"""The segments of a row."""

_ROWS_AT_ONCE = 128
"""About the most rows that can be laid out within a time slice."""
_SEGMENTS_AT_ONCE = 1024
"""About the most segments that can be joined within a time slice."""


class Pack(Op):
    """Gives dicts of arrays of `length`, each filled with several sequences."""

    length: int
    mode: str
    open_rows: int | None
    """`None` where the mode is "concat"."""
    padding_value: Any
    drop_remainder: bool

    selects_by_value = True

    def derive(self, given: Properties) -> Properties:
        count = given.cardinality if given.cardinality in (0, INFINITE) else UNKNOWN
        return given._replace(cardinality=count, spec=self._row_spec(given.spec), rows=self.length)

    def _row_spec(self, spec: Any) -> Any:
        fields = {sequences.TOKENS: spec} if isinstance(spec, Spec) else spec
        if not isinstance(fields, dict):
            return None
        row = {
            key: Spec((self.length, *leaf.shape[1:]), leaf.dtype)
            if isinstance(leaf, Spec) and leaf.shape
            else None
            for key, leaf in fields.items()
        }
        return row | dict.fromkeys(sequences.ADDED, Spec((self.length,), np.int64))

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        checked = _ReadStage(scope, upstream, _ReadStep(self), _is_slow)
        rows = (_ConcatStage if self.mode == "concat" else _FirstFitStage)(scope, checked, self)
        join = partial(sequences.join, length=self.length, padding=self.padding_value)
        return SizedMapStage(scope, rows, Step.ours(join, self.label), self._is_heavy)

    def _is_heavy(self, row: Row) -> bool:
        """Whether joining `row` could hold the loop for too long."""
        fields = row[0].values()
        if len(row) > _SEGMENTS_AT_ONCE or any(isinstance(field, np.memmap) for field in fields):
            return True
        token_bytes = 16 + sum(field.nbytes // len(field) for field in fields)
        return self.length * token_bytes > LIGHT_BYTES


class _ReadStep(Step):
    """Gives the sequence of each element that can be packed. It drops an empty one."""

    kind = "general"

    def __init__(self, op: Pack) -> None:
        super().__init__(Function(sequences.as_sequence, unpack=False), "inline", op.label)
        self._op = op
        self._first: Layout | None = None
        self._accepted: list[Layout] = []

    def start(self) -> Self:
        return type(self)(self._op)

    def save(self) -> Any:
        return self._first and {key: (d.str, shape) for key, (d, shape) in self._first.items()}

    def load(self, state: Any) -> None:
        self._first = state and {key: (np.dtype(d), shape) for key, (d, shape) in state.items()}

    def finish(self, element: Any, result: Fields) -> Any:
        if not (length := length_of(result)):
            return DROP
        if length > self._op.length and self._op.mode == "first_fit":
            raise ValueError(
                f"a sequence of {length} tokens does not fit in a row of {self._op.length}, and "
                'mode="first_fit" cuts none. Truncate or filter it first, or use mode="concat".'
            )
        if (layout := sequences.layout_of(result)) not in self._accepted:
            sequences.check_layout(layout, self._first or layout, self._op.padding_value)
            self._first = self._first or layout
            self._accepted.append(layout)
        return result


def _is_slow(element: Any) -> bool:
    """Whether making arrays of `element` could hold the loop for too long."""
    if type(element) is np.ndarray:
        return False
    if isinstance(element, (list, tuple, range)):
        return len(element) > 4 * PIECE
    if isinstance(element, Mapping):
        return structure.may_be_lazy(type(element)) or any(map(_is_slow, element.values()))
    return getattr(element, "is_cuda", False) is True  # Copying it waits for the GPU.


class _ReadStage(SizedMapStage):
    def _on_loop(self) -> bool:
        # A sample would not do: one document may be a thousand times as long as the next.
        if self._judged is not self._pending:
            self._judged = self._pending
            self._light = not any(map(self._heavy, self._pending))
        return self._light


class _LayOutStage(ChunkStage[Pack]):
    """Takes sequences, and gives each `Row`."""

    def setup(self) -> None:
        self._taken = self._made = 0
        """The sequences and rows so far, by which to guess how many of the first to ask for."""

    def needs(self, n: int) -> int:
        return 1 if self.scope.on_demand else 1 + n * self._taken // (1 + self._made)


class _ConcatStage(_LayOutStage):
    """Puts sequences end to end, and cuts them wherever a row is full."""

    saved = ("out", "_row", "_waiting")
    buffers = ("out", "_row", "_waiting")

    def setup(self) -> None:
        super().setup()
        self._row: Row = []
        self._waiting: list[Fields] = []
        """What comes after `_row`. A sequence may be a whole corpus, so it is cut on demand."""

    def held(self) -> int:
        return len(self._row) + len(self._waiting)

    async def _pull(self, n: int) -> list[Any]:
        self.out = self.out or self._full_rows()
        return await super()._pull(n)

    def absorb(self, chunk: list[Fields]) -> list[Row]:
        self._taken += len(chunk)
        self._waiting += chunk
        return self._full_rows()

    def _full_rows(self) -> list[Row]:
        """The next few. If there is none, all that was waiting is in `_row`."""
        if not self._waiting:
            return []
        rows: list[Row] = []
        waiting, row = deque(self._waiting), self._row
        room = self.op.length - sum(map(length_of, row))
        while waiting and len(rows) < _ROWS_AT_ONCE:
            segment = waiting.popleft()
            if (length := length_of(segment)) > room:
                waiting.appendleft(sequences.cut(segment, room, length))
                segment, length = sequences.cut(segment, 0, room), room
            row.append(segment)
            room -= length
            if not room:
                rows.append(row)
                row, room = [], self.op.length
        self._waiting, self._row = list(waiting), row
        self._made += len(rows)
        return rows

    def flush(self, n: int) -> list[Row]:
        if self.op.drop_remainder or not self._row:
            return []
        row, self._row = self._row, []
        return [row]


class _FirstFitStage(_LayOutStage):
    """Holds as many whole sequences as `open_rows` could, and makes a row when it needs room."""

    how_to_hold_less = "give pack fewer open_rows"

    def setup(self) -> None:
        super().setup()
        self._pool = SequencePool(self.op.length)
        self._capacity = self.op.length * (self.op.open_rows or 1)

    @property
    def buffered(self) -> int:
        return len(self.out) + len(self._pool.sequences)

    def held(self) -> int:
        return self._taken - self._pool.oldest if self._pool.tokens else 0

    def absorb(self, chunk: list[Fields]) -> list[Row]:
        pool, rows = self._pool, []
        for number, sequence in enumerate(chunk, self._taken):
            while pool.tokens + length_of(sequence) > self._capacity:
                rows.append(pool.take_row())
            pool.add(number, sequence)
            if pool.tokens == self._capacity:  # Whatever comes next, this row has to go first.
                rows.append(pool.take_row())
        self._taken += len(chunk)
        self._made += len(rows)
        return rows

    def flush(self, n: int) -> list[Row]:
        pool = self._pool
        is_remainder = pool.tokens < self.op.length
        if not pool.tokens or (is_remainder and self.op.drop_remainder):
            return []
        return [pool.take_row()]

    def on_stop(self) -> None:
        self._pool = SequencePool(self.op.length)

    def save(self, snapshot: Snapshot) -> State:
        return super().save(snapshot) | {"pool": list(self._pool.sequences.values())}

    async def _restore(self, state: State) -> None:
        for number, sequence in enumerate(state["pool"], -len(state["pool"])):
            self._pool.add(number, sequence)
        await super()._restore(state)
