import errno
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import DataError, Dataset
from tests.files.reading import SAMPLES, needs_samples, outcomes
from tests.files.servers import Server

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


async def test_nested_nanoseconds_are_kept_without_the_types_of_pandas(table):
    kind = pa.map_(pa.string(), pa.struct({"took": pa.list_(pa.duration("ns"))}))
    path = table({"m": pa.array([None, [("a", {"took": [1000, 1]}), ("b", None)]], kind)})
    took = [timedelta(microseconds=1), np.timedelta64(1, "ns")]
    expected = [{"m": None}, {"m": [("a", {"took": took}), ("b", None)]}]
    assert repr(await Dataset.from_parquet(path).collect()) == repr(expected)


INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False, "compression": "none"}
FAR = [datetime(1, 1, 1), None, datetime(2024, 3, 5, microsecond=7), datetime(9999, 12, 31)]


async def test_int96_times_of_any_year(table, tmp_path):
    rows = [{"t": t, "all": [{"t": t, "s": "a"}], "m": [("k", t)]} for t in FAR]
    kinds = pa.Table.from_pylist([{"t": FAR[0], "all": rows[0]["all"]}]).schema
    schema = kinds.append(pa.field("m", pa.map_(pa.string(), pa.timestamp("us"))))
    path = table(pa.Table.from_pylist(rows, schema), row_group_size=3, **INT96)
    assert await Dataset.from_parquet(path).collect() == rows
    (batch,) = await Dataset.from_parquet(path, columns=["t"], batch_size=4).collect()
    np.testing.assert_array_equal(batch["t"], np.array(FAR, "M8[us]"), strict=True)
    await Dataset.from_parquet(path, batch_size=1).unbatch().to_parquet(tmp_path / "copy")
    assert await Dataset.from_parquet(tmp_path / "copy").collect() == rows


async def test_int96_nanoseconds_are_kept_or_fail_by_name(table):
    moments = [
        datetime(year, 1, 1, microsecond=micros) for year in (2000, 9999) for micros in (0, 77)
    ]
    path = table({"t": moments}, write_statistics=False, use_dictionary=False, **INT96)
    path.write_bytes(
        path.read_bytes().replace(*[n.to_bytes(8, "little") for n in (77_000, 77_001)])
    )
    *rows, error = await outcomes(Dataset.from_parquet(path))
    exact = np.datetime64("2000-01-01T00:00:00.000077001")
    assert [row["t"] for row in rows] == [moments[0], exact, moments[2]]
    near, far = await outcomes(Dataset.from_parquet(path, batch_size=2))
    assert near["t"][1] == exact
    assert "column 't'" in str(error)
    assert "column 't'" in str(far)


def repeated(value, kind=None, first=0):
    """A column of 4,000 long values, perhaps after some short ones."""
    return pa.DictionaryArray.from_arrays(
        [0] * first + [1] * 4000, pa.array([value[:1], value], kind)
    )


LONG = "x" * 50_000


def then_distinct():
    """The dictionary overflows, so the last values are stored plainly."""
    rest = pa.array([f"{i:01000}" for i in range(6000)])
    return pa.chunked_array([pa.array([LONG] * 100)] * 40 + [rest])


EXPANDING = {
    "text": (lambda: repeated(LONG), {}),
    "late": (lambda: repeated(LONG.encode(), first=9000), {}),
    "lists": (
        lambda: pa.ListArray.from_arrays([0] * 9000 + [*range(0, 4001, 8)], repeated(LONG)),
        {},
    ),
    "structs": (lambda: pa.StructArray.from_arrays([repeated(LONG)], ["a"]), {}),
    "stored": (lambda: repeated(LONG), {"store_schema": True}),
    "overflow": (then_distinct, {}),
    "fixed": (
        lambda: pa.chunked_array([pa.array([LONG.encode()] * 100, pa.binary(50_000))] * 40),
        {},
    ),
    "delta": (
        lambda: pa.chunked_array([pa.array([LONG] * 100)] * 40),
        {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ),
}


@pytest.mark.parametrize("name", EXPANDING)
async def test_values_that_expand_take_bounded_memory(table, name):
    make, options = EXPANDING[name]
    column = make()
    path = table({"x": column}, **{"store_schema": False, "write_statistics": False} | options)
    before, most, count = pa.total_allocated_bytes(), 0, 0
    async with Dataset.from_parquet(path).open(read_ahead=False) as stream:
        async for row in stream:
            most, count = max(most, pa.total_allocated_bytes() - before), count + 1
            if count == len(column):
                assert row == {"x": column[-1].as_py()}
    assert count == len(column)
    assert most < 120 * 2**20  # Of 200 MB. A slow consumer lets a few more steps pile up.


async def test_one_long_value_among_many_distinct_ones(table):
    texts = [LONG * 9 if i == 5 else f"{i:0400}" for i in range(12_000)]
    (batch,) = await Dataset.from_parquet(table({"x": texts}), batch_size=len(texts)).collect()
    assert batch["x"].tolist() == texts


@pytest.fixture
def server():
    with Server().running() as server:
        yield server


def wide(rows):
    draw = np.random.default_rng(0)
    columns = {f"c{i}": draw.random(rows) for i in range(4)}
    columns["text"] = pa.array(draw.random(rows)).cast(pa.string())
    return columns | {"at": draw.integers(0, 2**60, rows).view("M8[ns]")}


@pytest.mark.parametrize(
    ("rows", "group", "columns", "requests"),
    [
        (50, 50, ["c1"], 1),
        (20_000, 500, None, 1),
        (20_000, 5000, ["c0", "c1", "c3"], 8),
        (300_000, 300_000, ["text", "at", "c0"], 5),
    ],
)
async def test_a_url_is_fetched_once_in_few_requests(table, server, rows, group, columns, requests):
    path = table(wide(rows), row_group_size=group, **INT96)
    server.files["t"], metadata = path.read_bytes(), pq.read_metadata(path)
    chunks = [metadata.row_group(g).column(c) for g in range(rows // group) for c in range(6)]
    wanted = [c for c in chunks if columns is None or c.path_in_schema in columns]
    options = {"columns": columns, "batch_size": rows}
    (batch,) = await Dataset.from_parquet(f"{server.url}/t", **options).collect()
    np.testing.assert_equal([batch], await Dataset.from_parquet(path, **options).collect())
    footer = metadata.serialized_size + 8
    assert server.sent <= 1.2 * sum(chunk.total_compressed_size for chunk in wanted) + footer
    assert len(server.requests) <= requests + 3  # To open the file, and for the footer.


@pytest.mark.parametrize("answered", [1, 2, 3])
async def test_a_refusal_in_mid_read_is_not_taken_for_damage(path, server, answered):
    server.files["t"], server.faults = path.read_bytes(), iter([None] * answered + [403])
    (error,) = await outcomes(Dataset.from_parquet(f"{server.url}/t"))
    assert (type(error), error.errno) == (PermissionError, errno.EACCES)


async def test_a_value_beyond_python_fails_its_row(table):
    path = table({"day": pa.array([None, 2**30, None], pa.date32())})
    before, error, after = await outcomes(Dataset.from_parquet(path))
    assert before == after == {"day": None}
    assert "column 'day'" in str(error)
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
