"""All the promises at once: random pipelines, read by a consumer that does all it may.

The seed in a test's name decides the pipeline and the consumer, though not the timing of threads.
`--pipelines N` runs the first N seeds.
"""

import asyncio
import gc
import random
import sys
import threading
from collections import Counter

import pytest

from tests import reference as ref
from tests.catalogue import next_event
from tests.promises.stress import ENDING_EARLY, UNMOVED_BY_FINISH, Pipeline
from tests.promises.trouble import alive

FOREVER = 1e9
"""Virtual seconds, which pass at once in a deadlock. pytest-timeout ends any other hang."""


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--pipelines")))


async def pause(rng):
    if rng.random() < 0.5:
        await asyncio.sleep(rng.choice([1, 3, 50]))
    else:  # Virtual time stands still while a thread works, but the loop's turns go on.
        for _ in range(rng.choice([0, 1, 2, 3, 5, 20])):
            await asyncio.sleep(0)


async def impatiently(coroutine, rng):
    """A list of its result, which is empty if it was cancelled first."""
    task = asyncio.create_task(coroutine)
    try:
        await pause(rng)
    finally:
        task.cancel()
        await asyncio.wait([task])
    return [] if task.cancelled() else [task.result()]


async def next_plain_event(stream):
    event = await next_event(stream)
    return event if event is None or ref.failed(event) else int(event)


async def read(stream, rng, most=None):
    """Up to `most` events, of which the last is `None` if the stream has ended."""
    events, erratic = [], rng.choice([0, 0.02, 0.3])
    while len(events) != most and events[-1:] != [None]:
        if rng.random() >= erratic:
            events.append(await next_plain_event(stream))
        elif (chance := rng.random()) < 0.6:
            events += await impatiently(next_plain_event(stream), rng)
        elif chance < 0.9:
            await pause(rng)
        else:
            await impatiently(stream.snapshot(), rng)
    return events


async def read_until_held_up(stream, rng):
    """Cancel the first read that takes some turns of the loop, as one does at a late call."""
    events = []

    async def read_on():
        while events[-1:] != [None]:
            events.append(await next_plain_event(stream))

    task, turns, count = asyncio.create_task(read_on()), rng.choice([4, 8, 16]), None
    while count != (count := len(events)):
        for _ in range(turns):
            await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() or task.result() is None
    return events


async def disturb(stream, rng):
    """Perhaps leave work going on, for a snapshot or a close to meet. Return what that read."""
    if rng.random() < 0.5:
        return await read_until_held_up(stream, rng)
    events = await impatiently(next_plain_event(stream), rng) if rng.random() < 0.5 else []
    if rng.random() < 0.5:
        await pause(rng)
    return events


async def check_that_nothing_is_left(pipeline, tasks, threads):
    log = Counter(pipeline.log)
    assert log["finally"] == log["done"], "a finally was cut short"
    assert log["try"] == log["finally"], "a generator or a call was left open"
    assert asyncio.all_tasks() <= tasks
    assert not [t for t in set(threading.enumerate()) - threads if t.name.startswith("aiodataset")]
    await asyncio.sleep(0)  # The loop holds the callback that woke this task.
    if "cache" not in pipeline.methods:
        assert not Counter(tag.owner for tag in alive)


async def run_and_check(seed):
    rng, tasks, threads = random.Random(-seed), asyncio.all_tasks(), set(threading.enumerate())
    expected = [*await Pipeline(seed).expected(), None]
    events, snapshot, comparable = [], None, True
    for runs_left in reversed(range(rng.randint(1, 4))):
        alive.clear()
        pipeline = Pipeline(seed)
        async with pipeline.dataset.open(
            epoch=0,
            restore=snapshot,
            state={"tally": pipeline.tally} if pipeline.tally else None,
            read_ahead=rng.random() < 0.8,
            allow_pickle=True,
            close_timeout=1e5,
        ) as stream:
            if not runs_left:
                events += await read(stream, rng)
            else:
                events += await read(stream, rng, rng.randrange(len(expected) // 2 + 1))
                events += await disturb(stream, rng)
                if rng.random() < 0.25:
                    comparable &= pipeline.methods <= UNMOVED_BY_FINISH
                    stream.finish()
                    events += await read(stream, rng)
                events = [event for event in events if event is not None]
                snapshot = await stream.snapshot()
                await read(stream, rng, rng.choice([0, 0, 2]))  # This is lost, as in a crash.
                await disturb(stream, rng)
        await check_that_nothing_is_left(pipeline, tasks, threads)

    if comparable and pipeline.ordered:
        assert events == expected
    elif comparable:
        assert Counter(events) == Counter(expected)
    if pipeline.tally and pipeline.methods.isdisjoint(ENDING_EARLY):
        assert pipeline.tally.counts == Counter(e for e in pipeline.inputs if not ref.failed(e))


@pytest.mark.usefixtures("virtual_clock")
async def test_a_random_pipeline_keeps_every_promise(seed):
    print(f"seed {seed}:", *Pipeline(seed).parts, sep="\n  ")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6 if seed % 2 else interval)  # Threads then meet at any line.
    gc.disable()
    try:
        async with asyncio.timeout(FOREVER):
            await run_and_check(seed)
    finally:
        gc.enable()
        sys.setswitchinterval(interval)
