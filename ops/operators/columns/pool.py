"""Holds rows in numbered cells, so that a shuffle itself moves only numbers."""

from collections.abc import Iterator

import numpy as np

from ops.elements.arrays import Array
from ops.elements.block import Block, Layout

_SHELF_BITS = 40
_GROWTH = 16
"""Growing copies all that is held, on the loop, so it should be rare and early."""


def grown(array: Array, least: int, most: int) -> Array:
    """A longer copy, with room for `least` items, and for more unless `most` is enough."""
    larger = np.empty(max(least + least // 2, min(_GROWTH * least, most)), array.dtype)
    larger[: len(array)] = array
    return larger


class _Shelf:
    """The cells for rows of one layout."""

    def __init__(self, like: Block) -> None:
        self.cells = like[:0]
        self.used = 0
        """How many cells have ever held a row."""
        self._free: Array = np.empty(0, np.int64)
        """A stack, with room for every cell. The cell that was read last is still in the cache."""
        self.free_count = 0

    def put(self, block: Block, capacity: int) -> Array:
        reused = self._free[max(0, self.free_count - len(block)) : self.free_count]
        self.free_count -= len(reused)
        first, self.used = self.used, self.used + len(block) - len(reused)
        if self.used > len(self.cells):
            most = capacity + 2 * len(block)
            self.cells.arrays = [grown(array, self.used, most) for array in self.cells.arrays]
            self._free = np.empty(len(self.cells), np.int64)  # It has just been used up.
        cells = np.concatenate([reused, np.arange(first, self.used)])
        for array, values in zip(self.cells.arrays, block.arrays, strict=True):
            array[cells] = values
        return cells

    def read(self, cells: Array) -> Block:
        return Block(self.cells.layout, [array.take(cells) for array in self.cells.arrays])

    def take(self, cells: Array) -> Block:
        self._free[self.free_count : self.free_count + len(cells)] = cells
        self.free_count += len(cells)
        return self.read(cells)


class Pool:
    """For about `capacity` rows. The upper bits of a cell's number are those of its shelf."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._shelves: dict[int, _Shelf] = {}
        self._numbers: dict[Layout, int] = {}

    def rows_at_a_time(self, wanted: int) -> int:
        """See `Block.rows_at_a_time`."""
        return min([each.cells.rows_at_a_time(wanted) for each in self._shelves.values()] or [1])

    def put(self, block: Block) -> Array:
        """Store the rows, and return the cell of each."""
        number = self._numbers.setdefault(block.layout, len(self._numbers))
        if number not in self._shelves:
            self._shelves[number] = _Shelf(block)
        return self._shelves[number].put(block, self._capacity) | number << _SHELF_BITS

    def read(self, cells: Array) -> Iterator[tuple[Array, Block]]:
        """The rows in these cells: a block for each layout, with their places among the cells."""
        for number, places, own in self._by_shelf(cells):
            yield places, self._shelves[number].read(own)

    def take(self, cells: Array) -> Block:
        """The rows in these cells, which are then free."""
        if len(self._numbers) == 1:
            return self._shelves[0].take(cells)
        parts = []
        for number, places, own in self._by_shelf(cells):
            parts.append((places, (shelf := self._shelves[number]).take(own)))
            if shelf.free_count == shelf.used and len(self._shelves) > 1:
                del self._shelves[number]
        if len(parts) == 1:
            return parts[0][1]
        every_place, blocks = zip(*parts, strict=True)
        return Block.join(blocks)[np.concatenate(every_place).argsort()]

    def _by_shelf(self, cells: Array) -> Iterator[tuple[int, Array, Array]]:
        numbers = cells >> _SHELF_BITS
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            places = np.flatnonzero(numbers == number)
            yield number, places, cells[places] & 2**_SHELF_BITS - 1
