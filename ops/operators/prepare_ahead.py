"""The last operator of a `Loader`: a prefetch that also prepares each element, in a thread.

What is prepared, such as a copy on a GPU, belongs in no checkpoint. So the elements go on as they
are, and what was made of them reaches the consumer by a queue of its own.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

from ops.operators.prefetch import Prefetch
from ops.plan import opaque
from ops.runtime import ReadAhead, Scope, Stage, StageThread

R = TypeVar("R")


class Preparations(Generic[R]):
    """What `prepare` has made of the elements that have left the stage, in their order."""

    def __init__(self, prepare: Callable[[Any], R]) -> None:
        self.prepare = prepare
        self.made: deque[tuple[Any, R | None]] = deque()

    def of(self, element: Any) -> R:
        """That of the element just read. If there is none, it is made now, and may raise."""
        is_next = self.made and self.made[0][0] is element
        prepared = self.made.popleft()[1] if is_next else None
        return self.prepare(element) if prepared is None else prepared


class PrepareAhead(Prefetch):
    """With no buffer it prepares nothing. To a checkpoint it is the same either way."""

    preparations: Preparations[Any] = opaque()

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        if not self.buffer_size:
            return super().lower(scope, upstream)
        return _PrepareAheadStage(self.input_scope(scope), upstream, self)


class _PrepareAheadStage(ReadAhead):
    def __init__(self, scope: Scope, upstream: Stage, op: PrepareAhead) -> None:
        super().__init__(scope, upstream, capacity=op.buffer_size)
        self._preparations = op.preparations
        self._jobs: deque[asyncio.Future[Any]] = deque()
        """One for each of the first `items`."""

    @cached_property
    def _thread(self) -> StageThread:
        return self.thread()

    async def fetch(self, n: int) -> int:
        count = await super().fetch(n)
        self._submit()
        return count

    def _submit(self) -> None:
        for element in self.items[len(self._jobs) :]:
            self._jobs.append(self._thread.submit(_attempt, self._preparations.prepare, element))

    async def _pull(self, n: int) -> list[Any]:
        self.start()
        await self.changed.until(self.ready)
        self._submit()  # Those from a checkpoint.
        if self._jobs and not self._jobs[0].done():
            await asyncio.wait([self._jobs[0]])
        if chunk := self.take(1):
            self._preparations.made.append((chunk[0], self._jobs.popleft().result()))
        return chunk

    def on_stop(self) -> None:
        super().on_stop()
        self._jobs.clear()


def _attempt(prepare: Callable[[Any], R], element: Any) -> R | None:
    with contextlib.suppress(Exception):  # The consumer tries again, and so gets the error.
        return prepare(element)
    return None
