"""Event-time windows and a read-through cache, beside what one would write by hand."""

import asyncio
import math
import random
from operator import itemgetter

from benchmarks.harness import race, report
from pipeline import Dataset, LookupTable

PARTITIONS, SECONDS, SHIFT, LATENESS = 8, 60, 15, 5


def readings(count=100_000):
    """`(partition, sensor, time)`, in fetches of uneven size from partitions at uneven paces."""
    rng, clocks, events = random.Random(0), [0.0] * PARTITIONS, []
    while len(events) < count:
        partition = min(rng.sample(range(PARTITIONS), 2), key=clocks.__getitem__)
        for _ in range(rng.choice([1, 10, 200])):
            clocks[partition] += rng.expovariate(5)
            sensor = int(rng.paretovariate(1)) % 100
            events.append((partition, sensor, clocks[partition] - rng.uniform(0, LATENESS)))
    return events


def windows_by_hand(events):
    windows, latest, closed = {}, [-math.inf] * PARTITIONS, -math.inf
    for event in events:
        partition, sensor, time = event
        last = int(time // SHIFT)
        for number in range(max(last - SECONDS // SHIFT + 1, closed), last + 1):
            windows.setdefault(number, {}).setdefault(sensor, []).append(event)
        latest[partition] = max(latest[partition], time)
        if (least := min(latest)) == -math.inf:
            continue
        if (first := int((least - LATENESS - SECONDS) // SHIFT) + 1) > closed:
            closed = first
            for number in sorted(n for n in windows if n < closed):
                yield from ((k, number * SHIFT, v) for k, v in windows.pop(number).items())
    for number in sorted(windows):
        yield from ((k, number * SHIFT, v) for k, v in windows[number].items())


def sliding_windows():
    events = readings()
    options = {"key": itemgetter(1), "timestamp": itemgetter(2), "partition": itemgetter(0)}
    dataset = Dataset.from_iterable(events).window_by_time(
        SECONDS, shift=SHIFT, lateness=LATENESS, num_partitions=PARTITIONS, **options
    )
    assert list(dataset) == list(windows_by_hand(events))
    ours, theirs = race(dataset.collect, lambda: list(windows_by_hand(events)), rounds=5)
    report("sliding windows over 8 partitions, against a plain loop", theirs / ours)


def serve(find):
    """100 handlers, each with 50 requests for keys of which a few are popular."""

    async def run():
        connections, rng = asyncio.Semaphore(10), random.Random(0)

        async def query(keys):
            async with connections:
                await asyncio.sleep(0.002)
            return {key: key for key in keys}

        async def handler(get):
            for _ in range(50):
                key = int(10_000 * rng.random() ** 3)
                assert await get(key) == key

        get = find(query)
        await asyncio.gather(*(handler(get) for _ in range(100)))

    return run


def our_cache(query):
    table = LookupTable(int, object, None)
    return lambda key: table.find_or_load(key, query)


def cache_of_tasks(query):
    tasks = {}

    async def get(key):
        if key not in tasks:
            tasks[key] = asyncio.create_task(query([key]))
        return (await tasks[key])[key]

    return get


def read_through_cache():
    ours, theirs = race(serve(our_cache), serve(cache_of_tasks), rounds=3)
    report("find_or_load over 10 connections, against a dict of tasks", theirs / ours)


if __name__ == "__main__":
    sliding_windows()
    read_through_cache()
