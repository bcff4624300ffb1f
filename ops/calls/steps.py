"""Steps: the operators that call a function once for each element, and so can be fused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

from ops.calls.functions import Function
from ops.runtime.meter import Label

DROP: Final = object()
"""The outcome of an element that a step has dropped."""

END: Final = object()
"""The outcome of an element at which a step has ended the stream."""


class Step:
    """Calls a function and passes its result on. A subclass makes something else of it."""

    kind = "map"
    """Which template of `fusion` does what `finish` does: "map", "filter" or "general"."""

    may_end = False
    """Whether it can end the stream, so that no element after the next is sure to be needed."""

    def __init__(
        self, function: Function, executor: Any, label: Label, *, paired: bool = False
    ) -> None:
        self._paired = paired
        self.function = function
        # Calling an async function or a generator function runs none of its code yet.
        self.executor = "inline" if function.is_async or function.is_generator else executor
        self.label = label
        self.call: Callable[[Any], Any] = function.call

    def start(self) -> Step:
        """The step for one stage: this one, unless it keeps state."""
        return self

    def save(self) -> Any:
        """The state of a started step, for a checkpoint."""

    def load(self, state: Any) -> None:
        """Take on what `save` gave."""

    def finish(self, element: Any, result: Any) -> Any:
        """The outcome of `element`, given the function's awaited result."""
        return result

    def blamed(self, element: Any) -> Any:
        """What a failure reports as its input: if that is `paired`, only the user's half."""
        return element[1] if self._paired else element


class FilterStep(Step):
    """Keeps the elements for which the function is true."""

    kind = "filter"

    def finish(self, element: Any, result: Any) -> Any:
        return element if result else DROP


class EffectStep(Step):
    """Calls the function for its effect, and gives nothing."""

    kind = "general"

    def finish(self, element: Any, result: Any) -> Any:
        return DROP


class PairStep(Step):
    """Gives `(result, element)`, for a stage that needs both."""

    kind = "general"

    def finish(self, element: Any, result: Any) -> Any:
        return result, element


class KeyStep(PairStep):
    """Gives `(key, element)`, and fails the element if its key cannot be hashed."""

    def finish(self, element: Any, result: Any) -> Any:
        hash(result)
        return result, element
