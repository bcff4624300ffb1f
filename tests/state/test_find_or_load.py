import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest

from pipeline import LookupTable


class Backend:
    """Takes ten seconds to square the keys that are not negative."""

    def __init__(self):
        self.calls = []

    async def load(self, keys):
        self.calls.append(keys)
        await asyncio.sleep(10)
        return {key: key * key for key in keys if key >= 0}


@pytest.fixture
def table():
    return LookupTable("int64", "int64", -1)


async def test_a_thousand_callers_cause_one_load(table, virtual_clock):
    backend = Backend()

    found = await asyncio.gather(*(table.find_or_load(3, backend.load) for _ in range(1000)))

    assert found == [9] * 1000
    assert backend.calls == [[3]]
    assert virtual_clock.now == 10


async def test_only_keys_that_nobody_has_or_loads_are_asked_for(table, virtual_clock):
    backend = Backend()
    await table.insert(1, 100)

    first, second = await asyncio.gather(
        table.find_or_load([[1, 2], [2, -5]], backend.load),
        table.find_or_load([2, 3, -5], lambda keys: backend.load(keys)),
    )

    assert (first.tolist(), second.tolist()) == ([[100, 4], [4, -1]], [4, 9, -1])
    assert sorted(key for call in backend.calls for key in call) == [-5, 2, 3]
    assert not await table.contains(-5)
    assert virtual_clock.now == 10


async def test_a_load_outlives_its_caller_and_blocks_nobody(table, virtual_clock):
    backend = Backend()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(table.find_or_load([2, 3], backend.load), 1)
    await table.insert(3, 1000)
    assert virtual_clock.now == 1

    await asyncio.sleep(10)

    assert (await table.find([2, 3])).tolist() == [4, 1000]


async def test_a_failure_reaches_all_who_wait_and_is_not_stored(table, virtual_clock):
    async def fail(keys):
        await asyncio.sleep(1)
        raise ConnectionError

    calls = (table.find_or_load(2, fail) for _ in range(3))
    errors = await asyncio.gather(*calls, return_exceptions=True)

    assert [type(error) for error in errors] == [ConnectionError] * 3
    assert await table.find_or_load(2, Backend().load) == 4


async def test_a_loader_that_raises_cancelled_error_is_not_tried_for_ever(table):
    async def cancelled(keys):
        raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="loader"):
        await table.find_or_load(2, cancelled)


@pytest.mark.parametrize("answer", [[1, 2], None, {1: 1, 2: 0.5}])
async def test_a_bad_answer_stores_nothing(table, answer):
    with pytest.raises(TypeError):
        await table.find_or_load([1, 2], lambda keys: answer)

    assert await table.size() == 0


async def test_a_blocking_loader_runs_off_the_loop_in_the_callers_context(table):
    offset = contextvars.ContextVar("offset")
    offset.set(5)

    def load(keys):
        assert threading.current_thread() is not threading.main_thread()
        return {key: offset.get() + table.sync.size() for key in keys}

    assert await table.find_or_load(1, load) == 5


async def test_all_that_was_loaded_is_returned_even_if_it_cannot_be_kept(virtual_clock):
    table = LookupTable("int64", "int64", -1, max_size=2)

    assert (await table.find_or_load([1, 2, 3, 4], Backend().load)).tolist() == [1, 4, 9, 16]
    assert await table.size() == 2


async def test_objects_and_vectors_are_loaded():
    objects, vectors = LookupTable(str, object, None), LookupTable(str, int, [0, 0])

    def load(keys):
        return {key: [1, 2] for key in keys if key != "none"}

    assert (await objects.find_or_load(["a", "none", "a"], load)).tolist() == [[1, 2], None, [1, 2]]
    assert (await vectors.find_or_load(["a", "none"], load)).tolist() == [[1, 2], [0, 0]]
    assert (await vectors.find_or_load("none", load)).tolist() == [0, 0]


def test_threads_and_loops_share_a_load(table):
    calls = []

    async def load(keys):
        calls.append(keys)
        while table.stats().misses < 6:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        return {7: 49}

    def ask(blocking):
        if blocking:
            return table.sync.find_or_load(7, load)
        return asyncio.run(table.find_or_load(7, load))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, [True, False] * 3)) == [49] * 6
    assert calls == [[7]]


def test_a_waiter_takes_over_when_the_loading_loop_shuts_down(table):
    async def start_and_leave(pool):
        caller = asyncio.create_task(table.find_or_load(2, Backend().load))
        await asyncio.sleep(0.005)
        waiter = pool.submit(table.sync.find_or_load, 2, lambda keys: {2: 4})
        await asyncio.sleep(0.005)
        caller.cancel()
        return waiter

    with ThreadPoolExecutor(1) as pool:
        assert asyncio.run(start_and_leave(pool)).result(5) == 4


async def test_blocking_on_the_loop_that_is_loading_does_not_hang(table, virtual_clock):
    caller = asyncio.create_task(table.find_or_load(2, Backend().load))
    await asyncio.sleep(1)

    assert table.sync.find_or_load(2, lambda keys: {2: 5}) == 5
    assert await caller == 5


@pytest.mark.parametrize(
    "made_anew",
    [
        lambda backend: backend.load,
        lambda backend: partial(Backend.load, backend),
        lambda backend: lambda keys: backend.load(keys),
    ],
    ids=["method", "partial", "lambda"],
)
async def test_misses_that_come_together_share_a_call_of_their_own_loader(
    table, virtual_clock, made_anew
):
    backends = Backend(), Backend()

    calls = (table.find_or_load(key, made_anew(backends[key % 2])) for key in range(300))

    assert await asyncio.gather(*calls) == [key * key for key in range(300)]
    assert virtual_clock.now == 10
    for parity, backend in enumerate(backends):
        assert len(backend.calls) <= 2
        assert sorted(key for call in backend.calls for key in call) == [*range(parity, 300, 2)]


async def test_a_shared_call_has_a_thousand_keys_at_most(table, virtual_clock):
    backend = Backend()
    ranges = [range(400), range(400, 800), range(800, 1200), range(2000, 4000)]

    await asyncio.gather(*(table.find_or_load(keys, backend.load) for keys in ranges))

    assert sorted(map(len, backend.calls)) == [400, 800, 2000]


async def test_a_later_miss_does_not_wait_for_a_load_under_way(table, virtual_clock):
    backend = Backend()
    first = asyncio.create_task(table.find_or_load(1, backend.load))
    await asyncio.sleep(1)

    assert (await table.find_or_load(2, backend.load), virtual_clock.now) == (4, 11)
    assert await first == 1


async def test_a_shared_call_goes_on_when_the_caller_who_began_it_is_cancelled(
    table, virtual_clock
):
    backend = Backend()
    first, second = (asyncio.create_task(table.find_or_load(key, backend.load)) for key in (2, 3))
    await asyncio.sleep(0)
    first.cancel()

    assert await second == 9


async def test_a_loader_may_look_up_a_key_that_shares_its_call(table, virtual_clock):
    async def depth(keys):
        return {key: await table.find_or_load(key - 1, depth) + 1 if key else 0 for key in keys}

    async with asyncio.timeout(1):
        assert await asyncio.gather(*(table.find_or_load(k, depth) for k in (3, 2, 1))) == [3, 2, 1]


async def insert_then_evict(table):
    await table.insert(-1, 5)
    await table.insert([7, 8], [0, 0])


async def write_then_expire(write):
    await write
    await asyncio.sleep(4)


@pytest.mark.parametrize(
    "write",
    [
        lambda table: table.remove(-1),
        lambda table: table.remove([5, -1]),
        lambda table: asyncio.to_thread(table.sync.remove, -1),
        lambda table: table.clear(),
        lambda table: table.import_([7], [7]),
        insert_then_evict,
        lambda table: write_then_expire(table.insert([-1], [5])),
        lambda table: write_then_expire(table.accumulate(-1, 5)),
        lambda table: write_then_expire(table.find_or_insert(-1, 5)),
    ],
)
@pytest.mark.parametrize("asks_meanwhile", [False, True])
async def test_a_write_wins_over_a_load_that_began_before_it(virtual_clock, write, asks_meanwhile):
    table = LookupTable("int8", int, 0, max_size=2, ttl=timedelta(seconds=3))
    database, reading, may_return = {-1: 1}, asyncio.Event(), asyncio.Event()

    async def load(keys):
        rows = dict(database)
        if not reading.is_set():
            reading.set()
            await may_return.wait()
        return rows

    first = asyncio.create_task(table.find_or_load(-1, load))
    await reading.wait()
    database[-1] = 2
    await write(table)
    if asks_meanwhile:
        assert await table.find_or_load(-1, load) == 2
    may_return.set()

    assert await first == (2 if asks_meanwhile else 1)
    assert await table.find_or_load(-1, load) == 2


async def test_a_removal_leaves_the_other_keys_of_a_load_alone(virtual_clock):
    table, database, calls = LookupTable(str, str, ""), {"a": "old", "b": "old"}, []

    async def load(keys):
        calls.append(keys)
        rows = dict(database)
        await asyncio.sleep(10)
        return rows

    first = asyncio.create_task(table.find_or_load(["a", "b"], load))
    await asyncio.sleep(1)
    database["a"] = "new"
    await table.remove("a")

    assert (await table.find_or_load(["a", "b"], load)).tolist() == ["new", "old"]
    assert (await first).tolist() == ["old", "old"]
    assert (await table.find(["a", "b"])).tolist() == ["new", "old"]
    assert calls == [["a", "b"], ["a"]]


async def test_keys_of_another_type_are_not_taken_for_absent_ones():
    table = LookupTable(str, "int64", -1)
    assert await table.find_or_load("1", lambda keys: {"2": 5}) == -1
    with pytest.raises(TypeError, match="keys of type int, but was asked for str"):
        await table.find_or_load("1", lambda keys: {1: 5})
