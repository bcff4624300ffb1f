"""No plan is too long or too wide, and the work is in proportion to its size."""

import copy
import functools
import itertools
import pickle
import sys

import pytest

from pipeline import Dataset
from tests.catalogue import OPERATORS

ROWS = list(range(3))
NOTHING = Dataset.range(0)

pytestmark = pytest.mark.usefixtures("virtual_clock")


async def same(x):
    return x


def listed(x):
    return [x]


def always(_):
    return True


def as_it_is(state, x):
    return state, x


def whole_window(_, window):
    return window


# Each leaves the elements as they are.
LINKS = {
    "map": lambda d: d.map(int, executor="inline"),
    "map async": lambda d: d.map(same),
    "map parallel": lambda d: d.map(same, 2),
    "filter": lambda d: d.filter(always, executor="inline"),
    "scan": lambda d: d.scan(0, as_it_is),
    "unique": lambda d: d.unique(),
    "take": lambda d: d.take(99),
    "skip": lambda d: d.skip(0),
    "shard": lambda d: d.shard(1, 0),
    "split": lambda d: d.split([1])[0],
    "shuffle": lambda d: d.shuffle(1, 1, reshuffle_each_iteration=False),
    "repeat": lambda d: d.repeat(1),
    "cache": lambda d: d.cache(),
    "batch": lambda d: d.batch(2).unbatch(),
    "flat_map": lambda d: d.flat_map(listed, executor="inline"),
    "flat_map datasets": lambda d: d.flat_map(Dataset.from_tensors, executor="inline"),
    "interleave": lambda d: d.interleave(listed, 2, executor="inline"),
    "group_by_window": lambda d: d.group_by_window(always, whole_window, 2),
    "concatenate": lambda d: d.concatenate(NOTHING).skip(0),
    "concatenate named": lambda d: NOTHING.concatenate(d, name="more"),
    "zip": lambda d: Dataset.zip(d, Dataset.counter()).map(max, executor="inline"),
    "sample": lambda d: Dataset.sample_from_datasets([d, NOTHING], seed=1),
    "prefetch": lambda d: d.prefetch(1),
    "ignore_errors": lambda d: d.ignore_errors(KeyError),
    "throttle": lambda d: d.throttle(99),
    "tap": lambda d: d.tap(lambda branch: branch),
}


def chain(links, length, source=None):
    dataset = source or Dataset.range(len(ROWS))
    for link in itertools.islice(itertools.cycle(links), length):
        dataset = link(dataset)
    return dataset


async def put_through_everything(dataset, expected, least_stages):
    other = pickle.loads(pickle.dumps(dataset))
    async with dataset.open() as stream:
        first = await anext(stream)
        saved = await stream.snapshot()
    async with other.open(restore=saved) as resumed:
        assert [first] + [x async for x in resumed] == expected
    assert len(stream.stats().stages + resumed.stats().stages) >= least_stages
    assert "range" in dataset.explain()
    assert "range" in dataset.explain("mermaid")


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
async def test_a_long_chain_of_one_operator(link):
    await put_through_everything(chain([link], 200), ROWS, 200)


async def test_a_chain_of_a_thousand_mixed_operators():
    dataset = chain(LINKS.values(), 1000)
    await put_through_everything(dataset, ROWS, 1000)
    assert copy.deepcopy(dataset).explain().count("\n") >= 900


@pytest.mark.parametrize("name", ["map", "repeat"])
async def test_a_chain_of_more_operators_than_the_stack_has_frames(name):
    await put_through_everything(chain([LINKS[name]], 1100), ROWS, 1100)


async def test_a_long_chain_of_merges():
    await put_through_everything(chain([lambda d: Dataset.merge(d, NOTHING)], 200), ROWS, 200)


async def test_a_long_chain_of_the_whole_catalogue_resumes():
    def refilled(apply):
        return lambda d: apply(d).map(lambda x: x % 9).concatenate(Dataset.range(9)).take(9)

    unfit = ("batch timed", "progress", "cache")  # The take would discard a cache.
    links = [refilled(each.apply) for each in OPERATORS if each.ordered and each.name not in unfit]
    dataset = chain(links, len(links))
    async with dataset.open() as stream:
        await anext(stream)
        saved = await stream.snapshot()
        rest = [x async for x in stream]
    async with dataset.open(restore=saved) as stream:
        assert [x async for x in stream] == rest
    assert len(rest) == 8


async def test_a_long_chain_as_an_inner_dataset_and_as_a_branch():
    links = [LINKS[name] for name in ("batch", "map async", "repeat", "flat_map")]
    inner = Dataset.range(1).flat_map(lambda _: chain(links, 300))
    dataset = inner.tap(lambda branch: chain(links, 300, branch))
    async with dataset.open() as stream:
        first, saved = await anext(stream), await stream.snapshot()
    async with dataset.open(restore=saved) as stream:
        assert [first] + [x async for x in stream] == ROWS


async def test_an_error_keeps_its_place_through_a_long_chain():
    source = Dataset.from_iterable(["0", "x", "2"]).map(int)
    links = [LINKS[name] for name in ("map", "skip", "map async", "repeat", "flat_map", "prefetch")]
    async with chain(links, 400, source).open() as stream:
        assert await anext(stream) == 0
        with pytest.raises(ValueError, match="'x'"):
            await anext(stream)
        assert [x async for x in stream] == [2]


async def test_a_long_chain_finishes_and_loses_nothing():
    async with chain(LINKS.values(), 200, Dataset.range(12)).open() as stream:
        got = [await anext(stream)]
        stream.finish()
        got += [x async for x in stream]
    assert got == list(range(len(got)))


def singles(count):
    return [Dataset.range(x, x + 1) for x in range(count)]


def from_the_left(datasets):
    return functools.reduce(Dataset.concatenate, datasets)


def from_the_right(datasets):
    return functools.reduce(lambda rest, first: first.concatenate(rest), reversed(datasets))


@pytest.mark.parametrize("join", [from_the_left, from_the_right])
async def test_a_concatenation_of_5000_inputs(join):
    await put_through_everything(join(singles(5000)), list(range(5000)), 4999)


WIDE = {
    "zip": lambda datasets: Dataset.zip(*datasets).flat_map(list),
    "merge": lambda datasets: Dataset.merge(*datasets),
    "sample": lambda datasets: Dataset.sample_from_datasets(datasets, seed=1),
    "choose": lambda datasets: Dataset.choose_from_datasets(datasets, Dataset.range(len(datasets))),
}


@pytest.mark.parametrize("join", WIDE.values(), ids=WIDE)
async def test_an_operator_with_many_inputs(join):
    dataset = join(singles(500))
    async with dataset.open() as stream:
        first, saved = await anext(stream), await stream.snapshot()
    async with pickle.loads(pickle.dumps(dataset)).open(restore=saved) as stream:
        assert sorted([first] + [x async for x in stream]) == list(range(500))


async def calls_in(work):
    """How many functions are called, or generators resumed, in this thread."""
    count = 0

    def tally(frame, event, argument):
        nonlocal count
        count += 1

    before = sys.getprofile()
    sys.setprofile(tally)
    try:
        await work
    finally:
        sys.setprofile(before)
    return count


async def assert_linear(build, size):
    async def build_and_run(size):
        async with build(size).open() as stream:
            await anext(stream)
            await stream.snapshot()
            async for _ in stream:
                pass

    await build_and_run(2)
    small, large = [await calls_in(build_and_run(each)) for each in (size, 4 * size)]
    assert large < 5.5 * small


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
async def test_the_work_is_in_proportion_to_the_length(link):
    await assert_linear(lambda length: chain([link], length, Dataset.range(2)), 20)


@pytest.mark.parametrize(
    "join", [from_the_left, from_the_right, *WIDE.values()], ids=["left", "right", *WIDE]
)
async def test_the_work_is_in_proportion_to_the_number_of_inputs(join):
    await assert_linear(lambda count: join(singles(count)), 120)


async def test_a_run_costs_no_more_for_the_datasets_that_were_derived_before():
    """A service derives one for each request, from the same source and with a new function."""
    source = Dataset.range(2)

    async def serve(requests):
        for _ in range(requests):
            await source.flat_map(lambda x: [x], executor="inline").drain()

    await serve(1)
    early = await calls_in(serve(10))
    await serve(400)
    assert await calls_in(serve(10)) < 1.2 * early
