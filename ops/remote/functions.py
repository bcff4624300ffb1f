"""How the functions of a script or a notebook reach a worker, which cannot import them.

cloudpickle sends those by value, each with a copy of the globals that it names. This adds what
`functools` wraps them in, lets them see the globals that a worker's `init` has set, and keeps a
class that comes back from a worker from changing its original.
"""

import contextlib
import functools
import pickle
import sys
import typing
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from types import FunctionType, NoneType
from typing import Any
from weakref import WeakSet

import cloudpickle

_Globals = dict[str, Any]

_CACHED = type(functools.cache(abs))
_DISPATCHING = typing.cast(FunctionType, functools.singledispatch(abs)).__code__

_UNCHANGING = NoneType, bool, int, float, complex, str, bytes, type(Path())
"""The types of global that `init` cannot have changed, unless it has bound the name anew."""

_originals, _copies = WeakSet[type](), WeakSet[type]()
"""Of the classes that travel by value: those that were defined in this process, and the others."""

_own_globals: dict[str | None, _Globals] = {}
"""In a worker, by module: the globals of `init`, which take the place of any that are sent."""

_loaded: list[_Globals] | None = None
"""While `init` is unpickled, the namespaces of the functions that came by value."""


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


def sparing_original(kind: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """cloudpickle's way to send a class, changed so that its return leaves it as it is.

    Otherwise its methods would be replaced by the worker's, which have a copy of the globals.
    """
    if kind not in _copies:
        _originals.add(kind)
    make, arguments, state, *_, set_state = reduced
    return make, arguments, (set_state, state), None, None, _set_class_state


def _set_class_state(kind: type, state: tuple[Callable[..., None], Any]) -> None:
    if kind not in _originals:
        _copies.add(kind)
        state[0](kind, state[1])


@contextlib.contextmanager
def loading_init(data: bytes) -> Iterator[Callable[[], Any]]:
    """Unpickle `init`, for the block to call, and then keep the globals that it may have set."""
    global _loaded
    _loaded = namespaces = list[_Globals]()
    try:
        init = pickle.loads(data)
    finally:
        _loaded = None
    as_sent = [namespace.copy() for namespace in namespaces]
    yield init
    for namespace, sent in zip(namespaces, as_sent, strict=True):
        _own_globals[namespace.get("__name__")] = {
            name: value
            for name, value in namespace.items()
            if not (name in sent and sent[name] is value and _is_unchanging(value))
        }
    # So that calling a cached function as `init` fills its cache for the others.
    if type(init) is _CACHED and init.__qualname__.isidentifier():
        _own_globals.setdefault(init.__module__, {})[init.__qualname__] = init


def _is_unchanging(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_unchanging, value))
    if type(value) is FunctionType:  # It can keep what it has loaded in any of these.
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        has_state = value.__closure__ or vars(value)
        return not has_state and all(type(each) in _UNCHANGING for each in defaults)
    return type(value) in _UNCHANGING
