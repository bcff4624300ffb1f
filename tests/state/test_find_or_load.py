import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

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
