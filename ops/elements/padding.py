"""Makes one batch of elements whose leaves differ in length."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, pairwise
from math import prod
from operator import sub
from typing import Any, Literal, NamedTuple

import numpy as np

from ops import tensors
from ops.elements import foreign, structure, tensor_batches
from ops.elements.arrays import Array, Shape
from ops.elements.collate import (
    are_unlike_mappings,
    columns,
    common_dtype,
    has_axes,
    leaf_array,
    stack_leaf,
)
from ops.elements.padding_values import for_array, for_tensor

Side = Literal["left", "right"]


def pad_and_stack(
    elements: Sequence[Any],
    padded_shapes: Any = None,
    padding_values: Any = None,
    *,
    side: Side = "right",
) -> Any:
    """Pad each leaf along each axis, then stack it. This is `padded_batch`'s collate.

    `padded_shapes` and `padding_values` have the structure of an element, or give one value
    for all its leaves. A dict need only name the keys that differ from the default.
    An axis given as `None` or -1 is padded to the longest in the batch.
    Numbers are padded with 0 by default, and text and bytes with an empty string. A value that
    the leaf's type cannot hold is an error. `side="left"` pads at the start of each axis.

    >>> pad_and_stack([[1], [2, 3]]).tolist()
    [[1, 0], [2, 3]]
    >>> pad_and_stack([[1], [2, 3]], padding_values=-1, side="left").tolist()
    [[-1, 1], [2, 3]]
    """
    if not len(elements):
        raise ValueError("pad_and_stack needs at least one element")
    return pad(elements, as_shapes(padded_shapes), padding_values, None, side=as_side(side))


pad_and_stack.__module__ = "pipeline"  # So that a pickle holds its public name.


def pad(
    values: Sequence[Any],
    shapes: Any,
    padding: Any,
    least: int | None,
    path: str = "element",
    *,
    side: Side = "right",
) -> Any:
    """As `pad_and_stack`. A first axis of no given length is padded to at least `least`."""
    kinds = set(map(type, values))
    if not any(map(structure.is_structure, kinds)) or are_unlike_mappings(values, kinds):
        return _pad_leaf(values, kinds, _Padding(path, shapes, padding, least, side))
    first, parts = values[0], []
    for key, column in columns(values, kinds, path):
        shape, value = [_option_for(option, first, key, path) for option in (shapes, padding)]
        inner = structure.step_into(path, first, key)
        parts.append(pad(column, shape, value, least, inner, side=side))
    return structure.rebuild(first, parts)


def as_side(side: Side) -> Side:
    """Check the argument `side`."""
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", not {side!r}')
    return side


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
    if isinstance(option, dict) and isinstance(value, Mapping) and option.keys() <= value.keys():
        return option.get(key)
    if not structure.alike(option, value):
        raise ValueError(
            f"{path} is {structure.outline(value)}, but its padding is described by "
            f"{structure.outline(option)}. Give padded_shapes and padding_values the structure "
            "of an element."
        )
    return structure.getter(option, key)(option)


class _Padding(NamedTuple):
    """How to pad one leaf."""

    path: str
    shape: Any
    value: Any
    least: int | None
    side: Side

    def shape_for(self, shapes: list[Shape]) -> Shape:
        """The shape of the batch that has leaves of these shapes."""
        return len(shapes), *_padded_shape(shapes, self.shape, self.least, self.path)

    def put(self, arrays: Sequence[Any], batch: Any) -> None:
        """Write each of these arrays or tensors into its row of the batch."""
        if self.side == "right":
            for index, array in enumerate(arrays):
                batch[index, *map(slice, array.shape), ...] = array
            return
        ends = batch.shape[1:]
        for index, array in enumerate(arrays):
            batch[index, *map(slice, map(sub, ends, array.shape), ends), ...] = array

    def blank(self, shape: Shape, dtype: np.dtype[Any], sample: Any, used: int) -> Array:
        """An array of nothing but padding, of which `used` items will be overwritten."""
        if self.value is None and dtype.kind != "O":
            return np.zeros(shape, dtype)
        try:
            return np.full(shape, for_array(self.value, dtype, sample, self.path), dtype)
        except (OverflowError, TypeError) as error:
            # One number may be given for all the leaves, among them a caption or a uint8 image
            # that never needs padding.
            if used < prod(shape) or not (type(error) is OverflowError or dtype.kind == "O"):
                raise
            return np.empty(shape, dtype)


def _pad_leaf(values: Sequence[Any], kinds: set[type], padding: _Padding) -> Any:
    if kinds == {list}:
        flat = list(chain.from_iterable(values))
        inner = set(map(type, flat))
        if flat and not any(map(has_axes, inner)):
            return _pad_flat_lists(values, flat, stack_leaf(flat, inner, padding.path), padding)
        if flat and not any(issubclass(kind, list | np.ndarray) for kind in inner):
            return _pad_lists_of_foreign(values, flat, padding)
    elif padding.shape is None and not any(map(has_axes, kinds)):
        return stack_leaf(values, kinds, padding.path)
    elif not any(issubclass(kind, list | np.ndarray) for kind in kinds):
        if all(map(tensors.is_tensor_type, kinds)) and all(map(tensors.is_dense, values)):
            return _pad_tensors(values, padding)
        if not all(foreign.as_numeric(value) is not None for value in values):
            padding.shape_for([()])  # Only to refuse a shape that scalars cannot have.
            return stack_leaf(values, kinds, padding.path)
    arrays = [leaf_array(value, padding.path) for value in values]
    dtype = common_dtype(arrays, padding.path)
    if kinds == {list} and padding.value is not None and not any(array.size for array in arrays):
        dtype = leaf_array(padding.value, padding.path).dtype  # Only this has a type.
    return _pad_arrays(arrays, dtype, padding)


def _pad_flat_lists(
    lists: Sequence[Any], flat: list[Any], items: Array, padding: _Padding
) -> Array:
    """The fast path: all the items have been converted in one call, and are scattered in one."""
    lengths = list(map(len, lists))
    shape = padding.shape_for([(length,) for length in lengths])
    sample = next((item for item in flat if item is not None), None)
    batch = padding.blank(shape, items.dtype, sample, len(flat))
    taken = np.arange(shape[1]) < np.array(lengths)[:, None]
    batch[taken if padding.side == "right" else taken[:, ::-1]] = items
    return batch


def _pad_lists_of_foreign(lists: Sequence[Any], flat: list[Any], padding: _Padding) -> Any:
    """Lists of tensors, or of other libraries' arrays. Those of several shapes stay objects."""
    items = stack_leaf(flat, set(map(type, flat)), padding.path)
    if not tensors.is_tensor(items) and items.ndim == 1:
        return _pad_flat_lists(lists, flat, items, padding)
    edges = pairwise(accumulate(map(len, lists), initial=0))
    arrays = [items[start:stop] for start, stop in edges]
    return _pad_leaf(arrays, {type(items)}, padding)


def _pad_arrays(arrays: Sequence[Array], dtype: np.dtype[Any], padding: _Padding) -> Array:
    arrays = _of_one_rank(arrays)
    sample = next((array.flat[0] for array in arrays if array.size), padding.value)
    full = padding.shape_for([array.shape for array in arrays])
    batch = padding.blank(full, dtype, sample, sum([array.size for array in arrays]))
    padding.put(arrays, batch)
    return batch


def _pad_tensors(values: Sequence[Any], padding: _Padding) -> Any:
    values = _of_one_rank(values)
    shapes = [tuple(value.shape) for value in values]
    full, dtype = padding.shape_for(shapes), tensor_batches.common_dtype(values)
    batch = tensors.torch().empty(full, dtype=dtype, device=values[0].device)
    if sum(map(prod, shapes)) < prod(full):
        batch.copy_(for_tensor(padding.value, dtype, padding.path))
    padding.put(values, batch)
    return tensor_batches.mark(batch)


def _of_one_rank(arrays: Sequence[Any]) -> Sequence[Any]:
    """An empty list fits any number of axes."""
    if (rank := max([array.ndim for array in arrays])) < 2:
        return arrays
    return [a.reshape((0,) * rank) if a.shape == (0,) else a for a in arrays]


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
