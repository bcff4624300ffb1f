"""A hosted actor does what a local one does, from every worker."""

import asyncio
import inspect
import os
import random
import signal

import numpy as np
import pytest

from pipeline import CheckpointError, Dataset, LookupTable, Variable, Vocabulary, raw_ops
from pipeline.distributed import host
from tests.sources import read_on

pytestmark = pytest.mark.usefixtures("ray")


async def outcome(actor, method, *args, **kwargs):
    """What a call gives or raises, in a form that can be compared."""
    try:
        result = getattr(actor, method)(*args, **kwargs)
        result = await result if inspect.isawaitable(result) else result
    except Exception as error:
        return type(error), str(error)
    if method == "export":
        return sorted(zip(*[part.tolist() for part in result], strict=True), key=repr)
    return type(result), repr(result)


def messages(rng, key, value):
    """A call of each method of a table, of which some are invalid."""
    shape = rng.choice([(), (0,), (1,), (7,), (2, 3)])

    def nested(make, shape):
        return [nested(make, shape[1:]) for _ in range(shape[0])] if shape else make(rng)

    fault = rng.choice(["keys", "values", None, None, None, None])
    keys = nested((lambda _: 0.5) if fault == "keys" else key, shape)
    values = nested(value, (4,) if fault == "values" else shape)
    loaded = value(rng)
    return {
        "find": rng.choice([(keys,), (keys, values), (keys, loaded)]),
        "contains": (keys,),
        "insert": (keys, values),
        "accumulate": (keys, rng.choice([values, 2])),
        "find_or_insert": (keys, values),
        "find_or_load": (keys, lambda missing: dict.fromkeys(missing, loaded)),
        "remove": (keys,),
        "import_": (keys, values),
        "export": (),
        "size": (),
        "clear": (),
    }


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        (("int32", "float32", [0, 0]), lambda r: r.randint(-9, 9), lambda r: [r.randint(0, 9), 1]),
        ((str, object, "none"), lambda r: r.choice("abcdé\ud800\0"), lambda r: {1: r.random()}),
    ],
    ids=["numbers", "objects"],
)
async def test_a_sharded_table_answers_as_a_local_one(settings, key, value):
    local, rng = LookupTable(*settings), random.Random(0)
    methods = {n for n, _ in inspect.getmembers(LookupTable, inspect.iscoroutinefunction)}
    assert {n for n in methods if n[0] != "_"} == {"save", *messages(rng, key, value)}

    async with host(LookupTable(*settings), shards=2) as hosted:
        for _ in range(120):
            method, args = rng.choice(list(messages(rng, key, value).items()))
            ours = await outcome(rng.choice([hosted, hosted.sync]), method, *args)
            assert ours == await outcome(local, method, *args), (method, args)


async def test_a_sharded_table_is_saved_as_one_and_keeps_its_limits(tmp_path):
    table = LookupTable("int64", "int64", -1, max_size=40, ttl=1000, name="recent")
    await table.insert(range(10), range(10))

    async with host(table, shards=2) as hosted:
        assert (await hosted.find(keys=[3, 99])).tolist() == [3, -1]
        await hosted.insert(range(100, 400), range(300))
        assert (await hosted.size(), await table.size()) == (40, 10)
        assert (hosted.stats().hits, hosted.stats().misses) == (1, 1)
        await hosted.save(tmp_path / "table")
        loaded = LookupTable.load(tmp_path / "table")
        assert await outcome(loaded, "export") == await outcome(hosted, "export")

    await loaded.insert(0, 0)
    assert await loaded.size() == 40
    assert (await loaded.contains([0, 399])).all()
    with pytest.raises(RuntimeError, match="hosted LookupTable 'recent'> is gone"):
        await eventually_fails(hosted.size)


async def eventually_fails(call):
    async with asyncio.timeout(60):
        while True:
            await call()


async def test_a_checkpoint_takes_workers_and_hosted_actors_in_one_cut(cluster):
    def build(words, counts, executor):
        async def count(word):
            await counts.accumulate(await words.add(word), 1)
            return word

        def read(start):
            return Dataset.range(start, start + 12).map(str).map(count).prefetch(2)

        dataset = Dataset.range(6).parallel_interleave(read, 3, 1, False, 2, executor=executor)
        return dataset.map(count, 2, executor=executor)

    async def tally(words, counts):
        ids, values = await counts.export()
        return dict(zip(await words.tokens(ids), values.tolist(), strict=True))

    def fresh():
        return {"words": Vocabulary(), "counts": LookupTable("int64", "int64", 0)}

    unbroken, local = fresh(), fresh()
    whole = await build(**unbroken, executor="auto").collect()

    async with host(local["words"]) as words, host(local["counts"], shards=2) as counts:
        state, dataset = {"words": words, "counts": counts}, build(words, counts, cluster)
        seen, snapshot = [], None
        for _ in range(2):
            async with dataset.open(state=state, restore=snapshot) as stream:
                seen += [await anext(stream) for _ in range(5)]
                snapshot = await stream.snapshot()
                await anext(stream)  # This work is lost, as in a crash.
        async with dataset.open(state=state, restore=snapshot) as stream:
            assert seen + await read_on(stream) == whole
        assert await tally(**state) == await tally(**unbroken)
        with pytest.raises(CheckpointError):
            await dataset.open(
                state={"words": counts, "counts": words}, restore=snapshot
            ).__aenter__()

    async with build(**local, executor="auto").open(state=local, restore=snapshot) as stream:
        assert seen + await read_on(stream) == whole
    assert await tally(**local) == await tally(**unbroken)


async def test_a_variable_from_workers_and_until_it_dies(cluster):
    async with host(Variable(np.zeros(3, "int64"))) as totals:
        pairs = Dataset.range(30).map(lambda x: (x % 3, x))
        await pairs.map(totals.scatter_add, 2, executor=cluster).drain()
        await pairs.map(totals.sync.scatter_add, 2, executor=cluster).drain()
        with pytest.raises(ZeroDivisionError):
            await raw_ops.resource_scatter_div(totals, [0, 1], [5, 0])
        assert (await totals.read()).tolist() == [270, 290, 310]

        with pytest.raises(RuntimeError, match="not connected to Ray"):
            await pairs.map(totals.scatter_add, executor="process").drain()
        with pytest.raises(TypeError, match="takes a local"):
            host(totals)


async def test_a_loader_runs_once_a_key_and_a_dead_host_is_an_error(cluster, log):
    async def load(keys):
        log.add(keys)
        await asyncio.sleep(0.05)
        return dict.fromkeys(keys, os.getpid())

    async with host(LookupTable(str, "int64", 0)) as table:
        dataset = Dataset.range(8).map(
            lambda _: table.find_or_load("pid", load), 4, executor=cluster
        )
        [pid] = set(await dataset.collect())
        assert log.lines() == ["['pid']"]

        os.kill(pid, signal.SIGKILL)
        with pytest.raises(RuntimeError, match="is gone"):
            await dataset.drain()


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="LookupTable"):
        host({})
    with pytest.raises(ValueError, match="only a LookupTable"):
        host(Vocabulary(), shards=2)
    with pytest.raises(ValueError, match="max_size"):
        host(LookupTable(str, str, "", max_size=1), shards=2)
