"""How the loop waits for a function that runs in a thread.

Timing decides only this, and never where a function runs.
"""

from ops.runtime.slices import MOMENT

_TO_WAIT = 64
_TO_SWEEP = 128

_NOT_WORTH_A_THREAD = 0.00001
"""A few times what it costs to give a call a place of its own in the window."""
_SECONDS_AHEAD = 0.005
"""While all cores are busy, the loop may have to wait about so long for one."""


class Pace:
    """Counts the quick calls in a row of one chain of steps, over all passes and inner datasets.

    The loop waits for a quick function, as that costs less than being woken, and the two threads
    then do not fight for the GIL. A new function gets the benefit of the doubt.
    """

    _streak = _TO_WAIT
    _quick_seconds = MOMENT

    @property
    def waits(self) -> bool:
        """Whether the loop should wait for a job, for one slice at most."""
        return self._streak >= _TO_WAIT

    @property
    def sweeps(self) -> bool:
        """Whether to make many calls without looking at each."""
        return self._streak >= _TO_SWEEP

    def record(self, calls: int, seconds: float) -> None:
        """Note how long some calls took."""
        self._streak = self._streak + calls if seconds <= calls * self._quick_seconds else 0

    def saw_awaitable(self) -> None:
        """Note that the function only starts work for the loop, which is no use to overlap."""
        self._quick_seconds = MOMENT

    def was_late(self) -> None:
        """Note that the loop has waited in vain."""
        self._streak = 0


class ParallelPace(Pace):
    """That of a function whose calls may overlap, on a Python that has no GIL.

    There, two threads beat one for all but the very quickest calls. Only those are waited for.
    """

    _quick_seconds = _NOT_WORTH_A_THREAD
    _seconds_per_call = _SECONDS_AHEAD
    """It starts high, so that the window grows only once there are results to weigh."""

    def record(self, calls: int, seconds: float) -> None:
        # Threads that race here lose a sample, which does no harm.
        super().record(calls, seconds)
        self._seconds_per_call += (seconds / calls - self._seconds_per_call) / 8

    @property
    def calls_ahead(self) -> int:
        """How many calls a thread needs in line, so as not to run out before the loop adds more."""
        return int(_SECONDS_AHEAD / (self._seconds_per_call + 1e-9))
