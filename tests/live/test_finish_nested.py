"""`finish()` where datasets are nested, tapped or repeated."""

import asyncio
import contextlib

import pytest

from pipeline import Dataset
from tests.catalogue import read_events

NESTINGS = {
    "flat_map": lambda d, f: d.flat_map(f),
    "interleave": lambda d, f: d.interleave(f, 2),
    "parallel_interleave": lambda d, f: d.parallel_interleave(f, 2),
    "sloppy": lambda d, f: d.parallel_interleave(f, 2, sloppy=True),
}
every_nesting = pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)


async def finished(dataset, after=1):
    """What comes out of a stream that finishes `after` some seconds, and its snapshot."""
    async with dataset.open() as stream:
        asyncio.get_running_loop().call_later(after, stream.finish)
        return await read_events(stream), await stream.snapshot()


def queued(items):
    queue = asyncio.Queue()
    for item in items:
        queue.put_nowait(item)
    return Dataset.from_queue(queue)


@every_nesting
@pytest.mark.parametrize(
    "inner",
    [
        Dataset.from_iterable,
        lambda xs: Dataset.from_tensor_slices(xs).batch(2).unbatch().prefetch(),
        lambda xs: Dataset.from_iterable(xs[:1]).concatenate(Dataset.from_iterable(xs[1:])),
    ],
)
async def test_data_that_was_taken_comes_out_of_inner_datasets(nest, inner, virtual_clock):
    groups = queued(range(20)).batch(3, collate=list).shuffle(99)

    events, _ = await finished(nest(groups, inner))

    assert sorted(events) == list(range(20))


@every_nesting
async def test_endless_inner_datasets_pause_and_no_more_are_opened(nest, virtual_clock):
    opened = []

    def inner(x):
        opened.append(x)
        return Dataset.from_tensors(x).repeat().throttle(5)

    await finished(nest(Dataset.range(1000).shuffle(300).tap(lambda branch: branch), inner))

    assert len(opened) <= 2


async def test_buffered_elements_keep_taking_turns(virtual_clock):
    dataset = Dataset.range(2).parallel_interleave(
        lambda i: Dataset.counter(100 * i), 2, 1, False, 3
    )

    async with dataset.open() as stream:
        events = [await anext(stream)]
        await asyncio.sleep(1)
        stream.finish()
        events += await read_events(stream)

    assert events[:6] == [0, 100, 1, 101, 2, 102]


async def test_overlapping_windows_all_come_out_over_a_resume(virtual_clock):
    events, snapshot = await finished(queued([0, 1, 2]).window(3, shift=1))
    async with queued([3, 4]).window(3, shift=1).open(restore=snapshot) as stream:
        events += [await anext(stream), await anext(stream)]

    assert events == [[0, 1, 2], [1, 2], [2], [1, 2, 3], [2, 3, 4]]


async def test_a_generator_that_returns_when_cancelled_has_only_paused(virtual_clock):
    async def numbers():
        with contextlib.suppress(asyncio.CancelledError):
            for x in range(5):
                yield x
                await asyncio.sleep(2)

    dataset = Dataset.from_generator(numbers, resume="replay")
    events, snapshot = await finished(dataset, after=3)

    async with dataset.open(restore=snapshot) as stream:
        assert events + await read_events(stream) == list(range(5))


async def test_a_branch_that_was_cut_short_completes_no_cache():
    seen = []
    dataset = Dataset.range(9).tap(lambda branch: branch.cache().map(seen.append))
    await dataset.take(3).drain()
    seen.clear()

    await dataset.drain()

    assert seen == list(range(9))


async def test_a_throttle_holds_over_the_passes_of_a_repeat(virtual_clock):
    await Dataset.range(2).throttle(2).repeat(10).drain()

    assert virtual_clock.now == 9
