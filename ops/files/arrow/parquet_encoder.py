"""Writes Parquet."""

import contextlib
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

from ops.files.arrow.building import build_fields
from ops.files.arrow.fitting import fit, fit_fields
from ops.files.arrow.inference import Refusal, common_type, settled, within
from ops.files.arrow.types import arrow, contains, is_list
from ops.files.encoders import FileEncoder
from ops.files.records import as_record

_SCHEMA_ADVICE = "Convert the values with map(), or pass schema=, a pyarrow.Schema."


class ParquetEncoder(FileEncoder):
    """Writes rows, a row group at a time.

    Unless a schema is given, a file has that of its first row group, widened by that of the
    files before it. So a column without values in one shard keeps the type that it had.

    `carried` has the `schema` of the last file, the common type of the `values` from which that
    was settled, and whether the user was `warned` that two files differ.
    """

    least_rows = 32
    write_bytes = 32 * 2**20

    def __init__(self, schema: Any, compression: str | None) -> None:
        self._schema = schema
        """The schema that the user gave, or `None`."""
        self._hints = {field.name: field.type for field in schema or ()}
        self._compression = compression or "none"
        self._writer: Any = None

    def start(self, file: BinaryIO, path: str) -> None:
        super().start(file, path)
        self._path = path
        self._arrow = arrow()
        if not isinstance(self.carried, dict):  # In an older checkpoint, it is only the schema.
            self.carried = {"schema": self.carried, "values": self.carried, "warned": False}

    def encode(self, elements: list[Any]) -> tuple[Any, int]:
        rows = [row if type(row) is dict and row else as_record(row) for row in elements]
        names = list(dict.fromkeys(chain.from_iterable(rows)))
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"the name of a column must be a str, not {name!r}")
        with _naming_the_column():
            part = self._arrow.RecordBatch.from_arrays(
                build_fields(rows, names, self._hints), names
            )
        # Arrow's own objects count too, or many small parts would not be bounded.
        return part, part.get_total_buffer_size() + 500 * len(names)

    def write(self, parts: list[Any]) -> None:
        pa = self._arrow
        with _naming_the_column():
            if self._writer is None:
                self._open(parts)
            schema = self._writer.schema
            table = pa.Table.from_batches([_fit_part(part, schema) for part in parts], schema)
        try:
            self._writer.write_table(table)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise TypeError(f"cannot store the rows: {error}. {_SCHEMA_ADVICE}") from None

    def _open(self, parts: list[Any]) -> None:
        """Make the writer of this file, whose first row group has these parts."""
        pa = self._arrow
        earlier = self._carried_schema("schema")
        if (given := self._schema) is not None:
            schema = pa.schema(
                [each.with_type(_storable(each.type)) for each in given], given.metadata
            )
            values, differs = schema, earlier is not None and not _holds(earlier, schema)
        else:
            seen = [self._carried_schema("values") or [], *[part.schema for part in parts]]
            values = pa.schema(common_type(map(pa.struct, seen)))
            schema = pa.schema([_settled_field(field, earlier, parts) for field in values])
            differs = earlier is not None and earlier != schema
        if differs and not self.carried["warned"]:
            self.warn(
                f"{self._path} differs from the shards before it ({_difference(earlier, schema)}), "
                "so other tools may not read them as one table. To give every shard the same "
                "columns and types, write them all with schema=, a pyarrow.Schema."
            )
        self.carried = {
            "schema": schema.serialize().to_pybytes(),
            "values": values.serialize().to_pybytes(),
            "warned": differs or self.carried["warned"],
        }
        self._writer = pa.parquet.ParquetWriter(
            self.file, schema, compression=self._compression, write_page_checksum=True
        )

    def _carried_schema(self, key: str) -> Any:
        pa, data = self._arrow, self.carried[key]
        return None if data is None else pa.ipc.read_schema(pa.py_buffer(data))

    def end(self) -> None:
        if self._writer is None:
            self._open([])
        self._writer.close()
        self._writer = None

    def abandon(self) -> None:
        # Left open, it would write to the closed file when it is collected.
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(Exception):
                writer.close()
            writer.is_open = False


@contextlib.contextmanager
def _naming_the_column() -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        name = ".".join(error.path)
        raise TypeError(
            f"cannot store the column {name!r:.200}: {error}. {_SCHEMA_ADVICE}"
        ) from None


def _storable(kind: Any) -> Any:
    """The type without views of strings within it, on some of which pyarrow's writer fails."""
    pa = arrow()
    types, plain = pa.types, {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
    inner = [kind.field(index) for index in range(kind.num_fields)]
    fields = [each.with_type(plain.get(str(each.type), _storable(each.type))) for each in inner]
    if fields == inner:
        return kind
    if types.is_struct(kind):
        return pa.struct(fields)
    if types.is_map(kind):
        return pa.map_(*fields[0].type)
    if types.is_fixed_size_list(kind):
        return pa.list_(fields[0], kind.list_size)
    return pa.large_list(fields[0]) if is_list(kind) else kind


def _fit_part(part: Any, schema: Any) -> Any:
    if part.schema == schema:
        return part
    columns = dict(zip(part.schema.names, part.columns, strict=True))
    return arrow().RecordBatch.from_arrays(fit_fields(columns, schema, len(part)), schema=schema)


def _settled_field(field: Any, earlier: Any, parts: list[Any]) -> Any:
    """A column as the file will have it, given the common type of its values."""
    name, types = field.name, arrow().types
    before = earlier.field(name).type if earlier is not None and name in earlier.names else None
    try:
        kind = settled(field.type, before)
        if contains(kind, lambda each: types.is_struct(each) and not each.num_fields):
            raise Refusal("its dicts are all empty, and Parquet has no struct without fields")
        coarse = settled(field.type, before, nanoseconds=False)
    except Refusal as error:
        raise within(name, error) from None
    if coarse != kind:
        try:
            for part in parts:
                if name in part.schema.names:
                    fit(part[name], kind)
        except Refusal:  # Perhaps a time is out of the range of nanoseconds, and none needs them.
            kind = coarse
    return field.with_type(kind)


def _holds(earlier: Any, given: Any) -> bool:
    """Whether files in the `given` schema can be read in the `earlier` one, as pyarrow does."""
    pa = arrow()
    if earlier == given:
        return True
    try:
        return bool(pa.unify_schemas([earlier, given], promote_options="permissive") == earlier)
    except pa.ArrowException:
        return False


def _difference(earlier: Any, schema: Any) -> str:
    before = {field.name: field.type for field in earlier}
    for field in schema:
        if field.name not in before:
            return f"the column {field.name!r:.100} is new"
        if before[field.name] != field.type:
            kinds = f"{before[field.name]!s:.100}, and is now {field.type!s:.100}"
            return f"the column {field.name!r:.100} was {kinds}"
    return "it has other columns"
