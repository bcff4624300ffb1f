"""The worker's side of a remote `map`: takes chunks through an ordinary chain."""

import asyncio
from collections import deque
from time import perf_counter
from typing import Any, NamedTuple

from ops.calls import DROP, Caller, Chain, Policy, Step, Suspended
from ops.remote import wire
from ops.remote.server import CHUNK_DEADLINE, Service
from ops.runtime import Failure, Signal


class Mapped(NamedTuple):
    """The outcomes of the first elements of a chunk. For a filter, they are its verdicts."""

    parcel: wire.Parcel
    seconds: float
    running: bool
    """Whether a call is still running. `rest` waits for it, and gives its outcome if it has one."""


class MapService(Service):
    """Makes one call at a time."""

    async def begin(self, job: tuple[Step, Policy | None], *args: Any) -> None:
        step, self._policy = job
        self._chain = Chain(self.scope, [step])
        thread = self.thread(self._chain.context)
        self._caller = Caller(self.run, self._chain, thread, self._policy)
        self._pending: deque[Any] = deque()
        self._outcomes: list[Any] = []
        self._progress = Signal(self.run)
        self._since = self._deadline = 0.0

    async def map(self, parcel: wire.Parcel) -> Mapped | None:
        """Begin a chunk, and give at least one outcome; or `None` as `wire.unpack` does."""
        if (unpacked := wire.unpack(parcel)) is None:
            return None
        elements, errors = unpacked
        self._since = perf_counter()
        self._deadline = self._since + CHUNK_DEADLINE
        if 0 in errors:
            self._outcomes.append(self._chain.fail(0, None, errors[0]))
            return self._report(running=False)
        self._pending = deque(elements[: min(errors, default=None)])
        self._task = self.spawn(self._work())
        await asyncio.wait([self._task], timeout=CHUNK_DEADLINE)
        await self._progress.until(lambda: self._outcomes)
        return self._report(running=not self._task.done())

    async def rest(self) -> Mapped:
        """The outcomes that `map` has not given."""
        await asyncio.wait([self._task])
        if self.run.error is not None:
            raise self.run.error
        return self._report(running=False)

    def _report(self, *, running: bool) -> Mapped:
        outcomes = self._outcomes[:]
        del self._outcomes[: len(outcomes)]  # The thread may be adding one.
        errors = {i: each.error for i, each in enumerate(outcomes) if type(each) is Failure}
        for index in errors:
            outcomes[index] = None
        if self._chain.steps[0].kind == "filter":
            outcomes = [each is not DROP for each in outcomes]
        since, self._since = self._since, perf_counter()
        return Mapped(self._parcel(outcomes, errors), self._since - since, running)

    async def _work(self) -> None:
        caller, pending, outcomes = self._caller, self._pending, self._outcomes
        while True:
            if self._chain.awaits or self._policy:
                outcomes.append(await caller.call(pending.popleft()))
            elif suspended := await caller.thread.call(self._work_in_thread):
                outcomes.append(await caller.resume(suspended))
            self._progress.notify()
            if self._policy is not None:
                await caller.thread.idle()  # A call that timed out keeps its lane and its key.
            if not self._may_call():
                return

    def _work_in_thread(self) -> Suspended | None:
        call, pending, outcomes = self._chain.call, self._pending, self._outcomes
        while type(outcome := call(pending.popleft())) is not Suspended:
            outcomes.append(outcome)
            if not self._may_call():
                return None
        return outcome

    def _may_call(self) -> bool:
        return bool(self._pending) and perf_counter() < self._deadline and not self.stopped
