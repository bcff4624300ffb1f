"""`throttle`."""

import asyncio
import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from ops.runtime.run import Scope
from ops.runtime.stage import Stage


@dataclass(frozen=True, eq=False)
class Rate:
    """The limit of one `throttle`, which holds over all its passes in a run."""

    count: int
    per: float


class Throttle(Stage[Any]):
    """Lets at most `count` elements through in any `per` seconds.

    They go one to a pull. A whole chunk could wait downstream and leave together with the next.
    """

    saved = ("_held",)

    def __init__(self, scope: Scope, upstream: Stage[Any], rate: Rate) -> None:
        super().__init__(scope, upstream)
        self.paced = True
        self._upstream = upstream
        self._count, self._per = rate.count, rate.per
        self._held: list[Any] = []
        self._expiries: deque[float] = self.run.memory.setdefault(rate, deque())
        self._busy_until = -math.inf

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
            # A period whose allowance ran out counts as busy in full. The wait alone would
            # hide the limit behind any stage that fills most of the period.
            self.meter.busy += min(self._per, expiries[0] - self._busy_until)
            self._busy_until = expiries[0]
            await asyncio.sleep(expiries[0] - now)
