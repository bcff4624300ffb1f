"""The controllers behind `AUTOTUNE`."""

AUTOTUNE = -1

_MIN_SAMPLES = 16
_MIN_SECONDS = 0.005
_NUDGE = 1.25
_WORTHWHILE = 0.35
"""The share of the ideal gain in throughput for which more parallel calls are kept."""


class ParallelismTuner:
    """Finds, and follows, the fewest parallel calls that give nearly the best throughput.

    It alternates between measuring its setting and trying a neighbour. A step that pays is
    kept and followed by a longer one; otherwise the next trial goes the other way.

    Throughput comes from Little's law, as calls running over seconds a success, and only
    from calls that started under the setting. That needs no settling time, and a setting
    that the load does not fill shows no gain.
    """

    def __init__(self, most: int) -> None:
        self.limit = min(4, most)
        self.round = 0
        """Calls report the round in which they started."""
        self._most = most
        self._up = True
        self._factor = 2.0
        self._base: tuple[int, float] | None = None
        self._calls = self._successes = self._running = 0
        self._seconds = 0.0

    def record(self, round_: int, seconds: float, running: int, *, succeeded: int) -> None:
        """Take note of a call that took `seconds`, as one of `running`."""
        if round_ != self.round:
            return
        self._calls += 1
        self._successes += succeeded
        self._running += running
        self._seconds += seconds
        enough = max(_MIN_SAMPLES, self.limit)
        timed = self._seconds >= _MIN_SECONDS * self.limit or self._calls >= 64 * enough
        if self._calls >= enough and timed:
            self._decide(self._running / self._calls * self._successes / (self._seconds + 1e-9))
            self.round += 1
            self._calls = self._successes = self._running = 0
            self._seconds = 0.0

    def _decide(self, throughput: float) -> None:
        if self._base is not None:
            (few, slow), (many, fast) = sorted([self._base, (self.limit, throughput)])
            more_pays = fast > slow * (1 + _WORTHWHILE * (many / few - 1))
            if more_pays != self._up:
                self.limit, self._base = self._base[0], None
                self._up, self._factor = not self._up, _NUDGE
                return
            self._factor = min(2.0, self._factor * 1.15)

        if self.limit == (self._most if self._up else 1):
            self._up, self._factor = not self._up, _NUDGE
        self._base = self.limit, throughput
        if self._up:
            self.limit = min(self._most, max(self.limit + 1, round(self.limit * self._factor)))
        else:
            self.limit = max(1, min(self.limit - 1, round(self.limit / self._factor)))


class BufferTuner:
    """Sizes a read-ahead buffer by the bursts that it has to absorb.

    A buffer that was full and then ran dry made its producer idle for nothing, so it doubles.
    One whose older half was not needed for a long while shrinks.
    """

    def __init__(self, least: int, most: int) -> None:
        self.capacity = least
        self._least = least
        self._most = max(least, most)
        self._was_full = False
        self._unhurried = 0

    def taking(self, held: int, count: int) -> None:
        """Take note that the consumer asks for `count` elements while `held` are buffered."""
        self._was_full |= held >= self.capacity
        if held <= count and self._was_full:
            self.capacity = min(2 * self.capacity, self._most)
            self._was_full = False
        self._unhurried = self._unhurried + count if held - count > self.capacity // 2 else 0
        if self._unhurried > 8 * self.capacity:
            self.capacity = max(self._least, self.capacity * 3 // 4)
            self._unhurried = 0
