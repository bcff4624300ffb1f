import asyncio
import enum
import tracemalloc
import weakref

import numpy as np
import pytest

from pipeline import LookupTable
from tests.state.arrays import assert_same


class Reference:
    """A table of scalars as a plain dict, with the least recently used key first."""

    def __init__(self, max_size, ttl, clock):
        self.entries, self.max_size, self.ttl, self.clock = {}, max_size, ttl, clock

    def settle(self):
        for key, (_, written) in list(self.entries.items()):
            if self.ttl and written + self.ttl <= self.clock.now:
                del self.entries[key]
        while self.max_size and len(self.entries) > self.max_size:
            del self.entries[next(iter(self.entries))]

    def find(self, key):
        if key not in self.entries:
            return -1
        self.entries[key] = self.entries.pop(key)
        return self.entries[key][0]

    def contains(self, key):
        return key in self.entries

    def remove(self, key):
        self.entries.pop(key, None)

    def insert(self, key, value):
        self.remove(key)
        self.entries[key] = value, self.clock.now

    def accumulate(self, key, delta):
        self.insert(key, self.find(key) + delta)

    def find_or_insert(self, key, value):
        if key not in self.entries:
            self.insert(key, value)
        return self.find(key)


KEYS = {
    "int64": lambda n: (n - 100) << 40,
    "uint64": lambda n: 2**64 - 1 - n,
    "int16": lambda n: n - 100,
    "str": lambda n: "k" + "\0" * (n % 3) + "é" * (n // 3),
    "bytes": lambda n: b"\0" * n,
}


@pytest.mark.parametrize("key_dtype", KEYS)
@pytest.mark.parametrize(("max_size", "ttl"), [(None, None), (50, None), (None, 9), (90, 20)])
async def test_a_table_behaves_as_a_dict(key_dtype, max_size, ttl, virtual_clock):
    rng = np.random.default_rng(0)
    table = LookupTable(key_dtype, "int64", -1, max_size=max_size, ttl=ttl)
    reference = Reference(max_size, ttl, virtual_clock)
    arity = {
        "find": 1,
        "contains": 1,
        "remove": 1,
        "insert": 2,
        "accumulate": 2,
        "find_or_insert": 2,
    }

    for _ in range(400):
        method = rng.choice(list(arity))
        count = rng.choice([0, 1, 1, 5, 30, 150])
        keys = [KEYS[key_dtype](n) for n in rng.integers(300, size=count).tolist()]
        arguments = [keys, rng.integers(1000, size=count).tolist()][: arity[method]]
        expected = list(map(getattr(reference, method), *arguments))
        if count == 1 and rng.random() < 0.7:
            result = await getattr(table, method)(*(each[0] for each in arguments))
        else:
            result = await getattr(table, method)(*arguments)
        if result is not None:
            assert np.atleast_1d(result).tolist() == expected
        reference.settle()
        await asyncio.sleep(int(rng.integers(2)))
        reference.settle()

        keys, values = await table.export()
        assert await table.size() == len(keys)
        assert dict(zip(keys.tolist(), values.tolist(), strict=True)) == {
            key: value for key, (value, _) in reference.entries.items()
        }


@pytest.mark.parametrize("stride", [1, 1000, 2**32, 2**44])
async def test_many_strided_keys_with_duplicates(stride):
    keys = np.arange(-60_000, 60_000) * stride
    table = LookupTable("int64", "int64", 0)

    await table.accumulate(np.concatenate([keys, keys[::2]]), 1)
    await table.remove(np.tile(keys[::3], 2))

    expected = np.ones(len(keys), np.int64)
    expected[::2], expected[::3] = 2, 0
    assert_same(await table.find(keys), expected)
    assert await table.size() == 80_000


async def test_many_objects_that_are_sequences_come_back_as_they_are():
    values = [(n, [n]) for n in range(20_000)]
    table = LookupTable(str, object, None)
    for start in 0, 10_000:
        part = range(start, start + 10_000)
        await table.insert(list(map(str, part)), [values[n] for n in part])
    found = await table.find([*map(str, range(20_000)), "absent"])
    assert found.tolist() == [*values, None]
    assert (await table.export())[0].tolist() == list(map(str, range(20_000)))


async def test_small_crowded_tables_lose_no_key():
    # Some of these cannot place a key with their first hash functions.
    for start in range(0, 3000, 10):
        table = LookupTable("int64", "int64", -1)
        for keys in np.arange(start, start + 42).reshape(-1, 7 if start % 20 else 21):
            await table.insert(keys, keys)
        keys = np.arange(start, start + 42)
        assert_same(await table.find(keys), keys)


async def test_shapes():
    table = LookupTable("int32", "float32", [0, -1])
    await table.insert([[1, 2], [3, 4]], np.arange(8).reshape(2, 2, 2))
    await table.insert([], [])

    assert (await table.find(2)).tolist() == [2, 3]
    assert (await table.find([[[4], [9]]])).tolist() == [[[[6, 7]], [[0, -1]]]]
    assert (await table.find([9, 1, 8], [[1, 1], [2, 2], [3, 3]])).tolist() == [
        [1, 1],
        [0, 1],
        [3, 3],
    ]
    assert (await table.find([])).shape == (0, 2)
    assert (await table.contains([[1], [9]])).tolist() == [[True], [False]]


async def test_a_scalar_key_gives_a_scalar():
    table = LookupTable.from_arrays(["a"], np.array([1.5], np.float32), 0)

    for key in ("a", np.str_("a"), np.array("a"), enum.StrEnum("Key", ["a"]).a):
        assert repr(await table.find(key)) == "np.float32(1.5)"
        assert await table.contains(key) is np.True_
    assert type(await table.size()) is int


@pytest.mark.parametrize(
    ("method", "arguments", "error"),
    [
        ("insert", ([2, 3], [[1, 1]]), ValueError),
        ("insert", ([2, 3], [1, 1]), ValueError),
        ("insert", ([2, 3], [[1, 1], [1]]), ValueError),
        ("insert", ([2, 3], [np.ones(2, int), np.ones(1, int)]), ValueError),
        ("insert", ([2, 3], [[1, 1], [1, 0.5]]), TypeError),
        ("insert", ([2, 3], [[1, 1], [1, -1]]), OverflowError),
        ("insert", ([2, "3"], [[1, 1], [1, 1]]), TypeError),
        ("insert", ([2, 3.0], [[1, 1], [1, 1]]), TypeError),
        ("insert", ([2, 2**31], [[1, 1], [1, 1]]), OverflowError),
        ("import_", ([2], [[1, 1, 1]]), ValueError),
        ("accumulate", ([1, 2], [1, 1]), ValueError),
        ("find_or_insert", ([2], [[0.5, 1]]), TypeError),
        ("remove", ([1, None],), TypeError),
        ("find", (2**31,), OverflowError),
        ("find", (True,), TypeError),
        ("find", ({1, 2},), TypeError),
        ("find", ([1], 0), ValueError),
    ],
)
async def test_a_bad_message_changes_nothing(method, arguments, error):
    table = LookupTable("int32", "uint8", [0, 0])
    await table.insert(1, [7, 8])

    with pytest.raises(error):
        await getattr(table, method)(*arguments)

    assert [each.tolist() for each in await table.export()] == [[1], [[7, 8]]]


@pytest.mark.parametrize(("key_dtype", "key"), [(str, b"a"), (bytes, "a"), (str, 1), (str, None)])
async def test_text_keys_are_not_converted(key_dtype, key):
    with pytest.raises(TypeError, match=f"keys must be {key_dtype.__name__}"):
        await LookupTable(key_dtype, int, 0).find([key])


@pytest.mark.parametrize(
    ("arguments", "options", "error"),
    [
        ((float, int, 0), {}, TypeError),
        ((object, int, 0), {}, TypeError),
        ((int, "datetime64[s]", 0), {}, TypeError),
        ((int, int, 0.5), {}, TypeError),
        ((int, str, None), {}, TypeError),
        ((int, int, 0), {"max_size": 0}, ValueError),
        ((int, int, 0), {"ttl": 0}, ValueError),
        ((int, int, 0), {"ttl": float("nan")}, ValueError),
    ],
)
def test_bad_settings_are_refused(arguments, options, error):
    with pytest.raises(error):
        LookupTable(*arguments, **options)


async def test_no_memory_is_shared():
    keys, values, default = np.array([1]), np.array([[1.0]]), np.array([0.0])
    table = LookupTable.from_arrays(keys, values, default)

    for array in (keys, values, default, await table.find(1), await table.find(2)):
        array[:] = 9
    for array in await table.export():
        array[:] = 9

    assert (await table.find([1, 2])).tolist() == [[1], [0]]


async def test_import_replaces_and_clear_empties():
    table = LookupTable.from_arrays([b"a", b"a\0"], ["x", "y\0"], "")
    assert (await table.find([b"a\0", b"b"])).tolist() == ["y\0", ""]

    await table.import_([b"b"], ["z"])
    assert (await table.find([b"a", b"b"])).tolist() == ["", "z"]

    await table.clear()
    assert await table.size() == 0


async def test_objects_are_held_as_they_are_and_let_go_of():
    class Thing:
        pass

    thing, row, array = Thing(), [1, 2], np.zeros(2)
    table = LookupTable(str, object, None)
    await table.insert(["thing", "row"], [thing, row])
    await table.insert("array", array)

    assert await table.find("row") is row
    assert await table.find("array") is array
    assert (await table.find(["thing", "none"])).tolist() == [thing, None]
    assert (await table.find(["none", "none"], row)).tolist() == [row, row]
    with pytest.raises(TypeError, match="needs numbers"):
        await table.accumulate("row", 1)

    gone = weakref.ref(thing)
    del thing
    await table.remove("thing")
    assert gone() is None


async def test_a_frozen_table_refuses_every_write():
    table = LookupTable.from_arrays([1, 2, 1], [np.nan, 2.0, np.nan], 0, frozen=True)
    for write in (
        table.insert(3, 1),
        table.remove(1),
        table.clear(),
        table.import_([], []),
        table.accumulate(2, 1),
        table.find_or_insert(3, 1),
        table.find_or_load(3, dict.fromkeys),
    ):
        with pytest.raises(TypeError, match="frozen"):
            await write

    assert await table.size() == 2
    with pytest.raises(ValueError, match="key -1 is given twice"):
        LookupTable.from_arrays([-1, 2, -1], [1, 2, 3], 0, frozen=True)


@pytest.mark.parametrize("key_type", [int, str])
@pytest.mark.parametrize("options", [{}, {"max_size": 500}, {"ttl": 3}])
async def test_memory_is_flat_as_keys_pass_through(key_type, options, virtual_clock):
    table = LookupTable(key_type, "float32", 0, **options)

    async def churn(start, stop):
        for at in range(start * 200, stop * 200, 200):
            keys = np.arange(at, at + 200).astype(key_type)
            await table.insert(keys, np.ones(200))
            await (asyncio.sleep(1) if options else table.remove(keys))
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = await churn(0, 30), await churn(30, 200)
    finally:
        tracemalloc.stop()

    assert late - early < 60_000  # Two bytes for each key that has passed would be more.


async def test_stats_count_messages_hits_and_misses():
    table = LookupTable(int, int, 0)
    await table.insert([1, 2], [1, 2])
    await table.find([1, 3, 3])
    await table.find(2)
    await table.find_or_insert([4, 4], [1, 1])

    stats = table.stats()
    assert (stats.messages, stats.backlog, stats.hits, stats.misses) == (4, 0, 3, 3)
