import random

import numpy as np
import pytest

from ops.files import example
from ops.files.example_vectorized import parse_vectorized
from ops.files.example_wire import UnexpectedLayout
from pipeline import DataError, Dataset, Spec, encode_example, parse_example
from tests.files.reading import SAMPLES, needs_samples


def plain(parsed):
    return {name: np.asarray(array).tolist() for name, array in parsed.items()}


@pytest.fixture(params=[2, 40], ids=["few", "many"])
def count(request):
    """The size of a batch, on either side of where the way to parse it changes."""
    return request.param


def test_values_come_back_flat_in_the_three_kinds():
    features = {
        "flag": True,
        "grid": np.arange(4, dtype="uint8").reshape(2, 2),
        "ends": (-(2**63), 2**63 - 1),
        "mixed": [1, 0.5],
        "text": ["é", b"a\0"],
        "none": np.zeros(0, "int32"),
    }
    parsed = parse_example(encode_example(features))
    assert {name: (array.dtype.name, array.tolist()) for name, array in parsed.items()} == {
        "flag": ("int64", [1]),
        "grid": ("int64", [0, 1, 2, 3]),
        "ends": ("int64", [-(2**63), 2**63 - 1]),
        "mixed": ("float32", [1.0, 0.5]),
        "text": ("object", ["é".encode(), b"a\0"]),
        "none": ("int64", []),
    }
    assert encode_example(dict(reversed(features.items()))) == encode_example(features)


@pytest.mark.parametrize("value", [None, {"a": 1}, [1, "a"], 1j, 2**63, 2**70, 1e300])
def test_what_cannot_be_encoded_names_its_feature(value):
    with pytest.raises((TypeError, ValueError, OverflowError), match="'bad'"):
        encode_example({"bad": value})


def test_specs_give_shapes_and_dtypes(count):
    full = {"id": 7, "box": [1.0, 2.0, 3.0, 4.0], "words": ["a", "b"], "other": 0}
    records = [encode_example(full), encode_example({"id": 8, "box": [5.0, 6.0]})] * (count // 2)
    features = {
        "id": Spec((), "uint8"),
        "box": Spec((None, 2), "float64"),
        "words": Spec([None], str),
        "absent": Spec([None], "int32"),
    }
    batch = parse_example(np.array(records, object), features)
    assert [array.dtype.name for array in batch.values()] == ["uint8", "float64", "object", "int32"]
    assert plain(batch) == {
        "id": [7, 8] * (count // 2),
        "box": [[[1, 2], [3, 4]], [[5, 6], [0, 0]]] * (count // 2),
        "words": [["a", "b"], ["", ""]] * (count // 2),
        "absent": [[]] * count,
    }
    one = parse_example(records[1], features)
    assert plain(one) == {"id": 8, "box": [[5, 6]], "words": [], "absent": []}
    assert parse_example([], features)["box"].shape == (0, 0, 2)


@pytest.mark.parametrize(
    ("last", "spec", "message"),
    [
        ({"x": [1, 2]}, None, r"2 values in record \d+ of the batch, but 1 .*Spec\(\[None\]"),
        ({}, Spec((), int), r"0 values in record \d+ of the batch, which do not fit"),
        ({"x": 1}, Spec((None, 2), int), r"do not fit the shape \(None, 2\)"),
        ({"x": 1}, Spec((), float), "holds int64, which cannot be read as float64"),
        ({"x": 300}, Spec((), "uint8"), "does not fit in uint8"),
        ({"x": "a"}, None, "holds bytes in record .* but int64"),
        (b"\xff\xff", None, "of the batch is not a tf.train.Example"),
    ],
)
def test_what_does_not_fit_is_an_error(count, last, spec, message):
    records = [encode_example({"x": 1})] * (count - 1)
    records.append(last if isinstance(last, bytes) else encode_example(last))
    with pytest.raises(DataError, match=message):
        parse_example(records, spec and {"x": spec})


def test_a_finite_float_never_becomes_infinite():
    half = {"x": Spec((), "float16")}
    assert parse_example(encode_example({"x": np.inf}), half)["x"] == np.inf
    with pytest.raises(DataError, match="does not fit in float16"):
        parse_example(encode_example({"x": 1e6}), half)


def random_records(draw):
    return [random_record(draw) for _ in range(draw.randint(1, 8))]


def records_of_one_layout(draw):
    """Each feature has the same size in all of them, but for one that may vary."""
    size, length, varying = draw.choice([0, 1, 3, 40]), draw.choice([0, 5, 2000]), draw.random()
    return [
        encode_example(
            {
                "a": draw.sample([1, 300, 70_000, -1], 4),
                "b": np.array([draw.randbytes(length) for _ in range(size % 4)], object),
                "c": draw.randrange(300 if varying < 0.5 else 100),
                "größe": np.array([draw.random() for _ in range(size)]),
                "last": draw.randbytes(length),
            }
        )
        for _ in range(draw.randint(1, 8))
    ]


def records_of_one_length(draw):
    """Each value takes the same number of bytes in all of them."""
    bits = [draw.choice([1, 7, 8, 21, 63, 64]) for _ in range(draw.randint(1, 4))]
    size, length = draw.choice([1, 3, 40]), draw.choice([1, 5, 2000])

    def integers():
        return np.array([draw.getrandbits(n) | 1 << n - 1 for n in bits], "u8").view("int64")

    return [
        encode_example(
            {
                "a": integers(),
                "b": draw.randbytes(length),
                "größe": [draw.random() for _ in range(size)],
            }
        )
        for _ in range(draw.randint(1, 8))
    ]


def random_record(draw):
    size = draw.choice([0, 1, 1, 3, 40])
    features = {
        "i": np.array([draw.getrandbits(draw.choice([3, 20, 64])) for _ in range(size)], "u8"),
        "id": draw.randrange(300),
        "größe": np.array([draw.random() for _ in range(size)]),
        "b": np.array([draw.randbytes(draw.choice([0, 5, 500])) for _ in range(size)], object),
    }
    features["i"] = features["i"].view("int64")
    return encode_example(dict(draw.sample(sorted(features.items()), draw.randint(0, 4))))


def comparable(columns):
    return {
        name: (kind, counts.tolist(), repr(list(map(np.ndarray.item, map(np.array, values)))))
        for name, (kind, values, counts) in columns.items()
    }


def damaged(draw, records):
    """With one byte changed, and perhaps the last cut off: in one of them, or in all."""
    place, byte = (
        draw.randrange(draw.choice([40, 10**4])),
        draw.choice([0, 1, 10, 18, 26, 128, 255]),
    )
    end, only = draw.choice([None, None, -1]), draw.choice([None, draw.randrange(len(records))])
    result = []
    for number, record in enumerate(map(bytearray, records)):
        if only in (None, number):
            record[place % len(record)] = byte
            record = record[:end]
        result.append(bytes(record))
    return result


@pytest.mark.parametrize("make", [random_records, records_of_one_layout, records_of_one_length])
def test_numpy_agrees_with_protobuf_or_gives_up(make):
    draw, taken = random.Random(0), 0
    for _ in range(60):
        records = make(draw)
        columns = parse_vectorized(records, None)
        assert comparable(columns) == comparable(example._with_protobuf(records, None))
        for _ in range(15):
            changed = damaged(draw, records)
            try:
                columns = parse_vectorized(changed, None)
            except (UnexpectedLayout, UnicodeDecodeError):
                continue
            assert comparable(columns) == comparable(example._with_protobuf(changed, None))
            taken += 1
    assert taken > 50


@pytest.mark.parametrize("middle", [20, 128, 2**14])
def test_lengths_on_either_side_of_where_a_size_takes_another_byte(middle):
    for longest in range(middle - 20, middle + 4):
        texts = [b"\n" * length for length in (max(0, longest - 9), longest)] * 16
        records = [encode_example({"text": text, "z": 1}) for text in texts]
        assert plain(parse_example(records)) == {"text": [[t] for t in texts], "z": [[1]] * 32}


@pytest.mark.parametrize(
    "pair",
    [
        ({"a": [1, 300]}, {"a": [300, 1]}),
        ({"a": [1], "b": [300]}, {"a": [300], "b": [1]}),
        ({"a": [1, 2]}, {"a": [300]}),
        ({"a": [1]}, {"b": [2]}),
    ],
)
def test_records_of_one_length_need_not_have_one_layout(count, pair):
    records = list(map(encode_example, pair)) * (count // 2)
    assert len(records[0]) == len(records[1])
    parsed = parse_example(records, dict.fromkeys("ab", Spec([None], "int64")))
    for name, rows in parsed.items():
        expected = [features.get(name, []) for features in pair] * (count // 2)
        assert [row[row != 0].tolist() for row in rows] == expected


def test_integers_of_every_width():
    numbers = [sign * 2**bits + step for bits in range(63) for sign in (1, -1) for step in (-1, 0)]
    numbers += [2**63 - 1, -(2**63)]
    records = [encode_example({"n": number}) for number in numbers]
    assert parse_vectorized(records, None)["n"].values.tolist() == numbers


def field(tag, *content):
    return bytes([tag, sum(map(len, content))]) + b"".join(content)


def with_integer_payloads(*payloads):
    values = [field(0x0A, payload) for payload in payloads]
    return field(0x0A, field(0x0A, field(0x0A, b"n"), field(0x12, field(0x1A, *values))))


def test_numbers_may_come_in_several_payloads(count):
    records = [with_integer_payloads(b"\1\2", b"", b"\x80\1")] * count
    assert plain(parse_example(records)) == {"n": [[1, 2, 128]] * count}


@pytest.mark.parametrize("payloads", [[b"\x80" * 10 + b"\1"], [b"\x80"], [b"\x80", b"\1"]])
def test_a_varint_that_is_too_long_or_unfinished_is_an_error(count, payloads):
    with pytest.raises(DataError, match="record 0 of the batch is not a tf"):
        parse_example([with_integer_payloads(*payloads)] * count)


def test_parsed_arrays_can_be_written_to(count):
    parsed = parse_example([encode_example({"a": 1, "b": 300, "c": 0.5, "d": "x"})] * count)
    assert [array.flags.writeable for array in parsed.values()] == [True] * 4


def test_joined_records_merge_as_protobuf_says(count):
    record = encode_example({"a": 1, "b": 2}) + encode_example({"a": 3})
    assert plain(parse_example([record] * count)) == {"a": [[3]] * count, "b": [[2]] * count}


@needs_samples
@pytest.mark.parametrize("name", ["example", "sequence_example"])
async def test_files_that_tensorflow_wrote(name):
    records = await Dataset.from_tfrecord(SAMPLES / "tfrecord" / f"{name}.tfrecord").collect()
    assert len(records) == 4
    parsed = parse_example(records)
    assert parsed["x_float"].tolist() == np.arange(40).reshape(4, 10).tolist()
    assert parsed["x_byte"].tolist() == [[b"test str"]] * 4
