"""Single attempts on workers, for a `map` whose limits and retries must stay in this process."""

import asyncio
from functools import partial
from typing import Any

from ops.calls import CallOptions, Step
from ops.calls.options import RemoteAttempts
from ops.remote import wire
from ops.remote.lanes import Lanes
from ops.runtime import Scope, Signal, blame, resolve


class WorkerAttempts(RemoteAttempts):
    """Sends each attempt down a lane, as a chunk of one. The worker keeps only the time limit."""

    def __init__(self, scope: Scope, step: Step, options: CallOptions) -> None:
        self._lanes = Lanes(scope, step, options)
        super().__init__(scope, self._lanes)
        self.width = self._lanes.width
        self._step = step
        self._starting = self._started = False
        self._has_started = Signal(self.run)

    async def ready(self) -> None:
        if not self._starting:
            self._starting = True
            self.spawn(self._start_workers())
        await self._has_started.until(lambda: self._started)

    async def _start_workers(self) -> None:
        await self._lanes.open_all()
        self._started = True
        self._has_started.notify()

    def start(self, element: Any) -> tuple[asyncio.Future[Any], asyncio.Future[None]]:
        outcome = self.run.loop.create_future()
        return outcome, self.spawn(self._attempt(element, outcome))

    async def _attempt(self, element: Any, outcome: asyncio.Future[Any]) -> None:
        await self._lanes.map([element], partial(self._deliver, element, outcome))

    def _deliver(
        self,
        element: Any,
        outcome: asyncio.Future[Any],
        results: list[Any],
        errors: wire.Errors,
        seconds: float,
    ) -> None:
        self.meter.busy += seconds
        if errors:
            resolve(outcome, blame(self.meter, errors[0], self._step.blamed(element)))
        elif results and self._step.kind == "filter":  # The worker has sent only its verdict.
            resolve(outcome, self._step.finish(element, results[0]))
        elif results:
            resolve(outcome, results[0])
