"""A job's snapshot, which is kept in the database beside the table that it writes."""

import secrets

from pipeline import CheckpointError
from pipeline.connectors.postgres_connection import Connection, quoted
from pipeline.connectors.postgres_rows import Table

JOBS = "aiodataset_jobs"

_COLUMNS = """
    table_name text,
    job text,
    run text NOT NULL,
    commits bigint NOT NULL,
    snapshot bytea,
    PRIMARY KEY (table_name, job)
"""


class Job:
    """One run's claim on a job's row. The run that started last owns it, and only that commits."""

    def __init__(self, table: Table, name: str) -> None:
        self._jobs = f"{quoted(table.schema)}.{JOBS}"
        self._described = f"the job {name!r} on {table}"
        self._claim = [table.name, name, secrets.token_hex(16)]
        self.commits = 0

    async def take_over(self, connection: Connection) -> bytes | None:
        """Claim the job, and give its snapshot. This waits for a commit that is under way."""
        await self._create_table(connection)
        cursor = await connection.execute(
            f"INSERT INTO {self._jobs} VALUES ($1, $2, $3, 0) "
            "ON CONFLICT (table_name, job) DO UPDATE SET run = $3, commits = 0 RETURNING snapshot",
            self._claim,
            binary=True,
        )
        ((snapshot,),) = await cursor.fetchall()
        return None if snapshot is None else bytes(snapshot)

    async def advance(self, connection: Connection, snapshot: bytes) -> bool:
        """Store the next snapshot, in the caller's transaction. False if it is there already.

        That happens when a transaction is tried again because the reply to its COMMIT was lost.
        """
        ours = "table_name = $1 AND job = $2 AND run = $3"
        cursor = await connection.execute(
            f"UPDATE {self._jobs} SET commits = commits + 1, snapshot = $5 "
            f"WHERE {ours} AND commits = $4",
            [*self._claim, self.commits, snapshot],
        )
        if cursor.rowcount:
            return True
        cursor = await connection.execute(
            f"SELECT commits FROM {self._jobs} WHERE {ours}", self._claim
        )
        if (found := await cursor.fetchone()) is None:
            raise CheckpointError(
                f"{self._described} has been taken over by another run, or deleted, so this run "
                "stops. Give runs that work side by side a job name each."
            )
        if found[0] != self.commits + 1:
            raise CheckpointError(
                f"the database has lost commits of {self._described}, as after a failover. "
                "Start the job again, and it resumes from the last that was kept."
            )
        return False

    async def _create_table(self, connection: Connection) -> None:
        # Look first: even with IF NOT EXISTS, CREATE needs a privilege that a writer may lack.
        cursor = await connection.execute("SELECT to_regclass($1) IS NULL", [self._jobs])
        if await cursor.fetchone() == (True,):
            # Without a lock, one of two jobs that start at once would fail.
            await connection.execute("SELECT pg_advisory_xact_lock(hashtext($1))", [self._jobs])
            await connection.execute(f"CREATE TABLE IF NOT EXISTS {self._jobs} ({_COLUMNS})")
