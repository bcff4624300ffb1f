"""`throttle`."""

import asyncio
import math
from collections import deque
from typing import Any

from ops.plan import Op, opaque, tuning
from ops.runtime import Holding, Scope, Stage


class Allowance:
    """Stands for one `throttle`, wherever in a plan it is used, and whichever copy of it runs."""


class Throttle(Op):
    """Lets at most `count` elements through in any `per` seconds, over all its passes in a run."""

    count: int = tuning()
    per: float = tuning()
    allowance: Allowance = opaque()

    one_to_one = keeps_elements = True

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _ThrottleStage(scope, upstream, self)


class _ThrottleStage(Stage):
    """Gives one element to a pull. A whole chunk could wait downstream, and leave with the next."""

    rate_limited = True
    saved = buffers = ("_held",)

    def __init__(self, scope: Scope, upstream: Stage, op: Throttle) -> None:
        super().__init__(scope, upstream)
        self._count, self._per = op.count, op.per
        self._held: list[Any] = []
        self._expiries: deque[float] = self.run.kept_for(op.allowance, deque())
        """When each element that has passed lately stops counting against the limit."""
        self._busy_until = -math.inf

    def holding(self, supplier: Stage) -> Holding:
        return Holding(len(self._held), one_each=True)

    async def _pull(self, n: int) -> list[Any]:
        expiries, clock = self._expiries, self.run.loop.time
        if not self._held:
            self._held = await self.upstream.pull(max(1, min(n, self._count - len(expiries))))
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
            with self.meter.span("wait", "wait for rate limit"):
                await asyncio.sleep(expiries[0] - now)
