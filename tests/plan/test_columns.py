"""Batches that are cut from columns are those that rows would give, and so are all errors."""

import asyncio
import csv
import gzip
import io
import os
import random
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from ops.elements import block
from ops.files import blocks
from ops.files.arrow import columns as arrow_columns
from ops.files.csv import blocks as csv_blocks
from ops.operators.columns import nesting
from ops.plan import KEEP_COLUMNS
from pipeline import Dataset
from tests.brokers import Broker
from tests.plan.test_rewrites import without  # noqa: F401 (a fixture)

pytestmark = pytest.mark.filterwarnings("ignore:.*(quotes join|take and skip|is empty):UserWarning")


def spelled(value):
    """Equal only for the same values, of the same types, in the same structure and order."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.flags.writeable, spelled(value.tolist())
    if isinstance(value, dict):
        return [(key, spelled(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return [type(value), *map(spelled, value)]
    return type(value), repr(value)


async def events(stream, most=None):
    found = []
    while len(found) != most:
        try:
            found.append(spelled(await anext(stream)))
        except StopAsyncIteration:
            break
        except (ValueError, TypeError, OSError) as error:
            found.append((repr(error), error.__notes__))
    return found


PICKING = [
    lambda d, n: d.take(n * 9),
    lambda d, n: d.skip(n),
    lambda d, n: d.shard(3, n % 3),
    lambda d, n: d.repeat(2),
    lambda d, n: d.concatenate(d.take(n)),
    lambda d, n: d.shuffle(n + 1, seed=n),
    lambda d, n: d.shuffle(n * 40 + 1, seed=n),
]


async def assert_same_as_rows(rng, rows, without, *, indexed=False):  # noqa: F811
    if indexed and rng.random() < 0.7:
        rows = rows.shuffle(seed=1, block_size=rng.choice([None, 5]))
    for pick in rng.choices(PICKING[:4] + PICKING[4 + indexed :], k=rng.randrange(3)):
        rows = pick(rows, rng.randrange(12))
    options = rng.choice([{}, {}, {"drop_remainder": True}, {"timeout": 1e6}])
    dataset = rows.batch(rng.choice([1, 3, 50]), **options)
    assert "in columns" in dataset.explain().splitlines()[-2]
    with without(KEEP_COLUMNS):
        async with dataset.open(epoch=1) as stream:
            expected = await events(stream)
    async with dataset.open(epoch=1, allow_pickle=True) as stream:
        before = await events(stream, rng.randint(0, len(expected)))
        saved = await stream.snapshot()
        assert before + await events(stream) == expected
    async with dataset.open(restore=saved, allow_pickle=True) as stream:
        assert before + await events(stream) == expected


# For each type, cells that pyarrow and the row parser read alike, and others.
CELLS = {
    int: (["0", "-12", "007", str(2**63 - 1)], ["+5", " 6", "7.0", "0x1F", "1_0", str(2**64), "x"]),
    float: (["1.5", "-2e-3", ".5", "5.", "inf", "NaN", "0.1234567890123456789", "1e999", "-0"],
            ["nan(1)", " 1", "1,5", "1,234.5", "0x1p3", "1d3", "\N{MINUS SIGN}1", "1e"]),
    bool: (["true", "F", "1", "no"], [" Yes ", "2"]),
    date: (["2024-03-05", "5 Mar 2024"], ["05/03/2024"]),
    datetime: (["2024-03-05T07:08Z", "2024-03-05 07:08:09.5"], ["noon"]),
    str: (["a", "é b", 'say "hi"', "a,b;c\td", "two\nlines", "x\r\ny", " NA ", "\ufeffa"],
          ["\r", "\0"]),
}  # fmt: skip
ODD_LINES = [b"", b" ", b",,,", b'""', b"#c", b"1", b'a"b,c', b'"a"b,c', b"\xff,1", b"1,2,3,4,5,6,"]


def random_csv(rng, columns, delimiter):
    odd, lines = rng.choice([0, 0, 0.02, 0.1]), []
    ending = rng.choice(["\n", "\r\n"])
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    for number in range(rng.randrange(2, 60)):
        pools = [CELLS[kind][rng.random() < odd] + ["", "NA"] for kind in columns.values()]
        cells = [rng.choice(pool) for pool in pools] if number else list(columns)
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerow(cells)
        lines.append((text.getvalue()[:-2] + ending).encode())
        if number and rng.random() < odd:
            lines.append(rng.choice(ODD_LINES) + ending.encode())
    return b"".join(lines)[: rng.choice([None, None, -1])]


@pytest.mark.parametrize("seed", range(60))
async def test_csv(tmp_path, monkeypatch, without, seed):  # noqa: F811
    rng = random.Random(seed)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", rng.choice([60, 300, 2000]))
    monkeypatch.setattr(csv_blocks, "_LEAST_BYTES", 1)
    monkeypatch.setattr(csv_blocks, "_SCOUTING_BYTES", 1)
    columns = {f"c{i}": rng.choice(list(CELLS)) for i in range(rng.randint(1, 5))}
    delimiter, paths = rng.choice(",,;\t"), [tmp_path / "a", tmp_path / "b.gz"]
    paths[0].write_bytes(random_csv(rng, columns, delimiter))
    paths[1].write_bytes(gzip.compress(random_csv(rng, columns, delimiter)))
    wanted = dict(rng.sample(list(columns.items()), rng.randint(1, len(columns))))
    options = rng.choice(
        [{}] * 6
        + [{"comment": "#"}, {"decimal": ","}, {"thousands": ","}, {"quoting": False}]
        + [{"na_values": ["0", "1.5"]}, {"max_record_bytes": 70}, {"encoding": "latin-1"}]
    )
    types = rng.choice([wanted, wanted, None])
    rows = Dataset.from_csv(paths, columns=types, delimiter=delimiter, header=True, **options)
    await assert_same_as_rows(rng, rows, without)


async def test_pyarrow_does_parse_regular_csv_and_is_not_needed(tmp_path, monkeypatch):
    (path := tmp_path / "a").write_text("n,text\n" + '7,"a ""b"",\nc"\n,d\n' * 40_000)
    dataset, added = Dataset.from_csv(path, columns={"n": float, "text": str}).batch(9999), []
    add_block = csv_blocks.CsvBlocks.add_block
    monkeypatch.setattr(
        csv_blocks.CsvBlocks, "add_block", lambda s, b: added.append(len(b)) or add_block(s, b)
    )
    quick = await dataset.collect()
    assert sum(added) > 79_900
    monkeypatch.setattr(csv_blocks, "find_spec", lambda name: None)
    np.testing.assert_equal(await dataset.collect(), quick)


VALUES = [
    (pa.int8(), [1, -2]),
    (pa.int64(), [2**62 + 1, 0]),
    (pa.uint64(), [2**63 + 1, 3]),
    (pa.float32(), [0.1, float("nan")]),
    (pa.float64(), [0.5, -0.0]),
    (pa.bool_(), [True, False]),
    (pa.string(), ["", "é"]),
    (pa.binary(), [b"a\0", b""]),
    (pa.dictionary(pa.int8(), pa.string()), ["a", "b"]),
    (pa.date32(), [1, 2] * 20 + [2**30]),
    (pa.timestamp("ns"), [1000, 1]),
    (pa.decimal128(5, 2), [Decimal("1.25")]),
    (pa.list_(pa.int16()), [[1, 2]] * 9 + [[3]]),
    (pa.struct({"x": pa.float64()}), [{"x": 1.5}, {"x": None}]),
    (pa.null(), [None]),
]


def random_table(rng, kinds):
    count, missing = rng.randrange(40), rng.choice([0, 0.1, 0.9])

    def column(kind, values):
        drawn = [None if rng.random() < missing else rng.choice(values) for _ in range(count)]
        return pa.array(drawn, kind)

    return pa.table({name: column(*kind) for name, kind in kinds.items()})


@pytest.mark.parametrize("seed", range(50))
async def test_parquet_and_arrow(tmp_path, monkeypatch, without, seed):  # noqa: F811
    rng = random.Random(seed)
    monkeypatch.setattr(arrow_columns, "_SAMPLE", rng.choice([4, 64]))
    monkeypatch.setattr(block, "_VALUES_AT_A_TIME", rng.choice([20, 2**14]))
    kinds, paths = {name: rng.choice(VALUES) for name in "abc"}, []
    for number in range(3):
        if rng.random() < 0.2:  # This file differs in a type, or has one more column.
            kinds = kinds | {rng.choice("abz"): rng.choice(VALUES)}
        table = random_table(rng, kinds)
        pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=rng.choice([7, 99]))
        pa.feather.write_feather(table, tmp_path / f"{number}.arrow", chunksize=9)
        paths.append(tmp_path / f"{number}.parquet")
    sequential = Dataset.from_parquet(paths)
    rows = [
        Dataset.from_parquet([*paths, tmp_path / "absent", *paths[:1]]),
        Dataset.from_parquet(paths, index=True),
        Dataset.from_arrow([path.with_suffix(".arrow") for path in paths]),
        Dataset.from_arrow(table),
    ][seed % 4]
    if seed % 4 == 1:
        async with sequential.open() as plain, rows.open() as indexed:
            expected = [each[0] if type(each) is tuple else each for each in await events(plain)]
            assert [e[0] if type(e) is tuple else e for e in await events(indexed)] == expected
    await assert_same_as_rows(rng, rows, without, indexed=seed % 4 > 0)


def random_files(rng, folder):
    """Some tables, a few of which differ, are damaged or are absent, and a reader for one."""
    if rng.random() < 0.5:
        columns = {f"c{i}": rng.choice(list(CELLS)) for i in range(rng.randint(1, 3))}
        paths = [folder / f"{number}.csv" for number in range(5)]
        for path in paths[: rng.choice([4, 5])]:
            path.write_bytes(random_csv(rng, columns, ","))
        return paths, lambda path: Dataset.from_csv(path, columns=columns, header=True)
    kinds, arrow = {name: rng.choice(VALUES) for name in "ab"}, rng.random() < 0.3
    paths = [folder / f"{number}.{'arrow' if arrow else 'parquet'}" for number in range(5)]
    for path in paths[: rng.choice([4, 5])]:
        table = random_table(rng, kinds | ({"b": rng.choice(VALUES)} if rng.random() < 0.2 else {}))
        if arrow:
            pa.feather.write_feather(table, path, chunksize=9)
        else:
            pq.write_table(table, path, row_group_size=7)
    return paths, Dataset.from_arrow if arrow else Dataset.from_parquet


@pytest.mark.parametrize("seed", range(30))
async def test_interleaved_tables(tmp_path, monkeypatch, without, seed):  # noqa: F811
    rng = random.Random(seed)
    monkeypatch.setattr(csv_blocks, "_LEAST_BYTES", rng.choice([1, 2**16]))
    monkeypatch.setattr(csv_blocks, "_SCOUTING_BYTES", 1)
    monkeypatch.setattr(nesting, "_LEAST_CAPACITY", rng.choice([4, 2048]))
    paths, read = random_files(rng, tmp_path)
    rng.shuffle(paths)
    # Beside bare tables, there are inner datasets that can only give rows, and calls that fail.
    ways = [read] * 9 + [lambda p: read(p).skip(2), lambda p: [{"a": 1}] * 3, lambda p: int("x")]
    chosen = {path: rng.choice(ways) for path in paths}
    cycle, length = rng.randint(1, 4), rng.choice([1, 1, 3, 50])
    nest = rng.choice(
        [
            Dataset.flat_map,
            lambda names, f: names.interleave(f, cycle, length),
            lambda names, f: names.parallel_interleave(f, cycle, length),
            lambda names, f: names.parallel_interleave(f, cycle, length, buffer_output_elements=5),
        ]
    )
    rows = nest(Dataset.from_iterable(paths), lambda path: chosen[path](path))
    await assert_same_as_rows(rng, rows, without)


@pytest.fixture
def parts(tmp_path):
    """Three files, with the numbers below 9,000."""
    for i in range(3):
        pq.write_table(pa.table({"n": range(i, 9000, 3)}), tmp_path / f"{i}.parquet")
    return Dataset.list_files(tmp_path / "*.parquet")


@pytest.mark.parametrize("sloppy", [False, True])
async def test_interleaved_tables_make_no_rows(parts, monkeypatch, sloppy):
    monkeypatch.delattr(block.Block, "rows")
    monkeypatch.delattr(block.Block, "of_rows")
    rows = parts.parallel_interleave(Dataset.from_parquet, 2, sloppy=sloppy).shuffle(99)
    batches = await rows.batch(100).rebatch(70).unbatch().skip(0).batch(64).collect()
    assert sorted(np.concatenate([batch["n"] for batch in batches])) == list(range(9000))


@pytest.mark.parametrize(("first", "then"), [("auto", "process"), ("process", "auto")])
async def test_interleaved_tables_resume_with_another_executor(parts, first, then):
    def batches(executor):
        return parts.parallel_interleave(Dataset.from_parquet, 3, executor=executor).batch(100)

    async with batches(first).open() as stream:
        found = [await anext(stream)]
        saved = await stream.snapshot()
    async with batches(then).open(restore=saved) as stream:
        found += [batch async for batch in stream]
    assert np.concatenate([batch["n"] for batch in found]).tolist() == list(range(9000))


async def test_the_messages_of_an_inner_source_are_acknowledged_once_they_are_done(virtual_clock):
    broker, done = Broker(range(600), delays=[1]), set()
    names = Dataset.from_iterable(["tail.csv"])
    rows = names.flat_map(lambda _: Dataset.from_source(broker, max_unacked=200))
    dataset = rows.skip(0).shuffle(8, seed=1).batch(3)
    assert "in columns" in dataset.explain()
    async with dataset.open() as stream:
        async for batch in stream:
            await asyncio.sleep(1)
            assert done >= set(broker.acked)
            done.update(batch.tolist())
    assert broker.acked == list(range(600))


def numbered(batch):
    return np.arange(len(batch["a"]))


# What a function makes of a batch. Some give another dtype or structure from batch to batch.
REMAKING = [
    lambda b: b,
    lambda b: b | {"x": numbered(b).astype("float32")[::-1], "y": numbered(b) % 2 == 0},
    lambda b: {"x": numbered(b).astype(["int8", "uint64", "float16"][len(b["a"]) % 3])},
    lambda b: {"x": numbered(b).astype(["U2", "S3", ">i4", "M8[s]", "O"][len(b["a"]) % 5])},
    lambda b: {"x": np.ones((len(b["a"]), 1 + len(b["a"]) % 2))},
    lambda b: {"xy"[len(b["a"]) % 2]: numbered(b)},
    lambda b: {"x": numbered(b)[2:], "y": numbered(b)[: 1 + len(b["a"]) // 2]},
    lambda b: {"x": numbered(b)[3:]},
    lambda b: {"x": numbered(b).tolist(), 1: {"y": b["a"]}},
    lambda b: (b["a"], numbered(b)),
    numbered,
]


@pytest.mark.parametrize("seed", range(35))
async def test_unbatched_tables(tmp_path, without, seed):  # noqa: F811
    rng = random.Random(seed)
    table = random_table(rng, {name: rng.choice(VALUES) for name in "ab"})
    pq.write_table(table, path := tmp_path / "a", row_group_size=17)
    size = rng.choice([1, 4, 7, 30])
    batches = rng.choice(
        [Dataset.from_parquet(path, batch_size=size), Dataset.from_arrow(table).batch(size)]
    )
    batches = rng.choice([batches, batches.rebatch([2, 5, 6, 3, 4])])
    rows = batches.map(REMAKING[seed % len(REMAKING)]).unbatch()
    await assert_same_as_rows(rng, rows, without)


async def test_a_batch_shares_no_memory_with_one_that_was_unbatched():
    cached = Dataset.from_arrow(pa.table({"n": [1, 2], "text": ["a", "b"]})).batch(2).cache()
    [[first], [second]] = await cached.collect(), await cached.unbatch().batch(2).collect()
    [third] = await cached.map(lambda _: first).unbatch().batch(2).collect()
    assert spelled(second) == spelled(third) == spelled(first)
    assert not any(np.shares_memory(first[name], third[name]) for name in first)


@pytest.mark.parametrize("size", [1, 2, 100, 5000, 20_000])
async def test_a_long_shuffle_of_numbers_has_the_order_of_rows(size):
    numbers = Dataset.from_tensor_slices(np.arange(12_000)).shuffle(size, seed=1).batch(999)
    assert "in columns" in numbers.explain()
    expected = await Dataset.range(12_000).shuffle(size, seed=1).collect()
    assert np.concatenate(await numbers.collect()).tolist() == expected


@pytest.mark.parametrize("index", [False, True])
async def test_a_checkpoint_holds_no_rows_that_were_not_asked_for(tmp_path, index):
    pq.write_table(pa.table({"text": ["x" * 1000] * 600}), tmp_path / "a")
    dataset = Dataset.from_parquet(tmp_path / "a", index=index).skip(3).shard(2, 1).batch(8)
    async with dataset.open() as stream:
        await anext(stream)
        assert len(await stream.snapshot()) < 4096


async def test_a_checkpoint_at_any_wait_of_a_shuffle_resumes(monkeypatch):
    monkeypatch.setattr("ops.runtime.slices.SLICE", 2e-5)
    table = pa.table({"n": range(60), "label": ["a", "b"] * 30})
    dataset = Dataset.from_arrow(table).shuffle(9, seed=1).batch(20)
    expected, found, saved = spelled(await dataset.collect()), [], []

    async def read():
        async for batch in stream:
            found.append(batch)

    async with dataset.open(epoch=0) as stream:
        reading = asyncio.create_task(read())
        while not reading.done():
            await asyncio.sleep(0)
            saved.append(await stream.snapshot())
    assert spelled(found) == expected
    for snapshot in set(saved):
        async with dataset.open(restore=snapshot) as stream:
            rest = [batch async for batch in stream]
        assert spelled(found[: 3 - len(rest)] + rest) == expected


async def test_a_timeout_closes_a_batch_of_a_slow_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    dataset = Dataset.from_csv(path, columns={"a": int, "b": str}).batch(9, timeout=0.01)
    with open(path, "r+b", buffering=0) as writer:  # noqa: ASYNC230
        writer.write(b"a,b\n1,x\n2,y\n")
        async with dataset.open() as stream:
            assert (await anext(stream))["a"].tolist() == [1, 2]
            writer.close()


async def test_statistics_count_rows_and_a_cancelled_read_loses_none(tmp_path):
    pq.write_table(pa.table({"n": range(9000)}), tmp_path / "a", row_group_size=500)
    dataset, found = Dataset.from_parquet(tmp_path / "a").skip(1000).shuffle(99).batch(100), []
    async with dataset.open() as stream:
        while len(found) < 8000:
            try:
                async with asyncio.timeout(0):
                    found += (await anext(stream))["n"].tolist()
            except TimeoutError:
                pass
    assert sorted(found) == list(range(1000, 9000))
    assert [stage.elements for stage in stream.stats().stages] == [9000, 8000, 8000, 80]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda d: d.shuffle(9).map(dict).batch(2), "map calls a function on each"),
        (lambda d: d.take(2), "the consumer takes them"),
        (lambda d: d.batch(2, collate=list), "batch collates them in its own way"),
        (lambda d: d.prefetch().batch(2), "prefetch takes them one by one"),
    ],
)
def test_explain_says_where_rows_are_made_and_why(build, reason):
    first, *rest = build(Dataset.from_parquet("a")).explain().splitlines()
    assert first.endswith(f"makes rows, as {reason}]")
    assert not [line for line in rest if "rows" in line or "columns" in line]
    assert "makes rows" not in Dataset.from_arrow(pa.table({"a": [1]})).skip(1).batch(2).explain()
