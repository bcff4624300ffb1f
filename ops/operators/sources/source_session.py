"""The lifetime of a user's source, and the calls of its methods."""

from __future__ import annotations

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ops.calls import is_interruption
from ops.calls.backoff import log_long_wait, retry_delay
from ops.checkpoint.named_state import has_state
from ops.runtime import Owner, Scope, Signal, annotate, blame
from ops.runtime.methods import Methods, awaited, entered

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
        self._methods = Methods(op.source)
        """Not a thread of the run, as those exit before the last acknowledgement."""
        self._started = self._leaving = False
        # Unlike a `Signal`, these still work once the run has ended.
        self._wake, self._stopping = asyncio.Event(), asyncio.Event()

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
        self._stopping.set()
        self.leave()

    async def read(self, may_retry: Callable[[float], Awaitable[bool]]) -> Any:
        """The source's next page. See `_with_retries`."""
        return await self._with_retries(partial(self._methods.call, "read"), may_retry)

    async def _with_retries(
        self, call: Callable[[], Awaitable[Any]], may_retry: Callable[[float], Awaitable[bool]]
    ) -> Any:
        """`may_retry` waits for up to so many seconds, and says whether to try again."""
        attempt = 0
        while True:
            try:
                return await call()
            except Exception as error:
                attempt += 1
                if attempt <= self.op.retries:
                    log = partial(log_long_wait, self.meter.label)
                    delay = await retry_delay(error, attempt, self.op.backoff, log)
                    if await may_retry(delay):
                        continue
                if attempt > 1:
                    annotate(error, f"Gave up after {attempt} attempts")
                raise

    async def current_state(self) -> list[Any]:
        """A value for `state`. A checkpoint cannot ask the source, which may be in a read."""
        if not (self.run.checkpoints and has_state(self.op.source)):
            return []
        return [copy.deepcopy(await awaited(self.op.source.state_dict()))]

    async def _live(self) -> None:
        source = self.op.source
        try:
            async with entered(source), self._methods:
                for state in self.state:
                    await awaited(source.load_state_dict(copy.deepcopy(state)))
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

    def _begin_serving(self) -> None:
        self.entered = True
        self.changed.notify()
        if task := asyncio.current_task():
            self.let_finish(task)

    async def _serve(self) -> None:
        while self.unsent or not self._leaving:
            self._wake.clear()
            if count := len(self.unsent):
                await self._with_retries(partial(self._ack, count), self._may_retry_ack)
                del self.unsent[:count]
                self.acknowledged += count
                self.changed.notify()
            else:
                await self._wake.wait()

    def _ack(self, count: int) -> Awaitable[Any]:
        return self._methods.call("ack", self.unsent[:count])

    async def _may_retry_ack(self, seconds: float) -> bool:
        """Once the run has ended, only half of `close_timeout` goes to that."""
        due = self.run.loop.time() + seconds
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(due):
                await self._stopping.wait()
        if self.stopped and due > self._close_by - self.run.cleanup.timeout / 2:
            return False
        await asyncio.sleep(due - self.run.loop.time())
        return True

    async def _end_reading(self) -> None:
        """A read may still need what exiting closes."""
        if (reading := self.reading) is not None:
            self.reading = None  # Its traceback would tie it to this stage in a cycle.
            self.cancel(reading)
            await asyncio.wait([reading])
