"""Jobs that batch the rows of tables: CSV, Parquet and arrays."""

from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import tensorflow as tf

from benchmarks.race.files import prepared
from benchmarks.race.job import Job, Peer
from benchmarks.race.peers import plainly, tf_settings
from benchmarks.tables import COLUMNS, csv_file, parquet_file
from pipeline import Dataset

BATCH = 1024
ARROW_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}


def as_arrays(batch):
    columns = [column.to_numpy(zero_copy_only=False) for column in batch.columns]
    return dict(zip(batch.schema.names, columns, strict=True))


def comparable(batch):
    """The rows, whatever the peer takes for a missing value or for text."""

    def plain(value):
        return value.decode() if isinstance(value, bytes) else None if pd.isna(value) else value

    columns = [map(plain, np.asarray(batch[name]).tolist()) for name in ("id", "price", "comment")]
    return [repr(row) for row in zip(*columns, strict=True)]


def arrow_csv(path):
    types = {name: ARROW_TYPES[kind] for name, kind in COLUMNS.items()}
    parsing = pa.csv.ParseOptions(newlines_in_values=True)
    converting = pa.csv.ConvertOptions(column_types=types)
    for block in pa.csv.open_csv(path, parse_options=parsing, convert_options=converting):
        for start in range(0, len(block), BATCH):
            yield as_arrays(block[start : start + BATCH])


def pandas_csv(path):
    missing = {name: [""] for name, kind in COLUMNS.items() if kind is float}
    options = {"keep_default_na": False, "na_values": missing, "float_precision": "round_trip"}
    with pd.read_csv(path, dtype=COLUMNS, chunksize=BATCH, **options) as chunks:
        for chunk in chunks:
            yield {name: column.to_numpy() for name, column in chunk.items()}


def tf_csv(size):
    defaults = {int: tf.int64, float: tf.constant(np.nan, tf.float64), bool: "", str: ""}
    kinds = [defaults[kind] for kind in COLUMNS.values()]
    rows = tf.data.experimental.CsvDataset(csv_file(size), kinds, header=True)
    return rows.batch(BATCH).map(lambda *columns: dict(zip(COLUMNS, columns, strict=True)))


CSV = Job(
    "CSV of 8 mixed columns, batched",
    400_000,
    prepared(csv_file, lambda path: Dataset.from_csv(path, columns=COLUMNS).batch(BATCH)),
    {
        "pyarrow's streaming reader": Peer([prepared(csv_file, arrow_csv)], goal=0.6),
        "pandas in chunks": Peer([prepared(csv_file, pandas_csv)], goal=1.5, size=100_000),
        "tf.data": Peer(tf_settings(tf_csv), goal=10, size=40_000),
    },
    values=comparable,
)


def arrow_shuffled(path):
    file, rng = pa.parquet.ParquetFile(path), np.random.default_rng(0)
    for number in range(file.num_row_groups):
        group = file.read_row_group(number)
        for batch in group.take(rng.permutation(len(group))).to_batches(BATCH):
            yield as_arrays(batch)


PARQUET = Job(
    "Parquet of the same, shuffled and batched",
    400_000,
    prepared(parquet_file, lambda path: Dataset.from_parquet(path).shuffle(10_000).batch(BATCH)),
    {
        "pyarrow, permuting each row group": Peer(
            [prepared(parquet_file, arrow_shuffled)], goal=0.4, ordered=False
        )
    },
    values=comparable,
)


@cache
def images(size):
    return np.random.default_rng(0).random((size, 784), np.float32), np.arange(size)


def numpy_shuffled(size):
    order = np.random.default_rng(0).permutation(size)
    for start in range(0, size, 256):
        yield tuple(array[order[start : start + 256]] for array in images(size))


ARRAYS = Job(
    "Rows of 784 floats, shuffled and batched",
    60_000,
    plainly(lambda size: Dataset.from_tensor_slices(images(size)).shuffle(size).batch(256)),
    {"numpy by hand": Peer([plainly(numpy_shuffled)], goal=0.7, ordered=False)},
    values=lambda batch: list(zip(batch[0][:, 0].tolist(), batch[1].tolist(), strict=True)),
)

JOBS = [CSV, PARQUET, ARRAYS]
