import numpy as np
import pytest

from pipeline import LookupTable, UninitializedError, raw_ops
from tests.state.arrays import assert_same


@pytest.mark.parametrize("updates", [3, [[3]]])
async def test_scatter_div(updates):
    handle = raw_ops.var_handle_op(dtype=np.int32, shape=[1, 1])
    await raw_ops.assign_variable_op(resource=handle, value=[[6]])

    await raw_ops.resource_scatter_div(resource=handle, indices=[0], updates=updates)

    read = await raw_ops.read_variable_op(resource=handle, dtype=np.int32)
    assert_same(read, np.array([[2]], np.int32))


async def test_a_handle_has_no_value_at_first_and_one_dtype_for_good():
    handle = raw_ops.var_handle_op(np.int32, [1])
    with pytest.raises(UninitializedError):
        await raw_ops.read_variable_op(handle, np.int32)

    await raw_ops.assign_variable_op(handle, [[1, 2]])

    assert (await raw_ops.read_variable_op(handle, "int32")).tolist() == [[1, 2]]
    with pytest.raises(TypeError, match="int32 as float32"):
        await raw_ops.read_variable_op(handle, np.float32)
    with pytest.raises(TypeError):
        await raw_ops.assign_variable_op(handle, [0.5])


async def test_ids_viewed_as_floats_come_back_bit_for_bit():
    signalling_nan = 0x7F800001
    ids = np.array([[0, -1, 1], [signalling_nan, -(2**31), 7]], np.int32)
    table = LookupTable(np.int64, np.float32, [0.0, 0.0, 0.0])

    await raw_ops.lookup_table_insert_v2(table_handle=table, keys=[10, 20], values=ids.view("f4"))
    found = await raw_ops.lookup_table_find_v2(
        table_handle=table, keys=[20, 30, 10], default_value=[0.0, -1, 0.0]
    )

    assert_same(found[[2, 0]].view(np.int32), ids)
    assert_same(found[1], np.array([0, -1, 0], np.float32))
