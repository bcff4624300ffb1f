"""The contents of a lookup table, and its messages. Each checks everything before it writes."""

import time
from math import inf, prod
from typing import Any

import numpy as np

from ops.elements.arrays import Array, Rows, Shape, put_rows, resized, take_rows
from ops.elements.convert import ElementType, as_array, as_objects, type_name
from ops.state import scatter
from ops.state.actor import State, check_same
from ops.state.costs import BYTE, OBJECT, measure
from ops.state.table import Table

Positions = dict[Any, list[int]]

_WRITE = 250
_TOUCH = 40


class TableStore:
    """A `Table`, behind the checks on arguments and the rules of `max_size` and `ttl`."""

    def __init__(
        self,
        key_type: ElementType,
        value_type: ElementType,
        default: Any,
        max_size: int | None,
        ttl: float | None,
    ) -> None:
        self.key_type = key_type
        self.value_type = value_type
        self.max_size = max_size
        self.ttl = ttl
        self.frozen = False
        self.now = -inf
        """The latest time that a sender has read from its clock."""
        self.hits = self.misses = 0
        if value_type is object:
            shape = default.shape if isinstance(default, np.ndarray) else ()
            self._default = as_objects(default, shape, "default_value").copy()
        else:
            self._default = as_array(default, value_type, "default_value").copy()
        self.value_shape: Shape = self._default.shape
        per_element = OBJECT if self._default.dtype.hasobject else self._default.itemsize * BYTE
        self._row_cost = self._default.size * per_element
        self._table = self._empty()

    def find_cost(self, keys: Any, *_: Any) -> float:
        table = self._table
        if type(keys) is table.index.scalar and not table.orders:
            return self._row_cost
        count, cost = measure(keys)
        if table.by_use is not None:
            cost += count * _TOUCH if table.by_use.has_room(count, 0) else self.whole_cost()
        return cost + count * (table.index.nanoseconds + self._row_cost) + self.expiry_cost()

    def write_cost(self, keys: Any, values: Any = None, *_: Any) -> float:
        count, cost = measure(keys)
        if values is not None and not self._table.has_room(count):
            cost += self.whole_cost()
        each = _WRITE * (1 + len(self._table.orders)) + self._row_cost
        return cost + measure(values)[1] + count * each + self.expiry_cost()

    def missing_cost(self, keys: Any, counted: bool) -> float:
        return self.find_cost(keys) + measure(keys)[0] * _WRITE

    def expiry_cost(self) -> float:
        return self._expired_entries() * (_WRITE + self._row_cost)

    def whole_cost(self, *args: Any) -> float:
        cost = len(self._table.index) * (100 + self._row_cost)
        return cost + self.write_cost(*args) if args else cost

    def size(self) -> int:
        return len(self._current().index)

    def find(self, keys: Any, default: Any) -> Any:
        table = self._table if self.ttl is None else self._current()
        index = table.index
        if type(keys) is not int and isinstance(keys, np.integer) and index.scalar is int:
            keys = int(keys)
        if type(keys) is index.scalar and default is None:
            if row := index.find_one(keys):
                self.hits += 1
                if table.by_use is not None:
                    table.by_use.reserve(1, row)
                    table.by_use.touch_one(row)
            else:
                self.misses += 1
            return table.values[row].copy() if self.value_shape else table.values[row]
        flat, shape = index.parse(keys, "keys")
        if default is not None:
            default = self._defaults(default, shape)
        rows = index.find(flat)
        values = self._fetch(rows)
        self._count(len(rows), int(np.count_nonzero(rows)))
        if default is not None:
            absent = rows == 0
            values[absent] = default if default.shape == self.value_shape else default[absent]
        return self.shaped(values, shape)

    def find_missing(self, keys: Any, counted: bool) -> tuple[Array, Shape, Positions]:
        """Flat values, the shape of the keys, and the positions of each key that is absent."""
        index = self._current().index
        flat, shape = index.parse(keys, "keys")
        rows = index.find(flat)
        absent = (rows == 0).nonzero()[0].tolist()
        if counted:
            self._count(len(rows), len(rows) - len(absent))
        missing: Positions = {}
        for position in absent:
            missing.setdefault(index.plain(flat[position]), []).append(position)
        return self._fetch(rows), shape, missing

    def contains(self, keys: Any) -> Any:
        index = self._current().index
        if type(keys) is index.scalar:
            return np.bool_(index.find_one(keys))
        flat, shape = index.parse(keys, "keys")
        return (index.find(flat) != 0).reshape(shape)[()]

    def insert(self, keys: Any, values: Any) -> None:
        table = self._current()
        if type(keys) is not table.index.scalar:
            return self._insert(table, keys, values)
        value = self._rows_of(values, (), "values")
        row = table.add_one(keys)
        table.values[row : row + 1] = value
        for order in table.orders:
            order.touch_one(row, self.now)
        return self._evict(table)

    def find_or_insert(self, keys: Any, values: Any, counted: bool = True) -> Any:
        table = self._current()
        flat, shape = table.index.parse(keys, "keys")
        values = self._rows_of(values, shape, "values")
        before = len(table.index)
        rows = table.add(flat)
        new = (rows > before).nonzero()[0]
        last_to_first = new[::-1].copy()
        put_rows(table.values, rows[last_to_first], take_rows(values, last_to_first))
        if counted:
            self._count(len(rows), len(rows) - (len(table.index) - before))
        found = take_rows(table.values, rows)
        self._settle(table, used=rows, written=np.arange(before, len(table.index)) + 1)
        return self.shaped(found, shape)

    def accumulate(self, keys: Any, deltas: Any) -> None:
        if self._default.dtype.kind not in "iufc":
            raise TypeError(f"accumulate needs numbers, not {type_name(self.value_type)} values")
        table = self._current()
        flat, shape = table.index.parse(keys, "keys")
        deltas = as_array(deltas, self.value_type, "deltas")
        width = self._default.size
        if deltas.ndim:
            deltas = self._rows_of(deltas, shape, "deltas").reshape(len(flat), width)
        before = len(table.index)
        rows = table.add(flat)
        table.values[before + 1 : len(table.index) + 1] = self._default
        scatter.combine(np.add, table.values.reshape(len(table.values), width), rows, deltas)
        self._settle(table, used=rows, written=rows)

    def remove(self, keys: Any) -> None:
        table = self._current()
        rows = table.index.find(table.index.parse(keys, "keys")[0])
        table.remove(rows[rows != 0])

    def clear(self) -> None:
        self._table = self._empty()

    def export(self) -> tuple[Array, Array]:
        table = self._current()
        count = len(table.index)
        return table.index.keys(np.arange(1, count + 1)), resized(table.values[1:], count, count)

    def import_(self, keys: Any, values: Any) -> None:
        table = self._empty()
        self._insert(table, keys, values)
        self._table = table

    def freeze(self, keys: Any, values: Any) -> None:
        """Refuse writes from now on, having checked that no key was given two values."""
        index = self._table.index
        flat, shape = index.parse(keys, "keys")
        if len(flat) > len(index):
            given = np.ascontiguousarray(self._rows_of(values, shape, "values"))
            kept = take_rows(self._table.values, index.find(flat))
            differs = (given != kept) & ((given == given) | (kept == kept))  # NaN is NaN.
            if differs.any():
                key = index.plain(flat[differs.nonzero()[0][0]])
                raise ValueError(f"the key {key!r} is given twice, with different values")
        self.frozen = True

    def export_state(self) -> State:
        keys, values = self.export()
        state = {
            "key_dtype": type_name(self.key_type),
            "value_dtype": type_name(self.value_type),
            "value_shape": self.value_shape,
            "default_value": self._default.copy(),
            "max_size": self.max_size,
            "ttl": self.ttl,
            "frozen": self.frozen,
            "keys": keys,
            "values": values,
        }
        if self._table.by_use is not None:
            state["by_use"] = self._table.by_use.entries()[0] - 1
        if self._table.by_write is not None:
            rows, times = self._table.by_write.entries()
            # A loop's clock means nothing to another process. The calendar does.
            state |= {"by_write": rows - 1, "ages": self.now - times, "saved_at": time.time()}
        return state

    def check_state(self, state: State) -> None:
        check_same(
            state,
            key_dtype=type_name(self.key_type),
            value_dtype=type_name(self.value_type),
            value_shape=self.value_shape,
        )

    def import_state(self, state: State) -> None:
        table = self._empty()
        rows = table.add(table.index.parse(state["keys"], "keys")[0])
        put_rows(table.values, rows, state["values"])
        if table.by_use is not None:
            table.by_use.touch(rows[state.get("by_use", ...)])
        if table.by_write is not None:
            ages = 0.0
            if "ages" in state:
                ages = state["ages"] + max(0.0, time.time() - state["saved_at"])
            table.by_write.touch(rows[state.get("by_write", ...)], self.now - ages)
        self._evict(table)
        self._table = table

    def shaped(self, values: Array, key_shape: Shape) -> Any:
        """Rows of values, in the shape of their keys."""
        return values.reshape(key_shape + self.value_shape) if key_shape else values[0]

    def _empty(self) -> Table:
        return Table(
            self.key_type, self._default, by_use=bool(self.max_size), by_write=bool(self.ttl)
        )

    def _expired_entries(self) -> int:
        if self.ttl is None or self._table.by_write is None:
            return 0
        return self._table.by_write.entries_until(self.now - self.ttl)

    def _current(self) -> Table:
        """The table, rid of what has expired."""
        table = self._table
        if table.by_write is not None and (entries := self._expired_entries()):
            table.remove(table.by_write.pop(entries))
        return table

    def _count(self, keys: int, hits: int) -> None:
        self.hits += hits
        self.misses += keys - hits

    def _fetch(self, rows: Rows) -> Array:
        if (by_use := self._table.by_use) is not None:
            by_use.reserve(len(rows), 0)
            by_use.touch(rows)
        return take_rows(self._table.values, rows)

    def _insert(self, table: Table, keys: Any, values: Any) -> None:
        flat, shape = table.index.parse(keys, "keys")
        values = self._rows_of(values, shape, "values")
        rows = table.add(flat)
        put_rows(table.values, rows, values)
        self._settle(table, used=rows, written=rows)

    def _settle(self, table: Table, *, used: Rows, written: Rows) -> None:
        if table.by_write is not None:
            table.by_write.touch(written, self.now)
        if table.by_use is not None:
            table.by_use.touch(used)
            self._evict(table)

    def _evict(self, table: Table) -> None:
        if table.by_use is not None and self.max_size and len(table.index) > self.max_size:
            table.remove(table.by_use.oldest(len(table.index) - self.max_size))

    def _rows_of(self, values: Any, key_shape: Shape, what: str) -> Array:
        """One row for each key."""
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

    def _defaults(self, default: Any, key_shape: Shape) -> Array:
        """One value for all keys, or one row for each."""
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
