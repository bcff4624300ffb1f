"""The thread that a stage owns, and the jobs that closing and checkpoints wait for."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ops.runtime.failure import Failure
from ops.runtime.run import Run
from ops.runtime.threads import Worker

R = TypeVar("R")

Jobs = set[asyncio.Future[Any]]


@dataclass(eq=False)
class StageThread:
    """A stage's hold on one worker and one context. The worker is borrowed at the first job.

    Each job stands in the stage's set `_owned` while it runs, so that closing waits for it. If the
    thread `_calls` users' functions, a checkpoint waits for it too.
    """

    _run: Run
    _place: object
    _context: Context
    _owned: Jobs
    _calls: bool
    _worker: Worker | None = None
    _last: asyncio.Future[Any] | None = None
    _released = False

    def submit(
        self, job: Callable[..., R], *args: object, owned: Jobs | None = None
    ) -> asyncio.Future[R]:
        """Queue a job, which may raise only `Failure`. Never cancel the future.

        With `owned`, the job is another stage's, and no checkpoint waits for it.
        """
        if self._worker is None:
            self._worker = self._run.threads.borrow(self._place)
        future = self._last = self._worker.submit(partial(self._context.run, job, *args))
        if owned is None:
            owned = self._owned
            if self._calls:
                self._run.calls.enter(future)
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
        """Give the worker back, once it has really finished."""
        self._released = True
        if self._last is None and self._worker is not None:
            self._run.threads.give_back(self._place, self._worker)
            self._worker = None

    def _job_done(self, owned: Jobs, future: asyncio.Future[Any]) -> None:
        owned.discard(future)
        self._run.calls.leave(future)
        if future is self._last:
            self._last = None
            if self._released:
                self.release()
        if (error := future.exception()) is not None and not isinstance(error, Failure):
            self._run.abort(error)
