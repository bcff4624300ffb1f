"""How far event time has got, given the latest time of each partition."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from ops.operators.time_windows.grid import Grid

NEVER = -math.inf
"""The latest time of a partition that has had no element."""


@dataclass(eq=False, slots=True)
class Partition:
    """One of the streams that the input is a mix of. Each is roughly in order by itself."""

    name: Hashable
    latest: float = NEVER
    advanced_at: float = 0.0
    """The clock when `latest` was set."""
    heard_at: float = NEVER
    """The clock at its last element, or `NEVER` while it is idle."""


class Watermark:
    """Says which windows are closed: those that every active partition is `lateness` beyond.

    The answer is exact after each element, so that it does not depend on how the input is cut
    into chunks. Yet the partitions are gone through only once for each window, when the last
    of those that were `_behind` has passed it.
    """

    def __init__(self, grid: Grid, lateness: float, expected: int, idle: float | None) -> None:
        self.closed: float = NEVER
        """The windows with lower numbers are closed. It never goes back."""
        self.latest = NEVER
        """The latest time of any partition."""
        self.clock = 0.0
        """The seconds spent waiting for input. While nobody listens, nobody is silent."""
        self.idle = math.inf if idle is None else idle
        self._grid = grid
        self._lateness = lateness
        self._expected = expected
        self._heard_at = 0.0
        self._partitions: dict[Hashable, Partition] = {}
        self._unseen = Partition(object())
        """Stands for those that are expected, and have yet to give an element."""
        self._active: OrderedDict[Partition, None] = OrderedDict()
        """Those that are not idle, the longest silent first."""
        self._behind: set[Partition] = set()
        """The active ones that keep the window `closed` open."""

    def hear(self, name: Hashable) -> Partition:
        """Take note that the partition of this name has an element, and return it."""
        partition = self._partitions.get(name) or self._add(name)
        if partition.heard_at != self.clock:
            self._wake(partition)
        return partition

    def advance(self, partition: Partition, time: float) -> None:
        """Raise the latest time of `partition` to `time`."""
        partition.latest, partition.advanced_at = time, self.clock
        if time > self.latest:
            self.latest = time
        if partition in self._behind and self._first_open(partition) > self.closed:
            self._behind.remove(partition)
        if not self._behind:
            self._update()

    def next_change(self, open_windows: Iterable[int]) -> float:
        """The clock at which a partition becomes idle or, if all are, the first window closes."""
        if self._active:
            return next(iter(self._active)).heard_at + self.idle
        if (oldest := min(open_windows, default=None)) is None:
            return math.inf
        return self._heard_at + (self._grid.end(oldest) + self._lateness - self.latest)

    def silent(self) -> list[Partition]:
        """The active partitions that have been silent for `idle` seconds."""
        found = []
        for partition in self._active:
            if partition.heard_at + self.idle > self.clock:
                break
            found.append(partition)
        return found

    def set_idle(self, partitions: list[Partition]) -> None:
        """Let these hold nothing back, until they are heard again."""
        for partition in partitions:
            partition.heard_at = NEVER
            self._active.pop(partition, None)
        self._update()

    def _add(self, name: Hashable) -> Partition:
        if not self._partitions:
            self._wake(self._unseen)
        partition = self._partitions[name] = Partition(name)
        if len(self._partitions) >= self._expected:
            self._active.pop(self._unseen, None)
            self._behind.discard(self._unseen)
        return partition

    def _wake(self, partition: Partition) -> None:
        if partition.heard_at == NEVER and self._first_open(partition) <= self.closed:
            self._behind.add(partition)
        partition.heard_at = self._heard_at = self.clock
        self._active[partition] = None
        self._active.move_to_end(partition)

    def _first_open(self, partition: Partition) -> float:
        """The first window that `partition` is not beyond."""
        latest = partition.latest
        return NEVER if latest == NEVER else self._grid.first(latest - self._lateness)

    def _update(self) -> None:
        firsts = {partition: self._first_open(partition) for partition in self._active}
        self.closed = max(self.closed, min(firsts.values(), default=NEVER))
        self._behind = {partition for partition, first in firsts.items() if first <= self.closed}

    def save(self) -> dict[str, Any]:
        """What a checkpoint holds. Silence is not part of it: it starts anew with each run."""
        latest = [(name, partition.latest) for name, partition in self._partitions.items()]
        return {"closed": self.closed, "latest": latest}

    def load(self, state: dict[str, Any]) -> None:
        """Take on what `save` gave."""
        self.closed = state["closed"]
        for name, latest in state["latest"]:
            self.hear(name).latest = latest
            self.latest = max(self.latest, latest)
        self._update()
