"""Cuts Arrow record batches into blocks of bounded size, and decodes their dictionaries.

A batch that takes a few kilobytes can stand for gigabytes, if its rows refer to long values in a
dictionary. So each row is measured first, and only one block is decoded at a time.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ops.files.arrow.types import (
    arrow,
    children,
    contains,
    is_bytes,
    is_extension,
    is_list,
    is_text,
    list_items,
    take,
    with_children,
)
from ops.files.parser import Damage

Columns = Sequence[str] | None

MAX_BLOCK_ROWS = 2**15
"""A block takes about a hundred calls of pyarrow and numpy, whatever its size. After each, the
thread has to win the GIL back from the loop, which slows both."""
_MAX_BLOCK_BYTES = 4 * 2**20


def checked_columns(names: list[str], columns: Columns) -> Sequence[str]:
    """The columns to read, each of which must be among `names` exactly once."""
    present = set(names)
    for name in columns or names:
        if name not in present:
            raise Damage(f"there is no column {name!r}, only {names}. Correct columns=.")
        if len(present) < len(names) and names.count(name) > 1:
            raise Damage(f"the name {name!r} is repeated. Choose others with columns=.")
    return columns or names


def plain_blocks(batches: Iterable[Any], offset: int = 0) -> Iterator[Any]:
    """The rows from `offset` on, in blocks without dictionaries. Only one row may be too large."""
    for batch in batches:
        if offset >= len(batch):
            yield ()  # Between two empty blocks, a long catch-up can be stopped.
        for start in range(offset, len(batch), MAX_BLOCK_ROWS):
            yield from _cut_and_decode(batch.slice(start, MAX_BLOCK_ROWS))
        offset = max(0, offset - len(batch))


def _cut_and_decode(batch: Any) -> Iterator[Any]:
    sizes = np.zeros(len(batch), np.int64)
    for column in batch.columns:
        sizes += value_bytes(column)
    encoded = any(map(_has_encoding, batch.schema.types))
    ends, start = np.cumsum(sizes), 0
    while start < len(batch):
        limit = ends[start] - sizes[start] + _MAX_BLOCK_BYTES
        stop = max(start + 1, int(np.searchsorted(ends, limit, "right")))
        block, start = batch.slice(start, stop - start), stop
        if encoded:
            block = arrow().record_batch(list(map(_decoded, block.columns)), block.schema.names)
        yield block


def value_bytes(array: Any) -> Any:
    """About how large each value is once decoded: an array, or one number for them all."""
    pa, kind = arrow(), array.type
    if pa.types.is_primitive(kind) or not len(array):
        return 8
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        # A view is four int32s, of which the first is the length. That of a null may be anything.
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        return 8 + views[::4] * array.is_valid().to_numpy(zero_copy_only=False)
    if is_text(kind) or is_bytes(kind):
        lengths = pa.compute.binary_length(array)
        return 8 + (lengths.fill_null(0) if array.null_count else lengths).to_numpy()
    if pa.types.is_dictionary(kind):
        return _bytes_at(array.dictionary, array.indices)
    if pa.types.is_run_end_encoded(kind):
        return _bytes_at(array.values, pa.array(_run_numbers(array)))
    if is_extension(kind):
        return value_bytes(array.storage)
    if is_list(kind):
        items, offsets = list_items(array)
        if not np.ndim(sizes := value_bytes(items)):
            return 8 + sizes * np.diff(offsets)
        return 8 + np.diff(np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])[offsets])
    if pa.types.is_struct(kind):
        return sum(map(value_bytes, array.flatten()), np.int64(8))
    return kind.byte_width if pa.types.is_fixed_size_binary(kind) else 16


def _bytes_at(values: Any, indices: Any) -> Any:
    """`value_bytes` for the values at these indices."""
    pa = arrow()
    rows = (indices.fill_null(0) if indices.null_count else indices).to_numpy()
    if len(values) and values.type in (pa.string(), pa.binary()):  # Measure only those in use.
        offsets = np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)
        return 8 + offsets[1:][rows] - offsets[rows]
    sizes = value_bytes(values)
    return sizes[rows] if np.ndim(sizes) else sizes


def _is_encoded(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_dictionary(kind) or types.is_run_end_encoded(kind))


def _has_encoding(kind: Any) -> bool:
    return contains(kind, _is_encoded)


def _decoded(array: Any) -> Any:
    types, kind = arrow().types, array.type
    if types.is_dictionary(kind):
        return _take(_decoded(array.dictionary), array.indices)
    if types.is_run_end_encoded(kind):
        return _take(_decoded(array.values), _run_numbers(array))
    if not _has_encoding(kind) or types.is_union(kind):
        return array
    if is_extension(kind):
        return _decoded(array.storage)
    return with_children(array, list(map(_decoded, children(array))))


def _take(values: Any, indices: Any) -> Any:
    pa = arrow()
    if pa.types.is_string_view(values.type):  # Picking from views is slow.
        values = values.cast(pa.large_string())
    elif pa.types.is_binary_view(values.type):
        values = values.cast(pa.large_binary())
    return take(values, indices)


def _run_numbers(array: Any) -> Any:
    """For each value of a run-end encoded array, its place in `array.values`."""
    rows = np.arange(array.offset, array.offset + len(array))
    return np.searchsorted(array.run_ends.to_numpy(), rows, "right")
