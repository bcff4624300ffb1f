"""After a timeout around a read, the next read gets that element."""

import asyncio
import itertools

import pytest

from pipeline import Dataset
from tests.catalogue import every_operator, expected, faulty, next_event, same
from tests.promises.rows import every_pick, expected_row_numbers, row_batches, row_numbers
from tests.sources import Probe


async def read_impatiently(dataset, *, turns=(0,)):
    """All the elements, and how many reads were cancelled.

    A read that has to wait is cancelled after some turns of the loop, cycling through `turns`.
    """

    async def read(stream):
        async for x in stream:
            elements.append(x)

    elements, cancelled, patience = [], 0, itertools.cycle(turns)
    async with dataset.open(epoch=0) as stream:
        while True:
            task = asyncio.create_task(read(stream))
            for _ in range(1 + next(patience)):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()
                return elements, cancelled
            cancelled += 1
            await asyncio.sleep(0.7)


@every_operator()
@pytest.mark.parametrize(("kind", "timeout"), [("async", 0.3), ("async", 0), ("thread", 0)])
async def test_a_cancelled_read_loses_nothing(operator, kind, timeout, virtual_clock):
    dataset = operator.apply(Probe(kind, 30, pause=1).dataset.map(faulty))
    events, timeouts = [], 0

    async with dataset.open(epoch=0) as stream:
        while None not in events:
            try:
                async with asyncio.timeout(timeout):
                    events.append(await next_event(stream))
            except TimeoutError:
                timeouts += 1
                await asyncio.sleep(0.2)

    assert timeouts
    assert same(operator, events[:-1], await expected(operator, 30, faulty))


@every_operator()
async def test_a_read_cancelled_between_two_inputs_skips_neither(operator, virtual_clock):
    first = operator.apply(Probe("async", 12, pause=1).dataset)

    elements, cancelled = await read_impatiently(first.concatenate(Dataset.range(-3, 0)))

    assert cancelled
    assert same(operator, elements[:-3], await expected(operator, 12))
    assert elements[-3:] == [-3, -2, -1]


@pytest.mark.parametrize("turns", [(0,), (0, 1, 2, 3)], ids=str)
@pytest.mark.parametrize(
    "pipeline",
    [
        lambda d: d,
        lambda d: d.map(abs, executor="inline"),
        lambda d: d.batch(7, collate=list).unbatch(),
        lambda d: d.prefetch(500),
        lambda d: Dataset.range(1).interleave(lambda _: d, 2),
    ],
    ids=["source", "map", "batch", "prefetch", "interleave"],
)
async def test_a_read_cancelled_between_time_slices_loses_nothing(pipeline, turns, virtual_clock):
    count = 200_000

    elements, cancelled = await read_impatiently(pipeline(Dataset.range(count)), turns=turns)

    assert cancelled
    assert len(elements) == count
    assert elements == list(range(count))


@every_pick
async def test_a_cancelled_read_loses_no_batch_by_index(pick, virtual_clock):
    dataset = row_batches(pick, 30, heavy=True)

    batches, cancelled = await read_impatiently(dataset, turns=(0, 1, 2))

    assert cancelled
    assert list(map(row_numbers, batches)) == await expected_row_numbers(pick, 30)


@every_operator()
async def test_several_tasks_can_share_a_stream(operator, virtual_clock):
    async def read(stream):
        return [x async for x in stream if not await asyncio.sleep(1)]

    async with operator.apply(Probe("async", 30, pause=1).dataset).open(epoch=0) as stream:
        shares = await asyncio.gather(*[read(stream) for _ in range(3)])

    assert sorted(x for share in shares for x in share) == sorted(await expected(operator, 30))
