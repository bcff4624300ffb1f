"""`window_by_time`."""

import contextlib
import copy
import math
from collections.abc import Hashable
from datetime import datetime
from fractions import Fraction
from typing import Any, Self

import numpy as np

from ops.calls.steps import Step
from ops.errors import _LateError
from ops.operators.batch import pull_until
from ops.runtime.run import Scope
from ops.runtime.stage import Stage, State


class Grid:
    """Numbers the windows of `seconds`, by the decimals that the floats spell.

    In binary, 0.5 // 0.1 is 4 and yet 5 * 0.1 is 0.5: that window would close on its own element.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._decimal = Fraction(repr(seconds))
        self._is_exact = self._decimal == seconds

    def number(self, time: float) -> int:
        """The window that `time` is in."""
        if self._is_exact:
            return int(time // self._seconds)
        quotient = time / self._seconds
        if abs(quotient - round(quotient)) > 4 * math.ulp(quotient):
            return math.floor(quotient)
        return Fraction(repr(time)) // self._decimal

    def start(self, number: int) -> float:
        """When that window starts."""
        return number * self._decimal.numerator / self._decimal.denominator


def _as_seconds(timestamp: Any) -> float:
    seconds = math.nan
    if isinstance(timestamp, datetime):
        seconds = timestamp.timestamp()
    elif isinstance(timestamp, np.datetime64):
        seconds = float((timestamp - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    else:
        with contextlib.suppress(TypeError, ValueError):
            seconds = float(timestamp)
    if not abs(seconds) < 1e100:  # So that dividing by a window cannot overflow.
        raise ValueError(
            f"a timestamp must be a datetime or a finite number of seconds, not {timestamp!r}"
        )
    return seconds


class TimestampStep(Step):
    """Takes `(key, element)`, gives `(time, key, element)`, and fails an element that is late."""

    kind = "general"

    def __init__(self, *args: Any, seconds: float, lateness: float, handled: bool) -> None:
        super().__init__(*args, paired=True)
        self._grid = Grid(seconds)
        self._error = _LateError if handled else ValueError
        self._lateness = lateness
        self.state = [-math.inf]

    def start(self) -> Self:
        step = copy.copy(self)
        step.state = [-math.inf]
        return step

    def save(self) -> float:
        return self.state[0]

    def load(self, state: float) -> None:
        self.state[0] = state

    def finish(self, element: Any, result: Any) -> Any:
        time, latest, number = _as_seconds(result), self.state[0], self._grid.number
        if time < latest and number(time) < number(latest - self._lateness):
            raise self._error(
                f"an element with timestamp {time} came after one with {latest} had closed its "
                "window. Raise lateness=, or pass on_late= to take such elements."
            )
        self.state[0] = max(latest, time)
        return time, *element


class TimeWindows(Stage[Any]):
    """Gives `(key, start, elements)` for windows of `seconds`, in the order of their starts.

    The input is `(time, key, element)`, and time advances with it. If `lateness` is `None`,
    the input is `(key, element)`, and the time is the loop's.
    """

    saved = ("_open", "_out")

    def __init__(
        self, scope: Scope, upstream: Stage[Any], seconds: float, lateness: float | None
    ) -> None:
        super().__init__(scope, upstream)
        self._upstream = upstream
        self._grid = Grid(seconds)
        self._lateness = lateness
        self._open: dict[int, dict[Hashable, list[Any]]] = {}
        """The windows by their number, which is their start over `seconds`."""
        self._out: list[Any] = []
        self._current = self._grid.number(self.run.loop.time())

    @property
    def buffered(self) -> int:
        # Statistics are read from any thread, and a loop in Python would see the dicts change.
        held = sum(sum(map(len, groups.values())) for groups in list(self._open.values()))
        return held + sum(len(group) for _, _, group in self._out[:])

    async def _pull(self, n: int) -> list[Any]:
        most, number = 1 if self.scope.frugal else self.run.max_chunk, self._grid.number
        while not self._out:
            if self._lateness is None and self._open:
                following = min(self._open) + 1
                chunk = await pull_until(self._upstream, most, self._grid.start(following))
                if chunk is None:
                    self._current = following
                    self._close(following)
                    continue
            else:
                chunk = await self._upstream.pull(most)
            if not chunk:
                self._close(math.inf)
                break
            if self._lateness is None:
                # A timer may ring a little early, and its window must not open again.
                self._current = max(self._current, number(self.run.loop.time()))
                groups = self._open.setdefault(self._current, {})
                for key, element in chunk:
                    groups.setdefault(key, []).append(element)
                self._close(self._current)
            else:
                for time, key, element in chunk:
                    self._open.setdefault(number(time), {}).setdefault(key, []).append(element)
                self._close(number(max([time for time, _, _ in chunk]) - self._lateness))
        chunk = self._out[:n]
        del self._out[:n]
        return chunk

    def _close(self, before: float) -> None:
        """Give out the windows whose numbers are less than `before`."""
        for number in sorted(n for n in self._open if n < before):
            start = self._grid.start(number)
            self._out += [(key, start, group) for key, group in self._open.pop(number).items()]

    def _snapshot(self) -> State:
        windows = {
            number: {key: group[:] for key, group in groups.items()}
            for number, groups in self._open.items()
        }
        return super()._snapshot() | {"open": windows}

    async def _restore(self, state: State) -> None:
        await super()._restore(state)
        if self._lateness is None and self._open and max(self._open) > self._current:
            self._close(math.inf)  # They are by a clock that has since been reset.
