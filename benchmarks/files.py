"""The readers beside plain loops. The race has the jobs that peers can do too.

python -m benchmarks.files [JOB ...]
"""

import asyncio
import csv
import gzip
import json
import sys
import tempfile
import tracemalloc
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.harness import race, report
from benchmarks.latency import added_latencies
from benchmarks.tables import COLUMNS, csv_file, parquet_file
from pipeline import Dataset, Spec, encode_example, parse_example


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

    small, large = peak(30_000), peak(300_000)
    report(f"Peak memory ({large / 1e6:.1f} MB) for a file ten times as large", large / small)


def latency(folder):
    asyncio.run(Dataset.from_iterable(rows(100_000)).to_jsonl(path := folder / "echo.gz"))
    asyncio.run(Dataset.from_jsonl(path).to_parquet(table := folder / "echo.parquet"))
    lines = Dataset.from_jsonl(path)
    asyncio.run(lines.to_jsonl(plain := folder / "echo.jsonl"))
    asyncio.run(lines.take(20_000).to_jsonl(folder / "small/{shard}", rows_per_file=40))
    asyncio.run(lines.map(encode_example).to_tfrecord(records := folder / "echo.tfrecord"))
    features = {"id": Spec((), "int64"), "name": Spec((), bytes), "price": Spec((), "float32")}
    images = np.zeros((20_000, 784), np.float32)
    loads = {
        "from_text": Dataset.from_text(path),
        "from_jsonl": lines,
        "from_parquet": Dataset.from_parquet(table),
        "batches of CSV": Dataset.from_csv(csv_file(100_000), columns=COLUMNS).batch(1024),
        "batches of Parquet": Dataset.from_parquet(parquet_file(100_000))
        .shuffle(10_000)
        .batch(1024),
        "batches of arrays": Dataset.from_tensor_slices(images).shuffle(20_000).batch(256),
        "parse_example": Dataset.from_tfrecord(records)
        .batch(256)
        .map(lambda batch: parse_example(batch, features)),
        "small files": Dataset.list_files(folder / "small/*").parallel_interleave(
            Dataset.from_text, 8
        ),
        "an index": Dataset.from_jsonl(plain, index=folder / "index").shuffle(),
    }
    endless = {name: [dataset.repeat()] for name, dataset in loads.items()}
    for name, delay in asyncio.run(added_latencies(endless)).items():
        report(f"Echo latency added at p99, beside {name}", delay, most=2, unit=" ms")


def members(folder):
    lines = [f"{json.dumps(row)}\n".encode() for row in rows(50_000)]
    (path := folder / "members.gz").write_bytes(b"".join(map(gzip.compress, lines)))

    def plain():
        with gzip.open(path, "rt", encoding="utf-8") as file:
            for _ in file:
                pass

    compare(
        "Gzip with a member for each line",
        Dataset.from_text(path).drain,
        {"gzip.open": (plain, 0.5)},
    )


def random_access(folder):
    trillion = Dataset.range(10**12).shuffle(seed=1).shard(8, 3).skip(10**11)
    with trillion.open_sync() as stream:
        list(islice(stream, 10_000))
        saved = stream.snapshot()

    async def resume():
        async with trillion.open(restore=saved) as stream:
            await anext(stream)

    [seconds] = race(resume, rounds=21)
    report(f"Resuming a shuffled trillion, from {len(saved)} bytes", 1000 * seconds, unit=" ms")

    asyncio.run(Dataset.from_iterable(rows(100_000)).to_jsonl(path := folder / "indexed.jsonl"))
    lines = path.read_bytes().splitlines(keepends=True)
    offsets = np.cumsum([0, *map(len, lines)])[:-1]

    def plain():
        with open(path, "rb") as file:
            for offset in np.random.default_rng(0).permutation(offsets).tolist():
                file.seek(offset)
                json.loads(file.readline())

    shuffled = Dataset.from_jsonl(path, index=folder / "index").shuffle()
    compare("JSON Lines in a full shuffle", shuffled.drain, {"seeking by hand": (plain, None)})


if __name__ == "__main__":
    everything = tables, jsonl, members, random_access, resume, memory, latency, tfrecord
    jobs = {job.__name__: job for job in everything}
    with tempfile.TemporaryDirectory() as scratch:
        for chosen in sys.argv[1:] or jobs:
            jobs[chosen](Path(scratch))
