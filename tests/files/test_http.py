"""Reading from web servers: sloppy ones, failing ones, and those whose files change."""

import asyncio
import gzip
import io
import itertools
import logging
import random
import socket
import tarfile
import traceback
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ops.files import blocks, waiting
from ops.files.locations import Location
from ops.files.stores import failures
from ops.urls import shown
from pipeline import CheckpointError, Dataset
from tests.files.reading import outcomes
from tests.files.servers import Server

LINES = [random.Random(i).randbytes(100).hex() for i in range(500)]
TEXT = "\n".join(LINES).encode()

MANNERS = {
    "proper": {},
    "no HEAD": {"head": False},
    "weak ETag": {"validator": "weak"},
    "only a time": {"validator": "time"},
    "no validator": {"validator": None},
    "no Content-Range": {"content_range": False},
    "neither that nor HEAD": {"content_range": False, "head": False, "validator": None},
    "ranges as 200": {"content_range": False, "partial_status": 200},
    "no ranges": {"ranges": False},
    "no ranges or validator": {"ranges": False, "validator": None},
    "ranges of gzip": {"encoding": "stored"},
    "gzip of ranges": {"encoding": "each", "validator": None},
    "gzip without length": {"encoding": "each", "ranges": False, "length": False},
    "ranges without length": {"length": False},
    "no length": {"ranges": False, "length": False, "validator": None},
    "parts as 200 without length": {"content_range": False, "partial_status": 200, "length": False},
}
every_manner = pytest.mark.parametrize("manner", MANNERS)
detectable_cuts = pytest.mark.parametrize("manner", list(MANNERS)[:-2])


@pytest.fixture
def server(monkeypatch, request):
    monkeypatch.setattr(failures, "FIRST_BACKOFF", 0)
    monkeypatch.setattr(waiting, "REQUEST_BYTES", 30_000)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 10_000)
    with Server().running() as server:
        server.files["a"] = TEXT
        if "manner" in request.fixturenames:
            server.like(**MANNERS[request.getfixturevalue("manner")])
        yield server


def zipped(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


async def after(count, dataset):
    async with dataset.open(read_ahead=False) as stream:
        for _ in range(count):
            await anext(stream)
        return await stream.snapshot()


async def resumed(dataset, saved):
    async with dataset.open(restore=saved) as stream:
        return [each async for each in stream]


@every_manner
async def test_no_manner_of_serving_loses_data(server, manner):
    pq.write_table(pa.table({"x": LINES}), table := io.BytesIO(), row_group_size=200)
    server.files |= {
        "empty": b"",
        "one": b"1",
        "a.gz": gzip.compress(TEXT),
        "one.zip": zipped(a=TEXT),
    }
    server.files |= {"a.parquet": table.getvalue(), "a.zip": zipped(b=b"b", a=TEXT)}
    assert await Dataset.from_text([f"{server.url}/empty", f"{server.url}/one"]).collect() == ["1"]
    for dataset in (
        Dataset.from_text(f"{server.url}/a"),
        Dataset.from_text(f"{server.url}/one.zip"),
        Dataset.from_text(f"{server.url}/a.gz"),
        Dataset.from_text(f"zip://a::{server.url}/a.zip"),
        Dataset.from_parquet(f"{server.url}/a.parquet").map(lambda row: row["x"]),
    ):
        async with dataset.open() as stream:
            first, saved = [await anext(stream) for _ in range(300)], await stream.snapshot()
        assert first + await resumed(dataset, saved) == LINES


@every_manner
def test_any_series_of_seeks_and_reads_gives_what_a_local_file_would(server, manner):
    draw = random.Random(manner)
    for _ in range(3):
        with Location(f"{server.url}/a").open() as file:
            for _ in range(8):
                if draw.random() < 0.5:
                    file.seek(draw.randrange(len(TEXT) + 9000))
                start, size = file.tell(), draw.choice([1, 500, 40_000])
                expected = TEXT[start : start + size]
                if draw.random() < 0.5:
                    assert file.read(size) == expected
                else:
                    assert expected.startswith(piece := file.read1(size))
                    assert bool(piece) == bool(expected)
            assert file.seek(-1, io.SEEK_END) == len(TEXT) - 1


@pytest.mark.parametrize("manner", ["proper", "no validator"])
def test_a_read_is_one_request_for_just_its_bytes(server, manner):
    with Location(f"{server.url}/a").open() as file:
        file.seek(7)
        assert file.read(50_000) + file.read(3) == TEXT[7:50_010]
    asked = [headers["Range"] for _, _, headers in server.requests]
    assert asked == ["bytes=0-0", "bytes=7-50006", "bytes=50007-50009"]


@pytest.mark.parametrize("ranges", [True, False])
async def test_a_gzip_file_whose_own_compression_is_called_an_encoding(server, ranges):
    server.like(encoding="stored", ranges=ranges, files={"a.txt.gz": TEXT})
    dataset = Dataset.from_text(f"{server.url}/a.txt.gz")
    assert await resumed(dataset, await after(300, dataset)) == LINES[300:]


@detectable_cuts
async def test_passing_failures_lose_nothing(server, manner):
    server.faults = iter([503, "reset", None, "cut", 429, "cut", 408, None, "cut", 500, "reset"])
    assert await Dataset.from_text(f"{server.url}/a").collect() == LINES


@pytest.mark.parametrize("manner", ["proper", "ranges of gzip"])
async def test_a_retry_goes_on_from_where_it_stopped(server, manner):
    server.faults = itertools.chain([None], ["cut"] * (2 * failures.ATTEMPTS))
    assert await Dataset.from_text(f"{server.url}/a").collect() == LINES
    assert server.sent < 1.1 * len(TEXT)


async def test_a_stall_is_retried(server):
    aiohttp = pytest.importorskip("aiohttp")
    server.faults = iter([None, "stall"])
    options = {"client_kwargs": {"timeout": aiohttp.ClientTimeout(sock_read=0.1)}}
    assert await Dataset.from_text(f"{server.url}/a", storage_options=options).collect() == LINES


async def test_retries_are_bounded_and_back_off_and_obey_retry_after(server, monkeypatch):
    monkeypatch.setattr(failures, "FIRST_BACKOFF", 1)
    monkeypatch.setattr(waiting.Waiter, "sleep", lambda _, seconds: waits.append(seconds))
    afters = ["9", "Fri, 31 Dec 2100 23:59:59 GMT", "soon"]
    waits = []
    server.faults = itertools.chain([(429, {"Retry-After": x}) for x in afters], [503] * 99)
    with pytest.raises(ConnectionError, match=r"503 Service Unavailable \(tried 7 times"):
        await Dataset.from_text(f"{server.url}/a").drain()
    assert len(server.requests) == failures.ATTEMPTS
    assert waits[:2] == [9, failures.LONGEST_RETRY_AFTER]
    assert all(2**n / 2 <= waits[n] <= 2**n for n in range(2, 6))


@pytest.mark.parametrize("fault", [(503, {"Retry-After": "60"}), "stall"])
async def test_closing_does_not_wait_for_a_backoff_or_a_server(server, fault):
    server.faults = itertools.repeat(fault)
    task = asyncio.create_task(Dataset.from_text(f"{server.url}/a").drain())
    while not server.requests:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    task.cancel()
    await asyncio.wait([task])  # It would warn of a thread that it had to leave behind.
    assert len(server.requests) == 1


@pytest.mark.parametrize("chain", ["{}", "zip://a::{}", "simplecache::{}"])
@pytest.mark.parametrize(
    ("status", "error"), [(401, PermissionError), (403, PermissionError), (404, FileNotFoundError)]
)
async def test_a_refusal_is_reported_as_what_it_is(server, status, error, chain):
    server.faults = itertools.repeat(status)
    with pytest.raises(error, match=f"{status}.*{server.url}/a"):
        await Dataset.from_text(chain.format(f"{server.url}/a")).drain()
    assert len(server.requests) == 1
    for pattern in "a", "*", "{0..1}":
        with pytest.raises(error):
            Dataset.list_files(chain.format(f"{server.url}/{pattern}"))


async def test_a_refusal_on_resuming_does_not_condemn_the_checkpoint(server):
    saved = await after(1, dataset := Dataset.from_text(f"{server.url}/a"))
    server.faults = itertools.repeat(403)
    with pytest.raises(PermissionError):
        await resumed(dataset, saved)
    server.faults = iter([503])
    assert await resumed(dataset, saved) == LINES[1:]


async def test_a_refused_connection_and_a_failed_handshake(server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionRefusedError, match=r"refused: 'http"):
            await Dataset.from_text(f"http://127.0.0.1:{deaf.getsockname()[1]}/a").drain()
    server.RequestHandlerClass = lambda peer, *_: (peer.recv(9999), peer.sendall(b"not TLS" * 9))
    with pytest.raises(ConnectionError, match="TLS failed"):
        await Dataset.from_text(f"{server.url}/a".replace("http", "https")).drain()


@detectable_cuts
@pytest.mark.parametrize("other", [TEXT.upper(), TEXT.upper() + b"0"], ids=["same size", "longer"])
def test_a_change_in_mid_read_is_an_error(server, manner, other):
    server.faults = itertools.repeat("cut")
    with Location(f"{server.url}/a").open() as file:
        pieces = [file.read1(9999)]
        server.files["a"] = other
        with pytest.raises(OSError, match="changed while it was being read"):
            pieces.extend(iter(file.read1, b""))
    assert TEXT.startswith(b"".join(pieces))


@every_manner
async def test_a_change_before_a_resume_is_an_error(server, manner):
    server.files["a.zip"] = zipped(a=TEXT)
    datasets = [
        Dataset.from_text(url) for url in (f"{server.url}/a", f"zip://a::{server.url}/a.zip")
    ]
    saved = [await after(300, dataset) for dataset in datasets]
    server.files = {"a": TEXT.upper(), "a.zip": zipped(a=TEXT.upper())}
    for dataset, checkpoint in zip(datasets, saved, strict=True):
        with pytest.raises(CheckpointError, match="modified"):
            await resumed(dataset, checkpoint)


async def test_a_change_between_resuming_and_reading_is_an_error(server):
    saved = await after(300, dataset := Dataset.from_text(f"{server.url}/a"))
    server.faults = iter([None, lambda _: server.files.update(a=TEXT.upper())])
    with pytest.raises(OSError, match="changed"):
        await resumed(dataset, saved)


async def test_redirects_are_followed_and_options_are_sent(server):
    def redirect(request):
        return (302, {"Location": "/a?sig=1"}) if request.path == "/latest" else None

    server.faults = itertools.repeat(redirect)
    options = {"headers": {"X-One": "1"}, "http": {"client_kwargs": {"headers": {"X-Two": "2"}}}}
    dataset = Dataset.from_text(f"{server.url}/latest", storage_options=options)
    assert await dataset.collect() == LINES
    assert {(h["X-One"], h["X-Two"]) for _, _, h in server.requests} == {("1", "2")}


async def test_archives_and_caches_are_retried_too(server, tmp_path):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo("a")).size = len(TEXT)
        archive.addfile(member, io.BytesIO(TEXT))
    server.files |= {"a.zip": zipped(a=TEXT), "a.tar.gz": packed.getvalue()}
    for chain in "zip://a::{}/a.zip", "tar://a::{}/a.tar.gz", "zip://a::filecache::{}/a.zip":
        server.faults = iter([None, 503, "cut", "reset"])
        assert await Dataset.from_text(chain.format(server.url)).collect() == LINES

    options = {"cache_storage": str(tmp_path)}
    cached = Dataset.from_text(f"simplecache::{server.url}/a", storage_options=options)
    for dataset in cached, Dataset.from_text(f"zip://a::{server.url}/a.zip"):
        server.faults = itertools.chain([None, "cut"], itertools.repeat(503))
        with pytest.raises(ConnectionError, match="503"):
            await dataset.drain()
    server.faults = iter(())
    assert await cached.collect() == LINES
    server.sent = 0
    assert await cached.collect() == LINES
    assert server.sent == 1


async def test_listing_is_retried_and_no_folder_is_passed_over(server):
    names = ["d/0/a.txt", "d/1/a.txt", "d/1/deep/b.txt", "d/c.txt"]
    server.files = dict.fromkeys([*names, "d/1/a.csv"], b"")
    server.faults = iter([503, None, 429, None, 500])
    found = await Dataset.list_files(f"{server.url}/d/**/*.txt").collect()
    assert found == [f"{server.url}/{name}" for name in names]
    assert await Dataset.list_files(f"{server.url}/d/*/a.txt").collect() == found[:2]
    server.faults = itertools.repeat(lambda request: 403 if "/1/" in request.path else None)
    with pytest.raises(PermissionError):
        Dataset.list_files(f"{server.url}/d/*/*.txt")


async def test_a_range_needs_no_index_page(server):
    server.files = {f"{n:02}.txt": b"x" for n in range(20)}
    found = await Dataset.list_files(f"{server.url}/{{00..19}}.txt?sig=1").collect()
    assert found == [f"{server.url}/{name}?sig=1" for name in server.files]
    assert all(".txt" in path for _, path, _ in server.requests)
    with pytest.raises(FileNotFoundError, match=r"range: .*/20\.txt'"):
        Dataset.list_files(f"{server.url}/{{00..99}}.txt")


async def test_an_upload_is_retried_and_a_redirect_is_no_success(server):
    server.faults = iter([503, "reset"])
    assert await Dataset.range(2).to_jsonl(f"{server.url}/out") == 2
    assert server.files["out"] == b"0\n1\n"
    server.faults = iter([(301, {"Location": "/a"})])
    with pytest.raises(OSError, match="301"):
        await Dataset.range(2).to_jsonl(f"{server.url}/moved")


def everything_about(error):
    links = [error.__cause__, error.__context__]
    told = f"{error!r} {error.args} {vars(error)} {traceback.format_exception(error)}"
    return told + "".join(everything_about(link) for link in links if link)


FAULTS = [403, 404, 503, "reset", (302, {"Location": "/b?s=hush"}), (302, {"Location": "x://hush"})]


@pytest.mark.parametrize("fault", FAULTS, ids=range(len(FAULTS)))
@pytest.mark.parametrize("chain", ["{}", "zip://a::simplecache::{}"])
async def test_no_secret_reaches_an_error_a_log_or_a_checkpoint(server, caplog, chain, fault):
    caplog.set_level(logging.DEBUG)
    server.faults = itertools.repeat(fault)
    root = server.url.replace("//", "//me:hush@")
    options = {"storage_options": {"http": {"headers": {"X-Key": "hush"}}}}
    url = chain.format(plain := f"{root}/a?sig=hush")
    dataset, told = Dataset.from_text([__file__ + "-", url], **options), []

    async with dataset.shuffle(9).prefetch(9).open() as stream:
        told += [await stream.snapshot(), stream.stats(), dataset.explain(), dataset]
    told += map(everything_about, await outcomes(dataset))
    await dataset.ignore_errors(log_warning=True).drain()
    for pattern in url, chain.format(f"{root}/*?sig=hush"):
        with pytest.raises(OSError, match=server.url) as caught:
            Dataset.list_files(pattern, **options)
        told.append(everything_about(caught.value))
    with pytest.raises(OSError, match=server.url) as caught:
        await Dataset.range(1).to_jsonl(plain, **options)
    assert "hush" not in f"{told} {everything_about(caught.value)} {caplog.text}"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://hush@host/a#token=hush", "http://host/a"),
        ("https://me:hu@sh@host:8/a@b?to=x:y@hush", "https://host:8/a@b"),
        ("s3://key:hu/sh@bucket/a", "s3://bucket/a"),
        ("zip://a:b::ftp://me:hush@host/a.zip", "zip://a:b::ftp://host/a.zip"),
        ("zip://a?k=hush::az://box/a.zip?sv=1&sig=hu/sh", "zip://a::az://box/a.zip"),
        ("abfs://box@account/part-?.csv", None),
        ("s3://bucket/year=202?/month=1/a?versionId=7", None),
        ("http://[::1]:80/a@b", None),
        ("folder/a?b=c", None),
    ],
)
def test_what_is_shown_of_a_url(url, expected):
    assert shown(url) == (expected or url)


@pytest.mark.parametrize(
    "source",
    [
        Dataset.list_files,
        Dataset.from_iterable,
        Dataset.from_tensor_slices,
        lambda urls: Dataset.from_tensor_slices(np.array(urls)),
        lambda urls: Dataset.from_tensors(urls[0]).repeat(9),
    ],
    ids=range(5),
)
async def test_listed_urls_are_saved_without_secrets_and_resume_with_fresh_ones(server, source):
    server.files = {f"{n:02}": b"a%d\nb%d\nc%d" % (n, n, n) for n in range(12)}

    def lines(signature):
        files = source([f"{server.url}/{name}?sig={signature}" for name in server.files])
        return files.shuffle(9, seed=1).interleave(Dataset.from_text, 3)

    expected, saved = await lines("hush").collect(), await after(4, lines("hush"))
    assert b"hush" not in saved.replace(b"\0", b"")
    assert "hush" not in lines("hush").explain()
    server.faults = itertools.repeat(lambda request: 403 if "hush" in request.path else None)
    assert await resumed(lines("fresh"), saved) == expected[4:]
