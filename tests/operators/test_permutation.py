"""`shuffle()` with no buffer. The seeds are fixed, so no statistic here can fail by chance."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from pipeline import Dataset

TRILLION = 10**12


async def passes(length, count, **options):
    """So many permutations, one in each row."""
    dataset = Dataset.range(length).shuffle(seed=1, **options).repeat().take(count * length)
    return np.reshape(await dataset.collect(), (count, length))


async def by_seed(length, count):
    return np.array([await Dataset.range(length).shuffle(seed=s).collect() for s in range(count)])


def assert_uniform(outcomes, kinds):
    counts = list(Counter(outcomes).values())
    counts += [0] * (kinds - len(counts))
    assert len(counts) == kinds
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("block_size", [None, 1, 2, 7, 64, 10**30])
async def test_every_element_comes_once(block_size):
    for length in [*range(20), 63, 64, 65, 112, 113, 225, 1000, 4099]:
        orders = await passes(length, 3, block_size=block_size)
        assert (np.sort(orders) == np.arange(length)).all()


@pytest.mark.parametrize("length", [2, 3, 4, 5, 6])
async def test_all_orders_of_a_few_elements_are_equally_likely(length):
    kinds = math.factorial(length)
    assert_uniform(map(tuple, await passes(length, max(2000, 20 * kinds))), kinds)


async def test_so_they_are_from_seed_to_seed():
    assert_uniform(map(tuple, await by_seed(3, 300)), 6)


@pytest.mark.parametrize("length", [7, 8, 9, 10, 65, 81, 128])
async def test_places_neighbours_and_parity_are_uniform(length):
    orders = await passes(length, 2000)
    for place in 0, length // 2, length - 1:
        assert_uniform(orders[:, place].tolist(), length)
    for apart in 1, math.isqrt(length), math.isqrt(length) + 1:
        assert_uniform(((orders[:, apart] - orders[:, 0]) % length).tolist(), length - 1)
    inversions = sum((orders[:, [i]] > orders[:, i:]).sum(1) for i in range(length))
    assert_uniform((inversions % 2).tolist(), 2)


async def test_a_trillion_elements_are_mixed_in_their_high_and_low_digits():
    found = np.array(await Dataset.range(TRILLION).shuffle(seed=1).take(20_000).collect())
    assert len(set(found)) == len(found)
    for digits in found % 10, found // 10**5 % 10, found // 10**11:
        assert_uniform(itertools.pairwise(digits.tolist()), 100)


async def test_blocks_are_read_sixteen_at_a_time():
    firsts = []
    for order in await passes(1005, 100, block_size=10):
        blocks = (order // 10).tolist()
        firsts.append(blocks[0])
        while blocks:
            window = list(dict.fromkeys(blocks))[:16]
            size = sum(5 if block == 100 else 10 for block in window)
            assert set(blocks[:size]) == set(window)
            assert len(window) == 1 or blocks[:size] != sorted(blocks[:size], key=window.index)
            del blocks[:size]
    assert len(set(firsts)) > 50


@pytest.mark.parametrize(
    ("length", "options", "expected"),
    [
        (10, {}, [0, 6, 0, 8]),
        (1000, {}, [97, 237, 183, 424]),
        (TRILLION, {}, [105989199101, 640923297496, 115719443520, 451269782803]),
        (1005, {"block_size": 10}, [997, 732, 938, 919]),
    ],
)
async def test_the_order_is_the_same_in_every_release(length, options, expected):
    dataset = Dataset.range(length).shuffle(seed=7, **options).repeat(2).skip(length - 2).take(4)
    async with dataset.open(epoch=3) as stream:
        assert [x async for x in stream] == expected


async def test_each_epoch_and_pass_has_its_own_order_unless_asked():
    for renews, orders in (True, 6), (False, 1):
        dataset = Dataset.range(30).shuffle(seed=1, reshuffle_each_iteration=renews).repeat(3)
        found = np.reshape([await dataset.collect() for _ in range(2)], (6, 30))
        assert len(set(map(tuple, found))) == orders


async def test_workers_share_out_a_seeded_order_and_refuse_any_other():
    shuffled = Dataset.range(100).shuffle(seed=1)
    shards = [await shuffled.shard(3, index).collect() for index in range(3)]
    whole = await Dataset.range(100).shuffle(seed=1).collect()
    assert shards == [whole[index::3] for index in range(3)]
    with pytest.raises(ValueError, match="unseeded"):
        Dataset.range(100).shuffle().shard(3, 0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Dataset.range(9).map(abs).take(3).shuffle(), r"map\(abs\).*in front.*buffer_size"),
        (lambda: Dataset.range(9).shuffle(3).shuffle(), "shuffle does not"),
        (lambda: Dataset.from_text("a").shuffle(), "from_text.*index="),
        (lambda: Dataset.from_iterable([1]).shuffle(), "from_indexable"),
        (lambda: Dataset.range(9).repeat().shuffle(), "endless"),
        (lambda: Dataset.range(9).shuffle(3, block_size=2), "leave out buffer_size"),
        (lambda: Dataset.range(9).shuffle(block_size=0), "block_size"),
    ],
)
def test_what_cannot_be_permuted_names_the_cure(build, message):
    with pytest.raises(ValueError, match=message):
        build()
