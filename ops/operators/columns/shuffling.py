"""The buffer shuffle on blocks. It makes the same draws as on rows, and so gives the same order."""

from time import perf_counter
from typing import Any

import numpy as np

from ops.elements.arrays import Array
from ops.elements.block import Block, common_layout
from ops.operators.shuffle import Picks, Shuffle
from ops.runtime import MOMENT, ChunkSizer, Scope, Snapshot, Stage, State

_STEP_BITS = 12
_MOST_STEP = 2**_STEP_BITS
"""The most rows that are dealt with at once."""
_VALUES_IN_A_STEP = 2**14
"""With fewer, the fixed cost of a step would dominate, however long they take."""


class _Pool:
    """Holds rows in numbered cells, so that the shuffle itself moves only numbers."""

    def __init__(self) -> None:
        self.cells = Block((), [np.empty(0, object)])
        self._used = 0
        """How many cells have ever held a row."""
        self._free: Array = np.empty(0, np.intp)

    def put(self, block: Block) -> Array:
        """Store the rows, and return the cell of each."""
        if not self._used:
            self.cells = block[:0]
        layout = common_layout([self.cells.layout, block.layout])
        self.cells, block = self.cells.widened(layout), block.widened(layout)

        reused, self._free = self._free[: len(block)], self._free[len(block) :]
        first, self._used = self._used, self._used + len(block) - len(reused)
        if self._used > len(self.cells):
            self.cells.arrays = [_grown(array, self._used) for array in self.cells.arrays]
        cells = np.concatenate([reused, np.arange(first, self._used)])
        for array, values in zip(self.cells.arrays, block.arrays, strict=True):
            array[cells] = values
        return cells

    def read(self, cells: Array) -> Block:
        return Block(self.cells.layout, [array.take(cells) for array in self.cells.arrays])

    def free(self, cells: Array) -> None:
        self._free = np.concatenate([self._free, cells])


def _grown(array: Array, least: int) -> Array:
    larger = np.zeros(2 * least, array.dtype)
    larger[: len(array)] = array
    return larger


class BlockShuffleStage(Stage):
    """The buffer is a row of *slots*, each of which names a cell of the pool."""

    def __init__(self, scope: Scope, upstream: Stage, op: Shuffle) -> None:
        super().__init__(scope, upstream)
        self._size = op.capacity
        self._picks = Picks(op, scope)
        self._sizer = ChunkSizer(self.run.loop, 2 * MOMENT)
        self.on_stop()

    def on_stop(self) -> None:
        self._pool = _Pool()
        self._slots: Array = np.empty(0, np.intp)
        self._count = 0
        """How many slots are filled."""
        self._unseen: list[Block] = []
        """The block that has been pulled, as far as it has not been dealt with."""

    @property
    def buffered(self) -> int:
        return self._count + sum(map(len, self._unseen))

    async def _pull(self, n: int) -> list[Any]:
        while True:
            if not self._unseen:
                self._unseen = await self.upstream.pull(1)
            elif self.run.slicer.spent():
                await self.run.slicer.next_slice()
                continue
            width = len((self._unseen or [self._pool.cells])[0].arrays)
            step = min(max(_VALUES_IN_A_STEP // width, self._sizer.size), _MOST_STEP)
            start = perf_counter()
            self._sizer.start()
            if ended := not self._unseen:
                if not self.run.finishing:
                    self.upstream.stop()
                entering = leaving = self._drain(min(step, self._count))
            else:
                entering = self._pool.put(self._next(step))
                self._pool.free(leaving := self._exchange(self._fill(entering)))
            blocks = [self._pool.read(leaving)] if len(leaving) else []
            self._sizer.stop(len(entering))
            self.meter.busy += perf_counter() - start
            if blocks or ended:
                return blocks

    def _next(self, count: int) -> Block:
        block = self._unseen.pop()
        if len(block) > count:
            self._unseen.append(block[count:])
        return block[:count]

    def _fill(self, cells: Array) -> Array:
        """Put as many as fit in empty slots, and return the rest. The last slot stays empty."""
        fitting = cells[: self._size - 1 - self._count]
        first, self._count = self._count, self._count + len(fitting)
        if self._count >= len(self._slots):
            self._slots = _grown(self._slots, self._count + 1)
        self._slots[first : self._count] = fitting
        return cells[len(fitting) :]

    def _exchange(self, cells: Array) -> Array:
        """Each newcomer takes the place of what is in a random slot, or picks the last: itself."""
        if not len(cells):
            return cells
        picks = self._picks.draw(np.uint64(self._size), len(cells)).view(np.int64)
        return np.where(picks == self._size - 1, cells, self._replace(picks, cells))

    def _drain(self, count: int) -> Array:
        """At each turn, the content of the last slot takes the place of that of a random one."""
        turns = np.arange(count)
        lasts = self._count - 1 - turns
        picks = self._picks.draw((lasts + 1).astype(np.uint64), count).view(np.int64)
        # An earlier turn may have put something else in a turn's last slot. Follow those moves
        # back, doubling the distance each time, to the turn whose slot had it at first.
        moves = np.flatnonzero((picks >= self._count - count) & (picks != lasts))
        origins = np.full(count, -1)
        np.maximum.at(origins, self._count - 1 - picks[moves], moves)
        origins = np.where(origins < 0, turns, origins)
        while ((earlier := origins[origins]) != origins).any():
            origins = earlier
        self._count -= count
        return self._replace(picks, self._slots[lasts[origins]]) if count else turns

    def _replace(self, picks: Array, cells: Array) -> Array:
        """Put each cell in its slot, one after another, and return what each has pushed out."""
        # In order of slot, and of arrival within a slot, each pushes out the one before it.
        order = np.sort(picks << _STEP_BITS | np.arange(len(cells)))
        slots, arrivals = order >> _STEP_BITS, order & (_MOST_STEP - 1)
        entering, leaving = cells[arrivals], self._slots[slots]
        followed = np.flatnonzero(slots[1:] == slots[:-1])
        leaving[followed + 1] = entering[followed]
        stays = np.append(slots[1:] != slots[:-1], True)
        self._slots[slots[stays]] = entering[stays]
        pushed_out = np.empty_like(cells)
        pushed_out[arrivals] = leaving
        return pushed_out

    def save(self, snapshot: Snapshot) -> State:
        return super().save(snapshot) | {
            "held": self._pool.read(self._slots[: self._count]).plain(),
            "unseen": [block.plain() for block in self._unseen],
            "position": self._picks.position,
            "key": self._picks.key,
        }

    async def _restore(self, state: State) -> None:
        if len(held := Block(*state["held"])):
            self._fill(self._pool.put(held))
        self._unseen = [Block(*plain) for plain in state["unseen"]]
        self._picks.position, self._picks.key = state["position"], state["key"]
        await super()._restore(state)
