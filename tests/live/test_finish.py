import asyncio
import random
import threading

import anyio
import pytest

from pipeline import AUTOTUNE, Dataset
from tests.live.feeds import left_in, outcomes, queue_of, taking

# Each gives every element of its input exactly once.
PIPELINES = {
    "alone": lambda ds: ds,
    "fused": lambda ds: ds.map(abs).filter(lambda x: True),
    "thread": lambda ds: ds.map(abs, executor="thread"),
    "async": lambda ds: ds.map(taking(0.7)),
    "parallel": lambda ds: ds.map(taking(3), 4),
    "sloppy": lambda ds: ds.map(taking(3), AUTOTUNE, False),
    "keyed": lambda ds: ds.map(taking(2), 4, key=lambda x: x % 3),
    "prefetch": lambda ds: ds.prefetch(8).map(taking(1)),
    "batch": lambda ds: ds.batch(7).unbatch(),
    "timed batch": lambda ds: ds.batch(7, timeout=2).map(taking(1)).unbatch(),
    "rebatch": lambda ds: ds.batch(3).rebatch(5).unbatch(),
    "shuffle": lambda ds: ds.shuffle(10, seed=1),
    "throttle": lambda ds: ds.throttle(3, per=2).map(taking(1), 2),
    "window": lambda ds: ds.window(4).flat_map(lambda window: window),
    "group": lambda ds: ds.group_by_window(lambda x: x % 3, lambda _, xs: xs, 4),
    "arrival time": lambda ds: ds.window_by_time(5).flat_map(lambda window: window[2]),
    "event time": lambda ds: ds.window_by_time(5, timestamp=float).flat_map(lambda w: w[2]),
    "tap": lambda ds: ds.tap(lambda copy: copy.map(taking(1))),
    "interleave": lambda ds: ds.interleave(lambda x: [x], 3),
    "parallel interleave": lambda ds: ds.parallel_interleave(lambda x: taking(1)([x]), 3),
    "inner": lambda ds: Dataset.range(1).flat_map(lambda _: ds.prefetch(4)),
    "inner, in parallel": lambda ds: Dataset.range(2).parallel_interleave(lambda _: ds, 2, 1, True),
    "merge": lambda ds: Dataset.merge(ds, ds).map(taking(1)),
    "sample": lambda ds: Dataset.sample_from_datasets([ds, ds], seed=1).map(taking(1)),
    "repeat": lambda ds: ds.take(5).prefetch(2).repeat(),
    "concatenate": lambda ds: ds.take(5).concatenate(ds).batch(3).unbatch(),
    "enumerate": lambda ds: ds.enumerate().map(lambda _, x: x).ignore_errors().unique(),
}


async def finished_at_random(dataset, put, seed):
    """What `dataset` gives if it is finished while 60 numbers are being put in its source."""
    rng, loop = random.Random(seed), asyncio.get_running_loop()

    async def produce():
        for number in range(60):
            await asyncio.sleep(rng.choice([0, 0, 0, 1, 2]))
            put(number)

    async with dataset.open() as stream:
        loop.call_at(rng.randrange(25), stream.finish)
        seen, _ = await asyncio.gather(outcomes(stream), produce())
    return seen


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", PIPELINES)
async def test_every_item_comes_out_or_is_still_in_its_queue(virtual_clock, name, seed):
    queue = asyncio.Queue()
    dataset = PIPELINES[name](Dataset.from_queue(queue))
    seen = await finished_at_random(dataset, queue.put_nowait, seed)
    assert queue.qsize() > 0
    assert sorted(seen + left_in(queue)) == list(range(60))


@pytest.mark.parametrize("seed", range(20))
async def test_every_item_comes_out_or_is_still_in_its_memory_stream(virtual_clock, seed):
    send, receive = anyio.create_memory_object_stream(60)
    with send:
        dataset = Dataset.from_iterable(receive).map(taking(1), 2)
        seen = await finished_at_random(dataset, send.send_nowait, seed)
    with receive:
        assert seen + [item async for item in receive] == list(range(60))


@pytest.mark.parametrize("turns", range(-3, 4))
@pytest.mark.parametrize("kind", ["queue", "memory stream"])
async def test_an_item_that_races_with_finish_is_not_lost(kind, turns):
    queue, (send, receive) = asyncio.Queue(), anyio.create_memory_object_stream(1)
    dataset = Dataset.from_queue(queue) if kind == "queue" else Dataset.from_iterable(receive)
    put = queue.put_nowait if kind == "queue" else send.send_nowait
    with send, receive:
        async with dataset.open() as stream:
            reader = asyncio.create_task(outcomes(stream))
            await asyncio.sleep(0.002)
            first, second = [lambda: put(1), stream.finish][:: 1 if turns >= 0 else -1]
            first()
            for _ in range(max(turns, -turns - 1)):
                await asyncio.sleep(0)
            second()
            seen = await reader
        assert len(seen) + queue.qsize() + receive.statistics().current_buffer_used == 1


async def test_a_branch_gets_all_that_the_consumer_got(virtual_clock):
    stored = []

    def store(copy):
        return copy.batch(7, collate=list).map(taking(5)).map(stored.extend)

    queue = asyncio.Queue()
    seen = await finished_at_random(Dataset.from_queue(queue).tap(store), queue.put_nowait, 0)
    assert seen == stored != []


async def test_it_waits_for_no_source_and_no_timer(virtual_clock):
    dataset = Dataset.from_queue(queue_of([1, 2])).batch(9, timeout=99, collate=list)
    async with dataset.window_by_time(1000).open() as stream:
        asyncio.get_running_loop().call_at(3, stream.finish)
        assert await outcomes(stream) == [(None, 0, [[1, 2]])]
    assert virtual_clock.now == 3


async def test_a_generator_is_closed_and_all_that_it_gave_comes_out(virtual_clock):
    given, closed = [], []

    async def ticks():
        try:
            while True:
                given.append(len(given))
                yield given[-1]
                await asyncio.sleep(1)
        finally:
            await asyncio.sleep(1)
            closed.append(True)

    async with Dataset.from_generator(ticks).prefetch(9).map(taking(3)).open() as stream:
        asyncio.get_running_loop().call_at(5.5, stream.finish)
        assert await outcomes(stream) == given == list(range(6))
    assert closed == [True]


async def test_an_item_that_a_thread_is_fetching_still_comes_out():
    asked, answered = threading.Event(), threading.Event()

    def poll():
        asked.set()
        answered.wait()
        yield "in flight"
        yield "never asked for"

    async with Dataset.from_generator(poll).open() as stream:
        reader = asyncio.create_task(outcomes(stream))
        await asyncio.to_thread(asked.wait)
        stream.finish()
        asyncio.get_running_loop().call_later(0.01, answered.set)
        assert await reader == ["in flight"]


async def test_it_can_be_called_first_twice_from_a_thread_and_after_the_end():
    queue = queue_of([1])
    async with Dataset.from_queue(queue).open() as stream:
        await asyncio.to_thread(stream.finish)
        stream.finish()
        assert await outcomes(stream) == []
    stream.finish()
    assert left_in(queue) == [1]


async def test_it_completes_no_cache():
    cached = Dataset.range(100).cache()
    async with cached.open() as stream:
        await anext(stream)
        stream.finish()
        assert len(await outcomes(stream)) < 99
    assert await cached.collect() == list(range(100))


def test_a_blocking_stream_finishes_too():
    with Dataset.counter().prefetch(4).open_sync() as stream:
        seen = [next(stream)]
        stream.finish()
        seen += stream
    assert seen == list(range(len(seen)))
