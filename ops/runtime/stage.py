"""The stage protocol, and the lifetime of a stage's tasks."""

from __future__ import annotations

import asyncio
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator
from contextvars import Context
from typing import Any, ClassVar, Generic, TypeVar
from weakref import WeakSet

from ops.runtime.run import Scope
from ops.runtime.stage_thread import Thread

T = TypeVar("T")

State = dict[str, Any]

_stopping: WeakSet[asyncio.Task[Any]] = WeakSet()


def is_stopping() -> bool:
    """Whether the current task has been cancelled by its stage.

    `Task.cancelling` cannot tell: a timeout raises it too, and a failed TaskGroup leaves it raised.
    """
    return asyncio.current_task() in _stopping


def _has_returned(work: asyncio.Future[Any]) -> bool:
    """Whether `work` holds nothing any more: neither a thread, nor a traceback with elements."""
    return isinstance(work, asyncio.Task) and work.done() and not work.cancelled()


class Stage(ABC, Generic[T]):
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
    saved: ClassVar[tuple[str, ...]] = ()
    """The attributes that a checkpoint holds, under these names less their underscore."""

    def __init__(self, scope: Scope, *inputs: Stage[Any]) -> None:
        self.scope = scope
        self.run = scope.run
        self.meter = scope.meter
        self.inputs = list(inputs)
        self.counted = False
        """Whether this stage's output is its operator's, which may be made of several."""
        self.paced = False
        """Whether elements leave at set times, so that queueing them would undo a rate limit."""
        self.stopped = False
        self._owned: set[asyncio.Future[Any]] = set()
        self._spared: set[asyncio.Task[Any]] = set()
        self._threads: list[Thread] = []
        self._close_by = 0.0

    async def pull(self, n: int) -> list[T]:
        """Return 1 to `n` elements as soon as one is ready, or `[]` at the end and ever after.

        The list is the caller's to change. A `Failure` is raised in its element's place, and
        the next pull goes on after it. Only one pull may be under way at a time.
        """
        run = self.run
        if run.slicer.spent():
            await run.slicer.next_slice()
        if run.error is not None:
            raise run.error
        if self.stopped:
            return []
        chunk = await self._pull(n if n < run.max_chunk else run.max_chunk)
        if self.counted:
            self.meter.elements += len(chunk)
        return chunk

    @abstractmethod
    async def _pull(self, n: int) -> list[T]: ...

    @property
    def buffered(self) -> int:
        """How many elements this stage holds."""
        return 0

    def walk(self) -> Iterator[Stage[Any]]:
        """This stage, and every stage that feeds it now."""
        stack: list[Stage[Any]] = [self]
        while stack:
            stage = stack.pop()
            yield stage
            stack += stage.inputs

    @property
    def pauses(self) -> bool:
        """Whether this stage gives nothing more once the run is finishing. Sources do so."""
        return not self.inputs

    def is_paused(self) -> bool:
        """Whether this stage, having returned `[]`, may have more for a resumed run."""
        return self.run.finishing and any(s.pauses and not s.stopped for s in self.walk())

    def is_whole(self) -> bool:
        """Whether this stage, having returned `[]`, has given all that it ever could."""
        return not (self.is_paused() or any(stage.cut_short for stage in self.walk()))

    def snapshot(self) -> State | None:
        """The state of this stage and its inputs, as plain data that later pulls do not change.

        It is taken in one go, while no user's function is running, though pulls may be waiting.
        That an input has ended is never saved: pulling it again tells, and it may only have paused.
        """
        return None if self.stopped else self._snapshot()

    def _snapshot(self) -> State:
        state = {name.lstrip("_"): copy.copy(getattr(self, name)) for name in self.saved}
        if self.inputs:
            state["inputs"] = [stage.snapshot() for stage in self.inputs]
        return state

    async def restore(self, state: State | None) -> None:
        """Take on a snapshot, before the first pull. Raise `CheckpointError` if it cannot hold."""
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

    def stop(self) -> None:
        """Tell this stage and all that feed it to stop, without waiting for any."""
        stages = [stage for stage in self.walk() if not stage.stopped]
        for stage in stages:
            stage.stopped = True
            stage.on_stop()
        # Only now: a stage may have had a last job for the thread of another.
        for stage in stages:
            if stage._owned:
                stage._close_by = self.run.loop.time() + self.run.close_timeout
            for work in stage._owned:
                if isinstance(work, asyncio.Task):
                    stage.cancel(work)
            for thread in stage._threads:
                thread.release()

    def cancel(self, task: asyncio.Task[Any]) -> None:
        """Cancel one of this stage's tasks: once only, so that a user's `finally` can await."""
        if task not in self._spared:
            self.spare(task)
            _stopping.add(task)
            task.cancel()

    def spare(self, task: asyncio.Task[Any]) -> None:
        """Never cancel `task`, which is cleaning up."""
        self._spared.add(task)

    async def close(self) -> None:
        """Stop, then wait for the tasks and threads, each stage's for `close_timeout` at most."""
        self.stop()
        for stage in [stage for stage in self.walk() if stage._owned]:
            await stage.settle(stage._close_by)

    async def settle(self, deadline: float) -> None:
        """Wait for this stage's own work until `deadline`, then leave the rest behind."""
        if not all(map(_has_returned, self._owned)):
            await asyncio.wait(self._owned, timeout=max(0, deadline - self.run.loop.time()))
        while self._owned:
            if not (work := self._owned.pop()).done():
                self.run.leave_behind(work, self.meter.label)

    async def drop(self, stage: Stage[Any]) -> None:
        """Close one of the inputs and forget it."""
        await stage.close()
        self.inputs.remove(stage)

    def spawn(self, work: Coroutine[Any, Any, None], *, calls: bool = False) -> asyncio.Task[None]:
        """Start a task that this stage owns. A checkpoint waits for one that `calls` users."""
        task = self.run.loop.create_task(
            work, name=f"aiodataset: {self.meter.label.name}", context=self.run.context.copy()
        )
        self._owned.add(task)
        self.run.has_had_work = True
        if calls:
            self.run.calling.add(task)
        task.add_done_callback(self._task_done)
        return task

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self._owned.discard(task)
        self.run.stopped_calling(task)
        if not task.cancelled():
            if (error := task.exception()) is not None:
                self.run.abort(error)
        elif task not in self._spared:
            # Nothing else would wake those who wait for this task's elements.
            self.run.abort(RuntimeError(f"A task of {self.meter.label} was cancelled from outside"))
        self._spared.discard(task)

    def thread(self, context: Context | None = None, *, calls: bool = False) -> Thread:
        """A thread that this stage owns. A checkpoint waits for one that `calls` users."""
        groups = (self._owned, self.run.calling) if calls else (self._owned,)
        thread = Thread(self.run, self.meter, (context or self.run.context).copy(), groups)
        self._threads.append(thread)
        return thread


class Owner(Stage[Any]):
    """A stage with no elements, which is there for the tasks and threads that it owns."""

    @property
    def pauses(self) -> bool:
        return False

    async def _pull(self, n: int) -> list[Any]:
        return []


class Recipe(ABC):
    """What a stage can be built from, any number of times: a `Dataset`, seen from below."""

    __slots__ = ()

    @abstractmethod
    def _build(self, scope: Scope) -> Stage[Any]:
        """The graph of this dataset, as an inner dataset of the stage at `scope`."""

    def _outline(self) -> list[str]:
        """What a checkpoint must agree with."""
        return []


Source = Callable[[Scope], Stage[Any]]
"""Builds an operator's input."""
