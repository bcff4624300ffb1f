import asyncio
import errno
import os

import pytest

from pipeline import CheckpointError, Dataset, Variable
from tests.processes import posix, started

pytestmark = posix

NUMBERS = Dataset.range(9)

SAVER = """
    import os, sys
    from pipeline import Dataset

    with Dataset.range(9).open_sync(checkpoint=sys.argv[1]) as stream:
        next(stream)
        stream.save()
        if sys.argv[2] == "leaves" and not os.fork():
            sys.exit()
        if sys.argv[2] == "leaves":
            os.wait()
        if sys.argv[2] != "stays" or not os.fork():
            print("saved")
        sys.stdin.read()
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


async def advance(path, **options):
    async with NUMBERS.open(checkpoint=path, **options) as stream:
        number = await anext(stream)
        await stream.save()
    return number


async def test_a_second_run_can_resume_but_not_save(path):
    (link := path.with_name("link")).symlink_to(path)
    async with NUMBERS.open(checkpoint=path) as first:
        await anext(first)
        await first.save()
        async with NUMBERS.open(checkpoint=link) as second:
            assert await anext(second) == 1
            with pytest.raises(CheckpointError, match="another live run"):
                await second.save()
            await second.snapshot()
        await first.save()
        with pytest.raises(CheckpointError, match="another live run"):
            await advance(path)

    assert sorted(os.listdir(path.parent)) == ["link", "run"]


@pytest.mark.parametrize("existed", [False, True])
async def test_a_run_that_was_overtaken_blocks_nobody_and_cannot_save(path, existed):
    if existed:
        await advance(path)
    async with NUMBERS.open(checkpoint=path) as stale:
        await advance(path)
        with pytest.raises(CheckpointError, match="replaced"):
            await stale.save()
        assert await advance(path) == 1 + existed


async def test_a_checkpoint_that_was_deleted_or_touched_is_saved_again(path):
    async with NUMBERS.open(checkpoint=path) as stream:
        for disturb in (lambda: None, path.touch, path.unlink):
            disturb()
            await stream.save()


async def test_runs_follow_one_another_without_any_close_timeout(path):
    assert [await advance(path, close_timeout=0) for _ in range(9)] == list(range(9))


async def test_long_names_that_begin_alike_are_apart(tmp_path):
    async with NUMBERS.open(checkpoint=tmp_path / ("x" * 250 + "1")) as stream:
        await stream.save()
        await advance(tmp_path / ("x" * 250 + "2"))


@pytest.mark.parametrize("child", ["none", "leaves", "stays"])
async def test_the_lock_lasts_as_long_as_the_process_that_took_it(path, child):
    with started(SAVER, path, child) as other:
        assert other.stdout.readline() == "saved\n"
        with pytest.raises(CheckpointError, match="another live run"):
            await advance(path)
        other.kill()
        other.wait()

        assert await advance(path) == 1  # A child that stays is still waiting for its input.

    assert os.listdir(path.parent) == ["run"]


async def test_saving_goes_on_without_locks(path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)

    assert [await advance(path) for _ in range(2)] == [0, 1]
    assert os.listdir(path.parent) == ["run"]


@pytest.mark.parametrize("stop_at", [0, 5])
async def test_a_second_writer_is_refused_before_it_changes_anything(tmp_path, stop_at):
    reached, go_on, count = asyncio.Event(), asyncio.Event(), Variable(0)

    async def slow(x):
        await count.assign_add(1)
        if x == stop_at:
            reached.set()
            await go_on.wait()
        return x

    def write():
        return NUMBERS.map(slow).to_jsonl(
            tmp_path / "{shard}", rows_per_file=3, checkpoint=tmp_path / "run", state={"n": count}
        )

    first = asyncio.create_task(write())
    await reached.wait()
    with pytest.raises(CheckpointError, match="another live run"):
        await write()
    go_on.set()

    assert await first == await count.read() == 9
    assert sorted(os.listdir(tmp_path)) == ["00000", "00001", "00002", "run"]
