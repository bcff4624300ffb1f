"""Groups consecutive elements into lists."""

import asyncio
from collections.abc import Sequence
from typing import Any

from ops.elements.sizes import estimate_bytes
from ops.runtime.run import Scope
from ops.runtime.stage import Stage
from ops.runtime.transform import Transform

LIGHT_BYTES = 2**20
"""About as much as numpy copies within a time slice."""

_BYTES_PER_ELEMENT = 200
"""What handling an element costs beside copying it, as the bytes copied in that time."""


def is_heavy(group: Sequence[Any]) -> bool:
    """Whether collating `group` would hold the loop for too long."""
    size = max(estimate_bytes(group[0]), estimate_bytes(group[-1]))
    return len(group) * (size + _BYTES_PER_ELEMENT) > LIGHT_BYTES


class Batch(Transform):
    """Gives lists of `size` elements."""

    saved = ("out", "_held")

    def __init__(self, scope: Scope, upstream: Stage[Any], size: int, drop_remainder: bool) -> None:
        super().__init__(scope, upstream)
        self._size = size
        self._drop_remainder = drop_remainder
        self._held: list[Any] = []

    @property
    def buffered(self) -> int:
        return len(self._held)

    def needs(self, n: int) -> int:
        return n * self._size - len(self._held)

    def absorb(self, chunk: list[Any]) -> list[Any]:
        held, size = self._held, self._size
        held += chunk
        whole = len(held) - len(held) % size
        groups = [held[start : start + size] for start in range(0, whole, size)]
        del held[:whole]
        return groups

    def flush(self, n: int) -> list[Any]:
        return [] if self._drop_remainder else self._cut_short()

    def _cut_short(self) -> list[Any]:
        held, self._held = self._held, []
        return [held] if held else []


class TimedBatch(Batch):
    """Also closes a batch `timeout` seconds after its first element."""

    def __init__(self, scope: Scope, upstream: Stage[Any], size: int, timeout: float) -> None:
        super().__init__(scope, upstream, size, drop_remainder=False)
        self._timeout = timeout
        self._deadline = self.run.loop.time() + timeout  # For a batch from a checkpoint.

    async def _pull(self, n: int) -> list[Any]:
        while not self.out:
            if self._held:
                chunk = await pull_until(self.upstream, self.needs(1), self._deadline)
            else:
                chunk = await self.upstream.pull(self._size)
                self._deadline = self.run.loop.time() + self._timeout
            if not chunk:
                return self._cut_short()
            self.out = self.absorb(chunk)
        return [self.out.pop()]


async def pull_until(stage: Stage[Any], n: int, deadline: float) -> list[Any] | None:
    """Pull, or return `None` once the loop's clock has reached `deadline`."""
    if stage.run.loop.time() > deadline:
        return None
    try:
        async with asyncio.timeout_at(deadline):
            return await stage.pull(n)
    except TimeoutError:  # Never a user's, which would be inside a Failure.
        return None
