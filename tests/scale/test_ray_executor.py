"""A `RayExecutor` owns its workers, and never starts Ray."""

import asyncio
import os
import subprocess
import sys

import pytest

from ops.remote import ray_actor
from pipeline import AUTOTUNE, Dataset
from pipeline.distributed import RayExecutor
from tests.scale.witness import eventually, is_running


async def test_a_stream_that_leaves_early_does_not_disturb_the_workers(cluster):
    async def call(x):
        await asyncio.sleep(1000 * (x > 1))
        return os.getpid()

    pids = []
    for _ in range(2):
        async with Dataset.counter().map(call, 2, executor=cluster).open() as stream:
            pids.append({await anext(stream), await anext(stream)})
            await asyncio.sleep(0.1)

    assert pids[0] == pids[1]
    assert len(pids[0]) == 2


async def test_its_workers_serve_any_loop_and_end_with_it(free_cpus):
    executor = RayExecutor(num_workers=1)
    dataset = Dataset.counter().map(lambda _: os.getpid(), AUTOTUNE, executor=executor)
    with pytest.raises(RuntimeError, match="async with RayExecutor"):
        await dataset.drain()

    await executor.__aenter__()
    [pid] = set(dataset.take(3))
    async with dataset.open() as stream:
        assert await anext(stream) == pid
        await executor.__aexit__()
        with pytest.raises(RuntimeError, match="executor was closed"):
            async for _ in stream:
                pass

    await eventually(lambda: not is_running(pid))


async def test_too_few_cpus_are_an_error_not_a_hang(ray, monkeypatch):
    monkeypatch.setattr(ray_actor, "START_SECONDS", 0.2)

    with pytest.raises(RuntimeError, match="needs a free CPU"):
        await RayExecutor(num_workers=3).__aenter__()


UNCONNECTED = """
import asyncio, sys
from pipeline import Variable
from pipeline.distributed import RayExecutor, host
assert "ray" not in sys.modules
import ray
ray.init = lambda *args, **kwargs: sys.exit("Ray was started")

for context in (RayExecutor(num_workers=1), host(Variable(0))):
    try:
        asyncio.run(context.__aenter__())
    except RuntimeError as error:
        print(error)
"""


def test_the_library_never_starts_ray(ray):
    # The fixture's settings keep even a failure of this test on loopback.
    result = subprocess.run([sys.executable, "-c", UNCONNECTED], capture_output=True, text=True)

    assert (result.stdout.count("Call ray.init() first"), result.returncode) == (2, 0)
