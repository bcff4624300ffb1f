"""The readers beside plain loops. The race has the jobs that peers can do too.

python -m benchmarks.files [JOB ...]
"""

import asyncio
import csv
import json
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np

from benchmarks.harness import race, report
from benchmarks.latency import echo_p99, running
from pipeline import Dataset, encode_example


def compare(job, ours, peers):
    """`peers` maps a name to its function and our goal."""
    seconds, *others = race(ours, *[peer for peer, _ in peers.values()], rounds=5)
    for (name, (_, goal)), theirs in zip(peers.items(), others, strict=True):
        report(f"{job} ({seconds:.2f} s), against {name}", theirs / seconds, least=goal)


def rows(count):
    for i in range(count):
        yield {"id": i, "name": f"Item {i}, large", "price": i / 8, "city": "Zürich", "n": i % 7}


def tables(folder):
    with open(path := folder / "rows.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, next(rows(1)))
        writer.writeheader()
        writer.writerows(rows(100_000))
    columns = {"id": int, "name": str, "price": float, "city": str, "n": int}

    def plain():
        with open(path, encoding="utf-8", newline="") as file:
            for _ in csv.DictReader(file):
                pass

    def typed():
        with open(path, encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                {name: kind(row[name]) for name, kind in columns.items()}

    compare("CSV", Dataset.from_csv(path).drain, {"csv.DictReader": (plain, 0.7)})
    ours = Dataset.from_csv(path, columns=columns)
    compare("CSV with types", ours.drain, {"csv.DictReader and conversions": (typed, 0.7)})


def jsonl(folder):
    asyncio.run(Dataset.from_iterable(rows(100_000)).to_jsonl(path := folder / "rows.jsonl"))

    def plain():
        with open(path, encoding="utf-8") as file:
            for line in file:
                json.loads(line)

    compare("JSON Lines", Dataset.from_jsonl(path).drain, {"json.loads": (plain, 0.7)})


def tfrecord(folder):
    import tensorflow as tf

    records = [encode_example({"id": i, "text": "x" * i}) for i in range(1000)]
    for name, compression in ("x.gz", "GZIP"), ("x.zlib", "ZLIB"), ("x", ""):
        asyncio.run(Dataset.from_iterable(records).to_tfrecord(path := folder / name))
        assert list(tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator()) == records
    print("TensorFlow reads the TFRecords that were written: plain, gzip and zlib.")


def resume(folder):
    with open(path := folder / "long.txt", "w") as file:
        for _ in range(101):
            file.write("a line of the usual length\n" * 100_000)

    def resuming(line):
        dataset = Dataset.from_text(path).skip(line - 1)
        with dataset.open_sync() as stream:
            next(stream)
            saved = stream.snapshot()

        async def first():
            async with dataset.open(restore=saved) as stream:
                await anext(stream)

        return first

    early, late = race(resuming(10**4), resuming(10**7), rounds=21)
    job = f"Resuming at line 10,000,000 ({late * 1000:.1f} ms), over line 10,000"
    report(job, late / early, most=2)


def memory(folder):
    def peak(count):
        asyncio.run(Dataset.from_iterable(rows(count)).to_jsonl(path := folder / "memory.gz"))
        tracemalloc.start()
        asyncio.run(Dataset.from_jsonl(path).drain())
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    small, large = peak(50_000), peak(500_000)
    report(f"Peak memory ({large / 1e6:.1f} MB) for a file ten times as large", large / small)


def latency(folder):
    async def added(dataset):
        idle = await echo_p99()
        async with running([dataset.repeat()]):
            return await echo_p99() - idle

    asyncio.run(Dataset.from_iterable(rows(100_000)).to_jsonl(path := folder / "echo.gz"))
    asyncio.run(Dataset.from_jsonl(path).to_parquet(table := folder / "echo.parquet"))
    for read, file in (
        (Dataset.from_text, path),
        (Dataset.from_jsonl, path),
        (Dataset.from_parquet, table),
    ):
        delay = np.median([asyncio.run(added(read(file))) for _ in range(3)])
        report(f"Echo latency added at p99, beside {read.__name__}", delay, most=2, unit=" ms")


if __name__ == "__main__":
    everything = tables, jsonl, resume, memory, latency, tfrecord
    jobs = {job.__name__: job for job in everything}
    with tempfile.TemporaryDirectory() as scratch:
        for chosen in sys.argv[1:] or jobs:
            jobs[chosen](Path(scratch))
