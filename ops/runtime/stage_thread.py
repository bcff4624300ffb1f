"""The thread that a stage owns, and the jobs that closing waits for."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ops.runtime.failure import Failure
from ops.runtime.run import Run
from ops.runtime.threads import Place, Worker

R = TypeVar("R")

Jobs = set[asyncio.Future[Any]]


@dataclass(eq=False)
class StageThread:
    """A stage's hold on one worker and one context. The worker is borrowed at the first job.

    Each job stands in the stage's set `_owned` while it runs, so that closing waits for it.
    """

    _run: Run
    _place: Place
    context: Context
    _owned: Jobs
    _worker: Worker | None = None
    _last: asyncio.Future[Any] | None = None
    _released = False

    @property
    def busy(self) -> bool:
        """Whether a job has yet to finish."""
        return self._last is not None

    def submit(
        self, job: Callable[..., R], *args: object, owned: Jobs | None = None, wait: float = 0
    ) -> asyncio.Future[R]:
        """Queue a job, which may raise only `Failure`. Never cancel the future.

        With `owned`, the job is another stage's. See `Worker.submit` for `wait`.
        """
        if self._worker is None:
            self._worker = self._run.threads.borrow(self._place)
        owned = self._owned if owned is None else owned
        future = self._last = self._worker.submit(partial(self.context.run, job, *args), wait)
        if future.done():
            self._job_done(owned, future)
        else:
            owned.add(future)
            future.add_done_callback(partial(self._job_done, owned))
        return future

    async def call(self, job: Callable[..., R], *args: object) -> R:
        """Run a job and return its result. Cancelling the wait leaves the job running."""
        return await asyncio.shield(self.submit(job, *args))

    async def idle(self) -> None:
        """Wait until every job has finished."""
        if self._last is not None:
            await asyncio.wait([self._last])

    def release(self) -> None:
        """Give the worker back once it has really finished, and again after any later job."""
        self._released = True
        if self._last is None and self._worker is not None:
            self._run.threads.give_back(self._place, self._worker)
            self._worker = None

    def _job_done(self, owned: Jobs, future: asyncio.Future[Any]) -> None:
        owned.discard(future)
        if future is self._last:
            self._last = None
            if self._released:
                self.release()
        if (error := future.exception()) is not None and not isinstance(error, Failure):
            self._run.abort(error)
