"""An actor's message is applied entirely, or changes nothing.

Each message here is sound but for its very end. The large ones go to a worker thread, and are
applied in many pieces. `tests/state/` has the kinds of bad argument, and cancelled messages.
"""

import asyncio

import numpy as np
import pytest

from pipeline import LookupTable, Variable, Vocabulary

small_and_large = pytest.mark.parametrize("count", [2, 70_000])


@small_and_large
@pytest.mark.parametrize("row", [(), (8,)], ids=["narrow", "wide"])
@pytest.mark.parametrize(
    "operation",
    ["update", "add", "sub", "mul", "div", "min", "max", "nd_update", "nd_add", "nd_min"],
)
async def test_a_scatter_whose_last_index_is_bad_changes_nothing(operation, row, count):
    initial = np.full((10, *row), 1 if operation == "max" else 9, np.int8)
    variable, indices = Variable(initial), np.arange(count) % 10
    indices[-1] = 10
    if operation.startswith("nd_"):
        indices = indices[:, None]
    scatter, updates = getattr(variable, f"scatter_{operation}"), np.full((count, *row), 3, np.int8)

    with pytest.raises(IndexError):
        await scatter(indices, updates)
    assert np.array_equal(await variable.read(), initial)

    await scatter(indices[:1], updates[:1])
    assert not np.array_equal(await variable.read(), initial)


@small_and_large
@pytest.mark.parametrize(("divisor", "error"), [(0, ZeroDivisionError), (-1, OverflowError)])
async def test_a_scatter_whose_last_divisor_is_bad_changes_nothing(divisor, error, count):
    variable = Variable([100, -128], np.int8)

    with pytest.raises(error):
        await variable.scatter_div([0] * count + [1], [2] * count + [divisor])

    assert (await variable.read()).tolist() == [100, -128]


async def contents(table):
    keys, values = await table.export()
    return dict(zip(keys.tolist(), values.tolist(), strict=True))


@small_and_large
@pytest.mark.parametrize("key", [int, str])
@pytest.mark.parametrize("method", ["insert", "import_", "accumulate", "find_or_insert"])
@pytest.mark.parametrize(("last_key", "last_value"), [(None, 1), ("good", 0.5)])
async def test_a_write_whose_last_entry_is_bad_changes_nothing(
    last_key, last_value, method, key, count
):
    table = LookupTable.from_arrays([key(0)], [7], 0)
    keys = [*map(key, range(count)), last_key and key(count)]

    with pytest.raises(TypeError):
        await getattr(table, method)(keys, [1] * count + [last_value])

    assert await contents(table) == {key(0): 7}
    assert not await table.contains(key(1))


@pytest.mark.parametrize("key", [int, str])
@pytest.mark.parametrize("method", ["insert", "import_", "accumulate", "find_or_insert"])
async def test_a_single_key_with_a_bad_value_is_not_added(method, key):
    table = LookupTable.from_arrays([key(0)], [7], 0)

    with pytest.raises(TypeError):
        await getattr(table, method)(key(1), 0.5)

    assert await contents(table) == {key(0): 7}


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("find", ([1], [0, 0])),
        ("insert", ([1], [0.5])),
        ("insert", (1, 0.5)),
        ("accumulate", ([1], [0.5])),
        ("find_or_insert", ([1], [0.5])),
        ("remove", ([1, None],)),
    ],
)
async def test_a_bad_message_neither_uses_nor_renews_a_key(method, arguments, virtual_clock):
    by_use, by_age = LookupTable(int, int, 0, max_size=2), LookupTable(int, int, 0, ttl=10)
    for table in (by_use, by_age):
        await table.insert([1, 2], [10, 20])
    await asyncio.sleep(6)

    for table in (by_use, by_age):
        with pytest.raises((TypeError, ValueError)):
            await getattr(table, method)(*arguments)
        assert await contents(table) == {1: 10, 2: 20}
        await table.insert(3, 30)
    await asyncio.sleep(6)

    assert await contents(by_use) == {2: 20, 3: 30}
    assert await contents(by_age) == {3: 30}


@small_and_large
@pytest.mark.parametrize("token", [int, str])
async def test_an_add_whose_last_token_is_bad_uses_up_no_id(token, count):
    vocabulary = Vocabulary([token(-1)])

    with pytest.raises(TypeError):
        await vocabulary.add([*map(token, range(count)), None])

    assert (await vocabulary.find([token(-1), token(0)])).tolist() == [0, -1]
    assert (await vocabulary.add([token(1), token(0)])).tolist() == [1, 2]
    assert await vocabulary.size() == 3


async def test_a_reader_never_sees_part_of_a_message():
    count = 70_000
    variable, indices = Variable(np.zeros(count, int)), np.arange(count)

    calls = []
    for _ in range(5):
        calls += [variable.scatter_add(indices, 1), variable.gather([0, count - 1])]
    ends = (await asyncio.gather(*calls))[1::2]

    assert [each.tolist() for each in ends] == [[n, n] for n in range(1, 6)]
