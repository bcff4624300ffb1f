"""Output equals a plain sequential reference, at any parallelism."""

import asyncio
import random

import pytest

from pipeline import Dataset
from tests import reference as ref
from tests.catalogue import (
    CALLERS,
    OPERATORS,
    events_of,
    every_caller,
    every_operator,
    expected,
    faulty,
    same,
)
from tests.promises.laws import LAWS, every_operator_without_a_reference, shifted
from tests.promises.rows import (
    BATCH_SIZE,
    every_pick,
    expected_row_numbers,
    light_and_heavy,
    read_row_numbers,
    row_batches,
)
from tests.random_pipelines import may_follow, random_source, read_erratically
from tests.sources import Probe, every_kind

RUNNERS = {
    "write",
    "open",
    "open_sync",
    "collect",
    "reduce",
    "drain",
    "cardinality",
    "element_spec",
}
SOURCES = {"range", "counter", "list_files"}


def test_the_catalogue_has_every_operator():
    public = {name for name in dir(Dataset) if not name.startswith(("_", "from_", "to_"))}

    assert public - RUNNERS - SOURCES - {"explain"} == {o.name.split()[0] for o in OPERATORS}
    assert {name.split()[0] for name in CALLERS} - {"inner"} <= public


@every_operator()
@every_kind
async def test_output_equals_the_reference(operator, kind, virtual_clock):
    dataset = operator.apply(Probe(kind, 40, pause=1).dataset)

    assert same(operator, await events_of(dataset), await expected(operator, 40))


@every_operator(lambda operator: not operator.timed)
async def test_large_chunks_change_nothing(operator, virtual_clock):
    elements = await events_of(operator.apply(Dataset.range(300)))

    assert same(operator, elements, await expected(operator, 300))


@every_operator_without_a_reference
async def test_output_without_a_reference_obeys_its_law(operator, virtual_clock):
    inputs = list(map(shifted, range(80)))

    outputs = await events_of(operator.apply(Dataset.from_iterable(inputs)))

    LAWS[operator.name].check(inputs, outputs)


@every_pick
@light_and_heavy
@pytest.mark.parametrize("drop_remainder", [False, True])
async def test_batches_by_index_hold_the_rows_that_were_picked(pick, heavy, drop_remainder):
    count = 30 if heavy else 301
    batches = await expected_row_numbers(pick, count)
    if drop_remainder:
        batches = [batch for batch in batches if len(batch) == BATCH_SIZE]

    dataset = row_batches(pick, count, heavy=heavy, drop_remainder=drop_remainder)

    async with dataset.open(epoch=0) as stream:
        assert await read_row_numbers(stream) == batches


@pytest.mark.parametrize(("cycle", "block"), [(2, 1), (3, 2), (5, 3)])
async def test_long_inputs_take_turns_as_short_ones_do(cycle, block, virtual_clock):
    def long(x):
        return list(range(1000 * x, 1000 * x + 300 + 37 * x))

    dataset = Dataset.range(8).parallel_interleave(long, cycle, block)

    events = ref.interleave(iter(range(8)), long, cycle, block, parallel=True)
    assert await dataset.collect() == list(events)


@every_caller
async def test_every_function_may_be_sync_or_async(caller):
    async def awaited(x):
        await asyncio.sleep(0)
        return x

    for function in (lambda x: x, awaited):
        assert await caller(Dataset.range(30), function).collect() == list(range(30))


@pytest.mark.parametrize("seed", range(150))
async def test_random_pipelines_equal_the_reference(seed, virtual_clock):
    rng = random.Random(seed)
    count = rng.randrange(60)
    dataset, events = random_source(rng, count), iter(range(count))
    operators = rng.choices([o for o in OPERATORS if o.reference and o.ordered], k=4)
    for i, operator in enumerate(operators):
        if not may_follow(operator, dataset, operators[:i]):
            continue
        if rng.random() < 0.3:
            dataset, events = dataset.map(faulty), ref.map_(events, faulty)
        dataset, events = operator.apply(dataset), operator.reference(events)

    async with dataset.open(read_ahead=rng.random() < 0.8) as stream:
        assert await read_erratically(stream, rng) == list(events)


@every_operator(lambda operator: operator.reference and not operator.concurrent)
@every_kind
async def test_without_read_ahead_a_source_is_read_in_step(operator, kind, virtual_clock):
    probe, taken = Probe(kind), []

    def record(x):
        taken.append(x)
        return x

    events = operator.reference(map(record, range(1000)))
    async with operator.apply(probe.dataset).open(read_ahead=False) as stream:
        for _ in range(8):
            assert await anext(stream) == next(events)
            await asyncio.sleep(100)
            assert probe.made == len(taken)
