"""Turns blocks, which are Arrow record batches without dictionaries, into rows or into arrays.

Every source of Arrow data gives its elements through here, so that they agree. Nothing here
knows where a block came from.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ops.files.arrow.int96 import as_timestamps, int96_type
from ops.files.arrow.types import arrow, contains, is_extension, is_list, list_items
from ops.files.blocks import Split
from ops.files.parser import Damage, Parser
from ops.pieces import pieces

VALUES_PER_PIECE = 512
"""How many values pyarrow turns into Python's within a millisecond."""


class Unconvertible(Exception):
    """A column has a value that Python or numpy cannot hold. The message names the column."""


def to_rows(block: Any) -> list[dict[str, Any]]:
    """A dict of Python's values for each row."""
    names = block.schema.names
    if not names:
        return [{} for _ in range(len(block))]
    rows = zip(*to_lists(block), strict=True)
    return [dict(zip(names, row)) for row in rows]  # noqa: B905 (the keyword is slow)


def to_lists(block: Any) -> list[Any]:
    """A list of Python's values for each column."""
    advice = "Leave it out of columns=, or try arrays with batch_size=."
    return _each_column(_to_list, block.schema.names, block.columns, advice)


def to_arrays(blocks: list[Any]) -> dict[str, Any]:
    """For each column, a new array with the rows of all these blocks."""
    names = blocks[0].schema.names
    columns = zip(*[block.columns for block in blocks], strict=True)
    arrays = _each_column(_joined_array, names, columns, "Leave it out of columns=.")
    return dict(zip(names, arrays, strict=True))


def _each_column(
    convert: Callable[[Any], Any], names: list[str], columns: Iterable[Any], advice: str
) -> list[Any]:
    converted = []
    for name, column in zip(names, columns, strict=True):
        try:
            converted.append(convert(column))
        except (ValueError, OverflowError, KeyError) as error:  # The last is an unknown zone.
            problem = f"Python cannot hold a value of the column {name!r} ({error})"
            raise Unconvertible(f"{problem}. {advice}") from error
    return converted


def _has_nanoseconds(kind: Any) -> bool:
    return getattr(kind, "unit", None) == "ns" or (kind.num_fields == 2 and kind == int96_type())


def _to_list(column: Any) -> Any:
    """A column as a list of Python's values.

    Left to pyarrow, nanoseconds would be cut off, refused or given in pandas' types, depending
    on whether that is installed.
    """
    types, kind = arrow().types, column.type
    if not contains(kind, _has_nanoseconds) or types.is_union(kind):
        return column.to_pylist()
    if is_extension(kind):
        return _to_list(column.storage)
    if kind == int96_type():
        return _int96_to_list(column)
    if is_list(kind):
        items, offsets = list_items(column)
        flat = _field_tuples(items) if types.is_map(kind) else _to_list(items)
        values: list[Any] = [flat[start:stop] for start, stop in pairwise(offsets.tolist())]
    elif types.is_struct(kind):
        names = [field.name for field in kind]
        if len(set(names)) < len(names):
            raise ValueError("a struct has two fields of one name")
        values = [dict(zip(names, row, strict=True)) for row in _field_tuples(column)]
    else:
        return _nanoseconds_to_list(column)
    if column.null_count:
        for row in np.flatnonzero(column.is_null().to_numpy(zero_copy_only=False)):
            values[row] = None
    return values


def _field_tuples(structs: Any) -> list[tuple[Any, ...]]:
    return list(zip(*map(_to_list, structs.flatten()), strict=True))


def _int96_to_list(column: Any) -> Any:
    try:
        return _to_list(as_timestamps(column))
    except OverflowError:
        if len(column) == 1:
            raise
    half = len(column) // 2
    return _int96_to_list(column[:half]) + _int96_to_list(column[half:])


def _nanoseconds_to_list(column: Any) -> Any:
    """Python's own type where that is exact, and otherwise numpy's, which has nanoseconds."""
    pa, kind = arrow(), column.type
    if pa.types.is_time(kind):  # numpy has no time of day.
        return column.cast(pa.time64("us")).to_pylist()
    coarse = pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else pa.duration("us")
    values = column.cast(coarse, safe=False).to_pylist()
    exact = column.to_numpy(zero_copy_only=False)
    for row in np.flatnonzero((exact.view(np.int64) % 1000 != 0) & ~np.isnat(exact)):
        values[row] = exact[row]
    return values


def _joined_array(parts: tuple[Any, ...]) -> Any:
    """One array from the consecutive parts of a column."""
    pa, kind = arrow(), parts[0].type
    # Converted apart, the parts' items could get different dtypes, and their times different units.
    if len(parts) > 1 and (is_list(kind) or kind == int96_type()):
        with contextlib.suppress(pa.ArrowException):  # Their items may be too many for one array.
            parts = (pa.concat_arrays([p if p.type == kind else p.cast(kind) for p in parts]),)
    arrays = list(map(_to_array, parts))
    if len({array.shape[1:] for array in arrays}) > 1:  # Some lists of fixed size were null.
        arrays = [np.fromiter(array, object) for array in arrays]
    return np.concatenate(arrays)


def _to_array(column: Any) -> Any:
    """A column as an array, in which a list is an array too. It may share Arrow's memory."""
    pa, kind = arrow(), column.type
    types = pa.types
    if types.is_date64(kind):
        return _to_array(column.cast(pa.date32()))
    # pyarrow would make floats of integers with nulls, which rounds the large ones.
    as_objects = types.is_integer(kind) and column.null_count
    if types.is_primitive(kind) and not (
        as_objects or types.is_time(kind) or types.is_interval(kind)
    ):
        return column.to_numpy(zero_copy_only=False)
    if kind == int96_type():
        return _to_array(as_timestamps(column))
    if types.is_fixed_size_list(kind) and not column.null_count:
        flat = _to_array(column.flatten())
        return flat.reshape(len(column), kind.list_size, *flat.shape[1:])
    objects = np.empty(len(column), object)
    if is_list(kind) and not types.is_map(kind):
        # Lists of varying length become an object array of views into one flat array.
        flat, start = np.require(_to_array(column.flatten()), requirements="W"), 0
        for part in pieces(len(column), VALUES_PER_PIECE):
            for row, length in enumerate(column[part].value_lengths().to_pylist(), part.start):
                if length is not None:
                    objects[row], start = flat[start : start + length], start + length
        return objects
    for part in pieces(len(column), VALUES_PER_PIECE):
        objects[part] = np.fromiter(_to_list(column[part]), object)
    return objects


def batch_blocks(row_blocks: Split, size: int, path: str, file: Any, offset: int) -> Iterator[Any]:
    """The `Split` for batches of `size` rows, given that for rows: lists of dicts of arrays."""
    parts: list[Any] = []  # The parts of a batch that spans several blocks.
    missing = size
    try:
        for block in row_blocks(path, file, offset * size):
            batches = []
            while len(block):
                parts.append(block[:missing])
                block = block[missing:]
                if not (missing := missing - len(parts[-1])):
                    batches.append(_batch_or_error(parts))
                    parts, missing = [], size
            yield batches
    except Damage:
        if parts:  # The rows before the damage are good.
            yield [_batch_or_error(parts)]
        raise
    if parts:
        yield [_batch_or_error(parts)]


def _batch_or_error(parts: list[Any]) -> dict[str, Any] | Unconvertible:
    try:
        return to_arrays(parts)
    except Unconvertible as error:
        return Unconvertible(str(error))  # Without a traceback, which would hold the blocks.


class Batches(Parser):
    """Passes on the batches that the thread has made."""

    pieces = 16, 2**10

    def feed(self, piece: Any) -> None:
        for batch in piece:
            if isinstance(batch, Unconvertible):
                self.reject(self.error(str(batch)))
            else:
                self.out.append(batch)


class Rows(Parser):
    """Makes a dict of Python's values of each row."""

    pieces = 16, 2**10

    def feed(self, piece: Any) -> None:
        try:
            self.out += to_rows(piece)
        except Unconvertible as error:
            if len(piece) > 1:  # Halve it, so that only the rows at fault fail.
                self.feed(piece[: len(piece) // 2])
                self.feed(piece[len(piece) // 2 :])
            else:
                self.reject(self.error(str(error)))
