"""Random sources and random consumers, for the property tests."""

import asyncio

import numpy as np

from pipeline import Dataset
from tests.catalogue import next_event

SHARDING = ("shard", "distribute drop", "distribute pad")


def random_source(rng, count):
    """The ints below `count`, in bursts of random sizes."""
    pauses = [rng.choice([0, 0, 0, 1, 9]) for _ in range(count)]

    async def bursts():
        for x, pause in enumerate(pauses):
            if pause:
                await asyncio.sleep(pause)
            yield x

    return rng.choice(
        [
            Dataset.range(count),
            Dataset.from_tensor_slices(np.arange(count)),
            Dataset.from_generator(bursts, resume="replay"),
            Dataset.from_generator(lambda: iter(range(count)), resume="replay"),
        ]
    )


def may_follow(operator, dataset, earlier):
    """Whether it makes sense to apply `operator` to `dataset`, which the `earlier` ones made.

    Parts of timed batches would differ from run to run, and a shard of one element is empty.
    """
    if operator.name not in (*SHARDING, "split"):
        return True
    timed = any(each.name == "batch timed" for each in earlier)
    return not timed and dataset.cardinality() not in (0, 1)


async def read_erratically(stream, rng, most=None):
    """Read events, with pauses and with reads that time out."""
    events = []
    while len(events) != most:
        if rng.random() < 0.2:
            await asyncio.sleep(rng.choice([0, 3, 50]))
        try:
            async with asyncio.timeout(rng.choice([None, None, 0, 1])):
                event = await next_event(stream)
        except TimeoutError:
            continue
        if event is None:
            break
        events.append(event)
    return events
