"""`scan` and `reduce`: the steps that carry a state from one element to the next."""

import copy
from collections.abc import Callable
from typing import Any, Self

from ops.calls import Function, Step
from ops.operators.stepwise import StepOp
from ops.plan import immutable_part, opaque


class Reduce(StepOp):
    """Gives each new state, `function(state, element)`."""

    function: Function = opaque()
    initial_state: Any = opaque()

    one_to_one = True

    def arguments(self) -> dict[str, Any]:
        return {"initial_state": immutable_part(self.initial_state)}

    def step(self) -> Step:
        return _ReduceStep(self)


class Scan(Reduce):
    """Gives each output of `state, output = function(state, element)`."""

    def step(self) -> Step:
        return _ScanStep(self)


class _ReduceStep(Step):
    kind = "general"
    repeatable = False

    def __init__(self, op: Reduce) -> None:
        super().__init__(op.function, "auto", op.label)
        self._cell = [op.initial_state]
        """Holds the state."""

    def start(self) -> Self:
        step = copy.copy(self)
        # Not a bound method of the step, which would tie it in a cycle with its state.
        function: Callable[..., Any] = self.function.call
        cell = step._cell = self._cell[:]
        step.call = lambda element: function(cell[0], element)
        return step

    def save(self) -> Any:
        return self._cell[0]

    def load(self, state: Any) -> None:
        self._cell[0] = state

    def finish(self, element: Any, result: Any) -> Any:
        self._cell[0] = result
        return result


class _ScanStep(_ReduceStep):
    def start(self) -> Self:
        step = super().start()
        step.load(copy.deepcopy(self.save()))  # The function may change it in place.
        return step

    def finish(self, element: Any, result: Any) -> Any:
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"scan's function must return (new_state, output), not a {type(result).__name__}"
            )
        self._cell[0], output = result
        return output
