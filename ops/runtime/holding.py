"""What a stage tells of the elements that it holds, so that messages can be acknowledged."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Final, NamedTuple


class Holding(NamedTuple):
    """How far a stage has got with one of its suppliers.

    It states: all but the latest `inputs` elements of that supplier are dealt with, and what was
    made of them has been given, or is among the next `outputs`. Either number may be too high,
    which only delays an acknowledgement. One that is too low can lose a message.
    """

    inputs: float = 0
    """How many elements have come since the oldest that it still needs, counting that one."""
    outputs: int = 0
    """How many elements and failures it has made, and not yet given."""
    one_each: bool = False
    """Whether it has never made more than one output of an input, nor changed their order. It is
    then known where each output of a chunk came from."""
    failure: bool = False
    """Whether the last thing that the supplier gave was a failure, which it still has."""


EVERYTHING: Final = Holding(math.inf)
NOTHING: Final = Holding()
PASSING: Final = Holding(one_each=True)
"""That of a stage that gives each element on at once, or drops it."""


class Arrivals:
    """Knows the oldest element of a stage that gives elements out of order.

    Each element goes to a *place*, such as a slot or an open group, until that is emptied.
    """

    def __init__(self, occupied: Iterable[Hashable] = ()) -> None:
        self._count = 0
        self._first: OrderedDict[Hashable, int] = OrderedDict.fromkeys(occupied, -1)
        """For each place that is occupied, the number of its oldest element."""

    def add(self, place: Hashable) -> None:
        """The next element of the input goes to `place`."""
        self._first.setdefault(place, self._count)
        self._count += 1

    def empty(self, place: Hashable) -> None:
        """All that was in `place` has gone into an output."""
        self._first.pop(place, None)

    @property
    def span(self) -> int:
        """The `inputs` of the stage's `Holding`."""
        return self._count - next(iter(self._first.values()), self._count)
