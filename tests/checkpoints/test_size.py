"""A checkpoint holds each object once, and nothing of the library's own classes."""

import asyncio
import re

import numpy as np
import pytest

from pipeline import CheckpointError, Dataset
from tests.catalogue import every_operator, faulty, next_event, slowly
from tests.checkpoints import stored_cases as cases
from tests.checkpoints.test_resuming import Point, interrupted, resumed
from tests.transforms import stateless

pytestmark = pytest.mark.usefixtures("virtual_clock")

COUNT, BYTES = 30, 8000

KINDS = {
    "array": lambda i: np.full(BYTES // 8, i),
    "bytes": lambda i: bytes([i]) * BYTES,
    "text": lambda i: f"{i:08}" * (BYTES // 8),
    "floats": lambda i: [float(i)] * (BYTES // 8),
    "dict": lambda i: {"id": i, "row": np.full(BYTES // 8, i)},
    "pickled": lambda i: Point(i, np.full(BYTES // 8, i)),
}

SHARERS = {
    "windows": lambda d: d.window(10, 1).shuffle(99, seed=1),
    "windows of windows": lambda d: d.window(5, 1).window(5, 1).prefetch(99),
    "copies": lambda d: d.flat_map(lambda x: [x] * 9).shuffle(999, seed=1),
    "transform": lambda d: d.transform(stateless(lambda x: [x] * 9)).prefetch(999),
    "tap": lambda d: d.tap(lambda branch: branch.shuffle(99, seed=1)).repeat(1).shuffle(29, seed=1),
    "cache": lambda d: d.cache().repeat(9).shuffle(200, seed=1),
    "cache being filled": lambda d: d.cache().shuffle(25, seed=1),
    "two caches": lambda d: d.cache().cache().repeat(3).shuffle(50, seed=1),
    "zip of one cache": lambda d: Dataset.zip(*[d.cache()] * 4).repeat(3).skip(40).prefetch(40),
}


@pytest.mark.parametrize("share", SHARERS.values(), ids=SHARERS)
@pytest.mark.parametrize("kind", KINDS)
async def test_a_checkpoint_is_about_as_large_as_what_it_holds(kind, share):
    elements = [KINDS[kind](i) for i in range(COUNT)]
    dataset = share(Dataset.from_iterable(elements))
    options = {"allow_pickle": kind == "pickled", "epoch": 0}

    _, snapshot = await interrupted(dataset, 1, **options)
    _, again = await interrupted(dataset, 1, restore=snapshot, **options)

    assert 0.5 < len(snapshot) / (COUNT * BYTES) < 1.2
    assert len(again) < 1.2 * len(snapshot)


async def test_one_array_that_is_repeated_is_saved_once():
    dataset = Dataset.from_tensors(np.ones(BYTES, "int8")).repeat(500).shuffle(500, seed=1)

    _, snapshot = await interrupted(dataset, 1)

    assert BYTES < len(snapshot) < 2 * BYTES


async def test_a_checkpoint_does_not_hold_the_data_of_its_source():
    data = np.ones((500, BYTES), "int8")

    for dataset in (
        Dataset.from_tensor_slices(data).shuffle(500, seed=1).batch(2),
        Dataset.from_iterable(list(data)),
        Dataset.from_tensors(data).repeat(),
    ):
        _, snapshot = await interrupted(dataset, 1)
        assert len(snapshot) < 20 * BYTES


@pytest.mark.parametrize("kind", KINDS)
async def test_rows_that_windows_shared_are_shared_after_a_resume(kind):
    dataset = Dataset.range(9).map(KINDS[kind]).window(3, 1, drop_remainder=True).prefetch(3)
    _, snapshot = await interrupted(dataset, 1, allow_pickle=True)

    windows = await resumed(dataset, snapshot, allow_pickle=True)

    assert len(windows) == 6
    assert len({id(row) for window in windows for row in window}) == 8


async def test_a_change_in_place_is_seen_everywhere_after_a_resume():
    def count(window):
        for visits in window:
            visits[0] += 1
        return [visits[0] for visits in window]

    dataset = Dataset.range(12).map(lambda _: [0]).window(3, 1).prefetch(4).map(count)
    whole = await dataset.collect()

    for position in range(12):
        events, snapshot = await interrupted(dataset, position)
        assert events + await resumed(dataset, snapshot) == whole


async def test_equal_objects_stay_apart():
    dataset = Dataset.range(9).map(lambda _: []).prefetch(9)
    _, snapshot = await interrupted(dataset, 1)

    assert len(set(map(id, await resumed(dataset, snapshot)))) == 8


NAME_OF_OURS = re.compile(rb"(?<![a-z/])ops\.(?!py)[a-z_]+")


@every_operator()
@pytest.mark.parametrize("allow_pickle", [False, True])
async def test_no_checkpoint_names_a_class_of_ours(operator, allow_pickle):
    dataset = operator.apply(Dataset.range(30).map(slowly(faulty))).prefetch(2)

    async with dataset.open(allow_pickle=allow_pickle) as stream:
        for _ in range(10):
            await next_event(stream)
            await asyncio.sleep(1)
            assert not NAME_OF_OURS.findall(await stream.snapshot())


@pytest.mark.parametrize("name", [name for name, case in cases.CASES.items() if not case.options])
async def test_nor_does_one_with_rarer_state(name):
    async with cases.CASES[name].build().open() as stream:
        for _ in range(10):
            await cases.read(stream, 1)
            await asyncio.sleep(1)
            assert not NAME_OF_OURS.findall(await stream.snapshot())


VALUES = np.arange(1000, 1012)
ARRAYS = {
    "numbers": VALUES,
    "list": VALUES.tolist(),
    "list of scalars": list(VALUES),
    "objects": VALUES.astype(object),
    "text": VALUES.astype(str),
    "masked": np.ma.array(VALUES),
    "strided": np.repeat(VALUES, 2)[::2],
}


@pytest.mark.parametrize("place", [lambda d: d, lambda d: Dataset.range(1).flat_map(lambda _: d)])
@pytest.mark.parametrize("before", ARRAYS)
async def test_rows_and_their_numbers_are_never_mixed_up(before, place):
    def build(kind):
        return place(Dataset.from_tensor_slices(ARRAYS[kind]).shuffle(12, seed=1).batch(4))

    [first], snapshot = await interrupted(build(before), 1)

    for after in ARRAYS:
        try:
            rest = await resumed(build(after), snapshot)
        except CheckpointError:
            assert after != before
        else:
            assert sorted(int(x) for batch in [first, *rest] for x in batch) == VALUES.tolist()
