"""What was read, plus what a resumed run gives, equals an unbroken run, in state too."""

import asyncio
import itertools
import random

import pytest

from pipeline import Dataset, Variable, Vocabulary
from tests.catalogue import (
    OPERATORS,
    events_of,
    every_operator,
    expected,
    faulty,
    next_event,
    read_events,
    same,
)
from tests.promises.rows import (
    every_pick,
    expected_row_numbers,
    light_and_heavy,
    read_row_numbers,
    row_batches,
    row_numbers,
)
from tests.promises.stress import ENDING_EARLY
from tests.random_pipelines import SHARDING, may_follow, random_source, read_erratically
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
        dataset = operator.apply(Probe(kind, 14, pause=1).dataset.map(counts).map(faulty))
        async with dataset.open(epoch=0, restore=snapshot, state={"n": counts.variable}) as stream:
            events.append(await next_event(stream))
            await asyncio.sleep(len(events) % 4)
            snapshot = await stream.snapshot()

    assert same(operator, events[:-1], await expected(operator, 14, faulty))
    assert await counts.read() == [1] * 14 + [0] * 36


@every_operator()
async def test_every_snapshot_of_one_run_resumes_to_its_rest(operator, virtual_clock):
    dataset = operator.apply(Dataset.range(16).map(faulty))
    events, snapshots = [], []
    async with dataset.open(epoch=0) as stream:
        while None not in events:
            snapshots.append(await stream.snapshot())
            events.append(await next_event(stream))
    events.pop()

    assert same(operator, events, await expected(operator, 16, faulty))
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
        async with build(first).open(epoch=0, state={"n": first.variable}) as stream:
            asyncio.get_running_loop().call_later(stop, stream.finish)
            events = await read_events(stream)
            snapshot = await stream.snapshot()
        async with build(second).open(restore=snapshot, state={"n": second.variable}) as stream:
            events += await read_events(stream)

        assert await second.read() == [1] * 20 + [0] * 30
        assert len(events) >= len(whole)
        if operator.name != "window":  # Its overlapping windows start afresh.
            assert sum(events) == sum(whole)  # Finishing may have cut a batch in two.


@every_pick
@light_and_heavy
async def test_every_snapshot_of_batches_by_index_resumes_to_its_rest(pick, heavy):
    dataset, whole = row_batches(pick, 22, heavy=heavy), await expected_row_numbers(pick, 22)
    async with dataset.open(epoch=0) as stream:
        snapshots = [await stream.snapshot()]
        snapshots += [await stream.snapshot() async for _ in stream]

    assert len(snapshots) == len(whole) + 1
    for position, snapshot in enumerate(snapshots):
        async with dataset.open(restore=snapshot) as stream:
            assert await read_row_numbers(stream) == whole[position:], position


@pytest.mark.parametrize("pick", ["all", "shard", "shuffle", "repeat then shuffle"])
async def test_finished_batches_by_index_stop_early_and_resume(pick):
    dataset, whole = row_batches(pick, 100), await expected_row_numbers(pick, 100)

    async with dataset.open(epoch=0, read_ahead=False) as stream:
        before = [row_numbers(await anext(stream))]
        stream.finish()
        before += await read_row_numbers(stream)
        snapshot = await stream.snapshot()
    async with dataset.open(restore=snapshot) as stream:
        after = await read_row_numbers(stream)

    assert len(before) <= 3  # The first, and what a shuffle held.
    assert sorted(itertools.chain(*before, *after)) == sorted(itertools.chain(*whole))


def elements_of(key, start, elements):
    return elements


def noisy(x, generator):
    return x + int(generator.integers(1000))


def shuffled(x):
    return Dataset.range(10 * x, 10 * x + 5).shuffle(5, seed=1)


REMEMBERING = {
    "late elements": lambda: (
        Dataset.from_iterable([0, 5, 1, 9, 6, 2, 13, 10, 17])
        .window_by_time(4, timestamp=float, on_late=lambda _: None)
        .map(elements_of)
    ),
    "errors ignored": lambda: Dataset.range(25).map(faulty).ignore_errors(max_errors=3),
    "errors in one row": lambda: Dataset.zip(*[Dataset.range(6).map(faulty)] * 3),
    "sizes of batches": lambda: Dataset.range(20).batch(7).rebatch([1, 2, 4]).map(list),
    "gaps between windows": lambda: Dataset.range(30).window(2, 5).map(list),
    "keys seen": lambda: Dataset.from_iterable([1, 2, 1, 3, 2, 4, 1, 5]).unique(),
    "keys seen lately": lambda: Dataset.from_iterable([1, 2, 1, 3, 1, 2, 3]).unique(max_size=2),
    "seeds of flat_map": lambda: Dataset.range(4).flat_map(shuffled),
    "seeds of interleave": lambda: Dataset.range(5).interleave(shuffled, 2),
    "seeds of passes": lambda: shuffled(0).repeat(3),
    "cached so far": lambda: Dataset.range(5).random_map(noisy, seed=1).cache().repeat(2),
}
"""Pipelines whose later output depends on state that the catalogue's inputs never bring out."""


@pytest.mark.parametrize("build", REMEMBERING.values(), ids=REMEMBERING)
@pytest.mark.parametrize("read_ahead", [True, False])
async def test_what_an_operator_remembers_is_resumed(build, read_ahead, virtual_clock):
    whole = await events_of(build())

    events, snapshot = [], None
    for _ in range(len(whole) + 1):
        async with build().open(epoch=0, restore=snapshot, read_ahead=read_ahead) as stream:
            events.append(await next_event(stream))
            snapshot = await stream.snapshot()

    assert len(whole) >= 5
    assert events == [*whole, None]


async def test_a_branch_gets_each_element_once(virtual_clock):
    events, snapshot = [], None
    while None not in events:
        counts = Counts()
        dataset = Dataset.range(20).tap(lambda branch, counts=counts: branch.map(counts))
        async with dataset.open(restore=snapshot, state={"n": counts.variable}) as stream:
            events.append(await next_event(stream))
            snapshot = await stream.snapshot()

    assert events == [*range(20), None]
    assert await counts.read() == [1] * 20 + [0] * 30


@pytest.mark.parametrize("seed", range(50))
async def test_random_pipelines_resume_again_and_again(seed, virtual_clock):
    def build():
        rng, counts = random.Random(seed), Counts()
        dataset = random_source(rng, rng.randrange(25))
        usable = [o for o in OPERATORS if o.ordered and o.name not in ENDING_EARLY]
        operators = rng.choices(usable, k=3)
        for i, operator in enumerate(operators):
            dataset = dataset.map(rng.choice([counts, faulty, int]))
            if operator.name not in SHARDING and may_follow(operator, dataset, operators[:i]):
                dataset = operator.apply(dataset)
        return dataset.repeat(rng.choice([1, 2])), counts

    dataset, unbroken = build()
    whole = await events_of(dataset)

    rng, events, snapshot = random.Random(seed), [], None
    while True:
        dataset, counts = build()
        async with dataset.open(epoch=0, restore=snapshot, state={"n": counts.variable}) as stream:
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

    first, second, ids = Vocabulary(), Vocabulary(), {}
    async with build(first).open(state={"vocabulary": first}) as stream:
        batches = [await anext(stream) for _ in range(3)]
        snapshot = await stream.snapshot()
    async with build(second).open(restore=snapshot, state={"vocabulary": second}) as stream:
        batches += [batch async for batch in stream]

    assert [len(batch) for batch in batches] == [16] * 125
    assert [x for batch in batches for x in batch] == [ids.setdefault(w, len(ids)) for w in words]
    assert await second.size() == 500
