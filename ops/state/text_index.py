"""An index of `str` or `bytes` keys: a dict of row numbers.

A batch goes through `map` or `itemgetter`, so that the loop over its keys runs in C.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count, islice, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from ops.elements.arrays import Array, Rows, Shape, objects_from
from ops.elements.convert import as_text
from ops.pieces import pieces

_FEW = 64  # Up to this many rows, `np.fromiter` is the quickest way to an array.


class TextIndex:
    """See `Index`."""

    key_cost = 40

    def __init__(self, text: type) -> None:
        self.scalar = text
        # Looking a new key up with [] gives it the next row, with no Python code run.
        self._rows: defaultdict[Any, int] = defaultdict(count(1).__next__)
        self._keys: list[Any] = [None]

    def __len__(self) -> int:
        return len(self._keys) - 1

    def parse(self, keys: Any, what: str) -> tuple[list[Any], Shape]:
        return as_text(keys, self.scalar, what)

    def to_scalar(self, key: Any) -> Any:
        return key

    def find(self, keys: list[Any]) -> Rows:
        return _in_pieces(self._find, keys)

    def find_one(self, key: Any) -> int:
        return self._rows.get(key, 0)

    def add(self, keys: list[Any]) -> Rows:
        """See `Index`. The list need not have been parsed: only new keys have to be checked.

        If one is not exactly of the right type, this raises `TypeError` and adds nothing.
        """
        before = len(self._keys)
        try:
            return _in_pieces(self._add, keys)
        except BaseException:
            while len(self._rows) >= before:  # A dict pops its newest keys first.
                self._rows.popitem()
            self._truncate(before)
            raise

    def add_one(self, key: Any) -> int:
        if (row := self._rows[key]) == len(self._keys):
            self._keys.append(key)
        return row

    def remove(self, rows: Rows, holes: Rows, moved: Rows) -> None:
        for row in rows.tolist():
            del self._rows[self._keys[row]]
        for hole, source in zip(holes.tolist(), moved.tolist(), strict=True):
            key = self._keys[hole] = self._keys[source]
            self._rows[key] = hole
        self._truncate(len(self._keys) - len(rows))

    def keys(self, rows: Rows) -> Array:
        parts = (map(self._keys.__getitem__, rows[piece].tolist()) for piece in pieces(len(rows)))
        return objects_from(parts, len(rows))

    def has_room(self, count: int) -> bool:
        return True  # A dict holds the GIL as it grows, so a thread would gain nothing.

    def _find(self, keys: list[Any]) -> Iterable[int]:
        return map(self._rows.get, keys, repeat(0))

    def _add(self, keys: list[Any]) -> Iterable[int]:
        # With a single key, `itemgetter` would return no tuple.
        rows = itemgetter(*keys)(self._rows) if len(keys) > 1 else [self._rows[key] for key in keys]
        if added := len(self._rows) + 1 - len(self._keys):
            new = list(islice(reversed(self._rows), added))
            if set(map(type, new)) != {self.scalar}:
                raise TypeError(f"keys must be {self.scalar.__name__}")
            self._keys += reversed(new)
        return rows

    def _truncate(self, end: int) -> None:
        """Drop the rows from `end` on, and make `end` the next row to be given out."""
        del self._keys[end:]
        self._rows.default_factory = count(end).__next__


def _in_pieces(look_up: Callable[[list[Any]], Iterable[int]], keys: list[Any]) -> Rows:
    if len(keys) <= _FEW:
        return np.fromiter(look_up(keys), np.intp, len(keys))
    rows = np.empty(len(keys), np.intp)
    for piece in pieces(len(keys)):
        # struct converts Python ints faster than numpy does.
        struct.pack_into(f"{piece.stop - piece.start}n", rows[piece].data, 0, *look_up(keys[piece]))
    return rows
