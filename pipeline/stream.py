"""One run of a pipeline."""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from ops.checkpoint.checkpoints import Checkpoints, cannot_save
from ops.checkpoint.named_state import NamedState
from ops.errors import CheckpointError
from ops.plan import REWRITES, Epochs, Plan, build
from ops.runtime import (
    MOMENT,
    ChunkSizer,
    Consumer,
    Failure,
    Graph,
    Label,
    Meter,
    Owner,
    Run,
    Scope,
    annotate,
    on_loop,
)
from ops.runtime.shielding import see_through
from ops.runtime.tracer import Tracer
from pipeline.stats import Stats, collect_stats

if TYPE_CHECKING:
    from ops.runtime.trace_file import TraceFile

T = TypeVar("T", covariant=True)

Commit = Callable[[bytes], Awaitable[object]]


class _LeftOut(Exception):
    """Calls off a checkpoint at its cut."""


class Options(NamedTuple):
    """The arguments of `Dataset.open`. The defaults are those of the short forms of running."""

    epoch: int | None = None
    read_ahead: bool = True
    close_timeout: float = 5.0
    checkpoint: Any = None
    restore: bytes | None = None
    allow_pickle: bool = False
    state: NamedState | None = None
    """`None` for a run of which nobody can take a checkpoint."""
    commits: bool = False
    """Whether a sink stores the checkpoints."""
    trace: Any = None


class Reading(Generic[T]):
    """Gives out the elements of one chunk after another."""

    _ready: list[T]
    """The rest of the last chunk, last first."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if not (self._ready or await self._refill()):
            raise StopAsyncIteration
        return self._ready.pop()

    async def _refill(self) -> bool:
        """Make `_ready` hold something, unless the stream has ended."""
        raise NotImplementedError


class Stream(Reading[T]):
    """An opened dataset. It owns every task and thread of its run.

    A read that is cancelled loses nothing: the next read gets that element. After an error
    it can be read on. Several tasks may read at once, and each element goes to one of them.
    """

    def __init__(self, plan: Plan, epochs: Epochs, options: Options) -> None:
        self._plan = plan
        self._epochs = epochs
        self._options = options
        self._chunk_seconds = 2 * MOMENT
        """The seconds that the consumer should take over one chunk."""
        self._context: contextvars.Context | None = None
        self._trace: TraceFile | None = None
        self._ready = []
        self._opened = self._may_warn = False
        self._failed = False
        """Whether the last read has raised an element's error."""

    async def __aenter__(self) -> Self:
        if self._opened:
            raise RuntimeError("a stream runs only once; call open() again for another run")
        options = self._options
        context, checkpoints = self._context or contextvars.copy_context(), bool(options.state)
        self._run = Run(context, options.read_ahead, options.close_timeout, checkpoints)
        self._run.is_durable = options.commits or options.checkpoint is not None
        self._graph = Graph(self._run)
        self._meter = Meter(self._plan.root.label)
        self._lock = asyncio.Lock()
        self._sizer = ChunkSizer(self._run.loop, self._chunk_seconds)
        self._chunk_length = 0
        self._opened = True
        scope = Scope(self._run, self._meter, REWRITES, on_demand=not options.read_ahead)
        try:
            if options.trace is not None:
                await self._start_trace(options.trace)
            if options.state is not None and options.state.is_empty:
                self._run.calls.allow_redoing(expected=options.checkpoint is not None)
            await self._build(scope)
        except BaseException as error:
            await self._close(error)
            raise
        return self

    async def _start_trace(self, path: str) -> None:
        from ops.runtime.trace_file import TraceFile  # So that importing stays quick.

        self._trace = TraceFile(path)
        self._meter.tracer = Tracer(self._trace.recorder, "consumer")
        await self._trace.open()

    async def _build(self, scope: Scope) -> None:
        options, plan, saved = self._options, self._plan, None
        if options.state is not None:
            self._checkpoints = Checkpoints(scope, plan.root, options.state, options.allow_pickle)
            self._graph.roots.append(self._checkpoints)
            saved = await self._checkpoints.read(options.checkpoint or options.restore)
            scope = scope._replace(bindings=self._checkpoints.bindings)
        if options.checkpoint is not None:
            self._may_warn = True
            culprits = (op.label for op in plan.root.walk() if op.cannot_be_saved())
            self._warn_of_unsavable(next(culprits, None))
        if saved is None:
            self._epoch = self._epochs.begin(options.epoch)
        elif options.epoch in (None, saved["epoch"]):
            self._epoch = self._epochs.begin(saved["epoch"], resumed=True)
            scope = scope._replace(restored=True, rewrites=frozenset(saved["rewrites"]))
        else:
            raise CheckpointError(
                f"the checkpoint is of epoch {saved['epoch']}, not {options.epoch}. Give each "
                "epoch a file of its own, or open one run of dataset.repeat(epochs)."
            )
        self._root = build(
            plan.compiled(scope.rewrites), "root", scope._replace(path=(self._epoch,))
        )
        self._graph.roots.append(self._root)
        self._graph.consumer = Consumer(self._root, self._ready)
        if saved is not None:
            with self._meter.span("checkpoint", "restore"):
                await self._checkpoints.resume(saved, self._root)
            self._ready += reversed(saved["ready"])

    def _warn_of_unsavable(self, source: Label | None) -> None:
        if source is not None and self._may_warn:
            self._may_warn = False
            source.warn(f"Saving this run's checkpoint will fail: {cannot_save(source)}")

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._close(error, cleanly=error is None)

    def finish(self, *, flush: bool = True) -> None:
        """Stop gracefully: sources pause, and all that they have given still comes out.

        Without `flush`, what is incomplete stays for the checkpoint: open windows, short batches
        and a shuffle's buffer. The two runs together then give just what one would have.

        It returns at once, from any thread or a signal handler. A second call changes nothing.
        """
        self._check_opened()
        on_loop(self._run.loop, partial(self._graph.finish, flush))

    async def _finish_on(self, stop: asyncio.Event) -> None:
        """Finish once `stop` is set. Open windows stay for the next run, if there will be one."""

        async def finish() -> None:
            await stop.wait()
            self.finish(flush=not self._run.is_durable)

        if stop.is_set():
            await finish()
        self._graph.roots.append(watcher := Owner(self._root.scope))
        watcher.spawn(finish())

    def stats(self) -> Stats:
        """What each stage has done so far. It can still be read once the stream is closed."""
        self._check_opened()
        return collect_stats(self._meter, self._graph.walk())

    async def snapshot(self) -> bytes:
        """A checkpoint, for `open(restore=...)`: what follows the last element that was read.

        It never waits for a source, waits for running calls only if it must, and takes the stages
        and the named `state` in one cut. If it is cancelled or fails, the stream goes on unharmed.
        """
        self._check_opened()
        return await self._checkpoint(None)

    async def save(self) -> None:
        """Write a snapshot to the file `checkpoint`. If that fails, the last one stays intact."""
        self._check_opened()
        if (path := self._options.checkpoint) is None:
            raise CheckpointError("save() needs a file: open with checkpoint=, or use snapshot()")
        await self._checkpoint(path)

    async def _save_progress(self, commit: Commit | None = None, *, optional: bool) -> None:
        """For a writer: store a checkpoint, if the run keeps any.

        A writer ends at the first failure. One that is saved on its way would end every resumed run
        as well, with no new attempt at its element. So an `optional` checkpoint is then left out.
        """
        if self._run.is_durable:
            with contextlib.suppress(_LeftOut):
                await self._checkpoint(self._options.checkpoint, commit, optional)

    async def _checkpoint(
        self, path: str | None, commit: Commit | None = None, optional: bool = False
    ) -> bytes:
        """Take one. Once it is in `path` or committed, what it covers may be acknowledged."""
        when_stored: list[Callable[[], None]] = []

        def unread() -> list[Any]:
            if optional and self._graph.has_failure_on_its_way():
                raise _LeftOut
            if (tracker := self._run.tracker) is None:
                return self._ready
            when_stored.append(tracker.cut())
            return tracker.readers.waiting + self._ready

        with self._meter.span("checkpoint", "checkpoint"):
            data = await self._checkpoints.take(self._root, unread, self._epoch, path)
            if commit is not None:
                await commit(data)
        if when_stored and (path or commit):
            when_stored[-1]()
        return data

    def _check_opened(self) -> None:
        if not self._opened:
            raise RuntimeError("the stream is not open: use `async with dataset.open() as stream`")

    async def _refill(self, reader: Hashable = None) -> bool:
        self._check_opened()
        run = self._run
        if run.tracker is not None:  # Before the lock, which another reader may keep for long.
            run.tracker.asks(reader)
        async with self._lock:
            if not (self._ready or (run.tracker and run.tracker.readers.waiting)):
                # Chunks grow only while the consumer is quick with them, so little is read
                # ahead of a slow one, and a busy one cannot keep the loop to itself.
                if self._chunk_length:
                    self._sizer.stop(self._chunk_length)
                    self._chunk_length = 0
                self._ready += reversed(await self._pull(self._sizer.size, reader))
                self._chunk_length = len(self._ready)
                self._sizer.start()
            if run.tracker is not None:
                run.tracker.readers.hand_out(reader)
        return bool(self._ready)

    async def _pull(self, n: int, reader: Hashable = None) -> list[Any]:
        """A chunk for `reader`, by default this task, which is thereby done with its last."""
        self._failed = False
        run = self._run
        if run.tracker is not None:
            run.tracker.asks(reader)
        self._warn_of_unsavable(self._run.unresumable)  # Some show that only once they are read.
        run.begin_read()
        try:
            if not (chunk := await self._root.pull(n)):
                await run.drain_branches()
                if run.final_error is not None:
                    run.abort(run.final_error)
                    raise run.final_error
            elif run.tracker is not None:
                run.tracker.readers.takes(reader, len(chunk))
            self._meter.elements += len(chunk)
            return chunk
        except Failure as failure:
            error = failure.release()
        except BaseException as fault:
            if fault in run.cleanup.errors:  # Closing need not raise it again.
                run.cleanup.errors.remove(fault)
            raise
        finally:
            run.end_read()
        if run.tracker is not None:
            run.tracker.readers.takes(reader, 1)
        self._failed = True
        self._meter.errors += 1
        # Outside the handler, so that the wrapper does not become the error's context.
        try:
            raise error
        finally:
            del error

    def _stop(self) -> None:
        if self._run.tracker is not None:
            self._run.tracker.close()
        self._ready.clear()
        self._graph.stop()

    async def _join(self) -> None:
        await self._graph.join()
        if self._trace is not None:
            await self._trace.close(self._run.cleanup.timeout)

    async def _close(self, pending: BaseException | None, *, cleanly: bool = False) -> None:
        """Stop and wait. `pending` is the exception, if any, with which the consumer is leaving.

        `cleanly` says that it is known to leave without one, and so is done with its last element.
        A loop that has dropped its iterator may have met a `break` or an error.
        """
        if cleanly and self._run.tracker is not None:
            self._run.tracker.readers.leave()
        self._stop()
        cancelled = await see_through(self._join)
        self._root = Owner(Scope(self._run, self._meter, REWRITES))  # It only refuses reads.
        errors = self._run.cleanup.report()
        leaving = cancelled or pending or (errors.pop(0) if errors else None)
        if pending is not None and self._failed:
            for description in self._run.cleanup.unread:
                annotate(pending, f"Another element had failed too: {description}")
        if leaving is not None:
            for other in errors:
                annotate(leaving, f"Closing the pipeline also raised {other!r}")
            if leaving is not pending:
                raise leaving


class AcknowledgingStream(Stream[T]):
    """A stream whose plan has a source that acknowledges, so that it matters who reads."""

    def __anext__(self) -> Coroutine[Any, Any, T]:
        # Not `async def`: `wait_for` and `create_task` run the coroutine in another task, and it is
        # their caller who is done with an element.
        return self._next_for(asyncio.current_task())

    async def _next_for(self, reader: Hashable) -> T:
        if not await self._refill(reader):
            raise StopAsyncIteration
        return self._ready.pop()
