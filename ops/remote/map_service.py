"""The worker's side of a remote `map`: takes chunks through an ordinary chain."""

import asyncio
from collections import deque
from time import perf_counter
from typing import Any, NamedTuple

from ops.calls import DROP, Caller, Chain, Policy, Step, Suspended
from ops.remote import wire
from ops.remote.server import Service
from ops.runtime import Failure, Signal

CHUNK_SECONDS = 0.08
"""The work that a chunk should hold. Its round trip wakes seven threads, whose caches that work
has emptied, and so takes up to 2 ms of processor time."""

CHUNK_DEADLINE = 0.12
"""Seconds after which a chunk is cut short, and what is ready of it is sent."""


class Mapped(NamedTuple):
    """The outcomes of the first elements of a chunk. For a filter, they are its verdicts."""

    parcel: wire.Parcel
    seconds: float
    running: bool
    """Whether a call is still running. `rest` waits for it, and gives its outcome if it has one."""
    timed_out: bool
    """Whether a call is running on after its timeout. `idle` waits for it."""


class MapService(Service):
    """Makes one call at a time, and one attempt at each. The consumer decides on any others."""

    async def begin(self, job: tuple[Step, float | None], *args: Any) -> None:
        step, timeout = job
        self._policy = None if timeout is None else Policy(timeout, 0, ())
        self._chain = Chain(self.scope, [step])
        thread = self.thread(self._chain.context)
        self._caller = Caller(self.run, self._chain, thread, self._policy)
        self._pending: deque[Any] = deque()
        self._outcomes: list[Any] = []
        self._progress = Signal(self.run)
        self._since = self._deadline = 0.0

    async def map(self, parcel: wire.Parcel) -> Mapped | None:
        """`load`, and then `start` unless that has failed."""
        return await self.start() if await self.load(parcel) else None

    async def load(self, parcel: wire.Parcel) -> bool:
        """Take a chunk. If this returns false, it must be sent again, packed apart."""
        if (unpacked := wire.unpack(parcel)) is None:
            return False
        elements, errors = unpacked
        if 0 in errors:
            self._outcomes.append(self._chain.fail(0, None, errors[0]))
        self._pending = deque(elements[: min(errors, default=None)])
        return True

    async def start(self) -> Mapped:
        """Begin the chunk, and give at least one outcome."""
        self._since = perf_counter()
        self._deadline = self._since + CHUNK_DEADLINE
        if not self._pending:
            return self._report(running=False)
        self._task = self.spawn(self._work())
        await asyncio.wait([self._task], timeout=CHUNK_DEADLINE)
        await self._progress.until(lambda: self._outcomes)
        return self._report(running=not self._task.done())

    async def rest(self) -> Mapped:
        """The outcomes that `start` has not given."""
        await asyncio.wait([self._task])
        if self.run.error is not None:
            raise self.run.error
        return self._report(running=False)

    async def idle(self) -> None:
        """Wait for a call that has timed out."""
        await self._caller.thread.idle()

    def _report(self, *, running: bool) -> Mapped:
        outcomes = self._outcomes[:]
        del self._outcomes[: len(outcomes)]  # The thread may be adding one.
        errors = {i: each.error for i, each in enumerate(outcomes) if type(each) is Failure}
        for index in errors:
            outcomes[index] = None
        if self._chain.steps[0].kind == "filter":
            outcomes = [each is not DROP for each in outcomes]
        since, self._since = self._since, perf_counter()
        timed_out = self._caller.thread.busy and not running
        return Mapped(self._parcel(outcomes, errors), self._since - since, running, timed_out)

    async def _work(self) -> None:
        caller, pending, outcomes = self._caller, self._pending, self._outcomes
        while True:
            if self._chain.awaits or self._policy:
                outcomes.append(await caller.call(pending.popleft()))
            elif suspended := await caller.thread.call(self._work_in_thread):
                outcomes.append(await caller.resume(suspended))
            self._progress.notify()
            if caller.thread.busy or not self._may_call():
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
