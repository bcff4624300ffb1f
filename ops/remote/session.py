"""The consumer's end of a session: one stage's conversation with one worker."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from typing import Any

from ops.remote import wire
from ops.remote.lease import Job
from ops.remote.pool import Answer, RemoteWorker
from ops.remote.server import Setting
from ops.runtime.failure import Failure
from ops.runtime.stage import Stage

ATTEMPTS = 3
"""How many workers may die over one piece of work before it fails."""

Piece = list[Any] | Failure


class Lost(Exception):
    """The worker has died. The message says how."""


class Session:
    """It can be opened again, on another worker, after it has been closed or lost."""

    def __init__(self, stage: Stage[Any], job: Job) -> None:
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
        pool, setting = self._job.lease.pool, Setting.of(self._stage.scope)
        # Every worker may have died unnoticed, with its machine. That is not the job's doing.
        for _ in range(pool.size + ATTEMPTS):
            self._id, self._opening = os.urandom(16), None
            worker = self._worker = pool.assign(self._id)
            try:
                _value(await self._job.install(worker))
                self._opening = worker.send("open", self._id, self._job.id, setting, *args)
                _value(await asyncio.shield(self._opening))
                return
            except Lost as error:
                cause = str(error)
        raise RuntimeError(f"the workers of {setting.label} keep dying as they start: {cause}")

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
            self._stage.spare(self._stage.spawn(self._close(worker, self._id, self._opening)))

    async def _close(
        self, worker: RemoteWorker, session: bytes, opening: asyncio.Future[Answer]
    ) -> None:
        await asyncio.shield(opening)  # Or else closing could overtake it.
        kind, errors = await asyncio.shield(worker.send("close", session))
        if kind != "lost":
            packed = errors if kind == "value" else [errors]
            self._stage.run.cleanup_errors += map(wire.unpack_error, packed)


def _value(answer: Answer) -> Any:
    kind, content = answer
    if kind == "value":
        return content
    raise Lost(content) if kind == "lost" else wire.unpack_error(content)


def pieces(
    values: list[Any], errors: wire.Errors, fail: Callable[[int, BaseException], Failure]
) -> deque[Piece]:
    """The runs of values between the errors, and a failure for each error."""
    result: deque[Piece] = deque()
    start = 0
    for index in sorted(errors):
        if index > start:
            result.append(values[start:index])
        result.append(fail(index, errors[index]))
        start = index + 1
    if start < len(values):
        result.append(values[start:] if start else values)
    return result


def entries(piece: Piece) -> list[tuple[Any, ...]]:
    """A piece, as a checkpoint holds it."""
    return [piece.entry()] if isinstance(piece, Failure) else [("value", each) for each in piece]
