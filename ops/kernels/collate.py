"""Makes one batch of several elements, leaf by leaf."""

import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ops.kernels import rows, structure

Piece = tuple[Any, int, int]
"""A batch, and the start and the stop of some of its rows."""

_NUMBERS = (int, float, complex, np.number, np.bool_)
_TIMES = (np.datetime64, np.timedelta64)
_TEXT_KINDS = "SUT"
_PAD_ADVICE = "Use padded_batch() if lengths vary, or collate=list to keep the elements apart."


def stack(elements: Sequence[Any]) -> Any:
    """Stack each leaf of the elements into an array with a new first axis."""
    kinds = set(map(type, elements))
    if kinds == {int}:
        return _integers(elements)
    if kinds <= {str, bytes}:
        return np.fromiter(elements, object, len(elements))
    return _by_leaf(_stack, elements, "element", kinds=kinds)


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


def pad(elements: Sequence[Any], shapes: Any, padding: Any, least: int | None) -> Any:
    """As `pad_and_stack`. A first axis of no given length is padded to at least `least`."""
    return _by_leaf(_pad, elements, "element", shapes, padding, least)


def as_shapes(shapes: Any) -> Any:
    """Spell each shape as a list, for a tuple of lengths would be taken for structure."""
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
    """A tuple of lengths: the shape of a leaf, or one length for each leaf of a tuple."""


def concatenate(pieces: Sequence[Piece]) -> Any:
    """What `stack` gives for those rows of those batches, without cutting them apart."""
    if type(pieces[0][0]) is np.ndarray and (batch := _join_alike(pieces)) is not None:
        return batch

    def join(batches: Sequence[Any], kinds: set[type], path: str) -> Any:
        column = [(batch, *piece[1:]) for batch, piece in zip(batches, pieces, strict=True)]
        if kinds == {np.ndarray} and (joined := _join_alike(column)) is not None:
            return joined
        cut = [row for batch, start, stop in column for row in rows.cut(batch, slice(start, stop))]
        return _by_leaf(_stack, cut, path)

    return _by_leaf(join, [piece[0] for piece in pieces], "element")


def _join_alike(pieces: Sequence[Piece]) -> Any:
    """The rows as one array, if all are numbers of one dtype and shape."""
    try:
        batch = np.concatenate([batch[start:stop] for batch, start, stop in pieces], casting="no")
    except (TypeError, ValueError):
        return None
    return batch if is_numeric(batch) else None


def is_numeric(array: NDArray[Any]) -> bool:
    """Whether the array holds plain numbers, so that stacking its rows keeps its dtype."""
    return array.dtype.kind in "biufc" and array.dtype.isnative


def _by_leaf(
    collate: Callable[..., Any],
    values: Sequence[Any],
    path: str,
    *options: Any,
    kinds: set[type] | None = None,
) -> Any:
    """Call `collate(column, its types, path, *options)` for each leaf, in the same structure."""
    kinds = kinds or set(map(type, values))
    if not any(map(structure.is_structure, kinds)):
        return collate(values, kinds, path, *options)

    first = values[0]
    if len(kinds) > 1 or (isinstance(first, tuple | dict) and len(set(map(len, values))) > 1):
        _check_structures(values, path)
    batch = []
    for key in structure.keys(first):
        try:
            column = list(map(structure.getter(first, key), values))
        except KeyError:
            _check_structures(values, path)
            raise
        inner = [_option_for(option, first, key, path) for option in options]
        batch.append(_by_leaf(collate, column, structure.step_into(path, first, key), *inner))
    return structure.rebuild(first, batch)


def _check_structures(values: Sequence[Any], path: str) -> None:
    first = values[0]
    for index, value in enumerate(values):
        nested = structure.is_structure(type(first)) or structure.is_structure(type(value))
        if nested and not structure.alike(first, value):
            raise ValueError(
                f"cannot stack {path}: it is {structure.outline(value)} in element {index} of the "
                f"batch, but {structure.outline(first)} in element 0. Use lists rather than tuples "
                "for what varies in length, or collate=list to keep the elements apart."
            )


def _option_for(option: Any, value: Any, key: Any, path: str) -> Any:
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


def _stack(values: Sequence[Any], kinds: set[type], path: str) -> Any:
    if kinds == {int}:
        return _integers(values)
    if all(issubclass(kind, _NUMBERS) for kind in kinds) or (
        len(kinds) == 1 and kinds <= {*_TIMES}
    ):
        return np.array(values)
    if all(issubclass(kind, list) for kind in kinds) and len(set(map(len, values))) == 1:
        try:
            flat = _flatten(values, path)
            return flat.reshape(len(values), len(values[0]), *flat.shape[1:])
        except ValueError:
            pass  # The general way, below, tells which element is at fault.
    if any(issubclass(kind, list | np.ndarray) for kind in kinds):
        return _stack_arrays([as_array(value, path) for value in values], path)
    if rows.is_sparse(values[0]):
        return _stack_sparse(values, path)
    if any(issubclass(kind, _NUMBERS) for kind in kinds):
        raise _mixed(path, [type(value).__name__ for value in values])
    return np.fromiter(values, object, len(values))


def _integers(values: Sequence[int]) -> NDArray[Any]:
    # Left to itself, numpy would round those beyond int64 to floats.
    for dtype in (np.int64, np.uint64):
        try:
            return np.fromiter(values, dtype, len(values))
        except OverflowError:
            continue
    return np.fromiter(values, object, len(values))


def _flatten(lists: Sequence[list[Any]], path: str) -> NDArray[Any]:
    flat = list(chain.from_iterable(lists))
    return np.asarray(_stack(flat, set(map(type, flat)) or {int}, path))


def as_array(value: Any, path: str) -> NDArray[Any]:
    """One leaf as an array, by the rules of `stack`."""
    if isinstance(value, np.ndarray):
        return value.astype(object) if value.dtype.kind in _TEXT_KINDS else value
    if isinstance(value, list):
        return _flatten([value], path)
    return np.asarray(_stack([value], {type(value)}, path)).reshape(())


def _common_dtype(arrays: Sequence[NDArray[Any]], path: str) -> np.dtype[Any]:
    # An empty list has no dtype of its own to offer.
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    if len(dtypes) > 1 and np.dtype(object) in dtypes:
        raise _mixed(path, [str(array.dtype) for array in arrays])
    return np.result_type(*dtypes)


def _stack_arrays(arrays: Sequence[NDArray[Any]], path: str) -> NDArray[Any]:
    _check_shapes([array.shape for array in arrays], path)
    if (dtype := _common_dtype(arrays, path)) == "O":
        return np.stack(arrays)
    return np.array(arrays, dtype)


def _stack_sparse(values: Sequence[Any], path: str) -> Any:
    if not all(map(rows.is_sparse, values)):
        raise _mixed(path, [type(value).__name__ for value in values])
    sparse = sys.modules["scipy.sparse"]
    values = [value.reshape(1, -1) if value.ndim == 1 else value for value in values]
    _check_shapes([value.shape for value in values], path)
    if values[0].shape[0] != 1:
        raise ValueError(
            f"cannot stack {path}: a sparse leaf must be one row, but has shape "
            f"{values[0].shape}. Use collate=list to keep the elements apart."
        )
    return sparse.csr_array(sparse.vstack(values, format="csr"))


def _check_shapes(shapes: Sequence[tuple[int, ...]], path: str) -> None:
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"cannot stack {path}: it has shape {shape} in element {index} of the batch, "
                f"but {shapes[0]} in element 0. {_PAD_ADVICE}"
            )


def _mixed(path: str, names: Sequence[str]) -> TypeError:
    return TypeError(
        f"cannot stack {path}: it mixes {', '.join(dict.fromkeys(names))}. Convert the values to "
        "one type first, or use collate=list to keep the elements apart."
    )


def _pad(
    values: Sequence[Any], kinds: set[type], path: str, shape: Any, padding: Any, least: int | None
) -> Any:
    if not any(issubclass(kind, list | np.ndarray) for kind in kinds):
        _padded_shape([()], shape, None, path)
        return _stack(values, kinds, path)

    if kinds == {list}:
        flat = list(chain.from_iterable(values))
        inner = set(map(type, flat))
        if flat and not any(issubclass(kind, list | np.ndarray) for kind in inner):
            lengths = list(map(len, values))
            (width,) = _padded_shape([(length,) for length in lengths], shape, least, path)
            data = _stack(flat, inner, path)
            batch = _filled((len(values), width), data.dtype, flat[0], padding, path)
            batch[np.arange(width) < np.array(lengths)[:, None]] = data
            return batch

    arrays = [as_array(value, path) for value in values]
    rank = max(array.ndim for array in arrays)
    arrays = [a.reshape((0,) * rank) if a.shape == (0,) and rank > 1 else a for a in arrays]
    dtype = _common_dtype(arrays, path)
    if kinds == {list} and padding is not None and not any(array.size for array in arrays):
        dtype = as_array(padding, path).dtype
    sample = next((array.flat[0] for array in arrays if array.size), padding)
    full = len(arrays), *_padded_shape([array.shape for array in arrays], shape, least, path)
    batch = _filled(full, dtype, sample, padding, path)
    for index, array in enumerate(arrays):
        corner: Any = index, *map(slice, array.shape), ...
        batch[corner] = array
    return batch


def _padded_shape(
    shapes: list[tuple[int, ...]], wanted: Any, least: int | None, path: str
) -> list[int]:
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


def _filled(
    shape: tuple[int, ...], dtype: np.dtype[Any], sample: Any, padding: Any, path: str
) -> NDArray[Any]:
    if dtype == "O":
        if padding is None and isinstance(sample, str | bytes):
            padding = sample[:0]
        return np.full(shape, padding, object)
    if padding is None:
        return np.zeros(shape, dtype)
    if isinstance(padding, str | bytes) or (dtype.kind in "biu" and padding % 1 != 0):
        raise TypeError(
            f"cannot pad {path}, which is {dtype}, with {padding!r}. "
            "Give padding_values one value of the right type for each leaf."
        )
    return np.full(shape, padding, dtype)
