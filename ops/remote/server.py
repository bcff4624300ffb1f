"""What runs in a worker, of either executor: sessions, each with a run of its own."""

import contextlib
import contextvars
import os
import pickle
from time import monotonic
from typing import Any, NamedTuple

from ops.remote import wire
from ops.remote.pool import Answer
from ops.runtime import Graph, Label, Meter, Owner, Run, Scope
from ops.runtime.tracer import Recorder, Tracer, WorkerSpans

KEPT_JOBS = 8
"""For how many stages a worker that outlives runs keeps the function, with all that it holds."""


class PortableScope(NamedTuple):
    """What a worker needs to know of the scope of the stage that it works for."""

    label: Label
    read_ahead: bool
    close_timeout: float
    out_of_band: bool
    """Whether large arrays travel beside their pickles."""
    fields: dict[str, Any]
    """Those of the scope's fields that are plain values."""
    is_traced: bool
    directory: str | None
    """The consumer's working directory, for a worker on its machine."""

    @classmethod
    def of(cls, scope: Scope, is_local: bool) -> "PortableScope":
        names = "rewrites", "path", "path_varies", "on_demand", "nested", "max_bytes", "restored"
        fields = {name: getattr(scope, name) for name in names}
        run, label, tracer = scope.run, scope.meter.label, scope.meter.tracer
        is_traced = tracer is not None and tracer.recorder.is_on
        directory = working_directory() if is_local else None
        read_ahead = run.max_chunk > 1
        return cls(label, read_ahead, run.cleanup.timeout, is_local, fields, is_traced, directory)


def working_directory() -> str | None:
    """That of this process, unless it has been removed."""
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()
    return None


class Traced(NamedTuple):
    """What a request of a traced session gives."""

    value: Any
    spans: WorkerSpans


class Closed(NamedTuple):
    """How a session has ended."""

    errors: list[wire.PackedError]
    """What users' code raised meanwhile."""
    hung: bool
    """Whether a call was still running after `close_timeout`."""


class Service(Owner):
    """The worker's side of a session. Its public coroutines are the requests."""

    def __init__(self, scope: PortableScope, meter: Meter) -> None:
        run = Run(contextvars.Context(), scope.read_ahead, scope.close_timeout, checkpoints=True)
        super().__init__(Scope(run, meter, **scope.fields))
        self._out_of_band = scope.out_of_band
        self._sent: tuple[list[Any], wire.Errors] = [], {}

    async def begin(self, job: Any, *args: Any) -> None:
        """Get ready for the other requests."""

    async def resend(self) -> wire.Parcel:
        """The last parcel again, with each value on its own."""
        return wire.pack(*self._sent, self._out_of_band, apart=True)

    async def end(self) -> Closed:
        """Close as a stream does."""
        cleanup, start = self.run.cleanup, monotonic()
        self.graph().stop()
        await self.graph().join()
        self._sent = [], {}
        hung = monotonic() - start >= cleanup.timeout
        return Closed([wire.pack_error(error) for error in cleanup.errors], hung)

    def graph(self) -> Graph:
        """The graph of its run."""
        return Graph(self.run, self)

    def _parcel(self, values: list[Any], errors: wire.Errors) -> wire.Parcel:
        self._sent = values, errors
        return wire.pack(values, errors, self._out_of_band)


class Server:
    """Holds the jobs and sessions of one worker."""

    def __init__(self, directory: str | None = None) -> None:
        self._directory = directory
        """The consumer's working directory when last heard of. `init` may have chosen another."""
        self._jobs: dict[bytes, tuple[Any, Meter]] = {}
        self._kept: dict[Label, tuple[bytes, Any]] = {}
        """The latest stages' jobs, each with its version, for later runs."""
        self._sessions: dict[bytes, Service] = {}

    async def handle(self, name: str, *args: Any) -> Answer:
        """Answer a request. An error is a value, so no executor ever has to transport one."""
        try:
            return "value", await getattr(self, f"_{name}")(*args)
        except BaseException as error:  # A `CancelledError` too, which Ray would take for a death.
            return "error", wire.pack_error(error)

    async def _ping(self) -> None:
        pass

    async def _install(self, job: bytes, label: Label, version: bytes | None, data: bytes) -> None:
        self._kept.pop(label, None)  # First, since it may hold a model.
        self._add(job, label, version, pickle.loads(data))

    async def _reuse(self, job: bytes, label: Label, version: bytes) -> bool:
        if kept := label in self._kept and self._kept[label][0] == version:
            self._add(job, label, *self._kept.pop(label))
        return kept

    def _add(self, job: bytes, label: Label, version: bytes | None, content: Any) -> None:
        # Its sessions share a meter, and with that what they learn of the cost of functions.
        self._jobs[job] = content, Meter(label)
        if version is not None:
            self._kept[label] = version, content
            if len(self._kept) > KEPT_JOBS:
                del self._kept[next(iter(self._kept))]

    async def _forget(self, job: bytes) -> None:
        self._jobs.pop(job, None)

    async def _open(self, session: bytes, job: bytes, scope: PortableScope, *args: Any) -> None:
        (kind, content), meter = self._jobs[job]
        if scope.directory is not None and scope.directory != self._directory:
            os.chdir(scope.directory)
            self._directory = scope.directory
        if scope.is_traced and meter.tracer is None:
            meter.tracer = Tracer(Recorder(), meter.label.name)
        service = self._sessions[session] = kind(scope, meter)
        await service.begin(content, *args)

    async def _call(self, session: bytes, method: str, *args: Any) -> Any:
        service = self._sessions[session]
        value, tracer = await getattr(service, method)(*args), service.meter.tracer
        # Nobody reads an answer that has no value, so its spans wait for the next.
        return value if tracer is None or value is None else Traced(value, tracer.recorder.export())

    async def _close(self, session: bytes) -> Closed:
        service = self._sessions.pop(session, None)
        return Closed([], False) if service is None else await service.end()
