"""Processes beside `ProcessPoolExecutor`, Ray beside Ray Data, and the consumer's cost for a chunk.

Run it with `python -m benchmarks.scale [processes | ray]`, on at least two idle cores. The
times of process pools include starting and ending them. On Ray, both sides' workers are up already.
"""

import asyncio
import json
import logging
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import scale_jobs
from benchmarks.harness import race, report
from examples.local_ray import local_ray
from pipeline import Dataset
from pipeline.distributed import RayExecutor

ELEMENTS = 20_000
FILES, LINES = 12, 40_000


def standard(chunk_size: int) -> None:
    with ProcessPoolExecutor(2) as pool:
        assert (
            len(list(pool.map(scale_jobs.spin, range(ELEMENTS), chunksize=chunk_size))) == ELEMENTS
        )


async def ours(processes: int) -> None:
    dataset = Dataset.range(ELEMENTS).map(scale_jobs.spin, processes, executor="process")
    assert len(await dataset.collect()) == ELEMENTS


def processes() -> None:
    sizes = (64, 512, 2048)
    contenders = [partial(ours, 1), partial(ours, 2), *[partial(standard, n) for n in sizes]]
    one, two, *theirs = race(*contenders, rounds=3)
    report("pure-Python map on two processes", two, unit="s")
    report("  against one process", one / two, least=1.6)
    report(
        "  against ProcessPoolExecutor.map at its best chunk size", min(theirs) / two, least=0.95
    )
    asyncio.run(consumer_cost("process"))


async def consumer_cost(executor: object) -> None:
    """The CPU time of this whole process, for chunks that are known to have one element."""
    name = "processes" if executor == "process" else "Ray"
    async with Dataset.counter().map(scale_jobs.nap, 8, executor=executor).open() as stream:
        for count in (100, 500):  # The first round starts the workers.
            start = time.process_time()
            for _ in range(count):
                await anext(stream)
    seconds = (time.process_time() - start) / count
    report(f"consumer's cost for a chunk, on {name}", seconds * 1e6, unit="us")
    report("  workers that it can keep busy with chunks of 80 ms", 0.08 / seconds, unit="")


def write_files(folder: str) -> list[str]:
    rng = np.random.default_rng(0)
    rows = [{"id": i, "features": rng.random(8).round(4).tolist()} for i in range(LINES)]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    paths = [Path(folder, f"part-{i}.jsonl") for i in range(FILES)]
    for path in paths:
        path.write_text(text)
    return list(map(str, paths))


async def read_with_ours(paths: list[str], cluster: RayExecutor) -> None:
    def read(path: str) -> Dataset:
        return Dataset.from_text(path).batch(1024, collate=list).map(scale_jobs.decode)

    batches = Dataset.from_iterable(paths).parallel_interleave(read, 4, executor=cluster)
    assert sum([len(batch["id"]) async for batch in batches]) == FILES * LINES


def read_with_ray_data(paths: list[str]) -> None:
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    lines = ray.data.read_text(paths)
    batches = lines.map_batches(lambda batch: scale_jobs.decode(batch["text"]), batch_size=1024)
    assert sum(len(batch["id"]) for batch in batches.iter_batches(batch_size=1024)) == FILES * LINES


def on_ray() -> None:
    with tempfile.TemporaryDirectory() as folder, local_ray():
        paths = write_files(folder)
        # They cannot alternate, as each needs both CPUs. Each keeps its workers between rounds.
        start = time.perf_counter()
        cluster = asyncio.run(RayExecutor(num_workers=2).__aenter__())
        report("starting two Ray workers", time.perf_counter() - start, unit="s")
        [we] = race(partial(read_with_ours, paths, cluster), rounds=3)
        asyncio.run(consumer_cost(cluster))
        asyncio.run(cluster.__aexit__())
        [they] = race(partial(read_with_ray_data, paths), rounds=3)
    report("reading and decoding files on two Ray workers", we, unit="s")
    report("  against Ray Data", they / we, least=1.0)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["processes", "ray"]:
        {"processes": processes, "ray": on_ray}[part]()
