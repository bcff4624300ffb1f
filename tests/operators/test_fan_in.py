"""Timing and fairness of the operators that read several inputs."""

import asyncio
import collections
import itertools
import random

import pytest

from pipeline import Dataset
from tests import reference as ref
from tests.catalogue import events_of, faulty
from tests.reference import BadElement, Failed

EMPTY = Dataset.range(0)


def ticking(name, seconds, count=None):
    async def ticks():
        for i in itertools.islice(itertools.count(), count):
            await asyncio.sleep(seconds)
            yield f"{name}{i}"

    return Dataset.from_generator(ticks)


async def test_inputs_are_read_at_once(virtual_clock):
    dataset = Dataset.range(12).parallel_interleave(lambda i: ticking(i, 1, 10), 4)

    assert await dataset.drain() == 120
    assert virtual_clock.now == 30


async def test_the_next_input_starts_while_a_slow_one_holds_up_the_order(virtual_clock):
    dataset = Dataset.range(4).parallel_interleave(lambda i: ticking(i, 10 if i else 30, 1), 2)

    assert await dataset.collect() == ["00", "10", "20", "30"]
    assert virtual_clock.now == 30


async def test_only_a_cycle_of_finished_inputs_wait(virtual_clock):
    opened = []

    def inner(i):
        opened.append(i)
        return ticking(i, 1 if i else 1000, 1)

    async with Dataset.counter().parallel_interleave(inner, 3).open() as stream:
        await anext(stream)

    assert len(opened) == 6


@pytest.mark.parametrize("where", ["opening", "reading"])
async def test_in_sloppy_mode_a_stalled_input_delays_no_other(where, virtual_clock):
    async def inner(i):
        if i == 0 and where == "opening":
            await asyncio.Event().wait()
        return ticking(i, 1 if i else 10**6, 5)

    await Dataset.counter().parallel_interleave(inner, 2, sloppy=True).take(50).drain()

    assert virtual_clock.now == 50


@pytest.mark.parametrize("reader", ["collect", "iterate"])
@pytest.mark.parametrize(
    "fan_in",
    [
        lambda inputs: Dataset.merge(*inputs),
        lambda inputs: Dataset.from_iterable(inputs).parallel_interleave(
            lambda d: d, 3, sloppy=True, executor="inline"
        ),
    ],
)
async def test_inputs_that_are_always_ready_share_fairly(fan_in, reader):
    inputs = [Dataset.counter(name, 0) for name in range(3)]
    dataset = fan_in(inputs).take(150_000)

    elements = await dataset.collect() if reader == "collect" else [x async for x in dataset]

    assert min(collections.Counter(elements)[name] for name in range(3)) > 25_000


@pytest.mark.parametrize("seed", range(25))
async def test_long_inputs_interleave_as_the_reference_does(seed):
    rng = random.Random(seed)
    cycle, block = rng.randint(1, 6), rng.choice([1, 1, 2, 5, 40])
    lengths = [rng.choice([0, 1, 200, rng.randrange(900)]) for _ in range(12)]

    def inner(i):
        return range(1000 * i, 1000 * i + lengths[i])

    expected = list(ref.interleave(iter(range(12)), inner, cycle, block, parallel=True))
    sloppy = await Dataset.range(12).parallel_interleave(inner, cycle, block, True).collect()

    assert await Dataset.range(12).interleave(inner, cycle, block).collect() == expected
    assert await Dataset.range(12).parallel_interleave(inner, cycle, block).collect() == expected
    assert sorted(sloppy, key=lambda x: x // 1000) == sorted(expected)


@pytest.mark.parametrize("calls", [None, 2])
async def test_errors_inside_inputs_keep_tensorflows_places(calls):
    def inner(i):
        if i == 1:
            raise BadElement("opening")
        return Dataset.range(10 * i + 2, 10 * i + 7).map(faulty)

    events = await events_of(Dataset.range(3).interleave(inner, 2, 2, calls))

    three, four, opening = Failed("3"), Failed("4"), Failed("opening")
    if calls is None:  # An error uses none of the turn.
        assert events == [2, three, four, 5, opening, 22, Failed("23"), Failed("24"), 25, 6, 26]
    else:
        assert events == [2, three, opening, four, 5, 22, Failed("23"), 6, Failed("24"), 25, 26]


@pytest.mark.parametrize("inner", ["text", b"bytes", {"a": 1}, 5, None])
async def test_what_is_no_inner_dataset_is_refused(inner):
    with pytest.raises(TypeError, match="return a list of one"):
        await Dataset.range(1).flat_map(lambda _: inner).collect()


async def test_merge_gives_whichever_is_ready(virtual_clock):
    merged = Dataset.merge(ticking("a", 3, 2), EMPTY, ticking("b", 2.5, 3))

    assert await merged.collect() == ["b0", "a0", "b1", "a1", "b2"]
    assert virtual_clock.now == 7.5


async def test_zip_fetches_at_once_and_ends_with_the_shortest(virtual_clock):
    pairs = await Dataset.zip(ticking("a", 10, 2), ticking("b", 10)).collect()

    assert pairs == [("a0", "b0"), ("a1", "b1")]
    assert virtual_clock.now == 20
    assert await Dataset.zip(Dataset.counter(), EMPTY).collect() == []


async def test_zip_keeps_a_structure_and_every_error():
    bad = Dataset.range(2, 6).map(faulty)
    zipped = Dataset.zip({"a": bad, "b": (Dataset.counter(), bad)})

    failures = [Failed("3")] * 2 + [Failed("4")] * 2
    assert await events_of(zipped) == [{"a": 2, "b": (0, 2)}, *failures, {"a": 5, "b": (3, 5)}]


async def test_a_long_chain_of_concatenations_is_not_deep():
    dataset = EMPTY
    for i in range(2000):
        dataset = dataset.concatenate(Dataset.from_tensors(i))

    assert await dataset.collect() == list(range(2000))


async def test_sampling_follows_the_weights_and_loses_nothing():
    inputs = [Dataset.range(0, 3000), EMPTY, Dataset.range(3000, 6000), Dataset.counter()]
    elements = await Dataset.sample_from_datasets(inputs, [3, 5, 1, 0], seed=0).collect()

    assert sum(x < 3000 for x in elements[:2000]) == pytest.approx(1500, rel=0.05)
    assert sorted(elements, key=lambda x: x // 3000) == list(range(6000))


async def test_a_choice_of_an_ended_dataset_stops_or_is_passed_over():
    inputs, choices = [Dataset.range(1), Dataset.range(5, 8)], Dataset.range(2).repeat()

    assert await Dataset.choose_from_datasets(inputs, choices).collect() == [0, 5]
    assert await Dataset.choose_from_datasets(inputs, choices, False).collect() == [0, 5, 6, 7]
    assert (
        await Dataset.sample_from_datasets([EMPTY, Dataset.counter()], None, 0, True).drain() < 30
    )
    with pytest.raises(IndexError, match="gave -1"):
        await Dataset.choose_from_datasets(inputs, Dataset.from_tensors(-1)).collect()


async def test_zip_raises_no_error_from_beyond_its_end():
    zipped = Dataset.zip(Dataset.range(9).map(faulty), Dataset.range(2))

    assert await zipped.batch(8, collate=list).collect() == [[(0, 0), (1, 1)]]


@pytest.mark.parametrize("sloppy", [False, True])
@pytest.mark.parametrize("buffer", [1, 3, None])
async def test_a_bare_async_generator_is_read_as_one_in_a_dataset_is(sloppy, buffer, virtual_clock):
    """The first fills its input's buffer itself, and the second has a task in between."""

    async def pages(source):
        for page in range(source % 4):
            await asyncio.sleep(1 + source / 64)
            for record in range(5):
                yield source, page, record
        if source % 3 == 0:
            raise BadElement(source)

    async def read(inner):
        start = virtual_clock.now
        dataset = Dataset.range(12).parallel_interleave(inner, 3, 2, sloppy, buffer)
        events = await events_of(dataset)
        return sorted(events, key=repr) if sloppy else events, virtual_clock.now - start

    bare, seconds = await read(pages)
    wrapped, most = await read(lambda source: Dataset.from_generator(pages, args=(source,)))

    assert bare == wrapped
    assert len(bare) == 18 * 5 + 4
    assert seconds <= most


async def test_an_input_that_finishes_the_stream_is_not_advanced_again():
    made = []

    async def records(_):
        for i in itertools.count():
            if i == 20:
                stream.finish()
            made.append(i)
            yield i

    async with Dataset.range(1).parallel_interleave(records, 1).open() as stream:
        assert [x async for x in stream] == made == list(range(21))


@pytest.mark.parametrize("sloppy", [False, True])
async def test_finishing_just_after_an_inputs_error_ends_the_stream(sloppy, virtual_clock):
    async def records(source):
        yield source
        await asyncio.sleep(1000 if source else 1)
        raise BadElement(source)

    async with Dataset.range(2).parallel_interleave(records, 2, sloppy=sloppy).open() as stream:
        assert {await anext(stream), await anext(stream)} == {0, 1}
        with pytest.raises(BadElement):
            await anext(stream)
        stream.finish()

        assert await asyncio.wait_for(anext(stream, "end"), 10) == "end"
