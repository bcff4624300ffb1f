"""Blocks: rows that are dicts with the same keys, held as an array for each key.

A block stands for its rows. Whatever is made from it is exactly what would be made from them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ops.elements import structure
from ops.elements.arrays import Array, objects
from ops.elements.collate import stack, stack_part

Kind = str
"""What a column holds.

- "int", "float" or "bool": Python's values, and `None`. It has two arrays: the values, with 0 or
  NaN for `None`, and where those are.
- "atom": objects that `stack` leaves as they are, such as text and `None`.
- "any": any objects.
- The `str` of a dtype, such as "<f4": numpy's scalars, in an array of that dtype.
"""

Layout = tuple[tuple[str, Kind], ...]
"""The name and the kind of each column. If it is empty, the only array holds the rows whole."""

Column = tuple[Kind, list[Array]]

DTYPES: dict[Kind, Any] = {"int": np.int64, "float": np.float64, "bool": np.bool_}

_VALUES_AT_A_TIME = 2**14


class Block:
    """Some rows. All its arrays have one axis, of that length, and none is changed in place."""

    __slots__ = ("arrays", "layout")

    def __init__(self, layout: Layout, arrays: list[Array]) -> None:
        self.layout = layout
        self.arrays = arrays

    @classmethod
    def of_rows(cls, rows: Sequence[Any], layout: Layout) -> Block:
        """The block of rows that have the keys and the kinds of `layout`."""
        if not layout:
            return cls((), [objects(rows)])
        columns = {name: column_of([row[name] for row in rows], kind) for name, kind in layout}
        return cls.of_columns(columns)

    @classmethod
    def of_columns(cls, columns: Mapping[str, Column]) -> Block:
        """The block with these columns, of which there is at least one."""
        layout = tuple([(name, kind) for name, (kind, _) in columns.items()])
        return cls(layout, [array for _, arrays in columns.values() for array in arrays])

    @classmethod
    def join(cls, blocks: Sequence[Block]) -> Block:
        """The rows of all the blocks, in arrays that are no part of larger ones."""
        layout = common_layout([block.layout for block in blocks])
        columns = zip(*[block.widened(layout).arrays for block in blocks], strict=True)
        return cls(layout, list(map(_joined, columns)))

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, rows: slice | Array) -> Block:
        return Block(self.layout, [array[rows] for array in self.arrays])

    def rows_at_a_time(self, wanted: int) -> int:
        """How many of such rows to deal with in one go, if a consumer wants that many."""
        return min(wanted, 1 + _VALUES_AT_A_TIME // len(self.arrays))

    def plain(self) -> tuple[Layout, list[Array]]:
        """The arguments that make this block again, which a checkpoint can hold."""
        return self.layout, self.arrays

    def widened(self, layout: Layout) -> Block:
        """The same rows in a layout that `common_layout` has given."""
        if layout == self.layout:
            return self
        if not layout:
            return Block((), [objects(self.rows())])
        arrays: list[Array] = []
        for (_, kind), (_, own, values, missing) in zip(layout, self._columns(), strict=True):
            if kind != own:
                arrays.append(objects(_with_none(values, missing)))
            else:
                arrays += [values] if missing is None else [values, missing]
        return Block(layout, arrays)

    def rows(self) -> list[Any]:
        """The dicts that it stands for."""
        if not self.layout:
            return list(self.arrays[0])
        names = [name for name, _ in self.layout]
        columns = [_with_none(values, missing) for _, _, values, missing in self._columns()]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    def batch(self) -> Any:
        """What `stack` gives for its rows. The batch may have this block's own arrays."""
        if not self.layout:
            return stack(self.rows())
        batch = {}
        for name, kind, values, missing in self._columns():
            if kind == "any":
                values = stack_part(list(values), structure.step_into("element", {}, name))
            elif missing is not None and (missing.all() if kind == "float" else missing.any()):
                values = _with_none(values, missing)
            batch[name] = values
        return batch

    def _columns(self) -> Iterator[tuple[str, Kind, Array, Any]]:
        arrays = iter(self.arrays)
        for name, kind in self.layout:
            yield name, kind, next(arrays), next(arrays) if kind in DTYPES else None


def common_layout(layouts: Iterable[Layout]) -> Layout:
    """The narrowest layout that can hold the rows of blocks with all these."""
    first, *others = set(layouts)
    if not others:
        return first
    names = [name for name, _ in first]
    if any([name for name, _ in other] != names for other in others):
        return ()
    return tuple(
        (name, kind if all(other[i][1] == kind for other in others) else "any")
        for i, (name, kind) in enumerate(first)
    )


def column_of(values: list[Any], kind: Kind) -> Column:
    """The column of these values. It is of another kind if an int does not fit."""
    if kind not in DTYPES:
        return kind, [objects(values)]
    missing, filled = np.zeros(len(values), bool), values
    if None in values:
        missing = np.array([value is None for value in values])
        filler = np.nan if kind == "float" else 0
        filled = [filler if value is None else value for value in values]
    try:
        return kind, [np.array(filled, DTYPES[kind]), missing]
    except OverflowError:
        return "any", [objects(values)]


def _joined(arrays: Sequence[Array]) -> Array:
    first, *others = arrays
    is_view = getattr(first.base, "size", 0) > first.size or not first.flags.writeable
    return np.concatenate(arrays) if others or is_view else first


def _with_none(values: Array, missing: Array | None) -> Array:
    """A column as Python's values."""
    if missing is not None:
        values = values.astype(object)
        values[missing] = None
    return values
