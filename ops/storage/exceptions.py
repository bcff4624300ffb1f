"""Takes exceptions apart and rebuilds them, without importing or calling anything of theirs.

pickle rebuilds an exception by calling its class with `args`, which runs code and fails for most
classes with an `__init__` of their own. Here a builtin `__new__` makes a blank instance, and the
parts are then set one by one.
"""

import contextlib
import sys
from types import BuiltinFunctionType, MemberDescriptorType, ModuleType
from typing import Any

_ARGS = vars(BaseException)["args"]
"""Sets `args` even if a subclass has made a property of it."""


def find_class(module: str, name: str) -> type[BaseException] | None:
    """The exception class of that name, if its module has been imported."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        # Not `getattr`: a module's `__getattr__` may import more.
        found = vars(found).get(part) if isinstance(found, ModuleType | type) else None
    return found if isinstance(found, type) and issubclass(found, BaseException) else None


def can_rebuild(error: BaseException) -> bool:
    """Whether its class can be found by name, and a blank instance of it made."""
    cls = type(error)
    try:
        _blank_instance(cls, essentials(error))
    except TypeError:
        return False
    return find_class(cls.__module__, cls.__qualname__) is cls


def essentials(error: BaseException) -> tuple[Any, ...]:
    """The arguments that even a blank instance needs. Only an exception group has any."""
    return (error.message, list(error.exceptions)) if isinstance(error, BaseExceptionGroup) else ()


def fields(error: BaseException) -> dict[str, Any]:
    """What it keeps outside its `__dict__`: `errno` and the like, and slots."""
    found = {}
    for name, descriptor in _descriptors(type(error)).items():
        with contextlib.suppress(AttributeError):
            value = descriptor.__get__(error)
            # A builtin field that is unset reads as None, but setting it would change `str`.
            if value is not None or descriptor.__objclass__.__module__ != "builtins":
                found[name] = value
    return found


def assemble(
    cls: type[BaseException],
    new_args: tuple[Any, ...],
    args: list[Any],
    own_fields: dict[str, Any],
    attributes: dict[str, Any],
) -> BaseException:
    """An exception from its parts. Raises `TypeError` if no blank instance can be made."""
    error = _blank_instance(cls, new_args)
    _ARGS.__set__(error, args)
    descriptors = _descriptors(cls)
    for field in own_fields.keys() & descriptors.keys():
        with contextlib.suppress(AttributeError):  # It is read-only.
            descriptors[field].__set__(error, own_fields[field])
    vars(error).update(attributes)
    return error


def _blank_instance(cls: type[BaseException], new_args: tuple[Any, ...]) -> BaseException:
    """An instance made by the nearest `__new__` that is not written in Python."""
    base: Any = cls
    while not isinstance(vars(base).get("__new__"), BuiltinFunctionType):
        base = base.__base__
    error: BaseException = base.__new__(cls, *new_args)
    return error


def _descriptors(cls: type) -> dict[str, Any]:
    """The descriptors of the slots and builtin fields of an exception class, by name."""
    return {
        name: descriptor
        for base in reversed(cls.__mro__)
        if base not in (BaseException, BaseExceptionGroup)
        for name, descriptor in vars(base).items()
        if isinstance(descriptor, MemberDescriptorType)
        or (base is OSError and name == "characters_written")
    }
