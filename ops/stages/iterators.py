"""Sources that read a user's iterator, each in one home: a task, a thread or the loop."""

import asyncio
import copy
import inspect
from abc import abstractmethod
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from threading import current_thread
from time import perf_counter
from typing import Any, NamedTuple

from ops.errors import CheckpointError
from ops.runtime.buffer import Buffered
from ops.runtime.caller import is_interruption
from ops.runtime.failure import blame
from ops.runtime.run import MAX_CHUNK, Scope, Signal
from ops.runtime.slices import MOMENT
from ops.runtime.stage import State, Thread
from ops.runtime.threads import Worker

_BURST = MOMENT / 4

_DID_NOT_REPEAT = (
    'the source ended before the position in the checkpoint. With resume="replay" it must give '
    "the same elements each time."
)


class IteratorSource(Buffered[Any]):
    """Advances an iterator only as far as the consumer has asked.

    An iterator that raises has ended. However it ends, it is closed in its home.
    """

    def __init__(self, scope: Scope, iterable: Any, resume: str | None) -> None:
        super().__init__(scope)
        self._iterable = iterable
        self._resume = resume
        self.run.repeats &= resume == "replay"
        self._halt_by: float | None = None
        self._exhausted = False
        self._interrupted = False
        """Whether finishing has cancelled the iterator, whose end is then not its own."""
        self._taken = 0
        self._to_skip = 0
        self._keeper: Any = None
        """The object whose `state_dict` tells the position. Each item then comes with one."""
        self._kept: Any = None
        """Its state after the last item that was taken."""

    def has_room(self) -> bool:
        return super().has_room() and not (self.run.paused or self.run.finishing)

    async def _pull(self, n: int) -> list[Any]:
        while self._to_skip:
            if not (skipped := await self._next(min(self._to_skip, MAX_CHUNK))):
                if self.run.finishing:
                    return []
                self._to_skip = 0
                raise blame(self.meter, CheckpointError(_DID_NOT_REPEAT))
            self._to_skip -= len(skipped)
            if self.run.slicer.spent():
                await self.run.slicer.next_slice()
        return await self._next(n)

    async def _next(self, n: int) -> list[Any]:
        self.wanted = n
        while not self.ready():
            if self.run.finishing:
                # An element that is on its way has left the source, and must not be lost.
                await self.settle(self._halt_by or 0.0)
                break
            await self._advance()
        chunk = self.take(n)
        self._taken += len(chunk)
        if chunk and type(chunk[-1]) is _Kept:
            self._kept = chunk[-1].state
            return [item.element if type(item) is _Kept else item for item in chunk]
        return chunk

    @abstractmethod
    async def _advance(self) -> None:
        """Get the iterator going, and return when something may have changed."""

    def on_finish(self) -> None:
        self.wanted = 0
        self._halt_by = self.run.loop.time() + self.run.close_timeout

    def _begin(self, start: Callable[[Any], Any]) -> tuple[Any, "_Advancing"]:
        """In the iterator's home: the iterator that `start` makes, and what to loop over."""
        kept, iterable = self._kept, self._iterable
        keeps = self._resume is None and self.run.checkpoints
        if keeps and has_state(iterable):
            self._keeper = iterable
            if kept is not None:
                iterable.load_state_dict(kept)
        iterator = self._iterable = start(iterable)
        if keeps and self._keeper is None and has_state(iterator):
            self._keeper = iterator
            if kept is not None:
                iterator.load_state_dict(kept)
        if self._keeper is None:
            if keeps:
                self.run.unresumable = self.meter.label
            return iterator, _Advancing(iterator)
        if kept is None:
            self._kept = copy.deepcopy(self._keeper.state_dict())
        return iterator, _Keeping(iterator, self._keeper)

    def _snapshot(self) -> State:
        # In this order, since a thread may be adding to the buffer.
        exhausted = self._exhausted
        state = self._buffer_state()
        exhausted = (exhausted or bool(state["rest"])) and not self._interrupted
        if self._resume == "replay":
            over = exhausted and not (state["ready"] or state["rest"])
            return {"position": self._taken + self._to_skip, "exhausted": over}
        kept = self._kept
        if state["ready"] and type(state["ready"][-1]) is _Kept:
            kept = state["ready"][-1].state
            state["ready"] = [i.element if type(i) is _Kept else i for i in state["ready"]]
        elif kept is None and self._resume is None and has_state(self._iterable):
            kept = self._iterable.state_dict()
        return state | {"kept": kept, "exhausted": exhausted}

    async def _restore(self, state: State) -> None:
        self.ended = self._exhausted = state["exhausted"]
        if self._resume != "replay":
            self._restore_buffer(state)
            self._kept = state["kept"]
        elif not self.ended:
            self._to_skip = state["position"]

    def _fail(self, error: BaseException) -> None:
        self.failure = blame(self.meter, error)
        self._exhausted = True

    def _fail_to_close(self, error: BaseException) -> None:
        self.run.cleanup_errors.append(blame(self.meter, error).error)


class _Advancing:
    """Lets a loop go on with an iterator that `iter` or `aiter` might start afresh."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> Any:
        return self._iterator

    __aiter__ = __iter__


class _Kept(NamedTuple):
    element: Any
    state: Any


class _Keeping(_Advancing):
    """Gives each item with the state after it. A checkpoint cannot wait to ask for that."""

    def __init__(self, iterator: Any, keeper: Any) -> None:
        super().__init__(iterator)
        self._keeper = keeper

    def __iter__(self) -> Any:
        return self

    __aiter__ = __iter__

    def __next__(self) -> _Kept:
        return _Kept(next(self._iterator), copy.deepcopy(self._keeper.state_dict()))

    async def __anext__(self) -> _Kept:
        return _Kept(await anext(self._iterator), copy.deepcopy(self._keeper.state_dict()))


def has_state(source: object) -> bool:
    """Whether `source` can save and restore itself."""
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


class AsyncIteratorSource(IteratorSource):
    """Reads an async iterable in a task of its own."""

    def __init__(self, scope: Scope, iterable: AsyncIterable[Any], resume: str | None) -> None:
        super().__init__(scope, iterable, resume)
        self._room = Signal(self.run)
        self._task: asyncio.Task[None] | None = None
        self._begun = self._advancing = False
        self._outlet: Buffered[Any] | None = None

    def pour_into(self, outlet: Buffered[Any], room: Signal) -> None:
        """From the start, put the elements straight into the buffer of the stage that pulls this.

        That spares each a hand-over between two tasks. A pull then gives only the failure or the
        end. Nothing changes if the elements must be counted, for a checkpoint or the statistics.
        """
        positioned = self._resume == "replay" or not inspect.isasyncgen(self._iterable)
        if not (positioned or self.counted):
            self._outlet, self._room = outlet, room

    def has_room(self) -> bool:
        if self._outlet is None:
            return super().has_room()
        return self._outlet.has_room() and not (self.run.paused or self.run.finishing)

    async def _advance(self) -> None:
        if self._task is None and not self._begun:
            self._task = self.spawn(self._live())
        self._room.notify()
        await self.changed.until(lambda: self.ready() or self.run.finishing)

    def on_finish(self) -> None:
        super().on_finish()
        if self._outlet is not None:
            self._outlet.wanted = 0
        self._interrupt()

    def _interrupt(self) -> None:
        """Cancel the task, but only while its iterator is really waiting."""
        if self._task is None or not self._advancing or self.stopped:
            return
        # If what it waits for has arrived, that may be an element, which cancelling would lose.
        waiter = getattr(self._task, "_fut_waiter", None)
        if waiter is None or waiter.done():
            self.run.loop.call_soon(self._interrupt)
        else:
            self._interrupted = True
            self.cancel(self._task)

    def on_stop(self) -> None:
        super().on_stop()
        self._outlet = None
        if not self._begun and hasattr(self._iterable, "__anext__"):
            self.spare(self.spawn(self._close(self._iterable)))

    async def _live(self) -> None:
        self._begun = True
        iterator = None
        try:
            iterator, advancing = self._begin(aiter)
            await self._read(advancing)
        except BaseException as error:
            if is_interruption(error) or error is self.run.error:
                raise
            (self._fail_to_close if self.stopped else self._fail)(error)
        finally:
            if self._task is not None:
                self.spare(self._task)
                self._task = None  # Its traceback would tie it to this stage in a cycle.
            await self._close(iterator)
        self.ended = True
        self.changed.notify()

    async def _close(self, iterator: object) -> None:
        if close := getattr(iterator, "aclose", None) or getattr(iterator, "close", None):
            try:
                if inspect.isawaitable(closing := close()):
                    await closing
            except Exception as error:
                self._fail_to_close(error)

    async def _read(self, iterator: _Advancing) -> None:
        run, slicer, out = self.run, self.run.slicer, self._outlet or self
        items, waiters = out.items, out.changed.waiters
        while not (self.stopped or run.finishing):
            if not self.has_room():
                await self._room.until(lambda: self.has_room() or run.finishing)
                continue
            slicer.spent()
            start, turn, deadline = run.loop.time(), slicer.turn, slicer.deadline
            self._advancing = True
            try:
                async for item in iterator:
                    items.append(item)
                    held = len(items)
                    if held >= out.wanted or held >= out.fits:
                        break
                    if turn != slicer.turn:
                        # It has waited for this element, and may have a burst at hand, which
                        # takes less time than waiting in line for a slice would.
                        slicer.spent()
                        turn, deadline = slicer.turn, max(slicer.deadline, perf_counter() + _BURST)
                        self.meter.busy += (now := run.loop.time()) - start
                        start = now
                        out.weigh([item])
                        if not self.has_room():
                            break
                    elif perf_counter() > deadline:
                        break
                    if waiters:
                        out.changed.notify()
                else:
                    self._exhausted = True
                    return
            finally:
                self._advancing = False
                self.meter.busy += run.loop.time() - start
            del item
            out.weigh_once_a_slice()
            out.changed.notify()
            if self.has_room() and slicer.spent():
                await slicer.next_slice()


class SyncIteratorSource(IteratorSource):
    """What reading a plain iterable takes, wherever that is done."""

    _advancing: _Advancing | None = None

    def _read(self, deadline: float) -> None:
        """Buffer elements until there is no room or `deadline` has passed."""
        items, waiters = self.items, self.changed.waiters
        start = perf_counter()
        try:
            if self._advancing is None:
                _, self._advancing = self._begin(iter)
            for item in self._advancing:
                items.append(item)
                if waiters:
                    self.changed.notify_from_thread()
                held = len(items)
                if held >= self.wanted or held >= self.fits or perf_counter() > deadline:
                    self.weigh([item])
                    return
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and not isinstance(current_thread(), Worker):
                raise
            self._fail(error)
        finally:
            self.meter.busy += perf_counter() - start
        self._exhausted = True
        self._close()
        self.ended = True

    def _close(self) -> None:
        iterator, self._iterable = self._iterable, None
        if isinstance(iterator, Iterator) and (close := getattr(iterator, "close", None)):
            try:
                close()
            except Exception as error:
                self._fail_to_close(error)


class InlineIteratorSource(SyncIteratorSource):
    """Reads an iterable on the loop."""

    def __init__(self, scope: Scope, iterable: Iterable[Any], resume: str | None) -> None:
        super().__init__(scope, iterable, resume)
        self._context = self.run.context.copy()

    async def _advance(self) -> None:
        if self.run.paused:
            await self.changed.until(lambda: not self.run.paused)
        else:
            self._context.run(self._read, self.run.slicer.deadline)

    def on_stop(self) -> None:
        super().on_stop()
        self._context.run(self._close)


class ThreadIteratorSource(SyncIteratorSource):
    """Reads an iterable on one thread: its own, or the one on which it was made."""

    def __init__(
        self, scope: Scope, iterable: Iterable[Any], resume: str | None, home: Thread | None
    ) -> None:
        super().__init__(scope, iterable, resume)
        self.meter.executor = "thread"
        self._home = home or self.thread()
        self._reading = False

    async def _advance(self) -> None:
        run = self.run
        if not (self._reading or run.paused):
            self._reading = True
            self._home.submit(self._fill, owner=self).add_done_callback(self._filled)
        await self.changed.until(
            lambda: self.ready() or run.finishing or not (self._reading or run.paused)
        )

    def _fill(self) -> None:
        while self.has_room() and not self.ended:
            self._read(perf_counter() + MOMENT)

    def _filled(self, _: object) -> None:
        self._reading = False
        self.changed.notify()

    def on_stop(self) -> None:
        super().on_stop()
        if self._reading or hasattr(self._iterable, "close"):
            self._home.submit(self._close, owner=self)
