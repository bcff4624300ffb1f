"""Pipelines use the caller's loop and context, and neither block it nor take its threads."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import itertools
import statistics
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from ops.runtime import slices
from pipeline import Dataset
from tests.catalogue import every_caller, every_operator
from tests.libraries import FREE_THREADED
from tests.promises.rows import batched, light_and_heavy, table
from tests.sources import Probe, every_kind

request = contextvars.ContextVar("request")


def on_loop():
    return threading.current_thread() is threading.main_thread()


@every_caller
async def test_functions_see_the_callers_context_and_cannot_change_it(caller):
    seen, loop = set(), asyncio.get_running_loop()

    def function(x):
        seen.add(request.get())
        return x

    async def awaited(x):
        assert asyncio.get_running_loop() is loop
        return function(x)

    request.set("mine")
    for each in (function, awaited):
        await caller(Dataset.range(50), each).drain()
    await Dataset.range(5).map(request.set, executor="inline").drain()

    assert seen == {request.get()} == {"mine"}


@every_kind
async def test_a_source_sees_the_callers_context_and_cannot_change_it(kind):
    def numbers():
        yield request.get()
        request.set("theirs")

    async def awaited():
        for x in numbers():
            yield x

    executor = "inline" if kind == "inline" else "auto"
    source = Dataset.from_generator(awaited if kind == "async" else numbers, executor=executor)
    request.set("mine")

    assert await source.repeat(2).collect() == ["mine", "mine"]
    assert request.get() == "mine"


@pytest.mark.parametrize("executor", ["auto", "inline", "thread"])
async def test_a_function_cannot_change_the_context_of_a_later_pass(executor):
    def swap(_):
        return request.set("theirs").old_value

    request.set("mine")

    assert await Dataset.range(1).map(swap, executor=executor).repeat(2).collect() == ["mine"] * 2


def test_blocking_use_carries_the_context_too():
    def run():
        request.set("mine")
        return list(Dataset.range(1).map(lambda _: request.get()))

    assert contextvars.Context().run(run) == ["mine"]


@every_operator()
async def test_the_hosts_thread_pool_is_not_used(operator, virtual_clock):
    pool = concurrent.futures.ThreadPoolExecutor()
    pool.shutdown()
    asyncio.get_running_loop().set_default_executor(pool)

    assert await operator.apply(Probe("thread", 20).dataset).drain()


@every_operator(lambda operator: operator.name not in ("take", "take_while"))
async def test_an_endless_pipeline_that_never_waits_lets_the_loop_run(operator, virtual_clock):
    nothing = operator.apply(Dataset.counter()).filter(lambda _: False, executor="inline")
    task = asyncio.create_task(nothing.drain())

    for _ in range(50):
        await asyncio.sleep(0)

    assert task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda: Dataset.range(10**7),
        lambda: Dataset.counter().skip(10**7),
        lambda: Dataset.range(10**6).shuffle(10**6, seed=1),
        lambda: Dataset.range(0).repeat(10**5),
        lambda: batched(table(1000).shuffle(1).repeat(10**4).skip(10**7)),
    ],
    ids=["source", "skip", "shuffle", "repeat", "batches by index"],
)
async def test_a_long_pipeline_with_no_function_lets_the_loop_run(pipeline):
    task = asyncio.create_task(pipeline().drain())

    for _ in range(3):
        await asyncio.sleep(0)

    assert task.cancel()
    await asyncio.wait([task])


async def test_replaying_a_source_up_to_a_checkpoint_lets_the_loop_run():
    count, probe = 50_000, Probe("inline")
    dataset = probe.dataset.skip(count)
    async with dataset.open() as stream:
        await anext(stream)
        snapshot = await stream.snapshot()

    probe.made, seen = 0, []
    async with dataset.open(restore=snapshot) as stream:
        read = asyncio.ensure_future(anext(stream))
        while not read.done():
            seen.append(probe.made)
            await asyncio.sleep(0)

    assert read.result() == count + 1
    assert any(0 < made < count for made in seen)


@pytest.mark.parametrize("pipelines", [1, 5])
async def test_the_host_has_two_turns_to_itself_between_full_slices(pipelines):
    latest, seen = [None], []
    busy = Dataset.counter().filter(lambda x: latest.__setitem__(0, object()), executor="inline")
    tasks = [asyncio.create_task(busy.drain()) for _ in range(pipelines)]

    for _ in range(300):
        await asyncio.sleep(0)
        seen.append(latest[0])
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)

    turns_per_slice = [len(list(turns)) for _, turns in itertools.groupby(seen)]
    assert statistics.mode(turns_per_slice) == 3


async def test_calls_that_fill_every_turn_are_kept_supplied(monkeypatch):
    """The host gets those turns anyway. Were the feeder to wait them out, calls would run dry."""
    now, running, seen = 0.0, 0, []
    monkeypatch.setattr(slices, "perf_counter", lambda: now)

    async def call(x):
        nonlocal now, running
        running += 1
        await asyncio.sleep(0)
        running -= 1
        now += slices.SLICE / 256

    async def consume():
        nonlocal now
        async for _ in Dataset.range(30_000).map(call, 512):
            now += slices.SLICE / 512

    work = asyncio.create_task(consume())
    while not work.done():
        seen.append(running)
        await asyncio.sleep(0)
    assert statistics.mean(seen) > 512 * 3 / 4


@pytest.mark.skipif(FREE_THREADED, reason="without the GIL, the loop takes no nap")
def test_a_loop_can_be_used_again_after_an_exception_between_slices(monkeypatch):
    def interrupted(_):  # As by a signal handler that raises, in the nap that lets threads run.
        monkeypatch.undo()
        raise SystemExit

    monkeypatch.setattr(time, "sleep", interrupted)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        endless = Dataset.range(1).map(abs, executor="thread").flat_map(Dataset.counter)
        task = loop.create_task(endless.drain())
        with pytest.raises(SystemExit):
            loop.run_until_complete(task)
        task.cancel()
        loop.run_until_complete(asyncio.wait([task]))

        assert loop.run_until_complete(asyncio.wait_for(Dataset.range(3).drain(), 30)) == 3


@pytest.mark.parametrize("calls", [None, 2])
async def test_async_code_that_never_waits_lets_the_loop_run(calls):
    async def numbers():
        while True:
            yield 0

    async def never(_):
        return False

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await Dataset.from_generator(numbers).filter(never, num_parallel_calls=calls).drain()


@every_caller
async def test_a_slow_function_never_runs_on_the_loop(caller):
    places = set()

    def slow(x):
        places.add(on_loop())
        time.sleep(0.001)
        return x

    await caller(Dataset.range(20), slow).drain()

    assert places == {False}


async def test_a_large_batch_is_stacked_in_a_thread():
    async with Dataset.from_tensors(np.zeros(10**6)).repeat(2).batch(2).open() as stream:
        assert (await anext(stream)).shape == (2, 10**6)
        assert stream.stats().stages[-1].executor == "thread"


@light_and_heavy
async def test_only_a_large_batch_by_index_is_copied_in_a_thread(heavy):
    async with batched(table(30, heavy=heavy).shuffle(5, seed=1)).open() as stream:
        await anext(stream)
        assert stream.stats().stages[-1].executor == ("thread" if heavy else "inline")


def test_importing_starts_nothing_and_loads_no_extra():
    script = """
import logging, signal, sys, threading
def settings():
    return sys.getswitchinterval(), signal.getsignal(signal.SIGINT), logging.root.handlers[:]
before = settings()
import pipeline
assert settings() == before and threading.active_count() == 1
assert set(pipeline.__all__) <= set(dir(pipeline)) and not hasattr(pipeline, "Table")
from pipeline import *
assert settings() == before and threading.active_count() == 1
assert not {"tqdm", "scipy", "pyarrow", "fsspec", "ray", "loky"} & set(sys.modules)
import asyncio
assert asyncio.run(Dataset.range(3).map(abs).prefetch().drain()) == 3
assert "anyio" not in sys.modules  # Loading it would stall the loop.
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
