"""A sink that writes dicts to a PostgreSQL table."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from ops.errors import printable
from pipeline.connectors.base import Connector, logger
from pipeline.connectors.postgres_connection import Connection, Database, checked_name
from pipeline.connectors.postgres_job import Job
from pipeline.connectors.postgres_rows import OnConflict, Row, Table
from pipeline.dsl import checks

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_BAD_ROW = "22", "23"
"""The classes of SQLSTATE for data that does not fit its type, and for a broken constraint."""
_STUCK_ROW = (
    "The job's checkpoint may hold this row, and then a corrected function will not see it again. "
    "Make the table take it, or delete the job's row of aiodataset_jobs to start afresh."
)


class PostgresTable(Connector):
    """A sink that writes each dict as a row of `table`, and each batch whole or not at all.

    `table` is a name or `(schema, name)`, and must exist. A dict's keys name its columns, and
    those that it leaves out get their defaults. Names are quoted, and values never become SQL.

    With `job`, each batch is committed together with the run's snapshot, in the table
    `aiodataset_jobs` of the same schema. A run under that name resumes from there, so a source
    that can resume is written exactly once. An earlier run that still lives fails at its next
    commit, with `CheckpointError`.

    `on_conflict` is for rows that are already there: `"ignore"` keeps the stored row, `"update"`
    overwrites the one with the same primary key, and by default the batch fails. If the
    connection is lost, a batch is tried again for `retry_for` seconds.

    >>> import os, psycopg
    >>> dsn = os.environ["DATABASE_URL"]
    >>> with psycopg.connect(dsn) as connection:
    ...     _ = connection.execute("CREATE TABLE squares (n int, square int)")
    >>> squares = Dataset.range(5).map(lambda n: {"n": n, "square": n * n})
    >>> asyncio.run(squares.write(PostgresTable(dsn, "squares", job="fill")))
    5
    """

    _table: Table
    _job: Job

    def __init__(
        self,
        dsn: str,
        table: str | tuple[str, str],
        *,
        job: str | None = None,
        on_conflict: OnConflict = None,
        retry_for: checks.Seconds = 60.0,
    ) -> None:
        self._database = Database(dsn, "PostgresTable")
        path = table if isinstance(table, tuple) and len(table) == 2 else (table,)
        self._path = tuple(checked_name("table", name) for name in path)
        self._job_name = None if job is None else checked_name("job", job)
        checks.one_of("on_conflict", on_conflict, (None, "ignore", "update"))
        self._on_conflict = on_conflict
        self._retry_for = checks.seconds("retry_for", retry_for)
        self._uncommitted: list[Row] = []
        if job is not None:  # A sink that has these is given snapshots.
            self.commit, self.restore = self._commit, self._restore

    def __repr__(self) -> str:
        return f"PostgresTable({'.'.join(self._path)!r})"

    async def write(self, elements: Sequence[Mapping[str, Any]]) -> None:
        """Store the rows, or with `job`, keep them for the next commit."""
        if not self._in_use:
            raise RuntimeError(f"{self!r} is not open: pass it to Dataset.write, or use async with")
        rows = [each if type(each) is dict else self._as_row(each) for each in elements]
        if not all(rows):
            raise ValueError(f"{self!r} got an empty dict, but a row needs at least one column")
        if self._job_name is not None:
            # Held here rather than in an open transaction, which a lost connection would end.
            self._uncommitted += map(dict.copy, rows)
        elif rows:
            await self._transact(partial(self._store, rows))

    async def _commit(self, snapshot: bytes) -> None:
        async def store_both(connection: Connection) -> None:
            if await self._job.advance(connection, snapshot):
                await self._store(self._uncommitted, connection)

        try:
            await self._transact(store_both)
        except Exception as error:
            sqlstate = getattr(error, "sqlstate", None) or ""
            if isinstance(error, TypeError | ValueError) or sqlstate.startswith(_BAD_ROW):
                error.add_note(_STUCK_ROW)
            raise
        self._job.commits += 1
        self._uncommitted = []

    async def _restore(self) -> bytes | None:
        assert self._job_name is not None
        self._job, self._uncommitted = Job(self._table, self._job_name), []
        return await self._transact(self._job.take_over)

    async def _open(self) -> None:
        # This is not retried, so that a wrong address or password is reported at once.
        self._table = await Table.find(await self._database.connection(), self._path)
        if self._on_conflict == "update" and not self._table.primary_key:
            raise ValueError(f'{self!r}: on_conflict="update" needs a table with a primary key')

    async def _close(self) -> None:
        self._uncommitted = []
        await self._database.close()

    def _as_row(self, element: object) -> Row:
        if not isinstance(element, Mapping):
            raise TypeError(
                f"{self!r} takes dicts from column names to values, not a "
                f"{type(element).__name__}. Make them with map, or after batch with unbatch."
            )
        return dict(element)

    async def _store(self, rows: list[Row], connection: Connection) -> None:
        if self._table.unknown_keys(rows):  # A column may have been added during the run.
            self._table = await Table.find(connection, self._path)
            if unknown := self._table.unknown_keys(rows):
                key = min(map(repr, unknown))
                known = ", ".join(map(repr, self._table.columns))
                problem = f"{self!r}: a row has the key {key}, but the columns are {known}"
                raise ValueError(printable(f"{problem}. Rename or drop it with map."))
        await self._table.store(connection, rows, self._on_conflict)

    async def _transact(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Run `work` in a transaction, and again after a failure that may pass."""
        clock, pause, deadline = asyncio.get_running_loop().time, _FIRST_PAUSE, None
        while True:
            committing = False
            try:
                connection = await self._database.connection()
                async with connection.transaction():
                    result = await work(connection)
                    committing = True
                return result
            except Exception as error:
                is_first = deadline is None
                if deadline is None:
                    deadline = clock() + self._retry_for
                if not self._database.is_transient(error) or clock() >= deadline:
                    raise
                if committing and self._job_name is None and self._on_conflict is None:
                    logger.warning(
                        "%r: a commit got no answer, so its rows may be stored twice. "
                        "job= or on_conflict= prevents that.",
                        self,
                    )
                elif is_first:
                    logger.warning("%r will try again: %s", self, printable(str(error)))
            await asyncio.sleep(min(pause, deadline - clock()))
            pause = min(2 * pause, _LONGEST_PAUSE)
