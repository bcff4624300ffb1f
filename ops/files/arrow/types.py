"""pyarrow itself, and one way to take apart and rebuild its many kinds of nested array."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ops.extras import require


@cache
def arrow() -> Any:
    """pyarrow, with its lazy imports done now, so that they do not stall the event loop later."""
    pyarrow = require("pyarrow", extra="parquet", feature="Parquet")
    for module in ("pyarrow.parquet", "pyarrow.compute"):
        require(module, extra="parquet", feature="Parquet")
    pyarrow.array([0])  # This makes it look for pandas.
    return pyarrow


def is_list(kind: Any) -> bool:
    """Whether it is a list in any layout. A map is one too: of structs of a key and a value."""
    pa = arrow()
    views = pa.ListViewType, pa.LargeListViewType
    return isinstance(
        kind, (pa.ListType, pa.MapType, pa.LargeListType, pa.FixedSizeListType, *views)
    )


def is_text(kind: Any) -> bool:
    """Whether it is a string in any layout."""
    types = arrow().types
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def is_bytes(kind: Any) -> bool:
    """Whether it is binary data of varying length, in any layout."""
    types = arrow().types
    return bool(types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind))


def is_extension(kind: Any) -> bool:
    """Whether it gives a meaning of its own to a `storage_type`."""
    return isinstance(kind, arrow().BaseExtensionType)


def contains(kind: Any, test: Callable[[Any], bool]) -> bool:
    """Whether the type, or one at any depth within it, passes the test."""
    if test(kind):
        return True
    if is_extension(kind):
        return contains(kind.storage_type, test)
    return any(contains(kind.field(i).type, test) for i in range(kind.num_fields))


def null_mask(array: Any) -> Any:
    """Which values are null, or `None` if none is."""
    return array.is_null() if array.null_count else None


def list_items(lists: Any) -> tuple[Any, Any]:
    """The items of all the lists in one array, and the offsets at which the lists start and end."""
    pa = arrow()
    if pa.types.is_map(lists.type):  # Few of Arrow's functions take a map.
        kind, buffers = pa.list_(lists.type.field(0)), lists.buffers()[:2]
        lists = pa.Array.from_buffers(kind, len(lists), buffers, -1, lists.offset, [lists.values])
    lengths = lists.value_lengths()
    offsets = np.zeros(len(lists) + 1, np.int64)
    np.cumsum((lengths.fill_null(0) if lists.null_count else lengths).to_numpy(), out=offsets[1:])
    return lists.flatten(), offsets


def children(array: Any) -> list[Any]:
    """The fields of an array of structs, or the items of an array of lists."""
    return [list_items(array)[0]] if is_list(array.type) else list(array.flatten())


def with_children(array: Any, new: Sequence[Any]) -> Any:
    """`array` with these in place of its `children`. Their types may differ."""
    pa, kind, mask = arrow(), array.type, null_mask(array)
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(new, [field.name for field in kind], mask=mask)
    (items,), offsets = new, list_items(array)[1]
    if pa.types.is_map(kind):
        return pa.MapArray.from_arrays(offsets.astype(np.int32), *items.flatten(), mask=mask)
    if pa.types.is_fixed_size_list(kind):
        return fixed_size_lists(items, offsets, pa.list_(items.type, kind.list_size), mask)
    return pa.LargeListArray.from_arrays(offsets, items, mask=mask)


def fixed_size_lists(items: Any, offsets: Any, kind: Any, mask: Any) -> Any:
    """The inverse of `list_items` for lists of one size, in which a null takes up room too."""
    pa, size = arrow(), kind.list_size
    if mask is not None:
        rows = (offsets[:-1, None] + np.arange(size)).ravel()
        items = take(items, pa.array(rows, mask=mask.to_numpy(zero_copy_only=False).repeat(size)))
    return pa.FixedSizeListArray.from_arrays(items, type=kind, mask=mask)


def take(values: Any, indices: Any) -> Any:
    """The values at the indices, of which some may be null."""
    pa = arrow()
    try:
        return values.take(indices)
    except pa.ArrowNotImplementedError:  # Arrow cannot pick from views of strings, at any depth.
        null = pa.nulls(1, values.type) if indices.null_count else None
        rows = [null if row is None else values.slice(row, 1) for row in indices.to_pylist()]
        return pa.concat_arrays([values[:0], *rows])
