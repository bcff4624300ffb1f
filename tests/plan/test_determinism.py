"""`shard` and `split` never silently overlap or lose rows, and accept all that is right.

Each worker builds its own pipeline, and so draws its own seeds, and has its own timing.
"""

import asyncio
import functools
import random

import numpy as np
import pytest

from pipeline import Dataset
from tests.catalogue import every_operator, inc

SIZE = 24
FLAGGED = "would overlap and lose|would leak between"
FLAGS = (ValueError, UserWarning)

pytestmark = pytest.mark.usefixtures("virtual_clock")


async def unevenly(x):
    await asyncio.sleep(random.choice([0, 1, 5]))
    return x


def numbers(start=0):
    return Dataset.range(start, start + SIZE)


def timed(dataset):
    return dataset.map(unevenly).batch(4, timeout=3)


def sampled(d, seed, anew):
    return Dataset.sample_from_datasets([d.take(9), d.skip(9)], None, seed, False, anew)


def with_coin(x, rng):
    return x, int(rng.integers(2))


def tossed(d, seed):
    return d.random_map(with_coin, seed)


def first(pair):
    return pair[0]


# Each gives every element once. With it: whether it differs between processes, and between epochs.
ORDERS = {
    "plain": (lambda d: d, False, False),
    "seeded": (lambda d: d.shuffle(9, seed=1), False, True),
    "seeded once": (lambda d: d.shuffle(9, 1, reshuffle_each_iteration=False), False, False),
    "unseeded": (lambda d: d.shuffle(9), True, True),
    "sampled": (lambda d: sampled(d, 1, False), False, False),
    "sampled anew": (lambda d: sampled(d, 1, True), False, True),
    "sampled unseeded": (lambda d: sampled(d, None, True), True, True),
    "random values": (lambda d: tossed(d, None).map(first), False, False),
    "parallel": (lambda d: d.map(unevenly, 4), False, False),
    "sloppy map": (lambda d: d.map(unevenly, 4, False), True, True),
    "sloppy interleave": (lambda d: d.parallel_interleave(lambda x: [x], 3, 1, True), True, True),
    "merge": (lambda d: Dataset.merge(d.take(9), d.skip(9)), True, True),
    "timed and unbatched": (lambda d: timed(d).map(abs).prefetch().unbatch(), False, False),
    "timed and rebatched": (lambda d: timed(d).rebatch(3).unbatch(), False, False),
    "timed and flattened": (lambda d: timed(d).flat_map(list), False, False),
    "timed and nested": (
        lambda d: timed(d).batch(2, collate=list).unbatch().unbatch(),
        False,
        False,
    ),
    "timed and shuffled": (lambda d: timed(d).shuffle(4, 1, False).unbatch(), True, True),
    "by the clock": (
        lambda d: d.map(unevenly).window_by_time(9, key=lambda x: x % 2).flat_map(lambda w: w[2]),
        True,
        True,
    ),
}

STARTS = Dataset.range(0, 2 * SIZE, SIZE)

# Where a dataset, which `make(start)` gives, can stand in a pipeline.
PLACES = {
    "outer": lambda make: make(0),
    "concatenated": lambda make: make(0).concatenate(numbers(SIZE)),
    "flat_map": lambda make: STARTS.flat_map(make),
    "interleave": lambda make: STARTS.interleave(make, 2),
    "parallel_interleave": lambda make: STARTS.parallel_interleave(make, 2),
    "group_by_window": lambda make: STARTS.group_by_window(int, lambda key, _: make(key), 1),
    "from_generator": lambda make: Dataset.from_generator(make, args=(0,)),
    "from_iterable": lambda make: Dataset.from_iterable(make(0)),
    "nested twice": lambda make: STARTS.flat_map(lambda x: Dataset.range(x, x + 1).flat_map(make)),
    "only the last": lambda make: STARTS.flat_map(lambda x: make(x) if x else numbers()),
    "under ignore_errors": lambda make: STARTS.flat_map(make).ignore_errors(),
}


async def read(dataset, epoch=0):
    async with dataset.open(epoch=epoch) as stream:
        return [x async for x in stream]


async def sharded(build):
    """All that three workers get, in one epoch."""
    return sorted([x for index in range(3) for x in await read(build().shard(3, index), 2)])


async def split(build, **options):
    """All that the parts get, each in another epoch."""
    parts = build().split([0.4, 0.3, 0.3], **options)
    return sorted([x for epoch, part in enumerate(parts) for x in await read(part, epoch)])


both = pytest.mark.parametrize("partition", [sharded, split])


@both
@pytest.mark.parametrize(
    ("order", "place"),
    [
        (order, place)
        for order in ORDERS
        for place in PLACES
        if place in ("outer", "flat_map") or order in ("seeded", "seeded once", "sloppy map")
    ],
)
async def test_an_order_is_refused_just_if_it_varies(order, place, partition):
    arrange, by_process, by_epoch = ORDERS[order]
    build = functools.partial(PLACES[place], lambda start: arrange(numbers(start)))
    if by_process if partition is sharded else by_epoch:
        with pytest.raises(ValueError, match=FLAGGED):
            await partition(build)
    else:
        assert await partition(build) == sorted(await read(PLACES[place](numbers)))


@pytest.mark.parametrize("place", ["outer", "flat_map"])
@pytest.mark.parametrize("order", ["unseeded", "sloppy map", "timed and shuffled"])
async def test_split_by_key_is_right_in_any_order(order, place):
    build = functools.partial(PLACES[place], lambda start: ORDERS[order][0](numbers(start)))
    assert await split(build, key=int) == sorted(await read(PLACES[place](numbers)))


def unseeded(start):
    return numbers(start).shuffle(9)


def seeded(start):
    return numbers(start).shuffle(9, seed=1)


def fixed(start):
    return numbers(start).shuffle(9, 1, reshuffle_each_iteration=False)


def drawn_once(start):
    return numbers(start).shuffle(9, reshuffle_each_iteration=False)


@every_operator(lambda each: each.ordered and each.name not in ("batch timed", "progress"))
async def test_an_operator_neither_hides_an_inner_order_nor_spoils_it(operator):
    for partition in (sharded, split):
        with pytest.raises(ValueError, match=FLAGGED):
            await partition(lambda: operator.apply(Dataset.range(1).flat_map(unseeded)))
    rows = operator.apply(Dataset.range(1).flat_map(seeded))
    assert await read(rows.shard(2, 1), 2) == (await read(rows, 2))[1::2]


@both
async def test_timed_batches_may_be_flattened_by_an_interleave_of_one(partition):
    assert await partition(lambda: timed(numbers()).interleave(list, 1)) == list(range(SIZE))


@both
async def test_timed_batches_themselves_are_refused(partition):
    for build in (lambda: timed(numbers()), lambda: STARTS.flat_map(lambda x: timed(numbers(x)))):
        with pytest.raises(ValueError, match=FLAGGED):
            await partition(lambda build=build: build().map(tuple))


async def test_timed_batches_of_an_inner_dataset_may_be_unbatched_outside():
    rows = STARTS.flat_map(lambda x: timed(numbers(x))).map(abs).unbatch()
    assert await sharded(lambda: rows) == await split(lambda: rows) == list(range(2 * SIZE))


async def test_a_seed_that_is_drawn_once_suits_split_but_not_shard():
    made_before = drawn_once(0)
    for dataset in (made_before, Dataset.range(1).flat_map(lambda _: made_before)):
        assert await split(lambda dataset=dataset: dataset) == list(range(SIZE))
        with pytest.raises(ValueError, match=FLAGGED):
            await sharded(lambda dataset=dataset: dataset)
    with pytest.raises(ValueError, match=FLAGGED):
        await split(lambda: STARTS.flat_map(drawn_once))


def fails_on_heads(pair):
    return pair[0] // (1 - pair[1])


def repeated_by_coin(pair):
    return np.full(1 + pair[1], pair[0])


MANY = Dataset.range(60)

# Whether an element comes out, or where, depends on chance, in a roundabout way.
ROUNDABOUT = {
    "filter": lambda: tossed(MANY, None).filter(lambda _, coin: coin).map(first),
    "unique": lambda: tossed(MANY, None).unique(key=lambda x, coin: x + coin).map(first),
    "flat_map": lambda: tossed(MANY, None).flat_map(repeated_by_coin),
    "inner filter": lambda: STARTS.flat_map(lambda x: tossed(numbers(x), None)).filter(min),
    "unbatch": lambda: tossed(MANY, None).map(repeated_by_coin).unbatch(),
    "ignore_errors": lambda: tossed(MANY, None).map(fails_on_heads).ignore_errors(),
}


@both
@pytest.mark.parametrize("build", ROUNDABOUT.values(), ids=ROUNDABOUT)
async def test_a_roundabout_variation_is_refused_or_warned_of(build, partition):
    assert await read(build()) != await read(build())
    with pytest.raises(FLAGS, match=FLAGGED):
        await partition(build)


async def test_a_seeded_random_choice_suits_shard_but_not_split():
    chosen = tossed(MANY, 1).filter(lambda _, coin: coin)
    assert await sharded(lambda: chosen) == await read(chosen, 2)
    with pytest.raises(FLAGS, match=FLAGGED):
        await split(lambda: chosen)


@both
async def test_ignore_errors_downstream_does_not_hide_a_refusal(partition):
    rows = STARTS.flat_map(unseeded)
    part = rows.shard(2, 0) if partition is sharded else rows.split([0.5, 0.5])[0]
    with pytest.raises(ValueError, match=FLAGGED):
        await part.ignore_errors().drain()


async def test_what_follows_a_partition_may_vary():
    shards = [STARTS.shard(2, index).flat_map(unseeded).shuffle(9) for index in range(2)]
    parts = [part.flat_map(unseeded) for part in STARTS.split([0.5, 0.5])]
    for datasets in (shards, parts):
        assert sorted([x for each in datasets for x in await read(each)]) == list(range(2 * SIZE))


async def test_a_variation_in_another_input_is_no_reason_to_refuse():
    joined = numbers().shard(2, 0).concatenate(STARTS.flat_map(unseeded))
    assert await joined.drain() == SIZE // 2 + 2 * SIZE


TEN = Dataset.range(0, 10 * SIZE, SIZE)
OUTER_ORDERS = {
    "fixed": lambda: TEN,
    "seeded": lambda: TEN.shuffle(10, seed=1),
    "unseeded": lambda: TEN.shuffle(10),
    "sloppy": lambda: TEN.map(unevenly, 4, False),
}


@pytest.mark.parametrize("inner", [numbers, fixed, seeded])
@pytest.mark.parametrize("outer", OUTER_ORDERS)
async def test_shards_of_inner_datasets_are_refused_or_complete(outer, inner):
    """An inner shuffle is seeded with the position of its outer element."""

    def worker(index):
        return OUTER_ORDERS[outer]().flat_map(lambda x: inner(x).shard(2, index))

    if inner is seeded and outer not in ("fixed", "seeded"):
        with pytest.raises(ValueError, match=FLAGGED):
            await read(worker(0))
    else:
        assert sorted(await read(worker(0)) + await read(worker(1))) == list(range(10 * SIZE))


BRANCHES = {
    "shard": lambda d: d.tap(lambda b: b.shard(2, 0)),
    "split": lambda d: d.tap(lambda b: b.map(inc).split([0.5, 0.5])[0].map(inc)),
    "zipped": lambda d: d.tap(lambda b: Dataset.zip(Dataset.counter(), b).shard(2, 0)),
    "branch of a branch": lambda d: d.tap(lambda b: b.tap(lambda c: c.shard(2, 0))),
}


@pytest.mark.parametrize("place", ["outer", "flat_map"])
@pytest.mark.parametrize("tap", BRANCHES.values(), ids=BRANCHES)
async def test_a_partition_in_a_branch_checks_what_feeds_the_tap(tap, place):
    assert await tap(PLACES[place](fixed)).collect() == await PLACES[place](fixed).collect()
    with pytest.raises(ValueError, match=FLAGGED):
        await tap(PLACES[place](unseeded)).drain()


@both
async def test_a_branch_may_vary_though_the_main_line_is_partitioned(partition):
    tapped = STARTS.tap(lambda branch: branch.shuffle(2).flat_map(unseeded)).flat_map(numbers)
    assert await partition(lambda: tapped) == list(range(2 * SIZE))


class Tags(set):
    pass


@pytest.mark.parametrize("kind", [set, frozenset, Tags])
@pytest.mark.parametrize("place", ["flat_map", "interleave", "from_generator", "from_iterable"])
async def test_a_set_of_text_suits_split_but_not_shard(place, kind):
    words = PLACES[place](lambda start: kind(map(str, range(start, start + SIZE))))
    assert await split(lambda: words) == sorted(await read(words))
    with pytest.raises(ValueError, match=FLAGGED):
        await sharded(lambda: words)


@pytest.mark.parametrize("item", [int, float, np.int64, lambda x: (x, x + 1)])
async def test_inner_sets_of_numbers_have_one_order_in_every_process(item):
    rows = STARTS.flat_map(lambda start: set(map(item, range(start, start + SIZE))))
    assert await sharded(lambda: rows) == list(map(item, range(2 * SIZE)))


async def test_a_cache_fixes_an_inner_order_for_split():
    assert await split(lambda: STARTS.flat_map(seeded).cache()) == list(range(2 * SIZE))


async def test_a_cache_that_was_not_filled_fixes_nothing():
    train, test = TEN.flat_map(seeded).cache().split([0.5, 0.5])
    try:
        trained_on = await train.repeat().take(60).collect()
        leaked = set(trained_on) & set(await test.collect())
    except FLAGS as error:
        leaked = "split" not in str(error)
    assert not leaked


class TestInWorkerProcesses:
    @pytest.fixture
    def virtual_clock(self):
        """The workers run in real time."""

    async def test_shard_hears_of_an_order_that_is_nested_there(self):
        rows = STARTS.flat_map(lambda _: STARTS.flat_map(unseeded), executor="process")
        with pytest.raises(ValueError, match=FLAGGED):
            await rows.ignore_errors().shard(2, 0).drain()

    async def test_split_accepts_a_fixed_order_until_it_meets_one_that_varies(self):
        inners = [drawn_once(0), fixed(SIZE), seeded(2 * SIZE)]
        rows = Dataset.range(3).interleave(lambda x: inners[x], 1, executor="process")
        async with rows.split([1])[0].open(read_ahead=False) as stream:
            assert sorted([await anext(stream) for _ in range(2 * SIZE)]) == list(range(2 * SIZE))
            with pytest.raises(ValueError, match=FLAGGED):
                await anext(stream)

    async def test_an_inner_shard_knows_of_the_outer_order(self):
        rows = STARTS.shuffle(2).flat_map(lambda x: seeded(x).shard(2, 0), executor="process")
        with pytest.raises(ValueError, match=FLAGGED):
            await rows.ignore_errors().drain()
