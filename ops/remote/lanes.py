"""The lanes of a remote `map`. A lane is a session with a worker, for one chunk at a time."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from ops.calls import CallOptions, Step
from ops.remote import wire
from ops.remote.lease import Lease
from ops.remote.map_service import CHUNK_DEADLINE, Mapped, MapService
from ops.remote.session import Lost, Session, Silent
from ops.runtime import AUTOTUNE, Owner, Scope

Deliver = Callable[[list[Any], wire.Errors, float], None]
"""Takes the outcomes of the next elements of a chunk, and the seconds that they took."""


class Lanes(Owner):
    """Owns the sessions. `width` chunks may run at once. Each element gets a single attempt."""

    def __init__(self, scope: Scope, step: Step, options: CallOptions) -> None:
        super().__init__(scope)
        assert options.workers is not None
        parallelism, executor = options.parallelism or 1, options.workers.executor
        self._timeout = None if options.policy is None else options.policy.timeout
        self._keyed = options.key is not None
        self._lease = Lease.of(scope, executor, parallelism, share=step.function.is_async)
        self._job = self._lease.job(self, step, MapService, (step, self._timeout))
        self.width = max(1, self._lease.pool.size) if parallelism == AUTOTUNE else parallelism
        self.fitting = 1
        """How many results like the latest are as much as a chunk should hold."""
        self._sessions: list[Session] = []
        self._idle: list[Session] = []

    async def open_all(self) -> None:
        """Open every session, before any chunk, so that none has to wait for a worker to start."""
        self._sessions += [Session(self, self._job) for _ in range(self.width)]
        self._idle += self._sessions
        await asyncio.wait([self.spawn(session.open()) for session in self._sessions])
        for session in self._idle:
            session.pause()

    async def map(self, elements: list[Any], deliver: Deliver) -> bool:
        """Deliver the outcomes of some of the first `elements`.

        Returns false if the worker died, and any element without an outcome may be the cause.
        A lone element always gets an outcome.
        """
        if not self._idle:
            self._sessions.append(Session(self, self._job))
            self._idle.append(self._sessions[-1])
        session = self._idle.pop()
        try:
            if len(elements) > 1:
                await self._map_on(session, elements, deliver)
            elif error := await self._map_one(session, elements, deliver):
                deliver([None], {0: error}, 0.0)
        except Lost:
            return False
        except RuntimeError as closed:
            if self._lease.pool.closed and self.run.calls.leave():
                # This may be work ahead that nobody will ask for. A checkpoint need not wait for
                # it now, and holds its elements as not yet begun.
                self.run.abort_at_next_read(closed)
                await self.run.loop.create_future()
            raise
        finally:
            self._idle.append(session)
            session.pause()
        return True

    async def _map_one(
        self, session: Session, elements: list[Any], deliver: Deliver
    ) -> Exception | None:
        """Go on through the deaths of workers. Return the element's error, if it is the cause."""
        silent = False

        async def attempt(_: str) -> None:
            nonlocal silent
            silent = False
            try:
                await self._map_on(session, elements, deliver)
            except Silent as silence:
                silent = True
                if not silence.alone:  # A neighbour's call may be the one that hung.
                    raise

        failure = await session.persist(attempt, "this element")
        if silent:
            late = f"the call took longer than timeout={self._timeout:g} seconds"
            return TimeoutError(f"{late}, and its worker was replaced")
        return RuntimeError(failure) if failure else None

    async def _map_on(self, session: Session, elements: list[Any], deliver: Deliver) -> None:
        await session.resume()
        # No call of a chunk begins after its deadline.
        seconds = None if self._timeout is None else CHUNK_DEADLINE + self._timeout
        # The clock starts once the elements are unpickled, which may have imported a library.
        request = partial(session.call, "map" if seconds is None else "load")
        answer = await request(session.pack(elements))
        answer = answer or await request(session.pack(elements, apart=True))
        reply: Mapped = answer if seconds is None else await session.call_within(seconds, "start")
        await self._deliver(session, reply, deliver)
        if reply.running:
            try:
                reply = await session.call_within(seconds, "rest")
                await self._deliver(session, reply, deliver)
            except Lost:
                if len(elements) > 1:  # A lone one has had its outcome, and must not get another.
                    raise
        if reply.timed_out and seconds is not None:  # It keeps its lane and its key.
            await session.outlast("idle", seconds, must_end=self._keyed)

    async def _deliver(self, session: Session, reply: Mapped, deliver: Deliver) -> None:
        results, errors = await session.unpack(reply.parcel)
        self.fitting = reply.parcel.fitting(len(results)) if results else self.fitting
        deliver(results, errors, reply.seconds)

    def on_stop(self) -> None:
        for session in self._sessions:
            session.close()
        self._sessions.clear()
        self._idle.clear()
