"""How the functions of a script or a notebook reach a worker, which cannot import them.

cloudpickle sends those by value, each with a copy of the globals that it names. This adds what
`functools` wraps them in, and lets them see the globals that a worker's `init` has set.
"""

import contextlib
import functools
import sys
import typing
from collections.abc import Callable, Iterator
from operator import attrgetter
from types import FunctionType
from typing import Any

import cloudpickle

_Globals = dict[str, Any]

_CACHED = type(functools.cache(abs))
_DISPATCHING = typing.cast(FunctionType, functools.singledispatch(abs)).__code__

_own_globals: dict[str | None, _Globals] = {}
"""In a worker, by module: the globals of `init`, which take the place of any that are sent."""

_loaded: list[_Globals] | None = None
"""While `init` is unpickled and called, the namespaces of the functions that came by value."""


def reduce_wrapper(value: Any) -> Any:
    """How to pickle what would go by a name that the worker lacks, or holds a lock; or `None`."""
    kind = type(value)
    if kind is _CACHED and not _is_importable(value):
        return _make_cached, (value.__wrapped__, value.cache_parameters()), vars(value)
    if kind is FunctionType and value.__code__ is _DISPATCHING and not _is_importable(value):
        registry = dict(value.registry)
        return functools.singledispatch, (registry[object],), registry, None, None, _register
    if kind is functools.cached_property:
        return kind, (value.func,), {"attrname": value.attrname}
    if kind is typing.NewType and not _is_importable(value):
        return kind, (value.__name__, value.__supertype__), vars(value)
    return None


def _is_importable(value: Any) -> bool:
    module = getattr(value, "__module__", "__main__")
    by_value = cloudpickle.list_registry_pickle_by_value()
    if any(f"{module}.".startswith(f"{each}.") for each in ("__main__", *by_value)):
        return False
    try:
        return attrgetter(value.__qualname__)(sys.modules[module]) is value
    except (AttributeError, KeyError):
        return False


def _make_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(function: Any, registry: dict[type, Callable[..., Any]]) -> None:
    for kind, implementation in registry.items():
        function.register(kind, implementation)


def without_annotations(function: FunctionType) -> FunctionType:
    """A copy that can be sent even if an annotation names what only a type checker imports.

    From Python 3.14 on, such a name needs no quotes, and fails as cloudpickle reads it.
    """
    code, namespace, closure = function.__code__, function.__globals__, function.__closure__
    copy = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    for name in ("__module__", "__qualname__", "__doc__", "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    return copy


def with_own_globals(reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """cloudpickle's way to send a function, changed so that a worker's own globals prevail."""
    make, arguments, state, *_, set_state = reduced
    return make, arguments, (set_state, state), None, None, _set_state


def _set_state(function: FunctionType, state: tuple[Callable[..., None], Any]) -> None:
    state[0](function, state[1])
    namespace = function.__globals__
    namespace.update(_own_globals.get(namespace.get("__name__"), {}))
    if _loaded is not None:
        _loaded.append(namespace)


@contextlib.contextmanager
def keeping_globals() -> Iterator[None]:
    """Keep the globals of the functions unpickled in the block, as they are at its end."""
    global _loaded
    _loaded = namespaces = list[_Globals]()
    try:
        yield
    finally:
        _loaded = None
    for namespace in namespaces:
        _own_globals[namespace.get("__name__")] = namespace


def keep_global(function: Callable[..., Any]) -> None:
    """Keep a function that is cached, so that calling it as `init` fills the cache for others."""
    if type(function) is _CACHED and function.__qualname__.isidentifier():
        _own_globals.setdefault(function.__module__, {})[function.__qualname__] = function
