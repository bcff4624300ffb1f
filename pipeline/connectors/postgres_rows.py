"""Sends dicts to a table as rows, by what the server's catalog says of its columns."""

import asyncio
import datetime
import itertools
import json
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ops.files.records import is_missing_in_pandas
from pipeline.connectors.postgres_connection import Connection, quoted

Row = dict[str, Any]
OnConflict = Literal["ignore", "update"] | None

_ROWS_PER_TURN = 250  # As many as are encoded before the event loop gets a turn.

_TABLE = """
SELECT c.oid, n.nspname, c.relname, c.relkind = 'v' OR row_security_active(c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = to_regclass($1)
"""
_COLUMNS = """
WITH RECURSIVE types(number, oid) AS (  -- A column's type, and those of its domains and elements.
    SELECT attnum, atttypid FROM pg_attribute WHERE attrelid = $1
    UNION SELECT number, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END
    FROM types JOIN pg_type USING (oid) WHERE typtype = 'd' OR typcategory = 'A'
)
SELECT
    attname,
    t.typcategory = 'A',
    ARRAY(SELECT oid::regtype::text FROM types WHERE number = attnum),
    atthasdef OR attidentity <> '' OR t.typdefault IS NOT NULL,
    attnum IN (SELECT unnest(conkey) FROM pg_constraint WHERE conrelid = $1 AND contype = 'p')
FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""


def _plain(value: Any) -> Any:
    """A value of numpy's or a missing one of pandas' as Python's."""
    if not isinstance(value, np.ndarray | np.generic):
        return None if is_missing_in_pandas(type(value)) else value
    if value.dtype.kind in "mM":  # In finer units, `tolist` gives integers.
        value = value.astype(f"{value.dtype.kind}8[us]")
    return value.tolist()


def _json_default(value: Any) -> Any:
    if type(plain := _plain(value)) is not type(value):
        return plain
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, uuid.UUID):
        return str(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}. Convert it with map() first.")


_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_json_default).encode


def _as_json(value: Any) -> Any:
    is_wrapped = type(value).__module__ == "psycopg.types.json"  # In its `Json` or `Jsonb`.
    return value if is_wrapped else _encode_json(value)


def _as_bytes(value: Any) -> Any:
    """The server would read backslashes in text as escapes."""
    return value.encode() if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    """psycopg would write bytes in hexadecimal."""
    return bytes(value).decode() if isinstance(value, bytes | bytearray | memoryview) else value


def _in_utc(value: Any) -> Any:
    """A column without a time zone would drop the offset, and keep the time as it reads."""
    if isinstance(value, datetime.datetime) and value.utcoffset() is not None:
        return value.astimezone(datetime.UTC)
    return _as_text(value)


_SCALARS = frozenset({type(None), bool, int, float, str})
_FLOATS = float, np.floating
_TYPES_WITH_NAN = frozenset({"real", "double precision", "numeric"})


class Column(NamedTuple):
    name: str
    is_array: bool
    types: list[str]
    has_default: bool
    in_primary_key: bool

    def prepare(self, values: list[Any]) -> list[Any]:
        """The values in forms that psycopg writes as text that this column reads rightly."""
        convert: Callable[[Any], Any]
        if _TYPES_WITH_NAN.isdisjoint(self.types):  # To pandas it means missing, even among text.
            values = [None if isinstance(x, _FLOATS) and x != x else x for x in values]
        if "json" in self.types or "jsonb" in self.types:
            convert = _as_json
        elif "bytea" in self.types:
            convert = _as_bytes
        elif _SCALARS.issuperset(map(type, values)):
            return values
        elif "timestamp without time zone" in self.types:
            convert = _in_utc
        else:
            convert = _as_text

        def prepared(value: Any) -> Any:
            if (value := _plain(value)) is None:
                return None
            if not (self.is_array and isinstance(value, list | tuple)):
                return convert(value)
            if convert is _as_json:  # A list in the array is a JSON value, not a dimension.
                return [None if item is None else _as_json(item) for item in value]
            items = map(prepared, value)  # psycopg refuses a list of mixed types, as in [1, 2.5].
            return [str(item) if type(item) in (int, float) else item for item in items]

        try:
            return [prepared(value) for value in values]
        except (TypeError, ValueError) as error:
            error.add_note(f"The value was for the column {self.name!r}.")
            raise


@dataclass(frozen=True)
class Table:
    schema: str
    name: str
    columns: dict[str, Column]
    refuses_copy: bool

    @classmethod
    async def find(cls, connection: Connection, path: tuple[str, ...]) -> "Table":
        name = ".".join(map(quoted, path))
        if not (found := await (await connection.execute(_TABLE, [name])).fetchone()):
            cure = "Create it first. A name is taken as it is, in its letter case"
            raise ValueError(
                f"PostgresTable: there is no table {name}. {cure}; "
                "for one in another schema, pass (schema, table)."
            )
        oid, schema, name, refuses_copy = found
        columns = await (await connection.execute(_COLUMNS, [oid])).fetchall()
        return cls(schema, name, {each[0]: Column(*each) for each in columns}, refuses_copy)

    def __str__(self) -> str:
        return f"{quoted(self.schema)}.{quoted(self.name)}"

    @property
    def primary_key(self) -> list[str]:
        return [column.name for column in self.columns.values() if column.in_primary_key]

    def unknown_keys(self, rows: list[Row]) -> set[Any]:
        return set().union(*rows) - self.columns.keys()

    async def store(self, connection: Connection, rows: list[Row], on_conflict: OnConflict) -> None:
        """Send the rows in their order, within the caller's transaction.

        Both ways send each value as text for the column's own type to parse, so both take and
        refuse the same values. An INSERT of typed values would round 1.5 into an integer column.
        """
        if on_conflict is None and not self.refuses_copy:
            await self._copy(connection, rows)
        else:
            await self._insert(connection, rows, on_conflict)

    async def _copy(self, connection: Connection, rows: list[Row]) -> None:
        # To leave out a column with no default is to give it NULL, so such rows share a COPY.
        defaulted = {column.name for column in self.columns.values() if column.has_default}
        for names, group in self._groups(rows, defaulted.intersection):
            async with connection.cursor().copy(
                f"COPY {self} ({quoted(*names)}) FROM STDIN"
            ) as copy:
                for piece in self._pieces(group, names):
                    for values in piece:
                        await copy.write_row(values)
                    await asyncio.sleep(0)

    async def _insert(
        self, connection: Connection, rows: list[Row], on_conflict: OnConflict
    ) -> None:
        from psycopg.adapt import PyFormat, Transformer

        dumper_of = Transformer(connection).get_dumper

        def text(value: Any) -> str | None:
            dumped = None if value is None else dumper_of(value, PyFormat.TEXT).dump(value)
            return None if dumped is None else str(dumped, "utf-8")

        for names, group in self._groups(rows, set):
            statement = self._insert_statement(names, on_conflict)
            for piece in self._pieces(group, names):
                texts = [[text(value) for value in values] for values in piece]
                await connection.cursor().executemany(statement, texts)

    def _insert_statement(self, names: list[str], on_conflict: OnConflict) -> str:
        values = ", ".join(f"${number}" for number in range(1, len(names) + 1))
        insert = f"INSERT INTO {self} ({quoted(*names)}) OVERRIDING SYSTEM VALUE VALUES ({values})"
        if on_conflict is None:
            return insert
        if on_conflict == "ignore":
            return f"{insert} ON CONFLICT DO NOTHING"
        others = [quoted(name) for name in names if name not in self.primary_key]
        changes = ", ".join(f"{name} = excluded.{name}" for name in others)
        action = f"UPDATE SET {changes}" if changes else "NOTHING"
        return f"{insert} ON CONFLICT ({quoted(*self.primary_key)}) DO {action}"

    def _groups(
        self, rows: list[Row], shape: Callable[[Row], set[str]]
    ) -> Iterator[tuple[list[str], list[Row]]]:
        """Neighbouring rows of one shape, with the columns that any of them has."""
        for _, neighbours in itertools.groupby(rows, shape):
            group = list(neighbours)
            present = set().union(*group)
            yield [name for name in self.columns if name in present], group

    def _pieces(self, rows: list[Row], names: list[str]) -> Iterator[Iterable[tuple[Any, ...]]]:
        for start in range(0, len(rows), _ROWS_PER_TURN):
            piece = rows[start : start + _ROWS_PER_TURN]
            columns = [
                self.columns[name].prepare([row.get(name) for row in piece]) for name in names
            ]
            yield zip(*columns, strict=True)
