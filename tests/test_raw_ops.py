import numpy as np
import pytest

from pipeline import Dataset, LookupTable, Spec, UninitializedError, raw_ops
from tests.conformance.recorded import load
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


def interleaved(elements, f, other_arguments=(), **options):
    source = Dataset.from_iterable(elements)
    return raw_ops.parallel_interleave_dataset(source, other_arguments, 2, 1, False, f=f, **options)


async def test_parallel_interleave_gives_what_tensorflow_gave():
    cases = [case for case in load("interleave") if case["op"] == "parallel_interleave"]
    assert cases
    for case in cases:
        dataset = raw_ops.parallel_interleave_dataset(
            input_dataset=Dataset.range(len(case["lengths"])),
            other_arguments=[case["lengths"]],
            cycle_length=case["cycle_length"],
            block_length=case["block_length"],
            sloppy=False,
            buffer_output_elements=case["buffer_output_elements"],
            prefetch_input_elements=case["prefetch_input_elements"],
            f=lambda i, lengths: Dataset.range(i * 1000, i * 1000 + lengths[i]),
            output_types=[np.int64],
            output_shapes=[[]],
        )
        assert await dataset.collect() == case["expected"]


async def test_a_tuple_is_unpacked_for_any_kind_of_function():
    async def coroutine(*args):
        return [args]

    async def generator(*args):
        yield args

    for f in (lambda *args: [args], coroutine, generator):
        assert await interleaved([(1, 2), 3], f, ["x"]).collect() == [(1, 2, "x"), (3, "x")]


@pytest.mark.parametrize(
    ("types", "shapes", "spec"),
    [
        ("int32", [None, 2], Spec([None, 2], "int32")),
        (["int32"], None, Spec(None, "int32")),
        (None, [], Spec([], None)),
        (None, [[3]], Spec([3], None)),
        ([str, "int8"], [[], None], (Spec([], str), Spec(None, "int8"))),
        ({"a": ("int8",)}, {"a": ((2,),)}, {"a": (Spec([2], "int8"),)}),
        (None, {"a": [2]}, {"a": Spec([2], None)}),
    ],
)
def test_types_and_shapes_become_the_element_spec(types, shapes, spec):
    assert interleaved([], list, output_types=types, output_shapes=shapes).element_spec == spec


async def test_types_and_shapes_are_checked():
    def rows(_):
        return [np.zeros(2, np.float32)]

    with pytest.raises(TypeError, match="float32"):
        await interleaved([0], rows, output_types=[np.int32]).collect()
    with pytest.raises(ValueError, match="shape"):
        await interleaved([0], rows, output_shapes=[[3]]).collect()
    with pytest.raises(ValueError, match="a shape for each"):
        interleaved([0], rows, output_types=[int, int], output_shapes=[[]])
    with pytest.raises(TypeError, match="f must be a function"):
        interleaved([0], None)
