"""The lifetime of a user's source, and the calls of its methods."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ops.calls import is_interruption, retry_delay
from ops.checkpoint.named_state import has_state
from ops.runtime import Owner, Scope, Signal, annotate, blame
from ops.runtime.methods import call_method

if TYPE_CHECKING:
    from ops.operators.sources.from_source import FromSource


class Session(Owner):
    """One task enters the source, sends its acknowledgements, and exits it.

    With `ack` it is a service of the run, as messages are still on their way when reading ends.
    """

    def __init__(self, scope: Scope, op: FromSource) -> None:
        super().__init__(scope)
        self.op = op
        self.entered = False
        self.state: list[Any] = []
        """The source's state as of its last page, if it has one and a checkpoint may want it."""
        self.changed = Signal(self.run)
        self.unsent: list[Any] = []
        """The messages that are to be acknowledged, those of a call that is under way included."""
        self.reading: asyncio.Task[None] | None = None
        self.acknowledged = 0
        self._thread = self.thread()
        self._started = self._leaving = False
        self._wake = asyncio.Event()  # Unlike a `Signal`, it still works once the run has ended.

    def start(self) -> None:
        """Enter the source, if that has not begun."""
        if not (self._started or self.stopped):
            self._started = True
            if self.op.acknowledges:
                self._register()
            self.spawn(self._live())

    def _register(self) -> None:
        # A second reading could acknowledge past messages that the first still holds.
        if self.run.services.setdefault((Session, id(self.op.source)), self) is not self:
            raise ValueError(
                f"{self.meter.label} reads a source that has an ack method for the second time in "
                "one run. Make a new source for each reading. To poll for ever, let read return an "
                "empty list rather than None."
            )

    def acknowledge(self, messages: list[Any]) -> None:
        """Have these sent, after all earlier ones."""
        self.unsent += messages
        self._wake.set()

    def leave(self) -> None:
        """Exit the source, once the acknowledgements so far have been sent."""
        self._leaving = True
        self._wake.set()

    def on_stop(self) -> None:
        self.leave()

    async def call(self, name: str, *args: object, give_up: Callable[[], bool]) -> Any:
        """Call a method of the source, with its retries. It is not tried again after `give_up`."""
        attempt = 0
        while True:
            try:
                return await call_method(self._thread.call, getattr(self.op.source, name), *args)
            except Exception as error:
                if (attempt := attempt + 1) > self.op.retries or give_up():
                    if attempt > 1:
                        annotate(error, f"Gave up after {attempt} attempts")
                    raise
                delay = await retry_delay(error, attempt, self.op.backoff)
            await self.pause(delay, give_up)

    async def pause(self, seconds: float, until: Callable[[], bool]) -> None:
        """Sleep, but no longer than until the condition holds or the run ends."""
        try:
            async with asyncio.timeout(seconds):
                await self.changed.until(until)
        except BaseException as error:
            if not (isinstance(error, TimeoutError) or error is self.run.error):
                raise

    async def current_state(self) -> list[Any]:
        """A value for `state`. A checkpoint cannot ask the source, which may be in a read."""
        if not (self.run.checkpoints and has_state(self.op.source)):
            return []
        return [copy.deepcopy(await _result(self.op.source.state_dict()))]

    async def _live(self) -> None:
        source = self.op.source
        try:
            async with source if hasattr(source, "__aenter__") else contextlib.nullcontext():
                for state in self.state:
                    await _result(source.load_state_dict(copy.deepcopy(state)))
                self.state = await self.current_state()
                self._begin_serving()
                try:
                    await self._serve()
                finally:
                    await self._end_reading()
        except BaseException as error:
            if is_interruption(error):
                raise
            # No element is at fault, so `ignore_errors` must not see this. The stream raises it
            # at the next read or, if there is none, as it closes.
            self.run.cleanup.errors.append(cause := blame(self.meter, error).release())
            self.run.abort(cause)
        finally:
            if self.op.acknowledges and self.scope.nested:  # There may be any number of those.
                del self.run.services[Session, id(source)]
            self.release_threads()

    def _begin_serving(self) -> None:
        self.entered = True
        self.changed.notify()
        if task := asyncio.current_task():
            self.let_finish(task)

    async def _serve(self) -> None:
        while self.unsent or not self._leaving:
            self._wake.clear()
            if count := len(self.unsent):
                await self.call("ack", self.unsent[:], give_up=lambda: self.run.error is not None)
                del self.unsent[:count]
                self.acknowledged += count
                self.changed.notify()
            else:
                await self._wake.wait()

    async def _end_reading(self) -> None:
        """A read may still need what exiting closes."""
        if (reading := self.reading) is not None:
            self.reading = None  # Its traceback would tie it to this stage in a cycle.
            self.cancel(reading)
            await asyncio.wait([reading])
        await self._thread.idle()


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
