"""`cache`, in memory."""

from __future__ import annotations

import copy
from typing import Any

from ops.operators.containers import Items
from ops.runtime.failure import Failure
from ops.runtime.run import Scope
from ops.runtime.stage import Source, Stage, State


class Memory:
    """Outlives runs, and holds the elements of the first pass that was whole and faultless."""

    def __init__(self) -> None:
        self.elements: list[Any] | None = None

    def save(self) -> list[list[Any] | None]:
        """What a checkpoint holds."""
        return [self.elements]

    def bind(self, saved: list[list[Any] | None] | None) -> Memory:
        """The memory for a run that resumes from `saved`, or else starts afresh."""
        if saved is None:
            return self
        memory = self if self.elements is None else Memory()
        (memory.elements,) = saved
        return memory


class MemoryCache(Stage[Any]):
    """One pass: reads the memory if that is filled, and otherwise the input, to fill it."""

    def __init__(self, scope: Scope, source: Source, memory: Memory) -> None:
        super().__init__(scope)
        self._source = source
        # A checkpoint holds the memories that are bound. An inner dataset's is not.
        self._bound = memory in scope.bindings
        self._memory: Memory = scope.bindings.get(memory, memory)
        self._seen: list[Any] | None = None
        self._replaying = False

    def _open(self, elements: list[Any] | None) -> None:
        self._replaying = elements is not None
        self._seen = [] if elements is None else None
        self.inputs = [
            self._source(self.scope) if elements is None else Items(self.scope, elements)
        ]

    async def _pull(self, n: int) -> list[Any]:
        if not self.inputs:
            self._open(self._memory.elements)
        try:
            chunk = await self.inputs[0].pull(n)
        except Failure:
            self._seen = None  # Later passes would lack the element, and not even have its error.
            raise
        if self._seen is not None:
            self._seen += chunk
            if not chunk and self.inputs[0].is_whole():
                if self._memory.elements is None:
                    self._memory.elements = self._seen
                self._seen = None
        return chunk

    def _snapshot(self) -> State:
        unbound = self._replaying and not self._bound
        return super()._snapshot() | {
            "replaying": self._replaying,
            "seen": copy.copy(self._seen),
            "elements": self._memory.elements if unbound else None,
        }

    async def _restore(self, state: State) -> None:
        if "inputs" not in state:
            return
        if state["elements"] is not None:
            self._memory = self._memory.bind([state["elements"]])
        self._open(self._memory.elements if state["replaying"] else None)
        self._seen = state["seen"]
        await super()._restore(state)
