"""Makes one batch of elements whose leaves differ in length."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from ops.elements import structure
from ops.elements.arrays import Array, Shape
from ops.elements.collate import columns, common_dtype, leaf_array, stack_leaf


def pad_and_stack(
    elements: Sequence[Any], padded_shapes: Any = None, padding_values: Any = None
) -> Any:
    """Pad each leaf at the end of each axis, then stack it. This is `padded_batch`'s collate.

    `padded_shapes` and `padding_values` have the structure of an element, or give one value
    for all its leaves. An axis given as `None` or -1 is padded to the longest in the batch.
    Numbers are padded with 0 by default, and text and bytes with an empty string.

    >>> pad_and_stack([[1], [2, 3]]).tolist()
    [[1, 0], [2, 3]]
    """
    if not len(elements):
        raise ValueError("pad_and_stack needs at least one element")
    return pad(elements, as_shapes(padded_shapes), padding_values, None)


pad_and_stack.__module__ = "pipeline"  # So that a pickle holds its public name.


def pad(
    values: Sequence[Any], shapes: Any, padding: Any, least: int | None, path: str = "element"
) -> Any:
    """As `pad_and_stack`. A first axis of no given length is padded to at least `least`."""
    kinds = set(map(type, values))
    if not any(map(structure.is_structure, kinds)):
        return _pad_leaf(values, kinds, path, shapes, padding, least)
    first, parts = values[0], []
    for key, column in columns(values, kinds, path):
        shape, value = [_option_for(option, first, key, path) for option in (shapes, padding)]
        parts.append(pad(column, shape, value, least, structure.step_into(path, first, key)))
    return structure.rebuild(first, parts)


def as_shapes(shapes: Any) -> Any:
    """Turn each shape in `padded_shapes` into a list, since a tuple would count as structure."""
    if isinstance(shapes, list):
        return shapes
    if isinstance(shapes, int | np.integer):
        return [shapes]
    if not structure.is_structure(type(shapes)):
        return None if shapes is None else list(shapes)
    if type(shapes) is tuple and all(n is None or isinstance(n, int | np.integer) for n in shapes):
        return Lengths(shapes)
    return structure.rebuild(shapes, map(as_shapes, structure.parts(shapes)))


class Lengths(list[Any]):
    """What the user gave as a tuple of lengths, whose meaning depends on the element.

    For a leaf it is the shape. For a tuple of as many leaves, it is one length for each of them.
    """


def _option_for(option: Any, value: Any, key: Any, path: str) -> Any:
    """The part of `padded_shapes` or `padding_values` that applies to that part of `value`."""
    if isinstance(option, Lengths) and isinstance(value, tuple) and len(option) == len(value):
        return as_shapes(option[key])
    if not structure.is_structure(type(option)):
        return option
    if not structure.alike(option, value):
        raise ValueError(
            f"{path} is {structure.outline(value)}, but its padding is described by "
            f"{structure.outline(option)}. Give padded_shapes and padding_values the structure "
            "of an element."
        )
    return structure.getter(option, key)(option)


def _pad_leaf(
    values: Sequence[Any], kinds: set[type], path: str, shape: Any, padding: Any, least: int | None
) -> Any:
    if not any(issubclass(kind, list | np.ndarray) for kind in kinds):
        _padded_shape([()], shape, None, path)  # Only to refuse a shape that scalars cannot have.
        return stack_leaf(values, kinds, path)

    if kinds == {list}:  # The fast path for flat lists: convert all items, then scatter them.
        flat = list(chain.from_iterable(values))
        inner = set(map(type, flat))
        if flat and not any(issubclass(kind, list | np.ndarray) for kind in inner):
            lengths = list(map(len, values))
            (width,) = _padded_shape([(length,) for length in lengths], shape, least, path)
            data = stack_leaf(flat, inner, path)
            sample = next((item for item in flat if item is not None), None)
            batch = _filled((len(values), width), data.dtype, sample, padding, path)
            batch[np.arange(width) < np.array(lengths)[:, None]] = data
            return batch

    arrays = [leaf_array(value, path) for value in values]
    rank = max(array.ndim for array in arrays)
    # An empty list fits any number of axes.
    arrays = [a.reshape((0,) * rank) if a.shape == (0,) and rank > 1 else a for a in arrays]
    dtype = common_dtype(arrays, path)
    if kinds == {list} and padding is not None and not any(array.size for array in arrays):
        dtype = leaf_array(padding, path).dtype  # All lists are empty, so only this has a type.
    sample = next((array.flat[0] for array in arrays if array.size), padding)
    full = len(arrays), *_padded_shape([array.shape for array in arrays], shape, least, path)
    batch = _filled(full, dtype, sample, padding, path)
    for index, array in enumerate(arrays):
        corner: Any = index, *map(slice, array.shape), ...
        batch[corner] = array
    return batch


def _padded_shape(shapes: list[Shape], wanted: Any, least: int | None, path: str) -> list[int]:
    """The shape to pad these to: the `wanted` length of each axis, or else the longest."""
    if len(set(map(len, shapes))) > 1:
        odd = next(shape for shape in shapes if len(shape) != len(shapes[0]))
        raise ValueError(
            f"cannot pad {path}: shapes {shapes[0]} and {odd} differ in their number of axes. "
            "Reshape the elements first."
        )
    longest = [max(axis) for axis in zip(*shapes, strict=True)]
    if least and longest and (not wanted or wanted[0] in (None, -1)):
        longest[0] = max(longest[0], least)
    if wanted is None:
        return longest
    if len(wanted) == len(longest):
        sizes = [n if w is None or w < 0 else int(w) for n, w in zip(longest, wanted, strict=True)]
        if all(size >= n for size, n in zip(sizes, longest, strict=True)):
            return sizes
    raise ValueError(
        f"cannot pad {path}: shape {tuple(longest)} does not fit in the padded shape "
        f"{tuple(wanted)}. Give one size for each axis, None for the batch's longest, or cut the "
        "elements short first."
    )


def _filled(shape: Shape, dtype: np.dtype[Any], sample: Any, padding: Any, path: str) -> Array:
    """An array of nothing but padding. `sample`, one of the values, tells text from bytes."""
    if dtype == "O":
        if padding is None and isinstance(sample, str | bytes):
            padding = sample[:0]
        elif padding is None and isinstance(sample, int):  # Beside `None`, or beyond 64 bits.
            padding = 0
        return np.full(shape, padding, object)
    if padding is None:
        return np.zeros(shape, dtype)
    if isinstance(padding, str | bytes) or (dtype.kind in "biu" and padding % 1 != 0):
        raise TypeError(
            f"cannot pad {path}, which is {dtype}, with {padding!r}. "
            "Give padding_values one value of the right type for each leaf."
        )
    return np.full(shape, padding, dtype)
