"""Steps: the operators that call a function once for each element, and so can be fused."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple, Self

from ops.calls.functions import Function
from ops.runtime import Label
from ops.tensors import PLAIN_KEYS, as_key

Executor = Literal["auto", "inline", "thread"]
Record = type[Any] | None
"""One of our named tuples, or `None` for the user's bare elements."""

DROP: Final = object()
"""The outcome of an element that a step has dropped."""

END: Final = object()
"""The outcome of an element at which a step has ended the stream."""


_is_awaitable: Callable[[type], bool] = lru_cache(256)(lambda kind: issubclass(kind, Awaitable))

new_record = tuple.__new__
"""Makes a `NamedTuple` from a plain one, in half the time that calling its class takes."""


class Keyed(NamedTuple):
    """An element with the key that the user's function gave it."""

    key: Hashable
    element: Any


class Dropped(NamedTuple):
    """The arguments of `on_error`."""

    error: BaseException
    element: Any


class Step:
    """Calls a function and passes its result on. A subclass makes something else of it.

    Within a composite operator, steps pass records, such as `Keyed`. A checkpoint holds those as
    plain tuples, so that it names no class of ours, and `remake` restores them.
    """

    kind = "map"
    """Which template of `fusion` does what `finish` does: "map", "filter" or "general"."""

    gives: Record = None
    """The type of its outcomes, if they are records."""

    may_end = False
    """Whether it can end the stream, so that no element after the next is sure to be needed."""

    repeatable = True
    """Whether a call may be made again after a resume: the step has no state that it changes."""

    def must_await(self, kind: type) -> bool:
        """Whether a result of this type has to be awaited."""
        return _is_awaitable(kind)

    def __init__(self, function: Function, executor: Executor, label: Label, takes: Record = None):
        self.function = function
        # Calling an async function or a generator function runs none of its code yet.
        self.executor = "inline" if function.is_async or function.yields else executor
        self.label = label
        self.takes = takes
        """The type of its inputs, if they are records with the user's element in `element`."""
        self.call: Callable[[Any], Any] = function.call

    @classmethod
    def ours(cls, function: Callable[[Any], Any], label: Label, takes: Record = None) -> Self:
        """The step for a cheap function of our own."""
        return cls(Function(function, unpack=False), "inline", label, takes)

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
        """What a failure reports as its input: the user's element, without our record."""
        return element.element if self.takes else element


def remake(record: Record, saved: Any) -> Any:
    """A record of this type, if any, from the plain tuple that a checkpoint held."""
    # Not `_make`: an older checkpoint lacks the fields added since, which take their defaults.
    return saved if record is None else record(*saved)


class FilterStep(Step):
    """Keeps the elements for which the function is true."""

    kind = "filter"

    def finish(self, element: Any, result: Any) -> Any:
        return element if result else DROP


class EffectStep(Step):
    """Calls the function for its effect, and gives nothing."""

    kind = "general"
    repeatable = False

    def finish(self, element: Any, result: Any) -> Any:
        return DROP


class KeyStep(Step):
    """Gives each element with its key, and fails it if that cannot be hashed."""

    kind, gives = "general", Keyed

    def finish(self, element: Any, result: Any) -> Keyed:
        if type(result) not in PLAIN_KEYS:
            result = as_key(result)
            hash(result)
        return new_record(Keyed, (result, element))
