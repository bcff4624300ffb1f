import asyncio
import functools
import http.server
import os
import threading
import uuid
import zipfile

import fsspec
import pytest

from pipeline import CheckpointError, DataError, Dataset
from tests.files.reading import FORMATS

ENDPOINT = os.environ.get("AIODATASET_TEST_S3")
"""A server on loopback, as `.ci/s3.sh` starts one."""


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


@pytest.mark.skipif(not ENDPOINT, reason="no S3 server: see .ci/s3.sh")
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


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


async def test_the_secrets_in_a_url_are_not_shown_or_saved(server, tmp_path):
    await Dataset.from_iterable(["a", "b"]).to_jsonl(tmp_path / "x.gz")
    dataset = Dataset.from_csv(f"http://me:hush@{server}/x.gz?token=hush", columns={"a": int})
    async with dataset.open() as stream:
        with pytest.raises(DataError, match=f"^http://{server}/x.gz, line 2") as caught:
            await anext(stream)
        saved = await stream.snapshot()
    assert "hush" not in f"{caught.value!r} {caught.value.path} {saved} {dataset.explain()}"
