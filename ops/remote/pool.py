"""What a remote executor provides: workers that answer requests, and may die."""

import asyncio
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, NoReturn, TypeVar

from ops.calls import Step

Answer = tuple[Literal["value", "error", "lost"], Any]
"""The outcome of a request: its result, the `wire.PackedError` that it raised, or a text that
says how its worker died."""


@dataclass(eq=False)
class Assignment:
    """What a worker's pool knows of one session there."""

    job: bytes
    working: bool = True
    """Whether it would lose anything if the worker were killed now."""
    starting: bool = True
    """Whether it has yet to give a result. Until then its imports may hold the worker up."""


class RemoteWorker(ABC):
    """A process in which a `Server` handles requests, concurrently and in any order.

    Streams on any loop may use it.
    """

    def __init__(self) -> None:
        self.lost = False
        """Whether it has died, or cannot be reached."""
        self.retired = False
        """Whether a call hangs in it. It is then killed as soon as nobody else works there."""
        self.assignments: set[Assignment] = set()
        """Those of its open sessions: the measure of its load."""

    @abstractmethod
    def send(self, *request: Any) -> asyncio.Future[Answer]:
        """Send a request of plain values. The future always gets an answer: never cancel it."""

    @abstractmethod
    def _kill(self) -> None:
        """Have the process killed. It may be dead already."""

    def kill(self) -> None:
        """Give it no more sessions, and kill it now."""
        self.retired = True
        self._kill()

    def kill_if_done(self) -> None:
        """Kill it, if it is retired and nobody would lose anything."""
        if self.retired and not any(each.working for each in self.assignments.copy()):
            self._kill()

    def release(self, assignment: Assignment) -> None:
        """Take note that a session has left."""
        self.assignments.discard(assignment)
        self.kill_if_done()

    def load(self, job: bytes) -> tuple[int, ...]:
        """Less is better. Each job is spread over the workers, since jobs differ in cost."""
        jobs = [each.job for each in self.assignments.copy()]
        return self.retired, jobs.count(job), len(jobs)


W = TypeVar("W", bound=RemoteWorker)


class Pool(ABC, Generic[W]):
    """Up to `size` workers. Each starts when it is first needed, and so does its replacement."""

    name: ClassVar[str]
    """What statistics call this executor."""

    is_local: ClassVar[bool]
    """Whether its workers are on this machine. Large arrays then travel beside their pickles, and
    there is room for a replacement while a retired worker is still alive."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.workers: list[W] = []
        self.closed = False
        self._lock = threading.Lock()  # Streams on several loops may share a cluster.

    def assign(self, assignment: Assignment) -> W:
        """Give a session to the least loaded worker, or to a new one if all are in use."""
        with self._lock:
            if self.closed:
                raise RuntimeError(
                    "the executor was closed while a stream was using it. Read the stream or the "
                    "Loader inside the executor's `with` block."
                )
            for worker in [each for each in self.workers if each.lost]:
                self.workers.remove(worker)
                self._discard(worker)
            if not self.size:
                raise RuntimeError("every worker has died, and there is no room for another")
            counted = [each for each in self.workers if not (each.retired and self.is_local)]
            if len(counted) < self.size and all(each.assignments for each in counted):
                self.workers.append(self._new_worker())
            worker = min(self.workers, key=lambda each: each.load(assignment.job))
            worker.assignments.add(assignment)
            return worker

    def version_of(self, step: Step, data: bytes) -> bytes | None:
        """A name under which workers may keep the pickled `step` for a later run, or `None`."""
        return None

    @abstractmethod
    def _new_worker(self) -> W:
        """A worker that takes requests at once, and answers them when it is up."""

    def _discard(self, worker: W) -> None:
        """Release whatever a lost worker may still hold."""

    @abstractmethod
    async def close(self) -> None:
        """End every worker. It can be called again if it was cancelled."""


class Cluster:
    """An executor whose pool belongs to the user, and serves any number of streams."""

    _open_pool: Pool[Any] | None = None

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot be pickled: a function on a worker cannot use it")

    def _pool(self) -> Pool[Any]:
        if self._open_pool is None:
            raise RuntimeError(f"the executor is not open: use `async with {self!r} as workers`")
        return self._open_pool


Remote = Literal["process"] | Cluster
