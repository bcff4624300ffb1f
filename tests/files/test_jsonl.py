import json

import numpy as np
import pandas as pd
import pytest

from pipeline import Dataset
from tests.files.reading import SAMPLES, needs_samples, outcomes, places


async def test_any_value_with_any_space_around_it(write, any_blocks):
    path = write('\ufeff{"a": "x\u2028y"}\r\n\r\n  \n null \n\ufeff[1]\n"é"')
    assert await Dataset.from_jsonl(path).collect() == [{"a": "x\u2028y"}, None, [1], "é"]


async def test_bad_lines_fail_alone(write):
    lines = [b"1", b'{"a":', b"", b"2 3", b"[" * 100_000, b'"\xff"', b"9" * 5000, b"4"]
    found = await outcomes(Dataset.from_jsonl(write(b"\n".join(lines))))
    assert places(found) == [1, *[("line", line) for line in (2, 4, 5, 6, 7)], 4]
    assert "not JSON at column 3" in str(found[2])


@needs_samples
async def test_files_that_others_wrote():
    for name, count in ("basic_nulls.json", 12), ("mixed_arrays.json.gz", 4):
        lines = (SAMPLES / "jsonl" / name.removesuffix(".gz")).read_text().splitlines()
        rows = await Dataset.from_jsonl(SAMPLES / "jsonl" / name).collect()
        assert (len(rows), rows) == (count, [json.loads(line) for line in lines if line.strip()])


async def test_missing_values_can_be_written_as_strict_json(tmp_path):
    row = {"NaN": [float("nan"), np.float32("nan"), pd.NaT, pd.NA], "text": 'NaN "Infinity\\'}
    await Dataset.from_tensors(row).to_jsonl(tmp_path / "x", nan="null")
    assert await Dataset.from_jsonl(tmp_path / "x").collect() == [row | {"NaN": [None] * 4}]
    await Dataset.from_tensors(row["NaN"]).to_jsonl(tmp_path / "x")
    assert (tmp_path / "x").read_text() == "[NaN,NaN,null,null]\n"

    with pytest.raises(ValueError, match="infinity"):
        await Dataset.from_tensors([float("-inf")]).to_jsonl(tmp_path / "x", nan="null")
    with pytest.raises(ValueError, match="nan must be"):
        await Dataset.range(1).to_jsonl(tmp_path / "x", nan=None)
