"""What the engine needs to know of a user's function."""

import inspect
from collections.abc import Callable, Hashable
from functools import partial
from types import FunctionType, MethodDescriptorType
from typing import Any, Self

from ops.runtime.compat import signature

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Function:
    """A user's function, examined once, as the pipeline is built."""

    def __init__(self, function: Callable[..., Any], *, unpack: bool = True) -> None:
        self.original = function
        unpacks = unpack and _required_parameters(function) > 1
        self.call = self._unadapted = _unpacking(function) if unpacks else function

        target: Any = function
        while isinstance(target, partial):
            target = target.func
        self.name: str = getattr(target, "__name__", type(target).__name__)
        of_text = isinstance(target, MethodDescriptorType) and target.__objclass__ in (str, bytes)
        self.is_harmless = of_text and self.name not in ("format", "format_map", "join")
        """Whether it is known to be quick, and to run no code that could care where it runs."""
        if not (inspect.isroutine(target) or inspect.iscoroutinefunction(target)):
            target = type(target).__call__
        self.code: Hashable = getattr(target, "__code__", self.name)
        self.is_async = inspect.iscoroutinefunction(target)
        self.yields = inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target)

    def __reduce__(self) -> tuple[Any, ...]:
        # The code means nothing in another process, so it is examined anew.
        if self.call is self._unadapted:
            return partial(Function, unpack=self.call is not self.original), (self.original,)
        return Function, (self.original,), {"call": self.call}

    def adapted(self, adapt: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Self:
        """The same function, called through `adapt(call)`."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), call=adapt(self.call))
        return other

    def on_field(self, name: str) -> Self:
        """The same function, called on one field of a record of ours."""
        return self.adapted(lambda call: lambda record: call(getattr(record, name)))

    def on_all_fields(self) -> Self:
        """The same function, called with each field of a record of ours as an argument."""
        return self.adapted(lambda call: lambda record: call(*record))


def _unpacking(function: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda element: function(*element) if isinstance(element, tuple) else function(element)


def _required_parameters(function: Callable[..., Any]) -> int:
    """The number of positional parameters without defaults."""
    if type(function) is FunctionType and not vars(function):  # The usual case, 20 times faster.
        return function.__code__.co_argcount - len(function.__defaults__ or ())
    try:
        parameters = signature(function).parameters.values()
    except (TypeError, ValueError):  # Many builtins have no signature.
        return 1
    return sum(p.kind in _POSITIONAL and p.default is p.empty for p in parameters)
