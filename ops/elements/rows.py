"""Counts, cuts and gathers the rows of a structure whose leaves share a first axis."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ops import tensors
from ops.elements import foreign, structure, tensor_batches
from ops.elements.arrays import Array, Rows


def is_sparse(leaf: object) -> bool:
    """Whether `leaf` is one of SciPy's sparse arrays. If it is, SciPy is imported already."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(leaf))


def sliceable(leaf: Any) -> Any:
    """The leaf itself if its rows can be sliced cheaply, and otherwise a form that can."""
    if is_sparse(leaf):
        return leaf.tocsr()
    if isinstance(leaf, np.ndarray | np.generic) or not hasattr(leaf, "__array__"):
        return leaf
    if tensors.is_tensor(leaf) and tensor_batches.has_tensor_rows(leaf):
        return leaf
    return foreign.as_numpy(leaf)


def of_result(result: Any, name: str) -> list[Any]:
    """The rows of what a user's function has returned for a batch.

    None is a view of that, since the function may write its next result into the same array.
    """
    if isinstance(result, list | Iterator):
        results = list(result)
        # Going through every result would cost more than a quick call does.
        sample = next((each for each in results if not isinstance(each, BaseException | None)), 0)
        if not any(_is_view(leaf) for _, leaf in structure.leaves(sample)):
            return results
        return [structure.map_leaves(_copy_if_view, each) for each in results]
    result = structure.map_leaves(_own_copy, result)
    count(result, name)
    return cut(result, slice(None))


def _is_view(leaf: Any) -> bool:
    if tensors.is_tensor(leaf):
        return leaf._base is not None
    return type(leaf) is np.ndarray and leaf.base is not None


def _copy_if_view(leaf: Any) -> Any:
    if not _is_view(leaf):
        return leaf
    return leaf.clone() if tensors.is_tensor(leaf) else leaf.copy()


def _own_copy(leaf: Any) -> Any:
    """As `sliceable`, but an array or a tensor is copied, so that its rows are no one else's."""
    leaf = sliceable(leaf)
    if tensors.is_tensor(leaf):
        return tensor_batches.mark(leaf.clone())
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def count(value: Any, name: str = "element") -> int:
    """The number of rows, on which all the leaves must agree."""
    if type(value) is list or (type(value) is np.ndarray and value.ndim):
        return len(value)
    lengths = {path: _length(path, leaf) for path, leaf in structure.leaves(value, name)}
    if not lengths:
        raise ValueError(f"cannot slice {structure.outline(value)}, which has no leaves")
    first, rows = next(iter(lengths.items()))
    for path, length in lengths.items():
        if length != rows:
            raise ValueError(
                f"{first} has {rows} rows, but {path} has {length}. "
                "Every leaf needs the same length along its first axis."
            )
    return rows


def _length(path: str, leaf: Any) -> int:
    is_series = foreign.is_array_type(type(leaf)) and hasattr(leaf, "to_list")
    if is_series or foreign.is_table(leaf):
        return len(foreign.as_numpy(leaf))  # So that one which cannot be cut fails here.
    if not foreign.is_hugging_face_dataset(leaf) and (shape := getattr(leaf, "shape", None)):
        return int(shape[0])
    if foreign.is_array_type(type(leaf)) and (array := foreign.as_numpy(leaf)).ndim:
        return len(array)  # Arrow's arrays have no `shape`.
    if isinstance(leaf, Sequence) and not isinstance(leaf, str | bytes):
        return len(leaf)
    if cure := _other_source(leaf):
        raise TypeError(f"{path} is a {type(leaf).__name__}, which cannot be sliced. Use {cure}.")
    raise TypeError(
        f"{path} is a single {type(leaf).__name__}, which has no first axis to slice. "
        "Every leaf must be an array or a list; a tuple is structure, not a list of rows."
    )


def _other_source(leaf: Any) -> str | None:
    """How to read the rows of a dataset or a query of another library, if `leaf` is one."""
    kind = type(leaf)
    if issubclass(kind, str | bytes) or hasattr(kind, "__array__"):
        return None
    if hasattr(kind, "collect_schema"):
        return "Dataset.from_arrow(frame.collect())"
    if hasattr(kind, "__getitem__") and hasattr(kind, "__len__"):
        return "Dataset.from_indexable, which gives its items by position"
    if hasattr(kind, "__arrow_c_stream__"):
        return "Dataset.from_arrow, which gives each row as a dict"
    return "Dataset.from_iterable" if hasattr(kind, "__iter__") else None


def cut(value: Any, part: slice | list[int]) -> list[Any]:
    """Those rows, each with the structure of `value`. An array's rows are views."""
    if type(part) is list and not structure.is_structure(type(value)):
        if type(value) in (list, np.ndarray):
            return list(map(value.__getitem__, part))
        # Others, such as a sparse matrix, may give a row in another form if they are indexed.
        return [row for number in part for row in cut(value, slice(number, number + 1))]
    if type(value) in (list, np.ndarray):
        return list(value[part])
    if not structure.is_structure(type(value)):
        return _cut_leaf(value, part)
    whole = structure.parts(value)
    columns = [cut(column, part) for column in whole]
    size = max(map(len, columns), default=0)
    # A part with no leaves, such as (), has no length of its own, so it is repeated in each row.
    columns = [column or [empty] * size for column, empty in zip(columns, whole, strict=True)]
    rows = zip(*columns, strict=True)
    return list(rows) if type(value) is tuple else [structure.rebuild(value, row) for row in rows]


def _cut_leaf(leaf: Any, part: Any) -> list[Any]:
    # `count` has checked a table already, which takes longer than converting it.
    leaf = np.asarray(leaf) if foreign.is_table(leaf) else sliceable(leaf)
    if tensors.is_tensor(leaf):  # A sparse one cannot be sliced, but it can be indexed.
        return [leaf[number] for number in range(leaf.shape[0])[part]]
    return list(leaf[part])


def gather(value: Any, indices: list[int]) -> Any:
    """A copy of those rows of a structure of arrays, as a batch."""
    start, stop = indices[0], indices[0] + len(indices)
    # Consecutive rows are quicker to copy as a slice.
    if indices[-1] == stop - 1 and indices == list(range(start, stop)):
        return structure.map_leaves(lambda leaf: np.array(leaf[start:stop], order="C"), value)
    return take(value, np.fromiter(indices, np.intp, len(indices)))


def take(value: Any, where: Rows) -> Any:
    """As `gather`, for an array of indices."""
    return structure.map_leaves(lambda leaf: _take(np.asarray(leaf), where), value)


def _take(array: Array, where: Rows) -> Array:
    # `take` is quicker, but would first copy the whole of an array that is not contiguous.
    return array.take(where, 0) if array.flags.c_contiguous else np.ascontiguousarray(array[where])
