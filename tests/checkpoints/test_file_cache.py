import asyncio
import subprocess
import sys

import numpy as np
import pytest

from pipeline import CheckpointError, Dataset
from tests.catalogue import events_of, faulty
from tests.checkpoints.test_resuming import Point, interrupted, resumed


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache"


def files_beside(path):
    return [each.name for each in path.parent.iterdir()]


async def test_a_complete_cache_is_read_in_place_of_the_input(path):
    def spoil(array):
        array += 1
        return array.tolist()

    rows = Dataset.range(3000).map(lambda x: np.full(2, x, "int16")).cache(path).map(spoil)
    expected = [[x + 1] * 2 for x in range(3000)]

    assert await rows.repeat(2).collect() == expected * 2
    assert await Dataset.range(0).cache(str(path)).map(spoil).collect() == expected
    assert files_beside(path) == ["cache"]


async def test_a_pass_that_is_not_whole_leaves_nothing(path):
    await Dataset.range(9).cache(path).take(5).drain()
    await events_of(Dataset.range(9).map(faulty).cache(path))
    async with Dataset.counter().cache(path).open() as stream:
        async for _ in stream:
            assert not path.exists()
            stream.finish()

    assert files_beside(path) == []


async def test_two_runs_can_fill_and_read_one_cache_at_once(path):
    dataset = Dataset.range(500).map(lambda x: asyncio.sleep(0, x)).cache(path)

    for _ in range(2):
        assert await asyncio.gather(dataset.collect(), dataset.collect()) == [list(range(500))] * 2
    assert files_beside(path) == ["cache"]


async def test_a_killed_writer_leaves_nothing_in_the_way(path):
    script = f"""
import os, signal
from pipeline import Dataset
for x in Dataset.counter().cache({str(path)!r}):
    if x == 5000:
        os.kill(os.getpid(), signal.SIGKILL)
"""
    assert await asyncio.to_thread(subprocess.call, [sys.executable, "-c", script]) == -9

    assert await Dataset.range(3).cache(path).collect() == [0, 1, 2]
    assert files_beside(path) == ["cache"]


@pytest.mark.parametrize("cut", [1, 40, 10**6])
async def test_a_damaged_cache_is_an_error_not_an_end(path, cut):
    await Dataset.range(99).cache(path).drain()
    path.write_bytes(path.read_bytes()[:-cut])

    with pytest.raises(CheckpointError, match="Delete it"):
        await Dataset.range(99).cache(path).drain()


async def test_trouble_with_writing_is_one_error_and_loses_no_element(path):
    points, errors = Dataset.range(3).map(lambda x: Point(x, x)), []

    for cached in (points.cache(path), points.cache(path / "missing" / "cache")):
        assert await cached.ignore_errors(on_error=lambda e, _: errors.append(e)).drain() == 3

    assert [type(error) for error in errors] == [CheckpointError, FileNotFoundError]
    assert files_beside(path) == []
    assert await points.cache(path, allow_pickle=True).repeat(2).collect() == list(points) * 2


@pytest.mark.parametrize("position", [0, 5, 9, 12, 18])
async def test_a_cached_run_resumes(path, position, virtual_clock):
    dataset = Dataset.range(9).cache(path).repeat(2)
    events, snapshot = await interrupted(dataset, position)

    assert events + await resumed(dataset, snapshot) == list(range(9)) * 2


async def test_a_checkpoint_notices_that_the_cache_was_made_again(path, virtual_clock):
    dataset = Dataset.range(9).cache(path)
    await dataset.drain()
    _, snapshot = await interrupted(dataset, 2)
    path.unlink()
    await dataset.drain()

    with pytest.raises(CheckpointError, match="has changed"):
        await resumed(dataset, snapshot)


async def test_a_path_may_end_in_a_slash(tmp_path):
    cached = Dataset.range(3).cache(f"{tmp_path}/cache/")

    assert await cached.collect() == await cached.collect() == [0, 1, 2]
