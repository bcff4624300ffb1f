"""TensorFlow's spellings of the raw operations, so that such code ports by adding `await`.

>>> from pipeline import raw_ops
>>> async def main():
...     handle = raw_ops.var_handle_op(dtype="int32", shape=[1, 1])
...     await raw_ops.assign_variable_op(handle, [[6]])
...     await raw_ops.resource_scatter_div(handle, [0], 3)
...     return await raw_ops.read_variable_op(handle, dtype="int32")
>>> asyncio.run(main())
array([[2]], dtype=int32)
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ops.state.lookup_table import LookupTable
from ops.state.variable import Variable

__all__ = [
    "assign_variable_op",
    "lookup_table_find_v2",
    "lookup_table_insert_v2",
    "read_variable_op",
    "resource_scatter_div",
    "var_handle_op",
]


def var_handle_op(dtype: DTypeLike, shape: Iterable[int | None] | None) -> Variable:
    """A variable with no value yet: `Variable.uninitialized`."""
    return Variable.uninitialized(dtype, shape)


async def assign_variable_op(resource: Variable, value: ArrayLike) -> None:
    """Give the variable a value. Unlike `Variable.assign`, this takes one of any shape."""
    await resource._assign_any_shape(value)


async def read_variable_op(resource: Variable, dtype: DTypeLike) -> NDArray[Any]:
    """A copy of the variable's value. It is a `TypeError` if that is not of `dtype`."""
    value = await resource.read()
    if value.dtype != np.dtype(dtype):
        raise TypeError(f"cannot read a variable of {value.dtype} as {np.dtype(dtype)}")
    return value


async def resource_scatter_div(resource: Variable, indices: ArrayLike, updates: ArrayLike) -> None:
    """Divide the rows at `indices`, all or none of them: `Variable.scatter_div`."""
    await resource.scatter_div(indices, updates)


async def lookup_table_find_v2(
    table_handle: LookupTable, keys: ArrayLike, default_value: Any
) -> Any:
    """The values of `keys`, and `default_value` for those that are absent: `LookupTable.find`."""
    return await table_handle.find(keys, default_value)


async def lookup_table_insert_v2(table_handle: LookupTable, keys: ArrayLike, values: Any) -> None:
    """Set the values of `keys`, bit for bit: `LookupTable.insert`."""
    await table_handle.insert(keys, values)
