"""A close lets cleaning up finish, and what has ended holds on to nothing."""

import asyncio
import contextlib
import functools
import gc
import operator
import threading
import traceback
import weakref

import pytest

from pipeline import CheckpointError, Dataset
from tests.catalogue import every_caller
from tests.libraries import needs_gil_build

pytestmark = pytest.mark.usefixtures("virtual_clock")


async def in_finally(log):
    try:
        yield 0
    finally:
        await asyncio.sleep(2)
        await asyncio.sleep(1)
        log.append("closed")


async def in_finally_after_an_error(log):
    try:
        yield 0
        raise KeyError
    except KeyError:
        pass
    finally:
        try:
            await asyncio.sleep(2)
        except OSError:
            log.append("never")
        await asyncio.sleep(1)
        log.append("closed")


class Connection:
    def __init__(self, log):
        self.log = log

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await asyncio.sleep(3)
        self.log.append("closed")


async def in_exit(log):
    async with Connection(log):
        yield 0


async def in_another_generator(log):
    async for x in in_finally(log):
        yield x


async def before_a_wait(log):
    async for x in in_exit(log):
        yield x
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "rows", [in_finally, in_finally_after_an_error, in_exit, in_another_generator, before_a_wait]
)
@pytest.mark.parametrize("finish", [False, True])
async def test_cleaning_up_that_has_begun_is_not_cut_short(rows, finish, virtual_clock):
    log = []

    async with Dataset.from_generator(rows, args=(log,)).prefetch(4).open() as stream:
        await anext(stream)
        await asyncio.sleep(1)
        if finish:
            stream.finish()
            assert [x async for x in stream] == []

    assert (log, virtual_clock.now) == (["closed"], 3)


@pytest.mark.parametrize("calls", [None, 2])
async def test_nor_is_that_of_a_function(calls):
    log = []

    async def call(x):
        async with Connection(log) if x else contextlib.nullcontext():
            return x

    async with Dataset.range(2).map(call, calls).prefetch().open() as stream:
        await anext(stream)
        await asyncio.sleep(1)

    assert log == ["closed"]


async def waits_in_try():
    try:
        yield 0
        await asyncio.sleep(99)
    finally:
        await asyncio.sleep(0)


async def waits_in_except():
    try:
        yield 0
        raise OSError
    except OSError:
        await asyncio.sleep(99)


async def waits_for_its_tasks():
    yield 0
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.sleep(99))


async def waits_after_finally():
    try:
        yield 0
    finally:
        await asyncio.sleep(0)
    await asyncio.sleep(99)


@pytest.mark.parametrize(
    "rows", [waits_in_try, waits_in_except, waits_for_its_tasks, waits_after_finally]
)
async def test_any_other_wait_is_cancelled_at_once(rows, virtual_clock):
    async with Dataset.from_generator(rows).prefetch(4).open() as stream:
        await anext(stream)
        await asyncio.sleep(1)

    assert virtual_clock.now == 1


async def test_cleaning_up_that_never_ends_is_given_up():
    async def read():
        rows = Dataset.from_generator(in_finally, args=([],)).prefetch(4)
        async with rows.open(close_timeout=0.5) as stream:
            await anext(stream)
            await asyncio.sleep(1)

    with pytest.warns(RuntimeWarning, match="left behind"):
        await read()
    await asyncio.sleep(0)


def files(path, count):
    path.write_text("line\n")
    return [Dataset.from_text(path).map(len) for _ in range(count)]


@pytest.mark.parametrize("passes", [None, 2])
async def test_the_threads_of_inputs_that_have_ended_do_not_pile_up(tmp_path, passes):
    joined = functools.reduce(Dataset.concatenate, files(tmp_path / "file", 40))
    before = threading.active_count()

    counts = [threading.active_count() async for _ in (joined.repeat(2) if passes else joined)]

    assert max(counts) - before < 10


async def test_an_input_that_has_ended_keeps_no_thread_while_the_rest_goes_on(tmp_path):
    inputs = files(tmp_path / "file", 9)
    before = threading.active_count()
    dataset = Dataset.range(9).parallel_interleave(inputs.__getitem__, 9).shuffle(99)

    async with dataset.open() as stream:
        await anext(stream)
        await asyncio.sleep(1)
        assert threading.active_count() == before


class Payload:
    pass


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@every_caller
@pytest.mark.parametrize("dropped_by", ["ignore_errors", "on_error", "the consumer"])
@pytest.mark.parametrize("awaits", [False, True])
@needs_gil_build
async def test_a_dropped_failure_keeps_no_frames(caller, dropped_by, awaits, no_collector):
    alive = weakref.WeakSet()

    def fail(x):
        alive.add(payload := Payload())
        raise ValueError(x, id(payload))

    async def fail_later(x):
        return fail(x)

    dataset = caller(Dataset.range(150), fail_later if awaits else fail)
    if dropped_by != "the consumer":
        dataset = dataset.ignore_errors(on_error=operator.is_ if dropped_by == "on_error" else None)
    async with dataset.open() as stream:
        while True:
            with contextlib.suppress(ValueError):
                await anext(stream, None)
                break
        assert len(alive) < 3


async def test_when_inputs_fail_together_the_error_leads_to_the_others():
    async def fail(number):
        await asyncio.sleep(1)
        raise OSError(f"shard {number} is down")
        yield

    shards = [Dataset.from_generator(fail, args=(number,)) for number in range(3)]
    interleaved = Dataset.range(3).parallel_interleave(fail, 3)
    for dataset in (Dataset.merge(*shards), Dataset.zip(*shards), interleaved):
        with pytest.raises(OSError, match="is down") as caught:
            await dataset.drain()

        shown = "".join(traceback.format_exception(caught.value))
        assert all(f"shard {number} is" in shown for number in range(3))


async def test_an_error_of_the_consumers_own_gets_no_such_notes():
    async def read():
        async with Dataset.from_iterable("1x").map(int).prefetch().open() as stream:
            await anext(stream)
            await asyncio.sleep(1)
            raise KeyError

    with pytest.raises(KeyError) as caught:
        await read()

    assert not hasattr(caught.value, "__notes__")


async def test_ignore_errors_lets_a_used_up_iterator_through():
    once = Dataset.from_iterable(iter(range(3))).prefetch().ignore_errors()

    assert await once.drain() == 3
    with pytest.raises(RuntimeError, match="used up"):
        await once.drain()


async def test_ignore_errors_lets_a_damaged_cache_through(tmp_path):
    cached = Dataset.range(3000).cache(path := tmp_path / "cache").ignore_errors()
    await cached.drain()
    path.write_bytes(path.read_bytes()[:-99])

    with pytest.raises(CheckpointError, match="Delete it"):
        await cached.drain()


async def test_ignore_errors_lets_a_replay_that_falls_short_through():
    def numbers(count):
        return Dataset.from_generator(lambda: iter(range(count)), resume="replay").ignore_errors()

    async with numbers(5000).open() as stream:
        assert [await anext(stream) for _ in range(3)] == [0, 1, 2]
        snapshot = await stream.snapshot()

    async with numbers(1).open(restore=snapshot) as stream:
        with pytest.raises(CheckpointError, match="ended before"):
            [x async for x in stream]


async def test_ignore_errors_lets_a_missing_module_through_unless_it_is_named():
    dataset = Dataset.from_tensors("no_such_module").map(__import__)

    with pytest.raises(ImportError):
        await dataset.ignore_errors().drain()
    assert await dataset.ignore_errors(ImportError).drain() == 0
