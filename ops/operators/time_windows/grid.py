"""Where windows start and end."""

import math
from fractions import Fraction


class Grid:
    """Numbers the windows: the nth starts at `n * shift`, and lasts for `seconds`.

    It goes by the decimals that the floats spell. In binary, 0.5 // 0.1 is 4 and yet 5 * 0.1 is
    0.5: that window would close on its own element.
    """

    def __init__(self, seconds: float, shift: float | None) -> None:
        self._seconds, self._shift = seconds, shift or seconds
        self._decimal_seconds = Fraction(repr(self._seconds))
        self._decimal_shift = Fraction(repr(self._shift))
        self._is_exact = self._decimal_shift == self._shift
        shifts = self._decimal_seconds / self._decimal_shift
        self.overlap = math.ceil(shifts)
        """The most windows that one time is in."""
        self._is_whole = shifts == self.overlap

    def last(self, time: float) -> int:
        """The last window that has started at `time`."""
        if self._is_exact:
            return int(time // self._shift)
        quotient = time / self._shift
        if abs(quotient - round(quotient)) > 4 * math.ulp(quotient):
            return math.floor(quotient)
        return Fraction(repr(time)) // self._decimal_shift

    def first(self, time: float) -> int:
        """The first window that has not ended at `time`. In a gap, that is after the `last`."""
        if self._is_whole:
            return self.last(time) - self.overlap + 1
        quotient = (time - self._seconds) / self._shift
        error = 8 * math.ulp((abs(time) + self._seconds) / self._shift)
        if abs(quotient - round(quotient)) > error:
            return math.floor(quotient) + 1
        return (Fraction(repr(time)) - self._decimal_seconds) // self._decimal_shift + 1

    def span(self, time: float) -> tuple[int, int]:
        """The `first` and the `last` of the windows that `time` is in."""
        last = self.last(time)
        return last - self.overlap + 1 if self._is_whole else self.first(time), last

    def start(self, number: int) -> float:
        """When that window starts."""
        return number * self._decimal_shift.numerator / self._decimal_shift.denominator

    def end(self, number: int) -> float:
        """When that window ends."""
        return float(number * self._decimal_shift + self._decimal_seconds)
