"""`repeat` and `concatenate`: inputs that are built, read and closed one after another."""

from abc import abstractmethod
from itertools import chain
from typing import Any, Generic, TypeVar

from ops.plan.compiler import FLATTEN_CONCATENATIONS
from ops.plan.lowering import build_input
from ops.plan.op import Op
from ops.plan.properties import INFINITE, Properties
from ops.runtime.meter import Label
from ops.runtime.scope import Scope
from ops.runtime.snapshots import State
from ops.runtime.stage import AnyStage, Stage

OpT = TypeVar("OpT", bound=Op)


class Repeat(Op):
    """Reads its input `count` times; if that is `None`, until a pass gives nothing."""

    count: int | None

    one_to_one = positional = opens_inputs = True

    def derive(self, given: Properties) -> Properties:
        if self.count == 0 or given.cardinality == 0:
            return given.with_count(0)
        return (
            given.with_count(INFINITE)
            if self.count is None
            else given.recounted(self.count.__mul__)
        )

    def lower(self, scope: Scope) -> AnyStage:
        return _RepeatStage(scope, self)


class Concatenate(Op):
    """Reads each of its inputs once."""

    one_to_one = opens_inputs = True

    @classmethod
    def of(cls, label: Label, first: Op, second: Op) -> Op:
        """One operator for a whole chain `a.concatenate(b).concatenate(c)`, however long."""
        return cls(label, (first, second)).with_inputs(*_members(first), second)

    def rewrite(self, enabled: frozenset[str]) -> Op:
        """Also for `a.concatenate(b.concatenate(c))`, where `c` would pass through every level."""
        if FLATTEN_CONCATENATIONS not in enabled:
            return self
        return self.with_inputs(*chain.from_iterable(map(_members, self.inputs)))

    def lower(self, scope: Scope) -> AnyStage:
        return _ConcatenateStage(scope, self)


def _members(op: Op) -> tuple[Op, ...]:
    """The inputs of a concatenation, unless it has a name to keep in the statistics."""
    return op.inputs if isinstance(op, Concatenate) and op.label.name == "concatenate" else (op,)


class _SequenceStage(Stage[Any], Generic[OpT]):
    saved = ("_index", "_gave")

    def __init__(self, scope: Scope, op: OpT) -> None:
        super().__init__(scope)
        self.op = op
        self._index = 0
        self._gave = True
        """Whether the current input, or else the last one, has given an element."""

    @property
    def pauses(self) -> bool:
        return False

    @abstractmethod
    def _open(self) -> Stage[Any] | None:
        """The input at `_index`, if there is one."""

    async def _pull(self, n: int) -> list[Any]:
        while True:
            if not self.inputs:
                if (opened := self._open()) is None:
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

    async def _restore(self, state: State) -> None:
        self._index = state["index"]
        if "inputs" in state and (opened := self._open()) is not None:
            self.inputs.append(opened)
        await super()._restore(state)


class _RepeatStage(_SequenceStage[Repeat]):
    @property
    def pauses(self) -> bool:
        return self.op.count is None

    def _open(self) -> AnyStage | None:
        again = self._gave if self.op.count is None else self._index < self.op.count
        return build_input(self.op, 0, self.scope.inside(self._index)) if again else None


class _ConcatenateStage(_SequenceStage[Concatenate]):
    def _open(self) -> AnyStage | None:
        more = self._index < len(self.op.inputs)
        return build_input(self.op, self._index, self.scope) if more else None
