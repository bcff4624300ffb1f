"""Indexed datasets read only what they give, and their state is a position."""

import asyncio
import multiprocessing.dummy
import pickle
import random
import threading
from collections.abc import Sized

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from pipeline import CheckpointError, Dataset
from tests.sources import read_on, worker_threads

TRILLION = 10**12


class Squares:
    """It fails at the indices in `bad`, and notes what is read, and in which threads."""

    def __init__(self, length, bad=(), base=0):
        self.length, self.bad, self.base = length, bad, base
        self.read, self.threads = [], set()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        assert type(index) is int
        self.read.append(index)
        self.threads.add(threading.get_ident())
        if index in self.bad:
            raise KeyError(self.base + index)
        return (self.base + index) ** 2


class InGroups(Squares):
    largest = 0

    def __getitems__(self, indices):
        self.largest = max(self.largest, len(indices))
        return [self[index] for index in indices]


class Awaited(Squares):
    async def __getitem__(self, index):
        await asyncio.sleep(index % 3)
        return super().__getitem__(index)


class AwaitedInGroups(Awaited):
    async def __getitems__(self, indices):
        return [await self[index] for index in indices]


KINDS = [Squares, InGroups, Awaited, AwaitedInGroups]


def picks(rng):
    """A random operator that keeps a dataset indexed and finite."""
    a, b, seed = rng.randrange(1, 4), rng.randrange(12), rng.randrange(99)
    return rng.choice(
        [
            lambda d: d.shuffle(seed=seed),
            lambda d: d.shuffle(seed=seed, block_size=a),
            lambda d: d.shard(a, b % a) if len(d) >= a else d,
            lambda d: d.skip(a),
            lambda d: d.take(b + 9),
            lambda d: d.repeat(a),
            lambda d: d.repeat().take(b * 3),
        ]
    )


def random_pair(rng, base=0, depth=2):
    """An indexed dataset of squares, and the same one of their roots. Roots of 7n + 3 fail."""
    if not depth or rng.random() < 0.4:
        length = rng.randrange(15)
        bad = [i for i in range(length) if (base + i) % 7 == 3]
        source = rng.choice(KINDS)(length, bad, base)
        squares = Dataset.from_indexable(source, num_parallel_calls=rng.choice([None, 3]))
        pair = squares, Dataset.range(base, base + length)
    else:
        parts = random_pair(rng, base, depth - 1), random_pair(rng, base + 50 * depth, depth - 1)
        pair = tuple(map(Dataset.concatenate, *parts))
    for _ in range(rng.randrange(3)):
        pair = tuple(map(picks(rng), pair))
    return pair


def spelled(events):
    return [each.args if isinstance(each, KeyError) else each for each in events]


@pytest.mark.parametrize("seed", range(60))
async def test_random_plans_give_each_element_or_error_in_its_place_and_resume(seed, virtual_clock):
    rng = random.Random(seed)
    squares, roots = random_pair(rng)
    expected = [(x,) if x % 7 == 3 else x * x for x in await roots.collect()]
    assert len(squares) == len(expected)

    cut, found = rng.randint(0, len(expected)), []
    async with squares.open(epoch=0) as stream:
        while len(found) < cut:
            try:
                async with asyncio.timeout(rng.choice([0, 1, None])):
                    found.append(await anext(stream))
            except KeyError as error:
                found.append(error)
            except TimeoutError:
                pass
        saved = await stream.snapshot()
        assert spelled(found + await read_on(stream)) == expected
    async with squares.open(restore=saved) as stream:
        assert spelled(await read_on(stream)) == expected[cut:]


@pytest.mark.parametrize("calls", [None, 4])
@pytest.mark.parametrize("kind", KINDS)
async def test_only_what_is_given_is_read(kind, calls, virtual_clock):
    source = kind(TRILLION)
    dataset = Dataset.from_indexable(source, num_parallel_calls=calls)
    found = await dataset.shuffle(seed=1).repeat().shard(8, 3).skip(TRILLION).take(50).collect()
    assert sorted(found) == sorted(index**2 for index in source.read)
    assert len(found) == 50


@pytest.mark.parametrize("kind", [Squares, InGroups])
async def test_a_take_further_down_causes_no_needless_call(kind):
    source = kind(1000)
    await Dataset.from_indexable(source).shuffle(seed=1).map(abs).batch(5).take(3).drain()
    assert len(source.read) == 15


@pytest.mark.parametrize(
    "build",
    [
        lambda: Dataset.range(TRILLION),
        lambda: Dataset.range(TRILLION).repeat(2).concatenate(Dataset.range(1)),
        lambda: Dataset.range(TRILLION).shuffle(seed=1).shard(4, 1).skip(10**11).repeat(),
        lambda: Dataset.from_tensor_slices(np.broadcast_to(np.ones(9), (TRILLION, 9))).shuffle(),
        lambda: Dataset.from_indexable(InGroups(TRILLION), num_parallel_calls=4).shuffle(),
    ],
)
async def test_a_checkpoint_is_small_however_far_the_run_has_read_ahead(build):
    dataset = build()
    async with dataset.open() as stream:
        for _ in range(3000):
            await anext(stream)
        saved = await stream.snapshot()
        expected = [await anext(stream) for _ in range(5)]
    async with dataset.open(restore=saved) as stream:
        np.testing.assert_equal([await anext(stream) for _ in range(5)], expected)
    assert len(saved) < 4096


async def test_a_source_of_another_length_cannot_resume():
    async with Dataset.from_indexable(Squares(9)).shuffle(seed=1).open() as stream:
        saved = await stream.snapshot()
    with pytest.raises(CheckpointError, match=r"rows=9.*rows=8"):
        await Dataset.from_indexable(Squares(8)).shuffle(seed=1).open(restore=saved).__aenter__()


async def test_the_source_has_one_thread_and_is_asked_for_groups():
    source = InGroups(500)
    await Dataset.from_indexable(source).shuffle().repeat(2).batch(32).drain()
    assert source.largest >= 32
    assert len(source.threads) == 1
    assert threading.get_ident() not in source.threads


async def test_a_collated_group_is_refused():
    class Collating(Squares):
        def __getitems__(self, indices):
            return {"x": indices}

    with pytest.raises(TypeError, match="__getitems__ = None"):
        await Dataset.from_indexable(Collating(3)).ignore_errors().drain()


@pytest.mark.parametrize("kind", [Squares, InGroups])
async def test_in_other_processes(kind):
    dataset = Dataset.from_indexable(kind(9, bad=[4]), num_parallel_calls=1, executor="process")
    async with dataset.skip(3).take(3).open() as stream:
        assert spelled(await read_on(stream)) == [9, (4,), 25]


async def test_a_long_concatenation_keeps_few_threads():
    dataset = Dataset.from_indexable([0])
    for i in range(1, 300):
        dataset = dataset.concatenate(Dataset.from_indexable([i]))
    async with dataset.skip(1).open() as stream:
        for expected in range(1, 300):
            assert await anext(stream) == expected
            assert len(worker_threads()) <= 2


async def test_finishing_pauses_at_a_position():
    dataset = Dataset.from_indexable(Squares(TRILLION), num_parallel_calls=2).shuffle(seed=1)
    async with dataset.open(epoch=0) as stream:
        found = [await anext(stream)]
        stream.finish()
        found += await read_on(stream)
        saved = await stream.snapshot()
    async with dataset.open(restore=saved) as stream:
        found.append(await anext(stream))
    async with dataset.take(len(found)).open(epoch=0) as stream:
        assert found == await read_on(stream)


async def test_statistics_count_what_each_operator_gave():
    both = Dataset.from_indexable(Squares(9, bad=[8])).concatenate(Dataset.range(3))
    async with both.skip(6).open() as stream:
        await read_on(stream)
    counts = [(each.name, each.elements, each.errors) for each in stream.stats().stages]
    assert counts == [
        ("from_indexable", 2, 1),
        ("range", 3, 0),
        ("concatenate", 5, 0),
        ("skip", 5, 0),
    ]


def test_what_is_not_indexable_names_the_cure():
    with pytest.raises(TypeError, match="from_iterable"):
        Dataset.from_indexable(iter([]))
    with pytest.raises(TypeError, match="from_arrow"):
        Dataset.from_indexable(pd.DataFrame({0: [1], 1: [2]}))
    with pytest.raises(TypeError, match="from_arrow"):
        Dataset.from_indexable(pa.table({"a": [1]}))
    with pytest.raises(TypeError, match="index="):
        Dataset.from_indexable("a.csv")


def test_only_a_known_and_finite_length_is_a_len():
    sized = Dataset.range(10).batch(4)
    assert (len(sized), len(pickle.loads(pickle.dumps(sized))), len(sized.take(0))) == (3, 3, 0)
    assert sized.take(0)
    for other in sized.filter(len), sized.repeat(), Dataset.range(10**30):
        assert other
        assert not hasattr(other, "__len__")
        assert not isinstance(other, Sized)
    with multiprocessing.dummy.Pool(1) as pool:
        assert pool.map(len, sized) == pool.map(len, sized.filter(len)) == [4, 4, 2]


@pytest.mark.parametrize(
    ("read", "cure"), [(Dataset.from_csv, "to_parquet"), (Dataset.from_parquet, "Pass index=True")]
)
def test_a_full_shuffle_of_a_table_names_a_cure_that_its_reader_has(read, cure):
    with pytest.raises(ValueError, match=cure):
        read("table").shuffle()
