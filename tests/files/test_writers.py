import asyncio
import errno
import gzip
import json
import os
from dataclasses import dataclass
from datetime import date

import numpy as np
import pytest

from ops.files.arrow.parquet_encoder import ParquetEncoder
from pipeline import Dataset
from tests.files.reading import FORMATS


@dataclass
class Point:
    x: int


@pytest.fixture(params=FORMATS)
def form(request):
    return FORMATS[request.param]


@pytest.fixture
def small_row_groups(monkeypatch):
    monkeypatch.setattr(ParquetEncoder, "write_bytes", 1)


@pytest.mark.parametrize(("count", "sizes"), [(0, [0]), (4, [2, 2]), (23, [2] * 11 + [1])])
async def test_shards_list_in_their_order(tmp_path, form, count, sizes):
    dataset = Dataset.range(count).map(form.element)
    assert await form.write(dataset, tmp_path / "new/part-{shard}", rows_per_file=2) == count
    shards = [await form.read(path).collect() for path in Dataset.list_files(tmp_path / "new/*")]
    assert list(map(len, shards)) == sizes
    assert [row for shard in shards for row in shard] == await dataset.collect()


async def test_a_large_file(tmp_path, form, monkeypatch):
    monkeypatch.setattr(ParquetEncoder, "write_bytes", 100_000)
    rows = [form.element(i) for i in range(100_000)]
    assert await form.write(Dataset.from_iterable(rows), tmp_path / "{shard:d}{x}") == len(rows)
    assert await form.read(tmp_path / "0{x}").collect() == rows


@pytest.mark.parametrize("suffix", ["gz", "zlib", "bz2", "xz", "zst"])
async def test_the_suffix_compresses(tmp_path, suffix):
    path = tmp_path / f"rows.jsonl.{suffix}"
    await Dataset.from_tensors("x" * 1000).to_jsonl(path)
    assert path.stat().st_size < 200
    assert await Dataset.from_jsonl(path).collect() == ["x" * 1000]


@pytest.mark.parametrize("ending", ["upstream", "element", "cancel", "disk"])
async def test_a_file_is_whole_or_absent(tmp_path, form, small_row_groups, monkeypatch, ending):
    def no_room(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def element(i):
        if i == 190:
            if ending == "upstream":
                raise KeyError(i)
            if ending == "element":
                return object()
            if ending == "cancel":
                task.cancel()
            else:
                monkeypatch.setattr(os, "fsync", no_room)
        return form.element(i)

    (tmp_path / "1").write_bytes(b"from before")
    dataset = Dataset.range(300).map(element)
    task = asyncio.create_task(form.write(dataset, tmp_path / "{shard:d}", rows_per_file=100))
    errors = {"upstream": KeyError, "element": TypeError, "cancel": asyncio.CancelledError}
    with pytest.raises(errors.get(ending, OSError)):
        await task
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]
    assert await form.read(tmp_path / "0").drain() == 100
    assert (tmp_path / "1").read_bytes() == b"from before"


async def test_json_takes_numpy_dates_and_dataclasses(tmp_path):
    row = {
        "grid": np.eye(2, dtype="float32"),
        "numbers": (np.int64(2**62 + 1), np.bool_(True)),
        "times": [
            date(2024, 3, 5),
            np.array(["2024-03-05", "NaT"], "M8[ns]"),
            np.datetime64(0, "s"),
        ],
        "point": Point(1),
        "text": np.array(["é\n\ud800"], object),
    }
    await Dataset.from_tensors(row).to_jsonl(tmp_path / "row", compression="gzip")
    (line,) = gzip.decompress((tmp_path / "row").read_bytes()).decode().splitlines()
    assert json.loads(line) == {
        "grid": [[1, 0], [0, 1]],
        "numbers": [2**62 + 1, True],
        "times": ["2024-03-05", ["2024-03-05T00:00:00.000000000", None], "1970-01-01T00:00:00"],
        "point": {"x": 1},
        "text": ["é\n\ud800"],
    }


async def test_bad_arguments_write_nothing(tmp_path):
    with pytest.raises(ValueError, match="shard"):
        await Dataset.range(3).to_jsonl(tmp_path / "x", rows_per_file=2)
    with pytest.raises(ValueError, match="endless"):
        await Dataset.counter().to_jsonl(tmp_path / "x")
    with pytest.raises(TypeError, match="encode_example"):
        await Dataset.from_tensors({"x": 1}).to_tfrecord(tmp_path / "x")
    assert not os.listdir(tmp_path)
