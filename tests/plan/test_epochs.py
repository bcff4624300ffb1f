"""Which epoch a run is in, and the warnings of the traps around that."""

import asyncio
import functools
import gc
import json
import operator
import subprocess
import sys
import types
import weakref

import numpy as np
import pytest

from pipeline import Dataset
from tests.catalogue import inc, odd, residue, total

SIZE = 30


def shuffled():
    return Dataset.range(SIZE).shuffle(SIZE, seed=1)


def shuffled_part(start, _window=None):
    return Dataset.range(start, start + SIZE).shuffle(SIZE, seed=1)


def jitter(x, rng):
    return x + rng.random()


def as_it_is(state, x):
    return state, x


def whole_window(_, window):
    return window


async def read(dataset, **options):
    async with dataset.open(**options) as stream:
        return [x async for x in stream]


async def epochs_of(derive, *numbers, parent=shuffled):
    """What `derive` gives in those epochs. Each has a parent of its own, and so no twin."""
    results = [await read(derive(parent()), epoch=number) for number in numbers]
    assert len(set(map(repr, results))) == len(set(numbers)), "the epochs must differ"
    return results


class Traced:
    """A decorator of methods which, as many do, has no name of its own."""

    def __init__(self, function):
        self.function = function

    def __get__(self, instance, owner):
        return types.MethodType(self, instance)

    def __call__(self, instance, x):
        return self.function(instance, x)


class Model:
    def predict(self, x):
        return x

    def __call__(self, x):
        return x

    @classmethod
    def prepare(cls, x):
        return x

    traced = Traced(predict)


MODEL, ARRAY, TABLE = Model(), np.arange(SIZE), {x: x for x in range(SIZE)}
ADD_ONE = functools.partial(operator.add, 1)

MADE_AGAIN = {
    "batch": lambda d: d.batch(4, collate=list),
    "a chain": lambda d: d.map(inc, 2).filter(odd).batch(2).map(total).prefetch(),
    "take": lambda d: d.take(20),
    "shard": lambda d: d.shard(2, 1),
    "split": lambda d: d.split([0.7, 0.3], key=int)[0],
    "repeat": lambda d: d.repeat(2),
    "cache": lambda d: d.cache(),
    "scan": lambda d: d.scan((0, "a"), as_it_is),
    "equal lists": lambda d: d.batch(2).rebatch([2, 3]).unbatch(),
    "group_by_window": lambda d: d.group_by_window(residue, whole_window, 2),
    "tap": lambda d: d.tap(lambda branch: branch.map(inc)),
    "zip": lambda d: Dataset.zip(Dataset.counter(), d),
    "concatenate": lambda d: Dataset.range(2).concatenate(d),
    "a builtin": lambda d: d.map(abs),
    "a ufunc": lambda d: d.map(np.negative),
    "a callable object": lambda d: d.map(MODEL),
    "a bound method": lambda d: d.map(MODEL.predict),
    "a class method": lambda d: d.map(Model.prepare),
    "a decorated method": lambda d: d.map(MODEL.traced),
    "a method of a dict": lambda d: d.map(TABLE.get),
    "an array's __getitem__": lambda d: d.map(ARRAY.__getitem__),
    "one partial": lambda d: d.map(ADD_ONE),
}


@pytest.mark.parametrize("derive", MADE_AGAIN.values(), ids=MADE_AGAIN)
async def test_a_dataset_that_is_made_again_goes_on_after_its_twin(derive):
    parent = shuffled()
    assert [await derive(parent).collect() for _ in range(3)] == await epochs_of(derive, 0, 1, 2)


RESHUFFLING = {
    "shuffle": lambda d: d.shuffle(9, seed=1),
    "random_map": lambda d: d.random_map(jitter, seed=1),
    "sample": lambda d: Dataset.sample_from_datasets([d, d.map(inc)], None, 1, False, True),
    "flat_map": lambda d: d.flat_map(shuffled_part),
    "interleave": lambda d: d.interleave(shuffled_part, 2),
    "parallel_interleave": lambda d: d.parallel_interleave(shuffled_part, 2),
    "group_by_window": lambda d: d.group_by_window(int, shuffled_part, 1),
}


@pytest.mark.parametrize("derive", RESHUFFLING.values(), ids=RESHUFFLING)
async def test_the_randomness_may_lie_in_what_is_made_again(derive):
    parent = Dataset.range(9)
    expected = await epochs_of(derive, 0, 1, 2, parent=lambda: Dataset.range(9))
    assert [await derive(parent).collect() for _ in range(3)] == expected


@pytest.mark.parametrize(
    "source",
    [lambda: Dataset.from_generator(shuffled), lambda: Dataset.from_iterable(shuffled())],
    ids=["from_generator", "from_iterable"],
)
async def test_the_randomness_may_lie_inside_the_source(source):
    parent, derive = source(), MADE_AGAIN["batch"]
    expected = await epochs_of(derive, 0, 1, parent=source)
    assert [await derive(parent).collect() for _ in range(2)] == expected


UNLIKE = {
    "operator": (lambda d: d.window(4), lambda d: d.batch(4, collate=list)),
    "argument": (lambda d: d.take(20), lambda d: d.take(21)),
    "tuning": (lambda d: d.prefetch(1), lambda d: d.prefetch(2)),
    "name": (lambda d: d.map(inc, name="a"), lambda d: d.map(inc, name="b")),
    "function": (lambda d: d.map(inc), lambda d: d.map(abs)),
    "lambda": (lambda d: d.map(lambda x: x), lambda d: d.map(lambda x: -x)),
    "method": (lambda d: d.map(MODEL.predict), lambda d: d.map(MODEL.__call__)),
    "owner": (lambda d: d.map(MODEL.predict), lambda d: d.map(Model().predict)),
    "key": (lambda d: d.map(inc, 2, key=lambda x: 0), lambda d: d.map(inc, 2, key=lambda x: 1)),
    "order": (lambda d: d.map(inc).map(abs), lambda d: d.map(abs).map(inc)),
    "length": (lambda d: d.map(inc), lambda d: d.map(inc).map(inc)),
    "part": (lambda d: d.split([0.5] * 2, key=int)[0], lambda d: d.split([0.5] * 2, key=int)[1]),
    "state": (lambda d: d.scan(0, as_it_is), lambda d: d.scan(1, as_it_is)),
    "partner": (
        lambda d: Dataset.zip(d, Dataset.from_iterable("a" * SIZE)),
        lambda d: Dataset.zip(d, Dataset.from_iterable("b" * SIZE)),
    ),
}


@pytest.mark.parametrize(("first", "second"), UNLIKE.values(), ids=UNLIKE)
async def test_any_other_dataset_starts_at_epoch_0(first, second):
    parent = shuffled()
    await parent.drain()
    await first(parent).drain()
    assert await second(parent).collect() == (await epochs_of(second, 0, 1))[0]


async def test_caches_in_different_files_are_not_twins(tmp_path):
    parent = shuffled()
    first, second = [await parent.cache(tmp_path / name).collect() for name in "ab"]
    assert first == second


async def test_an_equal_parent_is_not_the_same_parent():
    assert await shuffled().take(9).collect() == await shuffled().take(9).collect()


async def test_the_shards_of_one_parent_see_one_order_in_each_epoch():
    parent = shuffled()
    for order in await epochs_of(lambda d: d, 0, 1, 2):
        shards = [await parent.shard(3, index).map(int).collect() for index in range(3)]
        assert shards == [order[index::3] for index in range(3)]


async def test_a_dataset_that_has_begun_counts_its_own_runs():
    parent, derive = shuffled(), MADE_AGAIN["take"]
    early = derive(parent)
    got = [await each.collect() for each in (early, derive(parent), derive(parent), early)]
    assert got == await epochs_of(derive, 0, 1, 2, 1)


async def test_a_given_epoch_wins_and_the_next_twin_goes_on_from_it():
    parent, derive = shuffled(), MADE_AGAIN["take"]
    got = [await read(derive(parent), epoch=epoch) for epoch in (None, 0, 7, None)]
    assert got == await epochs_of(derive, 0, 0, 7, 8)


@pytest.mark.parametrize(
    ("given", "expected"), [((None, 7, None), (0, 7, 1)), ((7, None, None), (7, 0, 1))]
)
async def test_a_given_epoch_does_not_move_the_count_of_the_dataset_itself(given, expected):
    dataset = shuffled()
    got = [await read(dataset, epoch=epoch) for epoch in given]
    assert got == await epochs_of(lambda d: d, *expected)


async def test_a_twin_goes_on_after_an_epoch_that_was_resumed():
    parent, derive = shuffled(), MADE_AGAIN["take"]
    async with derive(shuffled()).open(epoch=4) as stream:
        saved = await stream.snapshot()
    got = [await read(derive(parent), restore=saved), await read(derive(parent))]
    assert got == await epochs_of(derive, 4, 5)


def test_a_plain_epoch_loop_reshuffles():
    parent = shuffled()
    assert len({tuple(next(iter(parent.batch(SIZE)))) for _ in range(3)}) == 3


@pytest.mark.parametrize("made_again", [False, True])
async def test_writers_and_reduce_are_runs(tmp_path, made_again):
    parent, derive = shuffled(), MADE_AGAIN["take"]
    once, got = derive(parent), []
    for name in "ab":
        await (derive(parent) if made_again else once).to_jsonl(tmp_path / name)
        got.append(list(map(json.loads, (tmp_path / name).read_text().split())))
        got.append(await (derive(parent) if made_again else once).reduce([], lambda s, x: [*s, x]))
    got.append(await (derive(parent) if made_again else once).collect())
    assert got == await epochs_of(derive, 0, 1, 2, 3, 4)


HOLDERS = {
    "callable": lambda d, thing: d.map(thing),
    "bound method": lambda d, thing: d.map(thing.predict),
    "closure": lambda d, thing: d.map(lambda x: thing(x)),
    "partial": lambda d, thing: d.map(functools.partial(Model.predict, thing)),
    "state": lambda d, thing: d.scan((thing,), as_it_is),
    "data": lambda d, thing: Dataset.zip(d, Dataset.from_tensors(thing)),
    "cache": lambda d, thing: d.map(lambda _: thing).cache(),
    "__getitem__ of an array": lambda d, thing: d.map(np.full(SIZE, thing).__getitem__),
}


@pytest.mark.parametrize("derive", HOLDERS.values(), ids=HOLDERS)
async def test_the_parent_keeps_nothing_of_a_dataset_that_is_gone(derive):
    parent, thing = shuffled(), Model()
    await derive(parent, thing).drain()
    alive = weakref.ref(thing)
    del thing
    await asyncio.sleep(0)  # The loop still holds the callbacks of the last tasks.
    gc.collect()
    assert alive() is None


async def test_a_source_is_not_kept_alive_by_its_history():
    array = np.arange(SIZE)
    await Dataset.from_tensor_slices(array).shuffle(9).batch(2).drain()
    alive = weakref.ref(array)
    del array
    gc.collect()
    assert alive() is None


NEW_FUNCTION = {
    "lambda": lambda d: d.map(lambda x: x),
    "closure": lambda d: d.filter(lambda x: d is not None).batch(2, collate=list),
    "partial": lambda d: d.map(functools.partial(operator.add, 1)),
    "key": lambda d: d.unique(key=lambda x: x),
    "collate": lambda d: d.batch(2, collate=lambda group: group),
    "before the shuffle": lambda d: d.map(lambda x: x).shuffle(9, seed=2),
}


@pytest.mark.parametrize("derive", NEW_FUNCTION.values(), ids=NEW_FUNCTION)
async def test_a_new_function_in_a_loop_is_warned_of(derive):
    parent = shuffled()
    first = await derive(parent).collect()
    with pytest.warns(UserWarning, match="lambda.*before the loop.*epoch=") as told:
        assert await derive(parent).collect() == first
    assert [each.filename for each in told] == [__file__]


async def test_a_new_function_is_fine_where_no_order_is_repeated_by_mistake():
    numbers, parent = Dataset.range(SIZE), shuffled()
    fixed, orders = numbers.shuffle(9, 1, reshuffle_each_iteration=False), []
    for epoch in range(2):
        await numbers.map(lambda x: x).drain()
        await numbers.flat_map(lambda x: Dataset.range(2)).drain()
        await fixed.map(lambda x: x).drain()
        orders.append(await read(parent.map(lambda x: x), epoch=epoch))
        orders.append(await numbers.shuffle(SIZE).map(lambda x: x).collect())
        orders.append(await numbers.shuffle(SIZE, seed=5 + epoch).map(lambda x: x).collect())
    assert len(set(map(tuple, orders))) == 6


@pytest.mark.parametrize(("first", "second"), [("take", "skip"), ("skip", "take")])
@pytest.mark.parametrize(
    "derive", [RESHUFFLING["shuffle"], RESHUFFLING["sample"], lambda d: d.shuffle(9).batch(2)]
)
def test_take_and_skip_from_one_reshuffling_dataset_are_warned_of(derive, first, second):
    parent = derive(Dataset.range(SIZE))
    getattr(parent, first)(5)
    with pytest.warns(UserWarning, match="split") as told:
        getattr(parent, second)(5)
    assert [each.filename for each in told] == [__file__]


async def test_take_and_skip_are_fine_where_nothing_leaks():
    numbers, parent = Dataset.range(SIZE), shuffled()
    for fixed in (numbers, numbers.shuffle(9, None, False), numbers.random_map(jitter)):
        parts = await fixed.take(5).collect() + await fixed.skip(5).collect()
        assert sorted(map(int, parts)) == list(range(SIZE))
    assert await parent.take(9).skip(2).drain() + await parent.take(3).drain() == 10


@pytest.mark.parametrize(
    "two",
    [Dataset.range(2), Dataset.from_iterable("ab").map(str), shuffled().batch(SIZE // 2)],
    ids=["range", "mapped", "batched"],
)
async def test_a_shard_that_is_known_to_be_empty_is_warned_of(two):
    assert await two.shard(4, 1).drain() == 1
    assert await two.filter(lambda _: True).shard(4, 2).drain() == 0
    with pytest.warns(UserWarning, match="Shard 2 of 4 is empty.*fewer shards") as told:
        two.shard(4, 2)
    assert [each.filename for each in told] == [__file__]


FORKING = """
import json, os, warnings
from pipeline import Dataset

def build():
    return Dataset.range(9).shuffle(9, seed=1)

def with_epoch():
    with fresh.open_sync(epoch=1) as stream:
        yield from stream

fresh, used, plain = build(), build(), Dataset.range(9)
fixed = plain.shuffle(9, 1, False)
list(used)
cases = {"fresh": lambda: fresh, "used": lambda: used, "derived": lambda: fresh.batch(2),
         "plain": lambda: plain, "fixed": lambda: fixed,
         "given an epoch": with_epoch, "built in the child": build}
for name, make in cases.items():
    if os.fork() == 0:
        with warnings.catch_warnings(record=True, action="always") as told:
            list(make())
        print(json.dumps([name, [str(each.message) for each in told]]), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.fixture(scope="module")
def told_in_child():
    """The program forks in a process of its own, as this one has threads."""
    output = subprocess.check_output([sys.executable, "-c", FORKING], timeout=60)
    return dict(map(json.loads, output.splitlines()))


@pytest.mark.parametrize("case", ["fresh", "used", "derived"])
def test_reshuffling_in_a_forked_child_is_warned_of(told_in_child, case):
    assert ["forked" in text and "epoch=" in text for text in told_in_child[case]] == [True]


@pytest.mark.parametrize("case", ["plain", "fixed", "given an epoch", "built in the child"])
def test_a_forked_child_that_is_right_gets_no_warning(told_in_child, case):
    assert told_in_child[case] == []


async def test_a_source_keeps_few_lists_alive_and_still_knows_a_twin_that_is_in_use():
    class Result:
        pass

    source, table = Dataset.range(20).shuffle(20, seed=1), dict(enumerate(range(20)))
    alive, orders = weakref.WeakSet(), set()
    for _ in range(40):
        alive.add(result := Result())
        await source.map([result].append).drain()
        orders.add(tuple(await source.map(table.get).collect()))
    gc.collect()

    assert (len(alive) <= 16, len(orders)) == (True, 40)
