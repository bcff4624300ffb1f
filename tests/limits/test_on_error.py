"""`on_error=` takes the failures of its own stage, and no others."""

import asyncio
import threading

import pytest

from pipeline import UNKNOWN, Dataset, RateLimit
from tests.limits.helpers import DeadLetters, events, read

pytestmark = pytest.mark.usefixtures("virtual_clock")


def upstream(x):
    if x % 5 == 1:
        raise KeyError(x)
    return x


def own(x, rng=None):
    if x % 3 == 2:
        raise ValueError(f"bad {x}")
    return x + 100


async def own_slowly(x):
    await asyncio.sleep(x * 7 % 5)
    return own(x)


def each(xs):
    return list(map(own, xs))


STAGES = {
    "sync": lambda d, **o: d.map(own, **o),
    "async": lambda d, **o: d.map(own_slowly, **o),
    "parallel": lambda d, **o: d.map(own_slowly, 4, **o),
    "threads": lambda d, **o: d.map(own, 4, **o),
    "retried": lambda d, **o: d.map(own_slowly, 4, retries=2, limit=RateLimit(2), **o),
    "key": lambda d, **o: d.map(lambda x: x + 100, 4, key=own, **o),
    "cost": lambda d, **o: d.map(lambda x: x + 100, limit=RateLimit(999).by(own), **o),
    "filter": lambda d, **o: d.filter(own, **o).map(own_plus),
    "random_map": lambda d, **o: d.random_map(own, 1, num_parallel_calls=2, **o),
    "map_batch": lambda d, **o: d.map_batch(each, 4, split_on=ValueError, **o),
    "map_batch key": lambda d, **o: d.map_batch(each, 4, num_parallel_calls=2, key=own, **o),
    "collate": lambda d, **o: d.map_batch(list, 4, collate=each, split_on=ValueError, **o),
}
every_stage = pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)


def own_plus(x):
    return x + 100


NUMBERS = Dataset.range(13).map(upstream)
GIVEN = [100, "1", 103, 104, "6", 107, 109, 110, "11", 112]
DEAD = [2, 5, 8]


@every_stage
async def test_it_takes_the_failures_of_its_stage_in_order(stage):
    dead = []
    dataset = stage(NUMBERS, on_error=lambda error, x: dead.append((str(error), x)))
    assert await read(dataset) == GIVEN
    assert dead == [(f"bad {x}", x) for x in DEAD]


@every_stage
async def test_each_is_handled_once_wherever_a_run_resumes(stage):
    for count in range(len(GIVEN)):
        dead = DeadLetters()
        dataset = stage(NUMBERS, on_error=dead)
        async with dataset.open() as stream:
            for _ in range(count):
                await asyncio.gather(anext(stream), return_exceptions=True)
            await asyncio.sleep(3)
            snapshot = await stream.snapshot()
        assert await read(dataset, restore=snapshot) == GIVEN[count:]
        assert dead == DEAD


@every_stage
async def test_it_can_be_added_to_a_run_that_resumes(stage):
    async with stage(NUMBERS).open() as stream:
        await anext(stream)
        await asyncio.sleep(30)
        snapshot = await stream.snapshot()
    dead = DeadLetters()
    assert await read(stage(NUMBERS, on_error=dead), restore=snapshot) == GIVEN[1:]
    assert dead == DEAD


async def test_a_failure_that_comes_during_a_checkpoint_is_saved_unhandled():
    class Slow(DeadLetters):
        async def state_dict(self):
            return await asyncio.sleep(10, super().state_dict())

    dead = Slow()
    dataset = Dataset.range(2, 5).map(own_slowly, 4, on_error=dead)
    async with dataset.open(state={"dead": dead}) as stream:
        reading = asyncio.create_task(events(stream))
        await asyncio.sleep(0.5)
        snapshot = await stream.snapshot()
        assert await reading == [103, 104]
    assert await read(dataset, restore=snapshot, state={"dead": dead}) == [103, 104]
    assert dead == [2]


async def test_the_error_of_an_iterator_that_feeds_the_stage_is_not_its_own():
    def numbers():
        yield from range(300)
        raise OSError("source")

    dead = DeadLetters()
    assert (await read(Dataset.from_generator(numbers).map(own, on_error=dead)))[-1] == "source"
    assert dead == list(range(2, 300, 3))


async def test_the_same_line_twice_makes_two_stages():
    dataset, dead = Dataset.range(3), DeadLetters()
    for handler in (None, dead):
        dataset = dataset.map(own, on_error=handler)
    assert await read(dataset) == [200, "bad 2"]
    assert dead == [101]


async def test_what_it_raises_takes_the_place_of_the_element():
    def bury(error, x):
        raise OSError(f"disk full at {x}")

    assert await read(Dataset.range(4).map(own, on_error=bury)) == [100, 101, "disk full at 2", 103]


@pytest.mark.parametrize("error", [ImportError("no such module"), SystemExit("leave")])
async def test_an_error_that_no_element_is_to_blame_for_gets_through(error):
    def call(x):
        raise error

    with pytest.raises(type(error)):
        await Dataset.range(2).map(call, on_error=DeadLetters()).drain()


async def test_a_sync_one_has_one_thread_and_a_cancelled_read_does_not_cut_an_async_one_short():
    threads, dead = set(), []
    await (
        Dataset.range(30)
        .map(own_slowly, 8, on_error=lambda *_: threads.add(threading.current_thread()))
        .drain()
    )
    assert len(threads - {threading.current_thread()}) == len(threads) == 1

    async def bury(error, x):
        dead.append(await asyncio.sleep(5, x))

    async with Dataset.range(2, 4).map(own, on_error=bury).open() as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 1)
        assert (await anext(stream), dead) == (103, [2])


async def test_the_length_is_unknown_and_the_errors_are_counted():
    dataset = Dataset.range(6).map(own, retries=2, on_error=DeadLetters())
    assert dataset.cardinality() == UNKNOWN
    async with dataset.open() as stream:
        await events(stream)
    stage = stream.stats().stages[-1]
    assert (stage.elements, stage.errors) == (4, 2)
