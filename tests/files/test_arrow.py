import io
import pickle
import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import CheckpointError, DataError, Dataset
from tests.files.arrow_tables import comparable, random_table
from tests.files.reading import outcomes
from tests.files.servers import Server
from tests.libraries import pl, with_polars

TABLE = pa.table({"id": range(7), "word": list("abcdefg")})
ROWS = TABLE.to_pylist()


def ipc(table, new=pa.ipc.new_file, **options):
    sink = io.BytesIO()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 3)
    return sink.getvalue()


@pytest.fixture(params=["file", "lz4", "stream", "table", "batch", "pandas", "polars", "reader"])
def source(request, write):
    """Gives `TABLE` in one form, anew at each call."""
    files = {
        "file": ipc(TABLE),
        "lz4": ipc(TABLE, compression="lz4"),
        "stream": ipc(TABLE, pa.ipc.new_stream),
    }
    if request.param in files:
        path = write(files[request.param])
        return lambda: path
    return {
        "table": lambda: pa.Table.from_batches(TABLE.to_batches(3)),
        "batch": lambda: TABLE.to_batches()[0],
        "pandas": lambda: pd.DataFrame(ROWS).astype({"word": object}),
        "polars": lambda: pl.DataFrame(ROWS),
        "reader": lambda: TABLE.to_reader(3),
    }[request.param]


async def test_rows_columns_and_batches(source):
    assert await Dataset.from_arrow(source()).collect() == ROWS
    batches = await Dataset.from_arrow(source(), columns=["word", "id"], batch_size=5).collect()
    assert [list(batch) for batch in batches] == [["word", "id"]] * 2
    assert [batch["id"].tolist() for batch in batches] == [[0, 1, 2, 3, 4], [5, 6]]
    assert batches[1]["id"].flags.writeable


@pytest.mark.parametrize("size", [None, 2])
async def test_it_resumes_at_every_position(source, size):
    expected, saved = await Dataset.from_arrow(source(), batch_size=size).collect(), None
    for element in [*expected, None]:
        dataset = Dataset.from_arrow(source(), batch_size=size)
        async with dataset.open(restore=saved, read_ahead=False) as stream:
            assert repr(await anext(stream, None)) == repr(element)
            saved = await stream.snapshot()


@pytest.mark.parametrize("kind", [pa.table, pd.DataFrame, *with_polars(lambda: [pl.DataFrame])])
async def test_a_frame_of_many_blocks_has_a_length_and_resumes(kind):
    dataset = Dataset.from_arrow(kind({"x": np.arange(20_000)}), batch_size=3000)
    assert dataset.cardinality() == 7
    async with dataset.open(read_ahead=False) as stream:
        for _ in range(4):
            await anext(stream)
        saved = await stream.snapshot()
    async with pickle.loads(pickle.dumps(dataset)).open(restore=saved) as stream:
        assert [batch["x"][0] async for batch in stream] == [12_000, 15_000, 18_000]
    with pytest.raises(CheckpointError, match="rows"):
        await Dataset.from_arrow(kind({"x": [1]}), batch_size=3000).open(restore=saved).__aenter__()


@pytest.mark.parametrize("seed", range(15))
async def test_every_type_comes_as_it_does_from_parquet(write, tmp_path, seed):
    table = random_table(random.Random(seed), columns=4)[1:]
    pq.write_table(table, tmp_path / "t", row_group_size=4)
    for size in None, 5:
        expected = await Dataset.from_parquet(tmp_path / "t", batch_size=size).collect()
        for source in table, write(ipc(table, pa.ipc.new_stream)):
            assert repr(await Dataset.from_arrow(source, batch_size=size).collect()) == repr(
                expected
            )
        rows = await Dataset.from_iterable(expected).unbatch().collect() if size else expected
        assert comparable(rows) == comparable(table.to_pylist())


async def test_the_rows_before_damage_make_a_short_batch_at_any_resume(write):
    path = write(ipc(pa.table({"x": range(9)}), pa.ipc.new_stream)[:-30])
    dataset = Dataset.from_arrow(path, batch_size=4).map(lambda batch: batch["x"].tolist())
    dataset, whole = dataset.ignore_errors(), [[0, 1, 2, 3], [4, 5]]
    async with dataset.open() as stream:
        snapshots = [await stream.snapshot(), *[await stream.snapshot() async for _ in stream]]
    for position, snapshot in enumerate(snapshots):
        async with dataset.open(restore=snapshot) as stream:
            assert [batch async for batch in stream] == whole[position:]


async def test_runs_inside_a_struct_can_be_shuffled():
    runs = pa.RunEndEncodedArray.from_arrays([2, 3], [1, None])
    table = pa.table({"n": range(3), "c": pa.StructArray.from_arrays([runs], ["runs"])})
    rows = await Dataset.from_arrow(table).shuffle(seed=1).collect()
    assert sorted(rows, key=lambda row: row["n"]) == table.to_pylist()


async def test_layouts_that_parquet_lacks():
    table = pa.table(
        {
            "runs": pa.RunEndEncodedArray.from_arrays([2, 3], ["a", None]),
            "views": pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())),
            "days": pa.array([date(2024, 3, 5)] * 3, pa.date64()),
        }
    )[1:]
    assert await Dataset.from_arrow(table).collect() == table.to_pylist()
    (batch,) = await Dataset.from_arrow(table, batch_size=2).collect()
    assert batch["days"].dtype == "M8[D]"
    assert comparable(batch) == comparable(table.to_pydict())


async def test_the_types_of_polars():
    row = {"label": "a", "tags": ["b"], "sum": Decimal("1.5"), "took": timedelta(1), "none": None}
    row["at"] = datetime(2024, 3, 5, tzinfo=UTC)
    kinds = {"label": pl.Enum(["a"]), "tags": pl.List(pl.Categorical), "took": pl.Duration("ns")}
    rows = [row, dict.fromkeys(row)]
    assert await Dataset.from_arrow(pl.DataFrame(rows, schema_overrides=kinds)).collect() == rows


async def test_the_types_of_pandas():
    frame = pd.DataFrame(
        {
            "big": pd.array([2**62 + 1, None], "Int64"),
            "label": pd.Categorical(["a", None]),
            "text": pd.Series(["a", np.nan], dtype=object),
            "at": pd.to_datetime([1, None]),
            7: [np.float32([1, 2]), None],
        }
    )
    first = {"big": 2**62 + 1, "label": "a", "text": "a", "at": np.datetime64(1, "ns"), "7": [1, 2]}
    assert await Dataset.from_arrow(frame).collect() == [first, dict.fromkeys(first)]


async def test_an_index_of_pandas_is_a_column_unless_it_only_counts():
    frame = pd.DataFrame({"id": [0, 1, 2], "x": [5, 6, 7]})
    assert list(Dataset.from_arrow(frame[2:])) == [{"id": 2, "x": 7}]
    assert list(Dataset.from_arrow(frame.set_index("id")[2:])) == [{"x": 7, "id": 2}]
    for indexed in frame.iloc[[2, 0, 1]], frame.set_index(["x", "id"], drop=False):
        assert await Dataset.from_arrow(indexed).collect() == pa.table(indexed).to_pylist()


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"id": [1, 2], "odd": [datetime(2024, 3, 5), 5]}),
        pd.DataFrame({"id": [1, 2], "odd": [1j, 2j]}),
        *with_polars(
            lambda: [
                pl.DataFrame(
                    {"id": [1, 2], "odd": pl.Series([object(), object()], dtype=pl.Object)}
                ),
                pl.DataFrame({"id": [1, 2], "odd": pl.Series([1, 2], dtype=pl.Int128)}),
            ]
        ),
        pa.table({"id": [1, 2], "odd": pa.array([1, 2], pa.time64("ns"))}),
    ],
)
async def test_a_column_that_cannot_be_converted_is_named_and_can_be_left_out(frame):
    with pytest.raises(DataError, match="column 'odd'"):
        await Dataset.from_arrow(frame, batch_size=2).drain()
    assert await Dataset.from_arrow(frame, columns=["id"]).collect() == [{"id": 1}, {"id": 2}]


class Wrapped:
    def __init__(self, data):
        self.data = data

    def __arrow_c_stream__(self, requested_schema=None):
        return self.data.__arrow_c_stream__(requested_schema)


async def test_a_stream_that_is_used_up_says_so():
    assert await Dataset.from_arrow(Wrapped(TABLE)).repeat(2).collect() == ROWS * 2
    for once in TABLE.to_reader(), Wrapped(TABLE.to_reader()):
        dataset = Dataset.from_arrow(once).ignore_errors()
        assert await dataset.collect() == ROWS
        with pytest.raises(RuntimeError, match="used up"):
            await dataset.drain()


async def test_a_categorical_is_expanded_a_little_at_a_time():
    table = pa.table({"text": pa.DictionaryArray.from_arrays([0] * 4000, ["x" * 50_000])})
    before = pa.total_allocated_bytes()
    async with Dataset.from_arrow(table).open() as stream:
        await anext(stream)
        assert pa.total_allocated_bytes() - before < 40 * 2**20


async def test_urls():
    with Server().running() as server:
        server.files |= {"file": ipc(TABLE), "stream": ipc(TABLE, pa.ipc.new_stream)}
        urls = [f"{server.url}/{name}" for name in server.files]
        assert await Dataset.from_arrow(urls, storage_options={}).collect() == ROWS * 2


async def test_files_that_do_not_fit(write):
    stream = ipc(TABLE, pa.ipc.new_stream)
    offsets = np.int32([0, 1, 2, 3]).tobytes()
    contents = {
        "not Arrow": b"",
        "from_csv": b"a,b\n1,2\n",
        "no column 'word'": ipc(TABLE.select(["id"])),
        "is damaged": ipc(TABLE)[:-9],
        "damaged": stream.replace(offsets, np.int32([0, 2**30, 2, 3]).tobytes()),
    }
    paths = [write(content, str(number)) for number, content in enumerate(contents.values())]
    errors = await outcomes(Dataset.from_arrow(paths, columns=["word"]))
    for message, error in zip(contents, errors, strict=True):
        assert message in str(error)
    *rows, error = await outcomes(Dataset.from_arrow(write(stream[:-12])))
    assert (rows, type(error)) == (ROWS[:6], DataError)


def test_bad_arguments_fail_at_once():
    for source in (
        {"x": [1]},
        [TABLE],
        *with_polars(lambda: [pl.LazyFrame(ROWS)]),
        pd.Series([1]),
        5,
    ):
        with pytest.raises(TypeError, match="source must be"):
            Dataset.from_arrow(source)
    with pytest.raises(ValueError, match="no column 'Word'"):
        Dataset.from_arrow(TABLE, columns=["Word"])
