"""The daemon threads of a run.

They are our own because the host's pools must stay free for the host, and because the
standard library's and anyio's workers delay the interpreter's exit while a call is stuck.
"""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> None:
    """Call back on `loop` from any thread. If it has closed, nobody is left to tell."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


def on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Call back at once if `loop` is running this code, and otherwise as `post` does."""
    if asyncio._get_running_loop() is loop:
        callback()
    else:
        post(loop, callback)


def resolve(future: asyncio.Future[Any], result: object = None) -> None:
    """Give `future` its result, unless its waiter has gone."""
    if not future.done():
        future.set_result(result)


def _reject(future: asyncio.Future[Any], error: BaseException) -> None:
    if not future.done():
        future.set_exception(error)


class Worker(threading.Thread):
    """A thread that runs jobs one after another."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(name="aiodataset-worker", daemon=True)
        self.loop = loop
        self._jobs: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None]
        self._jobs = SimpleQueue()
        self._submitted = 0
        self._finished = 0
        self.exited: asyncio.Future[None] = loop.create_future()

    @property
    def busy(self) -> bool:
        """Whether a job is running or waiting."""
        return self._finished < self._submitted

    def submit(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """Queue `job`. It runs even if the future is cancelled."""
        future: asyncio.Future[T] = self.loop.create_future()
        self._submitted += 1
        self._jobs.put((job, future))
        return future

    def retire(self) -> None:
        """Exit after the jobs that are queued."""
        self._submitted += 1
        self._jobs.put(None)

    def run(self) -> None:
        while self._run_next():
            self._finished += 1
        post(self.loop, resolve, self.exited)

    def _run_next(self) -> bool:
        # A frame of its own, so that an idle thread keeps no job or result alive.
        if (entry := self._jobs.get()) is None:
            return False
        job, future = entry
        try:
            post(self.loop, resolve, future, job())
        except BaseException as error:
            post(self.loop, _reject, future, error)
        return True


class Threads:
    """The workers of one run, lent to stages.

    A worker only ever serves one `home`, a place in the plan. A stage that is built again
    for each pass of `repeat` therefore finds the thread that it had before.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._idle: defaultdict[Hashable, list[Worker]] = defaultdict(list)
        self._all: list[Worker] = []

    def borrow(self, home: Hashable) -> Worker:
        """Lend a worker that has nothing to do."""
        if idle := self._idle[home]:
            return idle.pop()
        worker = Worker(self._loop)
        worker.start()
        self._all.append(worker)
        return worker

    def give_back(self, home: Hashable, worker: Worker) -> None:
        """Take back a worker whose jobs have all finished."""
        self._idle[home].append(worker)

    def retire(self) -> None:
        """Let every worker exit after its jobs."""
        while self._all:
            self._all.pop().retire()

    async def join(self) -> None:
        """Wait for the retired workers to exit, but for those that were never given back."""
        for workers in list(self._idle.values()):
            while workers:
                await asyncio.shield(workers[-1].exited)
                workers.pop().join()  # It has nothing left to do but return.
