"""Converts the arrays and tables of other libraries to numpy, where that changes no value.

None of those libraries is imported: a value is known by the protocols and attributes that it has.
"""

import re
import sys
from collections.abc import Callable
from functools import lru_cache
from numbers import Number
from typing import Any

import numpy as np

from ops import tensors
from ops.elements import structure
from ops.elements.arrays import Array, object_array

EXACT_IN_A_FLOAT = 2**53
"""Up to here, a float64 holds every integer."""


def as_numpy(value: Any) -> Array:
    """As `np.asarray`, but it takes a tensor of any dtype or device, and changes no value.

    Raises `TypeError` for a table or a column that one array cannot hold.
    """
    if type(value) is np.ndarray:
        return value
    if tensors.is_tensor(value):
        return np.asarray(tensors.to_numpy(value))
    if is_table(value):
        return _table_as_numpy(value)
    if hasattr(getattr(value, "type", None), "index_type"):
        value = value.cast(value.type.value_type)  # pyarrow would fill a dictionary's nulls.
    array = np.asarray(value)
    if array.dtype.kind not in "fO" or not (_declares_integers(value) and _has_large_floats(array)):
        return array
    # Integers are given to numpy as floats if there is a null or a float among them.
    if array.dtype.kind == "f" and array.ndim == 1:
        return _integers_with_nulls(value, array)
    raise TypeError(
        f"cannot convert this {type(value).__name__}: floats would round the integers in its lists "
        "or structs. Use Dataset.from_arrow on its table, which gives each row as a dict."
    )


def _declares_integers(column: Any) -> bool:
    """Whether its own type has any, at any depth. The codes of a categorical do not count."""
    declared = getattr(column, "dtype", None) or getattr(column, "type", "")
    declared = getattr(getattr(declared, "categories", None), "dtype", declared)
    return re.search(r"\bu?int\d+\b", str(declared), re.IGNORECASE) is not None


def _has_large_floats(array: Array) -> bool:
    if array.dtype.kind == "O":
        return any(_has_large_floats(each) for each in array.flat if type(each) is np.ndarray)
    return array.dtype.kind == "f" and bool((abs(array) >= EXACT_IN_A_FLOAT).any())


def _integers_with_nulls(column: Any, floats: Array) -> Array:
    methods = (getattr(column, name, None) for name in ("to_pylist", "to_list", "tolist"))
    exact = object_array(next(filter(None, methods))())
    exact[np.isnan(floats)] = None
    return exact


def _is_array_type(kind: type) -> bool:
    own = issubclass(kind, np.ndarray | np.generic)
    labelled = hasattr(kind, "columns") or hasattr(kind, "coords")
    return hasattr(kind, "__array__") and not (own or labelled)


is_array_type: Callable[[type], bool] = lru_cache(maxsize=256)(_is_array_type)
"""Whether this is another library's type of array. A table is not, nor are xarray's types."""


def as_numeric(value: Any) -> Array | None:
    """Another library's array of numbers or times as numpy's, or `None` for anything else."""
    if not is_array_type(type(value)) or has_labels(value):
        return None
    try:
        array = as_numpy(value)
    except (TypeError, ValueError, RuntimeError):  # It is sparse, say, or on a GPU.
        return None
    return array if array.dtype.kind in "biufcmM" else None


def has_labels(value: Any) -> bool:
    """Whether this is a Series with an index of its own, as a row of a frame is."""
    pandas = sys.modules.get("pandas")
    is_series = isinstance(value, getattr(pandas, "Series", ()))
    return pandas is not None and is_series and not isinstance(value.index, pandas.RangeIndex)


def is_table(value: object) -> bool:
    """Whether `value` is a frame of pandas or Polars, or a table of Arrow's."""
    kind = type(value)
    return hasattr(kind, "__array__") and hasattr(kind, "columns")


def doubt_of_iterating(value: object) -> str | None:
    """A warning, if iterating over `value` is unlikely to give what the user meant."""
    if is_table(value):
        return "Iterating over a table gives its columns. For its rows, use from_arrow."
    if structure.is_other_mapping(type(value)):
        return (
            "Iterating over a mapping gives its keys. For its rows, use from_tensor_slices; for "
            "one element, a list of one; and for the keys, keys()."
        )
    return None


def _table_as_numpy(table: Any) -> Array:
    """A table as one array. Raises `TypeError` if that would change a value."""
    try:
        array = np.asarray(table)
        changed = next((n for n, c, cells in _columns(table, array) if _differs(c, cells)), None)
    except (TypeError, ValueError) as error:
        why = f"its columns do not fit in one array ({error})"
    else:
        if changed is None:
            return array
        why = f"one array of {array.dtype} would change the values of its column {changed!r}"
    raise TypeError(
        f"cannot convert this {type(table).__name__}: {why}. Use Dataset.from_arrow(table), which "
        "gives each row as a dict, or flat_map(Dataset.from_arrow) if the elements are tables."
    )


def _columns(table: Any, array: Array) -> list[tuple[Any, Any, Array]]:
    """The name of each column, the column, and what has become of it in `array`."""
    if hasattr(table, "column_names"):
        named = list(zip(table.column_names, table.columns, strict=True))
    elif hasattr(table, "get_columns"):
        named = [(column.name, column) for column in table.get_columns()]
    elif hasattr(table, "iloc"):
        named = list(table.items()) if array.dtype != object else []  # Its objects are exact.
    else:
        named = []
    # Polars may spread a single column of arrays over the second axis.
    if not named or (len(named) == 1 and array.shape[1:] != (1,)):
        return []
    return [(*pair, cells) for pair, cells in zip(named, array.T, strict=True)]


def _differs(column: Any, cells: Array) -> bool:
    """Whether `cells` has other values than the column has by itself."""
    own = as_numpy(column)
    if own.ndim > 1:  # Polars' arrays or structs, each of which stays an array of one dtype.
        return False
    if own.dtype.kind in "biuf" and cells.dtype.kind in "biufc":
        return own.dtype.kind in "iu" and cells.dtype.kind in "fc" and _is_rounded(own, cells)
    if cells.dtype.kind != "O":
        return own.dtype.kind != cells.dtype.kind
    if own.dtype.kind in "mM":  # Times may have become their counts of nanoseconds.
        return any(isinstance(cell, Number) and cell == cell for cell in cells)
    # Numbers may have become text, or have gone through floats on their way to being objects.
    pairs = zip(own.tolist(), cells.tolist(), strict=True)
    return any(
        type(a) in (int, float) and type(b) in (float, str) and a == a != b for a, b in pairs
    )


def _is_rounded(integers: Array, floats: Array) -> bool:
    large = np.flatnonzero(abs(floats) >= 2 ** (np.finfo(floats.dtype).nmant + 1))
    return bool(integers[large].tolist() != floats[large].tolist())  # Python compares exactly.


def is_hugging_face_dataset(value: object) -> bool:
    """It has a `shape`, but a slice of it is a dict of columns."""
    return isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))
