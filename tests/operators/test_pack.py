import array
import random
from collections import UserDict
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pipeline import INFINITE, CheckpointError, Dataset, Spec

REFUSALS = TypeError, ValueError, OverflowError

both_modes = pytest.mark.parametrize("mode", ["concat", "first_fit"])


def documents(lengths):
    """Lists in which no token comes twice, and none is 0."""
    tokens = iter(range(1, 10**9))
    return [[next(tokens) for _ in range(length)] for length in lengths]


def plain(rows):
    return [{key: field.tolist() for key, field in row.items()} for row in rows]


async def packed(elements, length, **options):
    return plain(await Dataset.from_iterable(elements).pack(length, **options).collect())


def row_of(segments, length):
    padding = [0] * (length - sum(map(len, segments)))
    return {
        "tokens": [token for segment in segments for token in segment] + padding,
        "segment_ids": [i for i, segment in enumerate(segments, 1) for _ in segment] + padding,
        "positions": [i for segment in segments for i in range(len(segment))] + padding,
    }


def segments_of(row):
    pairs = list(zip(row["tokens"], row["segment_ids"], strict=True))
    numbers = range(1, max(row["segment_ids"]) + 1)
    return [[token for token, number in pairs if number == wanted] for wanted in numbers]


def concatenated(docs, length):
    segments = []
    for doc in docs:
        segments.append([])
        for token in doc:
            segments[-1].append(token)
            if sum(map(len, segments)) == length:
                yield row_of(list(filter(None, segments)), length)
                segments = [[]]
    if any(segments):
        yield row_of(list(filter(None, segments)), length)


@pytest.mark.parametrize("seed", range(20))
async def test_concat_equals_a_plain_loop(seed):
    rng = random.Random(seed)
    length = rng.choice([1, 2, 7, 16])
    docs = documents(rng.choices([0, 1, 2, 3, 7, 16, 40, 400], k=rng.randrange(30)))
    rows = list(concatenated(docs, length))

    assert await packed(docs, length) == rows
    assert await packed(docs, length, drop_remainder=True) == [
        row for row in rows if row["segment_ids"][-1]
    ]


@pytest.mark.parametrize("seed", range(20))
async def test_first_fit_keeps_each_sequence_whole(seed):
    rng = random.Random(seed)
    length, open_rows = rng.choice([1, 8, 50]), rng.choice([1, 2, 64])
    docs = documents([rng.randint(0, length) for _ in range(rng.randrange(200))])
    options = {"mode": "first_fit", "open_rows": open_rows}

    rows = await packed(docs, length, **options)

    segments = list(map(segments_of, rows))
    assert rows == [row_of(each, length) for each in segments]
    assert sorted(doc for each in segments for doc in each) == list(filter(None, docs))
    # Each row starts with the oldest sequence that was left, so none waits for ever.
    assert segments == sorted(map(sorted, segments))
    last_is_short = bool(rows) and not rows[-1]["segment_ids"][-1]
    kept = rows[: len(rows) - last_is_short]
    assert await packed(docs, length, drop_remainder=True, **options) == kept


async def test_one_open_row_keeps_the_order():
    rows = await packed(documents([2, 3, 6, 2, 1]), 8, mode="first_fit", open_rows=1)

    assert [list(map(len, segments_of(row))) for row in rows] == [[2, 3], [6, 2], [1]]


async def test_first_fit_makes_the_choices_that_seeded_runs_rely_on():
    docs = documents([30, 52, 36, 33, 90, 61, 45, 10, 41, 70, 29, 55])

    rows = await packed(docs, 100, mode="first_fit", open_rows=3)

    lengths = [list(map(len, segments_of(row))) for row in rows]
    assert lengths == [[30, 36, 33], [52, 45], [90, 10], [61, 29], [41, 55], [70]]


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.integers(1, 513, n),
        lambda rng, n: rng.integers(50, 300, n),
        lambda rng, n: rng.normal(150, 40, n),
        lambda rng, n: rng.lognormal(4.5, 1, n),
    ],
    ids=["any length", "middling", "alike", "long tail"],
)
async def test_first_fit_fills_its_rows(draw):
    lengths = np.clip(draw(np.random.default_rng(0), 5000), 1, 512).astype(int)
    docs = Dataset.from_iterable([np.ones(length, np.int8) for length in lengths])

    rows = await docs.pack(512, mode="first_fit").drain()

    assert lengths.sum() / (512 * rows) >= 0.97


@both_modes
@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        (list, "int64"),
        (tuple, "int64"),
        (lambda doc: range(doc[0], doc[-1] + 1), "int64"),
        (bytes, "uint8"),
        (lambda doc: array.array("i", doc), "int32"),
        (lambda doc: np.array(doc, "uint16"), "uint16"),
        (lambda doc: list(np.array(doc, "int32")), "int32"),
        (lambda doc: [doc[0], *map(float, doc[1:])], "float64"),
        (lambda doc: UserDict(tokens=doc), "int64"),
        (lambda doc: MappingProxyType({"tokens": doc}), "int64"),
    ],
)
async def test_any_form_of_sequence(form, dtype, mode):
    docs = documents([3, 5, 2, 4])

    rows = await Dataset.from_iterable(list(map(form, docs))).pack(6, mode=mode).collect()

    assert plain(rows) == await packed(docs, 6, mode=mode)
    assert {(type(row), row["tokens"].dtype.name) for row in rows} == {(dict, dtype)}


async def test_tensors():
    torch = pytest.importorskip("torch")
    docs = documents([3, 5, 2])

    assert await packed(list(map(torch.tensor, docs)), 4) == await packed(docs, 4)
    for odd in (torch.ones(2, dtype=torch.bfloat16), torch.ones(2, requires_grad=True)):
        assert await packed([odd], 4) == [row_of([[1, 1]], 4)]


@both_modes
async def test_fields_stay_aligned_and_have_their_own_padding(mode):
    docs = [
        {"ids": [1, 2], "labels": [-100, 2], "mask": [False, True], "frames": np.ones((2, 2))},
        {"frames": [(2, 3)], "mask": [True], "labels": [3], "ids": [3]},
    ]

    assert await packed(docs, 4, mode=mode, padding_value={"ids": 9, "labels": -100}) == [
        {
            "ids": [1, 2, 3, 9],
            "labels": [-100, 2, 3, -100],
            "mask": [False, True, True, False],
            "frames": [[1, 1], [1, 1], [2, 3], [0, 0]],
            "segment_ids": [1, 1, 2, 0],
            "positions": [0, 1, 0, 0],
        }
    ]


async def test_no_value_changes_beside_another_type():
    docs = [np.array([1], "uint16"), [70_000], [2], [0.5]]

    assert [row["tokens"] for row in await packed(docs, 2)] == [[1, 70_000], [2, 0.5]]
    assert (await packed([[3, 2**63 + 1]], 2))[0]["tokens"] == [3, 2**63 + 1]


async def test_a_row_has_its_own_memory():
    doc = np.arange(8)

    for row in await Dataset.from_tensors(doc).pack(4).collect():
        for field in row.values():
            field[:] = -1

    assert doc.tolist() == list(range(8))


async def test_a_corpus_is_cut_only_as_far_as_it_is_read(tmp_path):
    endless = np.broadcast_to(np.uint16(7), 10**15)
    mapped = np.memmap(tmp_path / "tokens", "uint16", "w+", shape=1000)
    mapped[:] = 7

    for corpus in (endless, mapped, [7] * 100_000):
        rows = await Dataset.from_iterable([corpus]).pack(2).take(300).collect()
        assert plain(rows) == [row_of([[7, 7]], 2)] * 300
        assert type(rows[0]["tokens"]) is np.ndarray


@both_modes
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("some text", "Tokenize"),
        (7, "not a sequence"),
        (None, "not a sequence"),
        (["to", "be"], "Vocabulary"),
        ([1, None], "nothing but numbers"),
        ([1, "2"], "nothing but numbers"),
        ([[1], [2, 3]], "unbatch"),
        ([[1, 2]], "first axis"),
        (([1, 2], [3, 4]), "Give them names"),
        (np.ones(2, "uint64"), "no integer type"),
        (np.ones(2, "uint8"), "cannot pad 'tokens', which is uint8, with -1"),
        (pd.DataFrame({"tokens": [1]}), "dict of the columns"),
        ({"tokens": [1], "photo": Image.new("L", (1, 1))}, "is an image"),
        ({}, "one length"),
        ({"tokens": [1], "labels": [1, 2]}, "one length"),
        ({"tokens": [1], "text": "a"}, r"element\['text'\] is text"),
        ({"tokens": [1], "id": 4}, "Keep only"),
        ({"ids": [1]}, "same fields"),
        (UserDict(input_ids=np.ones((1, 2))), "return_tensors"),
    ],
)
async def test_a_bad_element_fails_alone(bad, message, mode):
    rows = Dataset.from_iterable([[1], bad, [2]]).pack(3, mode=mode, padding_value=-1)

    async with rows.open() as stream:
        with pytest.raises(REFUSALS, match=message) as caught:
            await anext(stream)
        assert [row["tokens"].tolist() async for row in stream] == [[1, 2, -1]]

    assert "pack" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("element", "options", "message"),
    [
        ([1] * 5, {"mode": "first_fit"}, "5 tokens does not fit in a row of 4"),
        ({"positions": [1]}, {}, "adds the field 'positions'"),
        ({"labels": [1]}, {"padding_value": {"label": -100}}, r"names \['label'\]"),
        ([1] * 4, {"padding_value": 0.5}, "cannot pad"),
        ([1] * 4, {"padding_value": np.nan}, "cannot pad"),
        ([True], {"padding_value": 2}, "cannot pad"),
        (np.ones(1, "float16"), {"padding_value": 1e9}, "cannot pad"),
    ],
)
async def test_an_element_that_the_options_rule_out(element, options, message):
    with pytest.raises(REFUSALS, match=message):
        await packed([element], 4, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length"),
        ({"mode": "best"}, "mode"),
        ({"open_rows": 0}, "open_rows"),
        ({"padding_value": None}, "eos_token_id"),
        ({"padding_value": {"a": "x"}}, "padding_value"),
    ],
)
def test_bad_arguments_fail_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset.range(3).pack(**{"length": 4} | options)


@both_modes
async def test_it_resumes_at_every_position(mode):
    rng = random.Random(0)
    longest = 60 if mode == "concat" else 20
    docs = documents([rng.randint(0, longest) for _ in range(40)])
    elements = [{"ids": doc, "half": np.array(doc, "float32") / 2} for doc in docs]
    elements.insert(30, {"other": [1]})
    source = Dataset.from_iterable(elements)
    rows = source.pack(20, mode=mode, open_rows=4).ignore_errors(on_error=lambda *_: None)
    whole = plain(await rows.collect())

    async with rows.open() as stream:
        snapshots = [await stream.snapshot()] + [await stream.snapshot() async for _ in stream]

    for position, snapshot in enumerate(snapshots):
        async with rows.open(restore=snapshot) as stream:
            assert plain([row async for row in stream]) == whole[position:]
    with pytest.raises(CheckpointError, match="length=20"):
        async with source.pack(21, mode=mode, open_rows=4).ignore_errors().open(restore=snapshot):
            pass


def test_what_is_known_before_a_run():
    rows = Dataset.from_tensor_slices(np.ones((3, 5, 2), "int16")).repeat().pack(4)

    numbers = Spec((4,), "int64")
    assert rows.element_spec == {
        "tokens": Spec((4, 2), "int16"),
        "segment_ids": numbers,
        "positions": numbers,
    }
    assert rows.cardinality() == INFINITE
