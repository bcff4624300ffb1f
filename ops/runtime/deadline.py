"""A deadline for pulls that can be brought forward while one of them waits."""

import asyncio
import math
from typing import Any

from ops.runtime.stage import Stage


class Deadline:
    """It starts at infinity."""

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
        timeout = self._timeout = asyncio.timeout_at(None if self._when == math.inf else self._when)
        try:
            async with timeout:
                return await stage.pull(n)
        except TimeoutError:
            if not timeout.expired():
                raise  # It is what the run was ended with.
            self._when = -math.inf  # A timer may ring a little early.
            return None
        finally:
            self._timeout = None
