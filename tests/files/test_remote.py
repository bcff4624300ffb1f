import asyncio
import itertools
import os
import tarfile
import uuid
import zipfile

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from ops.files import blocks, waiting
from ops.files.locations import Location
from ops.files.stores import failures
from pipeline import CheckpointError, DataError, Dataset
from tests.files.reading import FORMATS, outcomes
from tests.files.servers import Server, proxy

ENDPOINT = os.environ.get("AIODATASET_TEST_S3")
"""A server on loopback, as `.ci/s3.sh` starts one."""
needs_s3 = pytest.mark.skipif(not ENDPOINT, reason="no S3 server: see .ci/s3.sh")

LINES = [f"line {i:06}" for i in range(10_000)]
TEXT = "\n".join(LINES).encode()


@pytest.fixture
def small_requests(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_BACKOFF", 0)
    monkeypatch.setattr(waiting, "REQUEST_BYTES", 10_000)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 5_000)


async def use_a_store(root, **options):
    for name, form in FORMATS.items():
        rows = Dataset.range(25).map(form.element)
        assert await form.write(rows, f"{root}/{name}/{{shard}}", rows_per_file=10, **options) == 25
        urls = await Dataset.list_files(f"{root}/{name}/*", **options).collect()
        assert urls == [f"{root}/{name}/{shard:05}" for shard in range(3)]
        assert await form.read(urls, **options).collect() == await rows.collect()

    with pytest.raises(ZeroDivisionError):
        await Dataset.range(-999, 1).map(lambda x: 1 / x).to_jsonl(f"{root}/half", **options)
    with pytest.raises(FileNotFoundError):
        await Dataset.from_text(f"{root}/half", **options).drain()

    for folder in f"{root}/jsonl", f"{root}/jsonl/":
        with pytest.raises(IsADirectoryError, match="list_files"):
            await Dataset.from_text(folder, **options).drain()
    everything = [f"{root}/{name}/{shard:05}" for name in sorted(FORMATS) for shard in range(3)]
    for pattern in "**", "**/0*", "*/*", "*/0000{0..2}", "[jpt]*/0*":
        assert await Dataset.list_files(f"{root}/{pattern}", **options).collect() == everything
    assert list(Dataset.list_files(f"{root}/jsonl/{{00000..2}}", **options)) == everything[:3]
    with pytest.raises(FileNotFoundError, match="jsonl/00003"):
        Dataset.list_files(f"{root}/jsonl/{{00000..9}}", **options)

    # Longer than one request, so that resuming has to seek.
    url, lines = f"{root}/long", Dataset.range(100).map(lambda i: [i, "x" * 100_000])
    await lines.to_jsonl(url, **options)
    dataset = Dataset.from_jsonl(url, **options).map(lambda row: row[0])
    async with dataset.open() as stream:
        found = [await anext(stream) for _ in range(90)]
        saved = await stream.snapshot()
    async with dataset.open(restore=saved) as stream:
        assert found + [i async for i in stream] == list(range(100))
    await lines.map(lambda row: [row[0], row[1].upper()]).to_jsonl(url, **options)
    with pytest.raises(CheckpointError, match="modified"):
        await dataset.open(restore=saved).__aenter__()
    return saved


async def test_memory():
    root = f"memory://{uuid.uuid4()}"
    await use_a_store(root)
    fsspec.filesystem("memory").rm(root, recursive=True)


async def test_file_urls(tmp_path):
    await use_a_store(f"{tmp_path.as_uri()}")


@needs_s3
async def test_s3(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"endpoint_url": ENDPOINT, "key": "test", "secret": "not-a-real-secret"}
    bucket = f"s3://{uuid.uuid4()}"
    await asyncio.to_thread(lambda: fsspec.filesystem("s3", **options).mkdir(bucket))
    saved = await use_a_store(bucket, storage_options=options)
    assert b"not-a-real-secret" not in saved


async def test_files_inside_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("in/a.txt", "a\n")
        archive.writestr("in/b.txt", "b\n")
    files = Dataset.list_files(f"zip://in/*.txt::{(tmp_path / 'all.zip').as_uri()}")
    assert await files.flat_map(Dataset.from_text).collect() == ["a", "b"]


async def test_listed_urls_keep_their_chain_and_can_be_relative(write, tmp_path, monkeypatch):
    write("a\n", "a.txt")
    monkeypatch.chdir(tmp_path)
    for pattern in "file://*.txt", f"simplecache::{tmp_path.as_uri()}/*.txt":
        (url,) = Dataset.list_files(pattern)
        assert url.startswith(pattern[:7])
        assert await Dataset.from_text(url).collect() == ["a"]


async def test_the_secrets_in_a_url_are_not_shown_or_saved():
    with Server().running() as server:
        server.files["x.csv"] = b"a\nb\n"
        url = f"{server.url}/x.csv"
        dataset = Dataset.from_csv(url.replace("//", "//me:hush@") + "?t=hush", columns={"a": int})
        async with dataset.open() as stream:
            with pytest.raises(DataError, match=f"^{url}, line 2") as caught:
                await anext(stream)
            saved = await stream.snapshot()
    assert "hush" not in f"{caught.value!r} {caught.value.path} {saved} {dataset.explain()}"


@pytest.fixture
def s3(monkeypatch, small_requests):
    """A proxy in front of S3, and a bucket with the file `a`. botocore retries nothing itself."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    options = {"endpoint_url": ENDPOINT, "key": "test", "secret": "not-a-real-secret"}
    with proxy(ENDPOINT).running() as server:
        server.direct, server.bucket = fsspec.filesystem("s3", **options), f"s3://{uuid.uuid4()}"
        server.direct.mkdir(server.bucket)
        server.direct.pipe(f"{server.bucket}/a", TEXT)
        config = {"retries": {"total_max_attempts": 1}}
        server.options = options | {"endpoint_url": server.url, "config_kwargs": config}
        yield server
        server.direct.rm(server.bucket, recursive=True)


@needs_s3
async def test_s3_is_retried_when_reading_listing_and_writing(s3):
    options = {"storage_options": s3.options}
    s3.faults = iter([503, "reset", None, "cut", 500, "cut", 429, None, "reset"])
    assert await Dataset.from_text(f"{s3.bucket}/a", **options).collect() == LINES
    assert s3.sent < 1.01 * len(TEXT)
    s3.faults = iter([500, "reset"])
    assert await Dataset.range(3).to_jsonl(f"{s3.bucket}/d/b", **options) == 3
    for pattern in "*/*", "d/b*", "**/b":
        for faults in [500], [None, 500], [None, None, 500]:
            s3.faults = iter(faults)
            found = Dataset.list_files(f"{s3.bucket}/{pattern}", **options)
            assert await found.collect() == [f"{s3.bucket}/d/b"]


@needs_s3
async def test_s3_refuses_a_wrong_secret(s3):
    options = {"storage_options": s3.options | {"secret": "hush"}}
    with pytest.raises(PermissionError, match="403") as caught:
        await Dataset.from_text(f"{s3.bucket}/a", **options).drain()
    assert caught.value.__cause__ is caught.value.__context__ is None
    for pattern in "a", "*", "a*", "**", "{0..1}":
        with pytest.raises(PermissionError):
            Dataset.list_files(f"{s3.bucket}/{pattern}", **options)


@needs_s3
async def test_s3_notices_a_change_in_mid_read(s3):
    s3.faults = iter(
        [None, None, lambda _: s3.direct.pipe(f"{s3.bucket}/a", TEXT.upper()) and None]
    )
    *lines, error = await outcomes(Dataset.from_text(f"{s3.bucket}/a", storage_options=s3.options))
    assert "changed while it was being read" in str(error)
    assert lines == LINES[: len(lines)] != []


class Flaky(AbstractFileSystem):
    """A store of the usual make, with one file. Each fetch first raises the next of `faults`."""

    protocol = "flaky"

    def info(self, path, **_):
        return {"name": path, "type": "file", "size": len(self.content), "mtime": self.mtime}

    def _open(self, path, mode, **options):
        return FlakyFile(self, path, mode, **options)


class FlakyFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.fetched.append((start, end))
        if fault := next(self.fs.faults, None):
            raise fault
        return self.fs.content[start:end]


@pytest.fixture
def flaky(monkeypatch, small_requests):
    fsspec.register_implementation("flaky", Flaky)
    for name, value in {"content": TEXT, "mtime": 1, "faults": iter(()), "fetched": []}.items():
        monkeypatch.setattr(Flaky, name, value, raising=False)
    return Flaky


async def test_any_store_is_retried_from_where_it_stopped(flaky):
    flaky.faults = iter([None, ConnectionResetError(), TimeoutError(), None, EOFError()])
    assert await Dataset.from_text("flaky://a").collect() == LINES
    assert [start for start, _ in flaky.fetched[:5]] == [0, 10_000, 10_000, 10_000, 20_000]


def test_any_store_fetches_only_what_is_read_and_notices_a_change(flaky):
    with Location("flaky://a").open() as file:
        file.seek(5)
        assert (file.read(3), flaky.fetched) == (TEXT[5:8], [(5, 8)])
        flaky.mtime = 2
        with pytest.raises(OSError, match="changed"):
            file.read(3)


@pytest.mark.parametrize("kind", [OSError, ConnectionError, RuntimeError])
async def test_the_errors_of_any_store_lose_their_secrets(flaky, kind):
    said = "no: me, hush1 or hush%2B2 = hush+2, hush3, at https://elsewhere/a?sig=hush4"
    flaky.faults = itertools.repeat(kind(said))
    url, options = "flaky://me:hush1@host/a?sig=hush%2B2", {"login": {"token": "Bearer hush3"}}
    with pytest.raises(kind, match="no: me") as caught:
        await Dataset.from_text(url, storage_options=options).drain()
    assert "hush" not in f"{caught.value!r} {caught.value} {caught.value.__context__}"


async def test_two_readers_of_a_file_in_memory_do_not_disturb_each_other(small_requests):
    fsspec.filesystem("memory").pipe(url := f"memory://{uuid.uuid4()}", TEXT)
    both = Dataset.zip(Dataset.from_text(url), Dataset.from_text(url))
    assert await both.collect() == list(zip(LINES, LINES, strict=True))
    fsspec.filesystem("memory").rm(url)


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize("other", [TEXT.upper(), TEXT.upper() * 2, b"x"], ids=len)
async def test_a_local_file_that_is_rewritten_in_place_is_an_error(
    write, small_requests, scheme, other
):
    os.utime(path := write(TEXT), (1, 1))
    async with Dataset.from_text(scheme + path).open(read_ahead=False) as stream:
        lines = [await anext(stream)]
        write(other)
        with pytest.raises(OSError, match="changed while it was being read"):  # noqa: PT012
            async for line in stream:
                lines.append(line)
    assert lines == LINES[: len(lines)]


async def test_a_local_file_may_grow_or_be_replaced_by_a_rename(write, small_requests):
    path = write(TEXT)
    async with Dataset.from_text(path).open(read_ahead=False) as stream:
        await anext(stream)
        with open(path, "ab") as file:  # noqa: ASYNC230
            file.write(b"\nmore")
        os.replace(write("other", "other"), path)
        assert [line async for line in stream] == [*LINES[1:], "more"]


async def test_stamps_of_the_first_release_still_match(write):
    path = write(TEXT)
    with zipfile.ZipFile(f"{path}.zip", "w") as archive:
        archive.writestr("a", TEXT)
    with Server().running() as server:
        server.like(files={"a": TEXT}, validator="time")
        for url, version in [
            (f"file://{path}", str(os.stat(path).st_mtime)),
            (f"simplecache::file://{path}", str(os.stat(path).st_mtime)),
            (f"zip://a::{path}.zip", ""),
            (f"{server.url}/a", ""),
        ]:
            with Location(url).open_version() as opened:
                assert opened.change_since([len(TEXT), version]) is None
                assert opened.change_since([1, version]) is not None


async def test_listing_keeps_every_link_of_a_chain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "01":
        with zipfile.ZipFile(f"{name}.zip", "w") as archive:
            archive.writestr("in/a.txt", name)
    with tarfile.open("all.tar.gz", "w:gz") as archive:
        archive.add("1.zip")
    for chain, expected in {
        "simplecache::zip://in/{}::0.zip": ["0"],
        "zip://in/{}::simplecache::{{0..1}}.zip": ["0", "1"],
        "zip://in/{}::tar://1.zip::all.tar.gz": ["1"],
    }.items():
        urls = await Dataset.list_files(chain.format("*.txt")).collect()
        assert urls == await Dataset.list_files(chain.format("a.txt")).collect()
        assert await Dataset.from_text(urls).collect() == expected


@pytest.mark.parametrize(
    ("target", "mode"),
    [("zip", None), ("zip", "w"), ("simplecache::zip", "w"), ("tar", None), ("tar", "a")],
)
async def test_a_writer_refuses_an_archive_that_would_lose_rows(write, target, mode):
    archive, options = write("untouched"), {target.split("::")[-1]: {"mode": mode}}
    with pytest.raises(ValueError, match="cannot write into the archive"):
        await Dataset.range(3).to_jsonl(
            f"{target}://{{shard}}::{archive}", rows_per_file=1, storage_options=options
        )
    assert await Dataset.from_text(archive).collect() == ["untouched"]


@pytest.mark.parametrize(
    ("target", "mode", "rows"),
    [
        ("zip://{shard}::a.zip", "a", 1),
        ("zip://{shard}::a.zip", "w", None),
        ("simplecache::file://out/{shard}", None, 1),
    ],
)
async def test_a_writer_keeps_its_rows_in_a_zip_or_behind_a_cache(
    tmp_path, monkeypatch, target, mode, rows
):
    monkeypatch.chdir(tmp_path)
    options = {"storage_options": mode and {"zip": {"mode": mode}}}
    for _ in range(2):  # The second run only looks whether the files are there.
        count = Dataset.range(3).to_jsonl(target, rows_per_file=rows, checkpoint="saved", **options)
        assert await count == 3
    files = await Dataset.list_files(target.format(shard="*"), **options).collect()
    assert await Dataset.from_jsonl(files, **options).collect() == [0, 1, 2]
