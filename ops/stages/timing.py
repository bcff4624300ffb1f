"""`throttle` and `window_by_time`."""

import asyncio
import copy
import math
from collections import deque
from collections.abc import Hashable
from datetime import datetime
from typing import Any, Self

from ops.runtime.run import Scope
from ops.runtime.stage import Stage, State
from ops.runtime.steps import Step
from ops.stages.batch import pull_until


class Throttle(Stage[Any]):
    """Lets at most `count` elements through in any `per` seconds.

    They go one to a pull. A whole chunk could wait downstream and leave together with the next.
    """

    saved = ("_held",)

    def __init__(self, scope: Scope, upstream: Stage[Any], count: int, per: float) -> None:
        super().__init__(scope, upstream)
        self.paced = True
        self._upstream = upstream
        self._count = count
        self._per = per
        self._held: list[Any] = []
        self._expiries: deque[float] = deque()

    @property
    def buffered(self) -> int:
        return len(self._held)

    async def _pull(self, n: int) -> list[Any]:
        expiries, clock = self._expiries, self.run.loop.time
        if not self._held:
            self._held = await self._upstream.pull(max(1, min(n, self._count - len(expiries))))
            if not self._held:
                return []
        while True:
            now = clock()
            while expiries and expiries[0] <= now:
                expiries.popleft()
            if len(expiries) < self._count:
                expiries.append(now + self._per)
                return [self._held.pop(0)]
            await asyncio.sleep(expiries[0] - now)
            self.meter.busy += clock() - now


class LateError(ValueError):
    """An element came after its window had closed."""


class TimestampStep(Step):
    """Takes `(key, element)`, gives `(time, key, element)`, and fails an element that is late."""

    kind = "general"

    def __init__(self, *args: Any, seconds: float, lateness: float) -> None:
        super().__init__(*args, paired=True)
        self._seconds = seconds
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
        time = result.timestamp() if isinstance(result, datetime) else float(result)
        if not math.isfinite(time):
            raise ValueError(f"a timestamp must be a finite number of seconds, not {result!r}")
        latest = self.state[0]
        if (time // self._seconds + 1) * self._seconds <= latest - self._lateness:
            raise LateError(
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
        self._seconds = seconds
        self._lateness = lateness
        self._open: dict[float, dict[Hashable, list[Any]]] = {}
        """The windows by their number, which is their start over `seconds`."""
        self._out: list[Any] = []

    @property
    def buffered(self) -> int:
        return sum(len(group) for groups in self._open.values() for group in groups.values())

    async def _pull(self, n: int) -> list[Any]:
        most = 1 if self.scope.frugal else self.run.max_chunk
        while not self._out:
            if self._lateness is None and self._open:
                end = (min(self._open) + 1) * self._seconds
                if (chunk := await pull_until(self._upstream, most, end)) is None:
                    self._close(end)
                    continue
            else:
                chunk = await self._upstream.pull(most)
            if not chunk:
                self._close(math.inf)
                break
            if self._lateness is None:
                now = self.run.loop.time()
                chunk = [(now, key, element) for key, element in chunk]
            for time, key, element in chunk:
                self._open.setdefault(time // self._seconds, {}).setdefault(key, []).append(element)
            self._close(max([time for time, _, _ in chunk]) - (self._lateness or 0))
        chunk = self._out[:n]
        del self._out[:n]
        return chunk

    def _close(self, time: float) -> None:
        for number in sorted(n for n in self._open if (n + 1) * self._seconds <= time):
            start = number * self._seconds
            self._out += [(key, start, group) for key, group in self._open.pop(number).items()]

    def _snapshot(self) -> State:
        windows = {
            number: {key: group[:] for key, group in groups.items()}
            for number, groups in self._open.items()
        }
        return super()._snapshot() | {"open": windows}

    async def _restore(self, state: State) -> None:
        await super()._restore(state)
        if (
            self._lateness is None
            and max(self._open, default=0) * self._seconds > self.run.loop.time()
        ):
            self._close(math.inf)  # They are by a clock that has since been reset.
