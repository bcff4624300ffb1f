"""`scan` and `reduce`: the steps that carry a state from one element to the next."""

import copy
from collections.abc import Callable
from typing import Any, Self

from ops.calls.steps import Step


class ReduceStep(Step):
    """Calls `function(state, element)` for the new state, and gives that."""

    kind = "general"

    def __init__(self, *args: Any, state: Any) -> None:
        super().__init__(*args)
        self.state = state

    def start(self) -> Self:
        step = copy.copy(self)
        # Not a bound method of the step, which would tie it in a cycle with its state.
        function: Callable[..., Any] = self.function.call
        cell = [self._initial()]
        step.state, step.call = cell, lambda element: function(cell[0], element)
        return step

    def _initial(self) -> Any:
        return self.state

    def save(self) -> Any:
        return self.state[0]

    def load(self, state: Any) -> None:
        self.state[0] = state

    def finish(self, element: Any, result: Any) -> Any:
        self.state[0] = result
        return result


class ScanStep(ReduceStep):
    """Calls `function(state, element)` for the new state and the output."""

    def _initial(self) -> Any:
        return copy.deepcopy(self.state)  # The function may change it in place.

    def finish(self, element: Any, result: Any) -> Any:
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"scan's function must return (new_state, output), not a {type(result).__name__}"
            )
        self.state[0], output = result
        return output
