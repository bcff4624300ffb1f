"""Sources that read by position from what is already in memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ops.elements import is_numeric, rows, spec_of, structure
from ops.elements.block import Block
from ops.operators.indexed.operators import IndexedSource
from ops.operators.slicing import INTEGER
from ops.plan import INFINITE, Op, Properties, immutable_part, opaque
from ops.runtime import ChunkStage, Scope, Snapshot, Stage, State


class ItemsStage(Stage):
    """The items of a list, a tuple, a range or an array.

    Items are `in_flight` if they have already left a source, as those that a user's function
    returned have. A checkpoint keeps the rest of them rather than the position. So it does for
    items that are not `repeatable`: those that another process might have in another order.
    """

    passive = True

    def __init__(
        self, scope: Scope, items: Sequence[Any], in_flight: bool = False, repeatable: bool = True
    ) -> None:
        super().__init__(scope)
        self.in_flight = in_flight
        self._items = items
        self._position = 0
        self._repeatable = repeatable and not in_flight

    @property
    def pauses(self) -> bool:
        # Data that came with an outer element has already left a source, and must come out.
        return type(self._items) is range or not (self.in_flight or self.scope.nested)

    async def _pull(self, n: int) -> list[Any]:
        if self.run.finishing and self.pauses:
            return []
        chunk = self._read(slice(self._position, self._position + n))
        self._position += len(chunk)
        return chunk

    def _read(self, part: slice) -> list[Any]:
        return list(self._items[part])

    def on_stop(self) -> None:
        # From Python 3.14 on, a task that is cancelled in `asyncio.wait` is in a reference cycle,
        # through which its stages outlive the run.
        if self.in_flight:
            self._items = ()

    def rewindable(self) -> Stage | None:
        return self if self._repeatable else None

    def save(self, snapshot: Snapshot) -> State:
        if self._repeatable:
            return {"position": self._position - snapshot.rewound(self)}
        return {"items": self._items[self._position :]}

    async def _restore(self, state: State) -> None:
        self._items = state.get("items", self._items)
        self._position = state.get("position", 0)


class _ComputedStage(ItemsStage):
    """Items that `read` makes from a slice of positions. They pause as those of `like` would."""

    def __init__(self, scope: Scope, read: Callable[[slice], list[Any]], like: Any = ()) -> None:
        super().__init__(scope, like)
        self._compute = read

    def _read(self, part: slice) -> list[Any]:
        return self._compute(part)


class InMemory(IndexedSource):
    """An indexed source whose rows are at hand, and so are read on the loop."""

    def read(self, numbers: list[int]) -> list[Any]:
        """The rows with these numbers."""
        raise NotImplementedError

    def pauses(self, scope: Scope) -> bool:
        return not scope.nested  # As for `ItemsStage`.

    def reader(self, scope: Scope, rows: Stage) -> Stage:
        return _PickedStage(scope, rows, self)


class _PickedStage(ChunkStage[InMemory]):
    passive = True

    def absorb(self, chunk: list[int]) -> list[Any]:
        return self.op.read(chunk)


class Range(InMemory):
    """The integers of `range(start, stop, step)`."""

    start: int
    stop: int
    step: int

    def derive(self, given: Properties) -> Properties:
        return Properties(max(0, -((self.start - self.stop) // self.step)), INTEGER)

    def read(self, numbers: list[int]) -> list[Any]:
        start, step = self.start, self.step
        return numbers if (start, step) == (0, 1) else [start + n * step for n in numbers]

    def pauses(self, scope: Scope) -> bool:
        return True

    def lower(self, scope: Scope) -> Stage:
        return ItemsStage(scope, range(self.start, self.stop, self.step))


class Counter(Op):
    """The integers from `start`, without end."""

    start: int
    step: int

    def derive(self, given: Properties) -> Properties:
        return Properties(INFINITE, INTEGER)

    def lower(self, scope: Scope) -> Stage:
        return _ComputedStage(scope, self._read, like=range(0))

    def _read(self, part: slice) -> list[int]:
        start, step = self.start, self.step
        if step == 0:
            return [start] * (part.stop - part.start)
        return list(range(start + part.start * step, start + part.stop * step, step))


class FromTensors(Op):
    """One element."""

    value: Any = opaque()

    holds_data = True

    def derive(self, given: Properties) -> Properties:
        return Properties(1, spec_of(self.value))

    def arguments(self) -> dict[str, Any]:
        return {"value": immutable_part(self.value)}

    def listed(self) -> Sequence[Any]:
        return [self.value]

    def lower(self, scope: Scope) -> Stage:
        return ItemsStage(scope, [self.value])


class FromTensorSlices(InMemory):
    """The rows of a structure whose leaves are sliced along their first axis."""

    value: Any = opaque()

    holds_data = True

    @property
    def numeric(self) -> bool:
        """Whether every leaf is an array of numbers."""
        leaves = [leaf for _, leaf in structure.leaves(self.value)]
        return all(type(leaf) in (np.ndarray, np.memmap) and is_numeric(leaf) for leaf in leaves)

    def derive(self, given: Properties) -> Properties:
        whole = Properties(rows.count(self.value), spec_of(self.value))
        return whole.reshaped(lambda shape: shape[1:])

    def arguments(self) -> dict[str, Any]:
        known = self.properties
        return {"rows": known.cardinality, "numeric": self.numeric, "spec": known.spec}

    def listed(self) -> Sequence[Any]:
        return self.value if type(self.value) in (list, np.ndarray) else ()

    def listed_columns(self) -> list[Sequence[Any]]:
        leaves = structure.leaves(self.value)
        return [leaf for _, leaf in leaves if type(leaf) in (list, np.ndarray)]

    def length(self) -> int:
        return rows.count(self.value)  # A list may have grown since the dataset was made.

    def read(self, numbers: list[int]) -> list[Any]:
        return rows.cut(self.value, numbers)

    def lower(self, scope: Scope) -> Stage:
        return _ComputedStage(scope, partial(rows.cut, self.value))


class RowNumbers(FromTensorSlices):
    """Stands in for `FromTensorSlices`, with the numbers of the rows."""

    def read(self, numbers: list[int]) -> list[Any]:
        return numbers

    def lower(self, scope: Scope) -> Stage:
        numbers = range(self.properties.cardinality)
        return _ComputedStage(scope, lambda part: list(numbers[part]))

    def lower_to_blocks(self, scope: Scope) -> Stage:
        return _NumberBlocksStage(scope, range(self.properties.cardinality))


class _NumberBlocksStage(ItemsStage):
    """Gives the numbers in a range as blocks of one column."""

    @property
    def pauses(self) -> bool:
        return not self.scope.nested  # As the arrays that it stands for do.

    async def _pull(self, n: int) -> list[Any]:
        numbers = np.arange(self._position, min(self._position + n, len(self._items)))
        if (self.run.finishing and self.pauses) or not len(numbers):
            return []
        self._position += len(numbers)
        return [Block((("row", "atom"),), [numbers])]
