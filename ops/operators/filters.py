"""`take_while`, `unique` and `split` by key: the steps that judge elements as `filter` cannot."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

from ops.calls.steps import DROP, END, FilterStep, Step
from ops.elements.draws import digest


class TakeWhileStep(Step):
    """Ends the stream at the first element for which the function is false."""

    kind = "general"
    may_end = True

    def finish(self, element: Any, result: Any) -> Any:
        return element if result else END


class UniqueStep(FilterStep):
    """Drops an element whose key is among the `max_size` that were seen last.

    Unless it is `keyed`, no function of the user's runs, and the test itself is the step's call.
    """

    state: Any
    _is_new: Callable[[Any], bool]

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
