"""The pipelines whose checkpoints and seeded results are kept in `stored/`.

`record.py` makes those files. A case never changes once a release has recorded it.
"""

import asyncio
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from pipeline import UNKNOWN, Dataset, LookupTable, Spec, Vocabulary, pad_and_stack
from tests.catalogue import copies, faulty, inc, odd, residue, slowly
from tests.scale.operators import OPERATORS as REMOTE

ARRAYS = {"x": np.arange(1000, 1040), "y": np.arange(80, dtype="float32").reshape(40, 2)}


@dataclass(frozen=True)
class Case:
    build: Callable[[], Dataset]
    positions: tuple[int, ...] = (0, 1, 3)
    """How many elements and errors had been read at each checkpoint."""
    options: dict = field(default_factory=dict)


def plain(value):
    """`value` as text that tells types apart, and does not depend on numpy's version."""
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{value.shape}:{value.tolist()}"
    if isinstance(value, dict):
        return str({key: plain(part) for key, part in value.items()})
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}{[plain(part) for part in value]}"
    return f"{type(value).__name__}:{value}"


async def read(stream, most=None):
    """The next elements and errors, as text."""
    events = []
    while len(events) != most:
        try:
            events.append(plain(await anext(stream)))
        except StopAsyncIteration:
            break
        except Exception as error:
            events.append(plain(error))
    return events


def rows(value=ARRAYS):
    return Dataset.from_tensor_slices(value)


def numbers(count=40):
    return Dataset.range(count)


def ragged():
    return numbers().map(copies).filter(len)


def with_late_elements(on_late):
    times = Dataset.from_iterable([t for n in range(200) for t in (10 * n + 10, 1)])
    return times.window_by_time(10, key=odd, timestamp=float, on_late=on_late)


def frozen_actors(_):
    table = LookupTable.from_arrays([1], [7], -1, frozen=True)
    return table, Vocabulary(["a", "b"], num_oov_buckets=2).sync


def use_actors(table, vocabulary):
    return table.sync.find(1), vocabulary.find("b")


def library_objects(_):
    return Spec([None], "int32"), pad_and_stack


def use_library_objects(spec, collate):
    return spec, collate([[1], [2, 3]])


def count_from(start):
    yield from ([x, x] for x in range(start, start + 20))


def read_ahead(dataset):
    return dataset.prefetch(3)


PICKLED = {"allow_pickle": True}

CASES = {
    "row numbers": Case(lambda: rows().shuffle(12, seed=1).skip(1).repeat(2).batch(4)),
    "row numbers of one array": Case(lambda: rows(ARRAYS["x"]).shuffle(12, seed=1).batch(4)),
    "row numbers, split": Case(lambda: rows().split([0.7, 0.3])[0].shard(2, 1).take(9).batch(2)),
    "row numbers, inner": Case(
        lambda: numbers(3).flat_map(lambda _: rows().shuffle(9, seed=2).batch(16))
    ),
    "rows, timed": Case(lambda: rows().shuffle(12, seed=1).batch(4, timeout=1e6)),
    "rows of one array, timed": Case(
        lambda: rows(ARRAYS["x"]).shuffle(12, seed=1).batch(4, timeout=1e6)
    ),
    "rows of text": Case(lambda: rows(list("abcdefghij")).shuffle(4, seed=1).batch(2)),
    "late elements": Case(lambda: with_late_elements(inc), tuple(range(0, 40, 3))),
    "late elements, awaited": Case(lambda: read_ahead(with_late_elements(slowly(inc)))),
    "late elements, raised": Case(lambda: read_ahead(with_late_elements(None))),
    "frozen actors": Case(
        lambda: read_ahead(numbers(5).map(frozen_actors, executor="thread")).map(
            use_actors, executor="thread"
        ),
        options=PICKLED,
    ),
    "library objects": Case(
        lambda: read_ahead(numbers(5).map(library_objects)).map(use_library_objects),
        options=PICKLED,
    ),
    "long chain": Case(
        lambda: functools.reduce(Dataset.skip, [1] * 70, numbers(99)), options=PICKLED
    ),
    "concatenate, from the left": Case(
        lambda: functools.reduce(Dataset.concatenate, map(numbers, range(1, 6))), (0, 2, 7, 12)
    ),
    "concatenate, from the right": Case(
        lambda: numbers(2).concatenate(numbers(3).concatenate(numbers(4).concatenate(numbers(5)))),
        (0, 1, 3, 7, 12),
    ),
    "concatenate, named": Case(
        lambda: numbers(2).concatenate(numbers(3), name="first").concatenate(numbers(4))
    ),
    "padding": Case(lambda: read_ahead(ragged().padded_batch(2, [5], -1, drop_remainder=True))),
    "padding as collate": Case(lambda: ragged().batch(2, collate=pad_and_stack)),
    "lists": Case(lambda: numbers().batch(3, collate=list)),
    "buckets": Case(
        lambda: ragged().bucket_by_sequence_length(
            len, [2, 9], [2, 3, 1], padding_values=7, pad_to_bucket_boundary=True
        ),
        tuple(range(9)),
    ),
    "groups": Case(
        lambda: (
            numbers()
            .map(faulty)
            .group_by_window(slowly(residue), lambda _, xs: rows(xs), window_size_func=slowly(inc))
            .prefetch(2)
        ),
        tuple(range(0, 40, 4)),
    ),
    "rebatch": Case(lambda: rows().batch(7).rebatch([2, 3])),
    "keyed random_map": Case(
        lambda: (
            numbers()
            .map(faulty)
            .random_map(lambda x, _: slowly(inc)(x), 1, num_parallel_calls=3, key=residue)
        )
    ),
    "generator": Case(
        lambda: read_ahead(
            Dataset.from_generator(
                count_from, args=(5,), output_signature=Spec([2], "int32"), resume="replay"
            )
        )
    ),
    "one value": Case(lambda: Dataset.from_tensors({"a": 1}).repeat(5)),
    "set": Case(lambda: Dataset.from_iterable(set(range(9)))),
    "zip of a dict": Case(lambda: Dataset.zip({"a": numbers(), "b": (rows(), numbers(9))})),
    "unseeded": Case(lambda: numbers().shuffle(9).batch(2).cache().repeat(2), (0, 3, 25)),
    "bounded unique": Case(lambda: numbers().map(residue).unique(max_size=2).enumerate(5)),
    "ignored errors": Case(
        lambda: read_ahead(numbers().map(faulty).ignore_errors(Exception, max_errors=5)), (0, 4, 20)
    ),
    "a later epoch": Case(lambda: numbers().shuffle(9, seed=3), options={"epoch": 4}),
}


def remote_case(name, executor):
    return Case(lambda: REMOTE[name](numbers(30), executor), (2, 9))


REMOTE_CASES = {name: remote_case(name, "process") for name in REMOTE}


TABLES = ["a.csv", "b.csv", "c.csv"]


def write_tables():
    """Make the files of `REWRITE_CASES` in the current folder."""
    for name in TABLES:
        lines = [f"{n},{n / 4 if n % 5 else ''},{name[0]}{n}\n" for n in range(20)]
        Path(name).write_bytes("".join(["n,x,text\n", *lines]).encode())
        os.utime(name, (1e9, 1e9))


def table(paths=TABLES):
    return Dataset.from_csv(paths, columns={"n": int, "x": float, "text": str})


def frame():
    return Dataset.from_arrow(pa.table({"n": range(30), "text": ["a", None, "c"] * 10}))


REWRITE_CASES = {
    "read by position": Case(
        lambda: numbers(99).shuffle(seed=1).shard(2, 1).skip(3).repeat(2), (0, 5, 50)
    ),
    "read by position, in columns": Case(lambda: frame().shuffle(seed=1).skip(2).batch(4)),
    "keep columns": Case(
        lambda: table().skip(1).shuffle(12, seed=1).shard(2, 1).repeat(2).batch(4), (0, 1, 6, 9)
    ),
    "keep columns of row numbers": Case(lambda: rows().shuffle(12, seed=1).batch(4), (1, 8)),
    "make columns by interleaving": Case(
        lambda: Dataset.from_iterable(TABLES).parallel_interleave(table, 2).batch(7), (0, 1, 6)
    ),
    "make columns by unbatching": Case(lambda: table().batch(9).unbatch().shuffle(7, 1).batch(4)),
}


def draw(x, generator):
    return x, int(generator.bit_generator.random_raw())


def shuffled(seed):
    return numbers(30).shuffle(8, seed)


SEEDED = {
    "shuffle": shuffled,
    "shuffle in full": lambda seed: numbers(30).shuffle(UNKNOWN, seed),
    "shuffle once": lambda seed: numbers(30).shuffle(8, seed, False).repeat(2),
    "shuffle twice": lambda seed: shuffled(seed).shuffle(5, seed),
    "shuffle, repeated": lambda seed: shuffled(seed).repeat(2).shuffle(4, seed).repeat(2),
    "shuffle of a shard": lambda seed: numbers().shard(2, 1).shard(3, 2).shuffle(5, seed),
    "shuffle of shards": lambda seed: Dataset.zip(
        numbers().shard(2, 1).concatenate(numbers().shard(4, 3)), numbers().shard(3, 2)
    ).shuffle(5, seed),
    "shuffle after a tap": lambda seed: numbers().tap(lambda d: d.shard(2, 1)).shuffle(5, seed),
    "shuffle of rows": lambda seed: rows().shuffle(9, seed).batch(7),
    "shuffle in flat_map": lambda seed: numbers(6).shard(2, 1).flat_map(lambda _: shuffled(seed)),
    "shuffle in interleave": lambda seed: (
        numbers(6).shard(2, 1).parallel_interleave(lambda _: shuffled(seed), 2)
    ),
    "shuffle in groups": lambda seed: (
        numbers().shard(2, 1).group_by_window(residue, lambda _, xs: rows(xs).shuffle(4, seed), 4)
    ),
    "shuffle in merge": lambda seed: Dataset.merge(shuffled(seed)),
    "shuffle in concatenate": lambda seed: shuffled(seed).concatenate(
        shuffled(seed).concatenate(shuffled(seed))
    ),
    "list_files": lambda seed: (
        Dataset.list_files(
            [asyncio.__file__, asyncio.tasks.__file__, asyncio.queues.__file__], True, seed
        )
        .map(lambda path: path[-8:])
        .repeat(3)
    ),
    "random_map": lambda seed: numbers(9).random_map(draw, seed).repeat(2),
    "random_map of a shard": lambda seed: numbers().map(faulty).shard(3, 1).random_map(draw, seed),
    "sample": lambda seed: Dataset.sample_from_datasets([numbers(9), shuffled(seed)], None, seed),
    "sample anew": lambda seed: Dataset.sample_from_datasets(
        [numbers(9).shard(2, 1), numbers().shard(3, 2), numbers(20)], [1, 0, 3], seed, True, True
    ),
    "split": lambda seed: numbers().split([0.3, 0.7], seed=seed)[1],
    "split by key": lambda seed: numbers().split([0.3, 0.7], key=str, seed=seed)[0],
    "split twice": lambda seed: (
        numbers(99)
        .split([0.7, 0.3], seed=seed)[0]
        .split([0.5, 0.5], key=int, seed=seed)[1]
        .split([0.5, 0.5], seed=seed)[0]
    ),
}
SEEDS_AND_EPOCHS = [(0, 0), (1, 0), (1, 3), (2**70, 1)]
