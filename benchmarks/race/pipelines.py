"""Jobs for the engine: cheap steps, parallel calls and fan-in."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice

import grain
import numpy as np
import tensorflow as tf
from aiostream import stream as aio
from spdl.pipeline import PipelineBuilder
from streamable import stream

from benchmarks.race.job import Job, Peer
from benchmarks.race.peers import from_aiostream, from_spdl, plainly, synchronously, tf_settings
from benchmarks.workloads import even, inc
from pipeline import Dataset

PAGES, RECORDS, PAGE_SECONDS, AT_ONCE = 10, 50, 0.01, 64


def with_builtins(size):
    evens = filter(even, map(inc, range(size)))
    while batch := list(islice(evens, 256)):
        yield np.array(batch)


def with_streamable(size):
    return stream(range(size)).map(inc).filter(even).group(256).map(np.array)


def with_aiostream(size):
    evens = aio.filter(aio.smap(aio.range(size), inc), even)
    return from_aiostream(aio.smap(aio.chunks(evens, 256), np.array))


def with_grain(size):
    evens = grain.MapDataset.range(size).map(inc).filter(even)
    return evens.to_iter_dataset(grain.ReadOptions(0, 0)).batch(256, batch_fn=np.array)


async def inc_if_even(x):
    return x if even(x := inc(x)) else None  # SPDL drops None.


def with_spdl(size):
    builder = PipelineBuilder().add_source(range(size)).pipe(inc_if_even)
    return from_spdl(builder.aggregate(256).pipe(np.array))


CHEAP_STEPS = Job(
    "range, map, filter and batch",
    10**6,
    plainly(lambda size: Dataset.range(size).map(inc).filter(even).batch(256)),
    {
        "builtins": Peer([plainly(with_builtins)], goal=0.4),
        "streamable (async)": Peer([plainly(with_streamable)], goal=2, size=200_000),
        "streamable (sync)": Peer([plainly(lambda size: synchronously(with_streamable(size)))]),
        "tf.data": Peer(
            tf_settings(lambda size: tf.data.Dataset.range(size).map(inc).filter(even).batch(256)),
            goal=50,
            size=20_000,
        ),
        "aiostream": Peer([plainly(with_aiostream)], size=10_000),
        "Grain": Peer([plainly(with_grain)], size=10_000),
        "SPDL": Peer([plainly(with_spdl)], size=2000),
    },
)


def inline_steps(size):
    numbers = Dataset.range(size).map(inc, executor="inline")
    return numbers.filter(even, executor="inline").batch(256)


INLINE_STEPS = Job(
    'The same with executor="inline"',
    10**6,
    plainly(inline_steps),
    {"builtins": Peer([plainly(with_builtins)], goal=0.55)},
)


async def yield_once(x):
    await asyncio.sleep(0)
    return x


async def bare_workers(size):
    results, inputs = [None] * size, iter(range(size))

    async def work():
        for x in inputs:
            results[x] = await yield_once(x)

    await asyncio.gather(*[work() for _ in range(256)])
    yield results


def aiostream_calls(size):
    return from_aiostream(aio.amap(aio.range(size), yield_once, task_limit=256))


def spdl_calls(size):
    builder = PipelineBuilder().add_source(range(size))
    return from_spdl(builder.pipe(yield_once, concurrency=256, output_order="input"))


ASYNC_CALLS = Job(
    "Ordered async map, 256 at a time",
    10**5,
    plainly(lambda size: Dataset.range(size).map(yield_once, 256)),
    {
        "bare worker tasks": Peer([plainly(bare_workers)], goal=0.5),
        "streamable": Peer(
            [plainly(lambda size: stream(range(size)).map(yield_once, concurrency=256))],
            goal=2,
            size=20_000,
        ),
        "aiostream": Peer([plainly(aiostream_calls)], size=1000),
        "SPDL": Peer([plainly(spdl_calls)], size=1000),
    },
)


async def paged(source):
    for page in range(PAGES):
        await asyncio.sleep(PAGE_SECONDS)
        start = (source * PAGES + page) * RECORDS
        for record in range(start, start + RECORDS):
            yield record


def latency_alone(size):
    """No work but the waiting: as long as the waves of sources take, by arithmetic."""

    async def wait():
        await asyncio.sleep(-(-size // AT_ONCE) * PAGES * PAGE_SECONDS)
        yield range(size * PAGES * RECORDS)

    return wait


def aiostream_pages(size):
    return from_aiostream(aio.flatmap(aio.range(size), paged, task_limit=AT_ONCE))


def spdl_pages(size):
    return from_spdl(PipelineBuilder().add_source(range(size)).pipe(paged, concurrency=AT_ONCE))


FAN_IN = Job(
    "Fan-in of 256 paged sources, 64 at a time",
    256,
    plainly(lambda size: Dataset.range(size).parallel_interleave(paged, AT_ONCE)),
    {
        "their latency alone": Peer([latency_alone], goal=0.8, ordered=False),
        "streamable": Peer(
            [plainly(lambda size: stream(range(size)).map(paged).flatten(concurrency=AT_ONCE))],
            goal=3,
            size=64,
            ordered=False,
        ),
        "aiostream": Peer([plainly(aiostream_pages)], size=64, ordered=False),
        "SPDL": Peer([plainly(spdl_pages)], size=64, ordered=False),
    },
)


@cache
def arrays(size):
    distinct = np.random.default_rng(0).random((10, 300_000))
    return [distinct[i % 10] for i in range(size)]


def bare_threads(size):
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(np.sort, arrays(size))


def tf_sorts(size):
    def sort(i):
        return tf.numpy_function(
            lambda i: np.sort(arrays(size)[i]), [i], tf.float64, stateful=False
        )

    return tf.data.Dataset.range(size).map(sort, 2)


def grain_sorts(size):
    sorts = grain.MapDataset.source(arrays(size)).map(np.sort)
    return sorts.to_iter_dataset(grain.ReadOptions(2, 8))


def aiostream_sorts(size):
    async def sort(array):
        return await asyncio.to_thread(np.sort, array)

    return from_aiostream(aio.amap(aio.iterate(arrays(size)), sort, task_limit=2))


def spdl_sorts(size):
    builder = PipelineBuilder().add_source(arrays(size))
    return from_spdl(builder.pipe(np.sort, concurrency=2, output_order="input"))


SORTS = Job(
    "np.sort of 300,000 floats, two at a time",
    200,
    plainly(lambda size: Dataset.from_iterable(arrays(size)).map(np.sort, 2)),
    {
        "a bare thread pool": Peer([plainly(bare_threads)], goal=0.9),
        "streamable": Peer(
            [plainly(lambda size: synchronously(stream(arrays(size)).map(np.sort, concurrency=2)))]
        ),
        "tf.data": Peer(tf_settings(tf_sorts)),
        "aiostream": Peer([plainly(aiostream_sorts)]),
        "Grain": Peer([plainly(grain_sorts)]),
        "SPDL": Peer([plainly(spdl_sorts)]),
    },
    values=lambda array: array[::10_000].tolist(),
)

JOBS = [CHEAP_STEPS, INLINE_STEPS, ASYNC_CALLS, FAN_IN, SORTS]
