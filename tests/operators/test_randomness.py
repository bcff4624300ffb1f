import asyncio
import collections
import itertools

import pytest
import scipy.stats

from pipeline import UNKNOWN, Dataset
from tests.catalogue import events_of, faulty
from tests.reference import failed


def numbers():
    """New each time, so that no test finds a twin from another."""
    return Dataset.range(50)


RANDOM = {
    "shuffle": lambda d, seed: d.shuffle(10, seed),
    "random_map": lambda d, seed: d.random_map(lambda _, rng: rng.random(), seed),
    "sample": lambda d, seed: Dataset.sample_from_datasets([d, numbers()], None, seed, False, True),
}
every_random_operator = pytest.mark.parametrize("apply", RANDOM.values(), ids=RANDOM)


@every_random_operator
async def test_results_follow_from_the_seed_and_the_epoch(apply):
    dataset = apply(numbers(), 1)
    epochs = [await dataset.collect() for _ in range(3)]

    assert epochs[0] != epochs[1] != epochs[2]
    assert epochs[0] != await apply(numbers(), 2).collect()
    assert await apply(numbers(), None).collect() != await apply(numbers(), None).collect()
    for epoch in (2, 0):
        async with apply(numbers().prefetch(3), 1).open(epoch=epoch, read_ahead=False) as stream:
            assert [x async for x in stream] == epochs[epoch]


@every_random_operator
async def test_passes_inner_datasets_and_shards_each_draw_their_own(apply):
    once = len(await apply(numbers(), 1).collect())
    repeated = await apply(numbers(), 1).repeat(2).collect()
    nested = await Dataset.range(2).flat_map(lambda _: apply(numbers(), 1)).collect()
    halves = Dataset.range(100).map(lambda x: x // 2)

    assert repeated[:once] != repeated[once:]
    assert nested[:once] != nested[once:]
    assert (
        await apply(halves.shard(2, 0), 1).collect() != await apply(halves.shard(2, 1), 1).collect()
    )


async def test_the_draws_never_change():
    """Users' splits, and the runs that resume from their checkpoints, depend on these."""
    assert await Dataset.range(8).shuffle(8, seed=1).collect() == [6, 1, 5, 7, 0, 4, 2, 3]
    assert await Dataset.range(12).split([0.5, 0.5])[0].collect() == [2, 4, 5, 8, 10]
    assert await Dataset.range(12).split([0.5, 0.5], key=str)[0].collect() == [
        2,
        3,
        5,
        6,
        8,
        9,
        10,
        11,
    ]


@pytest.mark.parametrize("seed", [None, 3])
async def test_a_shuffle_can_stay_the_same(seed):
    dataset = numbers().shuffle(UNKNOWN, seed, reshuffle_each_iteration=False)
    first = await dataset.collect()

    assert first != sorted(first) == list(range(50))
    assert await dataset.repeat(2).collect() == first * 2


@pytest.mark.parametrize("buffer_size", [4, 100])
async def test_a_full_shuffle_is_uniform(buffer_size):
    shuffles = Dataset.range(4).shuffle(buffer_size, seed=0).repeat(2400).batch(4, collate=tuple)
    counts = collections.Counter(await shuffles.collect())

    assert set(counts) == set(itertools.permutations(range(4)))
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 0.01


async def test_a_partial_shuffle_draws_uniformly_from_its_buffer():
    waiting, ranks = list(range(5)), []
    async for i, x in Dataset.counter().shuffle(5, seed=0).take(5000).enumerate(5):
        ranks.append(waiting.index(x))
        waiting.remove(x)
        waiting.append(i)

    assert scipy.stats.chisquare(list(collections.Counter(ranks).values())).pvalue > 0.01


async def test_random_map_ignores_parallelism_retries_and_failures(virtual_clock):
    tried = set()

    async def flaky(x, rng):
        draw = rng.random()
        await asyncio.sleep(draw)
        if x not in tried:
            tried.add(x)
            raise OSError
        return x, draw

    plain = await numbers().random_map(lambda x, rng: (x, rng.random()), 5).collect()
    troubled = numbers().map(faulty).random_map(flaky, 5, num_parallel_calls=4, retries=1)

    assert await troubled.ignore_errors().collect() == [p for p in plain if p[0] % 10 not in (3, 4)]


@pytest.mark.parametrize("key", [None, lambda x: f"user {x // 2}"])
async def test_splits_are_disjoint_complete_and_in_proportion(key):
    parts = Dataset.range(10_000).split([0.7, 0, 0.2, 0.1], key=key)
    elements = [await part.collect() for part in parts]
    again = [await part.drain() for part in parts[0].split([0.7, 0.3], key=key)]

    assert sorted(itertools.chain(*elements)) == list(range(10_000))
    assert list(map(len, elements)) == pytest.approx([7000, 0, 2000, 1000], rel=0.1)
    assert again == pytest.approx([4900, 2100], rel=0.1)
    assert await parts[2].collect() == elements[2]


async def test_a_failure_moves_no_other_element_between_splits():
    clean = await numbers().split([0.5, 0.5])[0].collect()
    events = await events_of(numbers().map(faulty).split([0.5, 0.5])[0])

    assert [x for x in events if not failed(x)] == [x for x in clean if x % 10 not in (3, 4)]


async def test_a_split_by_key_survives_a_shuffle():
    train, _ = numbers().shuffle(50).split([0.5, 0.5], key=int)

    assert sorted(await train.collect()) == sorted(await train.collect())


def test_an_order_that_would_leak_or_overlap_is_refused():
    sloppy = numbers().map(abs, 2, deterministic=False)
    for changing in (
        numbers().shuffle(5, seed=1).batch(2),
        sloppy,
        Dataset.merge(numbers(), numbers()),
    ):
        with pytest.raises(ValueError, match="key="):
            changing.split([0.5, 0.5])
    for arbitrary in (
        Dataset.zip(numbers(), numbers().shuffle(5)),
        sloppy,
        Dataset.from_iterable({"a"}),
    ):
        with pytest.raises(ValueError, match="seed"):
            arbitrary.shard(2, 0)


async def test_shards_of_a_seeded_shuffle_are_disjoint():
    shards = [await numbers().shuffle(50, seed=1).shard(3, i).collect() for i in range(3)]

    assert sorted(itertools.chain(*shards)) == list(range(50))
