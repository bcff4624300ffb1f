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

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ops.elements import Spec
from ops.state.lookup_table import LookupTable
from ops.state.variable import Variable
from pipeline.dataset import Dataset
from pipeline.dsl import checks

__all__ = [
    "assign_variable_op",
    "lookup_table_find_v2",
    "lookup_table_insert_v2",
    "parallel_interleave_dataset",
    "read_variable_op",
    "resource_scatter_div",
    "var_handle_op",
]


def parallel_interleave_dataset(
    input_dataset: Dataset[Any],
    other_arguments: Iterable[Any],
    cycle_length: int,
    block_length: int,
    sloppy: bool,
    buffer_output_elements: int | None = None,
    prefetch_input_elements: int | None = None,
    *,
    f: Callable[..., Any],
    output_types: Any = None,
    output_shapes: Any = None,
) -> Dataset[Any]:
    """`Dataset.parallel_interleave` of `f(element, *other_arguments)`. A tuple is unpacked.

    Elements are checked against `output_types` and `output_shapes`, where given. Each has the
    structure of an element, or is a list with an entry for each component of a tuple.

    >>> sizes = Dataset.from_iterable([2, 3])
    >>> list(parallel_interleave_dataset(
    ...     sizes, [10], cycle_length=2, block_length=1, sloppy=False,
    ...     f=lambda size, start: Dataset.range(start, start + size),
    ...     output_types=[np.int64], output_shapes=[[]],
    ... ))
    [10, 10, 11, 11, 12]
    """
    name = checks.function("f", f).name
    others = tuple(other_arguments)

    def call(element: Any) -> Any:
        return f(*element, *others) if isinstance(element, tuple) else f(element, *others)

    call.__name__ = name
    dataset: Dataset[Any] = input_dataset.parallel_interleave(
        call, cycle_length, block_length, sloppy, buffer_output_elements, prefetch_input_elements
    )
    if output_types is None and output_shapes is None:
        return dataset
    return dataset.ensure_spec(_spec(output_types, output_shapes))


def _spec(types: Any, shapes: Any) -> Any:
    """One structure of Specs from the two that TensorFlow takes. Either may be `None`."""
    guide = shapes if types is None else types
    if not isinstance(guide, list | tuple | dict) or (types is None and _is_shape(shapes)):
        return Spec(shapes, types)
    keys = list(guide) if isinstance(guide, dict) else range(len(guide))
    if shapes is not None and (
        len(shapes) != len(keys) or (isinstance(guide, dict) and set(shapes) != set(keys))
    ):
        raise ValueError(f"output_shapes {shapes!r} must have a shape for each of {types!r}")
    specs = [_spec(types and types[key], shapes and shapes[key]) for key in keys]
    if isinstance(guide, dict):
        return dict(zip(keys, specs, strict=True))
    return specs[0] if isinstance(guide, list) and len(specs) == 1 else tuple(specs)


def _is_shape(value: Any) -> bool:
    return not any(isinstance(size, list | tuple | dict | str) for size in value)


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
