"""A source that reads a query's rows a page at a time, in the order of a key."""

from collections.abc import Sequence
from typing import Any

from pipeline import CheckpointError
from pipeline.connectors.base import Connector
from pipeline.connectors.postgres_connection import Connection, Database, checked_name, quoted
from pipeline.dsl import checks


class PostgresQuery(Connector):
    """A source of the rows of `query`, as dicts, in the order of the column or columns `key`.

    Each read is a short query of its own for the `page_size` rows after the last key. So no
    transaction stays open, a failed read can be retried, and a checkpoint resumes exactly. A row
    that appears meanwhile is read only if its key is still to come.

    The key should have an index. It need not be unique, and a NULL in it is an error. `query` is
    SQL, with `$1`, `$2` and so on for the values in `parameters`. It needs PostgreSQL 13.

    >>> import os
    >>> query = "SELECT n, n * n AS square FROM generate_series(1, $1::int) AS n"
    >>> squares = PostgresQuery(os.environ["DATABASE_URL"], query, "n", parameters=[2])
    >>> asyncio.run(Dataset.from_source(squares).collect())
    [{'n': 1, 'square': 1}, {'n': 2, 'square': 4}]
    """

    def __init__(
        self,
        dsn: str,
        query: str,
        key: str | Sequence[str],
        *,
        parameters: Sequence[Any] = (),
        page_size: int = 1000,
    ) -> None:
        self._database = Database(dsn, "PostgresQuery")
        if not isinstance(query, str):
            raise TypeError(f"query must be a str of SQL, not a {type(query).__name__}")
        if not isinstance(parameters, list | tuple):
            kind = type(parameters).__name__
            raise TypeError(f"parameters must be a list of values for $1, $2..., not a {kind}")
        names = key if isinstance(key, list | tuple) else [key]
        if not names:
            raise ValueError("key must name at least one column")
        self._key = [checked_name("key", name) for name in names]
        self._parameters = list(parameters)
        self._page_size = checks.integer("page_size", page_size, least=1)
        statement = query.rstrip("; \t\r\n")
        self._rows = f"(\n{statement}\n) AS rows"  # The query may end in a comment.
        # The last key is kept as the server's own text, which it reads back as the same value,
        # whatever the type. A Python value may be rounded, or be one that no checkpoint holds.
        self._last: list[str] | None = None

    def __repr__(self) -> str:
        return f"PostgresQuery(key={quoted(*self._key)})"

    async def read(self) -> list[dict[str, Any]] | None:
        """The next page, or `None` at the end. A failed read may be tried again."""
        connection = await self._database.connection()
        if self._last is None:
            await self._refuse_null_keys(connection)
        # A prepared statement would fail for good once the table had gained a column.
        values = self._parameters + (self._last or [])
        cursor = await connection.execute(self._page_query(), values, prepare=False)
        if not (rows := await cursor.fetchall()):
            return None
        names = [column.name for column in cursor.description or ()]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(
                f"{self!r}: the query has more than one column named {min(repeated)!r}, and a "
                "dict holds only one. Rename the others with AS."
            )
        assert cursor.pgresult is not None
        last = []
        for name in self._key:
            if (text := cursor.pgresult.get_value(len(rows) - 1, names.index(name))) is None:
                raise self._null_in(name)
            last.append(bytes(text).decode())
        self._last = last
        return [dict(zip(names, row, strict=True)) for row in rows]

    def state_dict(self) -> dict[str, Any]:
        """The last key that was read."""
        return {"key": self._key, "last": self._last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on after the key in `state`."""
        if state["key"] != self._key:
            raise CheckpointError(
                f"{self!r} cannot resume a run that went by {quoted(*state['key'])}. "
                "Use that key, or start again without the checkpoint."
            )
        self._last = state["last"]

    async def _open(self) -> None:
        self._last = None

    async def _close(self) -> None:
        await self._database.close()

    def _page_query(self) -> str:
        key, condition = quoted(*self._key), ""
        if self._last is not None:
            first = len(self._parameters) + 1
            values = ", ".join(f"${first + i}" for i in range(len(self._key)))
            condition = f"WHERE ({key}) > ({values})"
        # WITH TIES: a page ends only where the key changes, or the next would skip the rest.
        limit = f"FETCH FIRST {self._page_size} ROWS WITH TIES"
        return f"SELECT * FROM {self._rows} {condition} ORDER BY {key} {limit}"

    async def _refuse_null_keys(self, connection: Connection) -> None:
        """NULL is not greater than anything, so such a row would be left out without a word."""
        for name in self._key:
            query = f"SELECT 1 FROM {self._rows} WHERE {quoted(name)} IS NULL LIMIT 1"
            if await (await connection.execute(query, self._parameters)).fetchall():
                raise self._null_in(name)

    def _null_in(self, name: str) -> ValueError:
        return ValueError(
            f"{self!r}: a row has NULL in {name!r}, and so has no place in the order. Use another "
            "key, or leave such rows out with WHERE, or give them a value with coalesce."
        )
