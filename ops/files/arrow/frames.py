"""Reads what is not in a file: pyarrow's tables, pandas' and Polars' frames, and Arrow streams."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ops.errors import fault
from ops.files.arrow.building import build
from ops.files.arrow.cutting import MAX_BLOCK_ROWS, Columns, checked_columns, plain_blocks
from ops.files.arrow.fitting import fit
from ops.files.arrow.inference import Refusal, common_type, settled
from ops.files.arrow.types import arrow
from ops.files.parser import Damage
from ops.pieces import Pacer, pieces

_OBJECTS_PER_PIECE = 1024


def _is_instance(value: object, module: str, *names: str) -> bool:
    """As `isinstance`, without importing a library that the program has not."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, n) for n in names))


def frame_of(data: Any) -> "Frame":
    """The reader for an object that has `__arrow_c_stream__`."""
    if _is_instance(data, "pandas", "Series") or _is_instance(data, "polars", "Series"):
        raise TypeError("source must be a table, not one column: pass series.to_frame()")
    if _is_instance(data, "pandas", "DataFrame"):
        return _PandasFrame(data.copy(deep=False))
    if _is_instance(data, "polars", "DataFrame"):
        return _PolarsFrame(data.clone())
    return _Table(data) if _is_instance(data, "pyarrow", "Table", "RecordBatch") else _Stream(data)


class Frame:
    """A table. Its blocks are made in a thread, in steps that each hold the GIL only briefly."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def length(self) -> int | None:
        """The number of rows, if that is known without reading."""
        return len(self.data)

    def names(self) -> list[str] | None:
        """The names of the columns, if they are known without reading."""
        raise NotImplementedError

    def _batches(self, columns: Columns, offset: int) -> Iterator[Any]:
        raise NotImplementedError

    def batches(self, columns: Columns, offset: int) -> Iterator[Any]:
        """Its record batches from that row on. They may have dictionaries."""
        try:
            yield from self._batches(columns, offset)
        except arrow().ArrowException as error:
            raise Damage(f"Arrow cannot read it: {error}") from error

    def row_blocks(self, columns: Columns, path: str, file: object, offset: int) -> Iterator[Any]:
        """The `Split` for rows: Arrow record batches."""
        return plain_blocks(self.batches(columns, offset))


class _Table(Frame):
    def names(self) -> list[str]:
        return list(self.data.schema.names)

    def _batches(self, columns: Columns, offset: int) -> Iterator[Any]:
        rest = self.data.select(columns or self.names()).slice(min(offset, len(self.data)))
        yield from rest.to_reader() if hasattr(rest, "to_reader") else [rest]


class _PolarsFrame(Frame):
    def names(self) -> list[str]:
        return list(self.data.columns)

    def _batches(self, columns: Columns, offset: int) -> Iterator[Any]:
        frame, pacer = self.data[list(columns)] if columns else self.data, Pacer()
        for column in frame.get_columns():
            if column.dtype.is_object():  # Polars would hand over the objects' addresses.
                raise Damage(_cannot_convert(column.name, "it holds Python objects"))
            try:
                arrow().chunked_array(column.clear())
            except arrow().ArrowException as error:
                raise Damage(_cannot_convert(column.name, error)) from error
        # Polars joins the chunks of all that it exports, and holds the GIL meanwhile.
        for start in range(offset, len(frame), MAX_BLOCK_ROWS):
            yield from arrow().RecordBatchReader.from_stream(frame.slice(start, MAX_BLOCK_ROWS))
            pacer.pause()


class _PandasFrame(Frame):
    """pandas' own export holds the GIL for a whole column of objects, and coerces its strays."""

    def names(self) -> list[str]:
        names, index = list(map(str, self.data.columns)), self.data.index
        if index.names == [None] and _is_instance(index, "pandas", "RangeIndex"):
            return names
        for level, name in enumerate(index.names):  # They are named as in pandas' own files.
            is_free = name is not None and str(name) not in names
            names.append(str(name) if is_free else f"__index_level_{level}__")
        return names

    def _batches(self, columns: Columns, offset: int) -> Iterator[Any]:
        pa, frame, names = arrow(), self.data, self.names()
        places, width = {name: place for place, name in enumerate(names)}, frame.shape[1]
        arrays = {}
        for name in columns or names:
            at = places[name]
            column = frame.iloc[:, at] if at < width else frame.index.get_level_values(at - width)
            try:
                arrays[name] = _pandas_column(column)
            except (Refusal, pa.ArrowException, TypeError) as error:
                raise Damage(_cannot_convert(name, error)) from error
        table = pa.table(arrays or {"": pa.nulls(len(frame))}).select(list(arrays))
        yield from table.slice(min(offset, len(table))).to_reader()


def _pandas_column(column: Any) -> Any:
    pa = arrow()
    if column.dtype != object and getattr(column.dtype, "storage", None) != "python":
        return pa.array(column, from_pandas=True)
    parts, values = [], column.array
    for piece in pieces(len(values), _OBJECTS_PER_PIECE):
        objects = values[piece].to_numpy(object, copy=True)
        objects[values[piece].isna()] = None
        parts.append(build(objects.tolist()))
    kind = settled(common_type(part.type for part in parts))
    return pa.chunked_array([fit(part, kind) for part in parts], kind)


def _cannot_convert(name: str, reason: object) -> str:
    problem = f"cannot convert the column {name!r} to Arrow: {reason}"
    return f"{problem}. Give it one type that Arrow has, or leave it out of columns=."


class _Stream(Frame):
    """Anything else. A resumed run reads it from its start, and passes over what was delivered."""

    _opened = False
    _had_rows = False

    def length(self) -> None:
        return None

    def names(self) -> None:
        return None

    def _batches(self, columns: Columns, offset: int) -> Iterator[Any]:
        if self._opened and (isinstance(self.data, Iterator) or hasattr(self.data, "read_all")):
            raise self._used_up()
        self._opened = True
        # Not exported if it need not be: that would turn a generator's exception into text.
        readers = arrow().RecordBatchReader
        reader = self.data if isinstance(self.data, readers) else readers.from_stream(self.data)
        names: Sequence[str] = checked_columns(reader.schema.names, columns)
        count = 0
        for batch in reader:
            self._had_rows |= len(batch) > 0
            yield batch.select(names).slice(min(len(batch), max(0, offset - count)))
            count += len(batch)
        if self._had_rows and not count:  # Nothing showed that it can be read only once.
            raise self._used_up()

    def _used_up(self) -> BaseException:
        problem = f"this {type(self.data).__name__} can be read once, and has been used up"
        cure = "To run the dataset again, pass a table, such as reader.read_all(), or a new reader."
        return fault(RuntimeError(f"{problem}. {cure}"))
