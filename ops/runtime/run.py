"""What all the stages of one run share."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from ops.runtime.meter import Label, Meter
from ops.runtime.slices import current_slicer
from ops.runtime.threads import Threads, post, resolve

if TYPE_CHECKING:
    from ops.runtime.stage import Stage

MAX_CHUNK = 2048
"""The most elements that one pull returns."""

MAX_BYTES = 256 * 2**20


class Run:
    """One run of a graph of stages, on the running loop."""

    def __init__(
        self, context: contextvars.Context, *, read_ahead: bool, close_timeout: float
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.context = context
        self.slicer = current_slicer()
        self.threads = Threads(self.loop)
        self.max_chunk = MAX_CHUNK if read_ahead else 1
        self.close_timeout = close_timeout

        self.has_had_work = False
        """Whether any task or thread has been started, and so closing may have to wait."""
        self.finishing = False
        """Sources give nothing more. An input that ends may therefore only have paused."""
        self.paused = False
        """No user's function may be called, as a checkpoint is being taken."""
        self.calling: set[asyncio.Future[Any]] = set()
        """The tasks and thread jobs that are calling a user's function."""
        self.checkpoints = True
        """Whether anyone can ask for a checkpoint of this run."""
        self.restored = False
        self.recalls = False
        """Whether restoring the last snapshot will call a function, to open an inner dataset."""
        self.unresumable: Label | None = None
        """A stage that has read an iterator whose position no checkpoint can hold."""
        self.repeats = False
        """A worker sets it. It is cleared by whatever another process might read differently."""
        self.error: BaseException | None = None
        """Why the run cannot go on. Every wait and every pull raises it."""
        self.cleanup_errors: list[BaseException] = []
        """What users' code raised while it was being closed."""
        self.memory: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        """What an operator keeps from one pass to the next."""
        self.left_behind: list[Label] = []
        self.branches: list[Stage[Any]] = []
        """The graphs that a `tap` feeds, or fed, and that still have to be drained."""
        self.services: dict[Hashable, Stage[Any]] = {}
        """Stages with no elements that outlive a pass, such as a pool's. They close last."""
        self.waiters: set[asyncio.Future[None]] = set()

    async def drain_branches(self) -> None:
        """Wait for the end of every branch. One that has failed raises its `Failure`."""
        for branch in self.branches[:]:
            await branch.pull(1)

    def set_paused(self, paused: bool) -> None:
        """Forbid or allow calls of users' functions."""
        if paused != self.paused:
            self.paused = paused
            self.wake_all()  # A stage that works in another process has to pause that too.

    def wake_all(self) -> None:
        """Make every waiting stage look at the run's flags again."""
        for waiter in list(self.waiters):
            resolve(waiter)

    def abort(self, error: BaseException) -> None:
        """End the run with `error`, unless it has ended already."""
        if self.error is None:
            self.error = error
            self.wake_all()

    def stopped_calling(self, work: asyncio.Future[Any]) -> None:
        """Take `work` off `calling`, for which a checkpoint may be waiting."""
        self.calling.discard(work)
        if self.paused and not self.calling:
            self.wake_all()

    def leave_behind(self, work: asyncio.Future[Any], label: Label) -> None:
        """Give up on a task or thread job that would not stop."""
        self.stopped_calling(work)
        self.left_behind.append(label)
        if isinstance(work, asyncio.Task):
            # Otherwise asyncio.run would wait for it at exit, and then complain of it.
            asyncio._unregister_task(work)
            work._log_destroy_pending = False  # type: ignore[attr-defined]

    def warn_of_left_behind(self) -> None:
        """Warn once for each stage that had work left behind."""
        labels, self.left_behind = self.left_behind, []
        for label in dict.fromkeys(labels):
            warnings.warn_explicit(
                f"A call in the pipeline stage {label} did not stop within "
                f"close_timeout={self.close_timeout:g} seconds, and was left behind.",
                RuntimeWarning,
                label.file,
                label.line,
            )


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
                waiter = self.waiters.pop()
            except IndexError:  # A thread took the last one.
                return
            if not waiter.done():
                waiter.set_result(None)

    def notify_from_thread(self) -> None:
        """Wake the waiters, from any thread."""
        with contextlib.suppress(IndexError):
            while True:
                post(self._run.loop, resolve, self.waiters.pop())


class Scope(NamedTuple):
    """Where in a run a stage stands."""

    run: Run
    meter: Meter
    path: tuple[int, ...]
    """The epoch, then the number of each enclosing pass and outer element. It seeds randomness."""
    frugal: bool
    """Whether to ask only for elements that are certain to be needed, as above a `take`."""
    bindings: Mapping[Hashable, Any]
    """What stands in for a part of the plan: a `tap`'s feed, or a seed from a checkpoint."""
    nested: bool = False
    """Whether this is an inner dataset, whose data in memory has come from an outer element."""
    max_bytes: int = MAX_BYTES
    """The limit on the estimated bytes in one buffer."""

    def inside(self, *numbers: int) -> Scope:
        """The scope of one pass or one inner dataset."""
        return self._replace(path=self.path + numbers)
