"""What a job is, and how one is checked, raced and grown."""

import asyncio
import statistics
import tracemalloc
from collections.abc import AsyncIterable, Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from time import perf_counter

import numpy as np

from benchmarks.harness import race, report, timer

SLOW = 3
"""A peer against which we have no goal leaves the race once it has run for so many seconds."""

OUTRUN = 1.3
"""A setting leaves the race if its quickest run took so many times as long as its peer's best."""

BUDGET = 10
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


@dataclass
class _Entry:
    """We, or a peer at one of its settings."""

    name: str | None
    size: int
    run: Run
    goal: float | None = None
    times: list[float] = field(default_factory=list)

    @property
    def pace(self):
        """Seconds for each element."""
        return statistics.median(self.times) / self.size


def _checked_peers(job):
    """An entry for each setting of each peer, once it has given our results."""
    ours = cache(lambda size, ordered: _values(job, job.ours(size), ordered))
    for name, peer in job.peers.items():
        size = peer.size or job.size
        expected = ours(size, peer.ordered)
        for prepare in peer.settings:
            entry, start = _Entry(name, size, prepare(size), peer.goal), perf_counter()
            found = _values(job, entry.run, peer.ordered)
            if (seconds := perf_counter() - start) > SLOW and peer.goal is None:
                entry.times.append(seconds)
            if not (
                np.allclose(found, expected, job.tolerance) if job.tolerance else found == expected
            ):
                raise AssertionError(f"{name} has other results for {job.name}")
            yield entry


def _best_pace(name, entries):
    return min(each.pace for each in entries if each.name == name and each.times)


def _runs_again(entry, entries):
    if entry.goal is None and sum(entry.times) > SLOW:
        return False
    if len(entry.times) < 2:
        return True
    return min(entry.times) / entry.size < OUTRUN * _best_pace(entry.name, entries)


def compete(job):
    """Check that all agree, race them in alternating rounds, and return our speed over each."""
    ours, peers = _Entry(None, job.size, job.ours(job.size)), list(_checked_peers(job))
    with timer() as seconds_of:
        end = perf_counter() + BUDGET
        while len(ours.times) < 5 or (len(ours.times) < 25 and perf_counter() < end):
            for entry in [ours, *[each for each in peers if _runs_again(each, peers)]]:
                entry.times.append(seconds_of(partial(consume, entry.run)))
    print(f"{job.name}: {ours.pace * job.size * 1000:.1f} ms")
    ratios = {name: _best_pace(name, peers) / ours.pace for name in job.peers}
    for name, ratio in ratios.items():
        report(f"  against {name}", ratio, least=job.peers[name].goal)
    return ratios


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
