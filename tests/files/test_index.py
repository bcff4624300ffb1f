"""With `index=`, a reader gives what it gives without, from any position."""

import asyncio
import functools
import os
import pickle
import random
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest

from ops.files import blocks, tfrecord
from ops.files.index import index_file, open_files, scanning
from pipeline import CheckpointError, DataError, Dataset
from tests.files.reading import outcomes, tar
from tests.files.servers import Server
from tests.files.test_remote import needs_s3, s3, small_requests  # noqa: F401 (fixtures)


def text_file(draw):
    lines = [b"", b" \t", b"\xc2\xa0", b"1", b' "\xc3\xa9"', b"[2,", b'"\xff"', b'{"a": "\r"}']
    lines += [b'"%s"' % (b"x" * 99), b" " * 30 + b"3", b"\xef\xbb\xbf4", b"\xef\xbb\xbf"]
    ends = [line + draw.choice([b"\n", b"\r\n"]) for line in draw.choices(lines, k=20)]
    start = draw.choice([b"0\n", b"\xef\xbb\xbf0\n", b"\n"])
    return draw.choice([b"", start + b"".join(ends) + draw.choice([b"", b" ", b"5", b"6\r"])])


def record_file(draw):
    framed = [tfrecord.framed([draw.randbytes(draw.choice([0, 5, 99]))]) for _ in range(12)]
    return b"".join(each[:-1] + bytes([each[-1] ^ (draw.random() < 0.1)]) for each in framed)


def tar_file(draw):
    stems, fields = ["a", "b", "__meta__/c", "é" * 80], [".x", ".y", ".z", ""]

    def archive():
        names = [draw.choice(stems) + draw.choice(fields) for _ in range(draw.randrange(12))]
        members = [(name, draw.randbytes(draw.choice([0, 7, 7, 600]))) for name in names]
        return tar(members, draw.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))

    return archive() + archive()


FORMATS = {
    "from_text": text_file,
    "from_jsonl": text_file,
    "from_tfrecord": record_file,
    "from_webdataset": tar_file,
}


def spelled(found):
    return [(str(e), e.line, e.offset) if isinstance(e, DataError) else e for e in found]


@pytest.mark.parametrize("reader", FORMATS)
async def test_random_files_give_the_same_records_and_errors(write, tmp_path, monkeypatch, reader):
    draw = random.Random(0)
    monkeypatch.setattr(scanning, "NEWLINE_SAMPLE", 9)
    for _ in range(25):
        monkeypatch.setattr(blocks, "BLOCK_BYTES", draw.choice([7, 100, 2**19]))
        paths = [write(FORMATS[reader](draw), str(number)) for number in range(3)]
        read = getattr(Dataset, reader)
        indexed = read(paths, index=tmp_path / "index", max_record_bytes=80)
        monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**19)
        expected = spelled(await outcomes(read(paths, max_record_bytes=80)))

        assert len(indexed) == len(expected)
        assert spelled(await outcomes(indexed)) == expected
        order = await Dataset.range(len(expected)).repeat(2).shuffle(seed=1).collect()
        shuffled = await outcomes(indexed.repeat(2).shuffle(seed=1))
        assert spelled(shuffled) == [expected[position] for position in order]


@pytest.fixture
def corpus(write, tmp_path):
    paths = [write("".join(f"{n}\n" for n in range(at, at + 50)), f"{at}") for at in (100, 150)]
    return lambda: Dataset.from_jsonl(paths, index=tmp_path / "index")


async def test_a_good_index_is_used_as_it_is(corpus, tmp_path):
    corpus()
    before = (tmp_path / "index").stat()
    copy = pickle.loads(pickle.dumps(corpus().skip(99)))
    assert await copy.collect() == [199]
    assert (tmp_path / "index").stat().st_mtime_ns == before.st_mtime_ns


async def test_a_damaged_index_is_built_again(corpus, tmp_path):
    first, path = corpus(), tmp_path / "index"
    good = path.read_bytes()
    places = [*range(0, len(good), 97), *range(len(good) - 20, len(good))]
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in places]
    for damaged in *flipped, b"", good[:-1], good[:99], good + b"\n":
        path.write_bytes(damaged)
        assert await corpus().collect() == await first.collect() == list(range(100, 200))
        assert path.read_bytes() == good


async def test_a_stale_index_is_built_again_and_an_old_dataset_refuses(corpus, tmp_path):
    old, path = corpus(), tmp_path / "150"
    async with old.open() as stream:
        saved = await stream.snapshot()
    path.write_text("1\n2\n")

    assert await corpus().skip(50).collect() == [1, 2]
    with pytest.raises(OSError, match="changed since the dataset was made"):
        await old.skip(50).ignore_errors().collect()
    with pytest.raises(CheckpointError):
        await corpus().open(restore=saved).__aenter__()

    before = path.stat()
    await asyncio.sleep(0.02)  # A file's times are only as fine as the kernel's tick.
    path.write_text("123\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert await corpus().skip(50).collect() == [123]


async def test_a_large_index_resumes_from_a_small_checkpoint(write, tmp_path, monkeypatch):
    monkeypatch.setattr(index_file, "_COPY_BYTES", 1000)
    path = write("".join(f"{n} {'x' * 50}\n" for n in range(20_000)))
    dataset = Dataset.from_text(path, index=tmp_path / "index").shuffle()
    async with dataset.open() as stream:
        found = [await anext(stream) for _ in range(9000)]
        saved = await stream.snapshot()
    async with Dataset.from_text(path, index=tmp_path / "index").shuffle().open(restore=saved) as s:
        found += [line async for line in s]
    assert sorted(found) == sorted(await Dataset.from_text(path).collect())
    assert len(saved) < 4096


def test_several_processes_can_start_at_once(write, tmp_path):
    path = write("line\n" * 200_000)
    code = "import pipeline, sys; print(len(pipeline.Dataset.from_text(sys.argv[1], index='i')))"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "env": environment}
    ranks = [subprocess.Popen([sys.executable, "-c", code, path], **options) for _ in range(3)]
    assert [int(rank.communicate()[0]) for rank in ranks] == [200_000] * 3
    assert sorted(os.listdir(tmp_path)) == ["data", "i"]


@pytest.mark.parametrize("turns", [0, 2, 5, 50])
async def test_stopping_at_any_moment_leaves_no_file_or_thread(corpus, turns):
    def held():
        return len(os.listdir("/dev/fd")), threading.active_count()

    dataset, before = corpus().shuffle().repeat(), held()
    task = asyncio.create_task(dataset.drain())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert held() == before


@pytest.mark.parametrize(
    ("content", "name", "options", "error", "message"),
    [
        ("a\n", "a.gz", {}, ValueError, "uncompressed"),
        ("a\n", "a", {"encoding": "utf-16"}, ValueError, "UTF-8"),
        ("a\n", "index", {}, ValueError, "a file of its own"),
        ("a\n", "a", {"index": True}, TypeError, "path of a file"),
        ("a\n".encode("utf-16"), "a", {}, DataError, "UTF-8"),
        ("a\rb\r", "a", {}, DataError, "CR alone"),
        (tar([("a.x", b"")]), "a", {}, DataError, "from_webdataset"),
    ],
    ids=range(7),
)
def test_what_cannot_be_indexed(write, tmp_path, content, name, options, error, message):
    with pytest.raises(error, match=message):
        Dataset.from_text(write(content, name), **{"index": tmp_path / "index", **options})
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", ["validation.jsonl", "labels.txt", "meta.json", "train.py"])
def test_a_file_of_data_is_not_taken_for_a_damaged_index(write, name):
    train, other = write("1\n", "train.jsonl"), write('{"a": 1}\n', name)
    with pytest.raises(ValueError, match="would be written over"):
        Dataset.from_jsonl(train, index=other)
    assert Path(other).read_text() == '{"a": 1}\n'


async def test_many_sources_share_a_limit_on_open_files(write, tmp_path, monkeypatch):
    monkeypatch.setattr(open_files, "_MOST_IDLE", 5)
    paths = [[write("a\n" * 9, f"{i}/{j}") for j in range(10)] for i in range(4)]
    parts = [Dataset.from_text(each, index=tmp_path / f"{i}.index") for i, each in enumerate(paths)]
    before = len(os.listdir("/dev/fd"))
    async with functools.reduce(Dataset.concatenate, parts).shuffle().open() as stream:
        most = max([len(os.listdir("/dev/fd")) async for _ in stream])
    assert most - before <= 5 + len(parts)


async def test_parquet_is_checked_as_the_dataset_is_made(tmp_path):
    await Dataset.from_tensors({"a": 1}).to_parquet(tmp_path / "a")
    with pytest.raises(DataError, match="no column 'b'"):
        Dataset.from_parquet(tmp_path / "a", columns=["b"], index=True)
    with pytest.raises(ValueError, match="batch"):
        Dataset.from_parquet(tmp_path / "a", batch_size=2, index=True)


LINES = [f"{number:04} {'x' * 995}" for number in range(3000)]


async def test_a_server_is_asked_for_little_more_than_is_given(tmp_path):
    with Server().running() as server:
        server.files["a"] = "\n".join(LINES).encode()
        lines = Dataset.from_text(f"{server.url}/a", index=tmp_path / "index")
        server.sent = 0
        assert {*await lines.shuffle(seed=1).take(10).collect()} < {*LINES}
        assert server.sent < 50_000

        server.requests.clear()
        assert sorted(await lines.shuffle(seed=1, block_size=5).collect()) == LINES
        assert len(server.requests) < len(LINES) / 4


@needs_s3
async def test_on_s3_with_the_index_there_too(s3):  # noqa: F811
    s3.direct.pipe(f"{s3.bucket}/a", "\n".join(LINES).encode())
    for _ in range(2):
        options = {"index": f"{s3.bucket}/index", "storage_options": s3.options}
        lines = Dataset.from_text(f"{s3.bucket}/a", **options)
        s3.faults = iter([None, 503, "cut"])
        order = await Dataset.range(len(LINES)).shuffle(seed=1).take(99).collect()
        assert await lines.shuffle(seed=1).take(99).collect() == [LINES[at] for at in order]
    assert s3.sent < 1.9 * 1000 * len(LINES)  # It was built once.
