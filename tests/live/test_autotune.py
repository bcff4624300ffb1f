import asyncio
import random
import statistics

import numpy as np
import pytest

from ops.runtime import ParallelismTuner
from pipeline import AUTOTUNE, Dataset
from tests.live.feeds import taking


class Server:
    """Serves `capacity` calls in a mean of one second. `manner` is how it takes more."""

    def __init__(self, capacity, manner, seed=0, spread=0.3):
        self.capacity, self.calls, self.most = capacity, 0, 0
        self._manner, self._spread = manner, spread
        self._rng = random.Random(seed)
        self._workers = asyncio.Semaphore(capacity)

    async def __call__(self, element):
        self.calls += 1
        self.most = max(self.most, self.calls)
        seconds = self._rng.lognormvariate(-(self._spread**2) / 2, self._spread)
        load = max(1, self.calls / self.capacity)
        try:
            if self._manner == "queues":
                async with self._workers:
                    await asyncio.sleep(seconds)
            elif self._manner == "refuses" and load > 1:
                await asyncio.sleep(seconds / 10)
                raise ConnectionError
            else:
                await asyncio.sleep(seconds * load ** (1.5 if self._manner == "thrashes" else 1))
        finally:
            self.calls -= 1
        return element


async def observe(stream, seconds, pause=0):
    """The throughput over `seconds`, and the median setting in their second half."""
    clock = asyncio.get_running_loop().time
    start, count, settings = clock(), 0, []
    async for _ in stream:
        count += 1
        if pause:
            await asyncio.sleep(pause)
        if clock() > start + seconds / 2 and count % 10 == 0:
            settings.append(stream.stats().stages[1].parallelism)
        if clock() > start + seconds:
            break
    return count / seconds, statistics.median(settings)


@pytest.mark.parametrize("manner", ["queues", "shares", "thrashes", "refuses"])
async def test_it_finds_the_point_at_which_a_server_saturates(virtual_clock, manner):
    dataset = Dataset.counter().map(Server(48, manner), AUTOTUNE).ignore_errors()
    async with dataset.open() as stream:
        rate, setting = await observe(stream, 150)
    assert rate > (0.7 if manner == "refuses" else 0.8) * 48  # There, one too many costs much.
    assert 38 <= setting <= 72


@pytest.mark.parametrize("spread", [0, 1])
async def test_it_keeps_growing_for_calls_that_only_wait(virtual_clock, spread):
    dataset = Dataset.counter().map(Server(10**6, "shares", spread=spread), AUTOTUNE, False)
    async with dataset.take(8000).open() as stream:
        assert len([x async for x in stream]) == 8000
    assert stream.stats().stages[1].parallelism >= 500
    assert virtual_clock.now < 150


@pytest.mark.parametrize("manner", ["shares", "thrashes", "refuses"])
async def test_it_backs_off_when_the_server_slows_and_returns_after(virtual_clock, manner):
    server = Server(48, manner)
    async with Dataset.counter().map(server, AUTOTUNE).ignore_errors().open() as stream:
        for capacity, seconds in [(48, 60), (8, 300), (48, 100)]:
            server.capacity = capacity
            _, setting = await observe(stream, seconds)
            assert 0.75 * capacity <= setting <= 1.75 * capacity


async def test_it_does_not_grow_for_a_consumer_that_is_the_limit(virtual_clock):
    async with Dataset.counter().map(Server(10**6, "shares"), AUTOTUNE).open() as stream:
        rate, setting = await observe(stream, 150, pause=0.1)
    assert rate > 9
    assert setting < 40


async def test_it_keeps_up_with_a_source_that_is_the_limit(virtual_clock):
    dataset = Dataset.counter().map(taking(0.05)).map(Server(10**6, "shares"), AUTOTUNE)
    assert await dataset.take(2000).drain() == 2000
    assert virtual_clock.now < 1.15 * 100


@pytest.mark.parametrize("seed", range(3))
async def test_it_never_changes_results(virtual_clock, seed):
    server = Server(20, "shares", seed, spread=1)
    dataset = Dataset.range(1500).map(server, AUTOTUNE).filter(lambda x: x % 3).prefetch()
    assert await dataset.collect() == [x for x in range(1500) if x % 3]
    assert server.most > 10


async def test_large_elements_keep_the_calls_within_the_memory_limit(virtual_clock):
    huge = np.broadcast_to(np.uint8(0), 32 * 2**20)  # It weighs that much, but takes no memory.
    server = Server(10**6, "shares")
    await Dataset.range(600).map(lambda _: server(huge), AUTOTUNE).drain()
    assert 4 <= server.most <= 256 // 32


def test_no_more_threads_are_tried_until_the_calls_leave_a_core_idle():
    def limits_for(cpu_seconds):
        for _ in range(500):
            tuner.record(tuner.round, 0.01, tuner.limit, succeeded=True, cpu_seconds=cpu_seconds)
            yield tuner.limit

    tuner = ParallelismTuner(64, cores=2)  # Real threads get no certain share of a busy machine.
    assert set(limits_for(0.01)) == {2}
    assert max(limits_for(0.001)) > 8


async def bursts(size, element=None):
    while True:
        await asyncio.sleep(size)
        for _ in range(size):
            yield element


async def test_prefetch_grows_until_it_hides_a_bursty_source(virtual_clock):
    dataset = Dataset.from_generator(bursts, args=(100,)).prefetch().map(taking(1))
    assert await dataset.take(4000).drain() == 4000
    assert virtual_clock.now < 4000 / 0.8  # With no buffer it takes 8,000.


async def test_prefetch_stays_small_before_a_slow_consumer(virtual_clock):
    async with Dataset.counter().map(taking(1)).prefetch().open() as stream:
        for _ in range(300):
            await anext(stream)
            await asyncio.sleep(2)
        assert stream.stats().stages[-1].buffered <= 4


async def test_prefetch_grows_no_further_than_max_bytes(virtual_clock):
    source = Dataset.from_generator(bursts, args=(100, bytes(10_000)))
    async with source.prefetch(max_bytes=100_000).open() as stream:
        held = []
        for _ in range(1000):
            await anext(stream)
            await asyncio.sleep(1)
            held.append(stream.stats().stages[-1].buffered)
    assert 8 <= max(held) <= 10
