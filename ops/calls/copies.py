"""Copies of a function's input, made before the call, since the function may change it in place.

A checkpoint that holds such a copy can have the call made again, with the input as it was.
"""

import copy
import sys
from collections import UserDict
from types import SimpleNamespace
from typing import Any, NamedTuple

from ops import tensors
from ops.runtime.sizes import attributes_of

_MAX_BYTES = 2**20
_BYTES_PER_ITEM = 256
"""What an item counts as, so that a copy takes a millisecond at most."""
_IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, range, type(None)})
_IMMUTABLE_MODULES = ("datetime", "decimal", "fractions", "pathlib", "uuid")


class Copy(NamedTuple):
    """An input as it was before the call."""

    value: Any
    whole: bool
    """Whether it shares nothing with the input that could change."""


def copy_of(value: Any) -> Copy:
    """Copy the containers, dataclasses, arrays and tensors in `value`, up to a megabyte.

    Other objects are never copied: one may own a connection, which its copy would close.
    """
    if type(value) in _IMMUTABLE:
        return Copy(value, True)
    copier = _Copier()
    try:
        return Copy(copier.copy(value), copier.whole)
    except (RecursionError, RuntimeError):  # It is too deep, or another thread is changing it.
        return Copy(value, False)


def is_immutable(value: Any) -> bool:
    """Whether no function can change `value`."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_immutable, value))
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind in _IMMUTABLE or kind.__module__.partition(".")[0] in _IMMUTABLE_MODULES:
        return True
    return numpy is not None and isinstance(value, numpy.number | numpy.bool_ | numpy.character)


def _is_plain_dataclass(kind: type) -> bool:
    """The copy of one that has `__del__` would release what the original owns."""
    return hasattr(kind, "__dataclass_fields__") and not hasattr(kind, "__del__")


class _Copier:
    def __init__(self) -> None:
        self.whole = True
        self._left = _MAX_BYTES
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if type(value) in _IMMUTABLE:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._new_copy(value)
        return self._copies[id(value)]

    def _new_copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            if not value.dtype.hasobject and self._affords(value.nbytes):
                return value.copy()
        elif kind is bytearray:
            if self._affords(len(value)):
                return value.copy()
        elif kind in (list, tuple, set) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            if self._affords(len(value) * _BYTES_PER_ITEM):
                return getattr(kind, "_make", kind)(map(self.copy, value))
        elif kind is dict:
            if self._affords(len(value) * _BYTES_PER_ITEM):
                return dict(zip(value, map(self.copy, value.values()), strict=True))
        elif isinstance(value, UserDict):  # Such as a tokenizer's output.
            mapping = copy.copy(value)
            mapping.data = self.copy(value.data)
            self.whole = False  # Its other attributes are shared.
            return mapping
        elif tensors.is_tensor_type(kind):
            if tensors.is_dense(value) and not value.requires_grad and self._affords(value.nbytes):
                clone = value.clone()
                vars(clone).update(vars(value))
                return clone
        elif kind is SimpleNamespace or _is_plain_dataclass(kind):
            other = copy.copy(value)
            for name, attribute in attributes_of(value).items():
                object.__setattr__(other, name, self.copy(attribute))
            return other
        self.whole &= is_immutable(value)
        return value

    def _affords(self, size: int) -> bool:
        self._left -= size
        return self._left >= 0
