"""Batches of array rows beside numpy by hand, and what it costs to start and to trace."""

import asyncio
import subprocess
import sys
import tempfile
import threading
import zlib
from functools import partial

import numpy as np

from benchmarks.harness import race, report
from benchmarks.workloads import consume, even, inc
from pipeline import Dataset


def exhaust(iterable):
    for _ in iterable:
        pass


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

    async def pipelines(executor):
        dataset = Dataset.range(10).map(inc, executor=executor).filter(even, executor=executor)
        for _ in range(500):
            async with dataset.open() as stream:
                await consume(stream)

    def threads():
        for _ in range(500):
            (thread := threading.Thread()).start()
            thread.join()

    plain, ours, inline, bare = race(
        tasks, lambda: pipelines("auto"), lambda: pipelines("inline"), threads
    )
    report("open, read and close ten elements, in tasks awaited", ours / plain, most=34)
    report('  with executor="inline"', inline / plain, most=34)
    report("  a bare thread, started and joined", bare / plain)


def tracing():
    rng = np.random.default_rng(0)
    blobs = [rng.bytes(size) for size in rng.integers(2_000, 20_000, 500)]

    async def request(blob):
        await asyncio.sleep(len(blob) * 1e-7)
        return blob

    async def at_once(x):
        return x

    async def read(dataset, trace):
        async with dataset.open(trace=trace) as stream:
            await consume(stream)

    requests = Dataset.from_iterable(blobs).map(request, num_parallel_calls=32)
    jobs = {
        "requests, then compression in a thread": requests.map(zlib.compress).batch(32).prefetch(),
        "quick fused calls": Dataset.range(500_000).map(inc).filter(even).batch(256),
        "async calls that do nothing, the worst case": Dataset.range(20_000).map(at_once),
    }
    with tempfile.TemporaryDirectory() as folder:
        for job, dataset in jobs.items():
            off, on = race(partial(read, dataset, None), partial(read, dataset, f"{folder}/trace"))
            report(f"with trace= over without: {job}", on / off)


def importing():
    def fresh(modules):
        return lambda: subprocess.run([sys.executable, "-c", f"import {modules}"], check=True)

    nothing, plain, ours = race(fresh("sys"), fresh("numpy, asyncio"), fresh("pipeline"), rounds=15)
    report(
        "import pipeline, over numpy and asyncio", (ours - nothing) / (plain - nothing), most=1.5
    )


if __name__ == "__main__":
    for job in (rows_of_arrays, start_up, tracing, importing):
        job()
