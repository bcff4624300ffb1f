"""The readers beside plain loops and, if it is installed, beside tf.data.

python -m benchmarks.files [JOB ...]
"""

import asyncio
import csv
import glob
import json
import sys
import tempfile
import tracemalloc
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.harness import race, report
from benchmarks.latency import echo_p99, running
from examples import word_stats
from pipeline import Dataset, Spec, encode_example, parse_example

RNG = np.random.default_rng(0)


def tensorflow():
    if find_spec("tensorflow") is None:
        return None
    import tensorflow

    return tensorflow


def tf_drain(dataset):
    """Iterates with autotuning off, which is tf.data's quicker setting for these jobs."""
    options = tensorflow().data.Options()
    options.autotune.enabled = False
    dataset = dataset.with_options(options)
    return lambda: sum(1 for _ in dataset)


def compare(job, ours, peers):
    """`peers` maps a name to its function and our goal."""
    seconds, *others = race(ours, *[peer for peer, _ in peers.values()], rounds=5)
    for (name, (_, goal)), theirs in zip(peers.items(), others, strict=True):
        report(f"{job} ({seconds:.2f} s), against {name}", theirs / seconds, least=goal)


def text(folder):
    paths = [str(folder / f"{i}.txt") for i in range(32)]
    for path in paths:
        Path(path).write_text("".join(f"{n} {'word ' * (n % 20)}\n" for n in range(30_000)))

    def plain():
        for path in paths:
            with open(path, encoding="utf-8") as file:
                for line in file:
                    line.rstrip("\n")

    peers = {"a plain loop": (plain, 0.4)}
    if tf := tensorflow():
        lines = tf.data.Dataset.from_tensor_slices(paths).interleave(tf.data.TextLineDataset, 8, 16)
        peers["tf.data"] = tf_drain(lines.batch(1024)), 3
    ours = Dataset.from_iterable(paths).parallel_interleave(Dataset.from_text, 8, 16).batch(1024)
    compare("Lines of 32 files, interleaved and batched", ours.drain, peers)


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
    if not (tf := tensorflow()):
        print("The TFRecord jobs need tensorflow-cpu.")
        return
    distinct = [
        {"id": i - 9, "label": i % 10, "vector": RNG.random(16, "float32"), "text": RNG.bytes(72)}
        for i in range(1000)
    ]
    records = list(map(encode_example, distinct)) * 200
    ours = {
        "id": Spec((), "int64"),
        "label": Spec((), "int64"),
        "vector": Spec([16], "float32"),
        "text": Spec((), bytes),
    }
    theirs = {
        name: tf.io.FixedLenFeature(spec.shape, "string" if spec.dtype is bytes else spec.dtype)
        for name, spec in ours.items()
    }

    for name, compression in ("x.gz", "GZIP"), ("x.zlib", "ZLIB"), ("x", ""):
        asyncio.run(Dataset.from_iterable(records).to_tfrecord(path := folder / name))
        tf_batches = tf.data.TFRecordDataset(str(path), compression).batch(256)
        assert np.concatenate([batch.numpy() for batch in tf_batches]).tolist() == records
    tf_parsed = tf_batches.map(lambda batch: tf.io.parse_example(batch, theirs))
    batches = Dataset.from_tfrecord(path).batch(256)
    parsed = batches.map(lambda batch: parse_example(batch, ours))
    for name in ours:
        expected = np.array([row[name] for row in distinct[:256]], object)
        assert (next(iter(tf_parsed))[name].numpy() == expected).all()
        assert (next(iter(parsed))[name] == expected).all()
    print("TensorFlow reads what was written: plain, gzip and zlib.")

    job = f"TFRecords of {len(records[-1])} bytes, batched"
    compare(job, batches.drain, {"tf.data": (tf_drain(tf_batches), 1.3)})
    compare("The same with parse_example", parsed.drain, {"tf.data": (tf_drain(tf_parsed), 0.8)})


def words(folder):
    def plain(parts):
        counts, files = Counter(), Counter()
        for path in glob.glob(word_stats.STANDARD_LIBRARY):
            found = []
            with open(path, encoding="utf-8") as file:
                for part in parts(file):
                    found += word_stats.WORD.findall(part.lower())
            counts.update(found)
            files.update(set(found))
        return counts.most_common(20)

    def ours():
        return word_stats.word_stats([word_stats.STANDARD_LIBRARY])

    peers = {
        "a Counter, line by line": (lambda: plain(iter), 0.8),
        "a Counter, file by file": (lambda: plain(lambda file: [file.read()]), 0.8),
    }
    compare("word_stats", ours, peers)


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
        async with running(dataset.repeat()):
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
    everything = text, tables, jsonl, tfrecord, words, resume, memory, latency
    jobs = {job.__name__: job for job in everything}
    with tempfile.TemporaryDirectory() as scratch:
        for chosen in sys.argv[1:] or jobs:
            jobs[chosen](Path(scratch))
