"""Padding goes on either side, with a value that the leaf can hold."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import CheckpointError, Dataset, pad_and_stack


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(1, 9), max_size=4), min_size=1, max_size=4), st.booleans())
def test_left_padding_comes_before_each_sequence(rows, as_arrays):
    elements = [np.array(row, int) for row in rows] if as_arrays else rows

    for width, shape in [(max(map(len, rows)), None), (5, [5])]:
        batch = pad_and_stack(elements, shape, -1, side="left")

        assert batch.tolist() == [[-1] * (width - len(row)) + row for row in rows]


async def test_left_padding_applies_to_every_axis_and_leaf():
    elements = [([[1]], ["a"], 1), ([[2, 3], [4, 5]], ["b", "c"], 2)]

    [batch] = await Dataset.from_iterable(elements).padded_batch(2, side="left").collect()

    assert [leaf.tolist() for leaf in batch] == [
        [[[0, 0], [0, 1]], [[2, 3], [4, 5]]],
        [["", "a"], ["b", "c"]],
        [1, 2],
    ]


async def test_buckets_are_padded_on_the_left():
    buckets = Dataset.from_iterable([[1], [2, 3]]).bucket_by_sequence_length(
        len, [4], [2, 2], pad_to_bucket_boundary=True, side="left"
    )

    assert [batch.tolist() for batch in await buckets.collect()] == [[[0, 0, 1], [0, 2, 3]]]


WITH_A_SIDE = [
    lambda rows, side: rows.padded_batch(2, side=side),
    lambda rows, side: rows.bucket_by_sequence_length(len, [], [2], side=side),
]


@pytest.mark.parametrize("padded", WITH_A_SIDE)
async def test_a_checkpoint_must_agree_on_the_side(padded):
    rows = Dataset.from_iterable([[1], [2, 3]])
    async with padded(rows, "left").open() as stream:
        saved = await stream.snapshot()

    with pytest.raises(CheckpointError, match="side='left'"):
        await padded(rows, "right").open(restore=saved).__aenter__()


@pytest.mark.parametrize("padded", [*WITH_A_SIDE, lambda _, side: pad_and_stack([[1]], side=side)])
def test_another_side_is_refused_at_once(padded):
    with pytest.raises(ValueError, match='"left" or "right"'):
        padded(Dataset.range(1), "both")


def ragged(dtype):
    return [np.ones(length, dtype) for length in (1, 2)]


@pytest.mark.parametrize(
    ("rows", "value"),
    [
        *[(ragged("uint8"), v) for v in (-100, np.int64(-100), 256.0, np.array(-1), 0.5, "")],
        *[(ragged("int64"), v) for v in (np.uint64(2**63), 2**64, np.nan, np.inf, 1j)],
        *[(ragged(bool), v) for v in (-1, 2)],
        *[(ragged("float16"), v) for v in (-1e9, 70_000, 1j, np.datetime64("2020"))],
        (ragged("M8[D]"), np.datetime64("2020-01-01T12")),
        *[([["a"], ["a", "b"]], v) for v in (-1, b"")],
        (ragged("U1"), 0),
        ([[b"a"], [b"a", b"b"]], ""),
        ([[2**70], [1, 2]], ""),
    ],
)
def test_a_value_that_the_leaf_cannot_hold_is_refused(rows, value):
    with pytest.raises((TypeError, OverflowError), match=r"cannot pad element\['x'\].*fits"):
        pad_and_stack([{"x": row} for row in rows], padding_values=value)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *[("uint8", value) for value in (np.int64(255), 7.0, True)],
        *[("float16", value) for value in (-np.inf, np.nan, 0.1, -100)],
        ("uint64", 2**64 - 1),
        (bool, 1),
        ("M8[s]", np.datetime64("NaT", "s")),
    ],
)
def test_a_value_that_fits_is_used(dtype, value):
    batch = pad_and_stack(ragged(dtype), padding_values=value)

    np.testing.assert_array_equal(batch[0, 1], np.array(value, dtype), strict=True)


def test_one_number_need_not_fit_the_leaves_that_get_no_padding():
    rows = [{"ids": [1] * n, "image": np.ones(2, "uint8"), "tags": ["a"]} for n in (1, 2)]

    batch = pad_and_stack(rows, padding_values=-100)

    assert {key: leaf.tolist() for key, leaf in batch.items()} == {
        "ids": [[1, -100], [1, 1]],
        "image": [[1, 1], [1, 1]],
        "tags": [["a"], ["a"]],
    }
