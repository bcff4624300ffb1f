"""Stages count on no GIL: nothing is lost, repeated or miscounted while their threads overlap."""

import random
import time
from collections import Counter

import pytest

from pipeline import Dataset
from tests.threads.together import THREADS, together


def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


@pytest.mark.parametrize("parallelism", [None, 2])
async def test_a_call_that_ends_as_the_loop_stops_waiting_loses_and_repeats_nothing(parallelism):
    rng, calls, count = random.Random(0), [], 400_000

    def mostly_quick(x):
        calls.append(x)
        if x % 1000 == 999:  # About as long as the loop waits.
            spin(rng.uniform(0.0009, 0.0013))
        return x

    results = await Dataset.range(count).map(mostly_quick, parallelism).collect()

    assert results == sorted(calls) == list(range(count))


async def test_a_checkpoint_of_an_unordered_map_holds_each_element_once(pause_in):
    def nap(x):
        time.sleep(0.0004)
        return x

    dataset, cuts = Dataset.range(40).map(nap, 3, deterministic=False), []
    pause_in("_record", "_admit_pending", seconds=0.003)
    for _ in range(2):
        async with dataset.open() as stream:
            seen = []
            async for x in stream:
                seen.append(x)
                if len(seen) > 20:
                    cuts.append((seen[:], await stream.snapshot()))

    for before, snapshot in cuts:
        async with Dataset.range(40).map(int, name="map(nap)").open(restore=snapshot) as stream:
            assert sorted(before + [x async for x in stream]) == list(range(40))


async def test_closing_while_calls_fail_raises_nothing(pause_in):
    def fail_later(x):
        time.sleep(0.0004)
        return 1 // (x == 0)

    pause_in("_record", "drop", seconds=0.003)
    for _ in range(15):
        assert await Dataset.range(100).map(fail_later, 8).take(1).collect() == [1]


async def test_threads_that_fail_at_once_count_every_error():
    def fail_mostly(x):
        if x % 50 == 0:  # So that the calls do not count as quick, and stay on all threads.
            time.sleep(0.0004)
            return x
        raise ValueError(x)

    def inner(_):
        return Dataset.range(2000).map(fail_mostly, 2, name="fails").ignore_errors()

    async with Dataset.range(4).interleave(inner, 4, num_parallel_calls=4).open() as stream:
        assert len([x async for x in stream]) == 160

    assert {s.name: s.errors for s in stream.stats().stages}["fails"] == 7840


async def test_threads_of_inner_datasets_count_every_element():
    def slow_at_times(x):
        if x % 100 == 0:
            time.sleep(0.0004)
        return x

    def inner(_):
        return Dataset.range(10_000).map(slow_at_times, name="first").map(lambda x: x)

    dataset = Dataset.range(4).parallel_interleave(inner, 4, buffer_output_elements=2000)
    async with dataset.open() as stream:
        assert len([x async for x in stream]) == 40_000

    assert {s.name: s.elements for s in stream.stats().stages}["first"] == 40_000


async def test_the_consumer_may_change_an_element_that_a_thread_has_just_given(pause_in):
    def rows():
        for _ in range(300):
            time.sleep(0.0002)
            yield dict.fromkeys(range(64))

    count = 0
    pause_in("weigh")
    async for row in Dataset.from_generator(rows).prefetch(1):
        count += 1
        end = time.perf_counter() + 0.0005
        while time.perf_counter() < end:
            row["extra"] = None
            del row["extra"]

    assert count == 300


def test_threads_that_open_one_dataset_get_an_epoch_each(pause_in):
    def shuffled():
        return Dataset.range(30).shuffle(30, seed=1)

    dataset, alone = shuffled(), shuffled()
    expected = [tuple(alone) for _ in range(3 * THREADS)]

    pause_in("begin", seconds=0.01)
    orders = together(lambda _: [tuple(dataset) for _ in range(3)])

    assert Counter(order for each in orders for order in each) == Counter(expected)
