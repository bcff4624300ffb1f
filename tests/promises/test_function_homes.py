"""Timing never decides where a function runs, and its result is never an unawaited awaitable."""

import asyncio
import contextlib
import sqlite3
import threading
import time
from collections.abc import Coroutine

import numpy as np
import pytest

from pipeline import Dataset, Spec
from tests.catalogue import every_caller

MANY = 1500
"""Enough calls for every way of making them, the fused loop included."""


def uneven(homes):
    def function(x):
        homes.add(threading.current_thread())
        if x in (3, 700):
            time.sleep(0.003)
        return x

    return function


@every_caller
async def test_a_sync_function_never_runs_on_the_loop(caller):
    homes = set()

    await caller(Dataset.range(MANY), uneven(homes)).drain()

    assert homes
    assert threading.current_thread() not in homes


@pytest.mark.parametrize(
    "build",
    [
        lambda f: Dataset.range(MANY).map(f),
        lambda f: Dataset.range(MANY // 3).map(f).repeat(3),
        lambda f: Dataset.range(50).flat_map(lambda _: Dataset.range(30).map(f)),
        lambda f: Dataset.from_generator(lambda: iter(range(MANY))).map(f),
    ],
    ids=["map", "repeat", "flat_map", "iterator"],
)
async def test_calls_that_do_not_overlap_share_one_thread(build):
    homes = set()

    assert await build(uneven(homes)).drain() == MANY
    assert len(homes) == 1


@pytest.mark.parametrize("calls", [None, 3])
async def test_a_quick_function_may_now_and_then_wait_for_the_loop(calls):
    loop = asyncio.get_running_loop()

    def function(x):
        if x % 400 == 399:
            return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, x), loop).result()
        return x

    assert await Dataset.range(MANY).map(function, calls).collect() == list(range(MANY))


@pytest.mark.parametrize("calls", [None, 3])
async def test_results_do_not_wait_for_a_quick_function_that_has_stalled(calls):
    gate = threading.Event()
    dataset = Dataset.range(MANY).map(lambda x: (x % 500 < 499 or gate.wait()) and x, calls)

    async with dataset.open() as stream:
        first = [await anext(stream) for _ in range(499)]
        gate.set()
        assert first + [x async for x in stream] == list(range(MANY))


async def test_a_lambda_that_returns_a_coroutine_needs_no_thread_for_each_call():
    homes = set()

    def start(x):
        homes.add(threading.current_thread())
        return asyncio.sleep(0.001, x)

    counts = []
    for _ in range(5):  # A busy machine makes hand-overs late, and so makes them overlap.
        homes.clear()
        assert await Dataset.range(200).map(start, 100).collect() == list(range(200))
        counts.append(len(homes))

    assert min(counts) < 50


def frames(count=MANY):
    buffer = np.zeros(2)
    for number in range(count):
        buffer[:] = number
        if number == 400:
            time.sleep(0.003)
        yield buffer


class Copies:
    def process(self, frame):
        return [frame.copy()]


SOURCES = {
    "from_generator": lambda: Dataset.from_generator(frames),
    "from_iterable": lambda: Dataset.from_iterable(frames()),
    "flat_map": lambda: Dataset.from_tensors(MANY).flat_map(frames),
    "flat_map lambda": lambda: Dataset.range(2).flat_map(lambda x: frames(x * MANY)),
}
COPIERS = {
    "map": lambda d: d.map(np.copy),
    "fused": lambda d: d.filter(lambda frame: frame[0] >= 0).map(np.copy),
    "scan": lambda d: d.scan(0, lambda state, frame: (state, frame.copy())),
    "random_map": lambda d: d.random_map(lambda frame, _: frame.copy()),
    "transform": lambda d: d.transform(Copies),
    "coroutine": lambda d: d.map(lambda frame: asyncio.sleep(0, frame.copy())),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("copy", COPIERS.values(), ids=COPIERS)
async def test_steps_see_each_item_of_an_iterator_before_it_is_advanced(source, copy):
    async with copy(source()).prefetch().open() as stream:
        assert [frame[0] async for frame in stream] == list(range(MANY))

    assert MANY in [stage.elements for stage in stream.stats().stages[:-2]]


@pytest.mark.parametrize(
    "dataset",
    [
        Dataset.from_generator(frames, executor="inline").map(np.copy, executor="inline"),
        Dataset.from_generator(frames).map(np.copy, retries=1),
        Dataset.from_generator(frames, output_signature=Spec([2], "float64")).map(np.copy),
    ],
    ids=["inline", "retries", "signature"],
)
async def test_so_do_they_with_other_options(dataset):
    assert [frame[0] for frame in await dataset.collect()] == list(range(MANY))


async def test_a_checkpoint_between_an_iterator_and_its_steps_loses_nothing():
    dataset = Dataset.from_generator(frames, resume="replay").map(lambda frame: frame[0]).prefetch()
    snapshots = {}
    async with dataset.open() as stream:
        async for number in stream:
            if number % 199 == 0:
                snapshots[int(number)] = await stream.snapshot()

    for number, snapshot in snapshots.items():
        async with dataset.open(restore=snapshot) as stream:
            assert [x async for x in stream] == list(range(number + 1, MANY))


class Later:
    def __init__(self, value):
        self.value = value

    def __await__(self):
        return asyncio.sleep(0, self.value).__await__()


class Request(Coroutine):
    def __init__(self, value):
        self.inner = asyncio.sleep(0, value)

    def send(self, value):
        return self.inner.send(value)

    def throw(self, *error):
        return self.inner.throw(*error)

    def __await__(self):
        return self.inner.__await__()


GIVERS = {
    "map": lambda d, give: d.map(give),
    "inline": lambda d, give: d.map(int, executor="inline").map(give, executor="inline"),
    "parallel": lambda d, give: d.map(give, 3),
    "retries": lambda d, give: d.map(give, retries=1),
    "filter": lambda d, give: d.filter(lambda x: give(x, x % 2)).flat_map(lambda x: [x - 1, x]),
    "scan": lambda d, give: d.scan(0, lambda state, x: give(x, (state, x))),
    "flat_map": lambda d, give: d.flat_map(lambda x: give(x, [x])),
    "collate": lambda d, give: d.batch(1, collate=lambda group: give(*group)),
}


@pytest.mark.parametrize("apply", GIVERS.values(), ids=GIVERS)
@pytest.mark.parametrize("kind", [Later, Request])
async def test_any_awaitable_is_awaited_wherever_it_comes(apply, kind):
    def give(x, result=None):
        result = x if result is None else result
        return kind(result) if x > 300 else result

    assert await apply(Dataset.range(400), give).collect() == list(range(400))


@pytest.mark.parametrize("calls", [None, 3])
@pytest.mark.parametrize("wrap", [lambda coroutine: coroutine, asyncio.ensure_future])
async def test_what_an_async_function_forgot_to_await_is_awaited(calls, wrap):
    async def forgetful(x):
        return wrap(asyncio.sleep(0, x))

    assert await Dataset.range(5).map(forgetful, calls).collect() == list(range(5))


async def test_a_query_that_can_be_awaited_or_read_is_read():
    class Query(Later):
        async def __aiter__(self):
            yield self.value

    assert await Dataset.range(3).flat_map(Query).collect() == [0, 1, 2]


async def test_a_converter_cannot_put_an_awaitable_in_a_row(tmp_path):
    (tmp_path / "rows.csv").write_text("a\n1\n")
    rows = Dataset.from_csv(tmp_path / "rows.csv", columns={"a": lambda x: asyncio.sleep(0, x)})

    with pytest.raises(TypeError, match=r"Await it in a map"):
        await rows.ignore_errors().drain()


@pytest.mark.parametrize(
    ("build", "cure"),
    [
        (lambda db: Dataset.from_iterable(db.execute("values (1)")), "from_generator"),
        (lambda db: Dataset.from_tensors("values (1)").map(db.execute), 'executor="inline"'),
        (lambda db: Dataset.range(1).map(lambda _: asyncio.get_running_loop()), "make it async"),
    ],
)
async def test_an_error_that_comes_from_changing_threads_names_the_cure(build, cure):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        with pytest.raises((sqlite3.ProgrammingError, RuntimeError)) as caught:
            await build(database).drain()

        assert cure in " ".join(caught.value.__notes__)
