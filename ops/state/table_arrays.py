"""How a lookup table lies in memory: an index, values and logs that share row numbers."""

from typing import Any

import numpy as np

from ops.elements.arrays import HEADROOM, Array, Rows, with_room
from ops.elements.convert import ElementType
from ops.pieces import pieces
from ops.state.index import new_index
from ops.state.recency_log import RecencyLog


class TableArrays:
    """Invariant: rows 1 to `len(index)` are in use, and row 0 holds the default value.

    A removal moves the last rows into the holes, so memory follows the largest size that the
    table has had, however many keys have passed through it.
    """

    def __init__(self, key_type: ElementType, default: Array, *, by_use: bool, by_write: bool):
        self.index = new_index(key_type)
        self.values: Array = default[None].copy()
        self.by_use = RecencyLog() if by_use else None
        """The rows in order of their last read or write, for `max_size`."""
        self.by_write = RecencyLog() if by_write else None
        """The rows in order of their last write, with its time, for `ttl`."""
        self.logs = [log for log in (self.by_use, self.by_write) if log is not None]

    def has_room(self, count: int) -> bool:
        """Whether adding `count` keys would need no array to grow."""
        last = len(self.index) + count
        fits = last < len(self.values) and self.index.has_room(count)
        return fits and all(log.has_room(count, last) for log in self.logs)

    def add(self, keys: Any) -> Rows:
        """The row of each key, new or not. The caller must fill the new rows with values.

        The logs are left with room for one touch of each key.
        """
        # Room is made first: running out of memory must not leave a key without a value.
        count = len(self.index)
        if not self.has_room(len(keys)):
            last = count + len(keys)
            if count and len(keys) > HEADROOM:  # For many keys, count only the new ones.
                last -= int(np.count_nonzero(self.index.find(keys)))
            self.values = with_room(self.values, count + 1, last + 1)
            for log in self.logs:
                log.reserve(len(keys), last)
        return self.index.add(keys)

    def add_one(self, key: Any) -> int:
        """`add`, for one key of the index's `scalar` type."""
        count = len(self.index)
        self.values = with_room(self.values, count + 1, count + 2)
        for log in self.logs:
            log.reserve(1, count + 1)
        return self.index.add_one(key)

    def remove(self, rows: Rows) -> None:
        """Remove rows that are in use. They may repeat."""
        if len(rows) > 1:
            # From the top down, so that no row moves while it waits to be removed.
            rows = np.sort(rows)[::-1]
            rows = rows[np.concatenate(([True], rows[1:] != rows[:-1]))]
        for piece in pieces(len(rows), 2048):
            self._remove_distinct(rows[piece])

    def _remove_distinct(self, rows: Rows) -> None:
        # The table shrinks to `new_end`. Rows that are removed below that leave holes, and just
        # as many rows above it survive. Those are moved into the holes.
        end = len(self.index) + 1
        new_end = end - len(rows)
        holes = rows[rows < new_end]
        stays = np.ones(len(rows), bool)
        stays[rows[rows >= new_end] - new_end] = False
        moved = stays.nonzero()[0] + new_end
        self.index.remove(rows, holes, moved)
        for log in self.logs:
            log.remove(rows, holes, moved)
        self.values[holes] = self.values[moved]
        if self.values.dtype.hasobject:
            self.values[new_end:end] = None  # Let go of the objects.
