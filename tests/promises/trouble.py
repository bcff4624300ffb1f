"""Delays and errors for users' functions, and elements whose lives can be watched."""

import asyncio
import threading
import time
import weakref
from collections import Counter

from tests import reference as ref
from tests.reference import BadElement, Failed

alive = weakref.WeakSet()


class Tag:
    """Is in `alive` for as long as it lives."""

    def __init__(self, owner):
        self.owner = owner
        alive.add(self)


class Element(int):
    def __init__(self, _):
        self.tag = Tag("an element")

    def __reduce__(self):
        return Element, (int(self),)


class Tally:
    """Named state: how often each element has passed."""

    def __init__(self):
        self.counts, self._lock = Counter(), threading.Lock()

    def __call__(self, x):
        with self._lock:
            self.counts[int(x)] += 1
        return x

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state):
        self.counts = Counter(state)


class Trouble:
    """What befalls each element in one function or generator. It depends only on the value."""

    def __init__(self, rng, count, sweeping):
        self._salt = rng.getrandbits(32)
        self._slow = rng.choice([0, 0, 0.01 if count > 100 else 0.05])
        self._failing = rng.choice([0, 0, 0.004 if count > 100 else 0.05, 0.2])
        self._waiting = rng.choice([0, 0.3, 1])
        if sweeping:
            self._slow, self._failing = rng.choice([0.004, 0.008]), rng.choice([0, 0, 0.004])
            self._waiting /= 20
        self.make = rng.choice([int, Element])

    def _chance(self, x, purpose):
        return hash((self._salt, purpose, int(x) * 2654435761)) % 10007 / 10007

    def fails(self, x):
        return self._chance(x, 0) < self._failing

    def block(self, x):
        if self._chance(x, 1) < self._slow:
            time.sleep(0.002)

    async def wait(self, x):
        if self._chance(x, 2) < self._waiting:
            await asyncio.sleep(int(self._chance(x, 3) * 4))

    def give(self, x):
        if self.fails(x):
            _local = Tag("a local of a failed call")
            raise BadElement(int(x))
        return self.make(x)

    def mapped(self, events):
        return [e if ref.failed(e) or not self.fails(e) else Failed(str(e)) for e in events]

    def generated(self, numbers):
        """An error ends a generator."""
        events = self.mapped(numbers)
        return events[: next((i + 1 for i, e in enumerate(events) if ref.failed(e)), None)]
