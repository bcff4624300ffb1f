"""However a run ends, it closes every generator and leaves no task or thread."""

import asyncio
import contextlib
import gc
import io
import subprocess
import sys
import threading
import weakref

import anyio
import pytest

from pipeline import Dataset
from tests.catalogue import every_caller, every_operator
from tests.promises.rows import batched, table
from tests.sources import (
    Cursor,
    Probe,
    every_kind,
    every_nesting,
    leave_after_a_cancelled_read,
    worker_threads,
)


async def by_break(dataset):
    async with dataset.open() as stream:
        await anext(stream)


async def by_exception(dataset):
    with contextlib.suppress(KeyError):
        async with dataset.open() as stream:
            await anext(stream)
            raise KeyError


async def by_cancellation(dataset):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout, dataset.open() as stream:
            await anext(stream)
            timeout.reschedule(0)
            await asyncio.sleep(1)


async def by_cancel_scope(dataset):
    with anyio.CancelScope() as scope:
        async with dataset.open() as stream:
            await anext(stream)
            scope.cancel()
            await asyncio.sleep(1)


async def by_take(dataset):
    await dataset.take(2).drain()


async def by_dropping(dataset):
    async for _ in dataset:
        break
    await asyncio.sleep(1)


WAYS_OF_LEAVING = by_break, by_exception, by_cancellation, by_cancel_scope, by_take, by_dropping

MAY_START_WITH_ANOTHER_INPUT = "merge", "sample_from_datasets"


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@every_operator()
@every_kind
@pytest.mark.usefixtures("no_cycle_collector", "virtual_clock")
async def test_every_way_of_leaving_closes_everything(operator, kind):
    for leave in WAYS_OF_LEAVING:
        probe = Probe(kind)

        await leave(operator.apply(probe.dataset))

        assert probe.opened or operator.name in MAY_START_WITH_ANOTHER_INPUT, leave.__name__
        assert probe.closed == probe.opened, leave.__name__
        assert asyncio.all_tasks() == {asyncio.current_task()}, leave.__name__
        assert not worker_threads(), leave.__name__


@pytest.mark.parametrize("leave", WAYS_OF_LEAVING)
@pytest.mark.usefixtures("no_cycle_collector", "virtual_clock")
async def test_leaving_batches_by_index_ends_their_thread(leave):
    batches = batched(table(30, heavy=True).shuffle(5, seed=1).repeat())
    async with batches.open() as stream:
        await anext(stream)
        assert worker_threads()

    await leave(batches)

    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert not worker_threads()


@every_nesting
@pytest.mark.parametrize("executor", ["auto", "thread"])
async def test_an_iterator_that_was_made_but_never_read_is_closed(nest, executor, virtual_clock):
    cursors = []

    def connect(_):
        cursors.append(Cursor())
        return cursors[-1]

    await leave_after_a_cancelled_read(nest(Dataset.counter(), connect, executor=executor))

    assert {cursor.closed for cursor in cursors} == {True}


@every_caller
async def test_a_call_is_cancelled_once_so_its_finally_can_await(caller, virtual_clock):
    started, cleaned = [], []

    async def call(x):
        started.append(x)
        try:
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(2)
            cleaned.append(x)

    with anyio.move_on_after(10):
        async for _ in caller(Dataset.counter(), call):
            pass

    assert started
    assert sorted(cleaned) == sorted(started)
    assert virtual_clock.now == 12


def slow_to_close(closed, seconds=3):
    async def generate():
        try:
            yield 0
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(seconds)
            closed.append(True)

    return Dataset.from_generator(generate)


@pytest.mark.parametrize(
    "combine",
    [
        Dataset.zip,
        Dataset.merge,
        lambda a, b: Dataset.range(2).parallel_interleave(lambda i: (a, b)[i], 2),
        lambda a, b: a.tap(lambda branch: branch.flat_map(lambda _: b)),
    ],
    ids=["zip", "merge", "parallel_interleave", "tap"],
)
@pytest.mark.parametrize("seconds", [(2, 3), (3, 2)], ids=str)
async def test_all_stages_are_stopped_before_any_is_waited_for(combine, seconds, virtual_clock):
    closed = []

    async with combine(*[slow_to_close(closed, each) for each in seconds]).open() as stream:
        await anext(stream)
        await asyncio.sleep(1)

    assert len(closed) == 2
    assert virtual_clock.now == 1 + 3


async def test_a_zip_that_ends_stops_all_its_inputs_before_it_waits_for_any(virtual_clock):
    closed = []

    await Dataset.zip(Dataset.range(1), slow_to_close(closed), slow_to_close(closed)).drain()

    assert len(closed) == 2
    assert virtual_clock.now == 3


async def test_a_second_cancellation_does_not_cut_closing_short(virtual_clock):
    cleaned = []

    async def call(_):
        try:
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(3)
            cleaned.append(True)

    task = asyncio.create_task(Dataset.range(1).map(call).drain())
    for _ in range(2):
        await asyncio.sleep(1)
        task.cancel()

    await asyncio.wait([task])
    assert task.cancelled()
    assert cleaned


@every_caller
async def test_a_call_that_will_not_stop_is_left_behind(caller, virtual_clock):
    release, tasks = asyncio.Event(), []

    async def stubborn(x):
        tasks.append(asyncio.current_task())
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)
        await release.wait()
        return x

    stream = caller(Dataset.counter(), stubborn).open(close_timeout=7)
    with pytest.warns(RuntimeWarning, match="close_timeout=7"), pytest.raises(TimeoutError):
        async with asyncio.timeout(1), stream:
            await anext(stream)

    assert virtual_clock.now == 8
    release.set()
    await asyncio.wait(tasks)


STUCK = """
import asyncio, contextlib, threading, warnings
from pipeline import Dataset
warnings.simplefilter("ignore")
inside = threading.Semaphore(0)

def blocked(x):
    inside.release()
    threading.Event().wait()

async def stubborn(x):
    inside.release()
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)

async def main():
    for function in (blocked, stubborn):
        async with Dataset.range(9).map(function).open(close_timeout=0.01) as stream:
            read = asyncio.ensure_future(anext(stream))
            await asyncio.to_thread(inside.acquire)
            read.cancel()

asyncio.run(main())
suspended = iter(Dataset.counter().map(abs).prefetch())
print(next(suspended))
"""


def test_stuck_calls_and_suspended_iterators_do_not_hold_up_exit():
    result = subprocess.run([sys.executable, "-c", STUCK], capture_output=True, timeout=60)

    assert (result.returncode, result.stdout.strip(), result.stderr) == (0, b"0", b"")


@every_kind
@pytest.mark.usefixtures("no_cycle_collector")
def test_a_dropped_blocking_iterator_closes_everything(kind):
    probe, threads = Probe(kind), set(threading.enumerate())

    for _ in probe.dataset.map(abs, 2).prefetch():
        break

    assert probe.closed == 1
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("method", ["flat_map", "interleave", "parallel_interleave"])
async def test_files_that_a_function_returns_are_closed(method, tmp_path):
    (path := tmp_path / "lines").write_text("a\n" * 10_000)
    files = []

    def open_file(_):
        files.append(path.open())
        return files[-1]

    arguments = () if method == "flat_map" else (8,)
    for _ in range(10):
        await by_break(getattr(Dataset.counter(), method)(open_file, *arguments))

    assert len(files) >= 10
    assert all(file.closed for file in files)


@pytest.mark.parametrize("executor", ["auto", "inline", "thread"])
@pytest.mark.parametrize("count", [99, 100, 101, 104])
async def test_files_that_were_opened_in_a_chunk_of_lists_are_closed(
    executor, count, virtual_clock
):
    files = []

    def inner(x):
        if x < 100:
            return [x]
        files.append(io.StringIO("a\nb\n"))
        return files[-1]

    async with Dataset.counter().flat_map(inner, executor=executor).open() as stream:
        for _ in range(count):
            await anext(stream)

    assert files or count <= 100
    assert all(file.closed for file in files)


@every_operator(lambda operator: operator.name != "cache")
@pytest.mark.usefixtures("no_cycle_collector", "virtual_clock")
async def test_a_closed_run_keeps_no_element_alive(operator):
    class Number(int):
        pass

    tags = []

    def tagged(x):
        number = Number(x)
        number.tag = {x}
        tags.append(weakref.ref(number.tag))
        return number

    dataset = operator.apply(Dataset.counter().map(tagged))
    await by_break(dataset.skip(3))
    await asyncio.sleep(0)

    assert tags
    assert not [tag for tag in tags if tag() is not None]


async def test_a_closed_stream_refuses_reads_and_wakes_its_reader(virtual_clock):
    async with Dataset.range(1).map(lambda _: asyncio.sleep(1000)).open() as stream:
        read = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(1)

    for attempt in (read, anext(stream)):
        with pytest.raises(RuntimeError, match="closed"):
            await attempt


@pytest.mark.usefixtures("no_cycle_collector")
def test_a_blocking_iterator_closes_when_its_own_loop_collects_it():
    probe, dropped = Probe("thread"), threading.Event()

    async def collect_garbage(x):
        while x == 1 and not dropped.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        gc.collect()

    before = set(threading.enumerate())
    cycle = [iter(probe.dataset.map(collect_garbage).prefetch())]
    cycle.append(cycle)
    next(cycle[0])
    threads = set(threading.enumerate()) - before
    del cycle
    dropped.set()

    assert threads
    for thread in threads:
        thread.join(30)
    assert probe.closed == 1
    assert not any(thread.is_alive() for thread in threads)
