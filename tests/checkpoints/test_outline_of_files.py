"""What may change in a reader or a writer, and what a checkpoint refuses."""

import asyncio
import tarfile

import pyarrow as pa
import pytest

from pipeline import CheckpointError, Dataset
from tests.checkpoints.stored_cases import read
from tests.checkpoints.test_outline import refusal, snapshot_of

ROWS = Dataset.range(6).map(lambda x: {"a": x, "b": -x})
WRITTEN = {"to_jsonl": ROWS, "to_parquet": ROWS, "to_tfrecord": Dataset.range(6).map(bytes)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three files for each reader, under its name."""
    folder = tmp_path_factory.mktemp("inputs")
    for number in range(3):
        for method, dataset in WRITTEN.items():
            asyncio.run(
                getattr(dataset, method)(folder / f"{method.replace('to', 'from')}{number}")
            )
        for method in ("from_text", "from_csv", "from_fixed_length", "list_files"):
            (folder / f"{method}{number}").write_text("a,b\n1,2\n3,4\n5,6\n")
        with tarfile.open(folder / f"from_webdataset{number}", "w") as archive:
            for key in "abc":
                archive.addfile(tarfile.TarInfo(f"{key}.txt"))
    return folder


def reader(folder, method, numbers=(0, 1), **options):
    if method == "from_fixed_length":
        options = {"record_bytes": 2} | options
    return getattr(Dataset, method)([folder / f"{method}{n}" for n in numbers], **options)


TEXT = ["from_text", "from_jsonl", "from_csv"]
LIMITED = [*TEXT, "from_tfrecord", "from_webdataset"]
READERS = [*LIMITED, "from_fixed_length", "from_parquet"]


@pytest.mark.parametrize("method", [*READERS, "list_files"])
@pytest.mark.parametrize("numbers", [(0,), (0, 1, 2), (0, 2)], ids=["less", "more", "other"])
async def test_other_files_are_not_blamed_on_a_rename(folder, method, numbers):
    snapshot = await snapshot_of(reader(folder, method), 1)

    reason = await refusal(reader(folder, method, numbers), snapshot)

    assert "paths" in reason
    assert "renamed" not in reason


DECISIVE = [
    *[(method, "encoding", "utf-8", "latin-1") for method in TEXT],
    *[(method, "compression", None, "gzip") for method in [*LIMITED, "from_fixed_length"]],
    ("from_csv", "columns", None, ["a"]),
    ("from_csv", "columns", ["a"], ["b"]),
    ("from_csv", "columns", ["a", "b"], ["b", "a"]),
    ("from_csv", "columns", {"a": int}, {"a": float}),
    ("from_csv", "columns", {"a": str}, {"a": str.strip}),
    ("from_csv", "columns", {"a": str.upper}, {"a": str.lower}),
    ("from_csv", "delimiter", ",", ";"),
    ("from_csv", "decimal", ".", ","),
    ("from_csv", "na_values", [], ["1"]),
    ("from_csv", "skip_rows", 0, 1),
    ("from_fixed_length", "record_bytes", 2, 4),
    ("from_fixed_length", "header_bytes", 0, 2),
    ("from_fixed_length", "footer_bytes", 0, 2),
    ("from_parquet", "columns", None, ["a"]),
    ("from_parquet", "columns", ["a", "b"], ["b", "a"]),
    ("from_parquet", "batch_size", None, 2),
    ("from_parquet", "batch_size", 2, 3),
]


@pytest.mark.parametrize(("method", "option", "before", "after"), DECISIVE)
async def test_an_option_that_decides_what_is_read_is_refused(
    folder, method, option, before, after
):
    snapshot = await snapshot_of(reader(folder, method, **{option: before}), 1)

    assert option in await refusal(reader(folder, method, **{option: after}), snapshot)


async def test_the_order_of_the_files_is_compared(folder):
    listed = await snapshot_of(reader(folder, "list_files", shuffle=True, seed=1), 1)
    lines = await snapshot_of(reader(folder, "from_text"), 1)

    assert "seed" in await refusal(reader(folder, "list_files", shuffle=True, seed=2), listed)
    assert "shuffle" in await refusal(reader(folder, "list_files"), listed)
    assert "paths" in await refusal(reader(folder, "from_text", (1, 0)), lines)


@pytest.mark.parametrize(
    ("method", "option", "before", "after"),
    [
        *[(method, "max_record_bytes", 5000, 9000) for method in LIMITED],
        ("from_csv", "na_values", ["x", "y"], ("y", "x")),
    ],
)
async def test_an_option_that_does_not_is_accepted(folder, method, option, before, after):
    whole = await reader(folder, method).collect()
    snapshot = await snapshot_of(reader(folder, method, **{option: before}), 1)

    async with reader(folder, method, **{option: after}).open(restore=snapshot) as stream:
        assert [x async for x in stream] == whole[1:]


async def test_a_cache_may_move_but_not_between_memory_and_a_file(tmp_path):
    await ROWS.cache(tmp_path / "a").drain()
    snapshot = await snapshot_of(ROWS.cache(tmp_path / "a"), 1)
    (tmp_path / "a").rename(tmp_path / "b")

    assert "file" in await refusal(ROWS.cache(), snapshot)
    async with ROWS.cache(tmp_path / "b", allow_pickle=True).open(restore=snapshot) as stream:
        assert len(await read(stream)) == 5


async def write(method, folder, stop=None, path="{shard}.out", **options):
    def check(index, element):
        if index == stop:
            raise InterruptedError
        return element

    options = {"rows_per_file": 2, "checkpoint": folder / "run"} | options
    return await getattr(WRITTEN[method].enumerate().map(check), method)(folder / path, **options)


@pytest.mark.parametrize(
    ("method", "option", "value"),
    [
        *[(method, "path", "{shard}.other") for method in WRITTEN],
        *[(method, "rows_per_file", 3) for method in WRITTEN],
        *[(method, "compression", "gzip") for method in ("to_jsonl", "to_tfrecord")],
    ],
)
async def test_an_option_that_decides_what_is_written_is_refused(tmp_path, method, option, value):
    with pytest.raises(InterruptedError):
        await write(method, tmp_path, stop=3)
    files = sorted(tmp_path.iterdir())

    with pytest.raises(CheckpointError, match=f"{option}="):
        await write(method, tmp_path, **{option: value})

    assert sorted(tmp_path.iterdir()) == files
    assert await write(method, tmp_path) == 6


async def test_the_schema_of_parquet_files_may_change(tmp_path):
    with pytest.raises(InterruptedError):
        await write("to_parquet", tmp_path, stop=3)

    await write("to_parquet", tmp_path, schema=pa.schema({"a": pa.int8(), "b": pa.int8()}))

    assert (
        await Dataset.from_parquet(sorted(tmp_path.glob("*.out"))).collect() == await ROWS.collect()
    )
