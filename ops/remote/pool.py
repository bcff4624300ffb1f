"""What a remote executor provides: workers that answer requests, and may die."""

import asyncio
import threading
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, Literal, TypeVar

Answer = tuple[Literal["value", "error", "lost"], Any]
"""The outcome of a request: its result, the `wire.PackedError` that it raised, or a text that
says how its worker died."""


class RemoteWorker(ABC):
    """A process in which a `Server` handles requests, concurrently and in any order."""

    def __init__(self) -> None:
        self.lost = False
        """Whether it has died, or cannot be reached."""
        self.sessions: set[object] = set()
        """The sessions that were assigned to it and are still open: the measure of its load."""

    @abstractmethod
    def send(self, *request: Any) -> asyncio.Future[Answer]:
        """Send a request of plain values. The future always gets an answer: never cancel it."""


W = TypeVar("W", bound=RemoteWorker)


class Pool(ABC, Generic[W]):
    """Up to `size` workers. Each starts when it is first needed, and so does its replacement."""

    name: ClassVar[str]
    """What statistics call this executor."""

    worker_type: type[W]
    """A new instance must take requests at once, and answer them when it is up."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.workers: list[W] = []
        self.closed = False
        self._lock = threading.Lock()  # Streams on several loops may share a cluster.

    def assign(self, session: object) -> W:
        """Give `session` to the least loaded worker, or to a new one if all are in use."""
        with self._lock:
            if self.closed:
                raise RuntimeError("the executor was closed while a stream was using it")
            for worker in [each for each in self.workers if each.lost]:
                self.workers.remove(worker)
                self._discard(worker)
            if not self.size:
                raise RuntimeError("every worker has died, and there is no room for another")
            if len(self.workers) < self.size and all(each.sessions for each in self.workers):
                self.workers.append(self.worker_type())
            worker = min(self.workers, key=lambda each: len(each.sessions))
            worker.sessions.add(session)
            return worker

    def _discard(self, worker: W) -> None:
        """Release whatever a lost worker may still hold."""

    @abstractmethod
    async def close(self) -> None:
        """End every worker. It can be called again if it was cancelled."""


class Cluster(ABC):
    """An executor whose pool belongs to the user, and serves any number of streams."""

    @abstractmethod
    def _pool(self) -> Pool[Any]:
        """The pool, or a `RuntimeError` if it is not open."""


Remote = Literal["process"] | Cluster
