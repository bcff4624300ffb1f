"""Faults that only a combination of events brings out, each in its smallest form."""

import asyncio
import gc
import threading
import time

import pytest

from ops.calls import MapStage
from pipeline import Dataset
from tests.promises.trouble import Element, Tag, alive
from tests.reference import BadElement
from tests.sources import worker_threads

pytestmark = pytest.mark.usefixtures("virtual_clock", "only_counted_references")


@pytest.fixture
def only_counted_references():
    alive.clear()
    gc.disable()
    yield
    gc.enable()


class Keeping:
    """A transform that holds its elements however far it has been run ahead."""

    def __init__(self):
        self.kept = []

    def process(self, x):
        self.kept.append(x)
        return [0]


REMEMBERING = {
    "unique": lambda d: d.unique(),
    "scan": lambda d: d.scan(0, lambda _, x: (x, 0)),
    "transform": lambda d: d.transform(Keeping),
    "interleave": lambda d: d.interleave(lambda x: [x, x], 2),
    "inner dataset": lambda d: d.flat_map(lambda x: Dataset.counter().map(lambda i: x + i)),
    "inner dataset of a branch": lambda d: d.tap(
        lambda b: b.flat_map(lambda x: Dataset.range(2).map(lambda _: asyncio.sleep(9, x)))
    ),
}


@pytest.mark.parametrize("remember", REMEMBERING.values(), ids=REMEMBERING)
async def test_a_closed_stream_that_is_kept_holds_no_element(remember):
    async with remember(Dataset.range(4).map(Element)).open() as stream:
        await anext(stream)
        await asyncio.sleep(1)
        assert alive
    await asyncio.sleep(0)

    assert not alive
    assert stream.stats().stages[-1].elements


async def fail_and_clean_up(x):
    try:
        if x:
            _local = Tag("a local of a failed call")
            raise BadElement(x)
        return x
    finally:
        await asyncio.sleep(10 * x)


async def generate():
    for x in range(2):
        yield await fail_and_clean_up(x)


@pytest.mark.parametrize(
    "dataset",
    [
        Dataset.range(2).map(fail_and_clean_up),
        Dataset.range(2).map(fail_and_clean_up, 2),
        Dataset.range(2).map(fail_and_clean_up, 2, retries=1),
        Dataset.from_generator(generate),
    ],
    ids=["map", "parallel map", "retried map", "generator"],
)
async def test_an_error_that_meets_the_close_in_a_finally_is_dropped_as_unread(dataset):
    async with dataset.prefetch(2).open(close_timeout=60) as stream:
        assert await anext(stream) == 0
        await asyncio.sleep(1)
        assert alive
    await asyncio.sleep(0)

    assert not alive


async def test_a_call_that_ends_its_finally_during_the_close_leads_to_no_other():
    seen = []

    async def clean_up(x):
        try:
            return x
        finally:
            await asyncio.sleep(10 * x)

    dataset = Dataset.range(2).map(lambda x: clean_up(x)).map(lambda x: seen.append(x))
    async with dataset.prefetch(2).open(close_timeout=60) as stream:
        await anext(stream)
        await asyncio.sleep(1)

    assert seen == [0]
    assert not worker_threads()


async def test_a_blocking_call_that_fails_during_the_close_leaves_nothing():
    entered, closing = threading.Event(), threading.Event()

    def fail(x):
        _local = Tag("a local of a failed call")
        entered.set()
        assert closing.wait(30)
        raise BadElement(x)

    async with Dataset.range(1).map(fail, retries=1).open() as stream:
        read = asyncio.create_task(anext(stream))
        while not entered.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0)
        read.cancel()
        await asyncio.wait([read])
        asyncio.get_running_loop().call_soon(closing.set)
    await asyncio.sleep(0)

    assert not alive


@pytest.fixture
def at_the_worst_moment(monkeypatch):
    """A function whose result arrives from its thread just after its stage has found none."""
    ready, entered, go = MapStage.ready, threading.Event(), threading.Event()

    def ready_a_moment_ago(stage):
        answer = ready(stage)
        monkeypatch.setattr(type(stage.run.slicer), "spent", lambda _: False)  # No second look.
        if not answer and stage._working and stage.chain.steps[0].function.original is function:
            assert entered.wait(30)
            if not go.is_set():
                go.set()
                while not ready(stage):
                    time.sleep(0.001)
        return answer

    def function(x):
        entered.set()
        assert go.wait(30)
        return x

    monkeypatch.setattr(MapStage, "ready", ready_a_moment_ago)
    return function


async def test_a_result_that_arrives_between_two_looks_is_not_lost(at_the_worst_moment):
    assert await Dataset.range(1).map(at_the_worst_moment).collect() == [0]
