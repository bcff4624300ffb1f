"""A dataset pickles whenever its functions do. So there is no lambda among the functions here."""

import asyncio
import collections
import copy
import functools
import io
import operator
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from pipeline import AUTOTUNE, Dataset, Spec, encode_example
from tests.catalogue import OPERATORS, copies, generate, inc, odd, residue

Point = collections.namedtuple("Point", "x y")


async def inc_later(x):
    return x + 1


def add(a, b):
    return a + b


def accumulate(state, x):
    return state + x, state + x


def jitter(x, rng):
    return x + rng.random()


def summed(_, window):
    return [sum(window)]


def ignore(*_):
    pass


def shuffled_range(x):
    return Dataset.range(x).shuffle(4, seed=1)


class Doubler:
    def process(self, x):
        return [x, x]

    def twice(self, x):
        return 2 * x


class OnePage:
    """A source that starts again after its end."""

    given = False

    def read(self):
        self.given = not self.given
        return [1, 2] if self.given else None


SOURCES = {
    "from_source": lambda: Dataset.from_source(OnePage()),
    "range": lambda: Dataset.range(2, 20, 3),
    "counter": lambda: Dataset.counter(5, 2).take(4),
    "from_tensors": lambda: Dataset.from_tensors({"x": np.arange(3)}),
    "from_tensor_slices": lambda: Dataset.from_tensor_slices(Point(np.eye(3), ["a", "b", "c"])),
    "from_tensor_slices batched": lambda: Dataset.from_tensor_slices(np.eye(5)).shuffle(3).batch(2),
    "from_iterable": lambda: Dataset.from_iterable({"a": 1, "b": 2}),
    "from_iterable dataset": lambda: Dataset.from_iterable(shuffled_range(9)),
    "from_generator": lambda: Dataset.from_generator(
        generate, args=(3,), output_signature=Spec((), "float32"), resume="replay"
    ),
}

APPLIED = {
    "map": lambda d: d.map(inc).map(np.negative).map(Doubler().twice),
    "map partial": lambda d: d.map(functools.partial(add, 2)).map(str).map(operator.itemgetter(0)),
    "map unpacking": lambda d: d.enumerate().map(add),
    "map async": lambda d: d.map(inc_later, AUTOTUNE),
    "map keyed": lambda d: d.map(inc, 2, key=residue, executor="thread"),
    "map retried": lambda d: d.map(inc_later, timeout=60, retries=2, retry_on=(OSError, KeyError)),
    "map retried if": lambda d: d.map(inc, retries=2, retry_on=callable),
    "map on_error": lambda d: d.map(functools.partial(divmod, 9), on_error=ignore),
    "map_batch": lambda d: d.map_batch(sorted, 5, wait=60, split_on=KeyError),
    "filter": lambda d: d.filter(odd),
    "random_map": lambda d: d.random_map(jitter, num_parallel_calls=2, key=residue),
    "scan": lambda d: d.scan(0, accumulate),
    "transform": lambda d: d.transform(Doubler),
    "take_while": lambda d: d.take_while(functools.partial(operator.gt, 7)),
    "unique": lambda d: d.unique(max_size=3).unique(key=residue),
    "ensure_spec": lambda d: d.ensure_spec(Spec((), "int64")),
    "flat_map": lambda d: d.flat_map(shuffled_range),
    "flat_map of a source": lambda d: d.flat_map(Dataset.range),
    "interleave": lambda d: d.interleave(generate, 2, 2, 2),
    "parallel_interleave": lambda d: d.parallel_interleave(shuffled_range, 2),
    "take": lambda d: d.take(5),
    "skip": lambda d: d.skip(5),
    "repeat": lambda d: d.repeat().take(30),
    "shard": lambda d: d.shard(2, 1).shuffle(4, seed=1),
    "distribute": lambda d: d.shuffle(seed=1).distribute(5, 4, remainder="pad"),
    "enumerate": lambda d: d.enumerate(3),
    "batch": lambda d: d.batch(5),
    "batch collated": lambda d: d.batch(2, timeout=60, collate=list).batch(2, collate=tuple),
    "padded_batch": lambda d: d.map(inc).map(np.arange).padded_batch(2, [20], -1),
    "bucket_by_sequence_length": lambda d: d.map(np.arange).bucket_by_sequence_length(
        len, [4, 20], [2, 3, 1], padded_shapes=[None], pad_to_bucket_boundary=True
    ),
    "pack": lambda d: d.map(np.arange).pack(16, mode="first_fit"),
    "batch_by_cost": lambda d: d.map(np.arange).batch_by_cost(16),
    "unbatch": lambda d: d.map(copies).unbatch(),
    "rebatch": lambda d: d.batch(5).rebatch([2, 3]),
    "window": lambda d: d.window(3, 2),
    "group_by_window": lambda d: d.group_by_window(residue, summed, 2),
    "group_by_window sized": lambda d: d.group_by_window(residue, summed, window_size_func=inc),
    "window_by_time": lambda d: d.window_by_time(4, key=odd, timestamp=float, on_late=ignore),
    "zip": lambda d: Dataset.zip({"a": d, "b": Point(d.shuffle(4), d)}),
    "concatenate": lambda d: d.concatenate(d).concatenate(d.concatenate(d)),
    "merge": lambda d: Dataset.merge(d, d).batch(99, collate=sorted),
    "sample_from_datasets": lambda d: Dataset.sample_from_datasets([d, d.map(str)], [1, 2]),
    "choose_from_datasets": lambda d: Dataset.choose_from_datasets([d, d], d.map(odd)),
    "shuffle": lambda d: d.shuffle(9),
    "split": lambda d: d.split([0.2, 0.8])[1].split([0.8, 0.2], key=str)[0],
    "prefetch": lambda d: d.prefetch(),
    "cache": lambda d: d.shuffle(9).cache(),
    "ignore_errors": lambda d: d.map(functools.partial(divmod, 9)).ignore_errors(on_error=ignore),
    "throttle": lambda d: d.throttle(1000),
    "tap": lambda d: d.tap(lambda branch: branch.map(inc).batch(2)),
    "progress": lambda d: d.progress("rows"),
    "apply": lambda d: d.apply(lambda same: same),
}

READERS = {
    "list_files": lambda f: Dataset.list_files(f / "*", shuffle=True),
    "from_text": lambda f: Dataset.from_text([f / "a.csv", f / "a.jsonl.gz"]),
    "from_text remote": lambda f: Dataset.from_text((f / "a.csv").as_uri()),
    "from_jsonl": lambda f: Dataset.list_files(f / "*.gz").flat_map(Dataset.from_jsonl),
    "from_arrow": lambda f: Dataset.from_arrow(pa.table({"x": [1, 2]})).shuffle(seed=1),
    "from_parquet indexed": lambda f: Dataset.from_parquet(f / "a.parquet", index=True).batch(2),
    "from_text indexed": lambda f: Dataset.from_text(f / "a.csv", index=f.parent / "index"),
    "from_json": lambda f: Dataset.from_json(f / "a.json"),
    "from_indexable": lambda f: Dataset.from_indexable(list("abcdef")).shuffle(seed=1).skip(1),
    "from_csv": lambda f: Dataset.from_csv(f / "a.csv"),
    "from_csv converted": lambda f: Dataset.from_csv(f / "a.csv", columns={"x": int, "y": Path}),
    "from_tfrecord": lambda f: Dataset.from_tfrecord(f / "a.tfrecord"),
    "from_fixed_length": lambda f: Dataset.from_fixed_length(f / "a.csv", 4, header_bytes=4),
    "from_parquet": lambda f: Dataset.from_parquet(f / "a.parquet", columns=["x"], batch_size=2),
    "from_webdataset": lambda f: Dataset.from_webdataset(f / "a.tar"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "a.csv").write_text("x,y\n1,a\n2,b\n")
    (folder / "a.json").write_text("[1, 2]")
    with tarfile.open(folder / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("cat.jpg"), io.BytesIO())
    rows = Dataset.from_tensor_slices({"x": [1, 2, 3]})
    asyncio.run(rows.to_jsonl(folder / "a.jsonl.gz"))
    asyncio.run(rows.to_parquet(folder / "a.parquet"))
    asyncio.run(rows.map(encode_example).to_tfrecord(folder / "a.tfrecord"))
    return folder


def build(name, folder):
    if name in APPLIED:
        return APPLIED[name](Dataset.range(12))
    return SOURCES[name]() if name in SOURCES else READERS[name](folder)


NAMES = [*SOURCES, *APPLIED, *READERS]


def pickled(dataset):
    return pickle.loads(pickle.dumps(dataset))


every_copier = pytest.mark.parametrize("copier", [pickled, copy.deepcopy])


def test_no_source_or_operator_is_left_out():
    methods = {name for name in dir(Dataset) if name.startswith("from_")} - {"from_queue"}
    methods |= {each.name.split()[0] for each in OPERATORS}
    assert methods <= {name.split()[0] for name in NAMES}


@every_copier
@pytest.mark.parametrize("name", NAMES)
async def test_a_copy_gives_the_same_before_and_after_a_run(name, copier, folder):
    dataset = build(name, folder)
    for _ in range(2):
        other = copier(dataset)
        expected = await dataset.collect()
        assert expected
        assert repr(await other.collect()) == repr(expected)
        assert other.cardinality() == dataset.cardinality()
        assert other.element_spec == dataset.element_spec
        dataset.explain()


def test_copies_give_the_same_in_another_process(folder):
    datasets = {name: build(name, folder) for name in NAMES}
    program = (
        "import pickle, sys; datasets = pickle.load(sys.stdin.buffer);"
        "pickle.dump({name: repr(list(d)) for name, d in datasets.items()}, sys.stdout.buffer)"
    )
    output = subprocess.check_output(
        [sys.executable, "-W", "error", "-c", program],
        input=pickle.dumps(datasets),
        cwd=Path(__file__).parents[2],
        timeout=60,
    )
    assert pickle.loads(output) == {name: repr(list(d)) for name, d in datasets.items()}


@every_copier
async def test_a_dataset_can_be_copied_while_it_runs_and_the_copy_resumes_it(copier):
    dataset = Dataset.range(30).shuffle(9).map(inc, 2).cache().flat_map(shuffled_range).prefetch(2)
    async with dataset.open() as stream:
        await anext(stream)
        other, saved = copier(dataset), await stream.snapshot()
        rest = [x async for x in stream]
    async with other.open(restore=saved) as stream:
        assert [x async for x in stream] == rest


@every_copier
async def test_a_copy_counts_its_epochs_apart(copier):
    dataset = shuffled_range(30)
    other = copier(dataset)
    epochs = [await other.collect() for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert [await dataset.collect() for _ in range(2)] == epochs


@every_copier
async def test_the_copy_of_a_twin_is_in_the_same_epoch(copier):
    parent = shuffled_range(30)
    await parent.map(inc).drain()
    twin = parent.map(inc)
    assert await copier(twin).collect() == await twin.collect()


@every_copier
async def test_a_copy_can_be_built_on(copier):
    rows = copier(Dataset.from_tensor_slices(np.arange(6)).skip(2))
    assert [batch.tolist() for batch in await rows.batch(2).collect()] == [[2, 3], [4, 5]]
    assert "by index" in rows.batch(2).explain()
    with pytest.raises(ValueError, match="unseeded"):
        copier(Dataset.range(9).shuffle(9)).shard(2, 0)


@every_copier
async def test_a_copy_reads_the_same_file_cache(copier, tmp_path):
    dataset = Dataset.range(9).random_map(jitter).cache(tmp_path / "cache")
    expected = await dataset.collect()
    assert await copier(dataset).collect() == expected


@every_copier
async def test_a_copy_of_a_queue_ends_at_its_sentinel(copier):
    queue = asyncio.Queue()
    for item in (1, 2, None):
        queue.put_nowait(item)
    assert await copier(Dataset.from_queue(queue, sentinel=None)).collect() == [1, 2]


@every_copier
async def test_a_copy_of_a_used_iterator_says_so_too(copier):
    dataset = Dataset.from_iterable(iter([1, 2]))
    assert await copier(dataset).collect() == await dataset.collect() == [1, 2]
    with pytest.raises(RuntimeError, match="used up"):
        await copier(dataset).collect()


async def test_a_dataset_with_a_process_executor_pickles_after_a_run():
    dataset = pickled(Dataset.range(4).flat_map(Dataset.range, executor="process"))
    assert await dataset.collect() == [0, 0, 1, 0, 1, 2]
    assert pickled(dataset).explain() == dataset.explain()


def test_data_that_is_used_twice_is_pickled_once():
    rows = Dataset.from_tensor_slices(np.zeros(100_000, np.uint8))
    assert len(pickle.dumps(Dataset.zip(rows.batch(2), rows.shuffle(9)))) < 110_000


async def test_only_a_function_that_does_not_pickle_is_in_the_way():
    dataset = Dataset.range(3).map(lambda x: -x)
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        pickle.dumps(dataset)
    assert await copy.deepcopy(dataset).collect() == [0, -1, -2]


def test_an_operator_is_a_frozen_dataclass_even_where_it_was_first_unpickled():
    program = (
        "import dataclasses, pickle, sys\n"
        "op = pickle.load(sys.stdin.buffer)._op\n"
        "print([field.name for field in dataclasses.fields(op)][-2:])\n"
        "op.index = 0\n"
    )
    data = pickle.dumps(Dataset.range(9).shard(2, 1))
    child = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True)

    assert child.stdout.strip() == b"['num_shards', 'index']"
    assert b"FrozenInstanceError" in child.stderr
