"""What a job is, and how one is checked, raced and grown."""

import asyncio
import tracemalloc
from collections.abc import AsyncIterable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

import numpy as np

from benchmarks.harness import race, report

SLOW = 3
"""A peer that takes more seconds than this, and has no goal, is timed just once."""

BUDGET = 30
"""A quick job gets more than five rounds, as many as fit in about these seconds."""

Run = Callable[[], Iterable | AsyncIterable]
Prepare = Callable[[int], Run]
"""Takes a size, does what should not be timed, and returns a function that starts the work."""


@dataclass(frozen=True)
class Peer:
    settings: list[Prepare]
    """The ways to run it, of which the quickest counts."""
    goal: float | None = None
    size: int | None = None
    """A smaller size for a slow peer. Speeds are then compared for each element."""
    ordered: bool = True


@dataclass(frozen=True)
class Job:
    name: str
    size: int
    ours: Prepare
    peers: dict[str, Peer] = field(default_factory=dict)
    values: Callable[[object], list] = lambda result: np.ravel(result).tolist()
    """The plain values in one result, which must be the same for all."""
    tolerance: float = 0


async def _consume(results, keep):
    async for result in results:
        keep(result)


def consume(run, keep=id):
    """Go through the results, or return a coroutine that does."""
    results = run()
    if isinstance(results, AsyncIterable):
        return _consume(results, keep)
    for result in results:
        keep(result)
    return None


def _complete(run, keep=id):
    if (work := consume(run, keep)) is not None:
        asyncio.run(work)


def _values(job, run, ordered):
    values = []
    _complete(run, lambda result: values.extend(job.values(result)))
    return values if ordered else sorted(values)


def compete(job):
    """Check that all agree, race them in alternating rounds, and return our speed over each."""
    entries = [(None, job.size, job.ours(job.size))]
    best = dict.fromkeys([None, *job.peers], np.inf)
    for name, peer in job.peers.items():
        size = peer.size or job.size
        expected = _values(job, job.ours(size), peer.ordered)
        for prepare in peer.settings:
            run = prepare(size)
            start = perf_counter()
            found = _values(job, run, peer.ordered)
            seconds = perf_counter() - start
            if not (
                np.allclose(found, expected, job.tolerance) if job.tolerance else found == expected
            ):
                raise AssertionError(f"{name} has other results for {job.name}")
            if seconds > SLOW and peer.goal is None:
                best[name] = min(best[name], seconds / size)
            else:
                entries.append((name, size, run))

    contenders = [partial(consume, run) for _, _, run in entries]
    rounds = int(np.clip(BUDGET / sum(race(*contenders, rounds=1)), 5, 25))
    times = race(*contenders, rounds=rounds)
    for (name, size, _), seconds in zip(entries, times, strict=True):
        best[name] = min(best[name], seconds / size)
    ours = best.pop(None)
    print(f"{job.name}: {times[0] * 1000:.1f} ms")
    for name, theirs in best.items():
        report(f"  against {name}", theirs / ours, least=job.peers[name].goal)
    return {name: theirs / ours for name, theirs in best.items()}


def grow(job):
    """Report our time and our peak of allocated memory, at the job's size over a tenth of it."""
    runs = [job.ours(job.size // 10), job.ours(job.size)]
    small, large = race(*[partial(consume, run) for run in runs], rounds=3)
    peaks = []
    for run in runs:
        tracemalloc.start()
        _complete(run)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    report("  time at ten times the size", large / small)
    report(f"  memory at ten times the size ({peaks[1] / 1e6:.2f} MB)", peaks[1] / peaks[0])
