"""The design's promises hold on workers, of either executor."""

import asyncio
import itertools
import os
import threading
import time

import pytest

from pipeline import CheckpointError, Dataset
from tests.scale.operators import OPERATORS, Refused
from tests.scale.witness import Log, eventually, outcomes_of
from tests.sources import read_on, worker_threads


def numbers(count):
    """With failures of its own, which must keep their places too."""
    return Dataset.range(count).map(lambda x: x + 0 // (x % 17 - 7), executor="inline")


def plain(events):
    return [repr(event) if isinstance(event, Exception) else event for event in events]


async def read_one(stream):
    """The next element or error, or `None`, after as many cancelled reads as fit before it."""
    while True:
        try:
            async with asyncio.timeout(0.001):
                return await anext(stream, None)
        except TimeoutError:
            pass
        except (Refused, ZeroDivisionError) as error:
            return repr(error)


@pytest.mark.parametrize("name", OPERATORS)
async def test_order_errors_cancelled_reads_and_checkpoints(name, executor):
    local, remote = (OPERATORS[name](numbers(20), each) for each in ("thread", executor))
    expected, events, snapshots = plain(await outcomes_of(local)), [], []

    async with remote.open() as stream:
        while None not in events:
            snapshots.append(await stream.snapshot())
            events.append(await read_one(stream))

    assert events[:-1] == expected
    assert not worker_threads()
    if name == "flat_map":
        with pytest.raises(CheckpointError):
            await local.open(restore=snapshots[5]).__aenter__()
    else:
        for position, snapshot in enumerate(snapshots):
            async with local.open(restore=snapshot) as stream:
                assert plain(await read_on(stream)) == expected[position:], position
    # The stages are the same for both executors, and each new pool takes long to start.
    if executor != "process" or name == "flat_map":
        async with remote.open(restore=snapshots[6]) as stream:
            assert plain(await read_on(stream)) == expected[6:]


@pytest.mark.parametrize("name", ["map parallel", "parallel_interleave", "flat_map"])
async def test_a_local_checkpoint_resumes_on_workers(name, executor):
    local, remote = (OPERATORS[name](numbers(30), each) for each in ("thread", executor))
    async with local.open() as stream:
        for _ in range(5):
            await read_one(stream)
        snapshot = await stream.snapshot()
        rest = plain(await read_on(stream))

    if name == "flat_map":
        with pytest.raises(CheckpointError, match="local executor"):
            await remote.open(restore=snapshot).__aenter__()
    else:
        async with remote.open(restore=snapshot) as stream:
            assert plain(await read_on(stream)) == rest


async def test_large_chunks_change_nothing(executor):
    def build(executor):
        dataset = Dataset.range(6).parallel_interleave(
            lambda i: range(i * 5000, i * 5000 + 4000 + i), 4, 3, executor=executor
        )
        dataset = dataset.map(lambda x: x + 0 // (x % 997), 2, executor=executor)
        return dataset.filter(lambda x: x % 7, executor=executor)

    assert plain(await outcomes_of(build(executor))) == plain(await outcomes_of(build("inline")))


async def test_a_sloppy_map_overtakes_a_slow_call(executor, log):
    def call(x):
        if x == 0:
            log.block_until_written()
        return x

    seen = []
    async for x in Dataset.range(50).map(call, 2, False, executor=executor):
        seen.append(x)
        if len(seen) == 49:
            log.add()

    assert (sorted(seen), seen[-1]) == (list(range(50)), 0)


@pytest.mark.parametrize("operator", ["map", "parallel_interleave"])
async def test_results_do_not_wait_for_a_blocked_call(operator, executor, log):
    def call(x):
        if x == 700:
            log.block_until_written()
        return x

    dataset = Dataset.range(1000).map(call, executor=executor)
    if operator == "parallel_interleave":
        dataset = Dataset.range(1).parallel_interleave(
            lambda _: map(call, range(1000)), 1, executor=executor
        )

    seen = []
    async for x in dataset:
        seen.append(x)
        if x == 699:
            log.add()

    assert seen == list(range(1000))


async def test_a_slow_consumer_holds_the_workers_back(executor, tmp_path):
    made, mapped = Log(tmp_path / "made"), Log(tmp_path / "mapped")

    def endless(_):
        while True:
            yield made.add()

    inner = Dataset.range(2).parallel_interleave(endless, 2, 1, False, 10, executor=executor)
    async with inner.map(lambda _: mapped.add(), 2, executor=executor).open() as stream:
        for _ in range(3):
            await anext(stream)
        await asyncio.sleep(0.3)

    assert len(mapped.lines()) <= 100
    assert len(made.lines()) <= 120


async def test_results_are_limited_in_bytes(executor, log):
    class Large:
        nbytes = 100 * 2**20

        def __init__(self, _):
            log.add()

    async with Dataset.counter().map(Large, executor=executor).open() as stream:
        for _ in range(20):
            await anext(stream)
            await asyncio.sleep(0.002)
        await asyncio.sleep(0.1)

    assert len(log.lines()) <= 20 + 4


async def test_take_causes_no_needless_call(executor, log):
    dataset = Dataset.counter().filter(lambda x: log.add(x) or x % 2, executor=executor)

    assert await dataset.take(20).collect() == list(range(1, 40, 2))
    assert len(log.lines()) == 40


async def test_without_read_ahead_calls_are_made_only_while_the_consumer_waits(executor, log):
    async with Dataset.counter().map(log.add, executor=executor).open(read_ahead=False) as stream:
        for count in range(1, 6):
            await anext(stream)
            await asyncio.sleep(0.02)
            assert len(log.lines()) == count


async def test_calls_stay_within_the_limit_and_equal_keys_do_not_overlap(executor):
    async def call(x):
        start = time.monotonic()
        await asyncio.sleep(0.01)
        return x % 5, start, time.monotonic()

    calls = await Dataset.range(40).map(call, 3, key=lambda x: x % 5, executor=executor).collect()

    for key, start, _ in calls:
        running = [other for other, since, until in calls if since <= start < until]
        assert len(running) <= 3
        assert running.count(key) == 1


async def test_a_generator_has_one_home_and_is_closed_there(executor, log):
    def generate(_):
        try:
            while True:
                yield os.getpid(), threading.get_ident()
        finally:
            log.add((os.getpid(), threading.get_ident()))

    dataset = Dataset.range(3).parallel_interleave(generate, 3, executor=executor)
    homes = await dataset.take(9000).collect()

    assert sorted(map(str, set(homes))) == sorted(log.lines())
    assert len(log.lines()) == 3


async def test_leaving_cancels_a_call_once_and_reports_errors_in_clean_up(executor, log):
    async def call(_):
        try:
            log.add("started")
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(0.01)
            raise KeyError("in finally")

    with pytest.raises(KeyError, match="in finally"):  # noqa: PT012
        async with Dataset.range(1).map(call, executor=executor).open() as stream:
            read = asyncio.ensure_future(anext(stream))
            await eventually(log.lines)
            read.cancel()


async def test_neither_a_checkpoint_nor_finish_waits_for_a_silent_source(executor):
    async def feed(start):
        yield start
        await asyncio.Event().wait()

    dataset = Dataset.range(3).parallel_interleave(feed, 3, executor=executor, resume="live")
    async with dataset.open() as stream:
        assert [await anext(stream) for _ in range(3)] == [0, 1, 2]
        await stream.snapshot()
        stream.finish()
        assert await read_on(stream) == []


async def test_a_finished_stream_loses_nothing_and_resumes(executor):
    dataset = Dataset.range(4).parallel_interleave(
        lambda i: Dataset.range(i * 5000, i * 5000 + 5000), 2, executor=executor
    )
    async with dataset.open() as stream:
        seen = [await anext(stream)]
        stream.finish()
        seen += await read_on(stream)
        snapshot = await stream.snapshot()

    assert len(seen) < 20_000
    async with dataset.open(restore=snapshot) as stream:
        assert sorted(seen + await read_on(stream)) == list(range(20_000))


async def test_finish_lets_out_all_that_the_sources_have_given(executor, log):
    given = Dataset.counter().map(lambda x: log.add(x) or x, executor="inline")
    dataset = given.parallel_interleave(lambda x: [x] * 3, 2, executor=executor)

    async with dataset.map(abs, executor=executor).open() as stream:
        seen = [await anext(stream)]
        stream.finish()
        seen += await read_on(stream)

    assert sorted(seen) == [int(x) for x in log.lines() for _ in range(3)]


async def test_an_iterator_on_a_worker_must_be_resumable_for_a_checkpoint(executor):
    dataset = Dataset.range(1).flat_map(lambda _: itertools.count(), executor=executor)
    async with dataset.open() as stream:
        await anext(stream)
        with pytest.raises(CheckpointError, match='resume="replay"'):
            await stream.snapshot()
        assert await anext(stream) == 1
