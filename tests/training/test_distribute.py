"""`distribute`: who gets which elements, and which random numbers."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

from pipeline import INFINITE, Dataset

REMAINDERS = ("drop", "pad", "keep")
every_remainder = pytest.mark.parametrize("remainder", REMAINDERS)


def dealt(whole, num_ranks, remainder, start=0):
    """What each rank gets of a list, from a position on."""
    rest = whole[start:]
    if remainder == "drop":
        rest = rest[: len(rest) - len(rest) % num_ranks]
    elif remainder == "pad":
        rest = rest + list(itertools.islice(itertools.cycle(whole), -len(rest) % num_ranks))
    return [rest[rank::num_ranks] for rank in range(num_ranks)]


def unindexed(dataset):
    return dataset.filter(lambda _: True, executor="inline")


def draw(x, generator):
    return x, int(generator.integers(2**62))


@every_remainder
@pytest.mark.filterwarnings("ignore:Rank . of . gets nothing")
@pytest.mark.parametrize("source", [lambda d: d, unindexed], ids=["indexed", "stream"])
async def test_the_ranks_share_the_whole(source, remainder):
    for length, num_ranks in itertools.product([0, 1, 2, 6, 7, 11], [1, 2, 3, 5]):
        whole = source(Dataset.range(length))
        for rank, expected in enumerate(dealt(list(range(length)), num_ranks, remainder)):
            share = whole.distribute(num_ranks, rank, remainder=remainder)

            assert await share.collect() == expected
            assert whole.cardinality() < 0 or len(share) == len(expected)


@every_remainder
async def test_batches_of_a_table_are_cut_from_its_columns_and_resume_anywhere(remainder, tmp_path):
    await Dataset.range(47).map(lambda i: {"id": i}).to_parquet(tmp_path / "table.parquet")
    parts = [Dataset.from_parquet(tmp_path / "table.parquet").take(n) for n in (47, 1, 4)]
    whole = parts[0].concatenate(parts[1]).concatenate(parts[2])
    numbers = [*range(47), 0, *range(4)]

    for rank, expected in enumerate(dealt(numbers, 5, remainder)):
        batches = whole.distribute(5, rank, remainder=remainder).batch(3)
        found, snapshot = [], None
        for _ in range(5):
            async with batches.open(restore=snapshot) as stream:
                batch = await anext(stream, None)
                found += [] if batch is None else batch["id"].tolist()
                snapshot = await stream.snapshot()

        assert "distribute" in batches.explain().rpartition("in columns")[0]
        assert found == expected


@every_remainder
@pytest.mark.parametrize("buffer_size", [None, 7])
async def test_the_fast_paths_of_batch_give_the_rows_of_the_plain_one(buffer_size, remainder):
    table = {"id": np.arange(23)}
    for source in Dataset.from_tensor_slices(table), Dataset.from_arrow(pa.table(table)):
        for rank in range(3):
            rows = source.shuffle(buffer_size, seed=1).distribute(3, rank, remainder=remainder)
            batches = await rows.batch(3).collect()

            found = [number for batch in batches for number in batch["id"].tolist()]
            assert found == [row["id"] for row in await rows.collect()]


async def test_an_indexed_dataset_is_read_only_where_the_rank_needs_it():
    read = []

    class Rows:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            read.append(index)
            return index

    assert await Dataset.from_indexable(Rows()).distribute(3, 1).collect() == read == [1, 4, 7]


async def test_an_endless_input_is_dealt_out_endlessly():
    for whole in Dataset.range(5).repeat(), Dataset.counter().map(lambda x: x % 5):
        share = whole.distribute(3, 1)

        assert share.cardinality() == INFINITE
        assert await share.take(4).collect() == [1, 4, 2, 0]


async def test_a_paused_input_is_neither_padded_nor_cut_short():
    for remainder, rank in itertools.product(REMAINDERS, range(3)):
        whole = unindexed(Dataset.range(10))
        share = whole.distribute(3, rank, remainder=remainder)
        async with share.open(read_ahead=False) as stream:
            found = [await anext(stream)]
            stream.finish()
            found += [x async for x in stream]
            snapshot = await stream.snapshot()
        async with share.open(restore=snapshot) as stream:
            found += [x async for x in stream]

        assert found == dealt(list(range(10)), 3, remainder)[rank]


@pytest.mark.parametrize("source", [lambda d: d, unindexed], ids=["indexed", "stream"])
@pytest.mark.parametrize(
    "random",
    [
        lambda d: d.random_map(draw, seed=1),
        lambda d: d.map(int, 2).prefetch(2).random_map(draw, seed=1, num_parallel_calls=2),
        lambda d: d.random_map(draw, seed=1).repeat(2),
        lambda d: d.repeat(2).random_map(draw, seed=1),
        lambda d: Dataset.zip(d, d).map(max).random_map(draw, seed=1),
        lambda d: d.flat_map(lambda x: Dataset.from_tensors(x).random_map(draw, seed=1)),
        lambda d: d.interleave(lambda x: Dataset.from_tensors(x).random_map(draw, seed=1), 2, 1, 2),
    ],
)
async def test_random_numbers_are_those_of_the_whole_on_any_number_of_ranks(source, random):
    whole = source(Dataset.range(24).shard(2, 1).shuffle(seed=2))
    expected = await random(whole).collect()

    for num_ranks in 1, 2, 3:
        for rank in range(num_ranks):
            share = whole.distribute(num_ranks, rank)
            assert await random(share).collect() == expected[rank::num_ranks]
    assert await random(whole.distribute(2, 1).distribute(3, 2)).collect() == expected[5::6]


@pytest.mark.parametrize(
    "between",
    [
        lambda d: d.batch(2),
        lambda d: d.filter(lambda x: x % 3),
        lambda d: d.shuffle(4, seed=1),
        lambda d: d.shard(2, 0),
        lambda d: d.concatenate(Dataset.range(3)),
    ],
)
async def test_no_two_ranks_draw_the_same_numbers(between):
    shares = [between(Dataset.range(40).distribute(4, rank)) for rank in range(4)]
    draws = [n for share in shares for _, n in await share.random_map(draw, seed=1).collect()]

    assert len(set(draws)) == len(draws) >= 20


def test_what_would_go_wrong_is_refused_as_the_pipeline_is_built():
    with pytest.raises(ValueError, match="rank must be below num_ranks=2, not 2"):
        Dataset.range(9).distribute(2, 2)
    with pytest.raises(ValueError, match="num_ranks"):
        Dataset.range(9).distribute(0, 0)
    with pytest.raises(ValueError, match="remainder"):
        Dataset.range(9).distribute(2, 0, remainder="repeat")
    with pytest.raises(ValueError, match=r"distribute would overlap.*give it a seed"):
        Dataset.range(9).shuffle().distribute(2, 0)
    with pytest.warns(UserWarning, match="Rank 0 of 4 gets nothing.*only 3 elements"):
        Dataset.range(3).distribute(4, 0)
