"""What runs in a worker, of either executor: sessions, each with a run of its own."""

import contextvars
import pickle
from typing import Any, NamedTuple

from ops.remote import wire
from ops.remote.pool import Answer
from ops.runtime import Graph, Label, Meter, Owner, Run, Scope

CHUNK_DEADLINE = 0.06
"""Seconds after which a chunk is cut short, and what is ready of it is sent."""


class PortableScope(NamedTuple):
    """What a worker needs to know of the scope of the stage that it works for."""

    label: Label
    read_ahead: bool
    close_timeout: float
    fields: dict[str, Any]
    """Those of the scope's fields that are plain values."""

    @classmethod
    def of(cls, scope: Scope) -> "PortableScope":
        names = "rewrites", "path", "path_varies", "on_demand", "nested", "max_bytes", "restored"
        fields = {name: getattr(scope, name) for name in names}
        return cls(scope.meter.label, scope.run.max_chunk > 1, scope.run.cleanup.timeout, fields)


class Service(Owner):
    """The worker's side of a session. Its public coroutines are the requests."""

    def __init__(self, scope: PortableScope, meter: Meter) -> None:
        run = Run(contextvars.Context(), scope.read_ahead, scope.close_timeout, checkpoints=True)
        super().__init__(Scope(run, meter, **scope.fields))
        self._sent: tuple[list[Any], wire.Errors] = [], {}

    async def begin(self, job: Any, *args: Any) -> None:
        """Get ready for the other requests."""

    async def resend(self) -> wire.Parcel:
        """The last parcel again, with each value on its own."""
        return wire.pack(*self._sent, apart=True)

    async def end(self) -> list[wire.PackedError]:
        """Close as a stream does, and return what users' code raised meanwhile."""
        self.graph().stop()
        await self.graph().join()
        return [wire.pack_error(error) for error in self.run.cleanup.errors]

    def graph(self) -> Graph:
        """The graph of its run."""
        return Graph(self.run, self)

    def _parcel(self, values: list[Any], errors: wire.Errors) -> wire.Parcel:
        self._sent = values, errors
        return wire.pack(values, errors)


class Server:
    """Holds the jobs and sessions of one worker."""

    def __init__(self) -> None:
        self._jobs: dict[bytes, tuple[Any, Meter]] = {}
        self._sessions: dict[bytes, Service] = {}

    async def handle(self, name: str, *args: Any) -> Answer:
        """Answer a request. An error is a value, so no executor ever has to transport one."""
        try:
            return "value", await getattr(self, f"_{name}")(*args)
        except BaseException as error:  # A `CancelledError` too, which Ray would take for a death.
            return "error", wire.pack_error(error)

    async def _ping(self) -> None:
        pass

    async def _install(self, job: bytes, data: bytes, label: Label) -> None:
        # Its sessions share a meter, and with that what they learn of the cost of functions.
        self._jobs[job] = pickle.loads(data), Meter(label)

    async def _forget(self, job: bytes) -> None:
        self._jobs.pop(job, None)

    async def _open(self, session: bytes, job: bytes, scope: PortableScope, *args: Any) -> None:
        (kind, content), meter = self._jobs[job]
        service = self._sessions[session] = kind(scope, meter)
        await service.begin(content, *args)

    async def _call(self, session: bytes, method: str, *args: Any) -> Any:
        return await getattr(self._sessions[session], method)(*args)

    async def _close(self, session: bytes) -> list[wire.PackedError]:
        service = self._sessions.pop(session, None)
        return [] if service is None else await service.end()
