"""The consumer's end of a session: one stage's conversation with one worker."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

from ops.remote import wire
from ops.remote.lease import Job
from ops.remote.pool import Answer, RemoteWorker
from ops.remote.server import PortableScope
from ops.runtime import Stage

ATTEMPTS = 3
"""How many workers may die over one piece of work before it fails."""


class Lost(Exception):
    """The worker has died. The message says how."""


class Session:
    """It can be opened again, on another worker, after it has been closed or lost."""

    def __init__(self, stage: Stage, job: Job) -> None:
        self._stage = stage
        self._job = job
        self._id = b""
        self._worker: RemoteWorker | None = None
        self._opening: asyncio.Future[Answer] | None = None

    @property
    def is_open(self) -> bool:
        """Whether it has a worker that is not known to have died."""
        return self._worker is not None and not self._worker.lost

    async def open(self, *args: Any) -> None:
        """Find a live worker, and begin the job's service there."""
        pool, scope = self._job.lease.pool, PortableScope.of(self._stage.scope)
        # Every worker may have died unnoticed, with its machine. That is not the job's doing.
        for _ in range(pool.size + ATTEMPTS):
            self._id, self._opening = os.urandom(16), None
            worker = self._worker = pool.assign(self._id)
            try:
                _value(await self._job.install(worker))
                self._opening = worker.send("open", self._id, self._job.id, scope, *args)
                _value(await asyncio.shield(self._opening))
                return
            except Lost as error:
                cause = str(error)
        raise RuntimeError(f"the workers of {scope.label} keep dying as they start: {cause}")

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
        return _value(await asyncio.shield(answer))

    async def call(self, method: str, *args: Any) -> Any:
        """`send`, then `receive`."""
        return await self.receive(self.send(method, *args))

    async def unpack(self, parcel: wire.Parcel) -> tuple[list[Any], wire.Errors]:
        """The contents of the last parcel that the service sent."""
        while (contents := wire.unpack(parcel)) is None:
            parcel = await self.call("resend")
        return contents

    def close(self) -> None:
        """Close the service. The closing of the stage waits for that."""
        worker, self._worker = self._worker, None
        if worker is None:
            return
        worker.sessions.discard(self._id)
        if self._opening is not None and not worker.lost:
            self._stage.let_finish(self._stage.spawn(self._close(worker, self._id, self._opening)))

    async def _close(self, worker: RemoteWorker, session: bytes, opening: Awaitable[Any]) -> None:
        await asyncio.shield(opening)  # Or else closing could overtake it.
        kind, errors = await asyncio.shield(worker.send("close", session))
        if kind != "lost":
            packed = errors if kind == "value" else [errors]
            self._stage.run.cleanup.errors.extend(map(wire.unpack_error, packed))


def _value(answer: Answer) -> Any:
    kind, content = answer
    if kind == "value":
        return content
    raise Lost(content) if kind == "lost" else wire.unpack_error(content)
