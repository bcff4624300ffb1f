"""Splits the messages and the state of a hosted table by key, and joins the shards' answers."""

import zlib
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ops.elements.arrays import Array, Shape
from ops.elements.convert import as_array
from ops.state.lookup_table import LookupTable
from ops.state.store import State

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class Routing(NamedTuple):
    """How one call of a table's method is spread over its shards."""

    arguments: dict[int, tuple[Any, ...]]
    """The arguments of that method, for each shard that is concerned."""
    join: Callable[[list[Any]], Any] = itemgetter(0)
    """Makes one result of the shards' answers, which come in the order of `arguments`."""


class ShardRouter:
    """Has a method for each of the table's, with the same parameters, that returns a `Routing`.

    It checks the arguments with the store of an `empty` table of the same settings. So an invalid
    message raises the usual error and reaches no shard, where it could be applied in part.
    """

    def __init__(self, empty: LookupTable, count: int) -> None:
        self._store = empty._store
        self._count = count

    def find(self, keys: Any, default_value: Any = None) -> Routing:
        store, (flat, shape) = self._store, self._parse(keys)
        if default_value is None:
            return self._by_key(flat, shape)
        if store.value_type is object:
            default_value = store.box_default(default_value)
        defaults = store.parse_default(default_value, shape)
        return self._by_key(flat, shape, np.broadcast_to(defaults, (len(flat), *store.value_shape)))

    def contains(self, keys: Any) -> Routing:
        return self._by_key(*self._parse(keys))

    remove = contains

    def insert(self, keys: Any, values: Any) -> Routing:
        flat, shape = self._parse(keys)
        return self._by_key(flat, shape, self._store.parse_values(values, shape, "values"))

    find_or_insert = insert

    def import_(self, keys: Any, values: Any) -> Routing:
        flat, shape = self._parse(keys)
        rows = self._store.parse_values(values, shape, "values")
        # A shard that gets no key must be told too, since it has to drop what it holds.
        return Routing({i: (flat[at], rows[at]) for i, at in enumerate(self._partition(flat))})

    def accumulate(self, keys: Any, deltas: Any) -> Routing:
        store = self._store
        if store.default.dtype.kind not in "iufc":
            return Routing({0: (keys, deltas)})  # Let one shard raise the table's own error.
        flat, shape = self._parse(keys)
        deltas = as_array(deltas, store.value_type, "deltas")
        if deltas.ndim:
            return self._by_key(flat, shape, store.parse_values(deltas, shape, "deltas"))
        return self._by_key(flat, shape, shared=(deltas,))

    def find_or_load(self, keys: Any, loader: Any) -> Routing:
        return self._by_key(*self._parse(keys), shared=(loader,))

    def size(self) -> Routing:
        return self._to_all(sum)

    def clear(self) -> Routing:
        return self._to_all(itemgetter(0))

    def export(self) -> Routing:
        return self._to_all(lambda parts: tuple(map(np.concatenate, zip(*parts, strict=True))))

    def split_state(self, state: State) -> list[State]:
        """The state of each shard. Each gets an equal share of `max_size`."""
        parts = []
        for shard, at in enumerate(self._partition(self._parse(state["keys"])[0])):
            part = state | {"keys": state["keys"][at], "values": state["values"][at]}
            if state["max_size"] is not None:
                part["max_size"] = len(range(shard, state["max_size"], self._count))
            # The logs hold positions in the whole table's keys. Keep this shard's, renumbered.
            rows = np.full(len(state["keys"]), -1)
            rows[at] = np.arange(len(at))
            for order in {"by_use", "by_write"} & state.keys():
                ours = rows[state[order]] >= 0
                part[order] = rows[state[order]][ours]
                if order == "by_write":
                    part["ages"] = state["ages"][ours]
            parts.append(part)
        return parts

    def join_states(self, parts: list[State]) -> State:
        """The state of one whole table, which any number of shards can take on."""
        state: State = parts[0] | {"max_size": self._store.max_size}
        for name in {"keys", "values", "ages"} & state.keys():
            state[name] = np.concatenate([part[name] for part in parts])
        starts = np.cumsum([0] + [len(part["keys"]) for part in parts[:-1]])
        for order in {"by_use", "by_write"} & state.keys():
            logs = [part[order] + start for part, start in zip(parts, starts, strict=True)]
            state[order] = np.concatenate(logs)
        if "by_use" in state:
            # Nothing tells which of two shards used a key later, so interleave their logs,
            # aligned at the most recent end.
            ranks = np.concatenate([np.arange(-len(part["by_use"]), 0) for part in parts])
            state["by_use"] = state["by_use"][np.argsort(ranks, kind="stable")]
        if "ages" in state:
            oldest_first = np.argsort(-state["ages"], kind="stable")
            state |= {name: state[name][oldest_first] for name in ("ages", "by_write")}
        return state

    def _parse(self, keys: Any) -> tuple[Array, Shape]:
        """Check keys, and return them as a flat array of the table's key type, and their shape."""
        flat, shape = self._store.arrays.index.parse(keys, "keys")
        if isinstance(flat, list):
            return np.fromiter(flat, object, len(flat)), shape
        return flat.astype(self._store.key_type), shape

    def _partition(self, flat: Array) -> list[Array]:
        """For each shard, the positions of its keys. The hash is the same in every process."""
        if flat.dtype == object:
            text = self._store.key_type is str
            encoded = (key.encode("utf-8", "surrogatepass") for key in flat) if text else flat
            hashes = np.fromiter(map(zlib.crc32, encoded), np.uint64, len(flat))
        else:
            # Not the index's own mix, or each shard's keys would crowd into a part of its slots.
            hashes = flat.astype(np.uint64) * _GOLDEN_RATIO
            hashes = (hashes ^ (hashes >> np.uint64(29))) * _GOLDEN_RATIO >> np.uint64(32)
        owners = hashes % np.uint64(self._count)
        return [np.flatnonzero(owners == shard) for shard in range(self._count)]

    def _by_key(self, flat: Array, shape: Shape, *columns: Array, shared: Any = ()) -> Routing:
        """Give each shard its keys, its rows of `columns`, and then the `shared` arguments."""
        parts = self._partition(flat)
        # A call with no keys still goes to one shard, whose answer has the right type and shape.
        positions = {shard: at for shard, at in enumerate(parts) if len(at)} or {0: parts[0]}

        def join(answers: list[Any]) -> Any:
            if answers[0] is None:
                return None
            result = np.empty((len(flat), *answers[0].shape[1:]), answers[0].dtype)
            for at, answer in zip(positions.values(), answers, strict=True):
                result[at] = answer
            return result.reshape(shape + result.shape[1:]) if shape else result[0]

        rows = {i: [array[at] for array in (flat, *columns)] for i, at in positions.items()}
        return Routing({i: (*its_rows, *shared) for i, its_rows in rows.items()}, join)

    def _to_all(self, join: Callable[[list[Any]], Any]) -> Routing:
        return Routing(dict.fromkeys(range(self._count), ()), join)
