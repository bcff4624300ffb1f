"""Turns Arrow data into blocks of columns that stand for the very rows of `convert.py`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from ops.elements.arrays import Array, objects
from ops.elements.block import DTYPES, Block, Column, Kind, Layout
from ops.files.arrow.convert import VALUES_PER_PIECE, Rows, Unconvertible, to_lists, to_rows
from ops.files.arrow.cutting import MAX_BLOCK_ROWS
from ops.files.arrow.types import arrow
from ops.files.block_reader import BlockParser
from ops.files.blocks import Split
from ops.pieces import pieces

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
_NUMBERS = {name: np.dtype(name) for name in _INTEGERS}
_NUMBERS |= {"float": np.dtype("float32"), "double": np.dtype("float64")}
_TEXTS = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view")
_SAMPLE = 64


def number_column(array: Any) -> Column:
    """The kind and the arrays for Arrow's floats, or integers that fit int64."""
    stored = _NUMBERS[str(array.type)]
    kind: Kind = "float" if stored.kind == "f" else "int"
    values = np.frombuffer(array.buffers()[1], stored, len(array), array.offset * stored.itemsize)
    missing = _missing(array)
    if array.null_count:
        values = np.where(missing, np.nan if kind == "float" else 0, values)
    return kind, [values.astype(DTYPES[kind], copy=False), missing]


def _missing(array: Any) -> Array:
    return ~_bits(array, 0) if array.null_count else np.zeros(len(array), bool)


def _bits(array: Any, buffer: int) -> Array:
    """One of the array's bitmaps, as bools. pyarrow would let go of the GIL many times."""
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, offset=first)
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def text_column(array: Any) -> Column:
    """The column for Arrow's text or bytes, for a block that is sliced before it is used."""
    if len(array) >= _SAMPLE**2 and not str(array.type).endswith("view") and _repeats(array):
        encoded = array.dictionary_encode(null_encoding="encode")
        if len(encoded.dictionary) <= len(array) // _SAMPLE:  # Rows share these few strings.
            labels = encoded.dictionary.to_numpy(zero_copy_only=False)
            indices = encoded.indices.to_numpy()
            return _late_column(len(array), lambda rows: labels.take(indices[rows]))
    return _late_column(len(array), lambda rows: array[rows].to_numpy(zero_copy_only=False))


def _repeats(array: Any) -> bool:
    """Whether it begins as a column of a few labels does."""
    return 2 * len(set(array[:_SAMPLE].to_pylist())) <= _SAMPLE


def _late_column(length: int, make: Callable[[slice], Any]) -> Column:
    return "atom", [cast(Array, _LateText(length, make))]


class _LateText:
    """Makes an array of Python's strings only as it is sliced.

    They are then still in the processor's cache when the batch is used and freed, which saves as
    much time as making them takes. And the thread does not hold the GIL for a whole block of them.
    """

    def __init__(self, length: int, make: Callable[[slice], Any]) -> None:
        self._length = length
        self._make = make

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: slice) -> Any:
        return self._make(rows)


def to_block(batch: Any) -> Block:
    """The block for a record batch without dictionaries. It may raise `Unconvertible`.

    Only a slice of it may be used: see `_LateText`.
    """
    if not batch.num_columns:
        return Block.of_rows(to_rows(batch), ())
    columns = {}
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        columns[name] = _column(array) or ("any", [_objects(batch.select([name]))])
    return Block.of_columns(columns)


def _column(array: Any) -> Column | None:
    """The column for an array whose type has a quick way."""
    types, kind = arrow().types, array.type
    if str(kind) in _NUMBERS:
        return number_column(array)
    if types.is_boolean(kind):
        values, missing = _bits(array, 1), _missing(array)
        return "bool", [values & ~missing if array.null_count else values, missing]
    if str(kind) in _TEXTS:
        with contextlib.suppress(arrow().ArrowException):  # Bad UTF-8 is reported by `_objects`.
            array.validate(full=True)
            return text_column(array)
    return None


def _objects(batch: Any) -> Array:
    """The values of a batch of one column, as its rows have them."""
    values = np.empty(len(batch), object)
    for part in pieces(len(batch), VALUES_PER_PIECE):
        values[part] = objects(*to_lists(batch[part]))
    return values


class _Whole:
    """Takes a block to the parser in one piece, and so without slicing it."""

    def __init__(self, block: Block) -> None:
        self.block = block

    def __len__(self) -> int:
        return len(self.block)

    def __getitem__(self, all_rows: slice) -> "_Whole":
        return self


def as_blocks(row_blocks: Split, path: str, file: Any, offset: int) -> Iterator[Any]:
    """The `Split` for blocks of columns, given that for record batches."""
    for batch in row_blocks(path, file, offset):
        try:
            yield _Whole(to_block(batch)) if len(batch) else batch
        except Unconvertible:  # The parser finds the rows at fault.
            yield from (batch[part] for part in pieces(len(batch), VALUES_PER_PIECE))


class ColumnBlocks(Rows, BlockParser):
    """Passes on the blocks that the thread has made."""

    pieces = MAX_BLOCK_ROWS, MAX_BLOCK_ROWS

    def feed(self, piece: Any) -> None:
        if type(piece) is _Whole:
            self.add_block(piece.block)
        else:
            self.layout = layout_of(piece)
            super().feed(piece)


def layout_of(batch: Any) -> Layout:
    """One that fits the rows of this record batch, whatever they hold."""
    return tuple([(name, "any") for name in batch.schema.names])
