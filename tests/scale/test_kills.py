"""When a worker is killed, nothing is lost or repeated; or else there is a clear error."""

import asyncio
import contextlib
import os
import signal

from pipeline import Dataset
from tests.scale.operators import check
from tests.scale.witness import die, outcomes_of
from tests.sources import read_on


async def test_a_map_goes_on_after_a_kill_from_outside(executor):
    dataset = Dataset.range(3000).map(lambda x: (x, os.getpid()), 2, executor=executor)

    async with dataset.open() as stream:
        seen = [await anext(stream) for _ in range(100)]
        os.kill(seen[-1][1], signal.SIGKILL)
        seen += await read_on(stream)

    assert [x for x, _ in seen] == list(range(3000))


async def test_an_element_that_kills_every_worker_fails_alone(executor, log):
    def call(x):
        if x == 150:
            log.add()
            die()
        return x

    events = await outcomes_of(Dataset.range(200).map(call, executor=executor))

    assert "3 workers in a row died" in str(events.pop(150))
    assert events == [*range(150), *range(151, 200)]
    assert len(log.lines()) in (3, 4)  # The first may have been in a chunk.


def with_pid(x):
    return x, os.getpid()


def seeded(_):
    return Dataset.range(500).shuffle(50, seed=1).map(check).map(with_pid)


def unseeded(_):
    return Dataset.range(500).shuffle(50).map(with_pid)


def timed(_):
    return Dataset.range(500).batch(2, timeout=9, collate=min).map(with_pid)


def nested(_):
    return Dataset.range(1).flat_map(unseeded)


def generator(_):
    return map(with_pid, range(500))


def fan_in(inner, executor, resume=None):
    return Dataset.range(1).parallel_interleave(
        inner, 1, buffer_output_elements=20, executor=executor, resume=resume
    )


def without_pids(events):
    return [repr(each) if isinstance(each, Exception) else each[0] for each in events]


async def killed_midway(*datasets):
    """The events of each dataset, whose workers are all killed at once."""
    async with contextlib.AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(each.open()) for each in datasets]
        firsts = await asyncio.gather(*map(anext, streams))
        for pid in {pid for _, pid in firsts}:
            os.kill(pid, signal.SIGKILL)
        rests = await asyncio.gather(*map(read_on, streams))
    return [without_pids([first, *rest]) for first, rest in zip(firsts, rests, strict=True)]


async def test_an_inner_dataset_that_repeats_itself_is_replayed(executor):
    shuffled, replayed, live = await killed_midway(
        fan_in(seeded, executor),
        fan_in(generator, executor, "replay"),
        fan_in(generator, executor, "live"),
    )

    assert shuffled == without_pids(await outcomes_of(fan_in(seeded, "auto")))
    assert replayed == list(range(500))
    assert live == [*range(len(live) - 500), *range(500)] != replayed


async def test_any_other_inner_dataset_fails_and_says_why(executor):
    inners = [generator, timed, nested]
    for *elements, error in await killed_midway(*[fan_in(each, executor) for each in inners]):
        assert len(set(elements)) == len(elements) < 500
        assert 'resume="replay"' in error


async def test_an_input_that_kills_every_worker_spares_its_neighbours(executor):
    def inner(i):
        return die() if i == 1 else [i] * 3

    events = await outcomes_of(Dataset.range(4).parallel_interleave(inner, 4, executor=executor))

    assert "3 workers in a row died" in str(events.pop(1))
    assert events == [0, 2, 3] * 3


async def test_a_worker_killed_after_a_restore_replays_from_the_checkpoint(executor):
    async with fan_in(generator, "auto", "replay").open() as stream:
        seen = [await anext(stream) for _ in range(100)]
        snapshot = await stream.snapshot()

    async with fan_in(generator, executor, "replay").open(restore=snapshot) as stream:
        seen += [await anext(stream) for _ in range(100)]
        os.kill(seen[-1][1], signal.SIGKILL)
        snapshot = await stream.snapshot()

    async with fan_in(generator, "auto", "replay").open(restore=snapshot) as stream:
        assert without_pids(seen + await read_on(stream)) == list(range(500))
