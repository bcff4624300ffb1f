"""Makes calls that cost money or quota: each attempt within the limits, and none of them twice."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import Any, TypeVar

from ops.calls.caller import Caller
from ops.calls.chain import Chain
from ops.calls.limits import excess
from ops.calls.options import Policy, RemoteAttempts
from ops.calls.permits import Costs, Permit
from ops.calls.retries import with_retries
from ops.calls.steps import DROP, Step
from ops.runtime import Failure, Scope, Signal, StageThread, is_stopping

R = TypeVar("R")


class CostlyCaller(Caller):
    """A checkpoint waits for an attempt under way, and goes ahead of every wait between attempts.

    It then holds the element as one that has yet to be called, which is true of it.
    """

    _policy: Policy

    def __init__(
        self,
        scope: Scope,
        chain: Chain,
        thread: StageThread,
        policy: Policy,
        remote: RemoteAttempts | None,
    ) -> None:
        super().__init__(scope.run, chain, thread, policy)
        self._scope = scope
        self._remote = remote
        self._remote_call: asyncio.Future[None] | None = None
        self._costs: Costs = {}
        """Those of the present call."""
        step, limits = chain.steps[0], policy.limits
        self._inline = step.executor == "inline" and not step.function.is_async
        """Whether the user has asked for the loop, which then holds for their other functions."""
        steps = limits.cost_steps(step.label, inline=self._inline) if limits else []
        self._pricers = list(map(self._caller_aside, steps))

    def _caller_aside(self, step: Step) -> Caller:
        """For a function that prepares the call."""
        return Caller(self._run, Chain(self._scope, [step], aside=True), self.thread, None)

    async def call(self, element: Any, first: int = 0) -> Any:
        await self.outlast_timed_out_call()  # The cost functions need its thread.
        blamed, prices = self._chain.steps[0].blamed(element), []
        for pricer in self._pricers:
            if type(price := await pricer.call(blamed)) is Failure:
                return price
            prices.append(price)
        if (error := self._set_costs(prices)) is not None:
            return self._chain.fail(0, element, error)
        return DROP if is_stopping() else await self._with_retries(element, self._policy)

    async def _with_retries(self, element: Any, policy: Policy) -> Any:
        attempt = partial(self._attempt_in_time, element, policy)
        return await with_retries(attempt, policy, self._scope.meter, sleep=self._back_off)

    def _set_costs(self, totals: list[float]) -> ValueError | None:
        """Set the costs of the next call. Return the error, if no limit would ever allow them."""
        self._costs = self._policy.limits.costs(totals) if self._policy.limits else {}
        return excess(self._costs)

    async def _attempt_in_time(self, element: Any, policy: Policy) -> Any:
        await self.outlast_timed_out_call()
        permit = await self._between_attempts(self._permit())
        try:
            if self._remote is None:
                return await super()._attempt_in_time(element, policy)
            outcome, self._remote_call = self._remote.start(element)
            return await outcome
        finally:
            if permit is not None:
                permit.end()

    async def _permit(self) -> Permit | None:
        """Wait until an attempt may begin, by the limits and by any checkpoint."""
        run, limits = self._run, self._policy.limits
        if self._remote is not None:
            await self._remote.ready()
        while limits is not None:
            await self._outlast_checkpoint()
            start = run.loop.time()
            with self._scope.meter.span("wait", "wait for rate limit"):
                permit = await limits.lane.acquire(self._costs)
            self._scope.meter.busy += run.loop.time() - start  # So it shows as the bottleneck.
            if not run.calls.on_hold:
                return permit
            permit.refund()  # Permits that were kept meanwhile would all be used at once.
        return None

    async def _back_off(self, seconds: float) -> None:
        await self._between_attempts(asyncio.sleep(seconds))

    async def outlast_timed_out_call(self) -> None:
        if self._remote_call is not None and not self._remote_call.done():
            await self._between_attempts(asyncio.wait([self._remote_call]))
        await super().outlast_timed_out_call()

    async def _between_attempts(self, wait: Awaitable[R]) -> R:
        calls = self._run.calls
        stage = calls.leave()
        result = await wait
        await self._outlast_checkpoint()
        if stage is not None:
            calls.enter(stage)
        return result

    async def _outlast_checkpoint(self) -> None:
        if (calls := self._run.calls).on_hold:
            await Signal(self._run).until(lambda: not calls.on_hold)
