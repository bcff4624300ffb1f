import asyncio
import random
import time

import pytest

from pipeline import AUTOTUNE, Dataset
from tests.live.feeds import arriving, timed


def most_in_any(seconds, times):
    return max(sum(start <= time < start + seconds - 1e-9 for time in times) for start in times)


async def test_elements_pass_as_soon_as_the_limit_allows(virtual_clock):
    seen = await timed(Dataset.range(7).throttle(3, per=10))
    assert [time for time, _ in seen] == [0, 0, 0, 10, 10, 10, 20]
    assert virtual_clock.now == 20


async def test_the_window_slides_and_a_quiet_time_saves_nothing_up(virtual_clock):
    seen = await timed(arriving(0, 9, 9, 11, 100, 100, 100).throttle(2, per=10))
    assert [time for time, _ in seen] == [0, 9, 10, 19, 100, 100, 110]


async def test_the_end_is_not_delayed(virtual_clock):
    assert await Dataset.range(2).throttle(2, per=10).drain() == 2
    assert virtual_clock.now == 0


async def test_a_cancelled_read_loses_neither_an_element_nor_the_limit(virtual_clock):
    async with Dataset.range(3).throttle(1, per=10).open() as stream:
        assert await anext(stream) == 0
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 4)
        assert (await anext(stream), virtual_clock.now) == (1, 10)


async def test_a_consumer_that_stalls_gets_no_burst_afterwards(virtual_clock):
    times = []
    async for number in Dataset.range(40).throttle(5):
        times.append(virtual_clock.now)
        await asyncio.sleep(3 if number % 11 == 0 else 0)
    assert most_in_any(1, times) == 5


@pytest.mark.parametrize("parallelism", [None, 4, AUTOTUNE])
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("seed", range(3))
async def test_the_calls_of_a_map_that_follows_keep_the_limit(
    virtual_clock, parallelism, ordered, seed
):
    rng, times = random.Random(seed), []

    async def fetch(number):
        times.append(virtual_clock.now)
        await asyncio.sleep(rng.choice([3, 5]) if number % 50 < 5 else 0.01)
        return number

    dataset = Dataset.range(200).throttle(10).map(fetch, parallelism, ordered)
    assert sorted(await dataset.collect()) == list(range(200))
    assert most_in_any(1, times) == 10


async def test_the_limit_holds_on_a_real_clock():
    start = time.monotonic()
    assert await Dataset.range(31).throttle(10, per=0.02).drain() == 31
    assert time.monotonic() - start >= 0.058  # uvloop's clock counts whole milliseconds.


@pytest.mark.parametrize(("count", "per"), [(0, 1), (1.5, 1), (1, 0), (1, float("nan"))])
def test_a_bad_limit_fails_at_once(count, per):
    with pytest.raises((TypeError, ValueError), match=r"count|per"):
        Dataset.range(1).throttle(count, per)
