"""The contents of a lookup table, and its messages."""

import time
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from ops.elements.arrays import Array, Rows, Shape, put_rows, resized, take_rows
from ops.elements.convert import as_array, as_objects, element_type, shape_of, type_name
from ops.state import scatter
from ops.state.costs import BYTE_COST, OBJECT_COST, measure
from ops.state.store import State, Store
from ops.state.table_arrays import TableArrays

# Nanoseconds for each key.
_WRITE_COST = 250
_TOUCH_COST = 40

_TINY_COST = 10_000
"""The cost up to which a message is not worth estimating."""


class PartialResult(NamedTuple):
    """What the table has of some keys, before the rest are loaded."""

    values: Array
    """One row for each key, flat. It holds the default where the key is missing."""
    key_shape: Shape
    missing: dict[Any, list[int]]
    """The positions in `values` of each key that is absent."""


class TableStore(Store):
    """Checks the arguments of a table's messages, and enforces `max_size` and `ttl`.

    No timer removes expired keys. Instead, a message calls `_expire` before it looks at any key.
    """

    def __init__(
        self, dtypes: tuple[Any, Any], default: Any, max_size: int | None, ttl: float | None
    ) -> None:
        self.key_type, self.value_type = key_type, value_type = tuple(map(element_type, dtypes))
        self.max_size = max_size
        self.ttl = ttl
        self.reads_mutate = max_size is not None or ttl is not None
        self.now = -inf
        """The latest time that a sender has read from its clock."""
        self.hits = self.misses = 0
        self.leases: dict[Any, object] = {}
        """For each key that is being loaded, the load that may store it. A write ends a lease."""
        if value_type is object:
            shape = default.shape if isinstance(default, np.ndarray) else ()
            self.default = as_objects(default, shape, "default_value").copy()
        else:
            self.default = as_array(default, value_type, "default_value").copy()
        self.value_shape: Shape = self.default.shape
        names = {"key_dtype": type_name(key_type), "value_dtype": type_name(value_type)}
        self.layout = {**names, "value_shape": self.value_shape}
        each = OBJECT_COST if self.default.dtype.hasobject else self.default.itemsize * BYTE_COST
        self._row_cost = self.default.size * each
        self.arrays = self._empty()
        tiny = self._row_cost <= _TINY_COST and not self.reads_mutate
        self.tiny_find_type = self.arrays.index.scalar if tiny else None
        """The type of one key, if `find_one` is always tiny and needs no clock."""

    def find_cost(self, keys: Any, *_: Any) -> float:
        arrays = self.arrays
        if type(keys) is arrays.index.scalar and not arrays.logs:
            return self._row_cost
        count, cost = measure(keys)
        if arrays.by_use is not None:
            cost += count * _TOUCH_COST if arrays.by_use.has_room(count, 0) else self.whole_cost()
        return cost + count * (arrays.index.key_cost + self._row_cost) + self.expiry_cost()

    def write_cost(self, keys: Any, values: Any = None, *_: Any) -> float:
        count, cost = measure(keys)
        if values is not None and not self.arrays.has_room(count):  # The arrays may have to grow.
            cost += self.whole_cost()
        each = _WRITE_COST * (1 + len(self.arrays.logs) + bool(self.leases)) + self._row_cost
        return cost + measure(values)[1] + count * each + self.expiry_cost()

    def missing_cost(self, keys: Any, counted: bool) -> float:
        return self.find_cost(keys) + measure(keys)[0] * _WRITE_COST

    def expiry_cost(self) -> float:
        return self._expired_entries() * (_WRITE_COST + self._row_cost)

    def whole_cost(self, *args: Any) -> float:
        cost = len(self.arrays.index) * (100 + self._row_cost)
        return cost + self.write_cost(*args) if args else cost

    def size(self) -> int:
        return len(self._expire().index)

    def find(self, keys: Any, default: Any) -> Any:
        index = (self.arrays if self.ttl is None else self._expire()).index
        if type(keys) is not int and isinstance(keys, np.integer) and index.scalar is int:
            keys = int(keys)
        if type(keys) is index.scalar and default is None:
            return self.find_one(keys)
        flat, shape = index.parse(keys, "keys")
        if default is not None:
            default = self.parse_default(default, shape)
        rows = index.find(flat)
        values = self._take_and_touch(rows)
        self._count_hits(len(rows), int(np.count_nonzero(rows)))
        if default is not None:
            absent = rows == 0
            values[absent] = default if default.shape == self.value_shape else default[absent]
        return self.shaped(values, shape)

    def find_one(self, key: Any) -> Any:
        """`find`, for one key of the index's `scalar` type. It expires nothing."""
        arrays = self.arrays
        if row := arrays.index.find_one(key):
            self.hits += 1
            if arrays.by_use is not None:
                arrays.by_use.reserve(1, row)
                arrays.by_use.touch_one(row)
        else:
            self.misses += 1
        return arrays.values[row].copy() if self.value_shape else arrays.values[row]

    def find_missing(self, keys: Any, counted: bool) -> PartialResult:
        """Look `keys` up for `find_or_load`. Unless `counted`, hits and misses stay as they are."""
        index = self._expire().index
        flat, shape = index.parse(keys, "keys")
        rows = index.find(flat)
        absent = (rows == 0).nonzero()[0].tolist()
        if counted:
            self._count_hits(len(rows), len(rows) - len(absent))
        missing: dict[Any, list[int]] = {}
        for position in absent:
            missing.setdefault(index.to_scalar(flat[position]), []).append(position)
        return PartialResult(self._take_and_touch(rows), shape, missing)

    def contains(self, keys: Any) -> Any:
        index = self._expire().index
        if type(keys) is index.scalar:
            return np.bool_(index.find_one(keys))
        flat, shape = index.parse(keys, "keys")
        return (index.find(flat) != 0).reshape(shape)[()]

    def insert(self, keys: Any, values: Any) -> None:
        arrays = self._expire()
        if type(keys) is not arrays.index.scalar:
            return self._insert(arrays, keys, values)
        value = self.parse_values(values, (), "values")
        row = arrays.add_one(keys)
        if self.leases:
            self.leases.pop(keys, None)
        arrays.values[row : row + 1] = value
        for log in arrays.logs:
            log.touch_one(row, self.now)
        return self._evict(arrays)

    def store_loaded(self, keys: list[Any], values: Any, load: object) -> Array:
        """Insert those of the distinct `keys` for which `load` still has the lease.

        Return `values`, but with the table's own for each key that it has got meanwhile.
        """
        arrays = self._expire()
        flat, shape = arrays.index.parse(keys, "keys")
        values = self.parse_values(values, shape, "values")
        rows = arrays.index.find(flat)
        found = self._take_and_touch(rows)
        absent = (rows == 0).nonzero()[0]
        found[absent] = values[absent]
        leased = [at for at in absent.tolist() if self.leases.get(keys[at]) is load]
        self._insert(arrays, [keys[at] for at in leased], values[leased])
        return found

    def find_or_insert(self, keys: Any, values: Any) -> Any:
        arrays = self._expire()
        flat, shape = arrays.index.parse(keys, "keys")
        values = self.parse_values(values, shape, "values")
        self._end_leases(flat)
        before = len(arrays.index)
        rows = arrays.add(flat)
        # Of duplicates, `put_rows` keeps the last. Going backwards makes the first one win.
        last_to_first = (rows > before).nonzero()[0][::-1].copy()
        put_rows(arrays.values, rows[last_to_first], take_rows(values, last_to_first))
        self._count_hits(len(rows), len(rows) - (len(arrays.index) - before))
        found = take_rows(arrays.values, rows)
        self._record_access(arrays, used=rows, written=np.arange(before, len(arrays.index)) + 1)
        return self.shaped(found, shape)

    def accumulate(self, keys: Any, deltas: Any) -> None:
        if self.default.dtype.kind not in "iufc":
            raise TypeError(f"accumulate needs numbers, not {type_name(self.value_type)} values")
        arrays = self._expire()
        flat, shape = arrays.index.parse(keys, "keys")
        deltas = as_array(deltas, self.value_type, "deltas")
        width = self.default.size
        if deltas.ndim:
            deltas = self.parse_values(deltas, shape, "deltas").reshape(len(flat), width)
        self._end_leases(flat)
        before = len(arrays.index)
        rows = arrays.add(flat)
        arrays.values[before + 1 : len(arrays.index) + 1] = self.default
        scatter.combine(np.add, arrays.values.reshape(len(arrays.values), width), rows, deltas)
        self._record_access(arrays, used=rows, written=rows)

    def remove(self, keys: Any) -> None:
        arrays = self._expire()
        flat, _ = arrays.index.parse(keys, "keys")
        self._end_leases(flat)
        rows = arrays.index.find(flat)
        arrays.remove(rows[rows != 0])

    def clear(self) -> None:
        self._replace(self._empty())

    def export(self) -> tuple[Array, Array]:
        arrays = self._expire()
        count = len(arrays.index)
        return arrays.index.keys(np.arange(1, count + 1)), resized(arrays.values[1:], count, count)

    def import_(self, keys: Any, values: Any) -> None:
        arrays = self._empty()
        self._insert(arrays, keys, values)
        self._replace(arrays)

    def freeze(self, keys: Any, values: Any) -> None:
        """Refuse writes from now on, having checked that no key was given two values."""
        index = self.arrays.index
        flat, shape = index.parse(keys, "keys")
        if len(flat) > len(index):
            given = np.ascontiguousarray(self.parse_values(values, shape, "values"))
            kept = take_rows(self.arrays.values, index.find(flat))
            differs = (given != kept) & ((given == given) | (kept == kept))  # Two NaNs agree.
            if differs.any():
                key = index.to_scalar(flat[differs.nonzero()[0][0]])
                raise ValueError(f"the key {key!r} is given twice, with different values")
        self.frozen = True

    def export_state(self) -> State:
        keys, values = self.export()
        state: State = {"max_size": self.max_size, "ttl": self.ttl, "frozen": self.frozen}
        state |= {"default_value": self.default.copy(), "keys": keys, "values": values}
        # The two logs are saved as positions in `keys`, the oldest first.
        if self.arrays.by_use is not None:
            state["by_use"] = self.arrays.by_use.entries()[0] - 1
        if self.arrays.by_write is not None:
            rows, times = self.arrays.by_write.entries()
            # A loop's clock means nothing to another process, so save each key's age, and the
            # wall-clock time from which to go on counting it.
            state |= {"by_write": rows - 1, "ages": self.now - times, "saved_at": time.time()}
        return state

    def import_state(self, state: State) -> None:
        # The saved table may have had no `max_size` or `ttl`, and so no logs. Its keys then count
        # as written just now, in the order in which they are listed.
        arrays = self._empty()
        rows = arrays.add(arrays.index.parse(state["keys"], "keys")[0])
        put_rows(arrays.values, rows, state["values"])
        if arrays.by_use is not None:
            arrays.by_use.touch(rows[state.get("by_use", ...)])
        if arrays.by_write is not None:
            ages = 0.0
            if "ages" in state:
                ages = state["ages"] + max(0.0, time.time() - state["saved_at"])
            arrays.by_write.touch(rows[state.get("by_write", ...)], self.now - ages)
        self._evict(arrays)
        self._replace(arrays)

    def shaped(self, values: Array, key_shape: Shape) -> Any:
        """Rows of values, in the shape of their keys."""
        return values.reshape(key_shape + self.value_shape) if key_shape else values[0]

    def parse_values(self, values: Any, key_shape: Shape, what: str) -> Array:
        """Check array-like values, and return them with one row for each key."""
        shape = key_shape + self.value_shape
        if self.value_type is object:
            array = as_objects(values, shape, what)
        else:
            array = as_array(values, self.value_type, what)
        if array.shape != shape and not (array.shape == (0,) and key_shape == (0,)):
            raise ValueError(
                f"{what} must have shape {shape}, that of the keys and then that of one value, "
                f"got {array.shape}"
            )
        return array.reshape(prod(key_shape), *self.value_shape)

    def parse_default(self, default: Any, key_shape: Shape) -> Array:
        """Check `find`'s default, and return one value for all keys, or one row for each."""
        if self.value_type is not object:
            default = as_array(default, self.value_type, "default_value")
        array: Array = default
        if array.shape == self.value_shape:
            return array
        if array.shape != key_shape + self.value_shape:
            raise ValueError(
                f"default_value must have shape {self.value_shape}, or "
                f"{key_shape + self.value_shape} for one a key, got {array.shape}"
            )
        return array.reshape(prod(key_shape), *self.value_shape)

    def box_values(self, keys: Any, values: Any) -> Any:
        """For a table of objects, put `values` into an array before they are sent.

        A message that has to wait copies the lists in its arguments. A list that is itself a
        value must be stored as it is, and in an array it is safe from that.
        """
        if self.value_type is not object:
            return values
        return as_objects(values, shape_of(keys) + self.value_shape, "values")

    def box_default(self, default: Any) -> Array:
        """`box_values`, for `find`'s default. Only an array of objects gives one for each key."""
        if isinstance(default, np.ndarray) and default.dtype == object:
            return default
        return as_objects(default, self.value_shape, "default_value")

    def _empty(self) -> TableArrays:
        by_use, by_write = bool(self.max_size), bool(self.ttl)
        return TableArrays(self.key_type, self.default, by_use=by_use, by_write=by_write)

    def _replace(self, arrays: TableArrays) -> None:
        self.arrays = arrays
        self.leases.clear()

    def _end_leases(self, flat: Any) -> None:
        if self.leases:
            to_scalar = self.arrays.index.to_scalar
            for key in flat:
                self.leases.pop(to_scalar(key), None)

    def _expired_entries(self) -> int:
        if self.ttl is None or self.arrays.by_write is None:
            return 0
        return self.arrays.by_write.entries_until(self.now - self.ttl)

    def _expire(self) -> TableArrays:
        """Remove the keys whose `ttl` has passed, and return the arrays."""
        arrays = self.arrays
        if arrays.by_write is not None and (entries := self._expired_entries()):
            arrays.remove(arrays.by_write.pop(entries))
        return arrays

    def _count_hits(self, keys: int, hits: int) -> None:
        self.hits += hits
        self.misses += keys - hits

    def _take_and_touch(self, rows: Rows) -> Array:
        if (by_use := self.arrays.by_use) is not None:
            by_use.reserve(len(rows), 0)
            by_use.touch(rows)
        return take_rows(self.arrays.values, rows)

    def _insert(self, arrays: TableArrays, keys: Any, values: Any) -> None:
        flat, shape = arrays.index.parse(keys, "keys")
        values = self.parse_values(values, shape, "values")
        self._end_leases(flat)
        rows = arrays.add(flat)
        put_rows(arrays.values, rows, values)
        self._record_access(arrays, used=rows, written=rows)

    def _record_access(self, arrays: TableArrays, *, used: Rows, written: Rows) -> None:
        """End a write: log the rows that it used and wrote, and evict what exceeds `max_size`."""
        if arrays.by_write is not None:
            arrays.by_write.touch(written, self.now)
        if arrays.by_use is not None:
            arrays.by_use.touch(used)
            self._evict(arrays)

    def _evict(self, arrays: TableArrays) -> None:
        if arrays.by_use is not None and self.max_size and len(arrays.index) > self.max_size:
            arrays.remove(arrays.by_use.oldest(len(arrays.index) - self.max_size))
