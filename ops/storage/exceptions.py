"""Takes exceptions apart and rebuilds them, without importing or calling anything of theirs."""

import contextlib
import sys
from types import BuiltinFunctionType, MemberDescriptorType, ModuleType
from typing import Any

from ops.errors import CheckpointError

_ARGS = vars(BaseException)["args"]


def find_class(module: str, name: str) -> type[BaseException] | None:
    """The exception class of that name, if its module has been imported."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        # Not `getattr`: a module's `__getattr__` may import more.
        found = vars(found).get(part) if isinstance(found, ModuleType | type) else None
    return found if isinstance(found, type) and issubclass(found, BaseException) else None


def can_rebuild(error: BaseException) -> bool:
    """Whether its class can be found by name, and instantiated bare."""
    cls = type(error)
    try:
        _bare(cls, essentials(error))
    except TypeError:
        return False
    return find_class(cls.__module__, cls.__qualname__) is cls


def essentials(error: BaseException) -> tuple[Any, ...]:
    """What even a bare instance cannot be made without."""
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


def rebuild(
    module: str,
    name: str,
    needed: tuple[Any, ...],
    args: list[Any],
    own_fields: dict[str, Any],
    attributes: dict[str, Any],
) -> BaseException:
    """An exception from its parts."""
    if (cls := find_class(module, name)) is None:
        raise CheckpointError(
            f"the saved data holds a {module}.{name}, but no exception class of that name is "
            f"loaded. Import {module} first."
        )
    return assemble(cls, needed, args, own_fields, attributes)


def assemble(
    cls: type[BaseException],
    needed: tuple[Any, ...],
    args: list[Any],
    own_fields: dict[str, Any],
    attributes: dict[str, Any],
) -> BaseException:
    """As `rebuild`, given the class itself. `TypeError` if it cannot be instantiated bare."""
    error = _bare(cls, needed)
    _ARGS.__set__(error, args)
    descriptors = _descriptors(cls)
    for field in own_fields.keys() & descriptors.keys():
        with contextlib.suppress(AttributeError):  # It is read-only.
            descriptors[field].__set__(error, own_fields[field])
    vars(error).update(attributes)
    return error


def _bare(cls: type[BaseException], needed: tuple[Any, ...]) -> BaseException:
    base: Any = cls
    while not isinstance(vars(base).get("__new__"), BuiltinFunctionType):
        base = base.__base__
    error: BaseException = base.__new__(cls, *needed)
    return error


def _descriptors(cls: type) -> dict[str, Any]:
    return {
        name: descriptor
        for base in reversed(cls.__mro__)
        if base not in (BaseException, BaseExceptionGroup)
        for name, descriptor in vars(base).items()
        if isinstance(descriptor, MemberDescriptorType)
        or (base is OSError and name == "characters_written")
    }
