"""The stage protocol, and the lifetime of a stage's tasks."""

from __future__ import annotations

import asyncio
import copy
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextvars import Context
from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet

from ops.runtime import compat
from ops.runtime.cleaning_up import is_cleaning_up
from ops.runtime.failure import Failure
from ops.runtime.feed import Feed
from ops.runtime.holding import EVERYTHING, Holding
from ops.runtime.scope import Scope
from ops.runtime.snapshots import Snapshot, State
from ops.runtime.stage_thread import StageThread
from ops.runtime.threads import Place
from ops.runtime.tracer import Tracer

T = TypeVar("T")

_stopping: WeakSet[asyncio.Task[Any]] = WeakSet()


_IS_STOPPED = attrgetter("stopped")
_IS_CLOSED = attrgetter("_closed")


def is_stopping() -> bool:
    """Whether the current task has been cancelled by its stage.

    `Task.cancelling` cannot tell: a timeout raises it too, and a failed TaskGroup leaves it raised.
    """
    return asyncio.current_task() in _stopping


def _has_returned(work: asyncio.Future[Any]) -> bool:
    """Whether `work` holds nothing any more: neither a thread, nor a traceback with elements."""
    return isinstance(work, asyncio.Task) and work.done() and not work.cancelled()


class Stage(ABC):
    """One operator at work. Its consumer pulls it, a chunk at a time.

    Invariant: at every `await` in `_pull`, all that the stage has taken from its inputs is
    in its attributes, never only in a local variable. A pull can then be cancelled without
    loss, and a checkpoint can read a stage whose pull is waiting. For the same reason a
    pull never awaits users' code: that runs in a task from `spawn`, or in a thread.

    A constructor starts nothing. Work begins at the first pull.
    """

    passive: ClassVar[bool] = False
    """Whether pulling more than is needed would run none of the user's code."""
    cut_short = False
    """Whether this source was ended from outside, before its time."""
    rate_limited = False
    """Whether elements leave at set times, so that queueing them would undo a rate limit."""
    saved: ClassVar[tuple[str, ...]] = ()
    """The attributes that a checkpoint holds, under these names less their underscore."""
    buffers: ClassVar[tuple[str, ...]] = ()
    """The lists whose elements count as `buffered`."""
    drains: bool = False
    """Whether, though it may have no input, it goes on to its end when the run is finishing."""
    pulled = False
    """Whether a pull is under way."""
    pulled_until = False
    """Whether that pull will be given up at a deadline."""
    reports_when_stopped: ClassVar[bool] = False
    """Whether `holding` stays true after the stage has stopped."""
    how_to_hold_less: ClassVar[str] = "make that stage hold fewer elements, or for less long"
    """The advice in the error about a stage that needs more messages than may be out."""

    def __init__(self, scope: Scope, *inputs: Stage) -> None:
        self.scope = scope
        self.run = scope.run
        self.meter = scope.meter
        self.inputs = list(inputs)
        if inputs:
            self.upstream = inputs[0]
        self.stopped = False
        self._closed = False
        self._counted = False
        self._pull_tracer: Tracer | None = None
        self._owned: set[asyncio.Future[Any]] = set()
        """The tasks and thread jobs that closing waits for."""
        self._uncancellable: set[asyncio.Task[Any]] = set()
        self._threads: list[StageThread] = []
        self._close_by = 0.0

    def count_output(self) -> None:
        """Count this stage's elements as its operator's, which may be made of several stages."""
        self._counted = True
        self._pull_tracer = self.meter.tracer

    async def pull(self, n: int) -> list[Any]:
        """Return 1 to `n` elements as soon as one is ready, or `[]` at the end and ever after.

        The list is the caller's to change. A `Failure` is raised in its element's place, and
        the next pull goes on after it. Only one pull may be under way at a time.
        """
        run = self.run
        if run.tracker is not None:
            run.tracker.changed()
        self.pulled = True
        if (tracer := self._pull_tracer) is not None:
            start = perf_counter()
        try:
            if run.slicer.spent():
                await run.slicer.next_slice()
            if run.error is not None:
                raise run.error
            if self.stopped:
                return []
            chunk = await self._pull(n if n < run.max_chunk else run.max_chunk)
        except Failure:
            if run.tracker is not None:
                run.tracker.gave(self, None)
            raise
        finally:
            self.pulled = False
            if tracer is not None:
                tracer.pulled(start)
        if self._counted:
            self.meter.elements += len(chunk)
        if run.tracker is not None:
            run.tracker.gave(self, len(chunk))
        return chunk

    @abstractmethod
    async def _pull(self, n: int) -> list[Any]: ...

    async def open_feed(self) -> Feed | None:
        """A way to take the next elements straight from a user's sync iterator, if there is one.

        A step that does so sees each before the iterator is advanced, as in a plain loop. This is
        called in place of a pull, and may raise a `Failure` as that does.
        """
        return None

    def count_feed(self, feed: Feed | None) -> Feed | None:
        """Return `feed`, whose elements are to count as this stage's."""
        if feed is not None and self._counted:
            feed.meters.append(self.meter)
        return feed

    async def pass_feed(self, opening: Awaitable[Feed | None]) -> Feed | None:
        """For `open_feed`, if that has to pull an input: keep the books as `pull` does."""
        self.pulled = True
        try:
            feed = self.count_feed(await opening)
        except Failure:
            if self.run.tracker is not None:
                self.run.tracker.gave(self, None)
            raise
        finally:
            self.pulled = False
        if feed is not None and self.run.tracker is not None:
            self.run.tracker.gave(self, 1)  # To whoever takes it, it is one input.
        return feed

    def needed_together(self, count: int) -> None:
        """Take note that the consumer can give nothing until it has `count` more elements."""

    def rewindable(self) -> Stage | None:
        """The stage, if any, that would give the last chunk again if its position moved back."""
        return None

    def can_be_cut(self) -> bool:
        """Whether `save` would be right now, though some of this stage's calls are running."""
        return False

    @property
    def buffered(self) -> int:
        """How many elements this stage holds."""
        return sum(len(getattr(self, name)) for name in self.buffers)

    def suppliers(self) -> list[Stage]:
        """The stages whose pulls give this one its elements."""
        return self.inputs

    def holding(self, supplier: Stage) -> Holding:
        """What this stage still has of the elements of `supplier`, which acknowledgement waits for.

        It is asked at any `await`. A stage that does not say holds all until it has ended.
        """
        return EVERYTHING

    def failures(self) -> Iterable[Failure]:
        """Those that are waiting in this stage's buffers."""
        return ()

    def drops(self, failure: Failure) -> bool:
        """Whether `failure` would go no further, if it came from upstream now."""
        return False

    def is_working(self) -> bool:
        """Whether it may give more without more input, though none of its calls is running."""
        return False

    def walk(self, *, skip: Callable[[Stage], bool] | None = None) -> Iterator[Stage]:
        """This stage, and every stage that feeds it now, but for those at or above a `skip`."""
        stack: list[Stage] = [self]
        while stack:
            stage = stack.pop()
            if skip is None or not skip(stage):
                yield stage
                stack += stage.inputs

    @property
    def pauses(self) -> bool:
        """Whether this stage gives nothing more once the run is finishing. Sources do so."""
        return not (self.inputs or self.drains)

    def is_paused(self) -> bool:
        """Whether this stage, having returned `[]`, may have more for a resumed run."""
        return self.run.finishing and any(s.pauses and not s.stopped for s in self.walk())

    def may_flush(self) -> bool:
        """Whether to give what is incomplete, now that the input has returned `[]`."""
        return self.run.flushes or not self.is_paused()

    def is_whole(self) -> bool:
        """Whether this stage, having returned `[]`, has given all that it ever could."""
        return not (self.is_paused() or any(stage.cut_short for stage in self.walk()))

    def save(self, snapshot: Snapshot) -> State:
        """The state of this stage, as plain data that later pulls do not change.

        Pulls may be waiting meanwhile, and calls running if it `can_be_cut`. That an input has
        ended is never saved: pulling it again tells, and it may only have paused.
        """
        state = {name.lstrip("_"): copy.copy(getattr(self, name)) for name in self.saved}
        if self.inputs:
            state["inputs"] = list(map(snapshot.of, self.inputs))
        return state

    async def restore(self, state: State | None) -> None:
        """Take on a saved state, before the first pull; or else raise `CheckpointError`."""
        if state is None:
            self.stop()
        else:
            await self._restore(state)

    async def _restore(self, state: State) -> None:
        for name in self.saved:
            setattr(self, name, state[name.lstrip("_")])
        for stage, inner in zip(self.inputs, state.get("inputs", ()), strict=True):
            await stage.restore(inner)

    def on_finish(self) -> None:
        """React to `run.finishing`, which has just been set."""

    def on_stop(self) -> None:
        """Let go of what the stage holds. It may still hand its threads a last job."""

    def on_close(self) -> None:
        """Let go of what the stage's tasks and jobs have added since it stopped."""

    def stop(self) -> None:
        """Tell this stage and all that feed it to stop, without waiting for any."""
        stages = list(self.walk(skip=_IS_STOPPED))
        if self.run.tracker is not None:
            self.run.tracker.stopping(stages)
        for stage in stages:
            stage.stopped = True
            try:
                stage.on_stop()
            except RuntimeError as error:  # No thread could be started. The rest must still stop.
                self.run.cleanup.errors.append(error)
        # Only now: a stage may have had a last job for the thread of another.
        for stage in stages:
            if stage._owned:
                stage._close_by = self.run.loop.time() + self.run.cleanup.timeout
            for work in stage._owned:
                if isinstance(work, asyncio.Task):
                    stage.cancel(work)
            stage.release_threads()
            if stage._counted and stage.scope.keeper is None:  # Nothing will build it again.
                self.run.threads.retire_idle(stage.meter)
            for name in stage.saved + stage.buffers:
                if type(held := getattr(stage, name)) in (list, dict):
                    setattr(stage, name, type(held)())

    def cancel(self, task: asyncio.Task[Any]) -> None:
        """Cancel one of this stage's tasks: once only, so that a user's `finally` can await."""
        if task not in self._uncancellable:
            self.let_finish(task)
            _stopping.add(task)
            self._cancel_unless_cleaning_up(task)

    def _cancel_unless_cleaning_up(self, task: asyncio.Task[Any]) -> None:
        if task in self._owned and is_cleaning_up(task):
            compat.after_next_step(task, partial(self._cancel_unless_cleaning_up, task))
        elif task in self._owned:
            task.cancel()

    def let_finish(self, task: asyncio.Task[Any]) -> None:
        """Never cancel `task`, which is cleaning up."""
        self._uncancellable.add(task)

    async def close(self) -> None:
        """Stop, then wait for the tasks and threads, each stage's for `close_timeout` at most."""
        self.stop()
        # At the end of a chain each stage closes its input, and must not go over all again.
        stages = list(self.walk(skip=_IS_CLOSED))
        for stage in stages:
            if stage._owned:
                await stage.wait_for_work(stage._close_by)
        for stage in stages:
            stage._closed = True
            stage.on_close()

    async def wait_for_work(self, deadline: float) -> None:
        """Wait for this stage's own tasks and jobs until `deadline`, then leave the rest behind."""
        if not all(map(_has_returned, self._owned)):
            await asyncio.wait(self._owned, timeout=max(0, deadline - self.run.loop.time()))
        while self._owned:
            if not (work := self._owned.pop()).done():
                self.run.calls.leave(work)
                self.run.cleanup.leave_behind(work, self.meter.label)

    async def drop(self, stage: Stage) -> None:
        """Close one of the inputs and forget it."""
        await stage.close()
        self.inputs.remove(stage)

    def spawn(self, work: Coroutine[Any, Any, None], *, calls: bool = False) -> asyncio.Task[None]:
        """Start a task that this stage owns. A checkpoint waits for one that `calls` users."""
        name = f"aiodataset: {self.meter.label.name}"
        # Not `create_task`: an eager task factory would run the work before it is registered.
        task = asyncio.Task(work, loop=self.run.loop, name=name, context=self.run.context.copy())
        self._owned.add(task)
        if calls:
            self.run.calls.enter(self, task)
        task.add_done_callback(self._task_done)
        return task

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self._owned.discard(task)
        self.run.calls.leave(task)
        if not task.cancelled():
            if (error := task.exception()) is not None:
                self.run.abort(error)
        elif task not in self._uncancellable:
            # Nothing else would wake those who wait for this task's elements.
            self.run.abort(self.cancelled_from_outside())
        self._uncancellable.discard(task)

    def cancelled_from_outside(self) -> RuntimeError:
        """The error with which the run ends if someone else cancels a task of this stage."""
        return RuntimeError(f"A task of {self.meter.label} was cancelled from outside")

    def thread(self, context: Context | None = None) -> StageThread:
        """A thread that this stage owns."""
        place = Place(self.scope.keeper or self.meter, self.meter.label)
        thread = StageThread(self.run, place, (context or self.run.context).copy(), self._owned)
        self._threads.append(thread)
        return thread

    def release_threads(self) -> None:
        """Let others of the same operator have this stage's threads, once those are idle."""
        for thread in self._threads:
            thread.release()

    def submit_to(self, thread: StageThread, job: Callable[[], T]) -> asyncio.Future[T]:
        """Queue a job that this stage owns on a thread that may be another's."""
        return thread.submit(job, owned=self._owned)


class Owner(Stage):
    """A stage with no elements, which is there for the tasks and threads that it owns."""

    drains = True

    async def _pull(self, n: int) -> list[Any]:
        return []
