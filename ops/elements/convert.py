"""Turns array-like arguments into arrays of a given type, or says why they are not that.

`np.asarray` would guess a type first, and on the way round large integers, turn numbers into
text and strip NULs. Here the target type is known, and every element is checked against it.

`what` is how an error message names the argument, such as "keys".
"""

from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from ops import tensors
from ops.elements.arrays import Array, Shape, as_list, object_array
from ops.elements.foreign import as_numpy, has_labels, is_table
from ops.pieces import PIECE, pieces

ElementType = np.dtype[Any] | type[str] | type[bytes] | type[object]
"""A dtype of numbers or bool; or `str`, `bytes` or `object`, which live in object arrays."""

SCALARS = (int, float, str, bytes, complex, np.generic, type(None))

RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
"""By `dtype.kind`. A number can be converted to any kind whose rank is at least its own."""

_PYTHON_KINDS = {bool: "b", int: "i", float: "f", complex: "c"}
_NOT_NUMBERS: dict[str, ElementType] = {"U": str, "T": str, "S": bytes, "O": object}
_MAX_AXES = 64
"""numpy's limit on axes. It also ends the descent into a list that contains itself."""


def element_type(dtype: Any) -> ElementType:
    """What a `dtype` argument means."""
    if dtype is not None:
        parsed: np.dtype[Any] = np.dtype(dtype)
        if parsed.kind in RANKS:
            return parsed.newbyteorder("=")
        if parsed.kind in _NOT_NUMBERS:
            return _NOT_NUMBERS[parsed.kind]
    raise TypeError(f"expected a number type, bool, str, bytes or object, got {dtype!r}")


def type_name(element: ElementType) -> str:
    """A name that `element_type` takes back."""
    return element.name if isinstance(element, np.dtype) else element.__name__


def infer_type(value: Any, what: str) -> ElementType:
    """The type of an array, or the narrowest kind that holds all of a nested list."""
    if hasattr(value, "__array__") and (array := as_numpy(value)).dtype != object:
        return element_type(array.dtype)
    types = _flatten(value, what)[2]
    for text in (str, bytes):
        if types and all(issubclass(each, text) for each in types):
            return text
    if not all(_kind(each) in RANKS for each in types):
        return object
    dtypes = [each if issubclass(each, np.generic) else _number_base(each) for each in types]
    return np.result_type(*dtypes or [float])


def as_numbers(value: Any, dtype: np.dtype[Any], what: str, *, bools: bool = True) -> Array:
    """`value` as an array of `dtype`, which may share its memory.

    Floats round. A higher kind of number, or an integer out of range, is refused, and so
    are bools unless `bools` allows them.
    """
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    if type(value) is int and dtype.kind in "iu":
        try:
            return np.array(value, dtype)
        except OverflowError:
            raise _overflow_error(what, dtype) from None
    if type(value) is float and dtype == np.float64:
        return np.array(value)
    if hasattr(value, "__array__") and (array := as_numpy(value)).dtype != object:
        return _cast(array, dtype, what, bools)
    if isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray):
        rows = [as_numbers(row, dtype, what, bools=bools) for row in value]
        if any(row.shape != rows[0].shape for row in rows):
            raise _ragged_error(what)
        return np.array(rows)
    items, shape, types = _flatten(value, what)
    for each in types:
        _check_kind(_kind(each), each.__name__, dtype, what, bools)
    result = np.empty(len(items), dtype)
    for piece in pieces(len(items)):
        try:
            if dtype.kind not in "iu":
                with np.errstate(all="ignore"):
                    result[piece] = items[piece]
            elif types == {int}:
                result[piece] = items[piece]
            else:  # A numpy integer would wrap around where a Python one is refused.
                result[piece] = list(map(int, items[piece]))
        except OverflowError:
            raise _overflow_error(what, dtype) from None
    return result.reshape(shape)


def as_text(value: Any, text: type, what: str) -> tuple[list[Any], Shape]:
    """The elements of `value`, each exactly a `text` (`str` or `bytes`), and its shape."""
    items, shape, types = _flatten(value, what)
    if types <= {text}:
        return items, shape
    for each in types:
        if not issubclass(each, text):
            raise TypeError(f"{what} must be {text.__name__}, got {each.__name__}")
    exact: Any = str.__str__ if text is str else bytes.__bytes__
    return [exact(item) for item in items], shape


def as_objects(value: Any, shape: Shape, what: str) -> Array:
    """`value` as an object array of `shape`. Whatever lies deeper than that is one object."""
    if isinstance(value, np.ndarray) and value.dtype == object and value.shape == shape:
        return value
    items = [value]
    for length in shape:
        if not all(map(_is_nested, _types(items))) or set(map(len, items)) - {length}:
            raise ValueError(f"{what} must have shape {shape}, with one object in each place")
        items = list(chain.from_iterable(items))
    return object_array(items).reshape(shape)


def as_array(value: Any, element: ElementType, what: str) -> Array:
    """`value` as an array of numbers or of text."""
    if isinstance(element, np.dtype):
        return as_numbers(value, element, what)
    items, shape = as_text(value, element, what)
    return object_array(items).reshape(shape)


def shape_of(value: Any) -> Shape:
    """The shape that `value` has if it is regular, judged by its first elements."""
    shape: Shape = ()
    while not isinstance(value, SCALARS) and len(shape) < _MAX_AXES:
        if hasattr(value, "shape"):
            return (*shape, *value.shape)
        if not isinstance(value, Sequence):
            break
        shape += (len(value),)
        value = value[0] if value else None
    return shape


def detached(value: Any) -> Any:
    """A copy of an argument, deep enough that the caller cannot change it afterwards."""
    if isinstance(value, SCALARS) or type(value) is range:
        return value
    if hasattr(value, "__array__"):
        # A tensor or a frame keeps its type, since a lookup table may store it as an object.
        if tensors.is_tensor(value):
            return value.clone()
        return deepcopy(value) if is_table(value) or has_labels(value) else as_numpy(value).copy()
    if not isinstance(value, Sequence) or isinstance(value, bytearray):
        return value
    if value and isinstance(value[0], SCALARS):
        return list(value)
    return [detached(item) for item in value]


def _flatten(value: Any, what: str) -> tuple[list[Any], Shape, set[type]]:
    """The leaves of nested sequences and arrays, their shape, and their types."""
    if type(value) is list:
        items, shape = value, [len(value)]
    elif isinstance(value, SCALARS):
        return [value], (), {type(value)}
    elif hasattr(value, "__array__"):
        array = as_numpy(value)
        items, shape = as_list(array), list(array.shape)
    else:
        items, shape = [value], []
    while len(shape) <= _MAX_AXES:
        types = _types(items)
        if any(map(tensors.is_tensor_type, types)):
            items = [as_numpy(item)[()] if tensors.is_tensor(item) else item for item in items]
            types = _types(items)
        if not any(map(_is_nested, types)):
            return items, tuple(shape), types
        if not all(map(_is_nested, types)) or len(lengths := set(map(len, items))) > 1:
            break
        shape.append(lengths.pop())
        rows, items = items, []
        for piece in pieces(len(rows), PIECE // (shape[-1] + 1) + 1):
            items += chain.from_iterable(rows[piece])
    raise _ragged_error(what)


def _types(items: list[Any]) -> set[type]:
    if len(items) <= PIECE:
        return set(map(type, items))
    return {each for piece in pieces(len(items)) for each in set(map(type, items[piece]))}


@lru_cache(64)
def _is_nested(cls: type) -> bool:
    """Whether a value of this type adds an axis, as a list does and a string does not."""
    if issubclass(cls, SCALARS) or cls is bytearray:
        return False
    return issubclass(cls, Sequence) or hasattr(cls, "__array__")


@lru_cache(64)
def _kind(cls: type) -> str:
    """The `dtype.kind` of a type of scalar, which is "O" for any other class."""
    if issubclass(cls, np.generic):
        return np.dtype(cls).kind
    return _PYTHON_KINDS.get(_number_base(cls), "O")


def _number_base(cls: type) -> type:
    """Which of Python's number types this is or derives from, or else `object`."""
    return next((base for base in _PYTHON_KINDS if issubclass(cls, base)), object)


def _check_kind(kind: str, name: str, dtype: np.dtype[Any], what: str, bools: bool) -> None:
    if kind not in RANKS or RANKS[kind] > RANKS[dtype.kind] or (kind == "b" and not bools):
        raise TypeError(f"{what} must be {dtype}, got {name}")


def _cast(array: Array, dtype: np.dtype[Any], what: str, bools: bool) -> Array:
    """As `as_numbers`, for an array that already has a dtype."""
    if not array.size:
        return np.empty(array.shape, dtype)
    _check_kind(array.dtype.kind, str(array.dtype), dtype, what, bools)
    if np.can_cast(array.dtype, dtype):
        return array.astype(dtype, copy=False)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise _overflow_error(what, dtype)
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def _overflow_error(what: str, dtype: np.dtype[Any]) -> OverflowError:
    return OverflowError(f"{what}: an integer does not fit in {dtype}")


def _ragged_error(what: str) -> ValueError:
    return ValueError(f"{what} must be a regular array, but its rows differ in length")
