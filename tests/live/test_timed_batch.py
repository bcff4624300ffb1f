import asyncio
import random

import pytest

from pipeline import Dataset
from tests.live.feeds import arriving, outcomes, taking, timed


async def test_a_batch_closes_when_full_or_that_long_after_its_first_element(virtual_clock):
    dataset = arriving(1, 2, 3, 20, 24, 26, 50, end=52).batch(3, timeout=5, collate=list)
    assert await timed(dataset) == [(3, [1, 2, 3]), (25, [20, 24]), (31, [26]), (52, [50])]


async def test_a_quiet_source_gives_no_empty_batch(virtual_clock):
    assert await arriving(end=100).batch(3, timeout=1).collect() == []


async def test_the_timeout_does_not_interrupt_a_call_upstream(virtual_clock):
    dataset = Dataset.range(3).map(taking(4)).batch(9, timeout=1, collate=list)
    assert await timed(dataset) == [(5, [0]), (9, [1]), (12, [2])]


async def test_ready_elements_make_full_batches():
    dataset = Dataset.range(1000).map(abs).batch(100, timeout=60)
    assert [len(batch) for batch in await dataset.collect()] == [100] * 10


async def test_a_timeout_of_zero_takes_what_is_there(virtual_clock):
    dataset = arriving(1, 1, 1, 2, end=9).batch(9, timeout=0, collate=list)
    seen = await timed(dataset)
    assert [(time, x) for time, batch in seen for x in batch] == [(1, 1)] * 3 + [(2, 2)]


async def test_an_error_or_a_cancelled_read_leaves_the_batch_and_its_deadline(virtual_clock):
    dataset = arriving(1, 2, 4, end=50).map(lambda x: x + 0 // (x - 2))
    async with dataset.batch(9, timeout=10, collate=list).open() as stream:
        with pytest.raises(ZeroDivisionError):
            await anext(stream)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 3)
        assert await anext(stream) == [1, 4]
        assert virtual_clock.now == 11
        assert await outcomes(stream) == []


@pytest.mark.parametrize("seed", range(20))
async def test_batches_match_a_plain_reference(virtual_clock, seed):
    rng = random.Random(seed)
    times, size = sorted(rng.choices(range(100), k=40)), rng.randint(1, 6)
    timeout = rng.randint(0, 8) + 0.5
    expected, rest = [], times
    while rest:
        batch = [time for time in rest[:size] if time < rest[0] + timeout]
        expected.append((batch[-1] if len(batch) == size else batch[0] + timeout, batch))
        rest = rest[len(batch) :]
    dataset = arriving(*times, end=200).batch(size, timeout=timeout, collate=list)
    assert await timed(dataset) == expected
