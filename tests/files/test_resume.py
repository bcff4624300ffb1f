import asyncio
import gzip
import os
import random
import signal
import subprocess
import sys
import time
import zipfile
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ops.files import blocks, tfrecord
from pipeline import CheckpointError, DataError, Dataset, Variable
from tests.files.reading import FORMATS, tar


def parquet():
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"x": range(8)}), sink, row_group_size=3)
    return sink.getvalue().to_pybytes()


CSV = b'\xef\xbb\xbfTitle\r\nx;y\r\n1;"a\r\n\r\nb"\r\n\r\n2\r\nz;c\r\n3;\xc3\xa9\r\n4;"open'
TFRECORD = tfrecord.framed([b"a", b"too long", b"", b"flip", b"b"]).replace(b"flip", b"flop")
MEMBERS = [("a.x", b"1"), ("a.y", b"2"), ("b.x", b"3"), ("b.x", b"4"), ("c" * 150 + ".x", b"5")]
READERS = {
    "text": (
        "\ufeffé\r\n\ufeffb\n\nfar too long a line\n€".encode() + b"\xff\nend",
        lambda paths: Dataset.from_text(paths, max_record_bytes=9),
    ),
    "text.gz": (gzip.compress(b"a\nbb\nc") + gzip.compress(b"c\nd\ne\n")[:-4], Dataset.from_text),
    "utf-16": (
        "\ufeffa\r😀\rc\r".encode("utf-16-be"),
        lambda paths: Dataset.from_text(paths, encoding="utf-16"),
    ),
    "jsonl": (b'{"a": 1}\n\n[\nnull\n2\n', Dataset.from_jsonl),
    "csv": (CSV, lambda paths: Dataset.from_csv(paths, skip_rows=1)),
    "typed": (CSV, lambda paths: Dataset.from_csv(paths, columns={"Y": str, "X": int})),
    "converted": (CSV, lambda paths: Dataset.from_csv(paths, columns={"x": Decimal}).map(str)),
    "tfrecord": (TFRECORD, lambda paths: Dataset.from_tfrecord(paths, max_record_bytes=4)),
    "fixed": (b"hhhaabbccddeff", lambda paths: Dataset.from_fixed_length(paths, 2, 3, 2)),
    "tar": (tar(MEMBERS)[: 13 * 512], Dataset.from_webdataset),
    "parquet": (parquet(), Dataset.from_parquet),
    "batches": (parquet(), lambda paths: Dataset.from_parquet(paths, batch_size=2)),
}


async def step(stream):
    """The next outcome as text, or `None` at the end."""
    try:
        return repr(await anext(stream))
    except StopAsyncIteration:
        return None
    except DataError as error:
        return f"{error} {error.line} {error.offset}"


async def rest(stream):
    found = []
    while (outcome := await step(stream)) is not None:
        found.append(outcome)
    return found


@pytest.mark.parametrize("read_ahead", [False, True])
@pytest.mark.parametrize("name", READERS)
async def test_every_reader_resumes_at_every_position(write, monkeypatch, name, read_ahead):
    content, read = READERS[name]
    dataset = read([write(content, f"{copy}.{name}") for copy in "ab"])
    async with dataset.open() as stream:
        expected = await rest(stream)
    assert len(expected) >= 6

    # Each run resumes the one before for one outcome, with the edges of its blocks elsewhere.
    draw, saved = random.Random(0), None
    options = {"read_ahead": read_ahead, "allow_pickle": name == "converted"}
    for position in range(len(expected) + 1):
        size = draw.choice([2, 5, 13, 2**18]) * (40 if name == "tar" else 1)
        monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
        async with dataset.open(restore=saved, **options) as stream:
            again = await stream.snapshot()
            await step(stream)
            saved = await stream.snapshot()
        async with dataset.open(restore=again, **options) as stream:
            assert await rest(stream) == expected[position:]


KEPT = Path(__file__).parent / "checkpoints-v1.zip"
"""For each reader, a file and a checkpoint after two outcomes. It must never be made anew."""


@pytest.mark.parametrize("name", [name for name in READERS if name != "converted"])
async def test_checkpoints_of_the_first_release_still_resume(write, tmp_path, monkeypatch, name):
    with zipfile.ZipFile(KEPT) as kept:
        os.utime(write(kept.read(f"in.{name}"), f"in.{name}"), (1e9, 1e9))
        saved = kept.read(f"{name}.checkpoint")
    monkeypatch.chdir(tmp_path)
    dataset = READERS[name][1](f"in.{name}")
    async with dataset.open() as unbroken, dataset.open(restore=saved) as resumed:
        assert await rest(resumed) == (await rest(unbroken))[2:] != []


async def test_interleaved_files_resume_after_finish(write, tmp_path):
    for i in range(5):
        write("".join(f"{i}-{j}\n" for j in range(3000 * i)), f"in/{i}")
    dataset = Dataset.list_files(tmp_path / "in/*").parallel_interleave(Dataset.from_text, 2, 3)
    found, saved, runs = [], None, 0
    while True:
        async with dataset.open(restore=saved) as stream:
            if (first := await anext(stream, None)) is None:
                break
            found += [first] + [await anext(stream, None) for _ in range(4000)]
            stream.finish()
            found += [line async for line in stream]
            saved, runs = await stream.snapshot(), runs + 1
    assert sorted(filter(None, found)) == sorted(await dataset.collect())
    assert runs > 1


async def test_a_snapshot_does_not_wait_for_a_pull(write, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2)  # A small file would be read without a wait.
    dataset = Dataset.from_text(write("a\nb\n"))
    async with dataset.open() as stream:
        reading = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(0)
        saved = await stream.snapshot()
        await reading
    async with dataset.open(restore=saved) as stream:
        assert [line async for line in stream] == ["a", "b"]


async def midway(dataset, **options):
    async with dataset.open(read_ahead=False, **options) as stream:
        await anext(stream)
        return await stream.snapshot()


async def test_an_uncompressed_file_is_not_read_again(write):
    path = write(b"x" * 999 + b"\n" + b"y\n" * 500_000)
    dataset = Dataset.from_text(path).skip(400_000)
    saved, before = await midway(dataset), os.stat(path)
    with open(path, "r+b") as file:  # noqa: ASYNC230
        file.write(b"\n" * 999)  # Whoever counted the lines again would be misled.
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    async with dataset.open(restore=saved) as stream:
        assert len([line async for line in stream]) == 100_000
    assert len(saved) < 2000


CHANGES = {
    "has changed from 6 to 2 bytes": lambda path: Path(path).write_text("a\n"),
    "has been modified": lambda path: os.utime(path, (1, 1)),
    "cannot be read": os.remove,
}


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("message", CHANGES)
async def test_a_changed_file_is_refused_before_any_actor_changes(write, message, inner):
    path = write("a\nb\nc\n")
    dataset = Dataset.from_text(path)
    if inner:
        dataset = Dataset.from_tensors(path).flat_map(Dataset.from_text)
    saved, fresh = await midway(dataset, state={"v": Variable(1)}), Variable(0)
    CHANGES[message](path)
    with pytest.raises(CheckpointError, match=f"{path} {message}"):
        await dataset.open(restore=saved, state={"v": fresh}).__aenter__()
    assert await fresh.read() == 0


async def test_only_options_that_decide_results_must_agree(write):
    path, other = write("x\n1\n2\n", "a"), write("x\n1\n2\n", "b")
    saved = await midway(Dataset.from_csv([path, path]))
    for dataset in Dataset.from_csv([path, other]), Dataset.from_csv([path, path], skip_rows=1):
        with pytest.raises(CheckpointError, match="another pipeline"):
            await dataset.open(restore=saved).__aenter__()
    async with Dataset.from_csv([path, path], max_record_bytes=9).open(restore=saved) as stream:
        assert await anext(stream) == {"x": "2"}


CONVERSION = """
import asyncio, sys
from pipeline import Dataset, Variable
from tests.files.reading import FORMATS

form, total = FORMATS[sys.argv[1]], Variable(0)

async def convert(line):
    await total.assign_add(int(line))
    return form.element(int(line))

lines = Dataset.list_files("in/*").parallel_interleave(Dataset.from_text, 2, sloppy=True)
rows = lines.map(convert)
job = form.write(rows, "out/{shard}", rows_per_file=45, checkpoint="saved", state={"total": total})
print(asyncio.run(job), total.sync.read())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("name", ["jsonl", "parquet"])
def test_a_killed_conversion_loses_and_repeats_nothing(write, tmp_path, name):
    for i in range(4):
        write("\n".join(map(str, range(i, 2000, 4))), f"in/{i}")
    command = [sys.executable, "-c", CONVERSION, name]
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}}
    draw = random.Random(name)
    for shard in 0, 7, 14:
        with subprocess.Popen(command, **options) as process:
            while not (tmp_path / f"out/{shard:05}").exists() and process.poll() is None:
                time.sleep(0.0005)
            time.sleep(draw.choice([0, 0.01 * draw.random()]))
            process.kill()
        assert process.returncode == -signal.SIGKILL

    for _ in range(2):  # A finished conversion can be run again.
        assert subprocess.check_output(command, **options).split() == [b"2000", b"1999000"]
    form = FORMATS[name]
    rows = list(form.read(sorted((tmp_path / "out").iterdir())))
    assert sorted(map(repr, rows)) == sorted(repr(form.element(i)) for i in range(2000))
    assert sorted(os.listdir(tmp_path)) == ["in", "out", "saved"]


async def test_a_shard_that_the_checkpoint_missed_is_replaced(tmp_path):
    checkpoint, kept = tmp_path / "saved", []

    def row(i):
        if i == 3 and not kept:
            kept.append(checkpoint.read_bytes())
        return {"x": None if i > 1 else i}

    async def convert():
        rows = Dataset.range(5).map(row)
        return await rows.to_parquet(
            tmp_path / "{shard}.pq", rows_per_file=2, checkpoint=checkpoint
        )

    assert await convert() == 5
    checkpoint.write_bytes(kept[0])
    first = (tmp_path / "00000.pq").stat().st_ino
    assert await convert() == 5
    tables = [pq.read_table(path) for path in Dataset.list_files(tmp_path / "*.pq")]
    assert pa.concat_tables(tables).to_pydict() == {"x": [0, 1, None, None, None]}
    assert (tmp_path / "00000.pq").stat().st_ino == first
