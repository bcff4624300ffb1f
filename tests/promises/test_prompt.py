"""A ready element is never held back to fill a chunk."""

import asyncio
import contextlib
import threading

import pytest

from pipeline import Dataset
from tests.catalogue import every_caller, every_operator, expected, same
from tests.promises.laws import LAWS, every_operator_without_a_reference, shifted


class Stalled(Exception):
    pass


def until_stalled(count):
    yield from range(count)
    raise Stalled


async def output_before_a_stall(operator, inputs):
    async def stalling():
        for x in inputs:
            yield x
        await asyncio.Event().wait()

    seen = []
    with contextlib.suppress(TimeoutError):
        dataset = operator.apply(Dataset.from_generator(stalling))
        async with asyncio.timeout(1000), dataset.open(epoch=0) as stream:
            async for x in stream:
                seen.append(x)
    return seen


@every_operator(lambda operator: operator.reference)
async def test_all_that_is_ready_comes_out_while_the_source_stalls(operator, virtual_clock):
    ready = []
    with contextlib.suppress(Stalled):
        ready.extend(operator.reference(until_stalled(20)))

    assert ready
    assert same(operator, await output_before_a_stall(operator, range(20)), ready)


@every_operator_without_a_reference
@pytest.mark.parametrize("count", [5, 20, 21])
async def test_all_that_is_ready_comes_out_without_a_reference(operator, count, virtual_clock):
    whole, needs = await expected(operator, 40, shifted), LAWS[operator.name].needs
    ready = [x for i, x in enumerate(whole) if needs(whole[: i + 1]) <= count]

    assert ready
    assert await output_before_a_stall(operator, map(shifted, range(count))) == ready


async def test_a_trickle_does_not_keep_a_timed_batch_open(virtual_clock):
    async def trickle():
        for x in range(7):
            yield x
            await asyncio.sleep(2)

    batches = Dataset.from_generator(trickle).batch(100, timeout=5)

    arrivals = [(virtual_clock.now, batch.tolist()) async for batch in batches]
    assert arrivals == [(5, [0, 1, 2]), (11, [3, 4, 5]), (14, [6])]


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("options", [{}, {"retries": 1}, {"key": int}], ids=str)
async def test_a_parallel_result_comes_out_when_its_call_ends(ordered, options, virtual_clock):
    async def call(x):
        await asyncio.sleep(2 if x else 1)
        return x

    dataset = Dataset.range(20).map(call, 2, ordered, **options)

    assert [(virtual_clock.now, x) async for x in dataset] == [(x + 1, x) for x in range(20)]


@every_caller
async def test_results_do_not_wait_for_the_next_async_call(caller, virtual_clock):
    async def call(x):
        if x == 50:
            await asyncio.sleep(1000)
        return x

    arrivals = [(x, virtual_clock.now) async for x in caller(Dataset.range(100), call)]

    assert [x for x, _ in arrivals] == list(range(100))
    assert arrivals[:49] == [(x, 0) for x in range(49)]  # A window by time still holds the next.
    assert arrivals[50] == (50, 1000)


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

    seen = []
    async for x in pipeline(call):
        seen.append(x)
        if x == 49:
            received.set()

    assert seen == list(range(100))


@pytest.mark.parametrize("bad", [None, 2])
@pytest.mark.parametrize("size", [1, 3, 5, 30])
async def test_a_batch_or_an_error_comes_out_while_later_calls_block_their_threads(size, bad):
    go_on = threading.Event()

    def call(x):
        if x == bad:
            raise Stalled
        if x >= (size if bad is None else bad):
            go_on.wait()
        return x

    async with Dataset.range(100).map(call, 2).batch(size, collate=list).open() as stream:
        try:
            if bad is None or size <= bad:
                assert await anext(stream) == list(range(size))
            else:
                with pytest.raises(Stalled):
                    await anext(stream)
        finally:
            go_on.set()
