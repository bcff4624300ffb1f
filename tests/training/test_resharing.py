"""A snapshot of one rank, resumed on other ranks and with other batches."""

import asyncio
import random

import numpy as np
import pyarrow as pa
import pytest

from pipeline import CheckpointError, Dataset, Vocabulary
from tests.training.test_distribute import dealt, draw, every_remainder, unindexed

LENGTH = 61


def of_range(num_ranks, rank, remainder):
    share = Dataset.range(LENGTH).shuffle(seed=3).distribute(num_ranks, rank, remainder=remainder)
    return share.map(int, 3).random_map(lambda x, g: {"id": x, "drawn": g.integers(2**62)}, seed=1)


def of_table(make):
    def rows(num_ranks, rank, remainder):
        whole = make({"id": np.arange(LENGTH), "drawn": np.arange(LENGTH) * 7}).shuffle(seed=3)
        return whole.distribute(num_ranks, rank, remainder=remainder)

    return rows


SOURCES = {
    "functions": of_range,
    "arrays": of_table(Dataset.from_tensor_slices),
    "columns": of_table(lambda table: Dataset.from_arrow(pa.table(table))),
}


async def read(dataset, most=None, **options):
    """Some elements, and a snapshot after them."""
    found = []
    async with dataset.open(**options) as stream:
        while len(found) != most and (element := await anext(stream, None)) is not None:
            found.append(element)
        for _ in range(10):
            await asyncio.sleep(0)  # So that the buffers fill.
        return found, await stream.snapshot()


def column(batches, name):
    return [value for batch in batches for value in batch[name].tolist()]


@every_remainder
@pytest.mark.parametrize("source", SOURCES)
async def test_any_ranks_share_out_the_rest_again_and_again(source, remainder):
    rows, _ = await read(SOURCES[source](1, 0, remainder), epoch=5)
    whole = [row["id"] for row in rows]
    drawn = {row["id"]: row["drawn"] for row in rows}

    for seed in range(4):
        rng, snapshot, position = random.Random(seed), None, 0
        for steps in rng.randrange(3), rng.randrange(3), rng.randrange(4), None:
            num_ranks, size, snapshots = rng.randint(1, 4), rng.randint(1, 4), []
            for rank, expected in enumerate(dealt(whole, num_ranks, remainder, position)):
                batches = SOURCES[source](num_ranks, rank, remainder).batch(size).prefetch(2)
                options = {"restore": snapshot} if snapshot else {"epoch": 5}
                found, saved = await read(batches, steps, **options)
                snapshots.append(saved)
                ids, draws = column(found, "id"), column(found, "drawn")
                padding = remainder == "pad"

                assert ids == expected[: None if steps is None else steps * size]
                assert draws[: len(draws) - padding] == [
                    drawn[i] for i in ids[: len(ids) - padding]
                ]
            snapshot = rng.choice(snapshots)
            position += (steps or 0) * size * num_ranks


@every_remainder
async def test_on_the_same_ranks_a_resumed_run_equals_an_unbroken_one(remainder):
    def batches(rank):
        rows = of_range(3, rank, remainder).padded_batch(4)
        return rows.random_map(lambda batch, g: (batch["drawn"].tolist(), g.random()), seed=2)

    unbroken = [await batches(rank).collect() for rank in range(3)]
    for steps in range(7):
        _, snapshot = await read(batches(steps % 3), steps)

        for rank in range(3):
            assert (await read(batches(rank), restore=snapshot))[0] == unbroken[rank][steps:]


@pytest.mark.parametrize(("remainder", "rest"), [("drop", [9]), ("pad", []), ("keep", [])])
async def test_after_the_end_only_what_was_dropped_is_left(remainder, rest):
    def batches(num_ranks, rank):
        share = Dataset.range(10).distribute(num_ranks, rank, remainder=remainder)
        return share.batch(2, collate=list)

    for rank in range(3):
        _, snapshot = await read(batches(3, rank))

        assert (await read(batches(3, 0), restore=snapshot))[0] == []
        assert (await read(batches(1, 0), restore=snapshot))[0] == [rest] * len(rest)


async def test_an_endless_dataset_resumes_in_a_later_pass():
    whole = Dataset.range(7).shuffle(seed=1).repeat()
    expected, _ = await read(whole, 60, epoch=0)

    _, snapshot = await read(whole.distribute(2, 1).batch(5), 3, epoch=0)

    for rank in range(3):
        [found], _ = await read(whole.distribute(3, rank).batch(10), 1, restore=snapshot)
        assert found.tolist() == expected[30 + rank :: 3]


async def test_nothing_that_was_made_ahead_is_saved_or_waited_for():
    stuck = asyncio.Event()

    async def make(x):
        if x == 10:
            stuck.set()
            await asyncio.Event().wait()
        return object()

    share = Dataset.range(99).distribute(2, 0).map(lambda x: x).map(make).prefetch(9)
    async with share.open() as stream:
        await anext(stream)
        await stuck.wait()

        assert len(await stream.snapshot()) < 1024


async def test_named_state_stays_exact_on_the_rank_that_saved_it():
    class Calls:
        count = 0

        def __call__(self, x):
            self.count += 1
            return x

        def state_dict(self):
            return self.count

        def load_state_dict(self, count):
            self.count = count

    async def run(num_ranks, rank, steps, restore):
        calls = Calls()
        share = Dataset.range(40).distribute(num_ranks, rank).map(calls).batch(2).prefetch(3)
        found, snapshot = await read(share, steps, restore=restore, state={"calls": calls})
        return np.ravel(found).tolist(), snapshot, calls.count

    _, first, _ = await run(2, 0, 2, None)
    found, second, _ = await run(2, 0, 3, first)
    rest, _, count = await run(2, 0, None, second)
    elsewhere, third, _ = await run(5, 3, 1, second)

    assert found + rest == list(range(8, 40, 2))
    assert count == 20
    assert elsewhere == [23, 28]
    assert (await run(5, 3, None, third))[0] == [33, 38]
    assert (await run(1, 0, None, third))[0] == list(range(30, 40))


@pytest.mark.parametrize("named", [False, True])
async def test_a_finished_run_resumes_after_its_short_batch(named):
    def batches(num_ranks, rank):
        share = Dataset.range(600).distribute(num_ranks, rank)
        return share.map(slowly, 2).batch(50, collate=list)

    async def slowly(x):
        await asyncio.sleep(0)
        return x

    state = {"words": Vocabulary()} if named else None
    async with batches(1, 0).open(state=state, read_ahead=False) as stream:
        found = await anext(stream)
        stream.finish()
        found += await anext(stream)
        snapshot = await stream.snapshot()

    assert 50 < len(found) < 100
    for rank, expected in enumerate(dealt(list(range(600)), 2, "drop", len(found))):
        rest, _ = await read(batches(2, rank), restore=snapshot, state=state)
        assert [x for batch in rest for x in batch] == expected


def fail_at_4(x):
    return x + 0 // (x - 4)


async def snapshot_after_the_failure(dataset):
    async with dataset.open() as stream:
        with pytest.raises(ZeroDivisionError):
            _ = [x async for x in stream]
        return await stream.snapshot()


async def test_a_failed_element_uses_up_its_round():
    snapshot = await snapshot_after_the_failure(Dataset.range(9).distribute(2, 0).map(fail_at_4))

    rest, _ = await read(Dataset.range(9).distribute(1, 0).map(fail_at_4), restore=snapshot)

    assert rest == [6, 7, 8]


async def test_a_batch_that_made_up_for_a_failure_resumes_on_its_own_rank_only():
    def batches(rank):
        return Dataset.range(12).distribute(2, rank).map(fail_at_4).batch(3, collate=list)

    _, snapshot = await read(batches(0), 1, restore=await snapshot_after_the_failure(batches(0)))

    assert (await read(batches(0), restore=snapshot))[0] == [[8, 10]]
    with pytest.raises(CheckpointError, match=r"rank=0.*rank=1.*out of step"):
        await read(batches(1), restore=snapshot)


async def test_a_failure_that_has_not_been_read_is_no_obstacle():
    def batches(rank):
        return (
            Dataset.range(8).distribute(2, rank).map(fail_at_4).batch(2, collate=list).prefetch(2)
        )

    _, snapshot = await read(batches(0), 1)

    assert (await read(batches(1), restore=snapshot))[0] == [[5, 7]]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda r: unindexed(Dataset.range(9)).distribute(2, r), "is not indexed"),
        (lambda r: Dataset.range(9).distribute(2, r).filter(bool), r"filter\(bool\) comes after"),
        (lambda r: Dataset.range(9).distribute(2, r).shuffle(seed=1), "shuffle comes after"),
        (lambda r: Dataset.range(9).distribute(2, r).map(abs, 2, False), r"map\(abs\) comes"),
        (lambda r: Dataset.range(9).distribute(2, r).batch(2, timeout=9), "batch comes after"),
    ],
)
async def test_any_other_pipeline_resumes_only_on_its_own_rank_and_says_why(make, cause):
    _, snapshot = await read(make(0), 1)

    await read(make(0), restore=snapshot)
    with pytest.raises(CheckpointError, match=f"rank=0.*rank=1.*{cause}.*its own checkpoint"):
        await read(make(1), restore=snapshot)


async def test_all_else_must_still_agree():
    def batches(length=9, seed=1, remainder="drop", drop=False, rank=1):
        share = Dataset.range(length).distribute(2, rank, remainder=remainder)
        return share.random_map(draw, seed=seed).batch(2, drop)

    _, snapshot = await read(batches(rank=0), 1)

    for name, changed in {
        "stop": batches(length=10),
        "seed": batches(seed=2),
        "remainder": batches(remainder="pad"),
        "drop_remainder": batches(drop=True),
    }.items():
        with pytest.raises(CheckpointError, match=f"has {name}="):
            await read(changed, restore=snapshot)
