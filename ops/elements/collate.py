"""Makes one batch of several elements, leaf by leaf.

A batch has the structure of its elements. A *column* is one part of that structure taken from every
element, such as each one's `["label"]`. `kinds` is the set of types in a column, which picks the
quickest way to stack it, and `path` is how an error message spells that part.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np

from ops import tensors
from ops.elements import foreign, rows, structure, tensor_batches
from ops.elements.arrays import Array, Shape, object_array, objects

Piece = tuple[Any, int, int]
"""A batch, and the start and the stop of some of its rows."""

_NUMBERS = (int, float, complex, np.number, np.bool_)
_ONE_TIME_TYPE = ({np.datetime64}, {np.timedelta64})
_TEXT_KINDS = "SUT"
_NOT_INTEGERS = {bool, np.timedelta64}
_PAD_ADVICE = "Use padded_batch() if lengths vary, or collate=list to keep the elements apart."


def stack(elements: Sequence[Any]) -> Any:
    """Stack each leaf of the elements into an array with a new first axis."""
    return stack_part(elements, "element")


def stack_part(values: Sequence[Any], path: str) -> Any:
    """As `stack`, for one part of each element."""
    return _by_leaf(stack_leaf, values, path)


def concatenate(pieces: Sequence[Piece]) -> Any:
    """What `stack` gives for those rows of those batches, without cutting them apart.

    Leaves that are numeric arrays of one dtype and shape are joined directly. Only the others are
    cut into rows and stacked again.
    """
    if type(pieces[0][0]) is np.ndarray and (batch := _join_numeric(pieces)) is not None:
        return batch

    def join(batches: Sequence[Any], kinds: set[type], path: str) -> Any:
        column = [(batch, *piece[1:]) for batch, piece in zip(batches, pieces, strict=True)]
        if kinds == {np.ndarray} and (joined := _join_numeric(column)) is not None:
            return joined
        if (
            all(map(tensors.is_tensor_type, kinds))
            and (joined := _join_tensors(column)) is not None
        ):
            return joined
        cut = [row for batch, start, stop in column for row in rows.cut(batch, slice(start, stop))]
        return stack_part(cut, path)

    return _by_leaf(join, [piece[0] for piece in pieces], "element")


def _join_numeric(pieces: Sequence[Piece]) -> Any:
    """The rows as one array, or `None` unless all are numbers of one dtype and shape."""
    try:
        batch = np.concatenate([batch[start:stop] for batch, start, stop in pieces], casting="no")
    except (TypeError, ValueError):
        return None
    return batch if is_numeric(batch) else None


def _join_tensors(pieces: Sequence[Piece]) -> Any:
    """As `_join_numeric`. The result is a tensor if its rows would be."""
    if not all(tensors.is_dense(batch) for batch, _, _ in pieces):
        return None
    pieces = [(rows.sliceable(batch), start, stop) for batch, start, stop in pieces]
    if all(tensors.is_tensor(batch) for batch, _, _ in pieces):
        return tensor_batches.join([batch[start:stop] for batch, start, stop in pieces])
    return _join_numeric(pieces) if all(type(piece[0]) is np.ndarray for piece in pieces) else None


def is_numeric(array: Array) -> bool:
    """Whether the array holds plain numbers, so that stacking its rows keeps its dtype."""
    return array.dtype.kind in "biufc" and array.dtype.isnative


def _by_leaf(collate: Callable[..., Any], values: Sequence[Any], path: str) -> Any:
    """Call `collate(column, its types, path)` for each leaf, in the same structure."""
    kinds = set(map(type, values))
    if not any(map(structure.is_structure, kinds)):
        return collate(values, kinds, path)
    if NoneType in kinds:  # A part that is missing has no leaves, so the others stay whole too.
        return objects(values)
    first = values[0]
    try:
        parts = [
            _by_leaf(collate, column, structure.step_into(path, first, key))
            for key, column in columns(values, kinds, path)
        ]
    except (TypeError, ValueError):
        if not may_stay_whole(kinds):
            raise
        return collate(values, kinds, path)
    return structure.rebuild(first, parts)


def may_stay_whole(kinds: set[type]) -> bool:
    """Whether values of these types are objects in a batch, if they cannot be taken apart.

    That is so of mappings other than dicts: many are containers rather than records.
    """
    return all(map(structure.is_other_mapping, filter(structure.is_structure, kinds)))


def columns(values: Sequence[Any], kinds: set[type], path: str) -> Iterator[tuple[Any, list[Any]]]:
    """Each key of these structures, which must be alike, with that part of all of them."""
    first = values[0]
    uneven = isinstance(first, tuple | dict) and len(set(map(len, values))) > 1
    # A mapping of another type may answer for a key that it lacks.
    if len(kinds) > 1 or uneven or structure.is_other_mapping(type(first)):
        _check_structures(values, path)
    for key in structure.keys(first):
        try:
            column = list(map(structure.getter(first, key), values))
        except KeyError:
            _check_structures(values, path)
            raise
        yield key, column


def refuse_missing(values: Sequence[Any], path: str = "element") -> None:
    """Raise if `None` stands anywhere among numbers, lists, arrays or structures."""
    kinds = set(map(type, values))
    nested = any(map(structure.is_structure, kinds))
    if NoneType in kinds:
        if nested or any(issubclass(kind, _NUMBERS) or has_axes(kind) for kind in kinds):
            raise _mixed_types_error(path, [type(value).__name__ for value in values])
    elif nested and not are_unlike_mappings(values, kinds):
        for key, column in columns(values, kinds, path):
            refuse_missing(column, structure.step_into(path, values[0], key))
    elif lists := [value for value in values if isinstance(value, list)]:
        refuse_missing(list(chain.from_iterable(lists)), path)


def has_axes(kind: type) -> bool:
    """Whether this is a list, or an array of any library."""
    return issubclass(kind, list | np.ndarray) or foreign.is_array_type(kind)


def are_unlike_mappings(values: Sequence[Any], kinds: set[type]) -> bool:
    """Whether these are mappings that have no keys in common to be taken apart by."""
    if not may_stay_whole(kinds):
        return False
    first = values[0]
    return not all(structure.is_structure(type(v)) and structure.alike(first, v) for v in values)


def _check_structures(values: Sequence[Any], path: str) -> None:
    """Raise for the first value whose structure differs. It is too slow to call always."""
    first = values[0]
    for index, value in enumerate(values):
        nested = structure.is_structure(type(first)) or structure.is_structure(type(value))
        if nested and not structure.alike(first, value):
            raise ValueError(
                f"cannot stack {path}: it is {structure.outline(value)} in element {index} of the "
                f"batch, but {structure.outline(first)} in element 0. Use lists rather than tuples "
                "for what varies in length, or collate=list to keep the elements apart."
            )


def stack_leaf(values: Sequence[Any], kinds: set[type], path: str) -> Any:
    """Stack leaves, whose types are `kinds`."""
    if kinds == {int}:
        return _integers(values)
    if kinds <= {str, bytes}:
        return objects(values)
    if all(issubclass(kind, _NUMBERS) for kind in kinds) or kinds in _ONE_TIME_TYPE:
        batch = np.array(values)
        if batch.dtype.kind == "f" and all(issubclass(kind, int | np.integer) for kind in kinds):
            return _integers(list(map(int, values))) if _may_be_rounded(batch) else batch
        return batch
    if NoneType in kinds and len(kinds) > 1:
        return _stack_with_missing(values, kinds)
    if all(issubclass(kind, list) for kind in kinds) and len(set(map(len, values))) == 1:
        try:  # The fast path for lists of one length: convert all their items in one call.
            flat = _stack_items(values, path)
            batch = flat.reshape(len(values), len(values[0]), *flat.shape[1:])
            return batch if type(batch) is np.ndarray else tensor_batches.mark(batch)
        except ValueError:
            pass  # The general way, below, tells which element is at fault.
    if any(issubclass(kind, list | np.ndarray) for kind in kinds):
        return _stack_arrays([leaf_array(value, path) for value in values], path)
    if rows.is_sparse(values[0]):
        return _stack_sparse(values, path)
    if any(issubclass(kind, _NUMBERS) for kind in kinds):
        raise _mixed_types_error(path, [type(value).__name__ for value in values])
    if all(map(foreign.is_array_type, kinds)):
        batch = _stack_foreign(values, kinds)
        if batch is not None:
            return batch
    return objects(values)


def _stack_foreign(values: Sequence[Any], kinds: set[type]) -> Any:
    """Tensors as a tensor, and other libraries' arrays as numpy's. `None` if they are unlike."""
    if all(map(tensors.is_tensor_type, kinds)):
        return tensor_batches.stack(values)
    arrays = [array for array in map(foreign.as_numeric, values) if array is not None]
    forms = {(array.shape, is_numeric(array) or array.dtype.kind) for array in arrays}
    return np.stack(arrays) if len(arrays) == len(values) and len(forms) == 1 else None


def _stack_with_missing(values: Sequence[Any], kinds: set[type]) -> Array:
    """Values with `None` among them, which becomes NaN among floats. No other value changes."""
    floats = [kind for kind in kinds if issubclass(kind, float | np.floating)]
    # JSON has one type of number, so a column of floats may well hold `2` beside `2.5`.
    integers = {kind for kind in kinds if issubclass(kind, int | np.integer)} - _NOT_INTEGERS
    if floats and kinds == {NoneType, *floats, *integers}:
        if not integers:
            return np.array(values, np.result_type(*floats))
        largest = max(abs(int(value)) for value in values if type(value) in integers)
        if largest <= foreign.EXACT_IN_A_FLOAT:
            return np.array(values, np.result_type(float, *floats))
    return objects(values)


def _integers(values: Sequence[int]) -> Array:
    # Left to itself, numpy would round those beyond int64 to floats.
    for dtype in (np.int64, np.uint64):
        try:
            return np.fromiter(values, dtype, len(values))
        except OverflowError:
            continue
    return objects(values)


def _may_be_rounded(integers: Array) -> bool:
    """Whether they are too large for floats, which numpy makes of signed and unsigned integers."""
    return bool(np.abs(integers.astype(float)).max(initial=0) >= foreign.EXACT_IN_A_FLOAT)


def _stack_items(lists: Sequence[list[Any]], path: str) -> Any:
    """The items of all the lists, stacked along one axis. Without any, the dtype is int64."""
    flat = list(chain.from_iterable(lists))
    items = stack_leaf(flat, set(map(type, flat)) or {int}, path)
    return items if type(items) is np.ndarray or tensors.is_tensor(items) else np.asarray(items)


def leaf_array(value: Any, path: str) -> Array:
    """One leaf as a numpy array, by the rules of `stack`."""
    if isinstance(value, np.ndarray):
        return value.astype(object) if value.dtype.kind in _TEXT_KINDS else value
    if isinstance(value, list):
        return foreign.as_numpy(_stack_items([value], path))
    if foreign.is_array_type(type(value)):
        array = foreign.as_numeric(value)
        return object_array([value]).reshape(()) if array is None else array
    return np.asarray(stack_leaf([value], {type(value)}, path)).reshape(())


def common_dtype(arrays: Sequence[Array], path: str) -> np.dtype[Any]:
    """The dtype of a batch of these arrays."""
    # Empty arrays do not count: that of an empty list has only a default dtype.
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    if len(dtypes) > 1 and np.dtype(object) in dtypes:
        raise _mixed_types_error(path, [str(array.dtype) for array in arrays])
    dtype = np.result_type(*dtypes)
    makes_floats = dtype.kind == "f" and all(each.kind in "biu" for each in dtypes)
    if makes_floats and any(map(_may_be_rounded, arrays)):
        raise _mixed_types_error(path, [str(array.dtype) for array in arrays])
    return dtype


def _stack_arrays(arrays: Sequence[Array], path: str) -> Array:
    _check_shapes([array.shape for array in arrays], path)
    boxed = [array for array in arrays if array.dtype == object]
    if len(boxed) < len(arrays) and any(item is None for array in boxed for item in array.flat):
        items = [item for array in arrays for item in array.flat]
        return leaf_array(items, path).reshape(len(arrays), *arrays[0].shape)
    if (dtype := common_dtype(arrays, path)) == "O":
        return np.stack(arrays)
    return np.array(arrays, dtype)


def _stack_sparse(values: Sequence[Any], path: str) -> Any:
    if not all(map(rows.is_sparse, values)):
        raise _mixed_types_error(path, [type(value).__name__ for value in values])
    sparse = sys.modules["scipy.sparse"]
    values = [value.reshape(1, -1) if value.ndim == 1 else value for value in values]
    _check_shapes([value.shape for value in values], path)
    if values[0].shape[0] != 1:
        raise ValueError(
            f"cannot stack {path}: a sparse leaf must be one row, but has shape "
            f"{values[0].shape}. Use collate=list to keep the elements apart."
        )
    return sparse.csr_array(sparse.vstack(values, format="csr"))


def _check_shapes(shapes: Sequence[Shape], path: str) -> None:
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"cannot stack {path}: it has shape {shape} in element {index} of the batch, "
                f"but {shapes[0]} in element 0. {_PAD_ADVICE}"
            )


def _mixed_types_error(path: str, names: Sequence[str]) -> TypeError:
    return TypeError(
        f"cannot stack {path}: it mixes {', '.join(dict.fromkeys(names))}. Convert the values to "
        "one type first, or use collate=list to keep the elements apart."
    )
