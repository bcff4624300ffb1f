"""The lookup table actor.

Pickles from earlier releases name this module and `LookupTable._restored`, and plain
`pickle.loads` must go on opening them. So neither may be moved or renamed.
"""

import numbers
import operator
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from functools import cached_property
from math import inf
from typing import Any, Self, TypeVar

from numpy.typing import ArrayLike, DTypeLike

from ops.elements.arrays import Array
from ops.elements.convert import infer_type
from ops.runtime.compat import running_loop
from ops.state.actor import Actor, BlockingActor, LookupStats, blocking
from ops.state.mailbox import NOT_SENT, Cost
from ops.state.pending_loads import Loaded, PendingLoads
from ops.state.store import State
from ops.state.table_store import PartialResult, TableStore

T = TypeVar("T")
Loader = Callable[[list[Any]], Mapping[Any, Any] | Awaitable[Mapping[Any, Any]]]


class LookupTable(Actor[TableStore]):
    """A hash table that tasks, threads and event loops share, with whole batches as arguments.

    Keys are integers of `key_dtype`, `str` or `bytes`, in arrays of any rank. Values are numbers,
    bool, `str`, `bytes` or any `object`, and have the shape of `default_value`. Each call is
    applied whole or, if it raises, not at all.

    `max_size` evicts the keys that were least recently found or written. `ttl` removes a key
    that many seconds after its last write, by the clock of the caller's event loop.

    >>> table = LookupTable(str, "int32", -1)
    >>> asyncio.run(table.insert(["a", "b"], [1, 2]))
    >>> table.sync.find(["b", "c"])
    array([ 2, -1], dtype=int32)
    """

    __module__ = "pipeline"  # So that pickles name no internal module.
    _kind = "LookupTable"

    def __init__(
        self,
        key_dtype: DTypeLike,
        value_dtype: DTypeLike,
        default_value: Any,
        *,
        max_size: int | None = None,
        ttl: float | timedelta | None = None,
        name: str | None = None,
    ) -> None:
        if max_size is not None and (max_size := operator.index(max_size)) < 1:
            raise ValueError(f"max_size must be at least 1, or None for no limit, got {max_size}")
        ttl = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
        if ttl is not None and not 0 < ttl < inf:
            raise ValueError(f"ttl must be a positive number of seconds, or None, got {ttl}")
        ttl = None if ttl is None else float(ttl)
        super().__init__(TableStore((key_dtype, value_dtype), default_value, max_size, ttl), name)
        self._loads = PendingLoads(self._store.leases)

    @classmethod
    def from_arrays(
        cls, keys: ArrayLike, values: Any, default_value: Any, *, frozen: bool = False
    ) -> Self:
        """A table of these entries, with their types. This call blocks.

        A `frozen` table refuses every write, and a key that is given two different values.
        It can be pickled, and so be sent to other processes.

        >>> codes = LookupTable.from_arrays(["no", "yes"], [0, 1], -1, frozen=True)
        >>> codes.sync.find(["yes", "maybe"])
        array([ 1, -1])
        """
        table = cls(infer_type(keys, "keys"), infer_type(values, "values"), default_value)
        table._store.insert(keys, values)
        if frozen:
            table._store.freeze(keys, values)
        return table

    @cached_property
    def sync(self) -> "BlockingTable":
        """The same methods as blocking calls, for any thread."""
        return BlockingTable(self)

    async def find(self, keys: ArrayLike, default_value: Any = None) -> Any:
        """A copy of the values of `keys`, with shape `keys.shape + value_shape`.

        An absent key gives `default_value`, which is one value or one for each key, or else the
        table's own default. A scalar key gives one value.
        """
        store = self._store
        if type(keys) is store.tiny_find_type and default_value is None:
            value = self._client.try_read(store.find_one, keys)
            if value is not NOT_SENT:
                return value
        if store.ttl is not None:  # This is `_read`, written out to spare one key two calls.
            self._read_clock()
        if default_value is not None and store.value_type is object:
            default_value = store.box_default(default_value)
        return await self._client.read(store.find_cost, store.find, keys, default_value)

    async def contains(self, keys: ArrayLike) -> Any:
        """Whether each key is present. For `max_size`, this is no use of the key."""
        return await self._read(self._store.find_cost, self._store.contains, keys)

    async def size(self) -> int:
        """The number of keys."""
        return await self._read(self._store.expiry_cost, self._store.size)

    async def insert(self, keys: ArrayLike, values: Any) -> None:
        """Set the values of `keys`, bit for bit. Of duplicates, the last wins.

        `values` has shape `keys.shape + value_shape`.
        """
        store = self._store
        await self._write(store.write_cost, store.insert, keys, store.box_values(keys, values))

    async def remove(self, keys: ArrayLike) -> None:
        """Remove those of `keys` that are present."""
        await self._write(self._store.write_cost, self._store.remove, keys)

    async def clear(self) -> None:
        """Remove every key, and give the memory back."""
        await self._write(self._store.whole_cost, self._store.clear)

    async def export(self) -> tuple[Array, Array]:
        """A copy of all keys and of their values, at one moment and in no promised order."""
        return await self._read(self._store.whole_cost, self._store.export)

    async def import_(self, keys: ArrayLike, values: Any) -> None:
        """Replace the contents. No caller sees the table empty or half filled."""
        store = self._store
        await self._write(store.whole_cost, store.import_, keys, store.box_values(keys, values))

    async def accumulate(self, keys: ArrayLike, deltas: ArrayLike) -> None:
        """Add to the values of `keys`. A new key starts from the default, and duplicates add up.

        `deltas` is a scalar or has shape `keys.shape + value_shape`.

        >>> counts = LookupTable(str, "int64", 0)
        >>> counts.sync.accumulate(["a", "b", "a"], 1)
        >>> counts.sync.find(["a", "b"])
        array([2, 1])
        """
        await self._write(self._store.write_cost, self._store.accumulate, keys, deltas)

    async def find_or_insert(self, keys: ArrayLike, values: Any) -> Any:
        """Insert the keys that are absent, and return what the table then holds for all.

        Of duplicates, and of callers that race, the first wins.

        >>> LookupTable(str, "int64", 0).sync.find_or_insert(["a", "a"], [1, 2])
        array([1, 1])
        """
        store = self._store
        values = store.box_values(keys, values)
        return await self._write(store.write_cost, store.find_or_insert, keys, values)

    async def find_or_load(self, keys: ArrayLike, loader: Loader) -> Any:
        """`find`, after `loader` has been asked for the keys that are absent.

        `loader` takes a list of distinct keys and returns a mapping. A key that it omits gets
        the default, and is not stored. It may be async; if it is not, it runs in a thread.

        A key is loaded once, however many callers wait for it, and the table serves others
        meanwhile. Tasks that miss at the same moment, with the same `loader`, share one call of
        it. A load goes on if its caller is cancelled. If it fails, every caller that waited gets
        the exception, and the next one tries again.

        Any write to a key, a removal too, wins over a load that began before it: that load does
        not store the key, and no later caller waits for it.

        >>> lengths = LookupTable(str, "int64", -1)
        >>> lengths.sync.find_or_load(["ab", "c"], lambda keys: {key: len(key) for key in keys})
        array([2, 1])
        """
        if not callable(loader):
            raise TypeError(f"loader must be a function of a list of keys, got {loader!r}")
        self._check_writable()
        values, shape, missing = await self._find_missing(keys, counted=True)
        for loaded, found in await self._loads.get(missing, loader, self._load, self._client):
            targets = [position for key in found for position in missing[key]]
            sources = [loaded.rows[key] for key in found for _ in missing[key]]
            values[targets] = loaded.values[sources]
        return self._store.shaped(values, shape)

    def stats(self) -> LookupStats:
        """Counters as they stand now. This never waits, and is no message itself.

        >>> table = LookupTable.from_arrays([1], [1.0], 0.0)
        >>> _ = table.sync.find([1, 2, 3])
        >>> table.stats()
        LookupStats(messages=1, backlog=0, hits=1, misses=2)
        """
        mailbox, store = self._mailbox, self._store
        return LookupStats(mailbox.messages, mailbox.backlog, store.hits, store.misses)

    async def _find_missing(self, keys: Any, *, counted: bool) -> PartialResult:
        return await self._read(self._store.missing_cost, self._store.find_missing, keys, counted)

    async def _load(self, loader: Loader, keys: list[Any], load: object) -> Loaded:
        """Ask `loader` for those of the distinct `keys` that are absent, and store its answer."""
        # Another load may have finished since the caller missed these keys.
        values, _, missing = await self._find_missing(keys, counted=False)
        if missing:
            mapping = await self._client.run(loader, list(missing))
            if not isinstance(mapping, Mapping):
                raise TypeError(
                    f"loader must return a dict of keys and values, got {type(mapping).__name__}"
                )
            found = [key for key in missing if key in mapping]
            if mapping and not found:
                _check_key_type(next(iter(mapping)), next(iter(missing)))
            store = self._store
            given = store.box_values(found, [mapping[key] for key in found])
            stored = await self._write(store.write_cost, store.store_loaded, found, given, load)
            values[[missing[key][0] for key in found]] = stored
        return Loaded({key: row for row, key in enumerate(keys)}, values)

    def _read(self, cost: Cost, apply: Callable[..., T], *args: Any) -> Awaitable[T]:
        self._read_clock()
        return self._client.read(cost, apply, *args)

    def _write(self, cost: Cost, apply: Callable[..., T], *args: Any) -> Awaitable[T]:
        self._check_writable()
        self._read_clock()
        return self._client.write(cost, apply, *args)

    def _read_clock(self) -> None:
        """Tell the store the time, before a message is sent.

        The message may be applied in another thread, which cannot find the caller's loop.
        """
        if self._store.ttl is not None:
            loop = running_loop()
            now = time.monotonic() if loop is None else loop.time()
            self._store.now = max(self._store.now, now)

    def _check_writable(self) -> None:
        if self._store.frozen:
            raise TypeError(f"{self!r} is frozen. Build it without frozen=True to write to it.")

    async def _export_state(self) -> State:
        self._read_clock()
        return await super()._export_state()

    async def _import_state(self, state: Any) -> None:
        self._read_clock()
        await super()._import_state(state)

    @classmethod
    def _empty_like(cls, state: State) -> Self:
        settings = {name: state[name] for name in ("max_size", "ttl", "name")}
        table = cls(state["key_dtype"], state["value_dtype"], state["default_value"], **settings)
        table._store.frozen = state["frozen"]
        table._read_clock()
        return table


class BlockingTable(BlockingActor[LookupStats]):
    """What `LookupTable.sync` is."""

    find = blocking(LookupTable.find)
    contains = blocking(LookupTable.contains)
    size = blocking(LookupTable.size)
    insert = blocking(LookupTable.insert)
    remove = blocking(LookupTable.remove)
    clear = blocking(LookupTable.clear)
    export = blocking(LookupTable.export)
    import_ = blocking(LookupTable.import_)
    accumulate = blocking(LookupTable.accumulate)
    find_or_insert = blocking(LookupTable.find_or_insert)
    find_or_load = blocking(LookupTable.find_or_load)


# doctest skips a class whose `__module__` is another, unless it is listed here.
__test__ = {"LookupTable": LookupTable}


def _check_key_type(given: object, asked: object) -> None:
    """Keys of another type, such as a database's UUIDs for text, would all seem to be absent."""
    if not isinstance(given, numbers.Integral if isinstance(asked, int) else type(asked)):
        raise TypeError(
            f"loader returned keys of type {type(given).__name__}, but was asked for "
            f"{type(asked).__name__}. Convert them, so that they equal the keys that it is given."
        )
