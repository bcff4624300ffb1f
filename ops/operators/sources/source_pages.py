"""The stage that reads a user's source, a page at a time."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from ops.calls import is_interruption
from ops.checkpoint.named_state import has_state
from ops.errors import CheckpointError
from ops.operators.sources.source_session import Session
from ops.runtime import Scope, Snapshot, Stage, State, blame, take_first

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1
"""The least seconds between the starts of two reads, while those are empty. It doubles."""


class _Paused(Exception):
    """The run is finishing, so a read that was to be tried again is left for the next."""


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

    def _is_over(self) -> bool:
        return self.run.finishing or self.stopped

    async def _read_pages(self) -> None:
        session, now, pause = self._session, self.run.loop.time, 0.0
        while not self._ended:
            await session.changed.until(lambda: self._is_over() or self._may_read())
            if self._is_over():
                return
            start, self._reading = now(), True
            with self.meter.span("work"):
                await self._read_page()
            self.meter.busy += (took := now() - start)
            self._reading, self._wanted = False, not self.page
            session.changed.notify()
            pause = 0.0 if self.page else min(max(_FIRST_PAUSE, 2 * pause), _LONGEST_PAUSE)
            if took < pause and not self._ended:
                await self._pause(pause - took)

    def _may_read(self) -> bool:
        return self._wanted and self._session.entered

    async def _pause(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._session.changed.until(self._is_over)

    async def _may_retry(self, seconds: float) -> bool:
        await self._pause(seconds)
        if self._is_over():
            raise _Paused
        return True

    async def _read_page(self) -> None:
        try:
            page = await self._session.read(self._may_retry)
            if isinstance(page, str | bytes | bytearray) or not isinstance(page, Sequence | None):
                raise TypeError(
                    f"read returned a {type(page).__name__}, but must return a list of elements, "
                    "an empty one if there are none just now, or None at the end"
                )
            # With no wait in between, so that a checkpoint has both the state and the page.
            self._session.state = await self._session.current_state()
            self.page += page or ()
            self._ended = page is None
        except _Paused:
            pass
        except BaseException as error:
            if is_interruption(error) or error is self.run.error:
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
