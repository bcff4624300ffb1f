"""Where `executor="auto"` runs a function: in a thread until it has proved cheap."""

import gc
import sys
import time
from contextvars import ContextVar
from math import inf
from typing import NamedTuple

from ops.runtime.slices import MOMENT, SLICE

if sys.platform == "linux":
    import resource

STALL = SLICE + 4 * MOMENT
"""A stretch of calls that holds the loop for this many seconds is a stall."""

_LONG_STALL = 0.02
_FIRST_TRIAL = 8
_RETRIAL = 256
_MAX_STALLS = 4
_RESET_AFTER = 100_000


class Profile:
    """What has been learnt of the cost of one function, or of several that run fused.

    A stall on the loop may not be the function's doing, as when another thread held the
    GIL. So a short one only sends it back to a thread for a longer trial. After `_MAX_STALLS`
    it stays there, until the thread has seen no slow call for very long: without that reset,
    one hiccup of the machine would make it ten times slower for the life of the process.
    """

    cheap = False
    _needed = _FIRST_TRIAL
    _streak = _stalls = 0
    _calls_until_reset: float = _RESET_AFTER
    _calls_without_stall = 0
    """Calls in a thread since the last one that was long enough to be a stall."""

    def tried(self, seconds: float, *, complete: bool) -> None:
        """Record one call in a thread. It is `complete` if it reached every fused function."""
        if seconds > MOMENT:
            self._streak = 0
            self.cheap = False
            if self._stalls and seconds > STALL:
                self._stalls += 1
                self._calls_without_stall = 0
        elif complete:
            self._streak += 1
            self._calls_without_stall += 1
            if self._stalls >= _MAX_STALLS and self._calls_without_stall > self._calls_until_reset:
                self._stalls = 0
                self._calls_until_reset *= 10  # It may be slow more seldom than that.
            self.cheap = self._streak >= self._needed and self._stalls < _MAX_STALLS

    def ran(self, calls: int) -> None:
        """Record calls on the loop that did not stall it."""
        self._streak += calls
        if self.cheap and self._streak > _RESET_AFTER:
            self._stalls = 0

    def stalled(self, seconds: float) -> None:
        """Record a stall of the loop, and leave it."""
        self._stalls += _MAX_STALLS if seconds > _LONG_STALL else 1
        self._needed = _RETRIAL
        self._streak = self._calls_without_stall = 0
        self.cheap = False

    def keep_off_loop(self) -> None:
        """Keep off the loop for good."""
        self._stalls, self._calls_until_reset = _MAX_STALLS, inf
        self.cheap = False


class Usage(NamedTuple):
    """This thread's counters, to tell whether a stall was the doing of what it ran."""

    collections: int
    cpu_seconds: float = 0.0
    waits: int = 0

    @classmethod
    def now(cls) -> "Usage":
        if sys.platform == "linux":
            waits = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            return cls(gc.get_count()[2], time.thread_time(), waits)
        return cls(gc.get_count()[2])

    def explains_stall(self) -> bool:
        """Whether, since then, all garbage was collected, or the core was taken away.

        A hypervisor does that with no trace but time in which the thread neither ran nor waited.
        """
        now = self.now()
        if now.collections < self.collections:  # A full collection resets the count.
            return True
        brief = now.cpu_seconds - self.cpu_seconds < STALL
        return sys.platform == "linux" and brief and now.waits == self.waits


current_profile: ContextVar[Profile | None] = ContextVar("current_profile", default=None)


def about_to_block() -> None:
    """Say that the caller may block. If it is an "auto" function, it stays off the loop."""
    if (profile := current_profile.get()) is not None:
        profile.keep_off_loop()
