"""Jobs for files of records: JSON Lines and TFRecord."""

import asyncio
import itertools
import json
import random
import sysconfig
from functools import cache, partial
from pathlib import Path

import grain
import numpy as np
import tensorflow as tf

from benchmarks.race.files import FOLDER, prepared
from benchmarks.race.job import Job, Peer
from benchmarks.race.peers import tf_settings
from pipeline import Dataset, Spec, encode_example, parse_example

AUTHORS = ["Ada Byron", "Zoë Müller", "Пётр Ильин", "山田太郎", "अनन्या शर्मा", "Sam 🐍", None]


def documents():
    """The standard library's modules, cut into pieces of 1 to 37 lines, over and over."""
    draw, numbers = random.Random(0), itertools.count()
    for path in itertools.cycle(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        lines, start = path.read_text("utf-8").splitlines(keepends=True), 0
        while start < len(lines):
            end = start + draw.randint(1, 37)
            yield {
                "id": next(numbers),
                "text": "".join(lines[start:end]),
                "author": draw.choice(AUTHORS),
                "score": draw.random(),
                "source": {"file": path.name, "lines": [start, end]},
            }
            start = end


@cache
def document_file(size):
    with open(path := f"{FOLDER.name}/{size}.jsonl", "w", encoding="utf-8") as file:
        for document in itertools.islice(documents(), size):
            print(json.dumps(document, ensure_ascii=False), file=file)
    return path


def plain_documents(path):
    with open(path, encoding="utf-8") as file:
        for line in file:
            yield json.loads(line)


DOCUMENTS = Job(
    "JSON Lines, documents of 1 to 37 lines",
    50_000,
    prepared(document_file, Dataset.from_jsonl),
    {"a loop of json.loads": Peer([prepared(document_file, plain_documents)], goal=1.5)},
    values=lambda document: [document],
)

FEATURES = {
    "id": Spec((), "int64"),
    "label": Spec((), "int64"),
    "vector": Spec([16], "float32"),
    "text": Spec((), bytes),
}
TF_FEATURES = {
    name: tf.io.FixedLenFeature(spec.shape, "string" if spec.dtype is bytes else spec.dtype)
    for name, spec in FEATURES.items()
}


@cache
def record_file(size, varied=False):
    """Records of 200 bytes, or on average if `varied`, which we write and TensorFlow reads."""
    rng, path = np.random.default_rng(0), f"{FOLDER.name}/{size}-{varied}.tfrecord"
    distinct = [
        {
            "id": int(rng.integers(2 ** rng.integers(1, 28))) if varied else i + 128,
            "label": i % 10,
            "vector": rng.random(16, "float32"),
            "text": rng.bytes(rng.integers(144) if varied else 72),
        }
        for i in range(1000)
    ]
    records = Dataset.from_iterable(list(map(encode_example, distinct))).repeat().take(size)
    asyncio.run(records.to_tfrecord(path))
    return path


def our_records(path):
    return Dataset.from_tfrecord(path).batch(256)


def tf_records(path):
    return tf.data.TFRecordDataset(path).batch(256)


def grain_records(path):
    return grain.experimental.TFRecordIterDataset(path).batch(256, batch_fn=list)


RECORDS = Job(
    "TFRecords of 200 bytes, checksummed and batched",
    200_000,
    prepared(record_file, our_records),
    {
        "tf.data": Peer(tf_settings(lambda size: tf_records(record_file(size))), goal=1.3),
        "Grain, which checks no sums": Peer([prepared(record_file, grain_records)], size=50_000),
    },
    values=list,
)


def parsing_job(name, make_file, goal):
    def ours(path):
        return our_records(path).map(lambda batch: parse_example(batch, FEATURES))

    def theirs(size):
        return tf_records(make_file(size)).map(lambda b: tf.io.parse_example(b, TF_FEATURES))

    return Job(
        name,
        200_000,
        prepared(make_file, ours),
        {"tf.data": Peer(tf_settings(theirs), goal)},
        values=lambda batch: [batch[name].tolist() for name in FEATURES],
    )


PARSED = parsing_job("The same with parse_example on batches", record_file, 0.8)
VARIED = parsing_job(
    "The same, with ids and texts that vary in length", partial(record_file, varied=True), 0.9
)

JOBS = [DOCUMENTS, RECORDS, PARSED, VARIED]
