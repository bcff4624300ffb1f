"""`take_while`, `unique` and `ensure_spec`: steps that judge elements as `filter` cannot."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from ops.calls import DROP, END, FilterStep, Function, Step
from ops.elements import conform
from ops.operators.stepwise import StepOp
from ops.plan import Properties, opaque
from ops.tensors import PLAIN_KEYS, as_key


class Selection(StepOp):
    """Keeps some of the elements, by what they hold."""

    keeps_elements = selects_by_value = True


class TakeWhile(Selection):
    """Ends the stream at the first element for which the function is false."""

    function: Function = opaque()

    def step(self) -> Step:
        return _TakeWhileStep(self.function, "auto", self.label)


class _TakeWhileStep(Step):
    kind = "general"
    may_end = True

    def finish(self, element: Any, result: Any) -> Any:
        return element if result else END


class Unique(Selection):
    """Drops an element whose key is among the `max_size` that were seen last."""

    key: Function | None
    max_size: int | None

    def step(self) -> Step:
        return _UniqueStep(self)


class _UniqueStep(FilterStep):
    """Without a key no function of the user's runs, and the test itself is the step's call."""

    repeatable = False
    _seen: Any
    _is_new: Callable[[Any], bool]

    def __init__(self, op: Unique) -> None:
        super().__init__(op.key or Function(hash), "auto" if op.key else "inline", op.label)
        self.kind = "general" if op.key else "filter"
        self._max_size = op.max_size

    def start(self) -> Self:
        step = copy.copy(self)
        max_size = self._max_size
        seen: Any = set() if max_size is None else OrderedDict()

        def is_new(key: Any) -> bool:
            if type(key) not in PLAIN_KEYS:
                key = _hashable(key)
            if key in seen:
                return False
            seen.add(key)
            return True

        def is_new_lately(key: Any) -> bool:
            if type(key) not in PLAIN_KEYS:
                key = _hashable(key)
            if key in seen:
                seen.move_to_end(key)
                return False
            seen[key] = None
            if len(seen) > (max_size or 0):
                seen.popitem(last=False)
            return True

        step._seen = seen
        step._is_new = is_new if max_size is None else is_new_lately
        if self.kind == "filter":
            step.call = step._is_new
        return step

    def save(self) -> Any:
        return list(self._seen)

    def load(self, state: Any) -> None:
        self._seen.update(dict.fromkeys(state))

    def finish(self, element: Any, result: Any) -> Any:
        is_new = result if self.kind == "filter" else self._is_new(result)
        return element if is_new else DROP


def _hashable(key: Any) -> Any:
    if type(key).__hash__ is None:
        raise TypeError(
            f"unhashable type: {type(key).__name__!r}. Give unique a key= that returns what tells "
            "the elements apart, such as an id, a tuple, or the tobytes() of an array or an image."
        )
    return as_key(key)


class EnsureSpec(StepOp):
    """Fails the elements that do not match a structure of `Spec`s."""

    spec: Any

    one_to_one = True

    def derive(self, given: Properties) -> Properties:
        return given.with_spec(self.spec)

    def step(self) -> Step:
        return Step.ours(partial(conform, self.spec, convert=False), self.label)
