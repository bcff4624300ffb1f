"""`from_source`: a source of the user's own, as an object with `read` and perhaps `ack`."""

import asyncio
import contextlib
import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ops.calls import Backoff, is_interruption, retry_delay
from ops.checkpoint.named_state import has_state
from ops.errors import CheckpointError
from ops.plan import Op, opaque, tuning
from ops.runtime import Owner, Scope, Signal, Snapshot, Stage, State, annotate, blame, take_first
from ops.runtime.methods import call_method

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1
"""The least seconds between the starts of two reads, while those are empty. It doubles."""


class FromSource(Op):
    """Gives the elements of each page that the source reads."""

    source: Any = opaque()
    max_unacked: int = tuning()
    retries: int = tuning()
    backoff: Backoff | None = opaque()

    holds_data = True

    @property
    def acknowledges(self) -> bool:
        return callable(getattr(self.source, "ack", None))

    def settings(self) -> dict[str, Any]:
        return {
            "max_unacked": self.acknowledges and self.max_unacked,
            "retries": self.retries or None,
        }

    def lower(self, scope: Scope) -> Stage:
        session = Session(scope, self)
        if not self.acknowledges:
            return PageStage(scope, session)
        # Not at the top, so that a run with no such source loads none of it.
        from ops.operators.sources.source_acks import SourceAcksStage

        return SourceAcksStage(scope, PageStage(scope, session), session)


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
        """A value for `state`. A checkpoint never asks the source, which may be half way in a read."""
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


class PageStage(Stage):
    """Reads a page when the last is used up and more is wanted."""

    buffers = ("page",)

    def __init__(self, scope: Scope, session: Session) -> None:
        # Without acknowledgements, the source is exited as soon as this stage is closed.
        super().__init__(scope, *([] if session.op.acknowledges else [session]))
        self.page: list[Any] = []
        self._session = session
        self._source = session.op.source
        self._started = self._wanted = self._reading = self._ended = False
        if self.run.is_durable:
            self._check_resumable()

    @property
    def pauses(self) -> bool:
        return not self._ended

    def suppliers(self) -> list[Stage]:
        return []

    async def _pull(self, n: int) -> list[Any]:
        session = self._session
        if not self._has_answer():
            if not self._started:
                self._started = True
                session.start()
                session.reading = session.spawn(self._read_pages())
            self._wanted = True
            session.changed.notify()
            await session.changed.until(self._has_answer)
        return take_first(self.page, n)

    def _has_answer(self) -> bool:
        return bool(self.page) or self._ended or (self.run.finishing and not self._reading)

    async def _read_pages(self) -> None:
        session, run, pause = self._session, self.run, 0.0

        def is_over() -> bool:
            return run.finishing or self.stopped

        while not (self._ended or is_over()):
            await session.changed.until(lambda: is_over() or (self._wanted and session.entered))
            if is_over():
                return
            start, self._reading = run.loop.time(), True
            await self._read_page(is_over)
            self.meter.busy += (took := run.loop.time() - start)
            self._reading = False
            self._wanted = not self.page
            session.changed.notify()
            pause = 0.0 if self.page else min(max(_FIRST_PAUSE, 2 * pause), _LONGEST_PAUSE)
            if took < pause and not self._ended:
                await session.pause(pause - took, is_over)

    async def _read_page(self, give_up: Callable[[], bool]) -> None:
        try:
            page = await self._session.call("read", give_up=give_up)
            if isinstance(page, str | bytes | bytearray) or not isinstance(page, Sequence | None):
                raise TypeError(
                    f"read returned a {type(page).__name__}, but must return a list of elements, "
                    "an empty one if there are none just now, or None at the end"
                )
            # With no wait in between, so that a checkpoint has both the state and the page.
            self._session.state = await self._session.current_state()
            self.page += page or ()
            self._ended = page is None
        except BaseException as error:
            if is_interruption(error):
                raise
            self.run.finish_with(blame(self.meter, error).release())

    def on_stop(self) -> None:
        if self._session.reading is not None:
            self._session.cancel(self._session.reading)

    def _check_resumable(self) -> None:
        if not (has_state(self._source) or self._session.op.acknowledges):
            raise CheckpointError(
                f"cannot save the position of the stage {self.meter.label}. Give "
                f"{type(self._source).__name__} state_dict and load_state_dict methods, or an ack "
                "method if it delivers again what was not acknowledged."
            )

    def save(self, snapshot: Snapshot) -> State:
        self._check_resumable()
        # A source that has no state will deliver its page again, as none of it is acknowledged.
        page = self.page[:] if has_state(self._source) else []
        return {"page": page, "state": self._session.state[:]}

    async def _restore(self, state: State) -> None:
        self.page, self._session.state = state["page"], state["state"]
