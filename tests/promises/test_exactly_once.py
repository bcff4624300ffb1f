"""What was read, plus what a resumed run gives, equals an unbroken run, in state too."""

import asyncio
import random

import pytest

from pipeline import Dataset, Variable, Vocabulary
from tests.catalogue import (
    OPERATORS,
    every_operator,
    expected,
    faulty,
    next_event,
    read_events,
    same,
)
from tests.random_pipelines import random_source, read_erratically
from tests.sources import Probe


class Counts:
    """Counts, in a variable, how often each small int has passed."""

    def __init__(self):
        self.variable = Variable([0] * 50)

    async def __call__(self, x):
        await self.variable.scatter_add(x % 50, 1)
        await asyncio.sleep(x % 3)
        return x

    async def read(self):
        return (await self.variable.read()).tolist()


@every_operator()
@pytest.mark.parametrize("kind", ["async", "thread"])
async def test_a_run_resumed_after_every_element_equals_an_unbroken_one(
    operator, kind, virtual_clock
):
    events, snapshot = [], None
    while None not in events:
        counts = Counts()
        dataset = operator.apply(Probe(kind, 20, pause=1).dataset.map(counts).map(faulty))
        async with dataset.open(restore=snapshot, state={"n": counts.variable}) as stream:
            events.append(await next_event(stream))
            await asyncio.sleep(len(events) % 4)
            snapshot = await stream.snapshot()

    assert same(operator, events[:-1], await expected(operator, 20, faulty))
    assert await counts.read() == [1] * 20 + [0] * 30


@every_operator()
async def test_every_snapshot_of_one_run_resumes_to_its_rest(operator, virtual_clock):
    dataset = operator.apply(Dataset.range(24).map(faulty))
    events, snapshots = [], []
    async with dataset.open() as stream:
        while None not in events:
            snapshots.append(await stream.snapshot())
            events.append(await next_event(stream))
    events.pop()

    assert same(operator, events, await expected(operator, 24, faulty))
    for position, snapshot in enumerate(snapshots):
        async with dataset.open(restore=snapshot) as stream:
            assert same(operator, await read_events(stream), events[position:]), position


@every_operator()
async def test_a_finished_stream_loses_nothing_and_resumes(operator, virtual_clock):
    def build(counts):
        return operator.apply(Probe("async", 20, pause=1).dataset.map(counts))

    whole = await expected(operator, 20)
    for stop in (0, 2, 7, 15):
        first, second = Counts(), Counts()
        async with build(first).open(state={"n": first.variable}) as stream:
            asyncio.get_running_loop().call_later(stop, stream.finish)
            events = await read_events(stream)
            snapshot = await stream.snapshot()
        async with build(second).open(restore=snapshot, state={"n": second.variable}) as stream:
            events += await read_events(stream)

        assert await second.read() == [1] * 20 + [0] * 30
        if operator.name != "window":  # Its overlapping windows start afresh.
            assert sum(events) == sum(whole)  # Finishing may have cut a batch in two.


ENDING_EARLY = ("take", "take_while", "choose_from_datasets")


@pytest.mark.parametrize("seed", range(80))
async def test_random_pipelines_resume_again_and_again(seed, virtual_clock):
    def build():
        rng, counts = random.Random(seed), Counts()
        dataset = random_source(rng, rng.randrange(25))
        usable = [o for o in OPERATORS if o.ordered and o.name not in ENDING_EARLY]
        for operator in rng.choices(usable, k=3):
            dataset = dataset.map(rng.choice([counts, faulty, int]))
            dataset = operator.apply(dataset) if operator.name != "shard" else dataset
        return dataset.repeat(rng.choice([1, 2])), counts

    dataset, unbroken = build()
    async with dataset.open() as stream:
        whole = await read_events(stream)

    rng, events, snapshot = random.Random(seed), [], None
    while True:
        dataset, counts = build()
        async with dataset.open(restore=snapshot, state={"n": counts.variable}) as stream:
            most = rng.choice([0, 1, 1, 1, 5])
            more = await read_erratically(stream, rng, most)
            events += more
            if len(more) < most:
                break
            await asyncio.sleep(rng.choice([0, 1, 30]))
            snapshot = await stream.snapshot()
            await read_erratically(stream, rng, 2)  # This work is lost, as in a crash.

    assert events == whole
    assert await counts.read() == await unbroken.read()


async def test_a_vocabulary_has_not_counted_what_was_read_ahead():
    words = [f"w{i * 7 % 500}" for i in range(2000)]

    def build(vocabulary):
        return Dataset.from_iterable(words).map(vocabulary.add).batch(16).prefetch(20)

    first, second, unbroken = Vocabulary(), Vocabulary(), Vocabulary()
    async with build(first).open(state={"vocabulary": first}) as stream:
        batches = [await anext(stream) for _ in range(3)]
        snapshot = await stream.snapshot()
    async with build(second).open(restore=snapshot, state={"vocabulary": second}) as stream:
        batches += [batch async for batch in stream]

    assert [b.tolist() for b in batches] == [b.tolist() for b in await build(unbroken).collect()]
    assert await second.size() == 500
