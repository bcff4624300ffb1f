import asyncio

import pytest

from pipeline import Dataset
from tests.live.feeds import arriving, outcomes, taking, timed


async def test_both_sides_get_every_element_in_order():
    seen = []
    dataset = Dataset.range(5000).tap(lambda copy: copy.batch(7, collate=list).map(seen.extend))
    assert await dataset.collect() == seen == list(range(5000))


async def test_the_sides_overlap_and_the_stream_ends_with_the_branch(virtual_clock):
    await Dataset.range(10).tap(lambda copy: copy.map(taking(3))).map(taking(2)).drain()
    assert virtual_clock.now == 30


@pytest.mark.parametrize(("main", "branch"), [(0, 1), (1, 0)])
async def test_the_slower_side_sets_the_pace(virtual_clock, main, branch):
    made = []

    async def source():
        for number in range(10**6):
            made.append(number)
            await asyncio.sleep(0.01)
            yield number

    dataset = Dataset.from_generator(source).tap(lambda copy: copy.map(taking(branch)))
    async with dataset.map(taking(main)).open() as stream:
        async for _ in stream:
            if virtual_clock.now > 100:
                break
    assert 95 <= len(made) <= 110


async def test_a_branch_has_timers_of_its_own(virtual_clock):
    seen = []

    def branch(copy):
        return copy.batch(9, timeout=5, collate=list).map(
            lambda batch: seen.append((virtual_clock.now, batch))
        )

    assert await timed(arriving(1, 2, 20, end=99).tap(branch)) == [(1, 1), (2, 2), (20, 20)]
    assert seen == [(6, [1, 2]), (25, [20])]


async def test_an_error_in_the_branch_reaches_the_consumer_and_both_go_on():
    seen = []
    dataset = Dataset.range(-2, 3).tap(lambda copy: copy.map(lambda x: 2 // x).map(seen.append))
    async with dataset.open() as stream:
        read = await outcomes(stream)
    assert read.index(ZeroDivisionError) >= 2
    read.remove(ZeroDivisionError)
    assert (read, seen) == ([-2, -1, 0, 1, 2], [-1, -2, 2, 1])


async def test_an_error_in_the_branch_does_not_wait_for_a_quiet_source(virtual_clock):
    dataset = arriving(0, 500).tap(lambda copy: copy.map(taking(2)).map(lambda x: 1 / x))
    async with dataset.open() as stream:
        assert await anext(stream) == 0
        with pytest.raises(ZeroDivisionError):
            await anext(stream)
        assert virtual_clock.now == 2
        assert await outcomes(stream) == [500]


async def test_an_error_upstream_is_raised_once_and_the_branch_never_sees_it():
    seen = []
    dataset = Dataset.range(-1, 2).map(lambda x: 1 // x).tap(lambda copy: copy.map(seen.append))
    async with dataset.open() as stream:
        assert await outcomes(stream) == [-1, ZeroDivisionError, 1]
    assert seen == [-1, 1]


async def test_after_a_take_the_branch_still_deals_with_what_it_was_given(virtual_clock):
    seen = []
    dataset = Dataset.counter().tap(lambda copy: copy.map(taking(1)).map(seen.append)).take(3)
    assert await dataset.collect() == seen == [0, 1, 2]


async def test_after_a_take_the_error_of_the_branch_is_still_raised(virtual_clock):
    dataset = Dataset.counter().tap(lambda copy: copy.map(taking(1)).map(lambda x: 1 / x))
    with pytest.raises(ZeroDivisionError):
        await dataset.take(1).collect()


async def test_a_branch_that_ends_early_does_not_hold_the_stream_up():
    seen = []
    dataset = Dataset.range(9000).tap(lambda copy: copy.take(2).map(seen.append))
    assert await dataset.drain() == 9000
    assert seen == [0, 1]


async def test_taps_can_be_nested_and_repeated():
    inner, outer = [], []

    def branch(copy):
        return copy.tap(lambda again: again.map(inner.append)).map(outer.append)

    assert await Dataset.range(3).tap(branch).repeat(50).collect() == [0, 1, 2] * 50
    assert inner == outer == [0, 1, 2] * 50


async def test_leaving_the_stream_stops_the_branch(virtual_clock):
    async with Dataset.counter().tap(lambda copy: copy.map(taking(99))).open() as stream:
        await anext(stream)
        await asyncio.sleep(1)
    assert virtual_clock.now == 1


@pytest.mark.parametrize(
    "branch", [lambda copy: None, lambda copy: Dataset.range(1), lambda c: Dataset.zip(c, c)]
)
def test_a_branch_must_build_on_what_it_is_given(branch):
    with pytest.raises((TypeError, ValueError), match="branch must"):
        Dataset.range(1).tap(branch)
