"""Jobs for the actors: finding keys, and dividing rows."""

from functools import cache

import numpy as np
import pandas as pd
import tensorflow as tf

from benchmarks.race.job import Job, Peer
from pipeline import LookupTable, Variable

BATCH = 4096
DEFAULT = np.zeros(3, np.float32)


@cache
def table_data(size):
    """Keys, values, and batches of keys to find, of which a tenth are missing."""
    rng = np.random.default_rng(0)
    keys = rng.integers(1, 2**62, size=size)
    batches = rng.choice(keys, (50, BATCH))
    batches[rng.random(batches.shape) < 0.1] *= -1
    return keys, rng.random((size, 3), np.float32), batches


def queries(size, single):
    batches = table_data(size)[2]
    return batches[0].tolist() if single else list(batches)


def our_table(single=False):
    def prepare(size):
        table, wanted = (
            LookupTable.from_arrays(*table_data(size)[:2], DEFAULT),
            queries(size, single),
        )

        async def run():
            for keys in wanted:
                yield await table.find(keys)

        return run

    return prepare


def tf_table(kind, single=False, **options):
    """Eagerly, and in a tf.function. The keys are tensors already."""

    def setting(wrap):
        def prepare(size):
            table = kind(tf.int64, tf.float32, DEFAULT, **options)
            table.insert(*table_data(size)[:2])
            lookup, wanted = (
                wrap(table.lookup),
                [tf.constant(k, tf.int64) for k in queries(size, single)],
            )
            return lambda: map(lookup, wanted)

        return prepare

    return [setting(lambda lookup: lookup), setting(tf.function)]


def with_pandas(size):
    keys, values, batches = table_data(size)
    index, padded = pd.Index(keys), np.vstack([values, DEFAULT])
    return lambda: (padded.take(index.get_indexer(batch), axis=0) for batch in batches)


def with_dict(size):
    keys, values, batches = table_data(size)
    rows = dict(zip(keys.tolist(), values, strict=True))
    return lambda: (np.array([rows.get(k, DEFAULT) for k in batch.tolist()]) for batch in batches)


MUTABLE, DENSE = tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable

FIND = Job(
    "Find 4,096 of a million int64 keys",
    10**6,
    our_table(),
    {
        "MutableHashTable": Peer(tf_table(MUTABLE), goal=2),
        "DenseHashTable": Peer(tf_table(DENSE, empty_key=0, deleted_key=-1), goal=1.1),
        "pandas": Peer([with_pandas], goal=1.1),
        "a dict": Peer([with_dict], goal=5),
    },
)

FIND_ONE = Job(
    "Find one key",
    10**6,
    our_table(single=True),
    {"MutableHashTable": Peer(tf_table(MUTABLE, single=True), goal=10)},
)


def scatter_job(name, draw):
    """Each run divides its own rows again, and ends by giving a sample of them."""
    updates = np.random.default_rng(0).uniform(0.9999, 1.0001, (BATCH, 64)).astype(np.float32)
    sample = np.arange(1000)

    def start(size):
        return np.ones((size, 64), np.float32), draw(np.random.default_rng(0), size, (20, BATCH))

    def ours(size):
        rows, batches = start(size)
        variable = Variable(rows)

        async def run():
            for indices in batches:
                await variable.scatter_div(indices, updates)
            yield await variable.gather(sample)

        return run

    def with_tensorflow(size):
        rows, batches = start(size)
        variable, batches, divisors = (
            tf.Variable(rows),
            list(tf.constant(batches)),
            tf.constant(updates),
        )

        def run():
            for indices in batches:
                tf.raw_ops.ResourceScatterDiv(
                    resource=variable.handle, indices=indices, updates=divisors
                )
            yield tf.gather(variable, sample)

        return run

    def with_numpy(size):
        rows, batches = start(size)

        def run():
            for indices in batches:
                np.divide.at(rows, indices, updates)
            yield rows[sample]

        return run

    return Job(
        f"scatter_div of 4,096 rows, {name} indices",
        100_000,
        ours,
        {
            "TensorFlow": Peer([with_tensorflow], goal=1.1),
            "np.divide.at": Peer([with_numpy], goal=3),
        },
        # TensorFlow's threads may apply duplicates in another order, which rounds differently.
        tolerance=1e-4,
    )


JOBS = [
    FIND,
    FIND_ONE,
    scatter_job("uniform", lambda rng, size, shape: rng.integers(size, size=shape)),
    scatter_job("Zipf", lambda rng, size, shape: (rng.zipf(1.2, shape) - 1) % size),
]
