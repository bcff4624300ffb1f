"""Feeds: elements that a chain of steps takes one by one, in whichever thread it runs."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any

from ops.runtime.compat import FREE_THREADED
from ops.runtime.meter import Meter
from ops.runtime.stage_thread import Jobs, StageThread


class Feed(ABC):
    """Serves one job."""

    elements: Iterator[Any]
    limit: int
    """The most elements that the job should take."""
    is_endless = True
    """Whether it may have more than those."""
    is_open = True
    """If not, the next element has to be pulled: alone, so that the iterator rests meanwhile."""
    thread: StageThread | None = None
    """The thread in which they have to be taken, if not in any."""
    context: Context | None = None
    """The context in which they have to be taken on the loop."""
    owned: Jobs | None = None
    """The jobs of the stage that has to wait for this one, if not the consumer."""
    meters: list[Meter]
    """Those of the operators that the elements leave on their way."""

    @property
    def waiting(self) -> bool:
        """Whether the job is waiting for a user's iterator, and so is in no call of a step."""
        return False

    @abstractmethod
    def interrupt(self) -> None:
        """From the loop: give no element after the one that is being dealt with."""

    @abstractmethod
    def count(self, seconds: float = 0.0) -> int:
        """How many have been taken since the last count. `seconds` were spent in taking them."""


class ListFeed(Feed):
    """Gives the elements of a list, at the speed of a plain `for`. It is counted only once."""

    is_endless = False

    def __init__(self, elements: list[Any]) -> None:
        self.elements, self.limit = iter(elements), len(elements)
        self.rest: list[Any] = []
        """Those that were not taken, once it has been interrupted."""
        if FREE_THREADED:
            # Two threads that share a list's iterator could both get the same element. So the job
            # takes from the left of a deque, and `interrupt` from the right, until they meet.
            self._queue = deque(elements)
            self.elements = _until_empty(self._queue.popleft)
            self._interrupting = threading.Lock()  # The job does that too, as it ends.

    def interrupt(self) -> None:
        if FREE_THREADED:
            with self._interrupting:
                self.rest += reversed(list(_until_empty(self._queue.pop)))
        else:
            self.rest.extend(self.elements)  # One C call, so no thread gets in between.

    def count(self, seconds: float = 0.0) -> int:
        self.interrupt()
        return self.limit - len(self.rest)


def _until_empty(pop: Callable[[], Any]) -> Iterator[Any]:
    try:
        while True:
            yield pop()
    except IndexError:
        return
