"""A run's hold on a pool, and the functions that it has sent to the workers."""

import asyncio
import os
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ops.calls import Step
from ops.remote import wire
from ops.remote.pool import Answer, Cluster, Pool, Remote, RemoteWorker
from ops.remote.server import Service
from ops.runtime import Failure, Owner, Scope, Stage, annotate


class Lease(Owner):
    """The pool of one place in a plan. Every pass and inner dataset there shares it."""

    def __init__(self, scope: Scope, executor: Remote, processes: int) -> None:
        super().__init__(scope)
        self._owns = not isinstance(executor, Cluster)
        self.pool: Pool[Any]
        if isinstance(executor, Cluster):
            self.pool = executor._pool()
        else:
            from ops.remote.process_pool import ProcessPool

            self.pool = ProcessPool(processes)
        self.meter.executor = self.pool.name
        self.pickler = self.thread()
        self.last_attempt = asyncio.Lock()
        """Held for a last attempt, so that one whose neighbour kills workers still succeeds."""
        self._jobs: dict[Step, Job] = {}

    @classmethod
    def of(cls, scope: Scope, executor: Remote, processes: int) -> "Lease":
        """The lease for `scope`. If it has to start a pool, that has up to `processes`."""
        key = scope.meter, executor
        if not isinstance(lease := scope.run.services.get(key), cls):
            lease = scope.run.services[key] = cls(scope, executor, processes)
        return lease

    def job(self, user: Stage, step: Step, kind: type[Service], content: object) -> "Job":
        """The job of `step`, kept until `user` has stopped and another step comes."""
        for other, job in list(self._jobs.items()):
            job.users = [each for each in job.users if not each.stopped]
            if other is not step and not job.users:
                self._jobs.pop(other).forget()
        if step not in self._jobs:
            self._jobs[step] = Job(self, (kind, content))
        self._jobs[step].users.append(user)
        return self._jobs[step]

    async def close(self) -> None:
        await super().close()
        while self._jobs:
            self._jobs.popitem()[1].forget()
        if self._owns:
            await self.pool.close()


class Job:
    """A function and its options: pickled once, and sent to each worker once."""

    def __init__(self, lease: Lease, content: object) -> None:
        self.lease = lease
        self.id = os.urandom(16)
        self.users: list[Stage] = []
        self._content = content
        self._pickled: asyncio.Future[bytes] | None = None
        self._installs = WeakKeyDictionary[RemoteWorker, asyncio.Future[Answer]]()

    async def install(self, worker: RemoteWorker) -> Answer:
        """Have `worker` hold the job."""
        if self._pickled is None:
            self._pickled = self.lease.pickler.submit(self._pickle)
        try:
            data = await asyncio.shield(self._pickled)
        except Failure as failure:
            raise failure.error from None
        if worker not in self._installs:
            self._installs[worker] = worker.send("install", self.id, data, self.lease.meter.label)
        return await asyncio.shield(self._installs[worker])

    def forget(self) -> None:
        """Let the workers drop the job."""
        for worker, installed in self._installs.items():
            installed.add_done_callback(partial(self._forget_on, worker))
        self.users.clear()

    def _forget_on(self, worker: RemoteWorker, _: object) -> None:
        worker.send("forget", self.id)

    def _pickle(self) -> bytes:
        try:
            return wire.dumps(self._content)
        except Exception as error:
            annotate(
                error,
                f"The function of the pipeline stage {self.lease.meter.label} is sent to other "
                "processes, so it and all that it refers to must be picklable",
            )
            raise Failure(error) from None
