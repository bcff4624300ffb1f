"""The last operator of a `Loader`: a prefetch that also prepares each element, in a thread.

What is prepared, such as a copy on a GPU, belongs in no checkpoint. So the elements go on as they
are, and what was made of them reaches the consumer beside the stream.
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
    """Holds what `prepare` has made of the last element to leave the stage, until it is read."""

    def __init__(self, prepare: Callable[[Any], R]) -> None:
        self.prepare = prepare
        self.last: tuple[Any, R | None] = (None, None)

    def of(self, element: Any) -> R:
        """That of the element just read. If there is none, it is made now, and may raise."""
        (original, prepared), self.last = self.last, (None, None)
        return prepared if original is element and prepared is not None else self.prepare(element)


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
        if chunk := self.take(1):  # Only one, so the consumer has it before the next pull.
            self._preparations.last = chunk[0], self._jobs.popleft().result()
        return chunk

    def on_stop(self) -> None:
        super().on_stop()
        self._jobs.clear()


def _attempt(prepare: Callable[[Any], R], element: Any) -> R | None:
    with contextlib.suppress(Exception):  # The consumer tries again, and so gets the error.
        return prepare(element)
    return None
