"""A ready element is never held back to fill a chunk."""

import asyncio
import contextlib
import threading

import pytest

from pipeline import Dataset
from tests.catalogue import every_caller, every_operator, same


class Stalled(Exception):
    pass


def until_stalled(count):
    yield from range(count)
    raise Stalled


@every_operator(lambda operator: operator.reference)
async def test_all_that_is_ready_comes_out_while_the_source_stalls(operator, virtual_clock):
    async def stalling():
        for x in range(20):
            yield x
        await asyncio.Event().wait()

    ready, seen = [], []
    with contextlib.suppress(Stalled):
        ready.extend(operator.reference(until_stalled(20)))

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(1000):
            async for x in operator.apply(Dataset.from_generator(stalling)):
                seen.append(x)

    assert same(operator, seen, ready)


@every_caller
async def test_results_do_not_wait_for_the_next_async_call(caller, virtual_clock):
    async def call(x):
        if x == 50:
            await asyncio.sleep(1000)
        return x

    async for x in caller(Dataset.range(100), call):
        assert x >= 49 or virtual_clock.now == 0


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda f: Dataset.range(100).map(f, executor="thread"),
        lambda f: Dataset.range(100).map(f, 2, executor="thread"),
        lambda f: Dataset.from_iterable(map(f, range(100))),
    ],
)
async def test_results_do_not_wait_for_the_next_blocking_call(pipeline):
    received = threading.Event()

    def call(x):
        assert x != 50 or received.wait(30)
        return x

    async for x in pipeline(call):
        if x == 49:
            received.set()

    assert x == 99
