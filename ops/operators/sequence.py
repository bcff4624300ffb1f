"""`repeat` and `concatenate`: inputs that are built, read and closed one after another."""

from itertools import chain
from typing import Any

import numpy as np

from ops.elements.draws import draw_each
from ops.plan import (
    ENDLESS,
    FLATTEN_CONCATENATIONS,
    INFINITE,
    Op,
    Picker,
    Positions,
    Properties,
    build_input,
)
from ops.runtime import NOTHING, Holding, Label, Scope, Stage, State


class Repeat(Op):
    """Reads its input `count` times; if that is `None`, until a pass gives nothing."""

    count: int | None

    one_to_one = positional = picks_positions = keeps_columns = opens_inputs = True

    def derive(self, given: Properties) -> Properties:
        if self.count == 0 or given.cardinality == 0:
            return given.with_count(0)
        if self.count is None:
            return given.with_count(INFINITE)
        return given.recounted(self.count.__mul__)

    def picker(self, scope: Scope, length: int) -> Picker:
        return _Passes(length, ENDLESS if self.count is None else self.count)

    def open_input(self, scope: Scope, index: int, last_gave: bool) -> Stage | None:
        again = last_gave if self.count is None else index < self.count
        return build_input(self, 0, scope.inside(index)) if again else None

    def lower(self, scope: Scope) -> Stage:
        return _SequenceStage(scope, self, endless=self.count is None)


class _Passes(Picker):
    def __init__(self, each: int, count: int) -> None:
        self._each = each
        self.length = min(each * count, ENDLESS)

    def pick(self, positions: Positions) -> Positions:
        index, numbers = np.divmod(positions.numbers, self._each)
        return Positions(numbers, draw_each(positions.passes, index))


class Concatenate(Op):
    """Reads each of its inputs once."""

    one_to_one = keeps_elements = picks_positions = keeps_columns = opens_inputs = True

    @classmethod
    def of(cls, label: Label, first: Op, second: Op) -> Op:
        """One operator for a whole chain `a.concatenate(b).concatenate(c)`, however long."""
        return cls(label, (first, second)).with_inputs(*_members(first), second)

    def rewrite(self, enabled: frozenset[str]) -> Op:
        """Also for `a.concatenate(b.concatenate(c))`, where `c` would pass through every level."""
        if FLATTEN_CONCATENATIONS not in enabled:
            return self
        return self.with_inputs(*chain.from_iterable(map(_members, self.inputs)))

    def open_input(self, scope: Scope, index: int, last_gave: bool) -> Stage | None:
        return build_input(self, index, scope) if index < len(self.inputs) else None

    def lower(self, scope: Scope) -> Stage:
        return _SequenceStage(scope, self, endless=False)


def _members(op: Op) -> tuple[Op, ...]:
    """The inputs of a concatenation, unless it has a name to keep in the statistics."""
    return op.inputs if isinstance(op, Concatenate) and op.label.name == "concatenate" else (op,)


class _SequenceStage(Stage):
    """Reads each stage that the operator's `open_input` gives, until that gives `None`."""

    saved = ("_index", "_gave")

    def __init__(self, scope: Scope, op: Repeat | Concatenate, *, endless: bool) -> None:
        super().__init__(scope)
        self._op = op
        self._endless = endless
        self._index = 0
        self._gave = True
        """Whether the current input, or else the last one, has given an element."""

    @property
    def pauses(self) -> bool:
        return self._endless

    def holding(self, supplier: Stage) -> Holding:
        return NOTHING

    async def _pull(self, n: int) -> list[Any]:
        while True:
            if not self.inputs:
                if (opened := self._op.open_input(self.scope, self._index, self._gave)) is None:
                    return []
                self.inputs.append(opened)
                self._gave = False
            if chunk := await self.inputs[0].pull(n):
                self._gave = True
                return chunk
            if self.inputs[0].is_paused() or (self.run.finishing and self.pauses):
                return []
            await self.drop(self.inputs[0])
            self._index += 1

    def rewindable(self) -> Stage | None:
        return self.inputs[0].rewindable() if self.inputs else None

    async def _restore(self, state: State) -> None:
        if "inputs" in state and (opened := self._op.open_input(self.scope, state["index"], True)):
            self.inputs.append(opened)
        await super()._restore(state)
