"""What may differ when a dataset is read again.

This is the one record of it. `shard` and `split` consult it as the pipeline is built, and again
as each inner dataset opens. So does a worker's replacement, to know whether it can read again and
skip what was delivered.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple


class Varies(enum.IntFlag):
    """The reasons why two readings may differ."""

    NEVER = 0
    BY_EPOCH = enum.auto()
    """It is drawn anew for each epoch, as by a seeded shuffle."""
    BY_PROCESS = enum.auto()
    """It follows from a seed or a hash that each process chooses for itself."""
    BY_TIMING = enum.auto()
    UNDECLARED = enum.auto()
    """It comes from a user's iterator, which may or may not repeat itself."""


class Determinism(NamedTuple):
    """How each aspect of a dataset varies. By default, nothing does."""

    order: Varies = Varies.NEVER
    """Which element stands at each position."""
    values: Varies = Varies.NEVER
    """What the elements hold, as after a `random_map`."""
    selection: Varies = Varies.NEVER
    """A function has chosen among such values, so the order varies if it looked at them."""
    timed_levels: int = 0
    """How many levels of batching must be undone to get rid of batches that timing has cut.

    The rows inside such batches keep their order, so unbatching makes them repeatable again.
    """

    def adding(self, order: Varies = Varies.NEVER, values: Varies = Varies.NEVER) -> "Determinism":
        """With further reasons to vary."""
        return self._replace(order=self.order | order, values=self.values | values)

    def union(self, other: "Determinism") -> "Determinism":
        """That of a dataset which is made from both."""
        return Determinism(
            self.order | other.order,
            self.values | other.values,
            self.selection | other.selection,
            max(self.timed_levels, other.timed_levels),
        )

    def selected(self) -> "Determinism":
        """That of what is chosen from these elements by what they hold."""
        return self._replace(selection=self.selection | self.values)

    def unbatched(self) -> "Determinism":
        """That of the rows of these elements."""
        return self._replace(timed_levels=max(0, self.timed_levels - 1))

    @property
    def replayable(self) -> bool:
        """Whether another process is known to read the very same in the same epoch."""
        return not ((self.order | self.values) & ~Varies.BY_EPOCH or self.timed_levels)


DETERMINISTIC = Determinism()

PassOn = Callable[[Determinism], Determinism]
"""Gives the determinism of an operator's output from its input's, or refuses with `ValueError`."""
