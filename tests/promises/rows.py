"""Pipelines that the compiler rewrites to batch the numbers of rows, and index each array once."""

import numpy as np
import pytest

from pipeline import Dataset

BATCH_SIZE = 4

PICKS = {
    "all": (lambda d: d, lambda rows: rows),
    "take": (lambda d: d.take(21), lambda rows: rows[:21]),
    "skip": (lambda d: d.skip(3), lambda rows: rows[3:]),
    "shard": (lambda d: d.shard(3, 1), lambda rows: rows[1::3]),
    "repeat": (lambda d: d.repeat(2), lambda rows: rows * 2),
    "several": (
        lambda d: d.skip(1).repeat(3).shard(2, 1).take(31),
        lambda rows: (rows[1:] * 3)[1::2][:31],
    ),
    "split": (lambda d: d.split([0.7, 0.3])[0], None),
    "shuffle": (lambda d: d.shuffle(3, seed=1), None),
    "shuffle whole": (lambda d: d.shuffle(1000, seed=1), None),
    "shuffle then repeat": (lambda d: d.shard(2, 0).shuffle(5, seed=1).repeat(2), None),
    "repeat then shuffle": (lambda d: d.repeat(2).shuffle(7, seed=1).skip(3), None),
}
"""Operators that only pick rows, with what they do to a list, or `None` if that is random."""

every_pick = pytest.mark.parametrize("pick", PICKS)
light_and_heavy = pytest.mark.parametrize("heavy", [False, True], ids=["light", "heavy"])


def table(count, *, heavy=False):
    """A dataset of `count` rows. A batch of `heavy` ones is too large to copy on the loop."""
    numbers = np.arange(count)
    wide = np.broadcast_to(numbers[:, None], (count, 2**15 if heavy else 2))
    return Dataset.from_tensor_slices({"number": numbers, "more": (numbers / 2, wide)})


def batched(rows, *, drop_remainder=False):
    """Batches of `rows`, having checked that the rewrite applies."""
    batches = rows.batch(BATCH_SIZE, drop_remainder)
    assert "by index" in batches.explain()
    return batches


def row_batches(pick, count, *, heavy=False, drop_remainder=False):
    apply, _ = PICKS[pick]
    return batched(apply(table(count, heavy=heavy)), drop_remainder=drop_remainder)


def row_numbers(batch):
    """Which rows a batch holds, having checked that all its arrays agree."""
    numbers, (halves, wide) = batch["number"].tolist(), batch["more"]
    assert (2 * halves).tolist() == wide[:, 0].tolist() == wide[:, -1].tolist() == numbers
    return numbers


async def read_row_numbers(stream):
    return [row_numbers(batch) async for batch in stream]


async def expected_row_numbers(pick, count):
    """What `row_batches` holds in epoch 0. Random picks are those of a pipeline with no rewrite."""
    apply, reference = PICKS[pick]
    if reference is None:
        async with apply(Dataset.range(count)).open(epoch=0, read_ahead=False) as stream:
            rows = [x async for x in stream]
    else:
        rows = reference(list(range(count)))
    assert len(rows) > BATCH_SIZE
    return [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]
