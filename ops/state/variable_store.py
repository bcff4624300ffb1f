"""The contents of a variable, and its messages."""

from math import prod
from typing import Any

import numpy as np

from ops.elements import PartialShape, fits_shape
from ops.elements.arrays import Array, Rows, Shape, with_room
from ops.elements.convert import as_numbers
from ops.errors import CheckpointError, UninitializedError
from ops.state import scatter
from ops.state.costs import BYTE_COST, measure
from ops.state.store import State, Store

_INDEX = np.dtype(np.intp)
_ARITHMETIC: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_UFUNCS = _ARITHMETIC | {"min": np.minimum, "max": np.maximum}
_UNDEFINED = {"b": (*_ARITHMETIC, "div"), "c": ("min", "max")}
"""The operations that a kind of dtype does not have."""


class VariableStore(Store):
    """An array, or none yet, with spare rows behind it so that `grow` seldom has to copy.

    Invariant: `_value` is the C-contiguous start of `_buffer`. Were it not contiguous,
    reshaping it would make a copy, and a scatter would be lost.
    """

    def __init__(self, dtype: np.dtype[Any], declared: PartialShape) -> None:
        self.dtype = dtype
        self.layout = {"dtype": dtype.name}
        self._declared = declared
        self._buffer: Array = np.empty(0, dtype)
        self._value: Array | None = None

    def whole_cost(self, argument: Any = None, *_: Any) -> float:
        size, cost = measure(argument)
        held = 0 if (value := self._value) is None else value.size
        return cost + max(size, held) * self.dtype.itemsize * BYTE_COST

    def rows_cost(self, indices: Any, updates: Any = None, operation: str = "") -> float:
        count, cost = measure(indices)
        shape = () if (value := self._value) is None else value.shape
        element = self.dtype.itemsize * BYTE_COST
        if self.dtype == np.float16 or (operation == "div" and self.dtype.kind != "f"):
            element = 30  # numpy has no vectorised loop for these.
        return cost + measure(updates)[1] + count * (20 + prod(shape[1:]) * element)

    def nd_cost(self, indices: Any, updates: Any, operation: str) -> float:
        return sum(cost + 10 * size for size, cost in (measure(indices), measure(updates)))

    def grow_cost(self, rows: int, fill: Any) -> float:
        value, buffer = self._value, self._buffer
        if value is None or not (value.ndim and buffer.ndim):
            return 0
        kept = len(value) if rows <= len(buffer) else 0
        return (rows - kept) * prod(value.shape[1:]) * self.dtype.itemsize * BYTE_COST

    def read(self) -> Array:
        return self._current().copy()

    def gather(self, indices: Any) -> Any:
        value = self._indexable()
        return value.take(_in_range(_as_indices(indices), len(value)), axis=0)

    def assign(self, value: Any, any_shape: bool = False) -> None:
        array = as_numbers(value, self.dtype, "the value")
        if not any_shape and not fits_shape(array.shape, allowed := self._assignable_shape()):
            raise ValueError(f"cannot assign shape {array.shape} to a variable of shape {allowed}")
        self._buffer = self._value = array.copy()

    def assign_with(self, delta: Any, operation: str) -> None:
        """Replace the value by `operation(value, delta)`."""
        self._check_supports(operation)
        value = self._current()
        array = as_numbers(delta, self.dtype, "delta")
        if array.shape != value.shape:
            raise ValueError(
                f"delta must have the variable's shape {value.shape}, got {array.shape}"
            )
        with np.errstate(all="ignore"):
            _UFUNCS[operation](value, array, out=value)

    def scatter(self, indices: Any, updates: Any, operation: str) -> None:
        self._check_supports(operation)
        value = self._indexable()
        updates = as_numbers(updates, self.dtype, "updates")
        if operation == "div" and (updates == 0).any():
            raise ZeroDivisionError("scatter_div: updates holds a zero")
        indices = _as_indices(indices)
        if updates.ndim:
            _check_updates(updates, indices.shape + value.shape[1:], "be a scalar or ")
        _apply(operation, value, 1, _in_range(indices, len(value)).ravel(), updates)

    def scatter_nd(self, indices: Any, updates: Any, operation: str) -> None:
        self._check_supports(operation)
        value = self._indexable()
        updates = as_numbers(updates, self.dtype, "updates")
        indices = _as_indices(indices)
        if indices.shape == (0,):
            indices = indices.reshape(0, 1)
        if not indices.ndim or indices.shape[-1] > value.ndim:
            raise ValueError(
                f"the last axis of indices must hold at most {value.ndim} coordinates, "
                f"got indices of shape {indices.shape}"
            )
        depth = indices.shape[-1]
        _check_updates(updates, indices.shape[:-1] + value.shape[depth:])
        # Treat the first `depth` axes as one, and turn each set of coordinates into a row of it.
        rows = np.zeros(indices.shape[:-1], np.intp)
        for axis, size in enumerate(value.shape[:depth]):
            rows *= size
            rows += _in_range(indices[..., axis], size, axis)
        _apply(operation, value, depth, rows.ravel(), updates)

    def grow(self, rows: int, fill: Any) -> None:
        value = self._indexable()
        array = as_numbers(fill, self.dtype, "fill")
        if array.shape not in ((), value.shape[1:]):
            raise ValueError(
                f"fill must be a scalar or have shape {value.shape[1:]}, got {array.shape}"
            )
        if rows > len(value):
            self._buffer = with_room(self._buffer, len(value), rows)
            self._buffer[len(value) : rows] = array
            self._value = self._buffer[:rows]

    def export_state(self) -> State:
        value = None if self._value is None else self._value.copy()
        return {"shape": self._declared, "value": value}

    def check_state(self, state: State) -> None:
        super().check_state(state)
        # A variable that was declared like this one may have grown since.
        shape = state["shape"] if state["value"] is None else state["value"].shape
        if state["shape"] != self._declared and not fits_shape(shape, self._declared):
            raise CheckpointError(
                f"the saved Variable has shape {shape}, but this one has {self._declared}"
            )

    def import_state(self, state: State) -> None:
        if state["value"] is None:
            self._buffer, self._value = np.empty(0, self.dtype), None
        else:
            self.assign(state["value"], any_shape=True)

    def _current(self) -> Array:
        if self._value is None:
            raise UninitializedError("the variable has no value yet. Call assign() first.")
        return self._value

    def _indexable(self) -> Array:
        """The value, which must have an axis to index."""
        if not (value := self._current()).ndim:
            raise ValueError("a scalar variable has no rows. Use read() or one of the assigns.")
        return value

    def _assignable_shape(self) -> PartialShape:
        """The shapes that `assign` takes: the present one, less the sizes declared unknown."""
        if self._value is None or self._declared is None:
            return self._declared
        if len(self._declared) != self._value.ndim:
            return self._value.shape
        sizes = zip(self._declared, self._value.shape, strict=True)
        return tuple(None if declared is None else size for declared, size in sizes)

    def _check_supports(self, operation: str) -> None:
        if operation in _UNDEFINED.get(self.dtype.kind, ()):
            raise TypeError(f"{operation} is not defined for a variable of {self.dtype}")


def _as_indices(indices: Any) -> Rows:
    try:
        return as_numbers(indices, _INDEX, "indices", bools=False)
    except OverflowError:
        raise IndexError("an index is beyond the size of any variable") from None


def _in_range(indices: Rows, size: int, axis: int = 0) -> Rows:
    """Return `indices`, or raise `IndexError` if one is outside `[0, size)`."""
    unsigned = indices.view(np.uintp)  # A negative index turns into a huge one.
    if indices.size and unsigned.max() >= size:
        bad = indices[unsigned >= size][0]
        raise IndexError(f"index {bad} is not in [0, {size}), the range of axis {axis}")
    return indices


def _check_updates(updates: Array, shape: Shape, alternative: str = "") -> None:
    if updates.shape != shape and not (updates.shape == (0,) and shape[:1] == (0,)):
        raise ValueError(f"updates must {alternative}have shape {shape}, got {updates.shape}")


def _apply(operation: str, value: Array, depth: int, rows: Rows, updates: Array) -> None:
    """Scatter into `value`, seen as a matrix whose rows are numbered by its first `depth` axes."""
    width = prod(value.shape[depth:])
    target = value.reshape(prod(value.shape[:depth]), width)
    if updates.ndim:
        updates = updates.reshape(len(rows), width)
    if operation == "update":
        scatter.update(target, rows, updates)
    elif operation == "div":
        scatter.divide(target, rows, updates)
    else:
        scatter.combine(_UFUNCS[operation], target, rows, updates)
