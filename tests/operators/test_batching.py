import collections
import random

import numpy as np
import pytest

from pipeline import Dataset, Spec, pad_and_stack
from tests.operators.test_sources import Point, Sample


def described(value):
    """A value that compares equal only for the same structure, dtypes and numbers."""
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.tolist()
    if isinstance(value, Sample):
        return Sample(described(value.image), described(value.label))
    if isinstance(value, dict):
        return type(value), {key: described(part) for key, part in value.items()}
    return type(value), [described(part) for part in value]


async def batch_of(*elements, method="batch", **options):
    [batch] = await getattr(Dataset.from_iterable(elements), method)(99, **options).collect()
    return batch


@pytest.mark.parametrize(
    ("elements", "dtype"),
    [
        ([1, 2], "int64"),
        ([2**63 + 1, 1], "uint64"),
        ([2**64, -1], "object"),
        ([1, 2.5], "float64"),
        ([True, False], "bool"),
        ([np.float32(1), np.float32(2)], "float32"),
        (["a", "bc\0"], "object"),
        ([b"a\0", b"a"], "object"),
        ([None, "a"], "object"),
        ([2**62 + 1, None], "object"),
        ([2**62 + 1, 0.5, None], "object"),
        ([True, None], "object"),
        ([[1], None], "object"),
        ([None, {"a": 1}], "object"),
        ([[1, None], [2, 3]], "object"),
        ([[1, 2], [3, 4]], "int64"),
        ([["a"], ["b"]], "object"),
        ([[], []], "int64"),
        ([[[1], [2]], [[3], [4]]], "int64"),
    ],
)
async def test_values_are_stacked_exactly(elements, dtype):
    assert described(await batch_of(*elements)) == (dtype, elements)


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ([None, 0.5], np.array([np.nan, 0.5])),
        ([2, None, 0.5], np.array([2, np.nan, 0.5])),
        ([np.float32(1), None], np.float32([1, np.nan])),
        ([[0.5, None], [None, None]], np.array([[0.5, np.nan], [np.nan, np.nan]])),
    ],
)
async def test_a_missing_float_is_nan(elements, expected):
    dataset = Dataset.from_iterable(elements)
    for batches in dataset.batch(9), dataset.padded_batch(9), dataset.batch(1).rebatch(9):
        np.testing.assert_array_equal(*await batches.collect(), expected, strict=True)


async def test_every_kind_of_structure_is_kept():
    def element(i):
        return collections.OrderedDict(a=Point(i, "x"), b=(Sample(np.full(2, i, "int8"), [i]),))

    sample = Sample(np.array([[0, 0], [1, 1]], "int8"), np.array([[0], [1]]))
    stacked = collections.OrderedDict(
        a=Point(np.arange(2), np.array(["x"] * 2, object)), b=(sample,)
    )
    dataset = Dataset.from_iterable([element(0), element(1)])

    for batches in (dataset.batch(2), dataset.padded_batch(2), dataset.batch(1).rebatch(2)):
        assert [described(batch) for batch in await batches.collect()] == [described(stacked)]
        assert described((await batches.unbatch().batch(2).collect())[0]) == described(stacked)


@pytest.mark.parametrize(
    ("elements", "error", "message"),
    [
        ([{"x": [1]}, {"x": [1, 2]}], ValueError, r"element\['x'\].*\(2,\).*\(1,\).*padded_batch"),
        ([Point(0, np.eye(2)), Point(0, np.eye(3))], ValueError, r"element\.y.*\(3, 3\).*\(2, 2\)"),
        ([1, "a"], TypeError, "mixes int, str.*collate=list"),
        ([[1], ["a"]], TypeError, "mixes"),
        ([np.array([1]), np.array(["a"])], TypeError, "mixes"),
        ([{"a": 1}, {"b": 1}], ValueError, r"\['b'\] in element 1.*\['a'\]"),
        ([{"a": 1}, {"a": 1, "b": 1}], ValueError, "in element 1"),
        ([(1,), (1, 2)], ValueError, "tuple of 2"),
        ([1, (1,)], ValueError, "tuple of 1"),
    ],
)
async def test_a_mismatch_names_the_leaf_and_the_way_out(elements, error, message):
    with pytest.raises(error, match=message):
        await batch_of(*elements)


@pytest.mark.parametrize(
    ("elements", "options", "padded"),
    [
        ([[1], []], {}, [[1], [0]]),
        ([[None, 1], []], {}, [[None, 1], [0, 0]]),
        ([["a"], ["b", "c"]], {}, [["a", ""], ["b", "c"]]),
        ([[b"a"], []], {"padded_shapes": 2}, [[b"a", b""], [b"", b""]]),
        ([[1], [2, 3]], {"padded_shapes": (3,), "padding_values": -1}, [[1, -1, -1], [2, 3, -1]]),
        ([[[1, 2]], [[3], [4]], []], {}, [[[1, 2], [0, 0]], [[3, 0], [4, 0]], [[0, 0], [0, 0]]]),
        ([np.ones((1, 1))], {"padded_shapes": [None, 2]}, [[[1, 0]]]),
        ([[], []], {"padded_shapes": 1, "padding_values": "-"}, [["-"], ["-"]]),
    ],
)
async def test_padding_goes_at_the_end_of_each_axis(elements, options, padded):
    assert (await batch_of(*elements, method="padded_batch", **options)).tolist() == padded
    assert pad_and_stack(elements, **options).tolist() == padded


def test_padding_can_differ_by_leaf():
    elements = [([1], {"tags": ["a"], "label": 7})]

    ids, rest = pad_and_stack(
        elements, (2, {"tags": [3], "label": ()}), (9, {"tags": "?", "label": 0})
    )

    assert (ids.tolist(), rest["tags"].tolist(), rest["label"].tolist()) == (
        [[1, 9]],
        [["a", "?", "?"]],
        [7],
    )
    assert [leaf.shape for leaf in pad_and_stack([([1], [2])], (2, 3))] == [(1, 2), (1, 3)]


async def test_a_dict_of_options_may_leave_keys_to_the_default():
    rows = Dataset.from_iterable([{"ids": [5] * n, "mask": [1] * n} for n in (1, 2)])
    rows = rows.ensure_spec({"ids": Spec([None], int), "mask": Spec([None], int)})

    batches = rows.padded_batch(2, {"ids": [3]}, {"ids": 9})
    [batch] = await batches.collect()

    assert batch["ids"].tolist() == [[5, 9, 9], [5, 5, 9]]
    assert batch["mask"].tolist() == [[1, 0], [1, 1]]
    assert [spec.shape[1] for spec in batches.element_spec.values()] == [3, None]


@pytest.mark.parametrize(
    ("elements", "options", "message"),
    [
        ([[1, 2]], {"padded_shapes": 1}, r"\(2,\) does not fit in the padded shape \(1,\)"),
        ([[1], [[1]]], {}, "number of axes"),
        ([[1]], {"padding_values": 0.5}, "int64, with 0.5"),
        ([{"a": [1]}], {"padding_values": {"b": 0}}, "structure of an element"),
    ],
)
def test_padding_that_does_not_fit_is_explained(elements, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pad_and_stack(elements, **options)


async def test_buckets_can_pad_to_their_boundaries():
    lists = Dataset.from_iterable([[1], [1] * 4, [1] * 9])
    buckets = lists.bucket_by_sequence_length(len, [3, 6], [1] * 3, pad_to_bucket_boundary=True)

    assert [batch.shape for batch in await buckets.take(2).collect()] == [(1, 2), (1, 5)]
    with pytest.raises(ValueError, match="length 9"):
        await buckets.collect()


async def test_rebatch_sizes_take_turns():
    batches = await Dataset.range(9).batch(4).rebatch([1, 3], drop_remainder=True).collect()

    assert [batch.tolist() for batch in batches] == [[0], [1, 2, 3], [4], [5, 6, 7], [8]]


async def test_windows_can_differ_in_size_by_key():
    windows = Dataset.range(8).group_by_window(
        lambda x: x % 2, lambda key, window: [window], window_size_func=lambda key: 2 + key
    )

    assert await windows.collect() == [[0, 2], [1, 3, 5], [4, 6], [7]]


@pytest.mark.parametrize("seed", range(30))
async def test_batching_rows_by_index_equals_stacking_them(seed):
    rng = random.Random(seed)
    arrays = {
        "x": np.asfortranarray(np.arange(120, dtype="float32").reshape(20, 2, 3)),
        "y": Point(np.arange(20, dtype="uint8"), np.arange(20) % 2 == 0),
    }
    steps = rng.choices(
        [("shuffle", 7, seed), ("repeat", 2), ("skip", 3), ("take", 15), ("shard", 2, 1)], k=3
    )
    fast = Dataset.from_tensor_slices(arrays)
    general = fast.map(lambda row: row)
    for method, *arguments in [*steps, ("batch", rng.randint(1, 6), rng.random() < 0.5)]:
        fast, general = getattr(fast, method)(*arguments), getattr(general, method)(*arguments)

    batches = await fast.collect()

    assert "by index" in fast.explain()
    assert list(map(described, batches)) == list(map(described, await general.collect()))
    assert not any(np.shares_memory(batch["x"], arrays["x"]) for batch in batches)


async def test_a_tuple_of_lengths_gives_one_to_each_leaf_of_a_tuple():
    dataset = Dataset.from_tensors(([1], [2])).padded_batch(1, (4, None))

    [batch] = await dataset.ensure_spec(dataset.element_spec).collect()

    assert [leaf.shape for leaf in batch] == [(1, 4), (1, 1)]


async def test_signed_and_unsigned_ids_are_never_rounded():
    large = 2**63 + 1
    [batch] = await Dataset.from_iterable([np.uint64(large), 0]).batch(2).collect()
    assert batch.tolist() == [large, 0]
    rows = Dataset.from_iterable([np.array([large]), np.array([1])])
    assert await rows.rebatch(2).map(np.ndarray.tolist).collect() == [[large, 1]]
    for batches in rows.batch(2), rows.padded_batch(2):
        with pytest.raises(TypeError, match="mixes uint64, int64"):
            await batches.drain()
