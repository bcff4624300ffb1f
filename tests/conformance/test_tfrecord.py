import base64
import json

import numpy as np
import pytest

from pipeline import Dataset, Spec, encode_example, parse_example
from tests.conformance.recorded import CASES

FOLDER = CASES / "tfrecord"
EXPECTED = json.loads((FOLDER / "expected.json").read_bytes())
DTYPES = {"int64": "int64", "float": "float32", "bytes": object}


def array(feature):
    values = feature["values"]
    if feature["kind"] == "bytes":
        values = list(map(base64.b64decode, values))
    return np.array(values, object).astype(DTYPES[feature["kind"]])


def assert_same(parsed, features):
    assert parsed.keys() == features.keys()
    for name, feature in features.items():
        np.testing.assert_array_equal(parsed[name], array(feature), strict=True)


@pytest.mark.parametrize("name", EXPECTED)
async def test_reading(name):
    case = EXPECTED[name]
    dataset = Dataset.from_tfrecord(FOLDER / name, compression=case["compression"].lower() or None)
    records = await dataset.collect()
    assert records == [base64.b64decode(record["serialized"]) for record in case["records"]]
    for record, expected in zip(records, case["records"], strict=True):
        assert_same(parse_example(record), expected["features"])
        assert_same(parse_example(encode_example(parse_example(record))), expected["features"])


def test_parsing_a_batch():
    cases = EXPECTED["plain.tfrecord"]["records"] * 4
    records = [base64.b64decode(case["serialized"]) for case in cases]
    names = {name for case in cases for name in case["features"]}
    batch = parse_example(records, dict.fromkeys(names, Spec([None], None)))
    for i, case in enumerate(cases):
        lengths = {name: len(feature["values"]) for name, feature in case["features"].items()}
        assert_same({name: batch[name][i, :n] for name, n in lengths.items()}, case["features"])


@pytest.mark.parametrize("name", [name for name in EXPECTED if not EXPECTED[name]["compression"]])
async def test_writing_gives_tensorflows_bytes(name, tmp_path):
    await Dataset.from_tfrecord(FOLDER / name).to_tfrecord(tmp_path / name)
    assert (tmp_path / name).read_bytes() == (FOLDER / name).read_bytes()
