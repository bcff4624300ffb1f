"""Small files take shorter ways than large ones, and nothing but the time may show it."""

import asyncio
import contextvars
import gzip
import os
import random
import threading

import pytest

from ops.files import reader, small_files
from ops.operators import shared_opener
from ops.runtime import slices
from pipeline import Dataset
from tests.files.reading import outcomes

WAYS = {
    "list": lambda paths: Dataset.from_text(paths),
    "flat_map": lambda paths: Dataset.from_iterable(paths).flat_map(Dataset.from_text),
    "interleave": lambda paths: Dataset.from_iterable(paths).interleave(Dataset.from_text, 3, 2),
    "parallel": lambda paths: parallel(paths, Dataset.from_text),
    "small buffers": lambda paths: parallel(paths, Dataset.from_text, 3, False, 5, 2),
    "chain": lambda paths: parallel(paths, lambda path: Dataset.from_text(path).skip(1).repeat(2)),
    "two files": lambda paths: parallel(paths, lambda path: Dataset.from_text([path, paths[0]])),
}


def parallel(elements, function, *args):
    return Dataset.from_iterable(elements).parallel_interleave(function, 4, *args)


@pytest.fixture(autouse=True)
def shared_jobs(monkeypatch):
    """The number of inputs in each shared job. Slices are long, so that a busy machine has some."""
    counts, original = [], shared_opener.Sharing.open

    def counting(*args):
        counts.append(len(stages := original(*args)))
        return stages

    monkeypatch.setattr(shared_opener.Sharing, "open", counting)
    monkeypatch.setattr(slices, "SLICE", 0.03)
    return counts


@pytest.fixture
def plain(write):
    return [write(f"{i}a\n{i}b\n", f"{i}.txt") for i in range(40)]


@pytest.fixture
def uneven(write, tmp_path):
    draw, paths = random.Random(0), []
    for i in range(40):
        content = "".join(f"{i} é {n}\r\n" for n in range(draw.randrange(12))).encode()
        paths.append(
            write(gzip.compress(content), f"{i}.gz") if i % 5 == 0 else write(content, f"{i}")
        )
    paths[17] = str(tmp_path / "missing")
    paths[21] = write(b"good\nbad \xff\ngood again", "undecodable")
    paths[24] = write(gzip.compress(b"whole\nlines\n")[:-4], "cut.gz")
    paths[28] = write(gzip.compress(b"packed"), "packed")
    paths[33] = write(("x" * 5000 + "\n") * 5, "long")
    return paths


def described(found):
    return [repr(each) if isinstance(each, Exception) else each for each in found]


async def read_on(stream, count=None):
    found = []
    while len(found) != count:
        try:
            found.append(await anext(stream))
        except StopAsyncIteration:
            break
        except Exception as error:
            found.append(error)
    return described(found)


@pytest.mark.parametrize("way", WAYS)
async def test_results_errors_and_counts_are_those_of_the_block_reader(
    way, uneven, monkeypatch, shared_jobs
):
    async def run():
        async with WAYS[way](uneven).open() as stream:
            found = await read_on(stream)
        return found, [(each.name, each.elements, each.errors) for each in stream.stats().stages]

    quick = await run()
    assert (max(shared_jobs, default=0) > 1) == (way not in ("list", "flat_map", "interleave"))
    for module in reader, small_files:
        monkeypatch.setattr(module, "read_if_small", lambda location, split: None)
    assert await run() == quick


@pytest.mark.parametrize("way", ["list", "flat_map", "interleave", "parallel", "small buffers"])
@pytest.mark.parametrize("finish", [False, True])
async def test_a_run_resumes_from_any_place(way, finish, uneven):
    dataset = WAYS[way](uneven)
    expected = described(await outcomes(dataset))
    for count in range(0, len(expected), 41):
        async with dataset.open() as stream:
            found = await read_on(stream, count)
            if finish:
                stream.finish()
                found += await read_on(stream)
            saved = await stream.snapshot()
        async with dataset.open(restore=saved) as stream:
            found += await read_on(stream)
        # Finishing gives what was read ahead, out of turn.
        assert sorted(found) == sorted(expected) if finish else found == expected


async def test_a_checkpoint_holds_the_files_that_wait_for_a_shared_job(plain, monkeypatch):
    dataset = parallel(plain, Dataset.from_text)
    expected, found, waiting = await dataset.collect(), [], asyncio.Event()

    async def read():
        async for line in stream:
            found.append(line)

    monkeypatch.setattr(slices.Slicer, "can_lend", lambda _: waiting.set())  # The job never starts.
    async with dataset.open() as stream:
        reading = asyncio.create_task(read())
        await waiting.wait()
        reading.cancel()
        await asyncio.wait([reading])
        saved = await stream.snapshot()
    monkeypatch.undo()

    async with dataset.open(restore=saved) as stream:
        await read()
    assert found == expected


async def test_a_call_that_stalls_in_a_shared_job_delays_no_other(plain):
    released = threading.Event()

    def read(path):
        if path == plain[20]:
            assert released.wait(30)
        return Dataset.from_text(path)

    async with parallel(plain, read, 1, True).open() as stream:
        try:
            others = await read_on(stream, 78)
            saved = await stream.snapshot()
        finally:
            released.set()
        assert await read_on(stream) == ["20a", "20b"]
    async with parallel(plain, read, 1, True).open(restore=saved) as stream:
        assert await read_on(stream) == ["20a", "20b"]
    assert len(set(others)) == 78


async def test_a_shared_job_may_meet_any_other_result(plain):
    name = contextvars.ContextVar("name", default=None)

    def rows(i, thread):
        yield f"{i} is at home: {(name.get(), threading.current_thread()) == (i, thread)}"

    async def later(i):
        return [f"{i} awaited"]

    def read(i):
        assert name.get() is None
        name.set(i)
        if i % 8 != 7:
            return Dataset.from_text(plain[i % 40])
        kinds = [
            lambda: rows(i, threading.current_thread()),
            lambda: later(i),
            lambda: [i],
            lambda: 1 / 0,
        ]
        return kinds[i // 8 % 4]()

    async with parallel(range(96), read).open() as stream:
        found = await read_on(stream)

    odd = [each for each in found if not str(each).endswith(("a", "b"))]
    error = repr(ZeroDivisionError("division by zero"))
    assert odd == [
        each
        for i in (7, 39, 71)
        for each in (f"{i} is at home: True", f"{i + 8} awaited", i + 16, error)
    ]
    assert len(found) == 84 * 2 + 12


async def test_few_files_are_opened_ahead_and_none_stays_open(plain, virtual_clock):
    opened, threads = [], threading.active_count()

    def read(path):
        opened.append(path)
        return Dataset.from_text(path)

    async with parallel(plain, read).open(read_ahead=False) as stream:
        await read_on(stream, 24)
        await asyncio.sleep(1)
        assert len(opened) <= 12 + 2 * 4
    assert threading.active_count() == threads


async def test_a_second_pass_reads_the_file_again(write):
    path = write("old")
    passes = Dataset.range(1).flat_map(lambda _: Dataset.from_text(path).repeat(2))
    async with passes.open(read_ahead=False) as stream:
        assert await anext(stream) == "old"
        write("new")
        assert await anext(stream) == "new"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("way", ["list", "flat_map"])
async def test_a_pipe_among_them_holds_back_no_earlier_file(way, plain, tmp_path):
    os.mkfifo(pipe := str(tmp_path / "pipe"))
    async with WAYS[way]([*plain[:2], pipe]).open() as stream:
        assert await read_on(stream, 4) == ["0a", "0b", "1a", "1b"]
        descriptor = os.open(pipe, os.O_RDWR)
        os.write(descriptor, b"piped\n")
        try:
            assert await anext(stream) == "piped"
        finally:
            os.close(descriptor)


async def test_converters_apply_to_small_csv_files(write):
    paths = [write(f"n\n{i}\n", f"{i}.csv") for i in range(30)]
    rows = parallel(paths, lambda path: Dataset.from_csv(path, columns={"n": lambda n: -int(n)}))
    assert await rows.collect() == [{"n": -i} for i in range(30)]
