"""Every rewrite gives what the plan without it gives."""

import collections
import contextlib
import random
import re
from pathlib import Path

import numpy as np
import pytest

from ops.plan.compiler import (
    FLATTEN_CONCATENATIONS,
    FUSE_STEPS,
    GATHER_ROWS,
    KEEP_COLUMNS,
    MAKE_COLUMNS,
    READ_BY_POSITION,
    RELAY_LONG_CHAINS,
    REWRITES,
)
from pipeline import Dataset, Spec
from tests.catalogue import copies, faulty, inc, odd, residue, slowly, total
from tests.reference import BadElement

Pair = collections.namedtuple("Pair", "left right")

pytestmark = pytest.mark.usefixtures("virtual_clock")


def applied(rng, choices, count, dataset):
    for apply in rng.choices(choices, k=count):
        dataset = apply(dataset)
    return dataset


def fragile_residue(x):
    return faulty(x) % 3


def stops(x):
    if x % 11 == 5:
        raise StopIteration
    return x


def summed(_, window):
    return [sum(window)]


STEPS = [
    lambda d: d.map(inc),
    lambda d: d.map(faulty),
    lambda d: d.map(stops),
    lambda d: d.map(np.int32),
    lambda d: d.map(inc, executor="thread").map(faulty, executor="thread"),
    lambda d: d.map(faulty, executor="inline").filter(residue, executor="inline"),
    lambda d: d.map(lambda x: slowly(inc)(x) if x % 3 else x),
    lambda d: d.map(lambda x: (x, 1)).map(lambda x, y: x + y),
    lambda d: d.filter(fragile_residue),
    lambda d: d.take_while(lambda x: x != 33),
    lambda d: d.unique(key=lambda x: x // 2),
    lambda d: d.map(int, executor="inline").unique(),
    lambda d: d.map(int, executor="inline").ensure_spec(Spec((), "int64")),
    lambda d: d.scan(0, lambda state, x: (state + 1, faulty(state + x))),
    lambda d: d.split([0.8, 0.2], key=int)[0],
    lambda d: d.random_map(lambda x, rng: x + int(rng.integers(3)), 1),
    lambda d: d.map(slowly(inc), 2, key=fragile_residue),
    lambda d: d.group_by_window(fragile_residue, summed, window_size_func=inc),
    lambda d: d.bucket_by_sequence_length(fragile_residue, [1], [2, 3]).map(total),
    lambda d: d.window_by_time(4, key=odd, timestamp=faulty).map(lambda w: sum(w[2])),
]


def fusable(rng):
    dataset = applied(rng, STEPS, rng.randrange(4), Dataset.range(40))
    return applied(rng, STEPS, rng.randrange(1, 4), dataset.map(inc).map(faulty))


DTYPES = ["bool", "uint8", "int16", "int64", "uint64", "float16", "float32", "complex64"]


def array(rng, rows):
    shape = rng.choice([(), (), (1,), (3,), (2, 2), (0,)])
    values = np.arange(rows * int(np.prod(shape))).reshape(rows, *shape).astype(rng.choice(DTYPES))
    layouts = [np.asarray, np.asfortranarray, np.flipud, lambda a: np.broadcast_to(a, a.shape)]
    return rng.choice(layouts)(values)


POSITIONAL = [
    lambda d: d.take(17),
    lambda d: d.skip(3),
    lambda d: d.repeat(2),
    lambda d: d.repeat().take(25),
    lambda d: d.shuffle(7, 1, reshuffle_each_iteration=False),
    lambda d: d.shard(2, 1),
    lambda d: d.split([0.8, 0.2])[0],
]


def gatherable(rng):
    a, b, c = [array(rng, 40) for _ in range(3)]
    value = rng.choice([a, (a,), (a, b), {"y": a, "x": Pair(b, c)}])
    rows = applied(rng, POSITIONAL, rng.randrange(4), Dataset.from_tensor_slices(value))
    rows = rng.choice([rows, rows.shuffle(9, seed=2)])
    options = rng.choice([{}, {"drop_remainder": True}, {"timeout": 1e6}])
    return rows.batch(rng.choice([1, 2, 3]), **options)


PARTS = [
    lambda: Dataset.range(0),
    lambda: Dataset.range(3),
    lambda: Dataset.range(2, 6).map(faulty),
    lambda: Dataset.range(5).shuffle(5, seed=1),
    lambda: Dataset.range(8).shard(2, 1).random_map(lambda x, rng: rng.random(), 1),
    lambda: Dataset.from_tensor_slices(np.arange(3, dtype="float32")),
    lambda: Dataset.range(3).map(slowly(inc), 2),
]


def concatenation(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(PARTS)()
    name = rng.choice([None, None, None, "named"])
    return concatenation(rng, depth - 1).concatenate(concatenation(rng, depth - 1), name=name)


def flattenable(rng):
    first, second, third = [concatenation(rng, 2) for _ in range(3)]
    whole = first.concatenate(second.concatenate(third))
    return rng.choice([whole, whole.repeat(2), whole.shuffle(4, seed=1)])


LINKS = [
    *[lambda d: d.skip(0)] * 6,
    lambda d: d.map(inc, executor="inline"),
    lambda d: d.map(slowly(inc)),
    lambda d: d.repeat(1),
    lambda d: d.shuffle(2, seed=1),
    lambda d: d.batch(2).unbatch(),
    lambda d: d.throttle(5),
    lambda d: d.concatenate(Dataset.range(1)),
]


def relayable(rng):
    return applied(rng, LINKS, 60, Dataset.range(16).map(faulty))


INDEXED = [
    lambda: Dataset.range(50, 3, -2),
    lambda: Dataset.from_tensor_slices({"a": list("abcdefghijkl"), "b": (np.eye(12), ())}),
    lambda: Dataset.from_indexable(list(range(30))),
    lambda: Dataset.list_files(Path(__file__).parent / "*.py").repeat(4),
]
PICKING = [
    *POSITIONAL[:4],
    lambda d: d.shard(2, 1) if len(d) > 1 else d,
    lambda d: d.shuffle(seed=1),
    lambda d: d.shuffle(seed=2, block_size=2),
    lambda d: d.concatenate(Dataset.range(5).shuffle(seed=3)),
]


def indexed(rng):
    return applied(rng, PICKING, rng.randrange(5), rng.choice(INDEXED)()).skip(1)


Case = collections.namedtuple("Case", "build has_fired examples")
CASES = {
    FUSE_STEPS: Case(fusable, lambda text: "[fused" in text, 16),
    GATHER_ROWS: Case(gatherable, lambda text: "by index" in text, 20),
    FLATTEN_CONCATENATIONS: Case(flattenable, lambda text: text.count("\n+ ") >= 2, 6),
    RELAY_LONG_CHAINS: Case(relayable, lambda text: ": relay" in text, 2),
    READ_BY_POSITION: Case(indexed, lambda text: "by position" in text, 30),
}

every_example = pytest.mark.parametrize(
    ("rewrite", "seed"), [(name, seed) for name in CASES for seed in range(CASES[name].examples)]
)


@pytest.fixture
def without(monkeypatch):
    @contextlib.contextmanager
    def turn_off(rewrite):
        with monkeypatch.context() as patch:
            patch.setattr("pipeline.stream.REWRITES", REWRITES - {rewrite})
            yield

    return turn_off


def spelled(value):
    """Equal only for the same values, of the same types, in the same structure."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.flags.writeable, value.tolist()
    if isinstance(value, dict):
        return [(key, spelled(each)) for key, each in value.items()]
    return type(value), list(map(spelled, value)) if isinstance(value, tuple) else value


async def events_in(stream, most=None):
    """Elements, and in the place of each that failed the error with the stage that it names."""
    events = []
    while len(events) != most:
        try:
            events.append(spelled(await anext(stream)))
        except StopAsyncIteration:
            break
        except (BadElement, RuntimeError, ValueError) as error:
            events.append((repr(error), error.__notes__))
    return events


async def run(dataset, **options):
    async with dataset.open(epoch=1, allow_pickle=True, **options) as stream:
        events = await events_in(stream)
    return events, [(each.name, each.elements, each.errors) for each in stream.stats().stages]


def test_no_rewrite_is_left_out():
    assert {*CASES, KEEP_COLUMNS, MAKE_COLUMNS} == REWRITES  # Those have a file of their own.


@pytest.mark.parametrize("rewrite", sorted(REWRITES))
async def test_a_rewrite_can_be_turned_off(without, rewrite):
    """Otherwise the tests here would compare a plan with itself. A checkpoint names them."""

    async def is_on():
        async with Dataset.range(1).open() as stream:
            return rewrite.encode() in await stream.snapshot()

    assert await is_on()
    with without(rewrite):
        assert not await is_on()


@every_example
async def test_a_rewrite_changes_no_value_error_or_count(without, rewrite, seed):
    dataset = CASES[rewrite].build(random.Random(seed))
    assert CASES[rewrite].has_fired(dataset.explain())
    # How far a stage has read ahead when its consumer ends early is a matter of timing.
    read_ahead = seed % 2 == 0 and "take" not in dataset.explain()
    events, counts = await run(dataset, read_ahead=read_ahead)
    with without(rewrite):
        plain_events, plain_counts = await run(dataset, read_ahead=read_ahead)

    assert events == plain_events
    if rewrite == FLATTEN_CONCATENATIONS:  # The nested ones have no rows of their own any more.
        assert len(counts) < len(plain_counts)
        counts, plain_counts = (
            [row for row in rows if row[0] != "concatenate"] + rows[-1:]
            for rows in (counts, plain_counts)
        )
    # By position, what is not given is not read. In columns, a `take` may cut a block short.
    if rewrite == READ_BY_POSITION or re.search("take .*in columns", dataset.explain()):
        assert {row[0] for row in counts} >= {row[0] for row in plain_counts}
        counts, plain_counts = counts[-1], plain_counts[-1]
    assert counts == plain_counts


@every_example
async def test_a_checkpoint_resumes_whichever_run_has_the_rewrite(without, rewrite, seed):
    rng = random.Random(seed)
    dataset = CASES[rewrite].build(rng)
    expected, _ = await run(dataset)
    for saving, resuming in [(rewrite, None), (None, rewrite)]:
        with without(saving):
            async with dataset.open(epoch=1, allow_pickle=True) as stream:
                events = await events_in(stream, rng.randint(0, len(expected)))
                saved = await stream.snapshot()
        with without(resuming):
            rest, _ = await run(dataset, restore=saved)
        assert events + rest == expected


@pytest.mark.parametrize("links", [2, 120], ids=["fused", "relayed"])
async def test_a_rewrite_calls_no_function_for_an_element_beyond_a_take(links):
    calls = []
    dataset = Dataset.counter().map(inc).map(lambda x: calls.append(x) or x)
    for _ in range(links):
        dataset = dataset.skip(0)
    assert await dataset.take(3).collect() == calls == [1, 2, 3]


@pytest.mark.parametrize("dtype", [">i4", "U3", "S3", "object", "datetime64[s]"])
async def test_rows_that_are_not_plain_numbers_are_batched_alike(without, dtype):
    dataset = Dataset.from_tensor_slices((np.arange(5), np.arange(5).astype(dtype))).batch(2)
    got = await run(dataset)
    with without(GATHER_ROWS):
        assert got == await run(dataset)


async def test_a_gathered_batch_is_a_copy():
    values = np.zeros((4, 2))
    async for batch in Dataset.from_tensor_slices(values).batch(2):
        batch += 1
    assert not values.any()


@pytest.mark.parametrize(
    "build",
    [
        lambda rows: rows.map(np.negative).batch(2),
        lambda rows: rows.filter(odd).batch(2),
        lambda rows: rows.split([0.5, 0.5], key=lambda x: int(x) // 2)[0].batch(2),
        lambda rows: rows.enumerate().batch(2),
        lambda rows: rows.concatenate(Dataset.range(3)).batch(2),
        lambda rows: rows.cache().batch(2),
        lambda rows: rows.tap(lambda branch: branch.skip(1).batch(2)).batch(2),
        lambda rows: rows.batch(2, collate=tuple),
        lambda rows: rows.batch(2, True).batch(2),
        lambda rows: rows.map(copies).padded_batch(2),
    ],
)
async def test_an_operator_that_looks_at_rows_never_gets_their_numbers(without, build):
    values = np.arange(101, 141, 3)
    got = await run(build(Dataset.from_tensor_slices(values)))
    with without(GATHER_ROWS):
        assert got == await run(build(Dataset.from_tensor_slices(values)))


COMPOSITES = {
    "group_by_window": (lambda d: d.group_by_window(odd, summed, 2), ["key", "size", "group"]),
    "bucket_by_sequence_length": (
        lambda d: d.bucket_by_sequence_length(odd, [1], [2, 2]),
        ["length", "bucket", "group"],
    ),
    "window_by_time": (
        lambda d: d.window_by_time(4, key=odd, timestamp=float, on_late=inc),
        ["key", "timestamp", "late"],
    ),
    "map(inc)": (lambda d: d.map(inc, 2, key=odd), ["key"]),
    "random_map(max)": (
        lambda d: d.random_map(max, num_parallel_calls=2, key=odd),
        ["seed", "key"],
    ),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_explain_shows_the_primitives_of_a_composite(name):
    apply, parts = COMPOSITES[name]
    lines = apply(Dataset.range(9)).explain().splitlines()
    shown = [each for line in lines for each in line.partition(" [")[0].split(" + ")]
    assert shown == ["range", *[f"{name}: {part}" for part in parts], name]
