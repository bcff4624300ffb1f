"""A checkpoint is refused, with the true reason, if and only if results would change."""

import asyncio
import datetime

import numpy as np
import pytest

from pipeline import AUTOTUNE, CheckpointError, Dataset, Spec
from tests.catalogue import copies, faulty, inc, odd, residue, slowly
from tests.checkpoints.stored_cases import count_from, numbers, ragged, read, rows
from tests.checkpoints.test_resuming import interrupted
from tests.checkpoints.test_stored_formats import resumptions
from tests.transforms import PairSums

pytestmark = pytest.mark.usefixtures("virtual_clock")

N, R = numbers(), ragged()
PAIRS = R.map(lambda x: {"a": x, "b": x})


def add(state, x):
    return state, x


def keep(_, window):
    return window


def draw(x, _):
    return x


def buckets(**options):
    given = {"element_length_func": len, "bucket_boundaries": [9], "bucket_batch_sizes": [2, 2]}
    return R.bucket_by_sequence_length(**given | options)


def sample(**options):
    return Dataset.sample_from_datasets([N, N], **options)


def timed(seconds=4, timestamp=float, **options):
    return N.window_by_time(seconds, timestamp=timestamp, **options)


def generated(**options):
    return Dataset.from_generator(count_from, **{"args": (1,), "resume": "replay"} | options)


def option(build, name, *values, reason=None, **others):
    """A case that changes one keyword argument."""
    return (lambda value: build(**others, **{name: value})), values, reason or name


# How to build it from a value, the values, and what the refusal must mention.
DECISIVE = {
    "range start": (lambda v: Dataset.range(v, 9), (0, 1), "start"),
    "range stop": (Dataset.range, (8, 9), "stop"),
    "range step": (lambda v: Dataset.range(0, 9, v), (1, 2), "step"),
    "counter start": option(Dataset.counter, "start", 0, 1),
    "counter step": option(Dataset.counter, "step", 1, 2),
    "from_tensors": (Dataset.from_tensors, (0, 1, None, "a", (1, 2), (1, 3)), "value"),
    "from_tensors of a flag": (Dataset.from_tensors, (False, True), "value"),
    "slices rows": (lambda v: rows(np.arange(v)), (8, 9), "rows"),
    "slices dtype": (lambda v: rows(np.zeros(9, v)), ("int8", "float32"), "int8"),
    "slices keys": (lambda v: rows({v: np.arange(9)}), ("left", "right"), "left"),
    "from_iterable": (Dataset.from_iterable, ("abc", "abcd"), "length"),
    "generator args": option(generated, "args", (1,), (2,)),
    "generator signature": option(
        generated, "output_signature", None, Spec([2], "int32"), Spec([2], "int64")
    ),
    "map": (N.map, (inc, odd), "inc"),
    "map key": option(N.map, "key", None, odd, residue, map_func=inc, num_parallel_calls=2),
    "filter": (N.filter, (inc, odd), "inc"),
    "take_while": (N.take_while, (inc, str), "inc"),
    "transform": (N.transform, (PairSums, lambda: PairSums()), "PairSums"),
    "random_map": option(N.random_map, "seed", None, 0, 1, map_func=draw),
    "scan": option(
        N.scan, "initial_state", 0, 1, 0.5, "", (0, 0), (0, 1), datetime.date.min, scan_func=add
    ),
    "scan from a flag": option(N.scan, "initial_state", False, True, scan_func=add),
    "unique key": option(N.unique, "key", None, odd, residue, reason="key|unique.(odd|residue)"),
    "unique max_size": option(N.unique, "max_size", None, 2, 3),
    "ensure_spec": (N.ensure_spec, (Spec((), "int64"), Spec(None, "int64")), "spec"),
    "flat_map": (N.flat_map, (copies, range), "copies"),
    "interleave cycle": option(N.interleave, "cycle_length", 2, 3, map_func=copies),
    "interleave block": option(N.interleave, "block_length", 1, 2, map_func=copies),
    "fan-in cycle": option(N.parallel_interleave, "cycle_length", 2, 3, map_func=copies),
    "fan-in block": (lambda v: N.parallel_interleave(copies, 2, v), (1, 2), "block_length"),
    "take": option(N.take, "count", 3, 4, -1),
    "skip": option(N.skip, "count", 0, 1),
    "repeat": option(N.repeat, "count", None, 1, 2),
    "enumerate": option(N.enumerate, "start", 0, 1),
    "shard count": option(N.shard, "num_shards", 2, 3, index=0),
    "shard index": option(N.shard, "index", 0, 1, num_shards=2),
    "batch size": option(N.batch, "batch_size", 2, 3),
    "batch remainder": option(N.batch, "drop_remainder", False, True, batch_size=3),
    "batch collate": option(N.batch, "collate", None, list, sum, batch_size=3),
    "batch of rows": option(rows().batch, "batch_size", 2, 3),
    "padded size": option(R.padded_batch, "batch_size", 2, 3),
    "padded remainder": option(R.padded_batch, "drop_remainder", False, True, batch_size=2),
    "padded shapes": option(R.padded_batch, "padded_shapes", None, [5], [6], batch_size=2),
    "padding": option(R.padded_batch, "padding_values", 0, -1, np.int64(7), batch_size=2),
    "padding of leaves": option(
        PAIRS.padded_batch, "padding_values", {"a": 0, "b": 1}, {"a": 1, "b": 0}, batch_size=2
    ),
    "shapes of leaves": option(
        PAIRS.padded_batch, "padded_shapes", {"a": [5], "b": [6]}, {"a": 6, "b": 5}, batch_size=2
    ),
    "bucket length": option(buckets, "element_length_func", len, sum, reason="len"),
    "bucket boundaries": option(buckets, "bucket_boundaries", [8], [9], reason="boundaries"),
    "bucket sizes": option(buckets, "bucket_batch_sizes", [2, 2], [2, 3], reason="sizes"),
    "bucket shapes": option(buckets, "padded_shapes", None, [5], [6]),
    "bucket padding": option(buckets, "padding_values", 0, 1),
    "bucket to boundary": option(buckets, "pad_to_bucket_boundary", False, True),
    "bucket no padding": option(buckets, "no_padding", False, True, bucket_batch_sizes=[1, 1]),
    "bucket remainder": option(buckets, "drop_remainder", False, True),
    "rebatch size": option(R.rebatch, "batch_size", 2, 3, [2, 3], [3, 2], reason="size"),
    "rebatch remainder": option(R.rebatch, "drop_remainder", False, True, batch_size=2),
    "window size": option(N.window, "size", 2, 3, shift=1),
    "window shift": option(N.window, "shift", 1, 2, size=3),
    "window stride": option(N.window, "stride", 1, 2, size=3),
    "window remainder": option(N.window, "drop_remainder", False, True, size=3),
    "group key": (lambda v: N.group_by_window(v, keep, 2), (odd, residue), "odd"),
    "group reduce": (lambda v: N.group_by_window(odd, v, 2), (keep, add), "keep"),
    "group size": (lambda v: N.group_by_window(odd, keep, v), (2, 3), "window_size"),
    "group sizes": (lambda v: N.group_by_window(odd, keep, None, v), (inc, slowly(inc)), "inc"),
    "time seconds": option(timed, "seconds", 4, 5),
    "time key": option(timed, "key", None, odd, residue, reason="key|odd|residue"),
    "time stamp": option(timed, "timestamp", float, inc),
    "time lateness": option(timed, "lateness", 0, 1),
    "time on_late": option(timed, "on_late", None, inc),
    "zip inputs": (lambda v: Dataset.zip(*[N] * v), (2, 3), "zip"),
    "zip keys": (lambda v: Dataset.zip(dict.fromkeys(v, N)), ("ab", "ac", "ba"), "zip"),
    "zip nesting": (Dataset.zip, ((N, N, N), (N, (N, N)), ((N, N), N)), "zip"),
    "merge inputs": (lambda v: Dataset.merge(*[N] * v), (2, 3), "merge"),
    "concatenate": (lambda v: N.concatenate(numbers(v)), (2, 3), "stop"),
    "sample weights": option(sample, "weights", None, [1, 2], [2, 1]),
    "sample seed": option(sample, "seed", None, 0, 1),
    "sample stop": option(sample, "stop_on_empty_dataset", False, True),
    "sample anew": option(sample, "rerandomize_each_iteration", False, True, seed=1),
    "choose stop": (lambda v: Dataset.choose_from_datasets([N], N, v), (False, True), "stop_on"),
    "choices": (lambda v: Dataset.choose_from_datasets([N, N], numbers(v)), (1, 2), "stop"),
    "shuffle size": option(N.shuffle, "buffer_size", 2, 3),
    "shuffle seed": option(N.shuffle, "seed", None, 0, 1, buffer_size=3),
    "reshuffle": (lambda v: N.shuffle(3, 1, v), (False, True), "reshuffle"),
    "split fractions": (lambda v: N.split([v, 1 - v])[0], (0.5, 0.75), "fractions"),
    "split part": (lambda v: N.split([0.5, 0.5])[v], (0, 1), "part"),
    "split seed": (lambda v: N.split([0.5, 0.5], seed=v)[0], (0, 1), "seed"),
    "split key": (lambda v: N.split([0.5, 0.5], key=v)[0], (None, int, str), "key|int|str"),
    "ignored types": (N.ignore_errors, (KeyError, ValueError), "KeyError"),
    "ignore on_error": option(N.ignore_errors, "on_error", None, add),
    "tap": (lambda v: N.tap(lambda branch: branch.batch(v)), (2, 3), "batch_size"),
    "name": (lambda v: N.skip(1, name=v), ("first", "second"), "first"),
}

OF_FUNCTIONS = {
    *("map", "map key", "filter", "take_while", "transform", "flat_map", "unique key"),
    *("batch collate", "bucket length", "group key", "group reduce", "group sizes"),
    *("time key", "time stamp", "split key", "name"),
}


async def refusal(dataset, snapshot):
    with pytest.raises(CheckpointError) as caught:
        async with dataset.open(restore=snapshot):
            pass
    return str(caught.value)


async def snapshot_of(dataset, count):
    async with dataset.open() as stream:
        await read(stream, count)
        return await stream.snapshot()


def inside(dataset):
    return Dataset.range(1).flat_map(lambda _: dataset.concatenate(N))


@pytest.mark.parametrize("place", [lambda d: d, inside], ids=["outer", "inner"])
@pytest.mark.parametrize("name", DECISIVE)
async def test_a_change_that_decides_results_is_refused(name, place):
    build, values, reason = DECISIVE[name]

    for index, value in enumerate(values):
        snapshot = await snapshot_of(place(build(value)), 1)
        async with place(build(value)).open(restore=snapshot):
            pass
        for other in values[:index] + values[index + 1 :]:
            with pytest.raises(CheckpointError, match=reason) as caught:
                async with place(build(other)).open(restore=snapshot):
                    pass
            assert name in OF_FUNCTIONS or "renamed" not in str(caught.value)


async def test_a_change_at_the_end_of_a_long_argument_is_refused():
    snapshot = await snapshot_of(R.rebatch([1] * 2000), 1)

    assert len(await refusal(R.rebatch([1] * 1999 + [2]), snapshot)) < 1000


async def test_a_refusal_does_not_show_the_arguments_of_a_generator():
    def build(password):
        return Dataset.from_generator(iter, args=(password,), resume="replay")

    snapshot = await snapshot_of(build("old secret"), 0)

    assert b"secret" not in snapshot
    assert "secret" not in await refusal(build("new secret"), snapshot)


FAULTY = N.map(faulty)

TUNING = {
    "map": option(N.map, "num_parallel_calls", None, 2, AUTOTUNE, map_func=inc),
    "keyed map": option(N.map, "num_parallel_calls", 2, 3, map_func=inc, key=odd),
    "map timeout": option(N.map, "timeout", None, 1e6, map_func=slowly(inc)),
    "map retries": option(N.map, "retries", 0, 2, map_func=inc),
    "filter": option(N.filter, "num_parallel_calls", None, 2, predicate=odd),
    "random_map": option(N.random_map, "num_parallel_calls", None, 2, map_func=draw, seed=1),
    "flat_map": option(N.flat_map, "executor", "inline", "thread", map_func=copies),
    "interleave": option(N.interleave, "num_parallel_calls", None, 2, map_func=copies),
    "fan-in buffer": (lambda v: N.parallel_interleave(copies, 2, 1, False, v, v), (1, 4), ""),
    "from_iterable": option(Dataset.from_iterable, "executor", "auto", "thread", iterable="abcd"),
    "generator": option(generated, "executor", "inline", "thread"),
    "batch timeout": option(N.batch, "timeout", None, 1e5, 1e6, batch_size=3),
    "timeout of rows": option(rows().shuffle(9, 1).batch, "timeout", None, 1e6, batch_size=3),
    "prefetch": option(N.prefetch, "buffer_size", 1, 9, AUTOTUNE),
    "prefetch bytes": option(N.prefetch, "max_bytes", 100, 10**6),
    "throttle count": option(N.throttle, "count", 2, 3),
    "throttle per": option(N.throttle, "per", 1, 2, count=2),
    "max_errors": option(FAULTY.ignore_errors, "max_errors", None, 50, 60),
    "on_error": option(FAULTY.ignore_errors, "on_error", add, keep),
    "order of types": (
        lambda v: N.ignore_errors(*v),
        ((KeyError, OSError), (OSError, KeyError)),
        "",
    ),
    "on_late": option(timed, "on_late", inc, odd),
    "progress": option(N.progress, "description", "a", "b"),
    "spelling of a size": option(N.batch, "batch_size", 3, np.int64(3)),
    "spelling of seconds": option(timed, "seconds", 4, 4.0),
    "spelling of a shift": option(N.window, "shift", None, 3, size=3),
    "spelling of a shape": option(R.padded_batch, "padded_shapes", [5], (5,), batch_size=2),
    "spelling of padding": option(R.padded_batch, "padding_values", 1, np.int64(1), batch_size=2),
    "spelling of weights": option(sample, "weights", [1, 2], np.array([1.0, 2.0]), seed=1),
}


@pytest.mark.parametrize("name", TUNING)
async def test_a_change_that_only_tunes_is_accepted(name):
    build, values, _ = TUNING[name]

    for before, after in zip(values, values[1:] + values[:1], strict=True):
        async with build(before).open(epoch=0) as stream:
            await read(stream, 2)
            await asyncio.sleep(100)
            snapshot = await stream.snapshot()
            rest = await read(stream)
        async with build(after).open(restore=snapshot) as stream:
            assert await read(stream) == rest != []


def renamed(function):
    def other(*arguments):
        return function(*arguments)

    return other


RENAMES = {
    "map": lambda r, name: N.map(r(inc), name=name),
    "map key": lambda r, name: N.map(inc, 2, key=r(odd), name=name),
    "unique key": lambda r, name: N.unique(key=r(inc), name=name),
    "split key": lambda r, name: N.split([1], key=r(inc), name=name)[0],
    "collate": lambda r, name: N.batch(2, collate=r(sum), name=name),
    "bucket length": lambda r, name: buckets(element_length_func=r(len), name=name),
    "group key": lambda r, name: N.group_by_window(r(odd), keep, 2, name=name),
    "group reduce": lambda r, name: N.group_by_window(odd, r(keep), 2, name=name),
    "time key": lambda r, name: timed(key=r(odd), name=name),
    "time stamp": lambda r, name: timed(timestamp=r(float), name=name),
}


@pytest.mark.parametrize("build", RENAMES.values(), ids=RENAMES)
async def test_a_function_may_be_renamed_if_its_operator_keeps_its_name(build):
    async with build(lambda f: f, None).open() as stream:
        await anext(stream)
        snapshot = await stream.snapshot()
        old_name = stream.stats().stages[-1].name
        rest = await read(stream)

    async with build(renamed, old_name).open(restore=snapshot) as stream:
        assert await read(stream) == rest
    assert "name=" in await refusal(build(renamed, None), snapshot)


async def test_a_state_that_a_run_changes_in_place_does_not_refuse_its_checkpoint():
    def note(state, x):
        state[1].append(x)
        return state, len(state[1])

    dataset = numbers(4).scan((0, []), note)
    events, snapshot = await interrupted(dataset, 2)

    async with dataset.open(restore=snapshot) as stream:
        assert events + [x async for x in stream] == [1, 2, 3, 4]


def padded(size=2, padding=-1):
    return ragged().padded_batch(size, [5], padding, drop_remainder=True).prefetch(3)


async def test_version_1_is_compared_only_on_what_it_recorded():
    snapshot, rest = resumptions("resumptions-v1", "local", "padding")[-1]

    async with padded(padding=-2).open(restore=snapshot) as stream:
        assert len(await read(stream)) == len(rest)
        again = await stream.snapshot()

    assert "batch_size=2, and this one's has batch_size=3" in await refusal(padded(3), snapshot)
    assert "padding_values=-2" in await refusal(padded(), again)
