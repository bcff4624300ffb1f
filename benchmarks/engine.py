"""The engine beside plain Python: cheap steps, fan-in, parallel calls, arrays and start-up."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np

from benchmarks.harness import race, report
from pipeline import Dataset

SOURCES, PAGES, RECORDS, PAGE_SECONDS, AT_ONCE = 256, 10, 50, 0.01, 64
LATENCY_ALONE = SOURCES / AT_ONCE * PAGES * PAGE_SECONDS


def inc(x):
    return x + 1


def even(x):
    return x % 2 == 0


async def yield_once(x):
    await asyncio.sleep(0)
    return x


async def paged(source):
    for page in range(PAGES):
        await asyncio.sleep(PAGE_SECONDS)
        for record in range(RECORDS):
            yield source, page, record


async def consume(dataset):
    """Read as a user would, one element at a time."""
    async for _ in dataset:
        pass


def builtin_batches(count):
    evens = filter(even, map(inc, range(count)))
    while batch := list(islice(evens, 256)):
        yield np.array(batch)


def our_batches(count):
    return Dataset.range(count).map(inc).filter(even).batch(256)


async def bare_workers(count):
    results, inputs = [None] * count, iter(range(count))

    async def work():
        for x in inputs:
            results[x] = await yield_once(x)

    await asyncio.gather(*[work() for _ in range(256)])
    return results


def bare_threads(arrays):
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(np.sort, arrays)


def exhaust(iterable):
    for _ in iterable:
        pass


def cheap_steps():
    plain, ours = race(lambda: exhaust(builtin_batches(10**6)), lambda: consume(our_batches(10**6)))
    report("range.map.filter.batch, against builtins", plain / ours, least=0.5)


def fan_in():
    [ours] = race(lambda: consume(Dataset.range(SOURCES).parallel_interleave(paged, AT_ONCE)))
    report("256 paged sources in order, against their latency", LATENCY_ALONE / ours, least=0.8)


def parallel_calls():
    calls = Dataset.range(10**5).map(yield_once, 256)
    plain, ours = race(lambda: bare_workers(10**5), lambda: consume(calls))
    report("ordered async map, against 256 bare worker tasks", plain / ours, least=0.5)

    arrays = list(np.random.default_rng(0).random((8, 300_000))) * 25
    sorting = Dataset.from_iterable(arrays).map(np.sort, 2)
    plain, ours = race(lambda: exhaust(bare_threads(arrays)), lambda: consume(sorting))
    report("np.sort two at a time, against a bare thread pool", plain / ours, least=0.9)


def rows_of_arrays():
    rng = np.random.default_rng(0)
    images, labels = rng.random((60_000, 784), np.float32), rng.integers(10, size=60_000)
    rows, starts = Dataset.from_tensor_slices((images, labels)), range(0, len(images), 256)

    def sliced():
        exhaust((images[i : i + 256].copy(), labels[i : i + 256].copy()) for i in starts)

    def permuted():
        order = rng.permutation(len(images))
        exhaust((images[order[i : i + 256]], labels[order[i : i + 256]]) for i in starts)

    plain, ours = race(sliced, lambda: consume(rows.batch(256)))
    report("from_tensor_slices.batch, against slicing and copying", plain / ours, least=0.3)
    plain, ours = race(permuted, lambda: consume(rows.shuffle(len(images)).batch(256)))
    report("the same after a full shuffle, against a permutation", plain / ours, least=0.3)


def start_up():
    async def nothing():
        pass

    async def tasks():
        for _ in range(500):
            await asyncio.create_task(nothing())

    async def pipelines():
        for _ in range(500):
            async with dataset.open() as stream:
                await consume(stream)

    dataset = Dataset.range(10).map(inc).filter(even)
    plain, ours = race(tasks, pipelines)
    report("open, read and close ten elements, in tasks awaited", ours / plain, most=20)


if __name__ == "__main__":
    for job in (cheap_steps, fan_in, parallel_calls, rows_of_arrays, start_up):
        job()
