"""What all the stages of one run share, and how they wait for one another."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Hashable
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any, Final, TypeVar, cast
from weakref import WeakKeyDictionary, ref

from ops.runtime import compat
from ops.runtime.failure import Failure
from ops.runtime.meter import Label
from ops.runtime.slices import current_slicer
from ops.runtime.threads import Threads, post, resolve

if TYPE_CHECKING:
    from ops.acks.tracker import Tracker
    from ops.runtime.graph import Graph
    from ops.runtime.stage import Stage

T = TypeVar("T")

MAX_CHUNK = 2048
"""The most elements that one pull returns."""

_MAX_UNREAD = 10

_calling_runs: ContextVar[tuple[ref[Run], ...]] = ContextVar("aiodataset_runs")
"""The runs whose functions have led to the present code."""


class Waiters(set[asyncio.Future[None]]):
    """A future for each task of a run that is waiting on a `Signal`."""

    def wake_all(self) -> None:
        """Make each look at its condition again, after a change to the whole run."""
        for waiter in list(self):
            resolve(waiter)


class Calls:
    """The calls of users' functions. A checkpoint puts them on hold, and may wait for some."""

    def __init__(self, waiters: Waiters) -> None:
        self._waiters = waiters
        self.on_hold = False
        """While this is true, no stage may begin a call."""
        self.running: Final[dict[object, Stage]] = {}
        """The tasks and thread jobs that may be inside a call, each with its stage."""
        self.on_leave: Callable[[], None] | None = None
        self.may_redo = False
        """Whether a checkpoint may hold a running call as not yet made: it has no named state."""
        self.copy_inputs = False
        """Whether such checkpoints are to be expected, so that inputs are worth copying."""

    def hold(self, on_hold: bool) -> None:
        """Forbid calls, or allow them again."""
        if on_hold != self.on_hold:
            self.on_hold = on_hold
            self.copy_inputs = self.may_redo
            self._waiters.wake_all()  # A stage that works in another process has to tell that.

    def allow_redoing(self, *, expected: bool) -> None:
        """Let checkpoints go ahead of running calls. If `expected`, prepare for the first too."""
        self.may_redo, self.copy_inputs = True, expected

    def are_at_rest(self) -> bool:
        """Whether a checkpoint can be taken now."""
        return all(stage.can_be_cut() for stage in set(self.running.values()))

    # A task that named itself would be in a cycle with its own frame, once it is cancelled. So
    # `work` is by default the current task.

    def enter(self, stage: Stage, work: asyncio.Future[Any] | None = None) -> None:
        """From now on, a checkpoint waits for `work`, unless its `stage` can be cut."""
        self.running[work or asyncio.current_task()] = stage

    def leave(self, work: asyncio.Future[Any] | None = None) -> Stage | None:
        """A checkpoint need not wait for `work` any more. Return its stage, if it had entered."""
        stage = self.running.pop(work or asyncio.current_task(), None)
        if stage is not None:
            self.changed()
            if self.on_leave is not None:
                self.on_leave()
        return stage

    def changed(self) -> None:
        """Make a waiting checkpoint look again."""
        if self.on_hold and self.are_at_rest():
            self._waiters.wake_all()


class Cleanup:
    """What went wrong while stages were closing, for the stream to report as it ends."""

    def __init__(self, timeout: float) -> None:
        self.timeout: Final = timeout
        self.errors: Final[list[BaseException]] = []
        """What users' code raised while it was being closed."""
        self.unread: Final[list[str]] = []
        """A description of each failure that was still in a buffer."""
        self._left_behind: list[Label] = []

    def drop(self, failure: Failure) -> None:
        """Take note of a failure that nobody will read."""
        error = failure.release()
        if len(self.unread) < _MAX_UNREAD:
            self.unread.append("\n".join([repr(error), *getattr(error, "__notes__", [])[:1]]))

    def leave_behind(self, work: asyncio.Future[Any], label: Label) -> None:
        """Give up on a task or thread job that would not stop."""
        self._left_behind.append(label)
        if isinstance(work, asyncio.Task):
            if not work.cancelling():  # It has been cleaning up all this time.
                work.cancel()
            compat.disown(work)

    def report(self) -> list[BaseException]:
        """Warn once for each stage that had work left behind, and hand over the errors."""
        labels, errors = dict.fromkeys(self._left_behind), self.errors[:]
        self._left_behind.clear()
        self.errors.clear()
        for label in labels:
            limit = f"close_timeout={self.timeout:g} seconds"
            message = f"A call in the pipeline stage {label} did not stop within {limit}"
            label.warn(f"{message}, and was left behind.", RuntimeWarning)
        return errors


class Run:
    """One run of a graph of stages, on the running loop.

    Stages only read its attributes. What they may change, they change through a method, here or
    on one of its parts.
    """

    def __init__(self, context: Context, read_ahead: bool, close_timeout: float, checkpoints: bool):
        self.loop: Final = asyncio.get_running_loop()
        self.context: Final = context.copy()
        self.context.run(_calling_runs.set, (*context.get(_calling_runs, ()), ref(self)))
        self.started_at: Final = time.monotonic_ns()
        self.max_chunk: Final = MAX_CHUNK if read_ahead else 1
        self.checkpoints: Final = checkpoints
        """Whether anyone can ask for a checkpoint of this run."""
        self.is_durable = False
        """Whether it stores its checkpoints, so that a later run resumes from the last."""
        self.graph: Callable[[], Graph | None] = lambda: None
        """A weak reference, which the graph sets."""
        self.tracker: Tracker | None = None
        """Made by the first source that acknowledges its messages."""
        self.on_hold_up: Callable[[bool, bool], None] | None = None
        """Tells a sink whether a source is full, and whether messages wait for a checkpoint."""

        self.slicer: Final = current_slicer()
        self.threads: Final = Threads(self.loop)
        self.waiters: Final = Waiters()
        self.calls: Final = Calls(self.waiters)
        self.cleanup: Final = Cleanup(close_timeout)
        self.branches: Final[list[Any]] = []
        """The `Branch` of each `tap` that still has to be drained."""
        self.services: Final[dict[Hashable, Stage]] = {}
        """Stages with no elements that outlive a pass, such as a pool's. They close last."""
        self._kept: WeakKeyDictionary[object, Any] = WeakKeyDictionary()

        self.finishing = False
        """Sources give nothing more. An input that ends may therefore only have paused."""
        self.flushes = True
        """Whether stages give out what is incomplete when their input pauses."""
        self.final_error: BaseException | None = None
        """Why the run is finishing, if a source has failed. It is raised in place of the end."""
        self.error: BaseException | None = None
        """Why the run cannot go on. Every wait and every pull raises it."""
        self._postponed: BaseException | None = None
        """What becomes `error` at the consumer's next read."""
        self._between_reads = False
        self.unresumable: Label | None = None
        """A stage that has read an iterator whose position no checkpoint can hold."""

    @property
    def keeps_ended_inputs(self) -> bool:
        """Whether a stage must leave an input open that has ended.

        A checkpoint holds nothing of a closed stage, so a resumed run could not acknowledge the
        last messages of a source above it.
        """
        return self.is_durable and self.tracker is not None

    def is_calling(self) -> bool:
        """Whether the present code is one of this run's functions, or was started by one."""
        return any(run() is self for run in _calling_runs.get(()))

    def kept_for(self, owner: object, initial: T) -> T:
        """What `owner` keeps from one pass to the next, which is `initial` the first time."""
        return cast(T, self._kept.setdefault(owner, initial))

    def forbid_checkpoints(self, culprit: Label) -> None:
        """Make every later checkpoint fail, with a message that names `culprit`."""
        self.unresumable = culprit

    def finish(self, flush: bool) -> None:
        """Make the sources pause."""
        self.finishing, self.flushes = True, flush
        self.waiters.wake_all()

    def finish_with(self, error: BaseException) -> None:
        """End the run with `error`, once the consumer has had what the sources gave before it."""
        if (graph := self.graph()) is None or graph.consumer is None:
            self.abort(error)
        elif self.final_error is None:
            self.final_error = error
            graph.finish(flush=False)

    def abort(self, error: BaseException) -> None:
        """End the run with `error`, unless it has ended already."""
        if self.error is None:
            self.error = error
            self.waiters.wake_all()

    def abort_at_next_read(self, error: BaseException) -> None:
        """As `abort`, but a consumer that reads no more can still take a checkpoint."""
        # A checkpoint has to wait for the branch of a tap that has stopped.
        if self._between_reads and not any(b.orphaned and not b.ended for b in self.branches):
            self._postponed = error
        else:
            self.abort(error)

    def begin_read(self) -> None:
        """The consumer waits for elements, until it calls `end_read`."""
        self._between_reads = False
        self.abort_if_postponed()

    def abort_if_postponed(self) -> None:
        """Call this before waiting for elements, which may now never come."""
        if self._postponed is not None:
            self.abort(self._postponed)

    def end_read(self) -> None:
        """The consumer has stopped waiting."""
        self._between_reads = True

    async def drain_branches(self) -> None:
        """Wait for the end of every branch. One that has failed raises its `Failure`."""
        for branch in self.branches[:]:
            await branch.pull(1)


class Signal:
    """Lets tasks wait until a condition on a stage's state holds."""

    __slots__ = ("_run", "waiters")

    def __init__(self, run: Run) -> None:
        self._run = run
        self.waiters: list[asyncio.Future[None]] = []

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true. Whoever makes it true must notify."""
        run, waiters = self._run, self.waiters
        while run.error is None:
            if condition():
                return
            waiter = run.loop.create_future()
            waiters.append(waiter)
            run.waiters.add(waiter)
            try:
                if not condition():  # A thread may have notified just before we enlisted.
                    await waiter
            finally:
                run.waiters.discard(waiter)
                if waiter in waiters:
                    with contextlib.suppress(ValueError):
                        waiters.remove(waiter)
        raise run.error

    def notify(self) -> None:
        """Wake the waiters, from the loop."""
        while self.waiters:
            try:
                resolve(self.waiters.pop())
            except IndexError:  # A thread took the last one.
                return

    def notify_from_thread(self) -> None:
        """Wake the waiters, from any thread."""
        with contextlib.suppress(IndexError):
            while True:
                post(self._run.loop, resolve, self.waiters.pop())
