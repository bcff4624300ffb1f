"""Read-ahead, open inputs and running calls stay within their limits."""

import asyncio
import gc
import itertools
import threading
import time
import tracemalloc
from collections import deque

import numpy as np
import pytest

from pipeline import Dataset
from tests.catalogue import every_operator
from tests.libraries import needs_gil_build
from tests.promises.laws import LAWS, every_operator_without_a_reference, shifted
from tests.promises.rows import BATCH_SIZE, batched, light_and_heavy, table
from tests.sources import Probe, every_kind


@every_operator()
@every_kind
async def test_little_is_read_ahead_of_a_slow_consumer(operator, kind, virtual_clock):
    probe = Probe(kind)

    async with operator.apply(probe.dataset).open() as stream:
        for _ in range(5):
            await anext(stream)
            await asyncio.sleep(10_000)

    assert probe.made <= (1100 if operator.name == "map keyed" else 300)


@every_operator(lambda operator: operator.reference and not operator.concurrent)
@pytest.mark.parametrize("count", [0, 1, 7])
async def test_take_causes_no_call_beyond_the_reference(operator, count, virtual_clock):
    probe, taken = Probe("async"), []
    reference = operator.reference(map(lambda x: taken.append(x) or x, itertools.count()))  # noqa: C417

    elements = await operator.apply(probe.dataset).take(count).collect()

    assert elements == list(itertools.islice(reference, count))
    assert probe.made == len(taken)


@every_operator_without_a_reference
@pytest.mark.parametrize("count", [1, 7])
async def test_take_causes_no_needless_call_without_a_reference(operator, count, virtual_clock):
    probe = Probe("async")

    elements = await operator.apply(probe.dataset.map(shifted)).take(count).collect()

    assert len(elements) == count
    assert probe.made == LAWS[operator.name].needs(elements)


@every_kind
@pytest.mark.parametrize("size", [1, 5, 40])
async def test_prefetch_holds_no_more_than_it_was_asked_to(size, kind, virtual_clock):
    probe = Probe(kind)

    async with probe.dataset.prefetch(size).open() as stream:
        ahead = []
        for read in range(1, 6):
            await anext(stream)
            await asyncio.sleep(100)
            ahead.append(probe.made - read)

    assert size // 2 < max(ahead) <= size


async def test_a_slow_branch_holds_back_its_tap(virtual_clock):
    done = []

    async def slow(x):
        await asyncio.sleep(1)
        done.append(x)

    tapped = Dataset.range(200).tap(lambda branch: branch.map(slow))

    assert max([x - len(done) async for x in tapped]) <= 3
    assert len(done) == 200


async def test_finished_inputs_do_not_pile_up_behind_a_stalled_one(virtual_clock):
    opened = []

    async def inner(x):
        opened.append(x)
        await asyncio.sleep(0 if x else 1000)
        yield x

    async with Dataset.range(200).parallel_interleave(inner, 4).open() as stream:
        read = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(999)
        assert 4 <= len(opened) <= 2 * 4
        assert await read == 0


@light_and_heavy
async def test_few_rows_are_batched_by_index_ahead_of_a_slow_consumer(heavy, virtual_clock):
    async with batched(table(1000, heavy=heavy).shuffle(10, seed=1)).open() as stream:
        for _ in range(5):
            await anext(stream)
            await asyncio.sleep(100)

        assert stream.stats().stages[0].elements == 5 * BATCH_SIZE + 9


@pytest.mark.parametrize(
    "buffer",
    [
        lambda d: d.prefetch(1000),
        lambda d: d.prefetch(),
        lambda d: d.map(lambda x: x).prefetch(1000),
        lambda d: d.map(lambda x: x, 2, key=id),
        lambda d: Dataset.range(1).parallel_interleave(lambda _: d, 1, 1, False, 1000),
    ],
)
@pytest.mark.parametrize("executor", ["auto", "inline"])
async def test_buffers_are_limited_in_bytes(buffer, executor, virtual_clock):
    made = []

    def large():
        while True:
            made.append(None)
            yield {"image": np.broadcast_to(np.uint8(0), 100 * 2**20)}

    async with buffer(Dataset.from_generator(large, executor=executor)).open() as stream:
        await anext(stream)
        await asyncio.sleep(100)

    assert len(made) <= 8


class Slotted:
    __slots__ = ("image",)


class Inheriting(Slotted):
    __slots__ = ()

    def __init__(self, images):
        [self.image] = images


@pytest.mark.parametrize("holder", [Inheriting, deque])
async def test_bytes_are_found_in_any_holder(holder, virtual_clock):
    probe, image = Probe("async"), np.broadcast_to(np.uint8(0), 100 * 2**20)

    async with probe.dataset.map(lambda _: holder([image])).prefetch(1000).open() as stream:
        await anext(stream)
        await asyncio.sleep(100)

    assert probe.made <= 8


async def test_max_bytes_admits_one_element_of_any_size(virtual_clock):
    probe = Probe("async")

    async with probe.dataset.map(lambda _: bytes(1000)).prefetch(99, max_bytes=10).open() as stream:
        for read in range(1, 4):
            await anext(stream)
            await asyncio.sleep(100)
            assert probe.made == read + 1


async def test_a_slow_call_does_not_let_results_pile_up(virtual_clock):
    started = []

    async def call(x):
        started.append(x)
        await asyncio.sleep(1000 if x == 0 else 1)

    async with Dataset.counter().map(call, 4).open() as stream:
        await anext(stream)
        assert len(started) <= 17


class Gauge:
    def __init__(self):
        self.now = self.most = 0
        self._lock = threading.Lock()

    def __enter__(self):
        with self._lock:
            self.now += 1
            self.most = max(self.most, self.now)

    def __exit__(self, *_):
        with self._lock:
            self.now -= 1


@pytest.mark.parametrize("calls", [None, 1, 5])
@pytest.mark.parametrize("ordered", [True, False])
async def test_running_calls_never_exceed_the_limit(calls, ordered, virtual_clock):
    tasks, threads = Gauge(), Gauge()

    async def awaited(x):
        with tasks:
            await asyncio.sleep(x % 3)

    def blocking(_):
        with threads:
            time.sleep(0.001)

    await Dataset.range(40).map(awaited, calls, ordered).drain()
    await Dataset.range(40).map(blocking, calls, ordered).drain()

    assert tasks.most == (calls or 1)
    assert 1 <= threads.most <= (calls or 1)


@pytest.mark.parametrize(
    ("nest", "most_open", "most_running"),
    [
        (lambda d, f: d.flat_map(f), 1, 1),
        (lambda d, f: d.flat_map(lambda x: Dataset.from_generator(f, args=(x,)).take(2)), 1, 1),
        (lambda d, f: d.interleave(f, 4), 4, 1),
        (lambda d, f: d.interleave(f, 4, 3, num_parallel_calls=2), 4, 2),
        (lambda d, f: d.parallel_interleave(f, 4), 4, 4),
        (lambda d, f: d.parallel_interleave(f, 4, sloppy=True), 4, 4),
        (lambda d, f: d.parallel_interleave(f, 4, prefetch_input_elements=3), 7, 7),
    ],
)
async def test_open_inputs_never_exceed_the_limit(nest, most_open, most_running, virtual_clock):
    opened, running = Gauge(), Gauge()

    async def inner(x):
        with opened:
            try:
                for i in range(3 + x % 5):
                    with running:
                        await asyncio.sleep(1 + (x + i) % 3)
                    yield i
            finally:
                await asyncio.sleep(1)

    await nest(Dataset.range(30), inner).drain()

    assert (opened.most, running.most) == (most_open, most_running)


@every_operator(lambda operator: operator.name != "progress")
async def test_memory_is_flat_over_epochs(operator, virtual_clock):
    sizes, most = [], 35_000  # One pass's stages take more than 2,000 bytes.
    tracemalloc.start()
    try:
        async with operator.apply(Dataset.range(8)).batch(99).repeat().open() as stream:
            for passes in (8, 24, 24):
                for _ in range(passes):
                    await anext(stream)
                    await asyncio.sleep(1)
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
                # The last round is for when one of Python's own tables has just had to grow.
                if len(sizes) > 1 and sizes[-1] - sizes[-2] < most:
                    break
    finally:
        tracemalloc.stop()

    assert sizes[-1] - sizes[-2] < most


@needs_gil_build
@every_operator(lambda operator: operator.name != "progress")
async def test_a_pass_leaves_nothing_to_the_cycle_collector(operator, virtual_clock):
    async with operator.apply(Dataset.range(8)).batch(99).repeat().open() as stream:
        await anext(stream)
        gc.collect()
        gc.disable()
        try:
            for _ in range(3):
                await anext(stream)
            assert gc.collect() == 0
        finally:
            gc.enable()


async def test_a_small_first_element_does_not_lift_the_byte_limit(virtual_clock):
    made = []

    async def payloads():
        yield b"header"
        while True:
            await asyncio.sleep(1)
            made.append(None)
            yield bytes(2**20)

    dataset = Dataset.from_generator(payloads).prefetch(1000, max_bytes=4 * 2**20)
    async with dataset.open() as stream:
        await anext(stream)
        await asyncio.sleep(1000)

    assert len(made) <= 8


async def test_earlier_inputs_with_small_elements_do_not_lift_it_either(virtual_clock):
    made = []

    async def payloads(source):
        while source == 3:
            made.append(None)
            yield np.broadcast_to(np.uint8(0), 100 * 2**20)
        yield 0

    async with Dataset.range(4).parallel_interleave(payloads, 1).open() as stream:
        for _ in range(4):
            await anext(stream)
        await asyncio.sleep(1000)

    assert len(made) <= 8


async def test_weighing_a_densely_linked_element_visits_little_of_it():
    visits = []

    class Node(dict):
        def values(self):
            visits.append(None)
            return super().values()

    nodes = [Node() for _ in range(20)]
    for node in nodes:
        node.update(enumerate(nodes))

    await Dataset.from_iterable(nodes[:1]).prefetch().drain()

    assert 0 < len(visits) <= 256


async def test_take_causes_no_call_beyond_a_take_while():
    probe = Probe("async")

    await probe.dataset.take_while(lambda x: x < 50).take(1000).drain()

    assert probe.made == 51
