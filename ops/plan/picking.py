"""How an operator that only picks elements says which, without reading any.

A dataset is *indexed* if it is a source that can be read at any position, followed only by such
operators. A position in its output can then be traced back to a row of a source by arithmetic.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ops.elements.permutation import Keys, Numbers

ENDLESS = 2**62
"""The length of an endless indexed dataset. No run gets so far, and int64 has room to spare."""


class Positions(NamedTuple):
    """Some positions in an operator's output."""

    numbers: Numbers
    passes: Keys
    """For each, a hash of the epoch and of the pass of each `repeat` downstream."""


class Picker(ABC):
    """Maps positions in an operator's output to those in its inputs, laid end to end."""

    length: int

    @abstractmethod
    def pick(self, positions: Positions) -> Positions: ...


class Stride(Picker):
    """Picks the positions in a range."""

    def __init__(self, picked: range) -> None:
        self.length = len(picked)
        self._start, self._stop = (picked.start, picked.stop) if picked else (0, 0)
        self._step = picked.step if len(picked) > 1 else ENDLESS  # Or it may be beyond int64.

    def pick(self, positions: Positions) -> Positions:
        return Positions(positions.numbers * self._step + self._start, positions.passes)

    def ends_before(self, position: int) -> bool:
        """Whether it picks nothing from `position` on."""
        return self._stop <= position

    def span_of(self, count: int, position: int) -> int:
        """How many positions from `position` on hold the next `count` that it picks."""
        part = self.seen_from(position)
        return int(min(part.start + (count - 1) * self._step + 1, part.stop))

    def seen_from(self, position: int) -> slice:
        """What it picks, counted from `position`."""
        ahead = self._start - position
        return slice(ahead if ahead > 0 else ahead % self._step, self._stop - position, self._step)
