"""`cache`, in memory, and what it shares with the cache in a file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ops.elements.views import ViewCopier
from ops.operators.sources.in_memory import FromTensorSlices, ItemsStage
from ops.plan import UNKNOWN, Kept, Op, build_input, opaque
from ops.runtime import (
    PASSING,
    Determinism,
    Failure,
    Holding,
    Scope,
    Snapshot,
    Stage,
    State,
    Varies,
)


class Memory(Kept):
    """Outlives runs, and holds the elements of the first pass that was whole and faultless."""

    def __init__(self) -> None:
        self.elements: list[Any] | None = None
        self.filled_in: tuple[int, ...] | None = None
        """The path of that pass. If a `Loader` has restored only this, the next pass repeats that
        one, with its order and its random numbers."""
        self.doubtful_runs: list[int] = []
        """When the last two runs began that discarded a pass which may have been whole."""
        self.first_pass: tuple[int, ...] | None = None
        """The path of the first pass that a `split` has relied on to fill it."""

    def fill(self, elements: list[Any], path: tuple[int, ...]) -> None:
        """Keep a whole pass, unless another has been first."""
        if self.elements is None:
            self.elements, self.filled_in = elements, self.filled_in or path

    def save(self) -> list[list[Any] | None]:
        return [self.elements]

    def bind(self, saved: list[list[Any] | None] | None) -> Memory:
        if saved is None:
            return self
        memory = self if self.elements is None else Memory()
        (memory.elements,) = saved
        return memory


@contextmanager
def refilling(memories: list[Memory], paths: Sequence[Sequence[int] | None]) -> Iterator[None]:
    """Have each memory filled as it was in the pass with that path, unless the block fails."""
    before = [(memory.elements, memory.filled_in) for memory in memories]
    for memory, path in zip(memories, paths if len(paths) == len(memories) else (), strict=False):
        if path is not None and tuple(path) != memory.filled_in:
            memory.elements, memory.filled_in = None, tuple(path)
    try:
        yield
    except BaseException:
        for memory, state in zip(memories, before, strict=True):
            memory.elements, memory.filled_in = state
        raise


class Cache(Op):
    """Keeps the elements of one pass for all later ones."""

    memory: Memory = opaque()

    one_to_one = keeps_elements = opens_inputs = True

    @property
    def sliced_arrays(self) -> list[Any]:
        """What the sources cut their rows from, as far back as any earlier cache.

        Looking further would make a chain of caches cost the square of its length.
        """
        upstream = self.inputs[0].walk(skip=lambda op: isinstance(op, Cache))
        return [op.value for op in upstream if isinstance(op, FromTensorSlices)]

    def input_scope(self, scope: Scope) -> Scope:
        above = super().input_scope(scope)
        if not above.downstream or any(scope.path):
            return above
        self.memory.first_pass = self.memory.first_pass or scope.path
        if scope.path != self.memory.first_pass:
            return above
        # Later passes will read what the first has cached, or else be refused in their turn.
        return above._replace(downstream=(_in_first_epoch, *above.downstream))

    def lower(self, scope: Scope) -> Stage:
        return _MemoryCacheStage(scope, self)

    def begin_pass(self, scope: Scope) -> Stage:
        """The input's stage, for a pass that fills the cache."""
        # One run that has left early has only had a look, and one that is resumed has to leave.
        runs = self.memory.doubtful_runs
        if scope.run.started_at in runs or (len(runs) > 1 and not scope.restored):
            self.label.warn(
                "This cache was discarded, and its input runs again, because a pass was stopped "
                "before the end of the input was seen. Read it to its end once, or put the take "
                "before it, as in dataset.take(n).cache().repeat()."
            )
        return build_input(self, 0, scope)

    def keeps_stopped_pass(self, scope: Scope, count: int) -> bool:
        """Whether a pass that was stopped after `count` elements is known to have had them all."""
        if count and self.properties.cardinality == UNKNOWN:
            self.memory.doubtful_runs = [*self.memory.doubtful_runs[-1:], scope.run.started_at]
        return count == self.properties.cardinality and not any(map(_has_grown, self.walk()))


def _has_grown(op: Op) -> bool:
    """Whether it is a source whose list is longer than when the dataset was made."""
    return any(len(items) > op.properties.cardinality >= 0 for items in op.listed_columns())


def _in_first_epoch(given: Determinism) -> Determinism:
    return given._replace(order=Varies.NEVER) if given.order == Varies.BY_EPOCH else given


class _MemoryCacheStage(Stage):
    """One pass: reads the memory if that is filled, and otherwise the input, to fill it."""

    saved = ("_replaying", "_seen")

    def __init__(self, scope: Scope, op: Cache) -> None:
        super().__init__(scope)
        self._op = op
        # A checkpoint holds the memories that are bound. An inner dataset's is not.
        self._bound = op.memory in scope.bindings
        self._memory: Memory = scope.bindings.get(op.memory, op.memory)
        self._seen: list[Any] | None = None
        """The elements so far, while this pass may still fill the memory."""
        self._replaying = False

    def _open(self, elements: list[Any] | None) -> None:
        self._replaying = elements is not None
        self._seen = [] if elements is None else None
        op, scope = self._op, self.scope._replace(path=self._memory.filled_in or self.scope.path)
        self._views = ViewCopier(op.sliced_arrays if elements is None else ())
        self.inputs = [op.begin_pass(scope) if elements is None else ItemsStage(scope, elements)]

    def holding(self, supplier: Stage) -> Holding:
        return PASSING

    async def _pull(self, n: int) -> list[Any]:
        if not self.inputs:
            self._open(self._memory.elements)
        try:
            chunk = await self.inputs[0].pull(n if self._seen is None else min(n, self._views.room))
        except Failure:
            self._seen = None  # Later passes would lack the element, and not even have its error.
            raise
        if self._seen is not None:
            chunk = self._views.chunk(chunk)
            self._seen += chunk
            if not chunk and self.inputs[0].is_whole():
                self._memory.fill(self._seen, self.scope.path)
                self._seen = None
        return chunk

    def on_stop(self) -> None:
        if self._seen is not None and self._op.keeps_stopped_pass(self.scope, len(self._seen)):
            self._memory.fill(self._seen, self.scope.path)

    def save(self, snapshot: Snapshot) -> State:
        elements = self._memory.elements if self._replaying and not self._bound else None
        return super().save(snapshot) | {"elements": elements}

    async def _restore(self, state: State) -> None:
        if "inputs" not in state:
            return
        if state["elements"] is not None:
            self._memory = self._memory.bind([state["elements"]])
        self._open(self._memory.elements if state["replaying"] else None)
        await super()._restore(state)
