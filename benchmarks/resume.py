"""Resuming 90% into a shuffled epoch of 10 million, beside Grain and `StatefulDataLoader`.

Run it with `python -m benchmarks.resume`. The clock runs from building the loader to having its
first batch. Grain is raced at several settings.
"""

import statistics
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from time import perf_counter, sleep

import grain
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.harness import report
from benchmarks.loader_jobs import BATCH, decode, write_images
from pipeline import AUTOTUNE, Dataset

LENGTH, DONE = 10_000_000, 9_000_000
GRAIN_SETTINGS = grain.ReadOptions(), grain.ReadOptions(2, BATCH), grain.ReadOptions(0, 0)


class Samples:
    def __init__(self, read: Callable[[int], object]) -> None:
        self._read = read

    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, index: int) -> object:
        return self._read(index)


def our_batches(samples: Samples, calls: int | None) -> Dataset:
    return Dataset.from_indexable(samples, num_parallel_calls=calls).shuffle(seed=0).batch(BATCH)


def our_state() -> bytes:
    """The last stretch reads nothing ahead, or else the state would hold the next batches."""
    batches, state = our_batches(Samples(int), None), None
    for count, read_ahead in (DONE // BATCH - 3000, True), (3000, False):
        with batches.open_sync(restore=state, read_ahead=read_ahead) as stream:
            deque(islice(stream, count), maxlen=0)
            state = stream.snapshot()
    with our_batches(Samples(lambda _: 0), None).open_sync(restore=state) as stream:
        assert not next(stream).any()
    return state


def with_ours(samples: Samples, state: bytes, calls: int | None) -> Iterator[object]:
    with our_batches(samples, calls).open_sync(restore=state) as stream:
        yield from stream


def with_grain(samples: Samples, options: grain.ReadOptions) -> Iterator[object]:
    shuffled = grain.MapDataset.source(samples).shuffle(seed=0)
    with closing(iter(shuffled.to_iter_dataset(options).batch(BATCH))) as batches:
        batches.set_state({"next_index": DONE})  # Reading that far would take minutes.
        yield from batches


def torchdata_state() -> dict:
    """Its state counts samples, so large batches get to the same place sooner."""
    loader = StatefulDataLoader(Samples(int), DONE // 1000, shuffle=True, collate_fn=len)
    deque(islice(loader, 1000), maxlen=0)
    return loader.state_dict()


def with_torchdata(samples: Samples, state: dict) -> Iterator[object]:
    loader = StatefulDataLoader(samples, BATCH, shuffle=True)
    loader.load_state_dict(state)
    yield from loader


def first_batch_seconds(resume: Callable[[], Iterator[object]]) -> float:
    sleep(0.3)  # Grain's threads go on decoding for a while after it has been closed.
    start = perf_counter()
    with closing(resume()) as batches:
        assert len(next(batches)) == BATCH
        return perf_counter() - start


def medians(*contenders: Callable[[], Iterator[object]], rounds: int) -> list[float]:
    times = [list(map(first_batch_seconds, contenders)) for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def main(paths: list[str]) -> None:
    ours, theirs = our_state(), torchdata_state()
    jobs = {
        "JPEGs": (Samples(lambda index: decode(paths[index % len(paths)]).copy()), AUTOTUNE),
        "bare numbers": (Samples(int), None),
    }
    for name, (samples, calls) in jobs.items():
        grains = [partial(with_grain, samples, options) for options in GRAIN_SETTINGS]
        we, *others = medians(partial(with_ours, samples, ours, calls), *grains, rounds=11)
        loader = first_batch_seconds(partial(with_torchdata, samples, theirs))  # It takes seconds.
        report(f"resuming 90% into 10 million {name}, to the first batch", we * 1000, unit="ms")
        report("  against Grain at its defaults", others[0] / we, least=1.0)
        report("  against Grain at its best setting", min(others) / we, least=1.0)
        report("  against StatefulDataLoader", loader / we, least=1.0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(write_images(folder))
