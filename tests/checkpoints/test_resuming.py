"""What resumes, and from what. That every operator does is tested with the promises."""

import asyncio
import collections
import itertools
import threading

import pytest

from pipeline import AUTOTUNE, CheckpointError, Dataset, Variable
from tests.catalogue import faulty, inc, next_event, read_events, slowly

Point = collections.namedtuple("Point", "x y")


async def interrupted(dataset, count, **options):
    """The first events, and a snapshot after them, once read-ahead has had its time."""
    async with dataset.open(**options) as stream:
        events = [await next_event(stream) for _ in range(count)]
        await asyncio.sleep(100)
        return events, await stream.snapshot()


async def resumed(dataset, snapshot, **options):
    async with dataset.open(restore=snapshot, **options) as stream:
        return await read_events(stream)


class Cursor:
    def __init__(self):
        self.state = {"next": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def advance(self):
        self.state["next"] += 1
        return self.state["next"] - 1


class SyncCursor(Cursor):
    def __iter__(self):
        return iter(self.advance, 30)


class AsyncCursor(Cursor):
    def __aiter__(self):
        return self

    async def __anext__(self):
        if (x := self.advance()) >= 30:
            raise StopAsyncIteration
        await asyncio.sleep(40)  # A snapshot finds it here, with its state already moved on.
        return x


class HasACursor:
    def __aiter__(self):
        return AsyncCursor()


@pytest.mark.parametrize("source", [SyncCursor, AsyncCursor, HasACursor])
@pytest.mark.parametrize("make", [lambda s: Dataset.from_iterable(s()), Dataset.from_generator])
async def test_a_source_resumes_through_its_own_state(source, make, virtual_clock):
    events, snapshot = [], None
    for count in (0, 3, 0, 4):
        more, snapshot = await interrupted(make(source).prefetch(5), count, restore=snapshot)
        events += more

    assert events + await resumed(make(source).prefetch(5), snapshot) == list(range(30))


async def test_an_iterator_that_cannot_resume_is_named_and_the_stream_goes_on(virtual_clock):
    dataset = Dataset.from_generator(lambda: iter(range(3)), name="rows").prefetch()

    async with dataset.open() as stream:
        await anext(stream)
        await asyncio.sleep(1)
        with pytest.raises(CheckpointError, match=r'rows \(from_generator\).*resume="replay"'):
            await stream.snapshot()
        assert [x async for x in stream] == [1, 2]


async def test_a_replay_that_falls_short_is_an_error(virtual_clock):
    lengths = iter([10**9, 2])  # A short one might be read ahead to its end, and need no replay.
    dataset = Dataset.from_generator(lambda: iter(range(next(lengths))), resume="replay")
    _, snapshot = await interrupted(dataset, 5)

    with pytest.raises(CheckpointError, match="same elements"):
        await resumed(dataset, snapshot)


async def test_a_live_source_goes_on_and_is_never_waited_for(virtual_clock):
    queue = asyncio.Queue()
    for x in range(5):
        queue.put_nowait(x)
    dataset = Dataset.from_queue(queue, sentinel=None).batch(3, collate=list).prefetch()

    events, snapshot = await interrupted(dataset, 1)
    for x in (5, 6, None):
        queue.put_nowait(x)

    assert virtual_clock.now == 100
    assert events + await resumed(dataset, snapshot) == [[0, 1, 2], [3, 4, 5], [6]]


async def test_a_blocked_iterator_is_not_waited_for():
    release = threading.Event()
    blocked = itertools.chain([0], iter(lambda: release.wait(30), True))

    async with Dataset.from_iterable(blocked, resume="live").prefetch().open() as stream:
        await anext(stream)
        assert await asyncio.wait_for(stream.snapshot(), 10)
        release.set()


@pytest.mark.parametrize("container", [set("abcdefgh"), dict.fromkeys("abcdefgh"), "abcdefgh"])
async def test_containers_resume(container, virtual_clock):
    events, snapshot = await interrupted(Dataset.from_iterable(container), 3)

    assert sorted(events + await resumed(Dataset.from_iterable(container), snapshot)) == sorted(
        container
    )


SETTINGS = [
    {},
    {"executor": "thread"},
    {"num_parallel_calls": 4},
    {"num_parallel_calls": AUTOTUNE, "executor": "thread"},
    {"retries": 1, "retry_on": KeyError},
]


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations(SETTINGS, 2)))
async def test_parallelism_and_buffers_may_change(before, after, virtual_clock):
    def build(options):
        size = len(options) + 1
        numbers = Dataset.range(6).interleave(
            lambda i: range(9 * i, 9 * i + 9), 3, 1, len(options) or None
        )
        return numbers.map(inc, **options).map(faulty, **options).map(inc).prefetch(size)

    async with build({}).open() as stream:
        whole = await read_events(stream)
    events, snapshot = await interrupted(build(before), 2)
    more, snapshot = await interrupted(build(after), 1, restore=snapshot)

    assert events + more + await resumed(build(before), snapshot) == whole


async def test_drawn_seeds_and_the_epoch_are_kept(virtual_clock):
    def build():
        return Dataset.range(9).shuffle(9).random_map(lambda x, rng: x + rng.random()).repeat(3)

    original, rebuilt = build(), build()
    events, snapshot = await interrupted(original, 4, epoch=7)
    async with original.open(epoch=7) as stream:
        whole = await read_events(stream)

    assert events + await resumed(rebuilt, snapshot) == whole
    with pytest.raises(CheckpointError, match="epoch 7, not 8"):
        await resumed(rebuilt, snapshot, epoch=8)


async def test_the_count_of_epochs_goes_on_from_the_checkpoint(virtual_clock):
    first, second = [Dataset.range(9).shuffle(9, seed=1) for _ in range(2)]
    await first.drain()
    _, snapshot = await interrupted(first, 4)
    await resumed(second, snapshot)

    assert await second.collect() == await first.collect()


async def test_an_error_that_waits_in_a_buffer_comes_back_whole(virtual_clock):
    dataset = Dataset.from_iterable(["1", "x"]).map(int).prefetch(3)
    _, snapshot = await interrupted(dataset, 1)

    with pytest.raises(ValueError, match=r"(?s)invalid literal.*In the pipeline stage map"):
        await resumed(dataset, snapshot)


@pytest.mark.parametrize("nest", ["flat_map", "interleave", "parallel_interleave"])
async def test_opening_an_inner_dataset_again_is_not_counted_twice(nest, virtual_clock):
    def build(opened):
        async def inner(x):
            await opened.assign_add(1)
            return Dataset.range(x + 2)

        return getattr(Dataset.range(5), nest)(inner, *[2] * (nest != "flat_map"))

    first, second = Variable(0), Variable(0)
    events, snapshot = await interrupted(build(first), 3, state={"opened": first})
    events += await resumed(build(second), snapshot, state={"opened": second})

    assert await second.read() == 5
    assert events == await build(first).collect()


async def test_any_object_with_a_state_dict_can_be_named(virtual_clock):
    first, second = Cursor(), Cursor()
    _, snapshot = await interrupted(
        Dataset.range(9).map(lambda _: first.advance()).prefetch(4), 2, state={"cursor": first}
    )

    dataset = Dataset.range(9).map(lambda _: second.advance()).prefetch(4)
    assert await resumed(dataset, snapshot, state={"cursor": second}) == list(range(2, 9))


async def test_other_objects_need_allow_pickle_on_both_sides(virtual_clock):
    dataset = Dataset.range(4).map(lambda x: Point(x, x)).prefetch(4)
    with pytest.raises(CheckpointError, match=r"Point.*allow_pickle"):
        await interrupted(dataset, 1)
    _, snapshot = await interrupted(dataset, 3, allow_pickle=True)

    with pytest.raises(CheckpointError, match="allow_pickle"):
        await resumed(dataset, snapshot)
    assert await resumed(dataset, snapshot, allow_pickle=True) == [Point(3, 3)]


async def test_a_snapshot_with_state_waits_for_running_calls_and_can_be_cancelled(virtual_clock):
    dataset = Dataset.from_iterable([1, 50, 60, 1, 1]).map(lambda x: asyncio.sleep(x, x), 2)
    state = {"total": Variable(0)}

    async with dataset.open(state=state) as stream:
        await anext(stream)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stream.snapshot(), 5)
        snapshot = await stream.snapshot()
        assert virtual_clock.now == 61
        assert await read_events(stream) == [50, 60, 1, 1]
    assert await resumed(dataset, snapshot, state=state) == [50, 60, 1, 1]


async def test_another_task_can_take_snapshots_while_the_consumer_waits(virtual_clock):
    dataset = Dataset.range(30).map(slowly(inc)).batch(4, collate=list)
    events, cuts = [], []

    async def consume(stream):
        async for batch in stream:
            events.append(batch)

    async with dataset.open() as stream:
        consumer = asyncio.create_task(consume(stream))
        while not consumer.done():
            cuts.append(await stream.snapshot())
            await asyncio.sleep(2.5)

    rests = [await resumed(dataset, snapshot) for snapshot in cuts]
    assert all(rest == events[len(events) - len(rest) :] for rest in rests)
    assert len(set(map(len, rests))) > 5


async def test_a_function_cannot_take_a_snapshot():
    async def call(_):
        await stream.snapshot()

    async with Dataset.range(1).map(call).open() as stream:
        with pytest.raises(CheckpointError, match="running calls"):
            await anext(stream)


async def test_what_does_not_fit_is_refused_before_any_actor_changes(virtual_clock):
    def build(inner=3, batch=2):
        return Dataset.range(9).flat_map(lambda _: Dataset.range(inner)).batch(batch)

    _, snapshot = await interrupted(build(), 1, state={"a": Variable(1), "b": Variable(2)})
    a, b = Variable(0), Variable(0)
    both = {"a": a, "b": b}
    flipped = bytearray(snapshot)
    flipped[len(snapshot) // 2] ^= 1

    for dataset, data, state, message in [
        (build(), flipped, both, "damaged"),
        (build(), snapshot[:-1], both, "damaged"),
        (build(), b"", both, "damaged"),
        (build(batch=3), snapshot, both, "batch_size=2.*batch_size=3"),
        (build().map(abs), snapshot, both, r"nothing where this one has map\(abs\)"),
        (build(inner=4), snapshot, both, "inner dataset"),
        (build(), snapshot, {"a": a}, r"\['a', 'b'\]"),
        (build(), snapshot, {"a": a, "b": Variable(0.5)}, "dtype"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            await resumed(dataset, data, state=state)
        assert (await a.read(), await b.read()) == (0, 0)


async def test_saving_needs_a_file_in_a_folder_that_exists(tmp_path):
    async with Dataset.range(1).open() as stream:
        with pytest.raises(CheckpointError, match="checkpoint="):
            await stream.save()
    with pytest.raises(CheckpointError, match="folder"):
        await Dataset.range(1).open(checkpoint=tmp_path / "missing" / "run").__aenter__()


def unseeded(_=None):
    return Dataset.range(10).shuffle()


DRAWING_SEEDS = {
    "flat_map": lambda: Dataset.range(1).flat_map(unseeded),
    "interleave": lambda: Dataset.range(2).interleave(unseeded, 2),
    "from_iterable": lambda: Dataset.from_iterable(unseeded()),
    "from_iterable, repeated": lambda: Dataset.from_iterable(unseeded().map(abs).repeat(2)),
    "from_generator": lambda: Dataset.from_generator(unseeded),
    "one order, repeated": lambda: Dataset.range(1).flat_map(
        lambda _: Dataset.range(9).shuffle(9, reshuffle_each_iteration=False).repeat(400)
    ),
}


@pytest.mark.parametrize("build", DRAWING_SEEDS.values(), ids=DRAWING_SEEDS)
async def test_an_inner_dataset_goes_on_with_the_seed_that_it_drew(build):
    async with build().open(read_ahead=False) as stream:
        for _ in range(3):
            await anext(stream)
        snapshot = await stream.snapshot()
        rest = await read_events(stream)

    assert await resumed(build(), snapshot) == rest


async def test_max_errors_may_be_lowered_below_the_errors_so_far(virtual_clock):
    def build(most):
        return Dataset.range(30).map(faulty).ignore_errors(max_errors=most)

    _, snapshot = await interrupted(build(100), 12, read_ahead=False)

    assert sum(type(event) is not int for event in await resumed(build(1), snapshot)) == 2


async def test_signed_urls_beside_their_labels_stay_out_of_a_checkpoint(virtual_clock):
    def build(signature):
        urls = [f"https://127.0.0.1/{n}?signature={signature}" for n in range(5)]
        return Dataset.from_tensor_slices({"url": urls, "n": list(range(5))}).shuffle(5, seed=1)

    _, snapshot = await interrupted(build("SECRET"), 1)

    assert b"SECRET" not in snapshot
    assert await resumed(build("FRESH"), snapshot) == (await build("FRESH").collect())[1:]
