from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import DataError, Dataset
from tests.files.reading import SAMPLES, needs_samples, outcomes

ROWS = [{"id": i, "word": f"w{i}", "list": [i] * (i % 3), "a.b": i / 2} for i in range(25)]


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    return list(map(plain, value)) if isinstance(value, np.ndarray) else value


@pytest.fixture
def table(tmp_path):
    def table(columns, **options):
        pq.write_table(pa.table(columns), tmp_path / "t.parquet", **options)
        return tmp_path / "t.parquet"

    return table


@pytest.fixture
def path(table):
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    return table(pa.Table.from_pylist(ROWS), row_group_size=10, **options)


async def test_rows(path):
    assert await Dataset.from_parquet([path, path]).collect() == ROWS * 2
    chosen = await Dataset.from_parquet(path, columns=["a.b", "id"]).collect()
    assert [list(row.items()) for row in chosen] == [[("a.b", i / 2), ("id", i)] for i in range(25)]


@pytest.mark.parametrize("size", [1, 7, 10, 99])
async def test_batches_cross_row_groups(path, size):
    batches = await Dataset.from_parquet(path, batch_size=size).collect()
    assert list(map(plain, batches)) == [
        {name: [row[name] for row in ROWS[start : start + size]] for name in ROWS[0]}
        for start in range(0, 25, size)
    ]
    assert batches[0]["id"].dtype == np.int64
    assert batches[0]["id"].flags.writeable


async def test_nulls_change_no_other_value(table):
    labels = pa.array(["a", None, "b"]).dictionary_encode()
    columns = {"big": [2**62 + 1, None, 3], "flag": [True, None, False], "label": labels}
    columns["lists"] = [[[1], []], None, [[None, 2**62 + 1]]]
    columns["structs"] = [{"a": [1]}, None, {"a": []}]
    dataset = Dataset.from_parquet(table(columns, row_group_size=2), batch_size=3)
    (batch,) = await dataset.collect()
    assert plain(batch) == pa.table(columns).to_pydict()


async def test_lists_of_one_size_make_a_matrix(table):
    path = table({"v": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2))})
    first, _ = await Dataset.from_parquet(path, batch_size=2).collect()
    np.testing.assert_array_equal(first["v"], np.float32([[1, 2], [3, 4]]), strict=True)


async def test_nanoseconds_are_kept(table):
    path = table({"t": pa.array([1000, 1, None], pa.timestamp("ns"))})
    found = [row["t"] for row in await Dataset.from_parquet(path).collect()]
    assert found == [datetime(1970, 1, 1, microsecond=1), np.datetime64(1, "ns"), None]


async def test_a_value_beyond_python_fails_its_row(table):
    path = table({"day": pa.array([None, 2**30, None], pa.date32())})
    before, error, after = await outcomes(Dataset.from_parquet(path))
    assert before == after == {"day": None}
    assert "batch_size=" in str(error)


async def test_damage_is_reported_once_and_only_if_its_column_is_read(path):
    path.write_bytes(path.read_bytes().replace(b"w13", b"w31"))
    *rows, error = await outcomes(Dataset.from_parquet(path))
    assert (rows, type(error), error.path) == (ROWS[:10], DataError, str(path))
    assert await Dataset.from_parquet(path, columns=["id"]).drain() == 25


async def test_files_that_do_not_fit(path, write):
    paths = [write(b"", "empty"), write(path.read_bytes()[:-9], "cut"), path]
    empty, cut, lacking = await outcomes(Dataset.from_parquet(paths, columns=["id", "Word"]))
    assert "is not Parquet" in str(empty)
    assert "is not Parquet" in str(cut)
    assert "no column 'Word', only ['id', 'word'" in str(lacking)


@needs_samples
async def test_files_that_others_wrote():
    paths = sorted(SAMPLES.glob("parquet/*.parquet"))
    assert paths
    for path in paths:
        expected = pq.read_table(path).to_pylist()
        assert await Dataset.from_parquet(path).collect() == expected
        assert await Dataset.from_parquet(path, batch_size=3).unbatch().drain() == len(expected)
