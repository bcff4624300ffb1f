"""Rows in the order in which they were last touched: what `max_size` and `ttl` evict by."""

import numpy as np

from ops.elements.arrays import Array, Rows, with_room
from ops.pieces import pieces


class RecencyLog:
    """An LRU list that takes whole batches: a log to which each touch of a row is appended.

    A linked list would need a Python step for each row. Appending is vectorised.

    Invariant: a row stands in the log once, at `_position[row]`, between `_head` and `_tail`. Its
    earlier entries are zeroed, and are dropped when the log is full. A row that is not in the
    log has position 0, a dummy entry, so that zeroing its earlier entry needs no test.
    """

    def __init__(self) -> None:
        self._log: Rows = np.zeros(64, np.intp)
        self._times: Array = np.zeros(64)
        self._position: Rows = np.zeros(8, np.intp)
        self._head = self._tail = 1

    def has_room(self, touches: int, last_row: int) -> bool:
        """Whether `reserve` would have nothing to do."""
        return self._tail + touches <= len(self._log) and last_row < len(self._position)

    def reserve(self, touches: int, last_row: int) -> None:
        """Make room for that many touches, of rows up to `last_row`."""
        self._position = with_room(self._position, len(self._position), last_row + 1)
        if self._tail + touches > len(self._log):
            rows, times = self.entries()
            end = len(rows) + 1
            self._log = np.zeros(2 * (end + touches), np.intp)
            self._times = np.zeros(len(self._log))
            self._log[1:end], self._times[1:end] = rows, times
            self._position[rows] = np.arange(1, end)
            self._head, self._tail = 1, end

    def touch(self, rows: Rows, times: Array | float = 0.0) -> None:
        """Make rows the most recent, in order. Row 0 is ignored. Times must not decrease."""
        start, self._tail = self._tail, self._tail + len(rows)
        self._times[start : self._tail] = times
        for piece in pieces(len(rows)):
            part = rows[piece]
            positions = np.arange(start + piece.start, start + piece.stop)
            self._log[self._position.take(part)] = 0
            self._position[part] = positions
            # Of a row that is repeated, only the last entry is kept: the others are zeroed.
            self._log[positions] = part * (self._position.take(part) == positions)
            self._position[0] = 0

    def touch_one(self, row: int, time: float = 0.0) -> None:
        """`touch`, for one row that exists."""
        self._log[self._position[row]] = 0
        self._log[self._tail] = row
        self._times[self._tail] = time
        self._position[row] = self._tail
        self._tail += 1

    def oldest(self, count: int) -> Rows:
        """The `count` rows that have gone untouched the longest. There must be that many."""
        span = 2 * count + 64
        while len(live := self._log[self._head : self._head + span].nonzero()[0]) < count:
            span *= 4
        rows = self._log[self._head + live[:count]]
        self._head += int(live[0])
        return rows

    def entries_until(self, time: float) -> int:
        """How many entries, zeroed ones too, are no later than `time`."""
        times, head, tail = self._times, self._head, self._tail
        # An estimate of cost may get here in the middle of `reserve`, with an array that is new.
        if head >= tail or head >= len(times) or times[head] > time:
            return 0
        return int(times[head:tail].searchsorted(time, "right"))

    def pop(self, entries: int) -> Rows:
        """The rows among the first `entries` entries, which the caller must remove."""
        rows = self._log[self._head : self._head + entries]
        self._head += entries
        return rows.compress(rows != 0)

    def remove(self, rows: Rows, holes: Rows, moved: Rows) -> None:
        """Drop `rows`, and renumber `moved` as `holes`, as `Index.remove` does."""
        self._log[self._position[rows]] = 0
        self._position[rows] = 0
        self._position[holes] = positions = self._position[moved]
        self._log[positions] = holes
        self._position[moved] = 0

    def entries(self) -> tuple[Rows, Array]:
        """Every row and its time, the oldest first."""
        live = self._head + self._log[self._head : self._tail].nonzero()[0]
        return self._log.take(live), self._times.take(live)
