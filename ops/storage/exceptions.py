"""Takes exceptions apart and rebuilds them, without importing or calling anything of theirs.

pickle rebuilds an exception by calling its class with `args`, which runs code and fails for most
classes with an `__init__` of their own. Here a builtin `__new__` makes a blank instance, and the
parts are then set one by one.
"""

import contextlib
import functools
import sys
from types import BuiltinFunctionType, MemberDescriptorType, ModuleType
from typing import Any

from ops.storage.stand_ins import Substitutes, data_attributes, is_internal, text_of

_ARGS = vars(BaseException)["args"]
"""Sets `args` even if a subclass has made a property of it."""
_SAVED_STR = "_str_when_saved"


def find_class(module: str, name: str) -> type[BaseException] | None:
    """The exception class of that name, if its module has been imported."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        # Not `getattr`: a module's `__getattr__` may import more.
        found = vars(found).get(part) if isinstance(found, ModuleType | type) else None
    return found if isinstance(found, type) and issubclass(found, BaseException) else None


def can_rebuild(error: BaseException) -> bool:
    """Whether its class can be found by name, and a blank instance of it made."""
    return rebuildable_classes(error)[0] is class_of(error)


def rebuildable_classes(error: BaseException) -> list[type[BaseException]]:
    """Those of its class and its bases that a file can name and rebuild, the nearest first."""
    found = []
    for cls in class_of(error).__mro__:
        if not is_internal(cls) and find_class(cls.__module__, cls.__qualname__) is cls:
            with contextlib.suppress(TypeError):
                _blank_instance(cls, essentials(error))
                found.append(cls)
    return found


def class_of(error: BaseException) -> type[BaseException]:
    """Its class, or the one that it had before `keep_str`."""
    cls = type(error)
    return cls.__mro__[1] if vars(cls).get("__str__") is _saved_str else cls


def as_base(error: BaseException) -> BaseException:
    """Its like in the nearest class that can be rebuilt, with the same `str` if that can be."""
    base, text = rebuildable_classes(error)[0], text_of(error)
    lost = [cls for cls in type(error).__mro__ if cls not in base.__mro__]
    attributes = data_attributes(error, lost)
    like = assemble(base, essentials(error), list(error.args), fields(error), attributes)
    if text is not None and text_of(like) != text:
        text = Substitutes(()).censored(text)
        worded = assemble(base, essentials(error), [text], fields(error), attributes)
        like = worded if text_of(worded) == text else like
    link(like, error.__cause__, error.__context__, error.__suppress_context__)
    return like


def link(error: BaseException, cause: Any, context: Any, suppress_context: Any) -> None:
    """Chain `error` to others, even if it is a frozen dataclass."""
    # In this order, since setting a cause also suppresses the context.
    values = {"__cause__": cause, "__context__": context, "__suppress_context__": suppress_context}
    for name, value in values.items():
        vars(BaseException)[name].__set__(error, value)


def keep_str(cls: type, text: str, attributes: dict[str, Any]) -> Any:
    """A class like `cls` for an error whose `str` cannot be made from its parts any more.

    It is `cls` itself if making a subclass would run code.
    """
    if type(cls) is not type or any("__init_subclass__" in vars(c) for c in cls.__mro__[:-1]):
        return cls
    attributes[_SAVED_STR] = text
    return _with_saved_str(cls)


def own_attributes(error: BaseException) -> dict[str, Any]:
    """Its `__dict__`, less what `keep_str` has put there."""
    return {name: value for name, value in vars(error).copy().items() if name != _SAVED_STR}


@functools.cache
def _with_saved_str(cls: type[BaseException]) -> type:
    def reduce(error: BaseException, protocol: Any) -> Any:
        """Pickle finds only `cls` by this name."""
        parts = essentials(error), list(error.args), fields(error), own_attributes(error)
        return assemble(cls, *parts).__reduce_ex__(protocol)

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__slots__": ()}
    return type(cls.__name__, (cls,), {**names, "__str__": _saved_str, "__reduce_ex__": reduce})


def _saved_str(error: BaseException) -> str:
    return str(vars(error).get(_SAVED_STR, ""))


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
    new_args = new_args if issubclass(cls, BaseExceptionGroup) else ()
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
