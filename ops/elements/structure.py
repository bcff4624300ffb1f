"""Nested elements. Tuples, mappings and dataclasses are structure; anything else is a leaf."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter, itemgetter
from types import MappingProxyType
from typing import Any


def _is_structure(kind: type) -> bool:
    has_parts = hasattr(kind, "__dataclass_fields__") or issubclass(kind, Mapping)
    return issubclass(kind, tuple | dict) or (has_parts and not hasattr(kind, "_is_leaf"))


def _is_other_mapping(kind: type) -> bool:
    is_known = issubclass(kind, tuple | dict) or hasattr(kind, "__dataclass_fields__")
    return _is_structure(kind) and not is_known


is_structure: Callable[[type], bool] = lru_cache(maxsize=1024)(_is_structure)
"""Whether values of this type have parts. A class can opt out with `_is_leaf`."""

is_other_mapping: Callable[[type], bool] = lru_cache(maxsize=1024)(_is_other_mapping)
"""Whether this is a type of mapping that is no dict, such as a tokenizer's output."""


def may_be_lazy(kind: type) -> bool:
    """Whether taking a part may be slow, as it is from the mapping that `np.load` returns."""
    return is_other_mapping(kind) and not issubclass(kind, UserDict | MappingProxyType)


def _has_keys(value: Any) -> bool:
    return isinstance(value, dict) or is_other_mapping(type(value))


def keys(value: Any) -> Sequence[Any]:
    """The positions, keys or field names of a structure."""
    if isinstance(value, tuple):
        return range(len(value))
    if _has_keys(value):
        return list(value)
    return [field.name for field in dataclasses.fields(value)]


def getter(value: Any, key: Any) -> Callable[[Any], Any]:
    """A function that takes that part from structures like `value`."""
    return itemgetter(key) if _is_subscripted(value) else attrgetter(key)


def _is_subscripted(value: Any) -> bool:
    return isinstance(value, (tuple, dict)) or is_other_mapping(type(value))


def parts(value: Any) -> list[Any]:
    """The parts of a structure, in the order of `keys`."""
    return [getter(value, key)(value) for key in keys(value)]


def step_into(path: str, value: Any, key: Any) -> str:
    """How a message spells a part of the structure at `path`."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return f"{path}.{value._fields[key]}"
    return f"{path}[{key!r}]" if _is_subscripted(value) else f"{path}.{key}"


def rebuild(like: Any, new_parts: Iterable[Any]) -> Any:
    """A structure like `like`, with other parts."""
    if isinstance(like, tuple):
        return like._make(new_parts) if hasattr(like, "_make") else tuple(new_parts)
    if type(like) is dict:
        return dict(zip(like, new_parts, strict=True))
    if is_other_mapping(type(like)):
        return _rebuild_mapping(like, dict(zip(like, new_parts, strict=True)))
    # Copy and assign, and do not call the class: its `__init__` may check or convert its
    # arguments as those of a single element, which a batch's would not pass.
    result = copy.copy(like)
    assign = type(like).__setitem__ if isinstance(like, dict) else object.__setattr__
    for key, part in zip(keys(like), new_parts, strict=True):
        assign(result, key, part)
    return result


def _rebuild_mapping(like: Any, items: dict[Any, Any]) -> Any:
    # A copy of any other mapping may share its contents with the original, or be a file.
    if not isinstance(like, UserDict):
        return items
    result = copy.copy(like)
    result.data = items
    if "_encodings" in vars(result):
        # A tokenizer's output also has the offsets and words of its texts, which are now others.
        vars(result).update(_encodings=None, _n_sequences=None)
    return result


def outline(value: Any) -> str:
    """Describe the top level of a value, for a message."""
    name = type(value).__name__
    if isinstance(value, tuple):
        return f"a {name} of {len(value)}"
    return f"a {name} with {list(keys(value))}" if is_structure(type(value)) else f"a {name}"


def alike(value: Any, other: Any) -> bool:
    """Whether the structure `value` has the same keys as `other`, in any order."""
    if isinstance(value, tuple):
        return isinstance(other, tuple) and len(value) == len(other)
    if isinstance(value, dict) and isinstance(other, dict):
        return value.keys() == other.keys()
    if _has_keys(value):
        return _has_keys(other) and set(value) == set(other)
    return type(value) is type(other)


def leaves(value: Any, path: str = "element") -> Iterator[tuple[str, Any]]:
    """Every leaf, with its path."""
    if not is_structure(type(value)):
        yield path, value
        return
    for key, part in zip(keys(value), parts(value), strict=True):
        yield from leaves(part, step_into(path, value, key))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """The same structure, with `function` applied to each leaf."""
    if not is_structure(type(value)):
        return function(value)
    if type(value) is tuple:
        return tuple([map_leaves(function, part) for part in value])
    return rebuild(value, [map_leaves(function, part) for part in parts(value)])
