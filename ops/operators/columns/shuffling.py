"""The buffer shuffle on blocks. It makes the same draws as on rows, and so gives the same order."""

from collections import OrderedDict
from time import perf_counter
from typing import Any

import numpy as np

from ops.elements.arrays import Array
from ops.elements.block import Block
from ops.operators.columns.pool import Pool, grown
from ops.operators.shuffle import HOW_TO_HOLD_LESS, Picks, Shuffle
from ops.runtime import Holding, Scope, Snapshot, Stage, State

_STEP_BITS = 20
"""Enough to number the rows of any block, with room for any slot's number in the same int64."""
_DRAINED_AT_A_TIME = 4096


class BlockShuffleStage(Stage):
    """The buffer is a row of *slots*, each of which names a cell of the pool."""

    how_to_hold_less = HOW_TO_HOLD_LESS

    def __init__(self, scope: Scope, upstream: Stage, op: Shuffle) -> None:
        super().__init__(scope, upstream)
        self._size = op.capacity
        self._picks = Picks(op, scope)
        self.on_stop()

    def on_stop(self) -> None:
        self._pool = Pool(self._size)
        self._slots: Array = np.empty(0, np.intp)
        self._count = 0
        """How many slots are filled."""
        self._incoming: Block | Array | None = None
        """Rows on their way to the slots: first their block, and then their cells."""
        self._leaving: Array = np.empty(0, np.intp)
        """The cells of the rows that have been drawn, and not yet given."""
        self._blocks = 0
        """How many have come."""
        self._arrivals: OrderedDict[int, int] | None = None
        """In a run with acknowledgement: the number of each cell's block, the oldest first."""

    @property
    def buffered(self) -> int:
        incoming = 0 if self._incoming is None else len(self._incoming)
        return incoming + self._count + len(self._leaving)

    def holding(self, supplier: Stage) -> Holding:
        if self._arrivals is None:  # All that it holds is older than the first message.
            return Holding(self.buffered)
        oldest = next(iter(self._arrivals.values()), self._blocks)
        return Holding(self._blocks - oldest + isinstance(self._incoming, Block))

    async def _pull(self, n: int) -> list[Any]:
        ended = False
        while not (len(self._leaving) or ended):
            if self._incoming is not None:
                self._admit()
            elif blocks := await self.upstream.pull(n + self._size - 1 - self._count):
                [self._incoming] = blocks
            elif ended := self.may_flush():
                if not self.run.finishing:
                    self.upstream.stop()
                start = perf_counter()
                self._leaving = self._drain(min(_DRAINED_AT_A_TIME, self._count))
                self.meter.add_work(perf_counter() - start)
            else:
                return []
            if self.run.slicer.spent():
                await self.run.slicer.next_slice()
        wanted = self._pool.rows_at_a_time(n)
        cells, self._leaving = self._leaving[:wanted], self._leaving[wanted:]
        if self._arrivals is not None:
            for cell in cells.tolist():
                del self._arrivals[cell]
        return [self._pool.take(cells)] if len(cells) else []

    def _admit(self) -> None:
        """Take the incoming rows a step further. All steps in one go would outlast a slice."""
        start, incoming, self._incoming = perf_counter(), self._incoming, None
        if isinstance(incoming, Block):
            self._incoming = self._fill(self._put(incoming))
        elif incoming is not None:
            self._leaving = self._exchange(incoming)
        self.meter.add_work(perf_counter() - start)

    def _put(self, block: Block) -> Array:
        cells = self._pool.put(block)
        if self._arrivals is None and self.run.tracker is not None:
            self._arrivals = OrderedDict.fromkeys(self._held().tolist(), self._blocks - 1)
        if self._arrivals is not None:
            self._arrivals.update(dict.fromkeys(cells.tolist(), self._blocks))
        self._blocks += 1
        return cells

    def _held(self) -> Array:
        return np.concatenate([self._slots[: self._count], self._leaving])

    def _fill(self, cells: Array) -> Array:
        """Put as many as fit in empty slots, and return the rest. The last slot stays empty."""
        fitting = cells[: self._size - 1 - self._count]
        first, self._count = self._count, self._count + len(fitting)
        if self._count >= len(self._slots):
            self._slots = grown(self._slots, self._count + 1, self._size)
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
        slots, arrivals = order >> _STEP_BITS, order & (2**_STEP_BITS - 1)
        entering, leaving = cells[arrivals], self._slots[slots]
        followed = np.flatnonzero(slots[1:] == slots[:-1])
        leaving[followed + 1] = entering[followed]
        stays = np.append(slots[1:] != slots[:-1], True)
        self._slots[slots[stays]] = entering[stays]
        pushed_out = np.empty_like(cells)
        pushed_out[arrivals] = leaving
        return pushed_out

    def save(self, snapshot: Snapshot) -> State:
        while self._incoming is not None:
            self._admit()
        cells = self._held()
        parts = self._pool.read(cells) if len(cells) else ()
        return super().save(snapshot) | {
            "rows": [(places, block.plain()) for places, block in parts],
            "held": self._count,
            "position": self._picks.position,
            "key": self._picks.key,
        }

    async def _restore(self, state: State) -> None:
        cells = np.empty(sum(len(places) for places, _ in state["rows"]), np.int64)
        for places, plain in state["rows"]:
            cells[places] = self._pool.put(Block(*plain))
        self._fill(cells[: state["held"]])
        self._leaving = cells[state["held"] :]
        self._picks.position, self._picks.key = state["position"], state["key"]
        await super()._restore(state)
