"""The shape and dtype of a leaf, and the checking of elements against them."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from ops import tensors
from ops.elements import foreign, rows, structure
from ops.elements.collate import leaf_array
from ops.elements.convert import RANKS

PartialShape = tuple[int | None, ...] | None
"""A shape in which a size may be unknown, or `None` if even the rank is."""


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The shape and dtype of one leaf of an element.

    `None` stands for any length of an axis, any shape or any dtype. Besides numpy's dtypes,
    `dtype` can be `str` or `bytes`, or one of PyTorch's.

    >>> Spec([None, 3], "float32")
    Spec(shape=(None, 3), dtype=float32)
    """

    __module__ = "pipeline"
    _is_leaf = True  # Unlike other dataclasses, it is not taken apart as structure.

    shape: PartialShape
    dtype: Any

    def __init__(self, shape: Iterable[int | None] | None, dtype: DTypeLike | None) -> None:
        if shape is not None:
            shape = tuple([None if n is None or n == -1 else operator.index(n) for n in shape])
            if any(n is not None and n < 0 for n in shape):
                raise ValueError(f"a shape cannot have a negative length: {shape}")
        if _is_torch_dtype(dtype):
            dtype = _spec_dtype(dtype)
        elif dtype is not None:
            dtype = np.dtype(dtype)
            dtype = {"U": str, "T": str, "S": bytes}.get(dtype.kind, dtype)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtype)

    def __repr__(self) -> str:
        return f"Spec(shape={self.shape}, dtype={getattr(self.dtype, '__name__', self.dtype)})"


def _is_torch_dtype(dtype: object) -> TypeGuard[Any]:
    return isinstance(dtype, getattr(tensors.torch(), "dtype", ()))


@cache
def _spec_dtype(torch_dtype: Any) -> Any:
    """numpy's dtype where there is one, so that one spec fits both tensors and arrays."""
    equivalent = tensors.numpy_dtype(torch_dtype)
    return torch_dtype if equivalent is None else equivalent


def fits_shape(shape: PartialShape, pattern: PartialShape) -> bool:
    """Whether `shape` has every length that `pattern` fixes."""
    if pattern is None or shape is None:
        return pattern is None
    sizes = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(wanted in (None, size) for size, wanted in sizes)


def spec_of(value: Any) -> Any:
    """The structure of Specs that describes `value`, with `None` for a leaf that has none."""
    if structure.may_be_lazy(type(value)):  # It may be a whole database.
        return None
    if structure.is_structure(type(value)):
        return structure.rebuild(value, map(spec_of, structure.parts(value)))
    try:
        return Spec(*_shape_and_dtype(value, "element"))
    except (TypeError, ValueError):
        return None


def _shape_and_dtype(leaf: Any, path: str) -> tuple[tuple[int, ...], Any]:
    """The shape and dtype that `leaf` has as an array. Text has the dtype `str` or `bytes`."""
    if isinstance(leaf, np.ndarray | np.generic) or rows.is_sparse(leaf):
        array = leaf
    elif declared := _declared(leaf):
        return declared
    else:
        array = leaf_array(leaf, path)
    if array.dtype.kind in "UTS":
        return array.shape, bytes if array.dtype.kind == "S" else str
    if array.dtype == "O" and array.size:
        for text in (str, bytes):
            if isinstance(array.flat[0], text):
                return array.shape, text
    return array.shape, array.dtype


def _declared(leaf: Any) -> tuple[tuple[int, ...], Any] | None:
    """The shape and dtype that another library's array says it has, or a list of such arrays.

    Its values are not read: they may be on a GPU or in a file, and the list may be a whole dataset.
    """
    if type(leaf) is list:
        if not (leaf and (first := _declared(leaf[0]))):
            return None
        alike = all(_declared(item) == first for item in leaf)
        return ((len(leaf), *first[0]), first[1]) if alike else None
    if not foreign.is_array_type(type(leaf)) or foreign.has_labels(leaf):
        return None
    if tensors.is_tensor(leaf):
        return None if leaf.is_nested else (tuple(leaf.shape), _spec_dtype(leaf.dtype))
    dtype = getattr(leaf, "dtype", None)
    is_numeric = isinstance(dtype, np.dtype) and dtype.kind in RANKS
    return (tuple(leaf.shape), dtype) if is_numeric and hasattr(leaf, "shape") else None


def conform(spec: Any, value: Any, *, convert: bool, path: str = "element") -> Any:
    """Check `value` against a structure of Specs, and return it.

    Python's numbers and lists fit any dtype that can hold their kind of number. To `convert`
    is to allow the same of arrays, and to return numpy values of exactly that dtype.
    """
    if spec is None:
        return value
    if isinstance(spec, Spec):
        return _conform_leaf(spec, value, convert, path)
    if not structure.alike(spec, value):
        raise TypeError(
            f"{path} is {structure.outline(value)}, but the spec is {structure.outline(spec)}"
        )
    parts = []
    for key in structure.keys(value):
        get, inner = structure.getter(value, key), structure.step_into(path, value, key)
        parts.append(conform(get(spec), get(value), convert=convert, path=inner))
    return structure.rebuild(value, parts) if convert else value


def _conform_leaf(spec: Spec, value: Any, convert: bool, path: str) -> Any:
    if _is_one_object(spec, value):
        return value
    if structure.is_structure(type(value)) and spec.dtype != np.dtype(object):
        if not (convert and type(value) is tuple):
            raise TypeError(f"{path} is {structure.outline(value)}, but the spec is {spec}")
        value = list(value)
    shape, dtype = _shape_and_dtype(value, path)
    if not fits_shape(shape, spec.shape):
        raise ValueError(f"{path} has shape {shape}, but the spec has {spec.shape}")
    if spec.dtype is None or spec.dtype == np.dtype(object):
        return value

    numeric = isinstance(spec.dtype, np.dtype)
    if convert and numeric and foreign.is_array_type(type(value)):
        value = leaf_array(value, path)
        dtype = value.dtype
    typed = hasattr(value, "dtype")
    if 0 in shape and (not typed or dtype == "O"):
        fits = True  # An empty list has no dtype that could be wrong.
    elif not (numeric and isinstance(dtype, np.dtype)):
        fits = dtype is spec.dtype  # One of the two is `str`, `bytes`, or PyTorch's alone.
    elif (convert or not typed) and dtype.kind in RANKS and spec.dtype.kind in RANKS:
        fits = RANKS[dtype.kind] <= RANKS[spec.dtype.kind]
    else:
        fits = dtype == spec.dtype
    if not fits:
        raise TypeError(
            f"{path} has dtype {getattr(dtype, '__name__', dtype)}, but the spec is {spec}"
        )
    if not numeric or (typed and dtype == spec.dtype):
        return value
    if rows.is_sparse(value):
        return value.astype(spec.dtype)
    # Convert even if only checking, to find integers that are out of range.
    exact = leaf_array(value, path) if _declared(value) else np.asarray(value)
    converted = exact.astype(spec.dtype)
    if spec.dtype.kind in "iu" and not np.array_equal(converted, exact):
        raise OverflowError(f"{path} has a value that does not fit in {spec.dtype}")
    return converted[()] if convert else value


def _is_one_object(spec: Spec, value: Any) -> bool:
    """Whether `spec` takes a mapping, or another library's array, without looking inside it."""
    kind = type(value)
    if structure.is_other_mapping(kind):
        return not spec.shape and (spec.dtype is None or spec.dtype == np.dtype(object))
    return foreign.is_array_type(kind) and spec.shape == () and spec.dtype == np.dtype(object)
