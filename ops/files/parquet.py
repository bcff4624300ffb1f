"""Reads Parquet. pyarrow decodes it in the thread, a part of a row group at a time."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from ops.extras import require
from ops.files.blocks import BLOCK_BYTES
from ops.files.parser import Damage, Parser
from ops.pieces import pieces

Columns = Sequence[str] | None

_BUFFER_BYTES = 2**18
_MAX_BLOCK_ROWS = 8192
_VALUES_PER_PIECE = 512
"""How many values pyarrow turns into Python's within a millisecond."""


@cache
def arrow() -> Any:
    """pyarrow, with its lazy imports done now, so that they do not stall the event loop later."""
    pyarrow = require("pyarrow", extra="parquet", feature="Parquet")
    for module in ("pyarrow.parquet", "pyarrow.compute"):
        require(module, extra="parquet", feature="Parquet")
    pyarrow.array([0])  # This makes it look for pandas.
    return pyarrow


def row_blocks(columns: Columns, path: str, file: BinaryIO, offset: int) -> Iterator[Any]:
    """The `Split` for rows: Arrow record batches. Row groups before `offset` are not read."""
    pa = arrow()
    try:
        source = pa.parquet.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        names = _checked_columns(source.schema_arrow.names, columns)
        for number in range(source.num_row_groups):
            group = source.metadata.row_group(number)
            if offset >= group.num_rows:
                offset -= group.num_rows
                continue
            # As many rows as take about two blocks of bytes, but at least one.
            fitting = 2 * BLOCK_BYTES * group.num_rows // max(1, _group_bytes(group, columns))
            rows = max(1, min(fitting, _MAX_BLOCK_ROWS))
            for block in source.iter_batches(rows, [number], columns, use_threads=False):
                yield block.select(names)[offset:]
                offset = max(0, offset - len(block))
    except (pa.ArrowException, OSError) as error:
        # pyarrow reports some damage as a bare OSError. Any other comes from the file system.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise Damage(f"the file is damaged, or is not Parquet: {error}") from error


def _group_bytes(group: Any, columns: Columns) -> int:
    """The size of these columns in a row group, decompressed."""
    if columns is None:
        return int(group.total_byte_size)
    starts = tuple([f"{name}." for name in columns])
    chunks = map(group.column, range(group.num_columns))
    wanted = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(starts)]
    return sum(chunk.total_uncompressed_size for chunk in wanted)


def _checked_columns(names: list[str], columns: Columns) -> Sequence[str]:
    """The columns to read, each of which must be in the file exactly once."""
    for name in columns or names:
        if name not in names:
            raise Damage(f"there is no column {name!r}, only {names}. Correct columns=.")
        if names.count(name) > 1:
            raise Damage(f"the name {name!r} is repeated. Choose others with columns=.")
    return columns or names


def batch_blocks(
    columns: Columns, size: int, path: str, file: BinaryIO, offset: int
) -> Iterator[Any]:
    """The `Split` for batches of `size` rows: lists of dicts of arrays."""
    parts: list[dict[str, Any]] = []  # The parts of a batch that spans several blocks.
    missing = size
    for block in row_blocks(columns, path, file, offset * size):
        batches = []
        while len(block):
            part, block = block[:missing], block[missing:]
            parts.append(dict(zip(part.schema.names, map(_to_array, part.columns), strict=True)))
            if not (missing := missing - len(part)):
                batches.append(_join_parts(parts))
                parts, missing = [], size
        yield batches
    if parts:
        yield [_join_parts(parts)]


def _join_parts(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """One batch from its consecutive parts."""
    return {name: _concatenated([part[name] for part in parts]) for name in parts[0]}


def _concatenated(arrays: list[Any]) -> Any:
    if len({array.shape[1:] for array in arrays}) > 1:  # Some lists of fixed size were null.
        arrays = [np.fromiter(array, object) for array in arrays]
    return np.concatenate(arrays)


def _to_array(column: Any) -> Any:
    """A column as an array, in which a list is an array too."""
    types = arrow().types
    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if types.is_fixed_size_list(kind) and not column.null_count:
        flat = _to_array(column.flatten())
        return flat.reshape(len(column), kind.list_size, *flat.shape[1:])
    # Lists of varying length become an object array of views into one flat array.
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        flat, rows, start = _to_array(column.flatten()), np.empty(len(column), object), 0
        for part in pieces(len(column), _VALUES_PER_PIECE):
            for row, length in enumerate(column[part].value_lengths().to_pylist(), part.start):
                if length is not None:
                    rows[row], start = flat[start : start + length], start + length
        return rows
    # pyarrow would make floats of integers with nulls, which rounds the large ones.
    if types.is_primitive(kind) and not (types.is_integer(kind) and column.null_count):
        return column.to_numpy(zero_copy_only=False)
    objects = np.empty(len(column), object)
    for part in pieces(len(column), _VALUES_PER_PIECE):
        objects[part] = np.fromiter(column[part].to_pylist(), object)
    return objects


def _to_list(column: Any) -> Any:
    """A column as a list of Python's values."""
    pa, kind = arrow(), column.type
    if not (pa.types.is_timestamp(kind) and kind.unit == "ns"):
        return column.to_pylist()
    # Left to pyarrow, the result would depend on whether pandas is installed. Give a `datetime`
    # where that is exact, and otherwise a `datetime64`, which keeps the nanoseconds.
    moments = column.cast(pa.timestamp("us", kind.tz), safe=False).to_pylist()
    exact = column.to_numpy(zero_copy_only=False)
    for row in np.flatnonzero((exact.view(np.int64) % 1000 != 0) & ~np.isnat(exact)):
        moments[row] = exact[row]
    return moments


class Batches(Parser):
    """Passes on the batches that the thread has made."""

    pieces = 16, 2**10

    def feed(self, piece: Any) -> None:
        self.out += piece


class Rows(Batches):
    """Makes a dict of Python values of each row."""

    def feed(self, piece: Any) -> None:
        names = piece.schema.names
        try:
            rows = zip(*map(_to_list, piece.columns), strict=True)
            self.out += [dict(zip(names, row)) for row in rows]  # noqa: B905 (the keyword is slow)
        except (ValueError, OverflowError) as error:
            if len(piece) > 1:  # Go row by row, so that only the rows at fault fail.
                for start in range(len(piece)):
                    self.feed(piece[start : start + 1])
            else:
                advice = "Leave its column out of columns=, or read arrays with batch_size=."
                self.reject(self.error(f"Python cannot hold a value ({error}). {advice}"))
