"""The stage that reads an async iterator, in a task."""

import asyncio
import inspect
from collections.abc import AsyncIterable
from time import perf_counter
from typing import Any

from ops.calls import is_interruption
from ops.operators.sources.iterator_position import Continuing, IteratorStage, Resume
from ops.runtime import MOMENT, Buffered, Scope, Signal, compat, is_stopping
from ops.runtime.cleaning_up import is_cleaning_up

_BURST = MOMENT / 4
"""Seconds for which an iterator that has just been woken may go on beyond the slice."""


class AsyncIteratorStage(IteratorStage):
    """Reads an async iterable in a task of its own."""

    def __init__(self, scope: Scope, iterable: AsyncIterable[Any], resume: Resume) -> None:
        super().__init__(scope, iterable, resume)
        self._room = self.room_signal()
        self._task: asyncio.Task[None] | None = None
        self._begun = self._advancing = False
        self._target: Buffered | None = None

    def write_directly_to(self, target: Buffered, room: Signal) -> None:
        """From the start, put the elements straight into the buffer of the stage that pulls this.

        That spares each a hand-over between two tasks. A pull then gives only the failure or the
        end. Nothing changes if the elements must be counted, for a checkpoint or the statistics.
        """
        positioned = self._resume == "replay" or not inspect.isasyncgen(self._iterable)
        if not (positioned or self._counted):
            self._target, self._room = target, room
            target.assume_large_items()

    def has_room(self) -> bool:
        if self._target is None:
            return super().has_room()
        return self._target.has_room() and not (self.run.calls.on_hold or self.run.finishing)

    async def _advance(self) -> None:
        if self._task is None and not self._begun:
            self._task = self.spawn(self._read_and_close())
        self._room.notify()
        await self.changed.until(lambda: self.ready() or self.run.finishing)

    def on_finish(self) -> None:
        super().on_finish()
        # Only then is the target's own task sure to be in a pull, and not waiting for room.
        if self._target is not None and self._advancing:
            self._target.want(0)
        self._interrupt()

    def _interrupt(self) -> None:
        """Cancel the task, but only while its iterator is really waiting."""
        if self._task is None or not self._advancing or self.stopped:
            return
        # If what it waits for has arrived, that may be an element, which cancelling would lose.
        if not compat.is_waiting(self._task) or is_cleaning_up(self._task):
            compat.after_next_step(self._task, self._interrupt)
        else:
            self._interrupted = True
            self.cancel(self._task)

    def on_stop(self) -> None:
        super().on_stop()
        self._target = None
        if not self._begun and hasattr(self._iterable, "__anext__"):
            self.let_finish(self.spawn(self._close(self._iterable)))

    async def _read_and_close(self) -> None:
        self._begun = True
        iterator = None
        try:
            iterator, continuing = self._begin(aiter)
            await self._read_through_deadlines(iterator, continuing)
        except BaseException as error:
            if is_interruption(error) and not is_stopping():
                self.run.abort(self.cancelled_from_outside())
            if is_interruption(error) or error is self.run.error:
                raise
            # A task that was left to finish a `finally` raises what was under way before the stop.
            cancelled = self.stopped and self._task is not None and self._task.cancelling()
            (self._fail_to_close if cancelled else self._fail)(error)
        finally:
            if self._task is not None:
                self.let_finish(self._task)
                self._task = None  # Its traceback would tie it to this stage in a cycle.
            await self._close(iterator)
        self.ended = True
        self.changed.notify()

    async def _read_through_deadlines(self, iterator: Any, continuing: Continuing) -> None:
        """Read, and pass a cancellation on to a generator that rests at its `yield`.

        A timeout or a task group that is open in there cancels this task, wherever it waits, and
        expects to hear of that.
        """
        while True:
            try:
                return await self._read(continuing)
            except asyncio.CancelledError as error:
                if is_stopping() or getattr(iterator, "ag_frame", None) is None:
                    raise
                self._advancing = True
                try:
                    (self._target or self).items.append(await iterator.athrow(error))
                except StopAsyncIteration:
                    self._exhausted = True
                    return None
                finally:
                    self._advancing = False
                (self._target or self).changed.notify()

    async def _close(self, iterator: object) -> None:
        if close := getattr(iterator, "aclose", None) or getattr(iterator, "close", None):
            try:
                if inspect.isawaitable(closing := close()):
                    await closing
            except Exception as error:
                self._fail_to_close(error)

    async def _read(self, iterator: Continuing) -> None:
        run, slicer, out = self.run, self.run.slicer, self._target or self
        items, waiters = out.items, out.changed.waiters
        tracer = self.meter.tracer
        while not (self.stopped or run.finishing):
            if not self.has_room():
                await self._room.until(lambda: self.has_room() or run.finishing)
                continue
            slicer.spent()
            start, turn, deadline = run.loop.time(), slicer.turn, slicer.deadline
            traced_until = 0.0 if tracer is None else perf_counter()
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
                        if tracer is not None:
                            traced_until = tracer.record("work", traced_until)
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
                if tracer is not None:
                    tracer.record("work", traced_until)
            del item
            out.weigh_once_a_slice()
            out.changed.notify()
            if self.has_room() and slicer.spent():
                await slicer.next_slice()
