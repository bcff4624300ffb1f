"""The open windows, and the two stages for which one time says when they close."""

import math
from collections.abc import Hashable
from typing import Any

from ops.operators.time_windows.grid import Grid
from ops.runtime import Holding, Scope, Snapshot, Stage, State, pull_until, take_first

Groups = dict[Hashable, list[Any]]
"""The elements of one window, by key."""


class WindowsStage(Stage):
    """Holds the open windows. A subclass fills them, and says when they close."""

    saved = ("_open", "_out")
    how_to_hold_less = "make its windows close sooner: with fewer seconds, less lateness, or idle="

    def __init__(self, scope: Scope, upstream: Stage, grid: Grid) -> None:
        super().__init__(scope, upstream)
        self._grid = grid
        self._open: dict[int, Groups] = {}
        """The windows by their number on the grid."""
        self._out: list[tuple[Hashable, float, list[Any]]] = []
        self._taken = 0
        """How many elements have been pulled, and so the position in the input of the next."""
        self._open_since: dict[int, int] = {}
        """For each open window, the position of its oldest element."""
        # An element costs a step for each of its windows, and a chunk must fit a time slice.
        self._chunk_size = 1 if scope.on_demand else max(1, self.run.max_chunk // grid.overlap)

    @property
    def buffered(self) -> int:
        # Statistics are read from any thread, and a loop in Python would see the dicts change.
        held = sum(sum(map(len, groups.values())) for groups in list(self._open.values()))
        return held + sum(len(group) for _, _, group in self._out[:])

    def holding(self, supplier: Stage) -> Holding:
        return Holding(self._taken - self._oldest_position(), len(self._out))

    def _oldest_position(self) -> int:
        """That of the oldest element that is in no output yet, or else of the next to come."""
        return min(self._open_since.values(), default=self._taken)

    def _begin(self, number: int, position: int) -> Groups:
        """Open a window for the element at `position`."""
        self._open_since[number] = position
        groups = self._open[number] = {}
        return groups

    def _close(self, before: float) -> None:
        """Give out the windows whose numbers are less than `before`."""
        for number in sorted([n for n in self._open if n < before]):
            start, groups = self._grid.start(number), self._open.pop(number)
            self._out += [(key, start, group) for key, group in groups.items()]
            del self._open_since[number]

    def _flush(self) -> None:
        """The input has ended or paused."""
        if self.may_flush():
            self._close(math.inf)

    def save(self, snapshot: Snapshot) -> State:
        windows = {n: {k: v[:] for k, v in groups.items()} for n, groups in self._open.items()}
        return super().save(snapshot) | {"open": windows}

    async def _restore(self, state: State) -> None:
        await super()._restore(state)
        self._open_since = dict.fromkeys(self._open, -1)


class ArrivalTimeStage(WindowsStage):
    """Takes `Keyed` elements. Their time is that of the loop's clock."""

    _rang_at = -math.inf
    """A timer may ring a little early, and its window must not open again."""

    async def _pull(self, n: int) -> list[Any]:
        grid = self._grid
        while not self._out:
            if self._open:
                end = grid.end(oldest := min(self._open))
                if (chunk := await pull_until(self.upstream, self._chunk_size, end)) is None:
                    self._rang_at = math.nextafter(end, math.inf)
                    self._close(oldest + 1)
                    continue
            else:
                chunk = await self.upstream.pull(self._chunk_size)
            if not chunk:
                self._flush()
                break
            now = max(self._rang_at, self.run.loop.time())
            first, last = grid.span(now)
            for number in range(first, last + 1):
                groups = self._open.get(number) or self._begin(number, self._taken)
                for key, element in chunk:
                    groups.setdefault(key, []).append(element)
            self._taken += len(chunk)
            self._close(first)
        return take_first(self._out, n)

    async def _restore(self, state: State) -> None:
        await super()._restore(state)
        if self._open and max(self._open) > self._grid.last(self.run.loop.time()):
            self._close(math.inf)  # They are by a clock that has since been reset.


class LatestTimeStage(WindowsStage):
    """Takes `Timed` elements, each of one window and none late. The latest closes windows."""

    def __init__(self, scope: Scope, upstream: Stage, grid: Grid, lateness: float) -> None:
        super().__init__(scope, upstream, grid)
        self._lateness = lateness

    async def _pull(self, n: int) -> list[Any]:
        window_of = self._grid.last
        while not self._out:
            if not (chunk := await self.upstream.pull(self._chunk_size)):
                self._flush()
                break
            for position, (time, key, element) in enumerate(chunk, self._taken):
                groups = self._open.get(number := window_of(time)) or self._begin(number, position)
                groups.setdefault(key, []).append(element)
            self._taken += len(chunk)
            self._close(window_of(max([each.time for each in chunk]) - self._lateness))
        return take_first(self._out, n)
