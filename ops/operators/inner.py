"""Opens what users give us to iterate over: an iterable, or what a function returns."""

from collections import deque
from collections.abc import AsyncIterable, Iterable, Iterator
from types import GeneratorType
from typing import Any

import numpy as np

from ops.calls.map import Map
from ops.calls.steps import PairStep
from ops.errors import CheckpointError
from ops.operators.async_iterators import AsyncIteratorSource
from ops.operators.containers import Items
from ops.operators.sync_iterators import InlineIteratorSource, ThreadIteratorSource
from ops.runtime.buffer import Buffered
from ops.runtime.failure import Failure
from ops.runtime.run import Scope, Signal
from ops.runtime.stage import Recipe, Source, Stage, State
from ops.runtime.stage_thread import Thread

SLICEABLE = frozenset({list, tuple, range, str, bytes, np.ndarray})
CONTAINERS = SLICEABLE | {
    set,
    frozenset,
    deque,
    dict,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
}
"""The types that are read on the loop, since iterating over them runs no user's code."""


def is_iterable(value: object) -> bool:
    """Whether `read` can take `value`."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Iterable | AsyncIterable | Recipe) or hasattr(
        type(value), "__getitem__"
    )


def read(
    scope: Scope,
    value: Any,
    executor: str,
    resume: str | None,
    *,
    given: bool = False,
    home: Thread | None = None,
) -> Stage[Any]:
    """The stage that reads `value`. See `Items` for `given`."""
    if type(value) in SLICEABLE:
        return Items(scope, value, given=given)
    if isinstance(value, Recipe):
        return value._build(scope)
    if type(value) in (set, frozenset) or ((given or scope.nested) and type(value) in CONTAINERS):
        scope.run.repeats &= type(value) not in (set, frozenset)
        return Items(scope, list(value), given=given, repeatable=False)
    if type(value) in CONTAINERS:
        return InlineIteratorSource(scope, value, "replay")
    if isinstance(value, AsyncIterable):
        return AsyncIteratorSource(scope, value, resume)
    if executor == "inline":
        return InlineIteratorSource(scope, value, resume)
    return ThreadIteratorSource(scope, value, resume, home)


class Built(Recipe):
    """One of an operator's own inputs, as an inner dataset."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def _build(self, scope: Scope) -> Stage[Any]:
        return self._source(scope._replace(path=scope.path[:-1]))


class OpenStep(PairStep):
    """Gives `(inner dataset, element)`. Its `reading` options apply to the inner dataset."""

    def __init__(self, *args: Any, resume: str | None) -> None:
        super().__init__(*args)
        self.reading: tuple[str, str | None] = args[1], resume

    def finish(self, element: Any, result: Any) -> Any:
        if type(result) is not list and (
            isinstance(result, str | bytes | bytearray | dict) or not is_iterable(result)
        ):
            raise TypeError(
                f"the function returned a {type(result).__name__}, but must return a Dataset, an "
                "iterable or an async iterable, other than str, bytes and dict. "
                "To give one element, return a list of one."
            )
        return result, element


class Opening(Map):
    """Calls the function of an `OpenStep`, and closes the results that nobody takes."""

    def __init__(self, scope: Scope, upstream: Stage[Any], step: OpenStep) -> None:
        super().__init__(scope, upstream, [step])
        self._step = step

    def read(self, scope: Scope, inner: Any, *, given: bool) -> Stage[Any]:
        """The stage that reads a result: if it needs a thread, the one that made it."""
        if type(inner) in CONTAINERS or isinstance(inner, Recipe | AsyncIterable):
            return read(scope, inner, *self._step.reading, given=given)
        if not isinstance(inner, GeneratorType):
            self.chain.profile.banish()  # A cursor, say, may belong to the thread that made it.
        return read(scope, inner, *self._step.reading, home=self.home)

    def freeze(self, inner: Any, element: Any) -> tuple[Any, ...]:
        """A result, as a checkpoint holds it: a container's items, or else what to call again."""
        if type(inner) in CONTAINERS:
            return "items", inner if type(inner) in SLICEABLE else list(inner)
        return self._to_call(inner, element)

    def _to_call(self, inner: Any, element: Any) -> tuple[Any, ...]:
        self.run.recalls = True
        return "call", element, _outline(inner)

    async def thaw(self, entry: tuple[Any, ...]) -> tuple[Any, Any]:
        """The result that `freeze` was given. It must be called before `restore`."""
        if entry[0] == "items":
            return entry[1], None
        _, element, outline = entry
        self.pending = [element]
        try:
            [(inner, _)] = await self.pull(1)
        except Failure as failure:
            raise CheckpointError(
                f"cannot open an inner dataset of {self.meter.label} again: {failure.error!r}"
            ) from failure.error
        if _outline(inner) != outline:
            raise CheckpointError(
                f"{self.meter.label} now makes the inner dataset {_outline(inner)}, but the "
                f"checkpoint is of {outline}"
            )
        return inner, element

    def freeze_reader(self, reader: Stage[Any], inner: Any, element: Any) -> State:
        """A result that is being read, as a checkpoint holds it."""
        state = reader.snapshot()
        if state is None or (isinstance(reader, Items) and reader.given):
            return {"opened": ("items", ()), "reader": state}
        return {"opened": self._to_call(inner, element), "reader": state}

    def _snapshot(self) -> State:
        return super()._snapshot() | {"ready": [self.freeze(*pair) for pair in self.items]}

    async def _restore(self, state: State) -> None:
        ready = [await self.thaw(entry) for entry in state["ready"]]
        await super()._restore(state | {"ready": ready})

    def on_stop(self) -> None:
        unread = self.items[:]
        super().on_stop()
        if self._working or any(_holds_resources(inner) for inner, _ in unread):
            if self.chain.executor == "inline":
                self._close(unread)
            else:
                self.home.submit(self._close, unread)

    def _close(self, unread: list[Any]) -> None:
        for inner, _ in unread + self.items:
            if _holds_resources(inner):
                inner.close()


def _outline(inner: object) -> list[str] | None:
    return inner._outline() if isinstance(inner, Recipe) else None


def _holds_resources(inner: object) -> bool:
    return (
        isinstance(inner, Iterator) and hasattr(inner, "close") and type(inner) is not GeneratorType
    )


class Inner(Stage[Any]):
    """One inner dataset: calls the function on `element`, then reads what that returned.

    A call that fails makes a dataset of just that failure.
    """

    def __init__(self, scope: Scope, step: OpenStep, element: Any, *, given: bool = True) -> None:
        self._opening = Opening(scope, Items(scope, [element], given=given), step)
        super().__init__(scope, self._opening)
        self._opened: tuple[Any, Any] = None, None
        self.reader: Stage[Any] | None = None
        self.outlet: tuple[Buffered[Any], Signal] | None = None
        """A buffer that the reader may fill as it sees fit, and the signal that it has room."""
        self._given = given

    async def _pull(self, n: int) -> list[Any]:
        if self.reader is None:
            if not (opened := await self._opening.pull(1)):
                return []
            self.reader = self._read(opened[0])
            if self.outlet is not None and isinstance(self.reader, AsyncIteratorSource):
                self.reader.pour_into(*self.outlet)
        return await self.reader.pull(n)

    def on_stop(self) -> None:
        self.outlet = None

    def _read(self, opened: tuple[Any, Any]) -> Stage[Any]:
        self._opened = opened
        self.inputs.append(self._opening.read(self.scope, opened[0], given=self._given))
        return self.inputs[-1]

    def _snapshot(self) -> State:
        if self.reader is None:
            return super()._snapshot()
        return self._opening.freeze_reader(self.reader, *self._opened)

    async def _restore(self, state: State) -> None:
        if "reader" in state:
            self.reader = self._read(await self._opening.thaw(state["opened"]))
            await self.reader.restore(state["reader"])
        else:
            await super()._restore(state)
