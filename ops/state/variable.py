"""The variable actor."""

import operator
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ops.elements.arrays import Array
from ops.elements.convert import as_numbers, element_type, infer_type, type_name
from ops.state.actor import Actor, ActorStats, BlockingActor, blocking
from ops.state.store import State
from ops.state.variable_store import VariableStore


class Variable(Actor[VariableStore]):
    """An array of numbers that tasks, threads and event loops update without losing a write.

    Each call is applied whole or, if it raises, not at all. `dtype` defaults to that of
    `initial_value`, which is copied.

    >>> totals = Variable([10.0, 20.0])
    >>> asyncio.run(totals.scatter_div([1, 1], [2.0, 5.0]))
    >>> totals.sync.read()
    array([10.,  2.])
    """

    __module__ = "pipeline"  # So that pickles name no internal module.
    _kind = "Variable"

    def __init__(
        self, initial_value: ArrayLike, dtype: DTypeLike | None = None, *, name: str | None = None
    ) -> None:
        if dtype is None:
            dtype = infer_type(initial_value, "initial_value")
        dtype = _number_type(dtype)
        value = as_numbers(initial_value, dtype, "initial_value")
        super().__init__(VariableStore(dtype, value.shape), name)
        self._store.assign(value)

    @classmethod
    def uninitialized(
        cls, dtype: DTypeLike, shape: Iterable[int | None] | None, *, name: str | None = None
    ) -> Self:
        """A variable that raises `UninitializedError` until it is assigned.

        A size of `None`, or a `shape` of `None`, lets every `assign` choose it.

        >>> row = Variable.uninitialized("int32", [None])
        >>> row.sync.assign([1, 2, 3])
        """
        sizes = None
        if shape is not None:
            sizes = tuple(None if size is None else _size(size, "a size") for size in shape)
        variable = cls.__new__(cls)
        Actor.__init__(variable, VariableStore(_number_type(dtype), sizes), name)
        return variable

    @cached_property
    def sync(self) -> "BlockingVariable":
        """The same methods as blocking calls, for any thread."""
        return BlockingVariable(self)

    async def read(self) -> Array:
        """A copy of the value, which later writes do not change."""
        return await self._client.read(self._store.whole_cost, self._store.read)

    async def gather(self, indices: ArrayLike) -> Any:
        """A copy of the rows at `indices`, with shape `indices.shape + shape[1:]`.

        An index outside `[0, rows)` is an `IndexError`: none counts from the end.

        >>> Variable([5, 6, 7]).sync.gather([2, 0])
        array([7, 5])
        """
        return await self._client.read(self._store.rows_cost, self._store.gather, indices)

    async def assign(self, value: ArrayLike) -> None:
        """Replace the value by one of the same shape."""
        await self._client.write(self._store.whole_cost, self._store.assign, value)

    async def assign_add(self, delta: ArrayLike) -> None:
        """Add `delta`, which has the variable's shape. Integers wrap around."""
        await self._client.write(self._store.whole_cost, self._store.assign_with, delta, "add")

    async def assign_sub(self, delta: ArrayLike) -> None:
        """Subtract `delta`, which has the variable's shape. Integers wrap around."""
        await self._client.write(self._store.whole_cost, self._store.assign_with, delta, "sub")

    async def scatter_update(self, indices: ArrayLike, updates: ArrayLike) -> None:
        """Overwrite the rows at `indices`. Of duplicates, the last wins.

        In every `scatter_` method, `updates` is a scalar or has shape
        `indices.shape + shape[1:]`, and the result is that of applying them one by one.
        """
        await self._scatter("update", indices, updates)

    async def scatter_add(self, indices: ArrayLike, updates: ArrayLike) -> None:
        """Add to the rows at `indices`. Duplicates accumulate, and integers wrap around.

        >>> counts = Variable([0, 0, 0])
        >>> counts.sync.scatter_add([2, 0, 2], 1)
        >>> counts.sync.read()
        array([1, 0, 2])
        """
        await self._scatter("add", indices, updates)

    async def scatter_sub(self, indices: ArrayLike, updates: ArrayLike) -> None:
        """Subtract from the rows at `indices`. Duplicates accumulate, and integers wrap around."""
        await self._scatter("sub", indices, updates)

    async def scatter_mul(self, indices: ArrayLike, updates: ArrayLike) -> None:
        """Multiply the rows at `indices`. Duplicates accumulate, and integers wrap around."""
        await self._scatter("mul", indices, updates)

    async def scatter_div(self, indices: ArrayLike, updates: ArrayLike) -> None:
        """Divide the rows at `indices`, duplicates in order. Integers round toward zero.

        A zero divisor is a `ZeroDivisionError`, for floats too, and the least integer divided
        by -1 is an `OverflowError`. Either way nothing changes.

        >>> numbers = Variable([-7, 100])
        >>> numbers.sync.scatter_div([0, 1, 1], [2, 3, 4])
        >>> numbers.sync.read()
        array([-3,  8])
        """
        await self._scatter("div", indices, updates)

    async def scatter_min(self, indices: ArrayLike, updates: ArrayLike) -> None:
        """Keep the lesser of each element and its update, or NaN if either is one."""
        await self._scatter("min", indices, updates)

    async def scatter_max(self, indices: ArrayLike, updates: ArrayLike) -> None:
        """Keep the greater of each element and its update, or NaN if either is one."""
        await self._scatter("max", indices, updates)

    async def scatter_nd_update(self, indices: ArrayLike, updates: ArrayLike) -> None:
        """Overwrite the elements or slices whose coordinates the last axis of `indices` holds.

        In every `scatter_nd_` method, `updates` has shape
        `indices.shape[:-1] + shape[indices.shape[-1]:]`.

        >>> grid = Variable([[0, 0], [0, 0]])
        >>> grid.sync.scatter_nd_update([[0, 1], [1, 0]], [7, 8])
        >>> grid.sync.read().tolist()
        [[0, 7], [8, 0]]
        """
        await self._scatter_nd("update", indices, updates)

    async def scatter_nd_add(self, indices: ArrayLike, updates: ArrayLike) -> None:
        """`scatter_add`, at coordinates as in `scatter_nd_update`."""
        await self._scatter_nd("add", indices, updates)

    async def scatter_nd_sub(self, indices: ArrayLike, updates: ArrayLike) -> None:
        """`scatter_sub`, at coordinates as in `scatter_nd_update`."""
        await self._scatter_nd("sub", indices, updates)

    async def scatter_nd_min(self, indices: ArrayLike, updates: ArrayLike) -> None:
        """`scatter_min`, at coordinates as in `scatter_nd_update`."""
        await self._scatter_nd("min", indices, updates)

    async def scatter_nd_max(self, indices: ArrayLike, updates: ArrayLike) -> None:
        """`scatter_max`, at coordinates as in `scatter_nd_update`."""
        await self._scatter_nd("max", indices, updates)

    async def grow(self, rows: int, fill: ArrayLike = 0) -> None:
        """Append rows of `fill` until there are at least `rows`, in amortised constant time each.

        It never shrinks, so callers that race to make room need no lock.

        >>> counts = Variable([4])
        >>> counts.sync.grow(3)
        >>> counts.sync.read()
        array([4, 0, 0])
        """
        await self._client.write(self._store.grow_cost, self._store.grow, _size(rows, "rows"), fill)

    async def _scatter(self, operation: str, indices: ArrayLike, updates: ArrayLike) -> None:
        store = self._store
        await self._client.write(store.rows_cost, store.scatter, indices, updates, operation)

    async def _scatter_nd(self, operation: str, indices: ArrayLike, updates: ArrayLike) -> None:
        store = self._store
        await self._client.write(store.nd_cost, store.scatter_nd, indices, updates, operation)

    async def _assign_any_shape(self, value: ArrayLike) -> None:
        """`assign` without the check of the shape, for `raw_ops.assign_variable_op`."""
        await self._client.write(self._store.whole_cost, self._store.assign, value, True)

    @classmethod
    def _empty_like(cls, state: State) -> Self:
        return cls.uninitialized(state["dtype"], state["shape"], name=state["name"])


class BlockingVariable(BlockingActor[ActorStats]):
    """What `Variable.sync` is."""

    read = blocking(Variable.read)
    gather = blocking(Variable.gather)
    assign = blocking(Variable.assign)
    assign_add = blocking(Variable.assign_add)
    assign_sub = blocking(Variable.assign_sub)
    scatter_update = blocking(Variable.scatter_update)
    scatter_add = blocking(Variable.scatter_add)
    scatter_sub = blocking(Variable.scatter_sub)
    scatter_mul = blocking(Variable.scatter_mul)
    scatter_div = blocking(Variable.scatter_div)
    scatter_min = blocking(Variable.scatter_min)
    scatter_max = blocking(Variable.scatter_max)
    scatter_nd_update = blocking(Variable.scatter_nd_update)
    scatter_nd_add = blocking(Variable.scatter_nd_add)
    scatter_nd_sub = blocking(Variable.scatter_nd_sub)
    scatter_nd_min = blocking(Variable.scatter_nd_min)
    scatter_nd_max = blocking(Variable.scatter_nd_max)
    grow = blocking(Variable.grow)


def _number_type(dtype: Any) -> np.dtype[Any]:
    if not isinstance(element := element_type(dtype), np.dtype):
        raise TypeError(f"a Variable holds numbers or bool, not {type_name(element)}")
    return element


def _size(value: int, what: str) -> int:
    if (size := operator.index(value)) < 0:
        raise ValueError(f"{what} must not be negative, got {size}")
    return size


# doctest skips a class whose `__module__` is another, unless it is listed here.
__test__ = {"Variable": Variable}
