"""Cuts a table's messages and state by key, and joins the shards' answers."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.elements.arrays import Array, Shape
from ops.elements.convert import as_array, as_objects
from ops.state.lookup_table import LookupTable
from ops.state.store import State

Plan = tuple[dict[int, tuple[Any, ...]], Callable[[list[Any]], Any]]
"""The arguments for each shard that is concerned, and what makes one result of their answers."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Shards:
    """Has a method for each of the table's, with the same parameters.

    It checks the arguments as a table does. So an invalid message reaches no shard.
    """

    def __init__(self, empty: LookupTable, count: int) -> None:
        self._store = empty._store
        self._count = count

    def find(self, keys: Any, default_value: Any = None) -> Plan:
        store, (flat, shape) = self._store, self._parse(keys)
        if default_value is None:
            return self._by_key(flat, shape)
        if store.value_type is object and getattr(default_value, "dtype", None) != "O":
            default_value = as_objects(default_value, store.value_shape, "default_value")
        defaults = store.parse_default(default_value, shape)
        return self._by_key(flat, shape, np.broadcast_to(defaults, (len(flat), *store.value_shape)))

    def contains(self, keys: Any) -> Plan:
        return self._by_key(*self._parse(keys))

    remove = contains

    def insert(self, keys: Any, values: Any) -> Plan:
        flat, shape = self._parse(keys)
        return self._by_key(flat, shape, self._store.parse_values(values, shape, "values"))

    find_or_insert = insert

    def import_(self, keys: Any, values: Any) -> Plan:
        flat, shape = self._parse(keys)
        rows = self._store.parse_values(values, shape, "values")
        return {i: (flat[at], rows[at]) for i, at in enumerate(self._places(flat))}, _first

    def accumulate(self, keys: Any, deltas: Any) -> Plan:
        store = self._store
        if store.default.dtype.kind not in "iufc":
            return {0: (keys, deltas)}, _first  # It refuses.
        flat, shape = self._parse(keys)
        deltas = as_array(deltas, store.value_type, "deltas")
        if deltas.ndim:
            return self._by_key(flat, shape, store.parse_values(deltas, shape, "deltas"))
        return _with(self._by_key(flat, shape), deltas)

    def find_or_load(self, keys: Any, loader: Any) -> Plan:
        return _with(self._by_key(*self._parse(keys)), loader)

    def size(self) -> Plan:
        return self._to_all(sum)

    def clear(self) -> Plan:
        return self._to_all(_first)

    def export(self) -> Plan:
        return self._to_all(lambda parts: tuple(map(np.concatenate, zip(*parts, strict=True))))

    def split_state(self, state: State) -> list[State]:
        """The state of each shard. Each gets an equal share of `max_size`."""
        parts = []
        for shard, at in enumerate(self._places(self._parse(state["keys"])[0])):
            part = state | {"keys": state["keys"][at], "values": state["values"][at]}
            if state["max_size"] is not None:
                part["max_size"] = len(range(shard, state["max_size"], self._count))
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
            state[order] = np.concatenate(
                [p[order] + at for p, at in zip(parts, starts, strict=True)]
            )
        if "by_use" in state:  # Shards share no clock of use, so they take turns.
            ranks = np.concatenate([np.arange(-len(part["by_use"]), 0) for part in parts])
            state["by_use"] = state["by_use"][np.argsort(ranks, kind="stable")]
        if "ages" in state:
            oldest_first = np.argsort(-state["ages"], kind="stable")
            state |= {name: state[name][oldest_first] for name in ("ages", "by_write")}
        return state

    def _parse(self, keys: Any) -> tuple[Array, Shape]:
        flat, shape = self._store.arrays.index.parse(keys, "keys")
        if isinstance(flat, list):
            return np.fromiter(flat, object, len(flat)), shape
        return flat.astype(self._store.key_type), shape

    def _places(self, flat: Array) -> list[Array]:
        """For each shard, the positions of its keys. The hash is the same in every process."""
        if flat.dtype == object:
            text = self._store.key_type is str
            encoded = (key.encode("utf-8", "surrogatepass") for key in flat) if text else flat
            hashes = np.fromiter(map(zlib.crc32, encoded), np.uint64, len(flat))
        else:
            # Not the index's own mix, or each shard's keys would crowd into a part of its slots.
            hashes = flat.astype(np.uint64) * _GOLDEN
            hashes = (hashes ^ (hashes >> np.uint64(29))) * _GOLDEN >> np.uint64(32)
        owners = hashes % np.uint64(self._count)
        return [np.flatnonzero(owners == shard) for shard in range(self._count)]

    def _by_key(self, flat: Array, shape: Shape, *columns: Array) -> Plan:
        everywhere = self._places(flat)
        places = {shard: at for shard, at in enumerate(everywhere) if len(at)} or {0: everywhere[0]}

        def join(answers: list[Any]) -> Any:
            if answers[0] is None:
                return None
            result = np.empty((len(flat), *answers[0].shape[1:]), answers[0].dtype)
            for at, answer in zip(places.values(), answers, strict=True):
                result[at] = answer
            return result.reshape(shape + result.shape[1:]) if shape else result[0]

        return {i: tuple(each[at] for each in (flat, *columns)) for i, at in places.items()}, join

    def _to_all(self, join: Callable[[list[Any]], Any]) -> Plan:
        return dict.fromkeys(range(self._count), ()), join


def _with(plan: Plan, argument: object) -> Plan:
    messages, join = plan
    return {shard: (*args, argument) for shard, args in messages.items()}, join


def _first(answers: list[Any]) -> Any:
    return answers[0]
