"""The steps that remember, or end, what passes: `scan`, `take_while`, `unique` and the like."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

from ops.kernels.draws import digest
from ops.runtime.steps import DROP, END, FilterStep, Step


class TakeWhileStep(Step):
    """Ends the stream at the first element for which the function is false."""

    kind = "general"
    may_end = True

    def finish(self, element: Any, result: Any) -> Any:
        return element if result else END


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


class UniqueStep(FilterStep):
    """Drops an element whose key is among the `max_size` that were seen last."""

    def __init__(self, *args: Any, keyed: bool, max_size: int | None) -> None:
        super().__init__(*args)
        self.kind = "general" if keyed else "filter"
        self._max_size = max_size

    def start(self) -> Self:
        step = copy.copy(self)
        max_size = self._max_size
        seen: Any = set() if max_size is None else OrderedDict()

        def is_new(key: Any) -> bool:
            if key in seen:
                return False
            seen.add(key)
            return True

        def is_new_lately(key: Any) -> bool:
            if key in seen:
                seen.move_to_end(key)
                return False
            seen[key] = None
            if len(seen) > (max_size or 0):
                seen.popitem(last=False)
            return True

        step.state = seen
        step._is_new = is_new if max_size is None else is_new_lately
        if self.kind == "filter":
            step.call = step._is_new
        return step

    _is_new: Any
    state: Any

    def save(self) -> Any:
        return list(self.state)

    def load(self, state: Any) -> None:
        self.state.update(dict.fromkeys(state))

    def finish(self, element: Any, result: Any) -> Any:
        is_new = result if self.kind == "filter" else self._is_new(result)
        return element if is_new else DROP


class SplitStep(Step):
    """Keeps the elements whose key hashes into `share`."""

    kind = "general"

    def __init__(self, *args: Any, seed: int, share: range) -> None:
        super().__init__(*args)
        self._seed = seed
        self._share = share

    def finish(self, element: Any, result: Any) -> Any:
        return element if digest((self._seed, result)) in self._share else DROP
