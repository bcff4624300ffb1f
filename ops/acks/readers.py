"""Which elements the consumer is done with."""

import asyncio
import math
from collections.abc import Hashable
from typing import Any

from ops.acks.links import Output
from ops.runtime import compat


class Readers:
    """Each task or thread that reads the stream has its last element in hand, until it asks again.

    The stream gives out its `ready` list without telling anyone. So the rest of a chunk waits here,
    and goes there one element at a time. As a `reader`, `None` stands for the current task.
    """

    def __init__(self, root: Output, ready: list[Any]) -> None:
        self._root = root
        self._ready = ready
        self.waiting: list[Any] = []
        """Last first, like `ready`."""
        self._in_hand: dict[Hashable, int] = {}
        """For each reader, the position of the first of what it was last given."""

    @property
    def read(self) -> int:
        """The position of the first element that nobody has been given."""
        return self._root.position - len(self._ready) - len(self.waiting)

    @property
    def done(self) -> float:
        """The position of the first element that is not done."""
        return min(self.read, min(self._in_hand.values(), default=math.inf))

    def asks(self, reader: Hashable) -> None:
        """`reader` wants more, and so is done with what it had."""
        self._in_hand.pop(reader or asyncio.current_task(), None)
        # A task that has returned was a worker that is through, or has read on behalf of another.
        for each in [each for each in self._in_hand if _has_returned(each)]:
            del self._in_hand[each]

    def takes(self, reader: Hashable, count: int) -> None:
        """`reader` gets the latest `count` elements, or the latest failure."""
        self._in_hand[reader or asyncio.current_task()] = self._root.position - count

    def hand_out(self, reader: Hashable) -> None:
        """Leave just the next element in `ready`, for `reader`."""
        self.waiting += self._ready
        self._ready.clear()
        if self.waiting:
            self._in_hand[reader or asyncio.current_task()] = self.read
            self._ready.append(self.waiting.pop())

    def leave(self) -> None:
        """The block is left without an error. A task that is still at work keeps its element."""
        self.asks(None)
        self._in_hand = {k: v for k, v in self._in_hand.items() if isinstance(k, asyncio.Task)}

    def has_lost_an_element(self) -> bool:
        """Whether the first element that is not done is with a task that has failed."""
        done = self.done
        return any(at == done and _has_failed(each) for each, at in self._in_hand.items())


def _has_failed(reader: Hashable) -> bool:
    return isinstance(reader, asyncio.Task) and reader.done() and not _has_returned(reader)


def _has_returned(reader: Hashable) -> bool:
    if not (isinstance(reader, asyncio.Task) and reader.done()) or reader.cancelled():
        return False
    return not compat.has_raised(reader)
