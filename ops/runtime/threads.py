"""The threads in which pipelines and actors do blocking work, and how they reach an event loop.

They are our own because the host's pools must stay free for the host, and because the
standard library's and anyio's workers delay the interpreter's exit while a call is stuck.
"""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextvars import Context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from ops.runtime.compat import running_loop
from ops.runtime.shielding import see_through

T = TypeVar("T")
_Inbox = SimpleQueue[Callable[[], None]]
_EXIT_SECONDS = 0.0002
"""An idle thread exits within this time, which is less than it takes to be told by it."""
_TOO_MANY_THREADS = (
    "A pipeline has a thread for each sync function, iterator and file that is at work. Lower "
    "cycle_length or num_parallel_calls, or raise the limits of the process."
)


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> None:
    """Call back on `loop` from any thread. If it has closed, nobody is left to tell."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


def on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Call back at once if `loop` is running this code, and otherwise as `post` does."""
    if running_loop() is loop:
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


class JobThread(threading.Thread):
    """A daemon thread that runs jobs one after another. A job must not raise.

    It exits when it is retired, or has been idle for `idle_timeout` seconds. Any thread may add
    jobs. That takes no lock, so a `KeyboardInterrupt` in the middle of it cannot leave one held.
    """

    def __init__(self, name: str, idle_timeout: float | None = None) -> None:
        super().__init__(name=name, daemon=True)
        self._idle_timeout = idle_timeout
        # A job stays in the queue while it runs, so that `busy` has no gap.
        self._jobs: deque[Callable[[], object]] = deque()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._exiting = False

    @property
    def busy(self) -> bool:
        """Whether a job is running or waiting, or the thread is about to exit."""
        return bool(self._jobs) or self._exiting

    def put(self, job: Callable[[], object]) -> bool:
        """Queue `job`. Return `False` if the thread is exiting, so that the job may never run."""
        # This adds the job and then reads `_exiting`; `run` sets `_exiting` and then looks for
        # jobs. So at least one of the two sees what the other did.
        self._jobs.append(job)
        if self._wakeups.empty():  # One wake-up serves all the jobs that are queued by then.
            self._wakeups.put(None)
        return not self._exiting

    def start(self) -> None:
        # In a free-threaded build a thread inherits its starter's context. This one serves others
        # too, who must not get the first one's `np.errstate`, say, or keep its values alive.
        Context().run(super().start)

    def retire(self) -> None:
        """Exit after the jobs that are queued."""
        self._exiting = True
        self._wakeups.put(None)

    def run(self) -> None:
        while not self._exiting or self._jobs:
            try:
                self._wakeups.get(timeout=self._idle_timeout)
            except Empty:
                self._exiting = True
            while self._jobs:
                self._jobs[0]()  # No variable holds it, so an idle thread keeps no job alive.
                self._jobs.popleft()


def start_thread(name: str, job: Callable[[], object], idle_timeout: float = 0) -> JobThread:
    """Start a thread that runs `job`, and then waits `idle_timeout` seconds for another."""
    thread = JobThread(name, idle_timeout)
    thread.put(job)
    thread.start()
    return thread


class Worker(JobThread):
    """A thread that works for one event loop, and gives the outcome of each job to a future.

    It starts with its first job.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__("aiodataset-worker")
        self.loop = loop
        self._exited: asyncio.Future[None] = loop.create_future()

    def submit(self, job: Callable[[], T], wait: float = 0) -> asyncio.Future[T]:
        """Queue `job`, which may raise. It runs even if the future is cancelled.

        Block the loop for up to `wait` seconds. The future of a job that ends by then is done.
        """
        future: asyncio.Future[T] = self.loop.create_future()
        if not wait:
            self._put_and_start(partial(self._run_job, job, future, []))
            return future
        # Whichever thread first takes the inbox out of the list decides how the outcome travels.
        inbox: _Inbox = SimpleQueue()
        offer, settle = [inbox], None
        try:
            self._put_and_start(partial(self._run_job, job, future, offer))
            settle = inbox.get(timeout=wait)
        except Empty:
            pass
        finally:
            if settle is None and _take(offer) is None:
                settle = inbox.get()
        if settle is not None:
            settle()
        return future

    def _put_and_start(self, job: Callable[[], None]) -> None:
        self.put(job)  # First, so that a new thread need not be woken a second time.
        if self.ident is None:
            try:
                self.start()
            except RuntimeError as error:
                self._jobs.clear()
                error.add_note(_TOO_MANY_THREADS)
                raise

    async def stop(self) -> None:
        """Retire the thread and wait until it has exited. If cancelled, it can be called again."""
        self.retire()
        if self.ident is not None:
            await asyncio.shield(self._exited)  # By then, the future of every job is done.
            self.join()  # This hardly blocks: the thread has nothing left to do but return.

    def run(self) -> None:
        super().run()
        post(self.loop, resolve, self._exited)

    def _run_job(
        self, job: Callable[[], T], future: asyncio.Future[T], offer: list[_Inbox]
    ) -> None:
        try:
            self._answer(offer, partial(resolve, future, job()))
        except BaseException as error:
            self._answer(offer, partial(_reject, future, error))
            del future  # It holds the error, whose traceback holds this frame.

    def _answer(self, offer: list[_Inbox], settle: Callable[[], None]) -> None:
        if (inbox := _take(offer)) is None:
            post(self.loop, settle)
        else:
            inbox.put(settle)


def _take(offer: list[_Inbox]) -> _Inbox | None:
    try:
        return offer.pop()
    except IndexError:
        return None


async def run_to_completion(job: Callable[[], T]) -> T:
    """Make a blocking call in a new thread. A cancellation is raised only after it has returned.

    This is for calls that start or end something, which would leak if they were abandoned.
    """
    worker = Worker(asyncio.get_running_loop())
    result = worker.submit(job)
    if (cancelled := await see_through(worker.stop)) is not None:
        raise cancelled from result.exception()
    return result.result()


class Place(NamedTuple):
    """Where in a plan a thread works."""

    keeper: Hashable
    """The outermost operator that builds the stage anew for each pass or inner dataset."""
    operator: Hashable


class Threads:
    """The workers of one run, lent to stages.

    A worker only ever serves one `Place`. A stage that is built again for each pass of `repeat`,
    or for each inner dataset, therefore finds the thread that it had before.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._idle: dict[Hashable, dict[Hashable, list[Worker]]] = {}
        self._lent: set[Worker] = set()
        self._leaving: list[Worker] = []
        self._retired = False

    def borrow(self, place: Place) -> Worker:
        """Lend a worker that has nothing to do."""
        idle = self._idle.setdefault(place.keeper, {}).get(place.operator)
        worker = idle.pop() if idle else Worker(self._loop)
        self._lent.add(worker)
        return worker

    def give_back(self, place: Place, worker: Worker) -> None:
        """Take back a worker whose jobs have all finished."""
        self._lent.discard(worker)
        if place.keeper in self._idle and not self._retired:
            self._idle[place.keeper].setdefault(place.operator, []).append(worker)
        else:
            self._dismiss([worker])

    def retire_idle(self, keeper: Hashable) -> None:
        """Let the workers of an operator that has ended exit: now, or as they are given back."""
        for workers in self._idle.pop(keeper, {}).values():
            self._dismiss(workers)

    def retire(self) -> None:
        """Let every worker exit after its jobs."""
        self._retired = True
        for keeper in list(self._idle):
            self.retire_idle(keeper)
        for worker in self._lent:
            worker.retire()

    async def join(self) -> None:
        """Wait for the retired workers to exit, except those that were never given back."""
        while self._leaving:
            if (worker := self._leaving[-1]).is_alive():
                worker.join(_EXIT_SECONDS)
            if worker.is_alive():
                await worker.stop()
            self._leaving = [each for each in self._leaving if each.is_alive()]

    def _dismiss(self, workers: list[Worker]) -> None:
        for worker in workers:
            worker.retire()
        self._leaving = [each for each in self._leaving if each.is_alive()] + workers
