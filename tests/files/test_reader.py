"""The promises that every reader keeps, through the one stage that they share."""

import asyncio
import gc
import gzip
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from ops.files import blocks
from pipeline import Dataset
from tests.files.reading import outcomes

pytestmark = pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs POSIX files")

LINES = [f"line {i}" for i in range(200_000)]


@pytest.fixture
def big(write):
    return write("\n".join(LINES), "big")


@pytest.fixture
def pipe(tmp_path):
    """A named pipe, and its end for writing."""
    os.mkfifo(path := tmp_path / "pipe")
    with open(path, "r+b", buffering=0) as writer:
        yield path, writer


def descriptors():
    gc.collect()
    return len(os.listdir("/dev/fd"))


async def test_a_missing_file_fails_in_its_place(write, tmp_path):
    paths = [write("a", "a"), tmp_path / "*.txt", tmp_path, write("b", "b")]
    a, missing, folder, b = await outcomes(Dataset.from_text(paths))
    assert (a, type(missing), type(folder), b) == ("a", FileNotFoundError, IsADirectoryError, "b")
    assert "list_files" in missing.__notes__[0]
    assert "from_text, declared at" in missing.__notes__[1]


async def test_files_are_closed_at_the_end_while_the_stream_is_open(write, big):
    before = descriptors()
    binary = write(b"\xff\0\n" * 500_000)
    async with Dataset.from_text([big, binary]).ignore_errors().open() as stream:
        assert [line async for line in stream] == LINES
        assert descriptors() == before


@pytest.mark.parametrize("turns", [0, 1, 2, 3, 5, 8, 50])
async def test_stopping_at_any_moment_leaves_no_file_or_thread(big, turns):
    before = descriptors(), threading.active_count()
    dataset = Dataset.from_iterable([big] * 6).parallel_interleave(Dataset.from_text, 3)
    task = asyncio.create_task(dataset.drain())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert (descriptors(), threading.active_count()) == before


@pytest.mark.parametrize("block_bytes", [1, 7, 100])  # A file within one block needs no wait.
async def test_cancelled_reads_lose_nothing(write, monkeypatch, block_bytes):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    found, cancelled = [], 0
    async with Dataset.from_text([write("\n".join(LINES[:20]))] * 2).open() as stream:
        while len(found) < 40:
            try:
                async with asyncio.timeout(0):
                    found.append(await anext(stream))
            except TimeoutError:
                cancelled += 1
    assert found == LINES[:20] * 2
    assert cancelled


async def test_a_pipe_gives_each_line_as_it_comes_and_does_not_hold_up_finish(pipe):
    path, writer = pipe
    async with Dataset.from_text(path).open() as stream:
        for line in "a", "b":
            writer.write(f"{line}\n".encode())
            assert await anext(stream) == line
        asyncio.get_running_loop().call_soon(stream.finish)
        assert await anext(stream, None) is None
        writer.close()


async def test_the_hosts_thread_pool_is_not_used(big):
    pool = ThreadPoolExecutor()
    pool.shutdown()  # It now refuses every job.
    asyncio.get_running_loop().set_default_executor(pool)
    assert await Dataset.from_text([big, big]).take(len(LINES) + 1).drain() == len(LINES) + 1


async def test_memory_does_not_grow_with_the_file(write):
    peaks = []
    for megabytes in 2, 20:
        dataset = Dataset.from_text(write((b"x" * 999 + b"\n") * 1000 * megabytes))
        tracemalloc.start()
        try:
            assert await dataset.drain() == 1000 * megabytes
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < peaks[0] + 500_000 < 3_000_000


async def test_stats_show_the_work(big):
    async with Dataset.from_text(big).open() as stream:
        await anext(stream)
    (stage,) = stream.stats().stages
    assert (stage.name, stage.executor) == ("from_text", "thread")
    assert stage.busy_seconds > 0


@pytest.mark.parametrize("content", [b"a\n1\n", b"a, b\n1, x\n"])
async def test_a_doubt_about_the_header_holds_no_row_back(pipe, write, content):
    path, writer = pipe
    async with Dataset.from_csv(path).open() as stream:
        writer.write(content)
        assert (await anext(stream))["a"] == "1"
        writer.close()
    row, error = await outcomes(Dataset.from_csv(write(gzip.compress(content)[:-4], "cut.gz")))
    assert (row["a"], error.line) == ("1", 3)
