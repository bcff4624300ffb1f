"""The thread that a stage owns, and the jobs that closing and checkpoints wait for."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from ops.runtime.failure import Failure
from ops.runtime.run import Run
from ops.runtime.threads import Worker

if TYPE_CHECKING:
    from ops.runtime.stage import Stage

R = TypeVar("R")


class Thread:
    """A stage's hold on one worker and one context. The worker is borrowed at the first job."""

    def __init__(
        self,
        run: Run,
        home: object,
        context: Context,
        groups: tuple[set[asyncio.Future[Any]], ...],
    ) -> None:
        self._run = run
        self._home = home
        self._context = context
        self._groups = groups
        self._worker: Worker | None = None
        self._last: asyncio.Future[Any] | None = None
        self._released = False

    def submit(
        self, job: Callable[..., R], *args: object, owner: Stage[Any] | None = None
    ) -> asyncio.Future[R]:
        """Queue a job, which may raise only `Failure`. Never cancel the future.

        Closing waits for the job: the closing of this thread's stage, or of another `owner`.
        """
        if self._worker is None:
            self._worker = self._run.threads.borrow(self._home)
            self._run.has_had_work = True
        future = self._last = self._worker.submit(partial(self._context.run, job, *args))
        groups = self._groups if owner is None else (owner._owned,)
        for group in groups:
            group.add(future)
        future.add_done_callback(partial(self._job_done, groups))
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
            self._run.threads.give_back(self._home, self._worker)
            self._worker = None

    def _job_done(
        self, groups: tuple[set[asyncio.Future[Any]], ...], future: asyncio.Future[Any]
    ) -> None:
        for group in groups:
            group.discard(future)
        self._run.stopped_calling(future)
        if future is self._last:
            self._last = None
            if self._released:
                self.release()
        if (error := future.exception()) is not None and not isinstance(error, Failure):
            self._run.abort(error)
