"""Live sources for tests on virtual time."""

import asyncio

from pipeline import Dataset
from tests.sources import read_on


def arriving(*times, end=None):
    """Gives each of `times` at that time, and ends at `end`."""

    async def feed():
        clock = asyncio.get_running_loop().time
        for time in times:
            await asyncio.sleep(time - clock())
            yield time
        if end is not None:
            await asyncio.sleep(end - clock())

    return Dataset.from_generator(feed)


def taking(seconds):
    """A function that takes `seconds` to give its element back."""

    async def work(element):
        await asyncio.sleep(seconds)
        return element

    return work


def queue_of(items, maxsize=0):
    queue = asyncio.Queue(maxsize)
    for item in items:
        queue.put_nowait(item)
    return queue


def left_in(queue):
    return [queue.get_nowait() for _ in range(queue.qsize())]


async def timed(dataset):
    """Each element, after the time at which it came out."""
    clock = asyncio.get_running_loop().time
    return [(clock(), element) async for element in dataset]


async def outcomes(stream):
    """The elements of an opened stream, with the type of each error in its place."""
    return [type(x) if isinstance(x, Exception) else x for x in await read_on(stream)]
