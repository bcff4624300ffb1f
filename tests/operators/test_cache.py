"""A cache whose pass is stopped is kept if it is known to be whole, and else not lost silently."""

import asyncio

import pytest

from pipeline import Dataset
from tests.catalogue import events_of, faulty
from tests.checkpoints.test_resuming import interrupted, resumed
from tests.reference import Failed

FIVE = list(range(5))


class Source:
    """Five numbers, which counts how many it has made."""

    def __init__(self):
        self.calls = 0
        self.known = Dataset.range(5).map(self._count)
        self.unknown = self.known.filter(lambda _: True)

    def _count(self, x):
        self.calls += 1
        return x


@pytest.fixture
def source():
    return Source()


@pytest.fixture(params=["memory", "file"])
def path(request, tmp_path):
    return tmp_path / "cache" if request.param == "file" else None


STOPPERS = {
    "take": lambda d: d.take(5),
    "take after a batch": lambda d: d.batch(5).take(1).unbatch(),
    "take after a prefetch": lambda d: d.prefetch(1).take(5),
    "zip": lambda d: Dataset.zip(Dataset.range(5), d).map(lambda _, x: x),
    "inner take": lambda d: Dataset.range(1).flat_map(lambda _: d.take(5)),
}


@pytest.mark.parametrize("stop", STOPPERS.values(), ids=STOPPERS)
async def test_a_pass_with_as_many_elements_as_are_known_is_kept(source, path, stop):
    assert await stop(source.known.cache(path)).repeat(9).collect() == FIVE * 9
    assert source.calls == 5


async def test_so_is_one_that_the_consumer_leaves_after_the_last_element(source, path):
    cached = source.known.cache(path)

    for _ in range(3):
        async with cached.open() as stream:
            assert [await anext(stream) for _ in range(5)] == FIVE

    assert source.calls == 5


async def test_a_stopped_pass_that_lacks_an_element_is_not_kept(source, path):
    cached = source.known.cache(path)

    assert await cached.take(4).collect() == FIVE[:4]
    assert await cached.collect() == FIVE


async def test_a_stopped_pass_with_an_error_is_not_kept(path):
    cached = Dataset.range(4).map(faulty).concatenate(Dataset.range(1)).cache(path)

    for _ in range(2):
        assert await events_of(cached.take(4)) == [0, 1, 2, Failed("3"), 0]


async def test_a_pass_of_unknown_length_warns_when_its_input_runs_again(source, path):
    with pytest.warns(UserWarning, match=r"take\(n\).cache\(\)"):
        assert await source.unknown.cache(path).take(5).repeat(2).collect() == FIVE * 2

    assert source.calls == 10


async def test_so_does_one_that_a_loop_of_epochs_always_leaves(source, path):
    cached = source.unknown.cache(path)

    async def train():
        for _ in range(3):
            async with cached.open(read_ahead=False) as stream:
                assert [await anext(stream) for _ in range(5)] == FIVE

    with pytest.warns(UserWarning, match="cache was discarded"):
        await train()


async def test_so_does_a_cache_file_that_is_declared_anew_for_each_pass(source, tmp_path):
    dataset = Dataset.range(3).flat_map(lambda _: source.unknown.cache(tmp_path / "cache").take(5))

    with pytest.warns(UserWarning, match="cache was discarded"):
        await dataset.drain()


async def look_by_reading(dataset):
    async with dataset.open() as stream:
        await anext(stream)


async def look_by_take(dataset):
    await dataset.take(1).drain()


@pytest.mark.parametrize("look", [look_by_reading, look_by_take])
async def test_a_look_at_the_first_element_is_no_cause_for_a_warning(source, path, look):
    cached = source.unknown.cache(path)

    await look(cached)

    assert await cached.repeat(2).collect() == FIVE * 2


@pytest.mark.parametrize(
    "build",
    [
        lambda d, path: d.take(5).cache(path).repeat(3),
        lambda d, path: d.cache(path).repeat().take(15),
        lambda d, path: d.cache(path).take(6).repeat(3),
    ],
)
async def test_a_cache_that_sees_its_end_gives_no_warning(source, path, build):
    assert await build(source.unknown, path).collect() == FIVE * 3
    assert source.calls == 5


async def test_runs_that_overlap_give_no_warning(source, path):
    cached = source.unknown.cache(path)

    assert await asyncio.gather(*[cached.collect() for _ in range(3)]) == [FIVE] * 3


async def test_a_run_that_is_resumed_again_and_again_gives_no_warning(source, path, virtual_clock):
    dataset, events, snapshot = source.unknown.cache(path).repeat(2), [], None

    for _ in range(4):
        more, snapshot = await interrupted(dataset, 1, restore=snapshot)
        events += more

    assert events + await resumed(dataset, snapshot) == FIVE * 2


async def test_a_list_that_has_grown_is_not_cached_at_its_first_length():
    cached = Dataset.from_iterable(items := [0, 1, 2]).cache()
    items += [3, 4]
    assert await cached.take(3).collect() == [0, 1, 2]
    assert await cached.collect() == FIVE
