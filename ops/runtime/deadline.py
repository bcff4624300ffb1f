"""Pulls that are given up at a deadline. That loses nothing, as with any cancelled pull."""

import asyncio
import math
from typing import Any

from ops.runtime.stage import Stage


async def pull_until(stage: Stage, n: int, deadline: float) -> list[Any] | None:
    """Pull, or return `None` once the loop's clock has reached `deadline`."""
    if stage.run.loop.time() > deadline:
        return None
    stage.pulled_until = True
    try:
        return await _pull_within(asyncio.timeout_at(deadline), stage, n)
    finally:
        stage.pulled_until = False


async def _pull_within(timeout: asyncio.Timeout, stage: Stage, n: int) -> list[Any] | None:
    try:
        async with timeout:
            return await stage.pull(n)
    except TimeoutError as error:
        if error is stage.run.error:  # Any other of a user's would be inside a Failure.
            raise
        return None
    finally:
        del timeout  # It leads to the task, whose cancellation's traceback leads back here.


class Deadline:
    """One that can be brought forward while a pull is waiting. It starts at infinity."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._when = math.inf
        self._timeout: asyncio.Timeout | None = None

    def clear(self) -> None:
        """Put it back at infinity, between pulls."""
        self._when = math.inf

    def within(self, seconds: float) -> None:
        """Make it `seconds` from now, unless it is sooner."""
        if (when := self._loop.time() + seconds) < self._when:
            self._when = when
            if self._timeout is not None and not self._timeout.expired():
                self._timeout.reschedule(when)

    async def pull(self, stage: Stage, n: int) -> list[Any] | None:
        """Pull, or return `None` once it has passed."""
        if self._when <= self._loop.time():
            return None
        self._timeout = asyncio.timeout_at(None if self._when == math.inf else self._when)
        try:
            if (chunk := await _pull_within(self._timeout, stage, n)) is None:
                self._when = -math.inf  # A timer may ring a little early.
            return chunk
        finally:
            self._timeout = None
