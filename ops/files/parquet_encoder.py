"""Writes Parquet."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from datetime import date
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from ops.files.encoders import FileEncoder
from ops.files.parquet import arrow

_SCHEMA_ADVICE = "Convert the values with map(), or pass schema=, a pyarrow.Schema."


class ParquetEncoder(FileEncoder):
    """Writes rows, a row group at a time.

    Unless a schema is given, a file has that of its first row group, widened by that of the
    files before it. So a column without values in one shard keeps the type that it had.
    """

    least_rows = 32
    write_bytes = 32 * 2**20

    def __init__(self, schema: Any) -> None:
        self._schema = schema
        """The schema that the user gave, or `None`."""
        self._writer: Any = None

    def start(self, file: BinaryIO, path: str) -> None:
        super().start(file, path)
        self._arrow = arrow()

    def encode(self, elements: list[Any]) -> tuple[Any, int]:
        rows = [row if type(row) is dict and row else _as_dict(row) for row in elements]
        columns = {}
        for name in dict.fromkeys(chain.from_iterable(rows)):
            if not isinstance(name, str):
                raise TypeError(f"the name of a column must be a str, not {name!r}")
            columns[name] = self._column(name, [row.get(name) for row in rows])
        part = self._arrow.table(columns)
        # Arrow's own objects count too, or many small parts would not be bounded.
        return part, part.get_total_buffer_size() + 500 * len(columns)

    def _column(self, name: str, values: list[Any]) -> Any:
        pa = self._arrow
        kinds = set(map(type, values)) - {type(None)}
        if np.ndarray in kinds:
            values = list(map(_nested_lists, values))
        elif date in kinds and len(kinds) > 1:  # pyarrow would drop the time of a datetime.
            raise TypeError(f"the column {name!r} mixes dates with other values. {_SCHEMA_ADVICE}")
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError) as error:
            # Use the given type only when inference has failed: told that a column is of
            # integers, pyarrow would silently cut the fractions off floats.
            if self._schema is not None and name in self._schema.names:
                with contextlib.suppress(pa.ArrowException, OverflowError):
                    return pa.array(values, self._schema.field(name).type)
            raise TypeError(
                f"cannot store the column {name!r}: {error}. {_SCHEMA_ADVICE}"
            ) from None

    def write(self, parts: list[Any]) -> None:
        pa = self._arrow
        # Without a given schema, the first row group settles that of the file.
        schema = self._writer.schema if self._schema is None and self._writer else self._schema
        try:
            if schema is not None:
                table = pa.concat_tables([self._cast_table(part, schema) for part in parts])
            else:
                table = pa.concat_tables([self._no_rows(), *parts], promote_options="permissive")
        except pa.ArrowException as error:
            raise TypeError(f"the rows differ in type: {error}. {_SCHEMA_ADVICE}") from None
        self._open(table.schema).write_table(table)

    def _cast_table(self, part: Any, schema: Any) -> Any:
        """`part` in the file's schema, if that loses nothing."""
        pa = self._arrow
        if part.schema == schema:
            return part
        columns = dict(zip(part.column_names, part.columns, strict=True))
        fitted = []
        for field in schema:
            column = columns.pop(field.name) if field.name in columns else pa.nulls(len(part))
            try:
                if not _keeps_meaning(column.type, field.type):
                    raise pa.ArrowInvalid("that would change the value")
                fitted.append(column.cast(field.type))
            except pa.ArrowException as error:
                raise TypeError(
                    f"the column {field.name!r} is {field.type} in this file, but a row has "
                    f"{column.type}: {error}. {_SCHEMA_ADVICE}"
                ) from None
        if columns:
            raise TypeError(f"the file has no column {next(iter(columns))!r}. {_SCHEMA_ADVICE}")
        return pa.table(fitted, schema=schema)

    def _no_rows(self) -> Any:
        """A table without rows, in the schema of the previous file if there is one."""
        pa = self._arrow
        if self.carried is None:
            return pa.table({})
        return pa.ipc.read_schema(pa.py_buffer(self.carried)).empty_table()

    def _open(self, schema: Any) -> Any:
        """The writer of this file, which is made when the first schema is known."""
        if self._writer is None:
            self._writer = self._arrow.parquet.ParquetWriter(
                self.file, schema, write_page_checksum=True
            )
            self.carried = schema.serialize().to_pybytes()
        return self._writer

    def end(self) -> None:
        self._open(self._schema or self._no_rows().schema).close()
        self._writer = None

    def abandon(self) -> None:
        # Left open, it would write to the closed file when it is collected.
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(Exception):
                writer.close()
            writer.is_open = False


def _as_dict(row: Any) -> Mapping[Any, Any]:
    if dataclasses.is_dataclass(row):
        row = {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
    elif hasattr(row, "_asdict"):
        row = row._asdict()
    if not (isinstance(row, Mapping) and row):
        raise TypeError(f"a row must be a dict with at least one column, not {row!r:.60}")
    return row


def _nested_lists(value: Any) -> Any:
    """An array as Arrow takes it: as lists of vectors, which keep their dtype."""
    if type(value) is not np.ndarray or value.ndim == 1:
        return value
    return list(map(_nested_lists, value)) if value.ndim else value[()]


def _keeps_meaning(kind: Any, target: Any) -> bool:
    """Whether to allow a cast. Arrow would drop fields, parse text and make bools of numbers."""
    types = arrow().types
    if types.is_struct(kind) and types.is_struct(target):
        fields = {field.name: field.type for field in target}
        return all(f.name in fields and _keeps_meaning(f.type, fields[f.name]) for f in kind)
    if types.is_dictionary(target):
        return _keeps_meaning(kind, target.value_type)
    if hasattr(kind, "value_type") and hasattr(target, "value_type"):
        return _keeps_meaning(kind.value_type, target.value_type)
    return types.is_null(kind) or _family(kind) == _family(target)


def _family(kind: Any) -> str:
    """The name of a type without its width or unit, so that int8 and double are both "number"."""
    name = re.sub(r"^(large_|fixed_size_)|_view|[\d[(].*", "", str(kind))
    return "number" if name in ("int", "uint", "halffloat", "float", "double", "decimal") else name
