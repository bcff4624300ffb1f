import asyncio
import shutil
import threading
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from pipeline import CheckpointError, Dataset
from tests.files.reading import outcomes
from tests.files.test_remote import ENDPOINT, needs_s3


def content(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


FILES = {
    "year=2024/id=7/b.parquet": content(x=[3, 4, 5]),
    "year=2024/id=007/a": content(x=[1, 2]),
    "year=__HIVE_DEFAULT_PARTITION__/id=a%2Fb%20c/a": content(x=[6]),
    "year=-1/a": content(x=[0]),
    **dict.fromkeys(["_SUCCESS", "_metadata", "a.crc", "year=-1/.a.0.draft", "_temporary/a"], b"?"),
}
ROWS = [
    {"x": 0, "year": -1, "id": None},
    *[{"x": x, "year": 2024, "id": "007" if x < 3 else "7"} for x in range(1, 6)],
    {"x": 6, "year": None, "id": "a/b c"},
]


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path):
    root = tmp_path if request.param == "local" else f"memory://{uuid.uuid4().hex}"
    for name, data in FILES.items():
        put(f"{root}/run=[1]/{name}", data)
    yield f"{root}/run=[1]"
    if request.param == "remote":
        fsspec.filesystem("memory").rm(root, recursive=True)


def put(path, data):
    system, path = fsspec.url_to_fs(path)
    system.makedirs(path.rpartition("/")[0], exist_ok=True)
    system.pipe_file(path, data)


async def test_the_folders_below_give_columns(folder):
    assert await Dataset.from_parquet(folder).collect() == ROWS
    assert await Dataset.from_parquet(f"{folder}/").collect() == ROWS
    assert await Dataset.from_parquet(f"{folder}/year=-1").collect() == [{"x": 0}]
    assert await Dataset.from_parquet(f"{folder}/year=-1/a").collect() == [{"x": 0}]


@pytest.mark.parametrize("index", [False, True])
async def test_files_beside_a_local_folder_lack_its_keys(write, tmp_path, index):
    inside = write(content(x=[1]), "table/k=7/a")
    paths = [write(content(x=[0]), "first"), tmp_path / "table", inside]
    rows = await Dataset.from_parquet(paths, columns=["x", "k"], index=index).collect()
    assert rows == [{"x": 0, "k": None}, {"x": 1, "k": 7}, {"x": 1, "k": None}]


async def test_all_folders_or_none_give_columns(folder):
    assert list(Dataset.from_parquet(folder, partitions=False)) == [{"x": x} for x in range(7)]
    assert list(Dataset.from_parquet(folder, partitions=True)) == [r | {"run": "[1]"} for r in ROWS]
    files = [f"{folder}/year=2024/id={name}" for name in ("7/b.parquet", "007/a")]
    ids = Dataset.from_parquet(files, columns=["id"], partitions=True)
    assert [row["id"] for row in await ids.collect()] == ["7"] * 3 + ["007"] * 2


async def test_partition_columns_can_be_chosen_and_batched(folder):
    batches = await Dataset.from_parquet(folder, columns=["year"], batch_size=2).collect()
    years = [[-1], [2024] * 2, [2024] * 2, [2024], [None]]
    assert [batch["year"].tolist() for batch in batches] == years
    assert batches[0]["year"].dtype == "int64"
    assert list((await Dataset.from_parquet(folder, columns=["id", "x"]).collect())[0]) == [
        "id",
        "x",
    ]


async def test_a_column_in_the_file_comes_before_that_of_its_folder(write, tmp_path):
    write(content(price=[1.5]), "price=1.5/a")
    assert await Dataset.from_parquet(tmp_path).collect() == [{"price": 1.5}]


async def test_a_folder_in_an_archive_or_behind_a_cache(write, tmp_path):
    for name, data in FILES.items():
        write(data, f"all/t/{name}")
    archive = shutil.make_archive(tmp_path / "a", "zip", tmp_path / "all")
    assert await Dataset.from_parquet(f"zip://t/::{archive}").collect() == ROWS
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    cached = Dataset.from_parquet(f"simplecache::file://{tmp_path}/all/t", storage_options=options)
    assert await cached.collect() == ROWS


async def test_a_folder_without_data_is_one_error(write, tmp_path):
    write(b"", "empty/_SUCCESS")
    file = write(content(x=[1]))
    before, error, after = await outcomes(Dataset.from_parquet([file, tmp_path / "empty", file]))
    assert before == after == {"x": 1}
    assert isinstance(error, FileNotFoundError)


@pytest.mark.parametrize("size", [None, 2])
async def test_a_folder_resumes_at_every_position(folder, size):
    file = f"{folder}/year=-1/a"
    dataset = Dataset.from_parquet([file, file, folder, file], batch_size=size)
    expected, saved = list(map(repr, await dataset.collect())), None
    for element in [*expected, "None"]:
        async with dataset.open(restore=saved, read_ahead=False) as stream:
            assert repr(await anext(stream, None)) == element
            saved = await stream.snapshot()


async def test_another_listing_or_option_is_refused(folder):
    async with Dataset.from_parquet(folder).open() as stream:
        await anext(stream)
        saved = await stream.snapshot()
    with pytest.raises(CheckpointError, match="partitions"):
        await Dataset.from_parquet(folder, partitions=False).open(restore=saved).__aenter__()
    put(f"{folder}/year=2025/a", content(x=[9]))
    with pytest.raises(CheckpointError, match="have changed"):
        await Dataset.from_parquet(folder).open(restore=saved).__aenter__()


async def test_a_store_is_listed_once_and_off_the_loop_though_pulls_time_out(monkeypatch):
    root, threads, go_on = f"memory://{uuid.uuid4().hex}", [], threading.Event()
    put(f"{root}/a", content(x=[1]))
    ls = MemoryFileSystem.ls

    def slow_ls(*args, **options):
        threads.append(threading.current_thread())
        go_on.wait()
        return ls(*args, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", slow_ls)
    go_on.set()
    await Dataset.from_parquet(root).drain()
    once = len(threads)
    go_on.clear()
    async with Dataset.from_parquet(root).open(read_ahead=False) as stream:
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.001)
        go_on.set()
        assert [row async for row in stream] == [{"x": 1}]
    assert len(threads) == 2 * once > 0
    assert threading.current_thread() not in threads


@needs_s3
async def test_a_folder_on_s3():
    options = {"endpoint_url": ENDPOINT, "key": "test", "secret": "not-a-real-secret"}
    system, bucket = fsspec.filesystem("s3", **options), uuid.uuid4().hex
    system.mkdir(bucket)
    system.pipe({f"{bucket}/t.parquet/{name}": data for name, data in FILES.items()})
    system.pipe_file(f"{bucket}/t.parquet.old/a", content(x=[9]))
    for folder in f"s3://{bucket}/t.parquet", f"s3://{bucket}/t.parquet/":
        assert await Dataset.from_parquet(folder, storage_options=options).collect() == ROWS
