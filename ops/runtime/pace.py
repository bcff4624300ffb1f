"""How the loop waits for a function that runs in a thread.

Timing decides only this, and never where a function runs.
"""

from ops.runtime.slices import MOMENT

_TO_WAIT = 64
_TO_SWEEP = 128


class Pace:
    """Counts the quick calls in a row of one chain of steps, over all passes and inner datasets.

    The loop waits for a quick function, as that costs less than being woken, and the two threads
    then do not fight for the GIL. A new function gets the benefit of the doubt.
    """

    _streak = _TO_WAIT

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
        self._streak = self._streak + calls if seconds <= calls * MOMENT else 0

    def was_late(self) -> None:
        """Note that the loop has waited in vain."""
        self._streak = 0
