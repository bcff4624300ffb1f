"""Tables, vocabularies and variables beside dicts, numpy and pandas.

Run it as `python -m benchmarks.actors`. The line for pandas needs that installed.
"""

import importlib.util

import numpy as np

from benchmarks.harness import race, report
from pipeline import LookupTable, Variable, Vocabulary

BATCH = 4096


def find(rng: np.random.Generator) -> None:
    keys = rng.integers(2**62, size=1_000_000)
    values = rng.random((len(keys), 3), np.float32)
    default = np.zeros(3, np.float32)
    batches = rng.choice(keys, (100, BATCH))
    batches[rng.random(batches.shape) < 0.1] *= -1
    table = LookupTable.from_arrays(keys, values, default)
    plain = dict(zip(keys.tolist(), values, strict=True))

    async def ours():
        return [await table.find(batch) for batch in batches]

    def with_dict():
        return [np.array([plain.get(key, default) for key in batch.tolist()]) for batch in batches]

    assert (table.sync.find(batches) == with_dict()).all()
    mine, theirs = race(ours, with_dict, rounds=3)
    report("find 4,096 of a million int64 keys, against a dict", theirs / mine, least=5)

    if importlib.util.find_spec("pandas"):
        import pandas as pd

        index, padded = pd.Index(keys), np.vstack([values, default])

        def with_pandas():
            return [padded.take(index.get_indexer(batch), axis=0) for batch in batches]

        assert (table.sync.find(batches) == with_pandas()).all()
        mine, theirs = race(ours, with_pandas, rounds=15)
        report("  against pandas' get_indexer and take", theirs / mine, least=1.1)
    report("  for each key", mine / batches.size * 1e9, unit=" ns")

    singles = batches[:5].ravel().tolist()

    async def one_by_one():
        for key in singles:
            await table.find(key)

    report("find one key", race(one_by_one)[0] / len(singles) * 1e6, unit=" us")


def scatter_div(rng: np.random.Generator, name: str, batches: np.ndarray) -> None:
    plain = np.ones((100_000, 64), np.float32)
    variable = Variable(plain)
    updates = rng.uniform(0.999, 1.001, (BATCH, 64)).astype(np.float32)

    async def ours():
        for indices in batches:
            await variable.scatter_div(indices, updates)

    def with_numpy():
        for indices in batches:
            np.divide.at(plain, indices, updates)

    mine, theirs = race(ours, with_numpy)
    assert (variable.sync.read() == plain).all()
    report(
        f"scatter_div of 4,096 rows, {name} indices, against np.divide.at", theirs / mine, least=3
    )
    report("  for each row", mine / batches.size * 1e9, unit=" ns")


def add_words(rng: np.random.Generator, size: int) -> None:
    text = " ".join(f"word{n}" for n in rng.zipf(1.3, 400_000)).split()
    lists = [text[start : start + size] for start in range(0, len(text), size)]

    async def ours():
        vocab = Vocabulary()
        return [await vocab.add(words) for words in lists]

    def with_dict():
        ids = {}
        return [np.array([ids.setdefault(word, len(ids)) for word in words]) for words in lists]

    mine, theirs = race(ours, with_dict, rounds=5)
    report(f"Vocabulary.add of {size:,} words a call, against a dict", theirs / mine)


def main() -> None:
    rng = np.random.default_rng(0)
    find(rng)
    scatter_div(rng, "uniform", rng.integers(100_000, size=(20, BATCH)))
    scatter_div(rng, "Zipf", rng.zipf(1.2, (20, BATCH)) % 100_000)
    for size in (10, 1000, 50_000):
        add_words(rng, size)


if __name__ == "__main__":
    main()
