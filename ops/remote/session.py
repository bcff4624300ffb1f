"""The consumer's end of a session: one stage's conversation with one worker."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

from ops.remote import wire
from ops.remote.lease import Job
from ops.remote.pool import Answer, Assignment, RemoteWorker
from ops.remote.server import Closed, PortableScope, Traced
from ops.runtime import Stage

ATTEMPTS = 3
"""How many workers may die over one piece of work before it fails."""

GRACE_SECONDS = 1.0
"""How long past its `timeout` a call may run, before it counts as hung."""

_IMPORT_SECONDS = 30.0
"""How much longer a worker may be silent while it starts on another stage's function."""


class Lost(Exception):
    """The worker has died. The message says how."""


class Silent(Lost):
    """The worker was killed, as it did not answer. Some call there held the GIL, or the loop."""

    def __init__(self, *, alone: bool) -> None:
        super().__init__("it did not answer within the timeout, and was killed")
        self.alone = alone
        """Whether that can only have been this session's call."""


class Session:
    """It can be opened again, on another worker, after it has been closed or lost."""

    def __init__(self, stage: Stage, job: Job) -> None:
        self._stage = stage
        self._job = job
        self._id = b""
        self._assignment = Assignment(job.id)
        self._worker: RemoteWorker | None = None
        self._opening: asyncio.Future[Answer] | None = None
        self._overdue: asyncio.Future[Answer] | None = None
        """The end of a call that has timed out, while it has its grace."""

    @property
    def is_open(self) -> bool:
        """Whether it has a worker that is not known to have died."""
        return self._worker is not None and not self._worker.lost

    async def open(self, *args: Any) -> None:
        """Find a live worker, and begin the job's service there."""
        pool = self._job.lease.pool
        scope = PortableScope.of(self._stage.scope, pool.is_local)
        # Every worker may have died unnoticed, with its machine. That is not the job's doing.
        for _ in range(pool.size + ATTEMPTS):
            self._leave()
            self._id, self._opening = os.urandom(16), None
            self._assignment = Assignment(self._job.id)
            worker = self._worker = pool.assign(self._assignment)
            try:
                _value(await self._job.install(worker))
                self._opening = worker.send("open", self._id, self._job.id, scope, *args)
                _value(await asyncio.shield(self._opening))
                return
            except Lost as error:
                cause = str(error)
        raise RuntimeError(f"the workers of {scope.label} keep dying as they start: {cause}")

    async def resume(self) -> None:
        """Undo `pause`, or else `open`: on another worker, if this one is lost or retired."""
        self._assignment.working = True
        if self._worker is None or self._worker.lost or self._worker.retired:
            await self.open()

    def pause(self) -> None:
        """Say that the service has nothing under way, and nothing to lose with its worker."""
        self._assignment.working = False
        if self._worker is not None:
            self._worker.kill_if_done()

    async def persist(self, attempt: Callable[[str], Awaitable[None]], work: str) -> str | None:
        """Repeat `attempt` while workers die under it. If it has to give up, return the message.

        Each attempt is told how the last worker died.
        """
        cause = "it was found dead"
        for left in range(ATTEMPTS, 0, -1):
            try:
                async with self._job.lease.last_attempt if left == 1 else nullcontext():
                    await attempt(cause)
                return None
            except Lost as lost:
                cause = str(lost)
        return f"{ATTEMPTS} workers in a row died over {work}: {cause}"

    def send(self, method: str, *args: Any) -> asyncio.Future[Answer]:
        """Send a request to the service."""
        assert self._worker is not None
        return self._worker.send("call", self._id, method, *args)

    async def receive(self, answer: asyncio.Future[Answer]) -> Any:
        """What a request gave. It raises `Lost`, or what the request raised."""
        return self._result(await asyncio.shield(answer))

    async def call(self, method: str, *args: Any) -> Any:
        """`send`, then `receive`."""
        return await self.receive(self.send(method, *args))

    async def call_within(self, seconds: float | None, method: str, *args: Any) -> Any:
        """`call`, for a request that the service answers within `seconds` if it can run at all.

        If no answer comes, this kills the worker and raises `Silent`.
        """
        if seconds is None:
            return await self.call(method, *args)
        worker, answer = self._worker, self.send(method, *args)
        assert worker is not None
        await asyncio.wait([answer], timeout=seconds)
        # In steps, so that it takes more than a pause of this process to use up the grace.
        step, waited = GRACE_SECONDS / 4, 0.0
        while not answer.done():
            others = worker.assignments - {self._assignment}
            importing = any(each.starting and each.job != self._job.id for each in others)
            if waited >= (_IMPORT_SECONDS if importing else GRACE_SECONDS):
                worker.kill()
                raise Silent(alone=not any(each.working for each in others))
            await asyncio.wait([answer], timeout=step)
            waited += step
        return self._result(answer.result())

    def _result(self, answer: Answer) -> Any:
        """What a request to the service gave. Any spans that came with it go to the trace."""
        if type(result := _value(answer)) is not Traced:
            return result
        if (tracer := self._stage.meter.tracer) is not None:
            tracer.adopt(result.spans)
        return result.value

    async def outlast(self, method: str, patience: float, *, must_end: bool) -> None:
        """Wait for a request that a timed-out call holds up. If that hangs, replace the worker.

        Others who work there get `patience` seconds to finish. Then the worker is killed under
        them if the call `must_end`, and is otherwise left until they have.
        """
        worker, answer = self._worker, self.send(method)
        assert worker is not None
        self._overdue = answer
        await asyncio.wait([answer], timeout=GRACE_SECONDS)
        self._overdue = None
        if not answer.done():
            worker.retired = True
            self._leave()
            await asyncio.wait([answer], timeout=patience)
        if must_end and not answer.done():
            worker.kill()
            await asyncio.wait([answer])

    def pack(self, values: list[Any], *, apart: bool = False) -> wire.Parcel:
        """A parcel for the service."""
        return wire.pack(values, {}, self._job.lease.pool.is_local, apart=apart)

    async def unpack(self, parcel: wire.Parcel) -> tuple[list[Any], wire.Errors]:
        """The contents of the last parcel that the service sent."""
        self._assignment.starting = False
        while (contents := wire.unpack(parcel)) is None:
            parcel = await self.call("resend")
        return contents

    def close(self) -> None:
        """Close the service. The closing of the stage waits for that."""
        if self._worker is None or self._worker.lost or self._opening is None:
            return self._leave()
        closing = self._close(self._worker, self._assignment, self._id, self._opening)
        self._worker, self._assignment = None, Assignment(self._job.id)
        return self._stage.let_finish(self._stage.spawn(closing))

    async def _close(
        self, worker: RemoteWorker, assignment: Assignment, session: bytes, opening: Awaitable[Any]
    ) -> None:
        closed = Closed([], hung=True)  # It stays so if the stage gives up waiting.
        try:
            await asyncio.shield(opening)  # Or else closing could overtake it.
            if (overdue := self._overdue) is not None:  # It does not get all of `close_timeout`.
                grace = min(GRACE_SECONDS, self._stage.run.cleanup.timeout / 2)
                if not (await asyncio.wait([overdue], timeout=grace))[0]:
                    return
            kind, content = await asyncio.shield(worker.send("close", session))
            closed = content if kind == "value" else Closed([content] * (kind == "error"), False)
            self._stage.run.cleanup.errors.extend(map(wire.unpack_error, closed.errors))
        finally:
            worker.retired |= closed.hung
            worker.release(assignment)

    def _leave(self) -> None:
        """Part from a worker that has nothing of ours to close, or is going to be killed."""
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.release(self._assignment)


def _value(answer: Answer) -> Any:
    kind, content = answer
    if kind == "value":
        return content
    raise Lost(content) if kind == "lost" else wire.unpack_error(content)
