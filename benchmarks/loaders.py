"""Loading JPEGs of varied sizes in batches of 32, beside PyTorch's DataLoader, Grain and SPDL.

Run it with `python -m benchmarks.loaders [processes | threads]`, on two idle cores. Each peer is
raced at several settings, and its best counts. Workers are up before the clock starts.
"""

import statistics
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from time import perf_counter

import numpy as np

from benchmarks.harness import race, report
from benchmarks.loader_jobs import BATCH, EPOCH, Images, decode, write_images
from pipeline import AUTOTUNE, Dataset
from pipeline.distributed import ProcessExecutor

THREADS = (2, 4)


def read(batches: Iterable[np.ndarray], count: int = EPOCH) -> None:
    assert sum(len(batch) for batch in batches) == count


def first_batch_seconds(batches: Iterable[np.ndarray]) -> float:
    start, epoch = perf_counter(), iter(batches)
    next(epoch)
    seconds = perf_counter() - start
    deque(epoch, maxlen=0)
    return seconds


def processes(paths: list[str]) -> None:
    from torch.utils.data import DataLoader

    def theirs(paths: list[str]) -> DataLoader:
        return DataLoader(Images(paths), BATCH, num_workers=2, persistent_workers=True)

    def ours(paths: list[str]) -> Dataset:
        images = Dataset.from_indexable(Images(paths), num_parallel_calls=2, executor=workers)
        return images.batch(BATCH)

    with ProcessExecutor(2) as workers:
        we, they = race(partial(read, ours(paths)), partial(read, theirs(paths)), rounds=9)
        report("a transform that holds the GIL, on two processes", EPOCH / we, unit="/s")
        report("  against DataLoader with persistent workers", they / we, least=1.1)

        short = ours(paths[: 4 * BATCH]), theirs(paths[: 4 * BATCH])
        rounds = [list(map(first_batch_seconds, short)) for _ in range(6)]
        we, they = map(statistics.median, zip(*rounds[1:], strict=True))
        report("from the start of a later epoch to its first batch", we * 1000, unit="ms")
        report("  against that DataLoader", they / we, least=1.0)


def with_pool(paths: list[str], threads: int) -> Iterator[np.ndarray]:
    with ThreadPoolExecutor(threads) as pool:
        images = pool.map(decode, paths)
        while group := list(islice(images, BATCH)):
            yield np.stack(group)


def with_grain(paths: list[str], threads: int) -> Iterable[np.ndarray]:
    import grain

    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=4 * BATCH)
    return grain.MapDataset.source(paths).map(decode).to_iter_dataset(options).batch(BATCH)


def with_spdl(paths: list[str], threads: int) -> Iterator[np.ndarray]:
    from spdl.pipeline import PipelineBuilder

    images = PipelineBuilder().add_source(paths)
    images = images.pipe(decode, concurrency=threads, output_order="input")
    pipeline = images.aggregate(BATCH).pipe(np.stack).add_sink(4).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline


def threads(paths: list[str]) -> None:
    paths = paths[: EPOCH // 2]  # There are seven contenders.

    def run(peer, threads: int) -> None:
        read(peer(paths, threads), len(paths))

    peers = {
        "a bare thread pool": (with_pool, 0.95),
        "Grain": (with_grain, 1.05),
        "SPDL": (with_spdl, 1.1),
    }
    ours = Dataset.from_tensor_slices(paths).map(decode, AUTOTUNE).batch(BATCH)
    others = [partial(run, peer, count) for peer, _ in peers.values() for count in THREADS]
    we, *theirs = race(partial(read, ours, len(paths)), *others, rounds=21)
    report("decoding and resizing with Pillow, on threads, AUTOTUNE", len(paths) / we, unit="/s")
    times = iter(theirs)
    for name, (_, goal) in peers.items():
        report(f"  against {name}", min(islice(times, len(THREADS))) / we, least=goal)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        paths = write_images(folder)
        for part in sys.argv[1:] or ["processes", "threads"]:
            {"processes": processes, "threads": threads}[part](paths)
