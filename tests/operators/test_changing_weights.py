import numpy as np
import pytest

from pipeline import INFINITE, UNKNOWN, CheckpointError, Dataset

FORMS = {
    "function": lambda schedule: schedule,
    "dataset": lambda schedule: Dataset.counter().map(schedule),
    "dataset of arrays": lambda schedule: Dataset.counter().map(lambda at: np.array(schedule(at))),
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def mixed(weights, sizes=(10**6, 10**6), **options):
    """Its elements are the number of a dataset, and a position in that."""
    parts = [Dataset.range(size).map(lambda x, i=i: (i, x)) for i, size in enumerate(sizes)]
    return Dataset.sample_from_datasets(parts, weights, seed=3, **options)


@every_form
@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.parametrize("weights", [[1, 1, 1, 1], [0.1, 5, 0, 2], [0, 0, 3, 0]])
async def test_weights_that_stay_draw_as_a_list_does(weights, stop, form):
    sizes = 40, 3, 0 if weights[0] else 9, 150
    fixed = await mixed(weights, sizes, stop_on_empty_dataset=stop).collect()

    dataset = mixed(form(lambda _: weights), sizes, stop_on_empty_dataset=stop)

    assert await dataset.collect() == fixed
    async with dataset.open(read_ahead=False) as stream:
        assert [x async for x in stream] == fixed


@every_form
async def test_the_shares_follow_the_weights(form):
    sources = [i for i, _ in await mixed(form(lambda at: [4000 - at, at])).take(4000).collect()]

    shares = np.reshape(sources, (4, 1000)).mean(axis=1)
    assert np.allclose(shares, [1 / 8, 3 / 8, 5 / 8, 7 / 8], atol=0.05)


@every_form
async def test_a_dataset_that_ends_shifts_no_position(form):
    dataset = mixed(form(lambda at: [1, 1, 0] if at < 30 else [0, 0, 1]), (2, 100, 5))

    sources = [i for i, _ in await dataset.collect()]

    assert sorted(sources[:30]) == [0] * 2 + [1] * 28
    assert sources[30:] == [2] * 5


async def test_the_end_of_the_weights_ends_the_whole():
    weights = Dataset.from_tensor_slices(np.eye(2)[[1, 0, 1]])

    assert await mixed(weights).collect() == [(1, 0), (0, 0), (1, 1)]


def test_cardinality():
    endless, weights = [Dataset.counter()] * 2, Dataset.from_tensors([1, 2]).repeat(7)

    assert Dataset.sample_from_datasets(endless, weights).cardinality() == 7
    assert Dataset.sample_from_datasets(endless, lambda _: [1, 2]).cardinality() == INFINITE
    assert mixed(weights).cardinality() == mixed(lambda _: [1, 2]).cardinality() == UNKNOWN


@pytest.mark.parametrize("form", [FORMS["function"], FORMS["dataset"]])
@pytest.mark.parametrize(
    "bad", [[1], [0, 0], [2, -1], [1, np.nan], [1, np.inf], ["1", "1"], {0: 1, 1: 1}, 0.5, None]
)
async def test_bad_weights_fail_their_position_alone(bad, form):
    async with mixed(form([[1, 0], bad, [0, 1]].__getitem__)).open() as stream:
        assert await anext(stream) == (0, 0)
        with pytest.raises((TypeError, ValueError), match="weights"):
            await anext(stream)
        assert await anext(stream) == (1, 0)


@every_form
@pytest.mark.parametrize("after", [lambda d: d, lambda d: d.prefetch(3)], ids=["last", "buffered"])
async def test_it_resumes_at_every_position(form, after):
    dataset = after(mixed(form(lambda at: [1, at % 7, 0.1 + at / 20]), (5, 30, 25)))
    whole = await dataset.collect()

    async with dataset.open() as stream:
        snapshots = [await stream.snapshot()] + [await stream.snapshot() async for _ in stream]

    assert len(whole) == 60
    for position, snapshot in enumerate(snapshots):
        async with dataset.open(restore=snapshot) as stream:
            first = await anext(stream, None)
            again = await stream.snapshot()
        async with dataset.open(restore=again) as stream:
            assert [first, *[x async for x in stream]] == (whole[position:] or [None])


@pytest.mark.parametrize("position", [0, 1, 10, 333])
async def test_a_resumed_run_follows_a_new_function_at_once(position):
    def before(at):
        return [9, 1]

    async def after(at):
        return [1, at]

    async with mixed(before).open() as stream:
        elements = [await anext(stream) for _ in range(position)]
        snapshot = await stream.snapshot()
    async with mixed(after).open(restore=snapshot) as stream:
        elements += [await anext(stream) for _ in range(100)]

    both = mixed(lambda at: [9, 1] if at < position else [1, at])
    assert elements == await both.take(position + 100).collect()


async def test_a_function_cannot_take_the_place_of_a_list():
    async with mixed([1, 2]).open() as stream:
        snapshot = await stream.snapshot()

    with pytest.raises(CheckpointError, match="weights"):
        async with mixed(lambda _: [1, 2]).open(restore=snapshot):
            pass
