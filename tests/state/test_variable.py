import numpy as np
import pytest

from pipeline import UninitializedError, Variable
from tests.state.arrays import assert_same

UFUNCS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
}


def one_by_one(operation, value, indices, updates):
    value = value.copy()
    updates = np.broadcast_to(updates, indices.shape + value.shape[1:])
    with np.errstate(all="ignore"):
        for index, update in zip(indices, updates, strict=True):
            if operation == "update":
                value[index] = update
            elif operation == "div" and value.dtype.kind in "iu":
                value[index] = (value[index] - np.fmod(value[index], update)) // update
            else:
                value[index] = UFUNCS[operation](value[index], update)
    return value


def numbers(rng, dtype, shape):
    if np.dtype(dtype).kind == "f":
        return (rng.uniform(0.8, 1.25, shape) * rng.choice([-1, 1], shape)).astype(dtype)
    choices = [1, 1, 1, 3] if np.dtype(dtype).kind == "u" else [1, 1, -1, -1, 1, 3, -5]
    return rng.choice(choices, shape).astype(dtype)


@pytest.mark.parametrize("operation", ["update", *UFUNCS])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint16", "int64"])
@pytest.mark.parametrize("row", [(), (3,), (4, 5)])
async def test_scatter_equals_updates_made_one_by_one(operation, dtype, row):
    rng = np.random.default_rng(0)
    initial = numbers(rng, dtype, (300, *row)) * np.array(25, dtype)
    distinct = rng.permutation(300)
    nearly_distinct = np.append(distinct, [5, 5, 9])
    for indices in (distinct, nearly_distinct, rng.zipf(1.3, 500) % 300, np.full(210, 7)):
        for shape in (indices.shape + row, ()):
            updates = numbers(rng, dtype, shape)
            variable = Variable(initial)

            await getattr(variable, f"scatter_{operation}")(indices, updates)

            assert_same(await variable.read(), one_by_one(operation, initial, indices, updates))


@pytest.mark.parametrize("width", [1, 16])
async def test_a_scatter_in_many_pieces_keeps_its_order(width):
    rng = np.random.default_rng(1)
    indices = rng.zipf(1.2, 70_000) % 5000
    updates = np.asfortranarray(rng.normal(size=(70_000, width)).astype(np.float32))
    expected = np.zeros((5000, width), np.float32, order="F")
    variable = Variable(expected)

    await variable.scatter_add(indices, updates)

    np.add.at(expected, indices, updates)
    assert_same(await variable.read(), expected)


async def test_integer_division_is_exact_and_rounds_toward_zero():
    variable = Variable([-7, 7, -7, 2**63 - 1, -(2**63), -(2**63), -(2**63), 5])

    await variable.scatter_div(
        [0, 1, 2, 3, 4, 5, 5, 6, 7], [2, -2, -2, 3, 1, 2, -1, -(2**63), -(2**63)]
    )

    assert (await variable.read()).tolist() == [-3, -3, 3, (2**63 - 1) // 3, -(2**63), 2**62, 1, 0]


@pytest.mark.parametrize(
    ("method", "arguments", "error"),
    [
        ("scatter_div", ([0, 1, 1], [2, 1, -1]), OverflowError),
        ("scatter_div", ([0, 1], -1), OverflowError),
        ("scatter_div", ([0, 9], [2, 0, 3]), ZeroDivisionError),
        ("scatter_div", ([], 0), ZeroDivisionError),
        ("scatter_add", ([0, 2], 1), IndexError),
        ("scatter_add", ([0, -1], 1), IndexError),
        ("scatter_add", ([0, 2**70], 1), IndexError),
        ("scatter_add", ([0.0], 1), TypeError),
        ("scatter_add", ([True, False], 1), TypeError),
        ("scatter_add", ([0, 1], [1]), ValueError),
        ("scatter_add", ([0, 1], [1, [2]]), ValueError),
        ("scatter_add", ([0, 1], [1, 0.5]), TypeError),
        ("scatter_add", ([0, 1], np.array([1.0, 2.0])), TypeError),
        ("scatter_add", ([0, 1], [1, "2"]), TypeError),
        ("scatter_add", ([0, 1], None), TypeError),
        ("scatter_add", ([0, 1], [1, 128]), OverflowError),
        ("scatter_add", ([0, 1], [1, np.int64(128)]), OverflowError),
        ("scatter_add", ([0, 1], np.array([1, 128])), OverflowError),
        ("scatter_nd_add", ([[0], [1]], 1), ValueError),
        ("scatter_nd_add", ([[0, 0]], [1]), ValueError),
        ("scatter_nd_add", ([[0], [2]], [1, 1]), IndexError),
        ("assign", ([1, 2, 3],), ValueError),
        ("assign_add", (1,), ValueError),
        ("assign_sub", ([0.5, 1],), TypeError),
        ("gather", ([-1],), IndexError),
        ("grow", (-1,), ValueError),
        ("grow", (2.5,), TypeError),
        ("grow", (5, [1, 2]), ValueError),
    ],
)
async def test_a_bad_message_changes_nothing(method, arguments, error):
    variable = Variable([6, -128], np.int8)

    with pytest.raises(error):
        await getattr(variable, method)(*arguments)

    assert (await variable.read()).tolist() == [6, -128]


async def test_arithmetic_wraps_rounds_and_spreads_nan_without_a_warning():
    small = Variable([127], np.int8)
    await small.assign_add([1])
    floats = Variable([3e38, 1.0, np.nan, 0.0], np.float32)
    await floats.scatter_mul([0], 10)
    await floats.scatter_min([1, 2], [np.nan, 1.0])
    await floats.scatter_update(3, 1e300)

    assert (await small.read()).tolist() == [-128]
    assert_same(await floats.read(), np.array([np.inf, np.nan, np.nan, np.inf], np.float32))


async def test_a_scalar_variable():
    steps = Variable(0)
    await steps.assign_add(5)
    await steps.assign_sub(2)

    assert await steps.read() == 3
    with pytest.raises(ValueError, match="no rows"):
        await steps.scatter_add([0], 1)


async def test_empty_lists_are_no_updates():
    variable = Variable([[1, 2]])

    await variable.scatter_div([], [])
    await variable.scatter_nd_add([], [])

    assert (await variable.read()).tolist() == [[1, 2]]
    assert (await variable.gather([])).shape == (0, 2)


async def test_no_memory_is_shared():
    initial, assigned = np.zeros((2, 2)), np.ones((2, 2))
    variable = Variable(initial)
    await variable.scatter_add([0], 5)
    await variable.assign(assigned)
    assigned[:] = 2
    (await variable.read())[:] = 3
    (await variable.gather(0))[:] = 4

    assert not initial.any()
    assert (await variable.read()).tolist() == [[1, 1], [1, 1]]


async def test_an_uninitialized_variable_takes_only_a_fitting_value():
    variable = Variable.uninitialized("float32", [None, 2])
    for call in (variable.read(), variable.gather(0), variable.scatter_add(0, 1), variable.grow(1)):
        with pytest.raises(UninitializedError):
            await call
    with pytest.raises(ValueError, match=r"\(None, 2\)"):
        await variable.assign([[1, 2, 3]])

    await variable.assign([[1, 2]])
    await variable.assign([[1, 2], [3, 4]])

    assert_same(await variable.gather(1), np.array([3, 4], np.float32))


async def test_grow_keeps_old_rows_and_fills_new_ones():
    variable = Variable(np.zeros((0, 2), np.int32))
    for rows in range(1, 100):
        await variable.grow(rows, fill=[rows, 0])
        await variable.scatter_add([rows - 1], 1)
    await variable.grow(3)

    assert (await variable.read()).tolist() == [[rows + 1, 1] for rows in range(1, 100)]
    await variable.assign(np.ones((99, 2), np.int32))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [([1, 2], "int64"), ([1, 2.5], "float64"), (True, "bool"), ([np.float32(1)], "float32")],
)
def test_the_dtype_follows_the_initial_value(value, dtype):
    assert Variable(value).sync.read().dtype == dtype


@pytest.mark.parametrize(
    ("value", "error"),
    [(["a"], TypeError), ([1, None], TypeError), ([2**63 + 1, 1], OverflowError)],
)
def test_an_initial_value_is_never_guessed_at(value, error):
    with pytest.raises(error):
        Variable(value)
