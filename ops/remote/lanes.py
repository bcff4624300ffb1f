"""The lanes of a remote `map`. A lane is a session with a worker, for one chunk at a time."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from ops.calls import CallOptions, Step
from ops.remote import wire
from ops.remote.lease import Lease
from ops.remote.map_service import Mapped, MapService
from ops.remote.session import Lost, Session
from ops.runtime import AUTOTUNE, Owner, Scope

Deliver = Callable[[list[Any], wire.Errors, float], None]
"""Takes the outcomes of the next elements of a chunk, and the seconds that they took."""


def cores() -> int:
    """How many cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Lanes(Owner):
    """Owns the sessions. `width` chunks may run at once."""

    def __init__(self, scope: Scope, step: Step, options: CallOptions) -> None:
        super().__init__(scope)
        assert options.workers is not None
        parallelism = options.parallelism or 1
        processes = cores() if parallelism == AUTOTUNE else parallelism
        if step.function.is_async:  # Calls that await can share a process.
            processes = min(processes, cores())
        self._lease = Lease.of(scope, options.workers.executor, processes)
        self._job = self._lease.job(self, step, MapService, (step, options.policy))
        self.width = max(1, self._lease.pool.size) if parallelism == AUTOTUNE else parallelism
        self._sessions: list[Session] = []
        self._idle: list[Session] = []

    async def map(self, elements: list[Any], deliver: Deliver) -> bool:
        """Deliver the outcomes of some of the first `elements`.

        Returns false if the worker died, and any element without an outcome may be the cause.
        A lone element always gets an outcome.
        """
        if not self._idle:
            self._sessions.append(Session(self, self._job))
            self._idle.append(self._sessions[-1])
        session = self._idle.pop()
        attempt = partial(self._attempt, session, elements, deliver)
        try:
            if len(elements) > 1:
                await attempt()
            elif failure := await session.persist(lambda _: attempt(), "this element"):
                deliver([None], {0: RuntimeError(failure)}, 0.0)
        except Lost:
            return False
        finally:
            self._idle.append(session)
        return True

    async def _attempt(self, session: Session, elements: list[Any], deliver: Deliver) -> None:
        if not session.is_open:
            await session.open()
        reply: Mapped | None = await session.call("map", wire.pack(elements, {}))
        while reply is None:
            reply = await session.call("map", wire.pack(elements, {}, apart=True))
        deliver(*await session.unpack(reply.parcel), reply.seconds)
        if reply.running:
            try:
                rest: Mapped = await session.call("rest")
                deliver(*await session.unpack(rest.parcel), rest.seconds)
            except Lost:
                if len(elements) > 1:  # A lone one has had its outcome, and must not get another.
                    raise

    def on_stop(self) -> None:
        for session in self._sessions:
            session.close()
        self._sessions.clear()
        self._idle.clear()
