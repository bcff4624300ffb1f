"""An index of `str` or `bytes` keys: a dict of row numbers, driven from C loops."""

import struct
from collections import defaultdict
from itertools import count, islice, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from ops.kernels.arrays import Array, Rows, Shape, object_array
from ops.kernels.convert import as_text
from ops.pieces import pieces


class TextIndex:
    """See `Index`."""

    nanoseconds = 40

    def __init__(self, text: type) -> None:
        self.scalar = text
        # Looking a new key up with [] gives it the next row, with no Python code run.
        self._rows: defaultdict[Any, int] = defaultdict(count(1).__next__)
        self._keys: list[Any] = [None]

    def __len__(self) -> int:
        return len(self._keys) - 1

    def parse(self, keys: Any, what: str) -> tuple[list[Any], Shape]:
        return as_text(keys, self.scalar, what)

    def plain(self, key: Any) -> Any:
        return key

    def find(self, keys: list[Any]) -> Rows:
        rows = np.empty(len(keys), np.intp)
        for piece in pieces(len(keys)):
            _fill(rows, piece, map(self._rows.get, keys[piece], repeat(0)))
        return rows

    def find_one(self, key: Any) -> int:
        return self._rows.get(key, 0)

    def add(self, keys: list[Any]) -> Rows:
        """See `Index`. The list need not have been parsed: only new keys have to be checked.

        If one is not exactly of the right type, this raises `TypeError` and adds nothing.
        """
        rows = np.empty(len(keys), np.intp)
        before = len(self._keys)
        try:
            for piece in pieces(len(keys)):
                found = itemgetter(*keys[piece])(self._rows)
                _fill(rows, piece, found if type(found) is tuple else (found,))
                if added := len(self._rows) + 1 - len(self._keys):
                    new = list(islice(reversed(self._rows), added))
                    if set(map(type, new)) != {self.scalar}:
                        raise TypeError(f"keys must be {self.scalar.__name__}")
                    self._keys += reversed(new)
        except BaseException:
            while len(self._rows) >= before:
                self._rows.popitem()
            self._truncate(before)
            raise
        return rows

    def remove(self, rows: Rows, holes: Rows, movers: Rows) -> None:
        for row in rows.tolist():
            del self._rows[self._keys[row]]
        for hole, mover in zip(holes.tolist(), movers.tolist(), strict=True):
            key = self._keys[hole] = self._keys[mover]
            self._rows[key] = hole
        self._truncate(len(self._keys) - len(rows))

    def keys(self, rows: Rows) -> Array:
        keys: list[Any] = []
        for piece in pieces(len(rows)):
            keys += map(self._keys.__getitem__, rows[piece].tolist())
        return object_array(keys)

    def has_room(self, count: int) -> bool:
        return True  # A dict holds the GIL as it grows, so a thread would gain nothing.

    def _truncate(self, end: int) -> None:
        del self._keys[end:]
        self._rows.default_factory = count(end).__next__


def _fill(rows: Rows, piece: slice, numbers: Any) -> None:
    # struct converts Python ints three times as fast as numpy does.
    struct.pack_into(
        f"{piece.stop - piece.start}n", rows.data, piece.start * rows.itemsize, *numbers
    )
