"""A checkpoint waits for a running call only if it must, and holds inputs as they were."""

import asyncio
import dataclasses
import threading

import numpy as np
import pytest

from pipeline import Dataset, Variable

pytestmark = pytest.mark.usefixtures("virtual_clock")

CALLS = {
    "sequential": lambda d, f: d.map(f).prefetch(),
    "ordered": lambda d, f: d.map(f, 4),
    "unordered": lambda d, f: d.map(f, 4, False),
    "keyed": lambda d, f: d.map(f, 4, key=lambda _: 0),
    "retried": lambda d, f: d.map(f, retries=1).prefetch(),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


async def read(dataset, **options):
    async with dataset.open(**options) as stream:
        return [x async for x in stream]


async def straggle(x):
    return await asyncio.sleep(1000 if x == 1 else 1, x)


@every_call
async def test_a_running_call_is_saved_as_not_yet_made(call, virtual_clock):
    dataset = call(Dataset.range(9), straggle)

    async with dataset.open() as stream:
        first = [await anext(stream)]
        await asyncio.sleep(5)
        snapshot = await stream.snapshot()
        assert virtual_clock.now == 6
        assert sorted(first + [x async for x in stream]) == list(range(9))

    assert sorted(first + await read(dataset, restore=snapshot)) == list(range(9))


class TestInRealTime:
    @pytest.fixture
    def virtual_clock(self):
        """A thread that is stuck would stop virtual time."""

    @every_call
    async def test_so_is_one_that_is_stuck_in_a_thread(self, call):
        stuck, gate = threading.Event(), threading.Event()
        dataset = call(Dataset.range(9), lambda x: (x != 1 or stuck.set() or gate.wait()) and x)

        async with dataset.open() as stream:
            first = [await anext(stream)]
            await asyncio.to_thread(stuck.wait)
            snapshot = await stream.snapshot()
            gate.set()

        assert sorted(first + await read(dataset, restore=snapshot)) == list(range(9))

    @pytest.mark.parametrize("calls", [None, 2])
    @pytest.mark.parametrize("retries", [0, 1])
    async def test_one_that_has_timed_out_is_never_waited_for(self, calls, retries):
        gate, state = threading.Event(), {"total": Variable(0)}
        numbers = Dataset.range(4).map(
            lambda x: (x != 1 or gate.wait()) and x, calls, timeout=0.2, retries=retries
        )
        dataset = numbers.ignore_errors().prefetch()

        async with dataset.open(state=state) as stream:
            first = [await anext(stream)]
            await asyncio.sleep(0.4)
            snapshot = await stream.snapshot()
            gate.set()

        rest = await read(dataset, restore=snapshot, state=state)
        assert first + rest == ([0, 1, 2, 3] if retries else [0, 2, 3])


async def test_a_call_that_changes_the_state_of_its_step_is_waited_for(virtual_clock):
    async def add(total, x):
        total.append(await straggle(x))
        return total, sum(total)

    dataset = Dataset.range(4).scan([], add).prefetch()
    async with dataset.open() as stream:
        await anext(stream)
        await asyncio.sleep(5)
        snapshot = await stream.snapshot()
        assert virtual_clock.now == 1001

    assert await read(dataset, restore=snapshot) == [1, 3, 6]


@every_call
@pytest.mark.parametrize("expected", [False, True])
async def test_an_input_is_saved_as_it_was_before_the_call(call, expected, tmp_path, virtual_clock):
    async def count(row):
        row["seen"][0] += 1
        return await straggle(row["id"]), int(row["seen"][0])

    dataset = call(Dataset.range(4).map(lambda x: {"id": x, "seen": np.zeros(1)}), count)
    async with dataset.open(checkpoint=tmp_path / "run" if expected else None) as stream:
        first = [await anext(stream)]
        await asyncio.sleep(5)
        snapshot = await stream.snapshot()
        assert (virtual_clock.now == 6) == expected

    assert sorted(first + await read(dataset, restore=snapshot)) == [(x, 1) for x in range(4)]


@dataclasses.dataclass(slots=True)
class Tokens:
    tokens: list


@dataclasses.dataclass(slots=True)
class Labelled(Tokens):
    label: int = 0


async def test_an_inherited_slot_is_saved_as_it_was():
    async def extend(row):
        row.tokens.append("end")
        await straggle(row.tokens[0])
        return row.tokens

    dataset = Dataset.range(3).map(lambda x: Labelled([x])).map(extend, 3)
    async with dataset.open(allow_pickle=True) as stream:
        await stream.snapshot()
        first, snapshot = await anext(stream), await stream.snapshot()

    rest = await read(dataset, restore=snapshot, allow_pickle=True)
    assert [first, *rest] == [[x, "end"] for x in range(3)]


async def test_no_copy_releases_what_an_element_owns():
    @dataclasses.dataclass
    class Owner:
        number: int

        def __del__(self):
            released.append(self.number)

    released, owners = [], [Owner(number) for number in range(3)]
    async with Dataset.from_iterable(owners).map(lambda x: straggle(x.number), 2).open() as stream:
        await stream.snapshot()
        assert [x async for x in stream] == [0, 1, 2]
    assert not released


@dataclasses.dataclass
class Query:
    page: list


def pages(query):
    page = query["page"] if isinstance(query, dict) else query.page
    while page[0] < 6:
        yield page[0]
        page[0] += 1


@pytest.mark.parametrize("query", [lambda _: {"page": [0]}, lambda _: Query([0])])
@pytest.mark.parametrize(
    "nest",
    [
        lambda d: d.flat_map(pages, resume="replay"),
        lambda d: d.interleave(pages, 2, resume="replay"),
        lambda d: d.parallel_interleave(pages, 2, resume="replay"),
    ],
)
async def test_a_function_that_opens_a_dataset_may_change_its_element(query, nest):
    dataset = nest(Dataset.range(2).map(query))
    async with dataset.open(allow_pickle=True) as stream:
        first = [await anext(stream) for _ in range(3)]
        snapshot = await stream.snapshot()

    assert first + await read(dataset, restore=snapshot, allow_pickle=True) == await read(dataset)


def numbers():
    yield from range(3)


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: Dataset.from_generator(numbers, **options),
        lambda **options: Dataset.from_iterable(iter([1]), **options).repeat(1),
        lambda **options: Dataset.range(1).flat_map(pages, **options),
    ],
)
async def test_a_source_that_cannot_be_saved_is_warned_of_at_once(build, tmp_path):
    stream = build().open(checkpoint=tmp_path / "run")
    with pytest.warns(UserWarning, match='will fail.*resume="replay"') as told:
        await stream.__aenter__()
    await stream.__aexit__(None, None, None)
    assert [each.filename for each in told] == [__file__]

    async with build().open(), build(resume="live").open(checkpoint=tmp_path / "run"):
        pass


async def test_one_that_shows_only_when_it_is_read_is_warned_of_then(tmp_path):
    with pytest.warns(UserWarning, match="will fail") as told:
        await read(Dataset.from_generator(lambda: numbers()), checkpoint=tmp_path / "run")

    assert len(told) == 1
