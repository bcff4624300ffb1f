import asyncio
import time

import pytest

from pipeline import Dataset
from tests.live.feeds import arriving, outcomes, taking


async def stats_of(dataset):
    async with dataset.open() as stream:
        await outcomes(stream)
    return stream.stats()


def column(stats, field):
    return [getattr(stage, field) for stage in stats.stages]


@pytest.mark.parametrize("executor", ["auto", "inline", "thread"])
async def test_fused_steps_are_counted_one_by_one(executor):
    dataset = (
        Dataset.range(10_000)
        .map(lambda x: x + 0 // (x % 1000), executor=executor, name="check")
        .filter(lambda x: x % 2, executor=executor, name="odd")
        .map(abs, executor=executor)
        .batch(100)
    )
    assert "fused" in dataset.explain()
    stats = await stats_of(dataset)
    assert column(stats, "name") == ["range", "check", "odd", "map(abs)", "batch"]
    assert column(stats, "elements") == [10_000, 9990, 5000, 5000, 50]
    assert column(stats, "errors") == [0, 10, 0, 0, 0]


@pytest.mark.parametrize("executor", ["inline", "thread"])
@pytest.mark.parametrize("place", range(3))
async def test_the_slow_one_of_fused_steps_is_the_bottleneck(executor, place):
    dataset = Dataset.range(40)
    for index in range(3):
        work = (lambda x: time.sleep(0.001) or x) if index == place else abs
        dataset = dataset.map(work, executor=executor, name=str(index))
    bottleneck = (await stats_of(dataset)).bottleneck
    assert (bottleneck.name, bottleneck.executor) == (str(place), executor)


async def test_the_bottleneck_is_the_busiest_stage_for_its_parallelism(virtual_clock):
    dataset = Dataset.range(100).map(taking(8), 16, name="fetch").map(taking(2), 2, name="store")
    stats = await stats_of(dataset)
    assert column(stats, "busy_seconds") == pytest.approx([0, 800, 200], abs=0.1)
    assert column(stats, "parallelism") == [1, 16, 2]
    assert stats.bottleneck is stats.stages[2]


@pytest.mark.parametrize("parallelism", [None, 4])
async def test_an_async_function_that_never_waits_is_timed_too(parallelism):
    async def spin(x):
        end = time.perf_counter() + 0.002
        while time.perf_counter() < end:
            pass
        return x

    stats = await stats_of(Dataset.range(20).map(spin, parallelism).map(taking(0), name="quick"))
    assert stats.stages[1].busy_seconds >= 0.02  # uvloop's clock counts whole milliseconds.


@pytest.mark.parametrize("parallelism", [None, 1, 4])
async def test_busy_seconds_grow_while_a_stage_runs(virtual_clock, parallelism):
    async with Dataset.counter().map(taking(1), parallelism).open() as stream:
        for _ in range(40):
            await anext(stream)
        assert stream.stats().stages[1].busy_seconds == pytest.approx(40, abs=4)


async def test_a_source_that_keeps_the_rest_waiting_is_the_bottleneck(virtual_clock):
    stats = await stats_of(arriving(*range(0, 100, 5)).map(taking(1)).batch(3, timeout=50))
    assert stats.bottleneck.name == "from_generator(feed)"


@pytest.mark.parametrize(("seconds", "expected"), [(0.09, "throttle"), (0.11, "work")])
async def test_a_throttle_is_the_bottleneck_just_when_it_sets_the_pace(
    virtual_clock, seconds, expected
):
    stats = await stats_of(Dataset.range(500).throttle(10).map(taking(seconds), name="work"))
    assert stats.bottleneck.name == expected


async def test_a_slow_branch_is_the_bottleneck(virtual_clock):
    dataset = Dataset.range(20).tap(lambda copy: copy.map(taking(3), name="audit")).map(taking(1))
    assert (await stats_of(dataset)).bottleneck.name == "audit"


async def test_inner_datasets_and_passes_share_their_rows(virtual_clock):
    def read(_):
        return Dataset.range(5).map(taking(4), name="page")

    dataset = Dataset.range(16).parallel_interleave(read, 8).repeat(2).map(taking(1), name="store")
    stats = await stats_of(dataset)
    (page,) = [stage for stage in stats.stages if stage.name == "page"]
    assert (page.elements, page.parallelism, round(page.busy_seconds)) == (160, 8, 640)
    assert stats.bottleneck.name == "store"


async def test_buffered_is_what_a_stage_holds_now(virtual_clock):
    dataset = arriving(*range(1, 9), end=999).window_by_time(5).batch(9).prefetch(2)
    async with dataset.open() as stream:
        assert column(stream.stats(), "elements") == [0] * 4
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 7.5)
        assert column(stream.stats(), "buffered") == [0, 3, 1, 0]
    assert column(stream.stats(), "buffered") == [0] * 4


async def test_it_prints_as_a_table_with_one_line_a_stage(virtual_clock):
    stats = await stats_of(Dataset.range(1200).map(taking(1), 4, name="two\nlines"))
    assert str(stats).splitlines() == [
        "stage         elements  errors    busy s  buffered  parallel  executor",
        "range            1,200       0     0.000         0         1  inline",
        "'two\\nlines'     1,200       0  1200.000         0         4  inline    <- bottleneck",
    ]


def test_a_blocking_stream_has_them_too():
    with Dataset.range(5).map(abs).open_sync() as stream:
        list(stream)
        assert column(stream.stats(), "elements") == [5, 5]
