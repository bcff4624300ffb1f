"""A connection to PostgreSQL that is made when it is needed, and the quoting of names."""

from typing import TYPE_CHECKING, Any, TypeAlias

from ops.extras import require

if TYPE_CHECKING:
    from psycopg import AsyncConnection

Connection: TypeAlias = "AsyncConnection[tuple[Any, ...]]"


def checked_name(argument: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a name, not {value!r}")
    if not value or "\0" in value:
        raise ValueError(f"{argument} must be a name that is not empty and has no NUL: {value!r}")
    return value


def quoted(*names: str) -> str:
    """The names as a list in SQL, in which none of their characters has a meaning."""
    return ", ".join('"' + name.replace('"', '""') + '"' for name in names)


class Database:
    """Its queries take values as `$1`, `$2` and so on, so a `%` in a query or a name is a `%`."""

    def __init__(self, dsn: str, feature: str) -> None:
        self.psycopg = require("psycopg", extra="postgres", feature=feature)
        if not isinstance(dsn, str):
            raise TypeError(f"dsn must be a connection string, not a {type(dsn).__name__}")
        if not self._parses(dsn):  # libpq's own message can quote a password.
            raise ValueError(
                "dsn must be like 'postgresql://user@host/database' or 'host=... dbname=...'"
            )
        self._dsn = dsn
        self._connection: Connection | None = None

    async def connection(self) -> Connection:
        """The open connection, or else a new one."""
        if self._connection is None or self._connection.closed:
            await self.close()
            self._connection = await self.psycopg.AsyncConnection.connect(
                self._dsn,
                autocommit=True,
                client_encoding="UTF8",
                cursor_factory=self.psycopg.AsyncRawCursor,
            )
        assert self._connection is not None
        return self._connection

    def is_transient(self, error: Exception) -> bool:
        """Whether the connection was lost or refused, or a transaction lost to another."""
        if not isinstance(error, self.psycopg.Error):
            return False
        lost = self._connection is None or self._connection.closed
        return lost or error.sqlstate in ("40001", "40P01")

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.close()

    def _parses(self, dsn: str) -> bool:
        try:
            self.psycopg.conninfo.conninfo_to_dict(dsn)
        except self.psycopg.ProgrammingError:
            return False
        return True
