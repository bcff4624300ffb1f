"""`window_by_time`."""

import contextlib
import copy
import math
from collections.abc import Hashable
from datetime import datetime
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from ops.calls import Function, Keyed, KeyStep, Step
from ops.calls.steps import new_record
from ops.errors import _LateError
from ops.operators.ignore_errors import IgnoreErrors
from ops.operators.stepwise import Apply
from ops.plan import Op
from ops.runtime import Determinism, Scope, Snapshot, Stage, State, Varies, pull_until, take_first


class WindowByTime(Op):
    """Gives `(key, start, elements)` for windows of `seconds`, in the order of their starts."""

    seconds: float
    key: Function | None
    timestamp: Function | None
    """Without it, an element's time is that of the loop's clock as it arrives."""
    lateness: float | None
    on_late: Function | None

    selects_by_value = True

    def pass_on(self, given: Determinism) -> Determinism:
        return super().pass_on(given if self.timestamp else given.adding(Varies.BY_TIMING))

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"on_late": self.on_late and True}

    def expand(self) -> Op:
        part = self.label.for_part
        if self.key is None:
            keys = KeyStep.ours(lambda _: None, part("key"))
        else:
            keys = KeyStep(self.key, "auto", part("key"))
        source: Op = Apply.after(self.inputs[0], keys)
        if self.timestamp is not None:
            source = Apply.after(source, _TimestampStep(self.timestamp, self))
        if self.on_late is not None:
            on_late = self.on_late.adapted(lambda call: lambda _, element: call(element))
            source = IgnoreErrors(part("late"), (source,), (_LateError,), on_late, False, None)
        return self.with_inputs(source)

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _TimeWindowsStage(scope, upstream, self)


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


class Timed(NamedTuple):
    """An element with its time and its key."""

    time: float
    key: Hashable
    element: Any


class _TimestampStep(Step):
    """Takes `Keyed` elements, gives `Timed` ones, and fails those that are late."""

    kind, gives = "general", Timed

    def __init__(self, timestamp: Function, op: WindowByTime) -> None:
        label = op.label.for_part("timestamp")
        super().__init__(timestamp.on_field("element"), "auto", label, takes=Keyed)
        self._grid = Grid(op.seconds)
        self._error = _LateError if op.on_late else ValueError
        self._lateness = op.lateness or 0.0
        self._latest = -math.inf

    def start(self) -> Self:
        return copy.copy(self)

    def save(self) -> float:
        return self._latest

    def load(self, state: float) -> None:
        self._latest = state

    def finish(self, element: Keyed, result: Any) -> Timed:
        time, latest, number = _as_seconds(result), self._latest, self._grid.number
        if time < latest and number(time) < number(latest - self._lateness):
            raise self._error(
                f"an element with timestamp {time} came after one with {latest} had closed its "
                "window. Raise lateness=, or pass on_late= to take such elements."
            )
        self._latest = max(latest, time)
        return new_record(Timed, (time, *element))


class _TimeWindowsStage(Stage):
    """Takes `Timed` elements, and time advances with them.

    If `lateness` is `None`, it takes `Keyed` ones, and the time is the loop's.
    """

    saved = ("_open", "_out")

    def __init__(self, scope: Scope, upstream: Stage, op: WindowByTime) -> None:
        super().__init__(scope, upstream)
        self._grid = Grid(op.seconds)
        self._lateness = op.lateness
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
        most, number = 1 if self.scope.on_demand else self.run.max_chunk, self._grid.number
        while not self._out:
            if self._lateness is None and self._open:
                following = min(self._open) + 1
                chunk = await pull_until(self.upstream, most, self._grid.start(following))
                if chunk is None:
                    self._current = following
                    self._close(following)
                    continue
            else:
                chunk = await self.upstream.pull(most)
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
                self._close(number(max([each.time for each in chunk]) - self._lateness))
        return take_first(self._out, n)

    def _close(self, before: float) -> None:
        """Give out the windows whose numbers are less than `before`."""
        for number in sorted(n for n in self._open if n < before):
            start = self._grid.start(number)
            self._out += [(key, start, group) for key, group in self._open.pop(number).items()]

    def save(self, snapshot: Snapshot) -> State:
        windows = {n: {k: v[:] for k, v in groups.items()} for n, groups in self._open.items()}
        return super().save(snapshot) | {"open": windows}

    async def _restore(self, state: State) -> None:
        await super()._restore(state)
        if self._lateness is None and self._open and max(self._open) > self._current:
            self._close(math.inf)  # They are by a clock that has since been reset.
