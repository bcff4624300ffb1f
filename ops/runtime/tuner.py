"""The controllers behind `AUTOTUNE`."""

import math
from dataclasses import dataclass

AUTOTUNE = -1

_FIRST_LIMIT = 4
_MIN_SAMPLES = 16
_MIN_SECONDS = 0.02
_NUDGE = 1.25
_WORTHWHILE = 0.3
"""The share of the ideal gain in throughput for which more parallel calls are kept."""
_NEGLIGIBLE = 0.15
"""The share at which they are given up again. Between the two, noise changes nothing."""
_MOST_PATIENCE = 3
_BUSY = 0.8
"""The share of all cores' time beyond which more threads could gain little."""


@dataclass(slots=True)
class _Sample:
    """The calls that have started and ended under one setting."""

    calls: int = 0
    successes: int = 0
    running: int = 0
    seconds: float = 0.0
    squares: float = 0.0
    cpu_seconds: float = 0.0
    awaited: bool = False

    def throughput(self) -> float:
        """By Little's law, which needs no settling time. Slots that stay empty add nothing."""
        return self.running / self.calls * self.successes / (self.seconds + 1e-9)

    def cores_used(self) -> float:
        """How many the calls kept busy, on average."""
        return self.running / self.calls * self.cpu_seconds / (self.seconds + 1e-9)

    def is_within(self, error: float) -> bool:
        """Whether the standard error of the mean duration is at most this share of it."""
        return self.squares <= self.seconds**2 * (error**2 + 1 / self.calls)


class ParallelismTuner:
    """Finds, and follows, the fewest parallel calls that give nearly the best throughput.

    It alternates between measuring its setting and trying a neighbour. A step that pays is
    kept and followed by a longer one. Otherwise the next trial goes the other way, and comes
    later, since a trial that fails costs throughput.
    """

    def __init__(self, most: int, cores: int | None = None) -> None:
        """Give `cores` if the calls run in threads, and so may be computing.

        More threads than cores would then delay the first results, and a trial of fewer would
        waste a core. So it starts at that number, goes below its start only if calls fail, and
        tries no more while the calls keep all cores busy.
        """
        self.limit = min(_FIRST_LIMIT, most, max(2, cores or most))
        self._least_unless_failing = self.limit if cores else 1
        self.round = 0
        """Calls report the round in which they started."""
        self._most = most
        self._cores = cores or math.inf
        self._up = True
        self._factor = 2.0
        self._patience = 0
        self._base: tuple[int, float] | None = None
        """During a trial, the setting that it left, and that setting's throughput."""
        self._sample = _Sample()

    def record(
        self,
        round_: int,
        seconds: float,
        running: int,
        *,
        succeeded: int,
        awaited: bool = True,
        cpu_seconds: float = 0.0,
    ) -> None:
        """Take note of a call that took `seconds`, as one of `running`.

        It was `awaited` if the consumer was waiting for a result as it ended.
        """
        if round_ != self.round:
            return
        sample = self._sample
        sample.calls += 1
        sample.successes += succeeded
        sample.running += running
        sample.seconds += seconds
        sample.squares += seconds * seconds
        sample.cpu_seconds += cpu_seconds
        sample.awaited |= awaited
        if sample.calls >= self.limit and self._is_enough(sample):
            if sample.awaited:
                self._decide(sample)
            else:
                # Calls that only fill the window faster would look like a gain, without end.
                self._go_back()
            self.round += 1
            self._sample = _Sample()

    def _is_enough(self, sample: _Sample) -> bool:
        length = 1 if self._base else max(1, self._patience)
        least = length * max(_MIN_SAMPLES, self.limit)
        if sample.calls >= 64 * least:
            return True
        # The smaller the step, the smaller the gain that has to be told from noise.
        step = self._factor - 1
        if sample.calls < least or sample.seconds < length * self.limit * _MIN_SECONDS / step:
            return False
        return sample.calls >= 4 * least or sample.is_within(_WORTHWHILE * step / 2)

    def _decide(self, sample: _Sample) -> None:
        throughput = sample.throughput()
        least = self._least_unless_failing if sample.successes == sample.calls else 1
        if self._base is not None:
            (few, slow), (many, fast) = sorted([self._base, (self.limit, throughput)])
            share = _WORTHWHILE if self._up else _NEGLIGIBLE
            more_pays = fast > slow * (1 + share * (many / few - 1))
            if more_pays != self._up:
                self._go_back()
                self._turn()
                self._patience = min(self._patience + 1, _MOST_PATIENCE)
                return
            self._factor, self._patience = min(2.0, self._factor * 1.15), 0

        may_rise = self.limit < self._most and sample.cores_used() < _BUSY * self._cores
        if not (may_rise if self._up else self.limit > least):
            self._turn()
        if self._up and not may_rise:
            self._base = None
            return
        self._base = self.limit, throughput
        if self._up:
            self.limit = min(self._most, max(self.limit + 1, round(self.limit * self._factor)))
        else:
            self.limit = max(least, min(self.limit - 1, round(self.limit / self._factor)))

    def _go_back(self) -> None:
        if self._base is not None:
            self.limit, self._base = self._base[0], None

    def _turn(self) -> None:
        self._up, self._factor = not self._up, _NUDGE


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
        self._taken = 0
        self._burst = 0
        """The elements between the last two times that it ran dry. A long while is more."""

    def taking(self, held: int, count: int) -> None:
        """Take note that the consumer asks for `count` elements while `held` are buffered."""
        self._was_full |= held >= self.capacity
        self._taken += held if held < count else count
        if held <= count and self._was_full:
            self.capacity = min(2 * self.capacity, self._most)
            self._burst, self._taken = min(self._taken, self._most), 0
            self._was_full = False
        if held - count <= self.capacity // 2:
            self._unhurried = 0
            return
        self._unhurried += count
        if self._unhurried > max(8 * self.capacity, 2 * self._burst):
            self.capacity = max(self._least, self.capacity * 3 // 4)
            self._unhurried = 0
