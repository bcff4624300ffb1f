import asyncio
import random
import threading
import time

import pytest

from pipeline import AUTOTUNE, Dataset
from tests.live.feeds import outcomes, taking, timed


async def test_equal_keys_run_in_turn_and_hold_no_slot_while_they_wait(virtual_clock):
    dataset = Dataset.from_iterable(["a1", "a2", "a3", "b1", "b2", "c1"])
    seen = await timed(dataset.map(taking(1), 2, deterministic=False, key=lambda x: x[0]))
    assert sorted(seen) == [(1, "a1"), (1, "b1"), (2, "a2"), (2, "b2"), (3, "a3"), (3, "c1")]


async def test_a_long_run_of_one_key_does_not_hold_up_another(virtual_clock):
    dataset = Dataset.from_iterable("a" * 200 + "b").map(taking(1), 2, False, key=str)
    assert (1, "b") in await timed(dataset)


async def test_a_retry_comes_before_the_next_element_with_its_key(virtual_clock):
    calls = []

    async def flaky(number):
        calls.append(number)
        if calls.count(number) < 3:
            raise ConnectionError
        return number

    dataset = Dataset.range(3).map(flaky, 3, key=lambda _: "same", retries=2)
    assert await dataset.collect() == [0, 1, 2]
    assert calls == [0, 0, 0, 1, 1, 1, 2, 2, 2]


async def test_a_failure_frees_its_key_and_a_bad_key_fails_alone():
    dataset = Dataset.from_iterable([1, 0, [], 2]).map(lambda x: 2 // x, 2, key=lambda x: x * 0)
    async with dataset.open() as stream:
        assert await outcomes(stream) == [2, ZeroDivisionError, TypeError, 1]


async def test_a_sync_call_that_timed_out_keeps_its_key_until_it_returns():
    lock, overlapped = threading.Lock(), []

    def write(seconds):
        overlapped.append(lock.locked())
        with lock:
            time.sleep(seconds)

    dataset = Dataset.from_iterable([0.2, 0]).map(write, 2, key=lambda _: 0, timeout=0.1)
    async with dataset.open() as stream:
        assert await outcomes(stream) == [TimeoutError, None]
    assert overlapped == [False, False]


@pytest.mark.parametrize("parallelism", [None, 3, 50, AUTOTUNE])
@pytest.mark.parametrize("seed", range(4))
async def test_updates_by_key_match_a_sequential_run(virtual_clock, parallelism, seed):
    rng, histories = random.Random(seed), {}
    events = [(rng.randrange(7), number) for number in range(300)]

    async def append(key, number):
        history = histories.get(key, ())
        await asyncio.sleep(rng.random())
        histories[key] = (*history, number)
        return number

    dataset = Dataset.from_iterable(events).map(append, parallelism, key=lambda key, _: key)
    assert await dataset.collect() == list(range(300))
    assert histories == {key: tuple(n for k, n in events if k == key) for key in range(7)}
