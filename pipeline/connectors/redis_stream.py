"""A source that reads a Redis stream as one consumer of a group."""

from typing import TYPE_CHECKING, Any

from ops.errors import CheckpointError
from ops.extras import require
from pipeline.connectors.base import IDLE_WAIT, Connector, logger
from pipeline.dsl import checks

if TYPE_CHECKING:
    from redis.asyncio import Redis, RedisCluster

Entry = tuple[Any, dict[Any, Any]]
"""An id and its fields: in bytes, or in text if the client has `decode_responses=True`."""

EntryId = tuple[int, int]

_START: EntryId = (0, 0)


class RedisStream(Connector):
    """A source of the `(id, fields)` entries that `group` deals to `consumer`. It never ends.

    It first gives what an earlier run under this `consumer` name left pending, and then new
    entries. So keep a worker's name across restarts, and give no two live workers the same one.
    An entry is acknowledged with `XACK` once it is done, and so is processed at least once. Into
    a sink that commits, it is written exactly once.

    `client` is a `redis.asyncio` client, which stays open. A group that does not exist is
    created at the start of the stream. A read takes at most `page_size` entries.

    >>> import os
    >>> from redis.asyncio import Redis
    >>> async def main():
    ...     async with Redis.from_url(os.environ["REDIS_URL"], decode_responses=True) as client:
    ...         await client.xadd("orders", {"item": "tea"}, id="1-1")
    ...         orders = Dataset.from_source(RedisStream(client, "orders", "billing", "worker-1"))
    ...         return await orders.take(1).collect()
    >>> asyncio.run(main())
    [('1-1', {'item': 'tea'})]
    """

    def __init__(
        self,
        client: "Redis | RedisCluster",
        stream: str | bytes,
        group: str | bytes,
        consumer: str | bytes,
        *,
        page_size: int = 250,
    ) -> None:
        redis = require("redis.asyncio", extra="redis", feature="RedisStream")
        if not isinstance(client, redis.Redis | redis.RedisCluster):
            kind = f"{type(client).__module__}.{type(client).__name__}"
            raise TypeError(f"client must be a redis.asyncio.Redis, not a {kind}")
        for name, value in [("stream", stream), ("group", group), ("consumer", consumer)]:
            if not isinstance(value, str | bytes):
                raise TypeError(f"{name} must be a str or bytes, not {value!r}")
        self._client: Any = client
        self._refusal = redis.ResponseError
        self._stream, self._group, self._consumer = stream, group, consumer
        self._page_size = checks.integer("page_size", page_size, least=1)
        # The client would take a wait as long as its timeout for a dead connection.
        timeout = self._client.get_connection_kwargs().get("socket_timeout") or 2 * IDLE_WAIT
        self._wait_ms = max(1, int(1000 * min(IDLE_WAIT, timeout / 2)))
        self._forget()

    def _forget(self) -> None:
        self._last = _START
        self._caught_up = False  # Whether all that is pending for this consumer has been given.
        self._unacked: set[str] = set()
        # While a resumed run catches up: the ids that its checkpoint covers, and those of them
        # that have not turned up, as they were acknowledged after the state was taken.
        self._covered: frozenset[str] = frozenset()
        self._not_pending: set[str] = set()

    def __repr__(self) -> str:
        return f"RedisStream({self._stream!r}, {self._group!r}, {self._consumer!r})"

    async def read(self) -> list[Entry]:
        """The next entries, or none if the stream is idle. A failed read may be tried again."""
        try:
            page = await self._next_page()
        except self._refusal as error:
            # UNBLOCKED: the stream was deleted during the wait, and its groups with it.
            if not str(error).startswith(("NOGROUP", "UNBLOCKED")):
                raise
            await self._create_group()
            return []
        if not page:
            return []
        entries = page
        if self._covered:
            entries = [entry for entry in page if _text(entry[0]) not in self._covered]
            self._not_pending -= _ids(page)
        entries = await self._without_deleted(entries)
        # There is no await from here on, so the state never runs ahead of what was returned.
        self._last = _parse(page[-1][0])
        self._unacked |= _ids(entries)
        return entries

    async def ack(self, messages: list[Entry]) -> None:
        """Take these entries off the group's pending list."""
        if ids := _ids(messages):
            await self._client.xack(self._stream, self._group, *ids)
            self._unacked -= ids

    def state_dict(self) -> dict[str, Any]:
        """The entries that Redis would deliver again, although a checkpoint holds them."""
        # Not just the last id: an older entry can become ours at any time, with XCLAIM.
        return {"name": self._name(), "unacked": " ".join(self._unacked)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint, without the entries that it covers."""
        if state["name"] != self._name():  # Here, its ids would acknowledge other entries.
            stream, group = (name.decode(errors="replace") for name in state["name"])
            raise CheckpointError(
                f"{self!r} cannot resume a run of the stream {stream!r} and the group {group!r}. "
                "Give each its own checkpoint, or its own job=."
            )
        self._covered = frozenset(state["unacked"].split())
        self._unacked, self._not_pending = set(self._covered), set(self._covered)

    async def _open(self) -> None:
        self._forget()

    def _name(self) -> list[bytes]:
        return [n.encode() if isinstance(n, str) else n for n in (self._stream, self._group)]

    async def _next_page(self) -> list[Entry]:
        if not self._caught_up:
            if pending := await self._fetch("{}-{}".format(*self._last)):
                return pending
            self._unacked -= self._not_pending
            self._caught_up, self._covered, self._not_pending = True, frozenset(), set()
        page = await self._fetch(">", block=self._wait_ms)
        # If a reply is lost with its connection, Redis has still dealt those entries to us, and
        # the client may ask again without a word. They would be pending until the next restart.
        if await self._missed_any_before(page):
            self._caught_up = False
            return []
        return page

    async def _fetch(self, after: str, block: int | None = None) -> list[Entry]:
        reply = await self._client.xreadgroup(
            self._group, self._consumer, {self._stream: after}, self._page_size, block
        )
        return _entries_in(reply)

    async def _missed_any_before(self, page: list[Entry]) -> bool:
        time, sequence = self._last
        following = f"{time + 1}-0" if sequence == 2**64 - 1 else f"{time}-{sequence + 1}"
        pending = await self._client.xpending_range(
            self._stream, self._group, following, "+", 1, self._consumer
        )
        if not pending:
            return False
        return not page or _parse(pending[0]["message_id"]) < _parse(page[0][0])

    async def _without_deleted(self, page: list[Entry]) -> list[Entry]:
        """An entry that was trimmed or deleted while it was pending comes with no fields."""
        if deleted := [id for id, fields in page if not fields]:
            await self._client.xack(self._stream, self._group, *deleted)
            logger.warning(
                "%r: %d pending entries were deleted before they were done. "
                "Trim the stream less, or not past its oldest pending entry.",
                self,
                len(deleted),
            )
            return [entry for entry in page if entry[1]]
        return page

    async def _create_group(self) -> None:
        self._last = _START
        try:
            await self._client.xgroup_create(self._stream, self._group, "0", mkstream=True)
        except self._refusal as error:
            if not str(error).startswith("BUSYGROUP"):  # Another worker was quicker.
                raise


def _text(id: str | bytes) -> str:
    return id.decode() if isinstance(id, bytes) else id


def _ids(entries: list[Entry]) -> set[str]:
    return {_text(entry[0]) for entry in entries}


def _parse(id: str | bytes) -> EntryId:
    time, sequence = _text(id).split("-")
    return int(time), int(sequence)


def _entries_in(reply: Any) -> list[Entry]:
    """The reply has one of three shapes, by the client's `protocol` and `legacy_responses`."""
    if not reply:
        return []
    entries: list[Any] = next(iter(reply.values())) if isinstance(reply, dict) else reply[0][1]
    return entries[0] if entries and isinstance(entries[0], list) else entries
