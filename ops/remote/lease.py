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
from ops.runtime import AUTOTUNE, Failure, Owner, Scope, Stage, annotate


class Lease(Owner):
    """The pool of one place in a plan. Every pass and inner dataset there shares it."""

    def __init__(self, scope: Scope, executor: Remote, calls: int, share: bool) -> None:
        super().__init__(scope)
        self._owns = not isinstance(executor, Cluster)
        self.pool: Pool[Any]
        if isinstance(executor, Cluster):
            self.pool = executor._pool()
        else:
            from ops.remote.process_pool import ProcessPool, cores

            calls = cores() if calls == AUTOTUNE else calls
            self.pool = ProcessPool(min(calls, cores()) if share else calls)
        self.meter.executor = self.pool.name
        self.pickler = self.thread()
        self.last_attempt = asyncio.Lock()
        """Held for a last attempt, so that one whose neighbour kills workers still succeeds."""
        self._jobs: dict[Step, Job] = {}

    @classmethod
    def of(cls, scope: Scope, executor: Remote, calls: int, *, share: bool) -> "Lease":
        """The lease for `scope`, where so many `calls` run at once.

        If it has to start a pool, that has a process for each call. If calls can `share` a
        process, it has no more than one for each core.
        """
        key = scope.meter, executor
        if not isinstance(lease := scope.run.services.get(key), cls):
            lease = scope.run.services[key] = cls(scope, executor, calls, share)
        return lease

    def job(self, user: Stage, step: Step, kind: type[Service], content: object) -> "Job":
        """The job of `step`, kept until `user` has stopped and another step comes."""
        for other, job in list(self._jobs.items()):
            job.users = [each for each in job.users if not each.stopped]
            if other is not step and not job.users:
                self._jobs.pop(other).forget()
        if step not in self._jobs:
            self._jobs[step] = Job(self, step, (kind, content))
        self._jobs[step].users.append(user)
        return self._jobs[step]

    async def close(self) -> None:
        await super().close()
        while self._jobs:
            self._jobs.popitem()[1].forget()
        if self._owns:
            await self.pool.close()


class Job:
    """A function and its options: pickled once in a run, and sent to each worker that lacks it."""

    def __init__(self, lease: Lease, step: Step, content: object) -> None:
        self.lease = lease
        self.id = os.urandom(16)
        self.users: list[Stage] = []
        self._step = step
        self._content = content
        self._pickled: asyncio.Future[tuple[bytes | None, bytes]] | None = None
        self._reuses = WeakKeyDictionary[RemoteWorker, asyncio.Future[Answer]]()
        self._installs = WeakKeyDictionary[RemoteWorker, asyncio.Future[Answer]]()

    async def install(self, worker: RemoteWorker) -> Answer:
        """Have `worker` hold the job."""
        if self._pickled is None:
            self._pickled = self.lease.pickler.submit(self._pickle)
        try:
            version, data = await asyncio.shield(self._pickled)
        except Failure as failure:
            raise failure.error from None
        request = self.id, self._step.label, version
        if version is not None:
            if worker not in self._reuses:
                self._reuses[worker] = worker.send("reuse", *request)
            if (answer := await asyncio.shield(self._reuses[worker])) != ("value", False):
                return answer
        if worker not in self._installs:
            self._installs[worker] = worker.send("install", *request, data)
        return await asyncio.shield(self._installs[worker])

    def forget(self) -> None:
        """Let the workers drop the job."""
        for worker, installed in {**self._reuses, **self._installs}.items():
            if installed.done() or self.lease.pool.is_local:
                self._forget_on(worker, installed)  # Now, since this loop may end with the run.
            else:  # On Ray, it could overtake the request to install.
                installed.add_done_callback(partial(self._forget_on, worker))
        self.users.clear()

    def _forget_on(self, worker: RemoteWorker, _: object) -> None:
        worker.send("forget", self.id)

    def _pickle(self) -> tuple[bytes | None, bytes]:
        try:
            data = wire.dumps(self._content)
        except Exception as error:
            annotate(
                error,
                f"The function of the pipeline stage {self.lease.meter.label} is sent to other "
                "processes, so it and all that it refers to must be picklable",
            )
            raise Failure(error) from None
        return self.lease.pool.version_of(self._step, data), data
