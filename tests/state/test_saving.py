import asyncio
import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ops.storage import codec
from pipeline import CheckpointError, LookupTable, UninitializedError, Variable, Vocabulary
from tests.state.arrays import assert_same

KEPT = Path(__file__).parent / "kept"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "actor"


@pytest.mark.parametrize(
    ("keys", "values", "default"),
    [
        (np.array([2**64 - 1, 0], np.uint64), np.array([[-1], [1]], np.int32).view("f4"), [0]),
        (np.array([-3, 4], np.int8), [True, False], True),
        (["a\0", "\udc80"], [b"", b"\0"], b"?"),
        ([b"a", b"a\0"], [["x", "y"], ["", "é"]], ["", ""]),
        ([1, 2], [{"a": (1, 2)}, None], "absent"),
    ],
)
async def test_a_table_is_loaded_as_it_was_saved(path, keys, values, default):
    table = LookupTable.from_arrays(keys, values, default)
    await table.save(path)

    loaded = LookupTable.load(path)

    for ours, theirs in zip(await loaded.export(), await table.export(), strict=True):
        assert_same(ours, theirs)
        assert ours.dtype == object or ours.tobytes() == theirs.tobytes()
    for each in (table, loaded):
        await each.remove(keys[:1])
    assert_same(await loaded.find(keys), await table.find(keys))


@pytest.mark.parametrize("key_dtype", [int, str])
def test_an_empty_table_is_saved(path, key_dtype):
    LookupTable(key_dtype, str, ["a"], max_size=1, ttl=1, name="empty").sync.save(path)

    loaded = LookupTable.load(path)

    assert (repr(loaded), loaded.sync.size()) == ("<LookupTable 'empty'>", 0)


def test_a_frozen_table_stays_frozen(path):
    LookupTable.from_arrays([1], [2], 0, frozen=True).sync.save(path)

    with pytest.raises(TypeError, match="frozen"):
        LookupTable.load(path).sync.insert(1, 1)


async def test_the_order_of_eviction_and_the_ages_are_saved(path, virtual_clock):
    table = LookupTable(str, int, 0, max_size=3, ttl=1000)
    for key in "abc":
        await table.insert(key, 1)
        await asyncio.sleep(100)
    await table.find("a")
    await table.save(path)

    loaded = LookupTable.load(path)
    await loaded.insert("d", 1)
    assert (await loaded.contains(list("abcd"))).tolist() == [True, False, True, True]
    await asyncio.sleep(750)
    assert (await loaded.contains(list("acd"))).tolist() == [False, True, True]


def test_entries_age_while_they_are_on_disk(path):
    table = LookupTable(str, int, 0, ttl=0.05)
    table.sync.insert("a", 1)
    table.sync.save(path)

    time.sleep(0.06)

    assert LookupTable.load(path).sync.size() == 0


async def test_other_objects_need_allow_pickle_and_a_failure_keeps_the_old_file(path):
    table = LookupTable(str, object, None)
    await table.save(path)
    await table.insert("a", SimpleNamespace(x=1))

    with pytest.raises(CheckpointError, match=r"SimpleNamespace.*allow_pickle=True"):
        await table.save(path)
    assert await LookupTable.load(path).size() == 0
    assert os.listdir(path.parent) == [path.name]

    await table.save(path, allow_pickle=True)
    with pytest.raises(CheckpointError, match="allow_pickle=True"):
        LookupTable.load(path)
    assert (await LookupTable.load(path, allow_pickle=True).find("a")).x == 1


@pytest.mark.parametrize("tokens", [[], ["b", "a"], [b"b"], [7, -1]])
async def test_a_vocabulary_is_loaded_as_it_was_saved(path, tokens):
    await Vocabulary(tokens, default_value=-5).save(path)
    new = type(tokens[0])(3) if tokens else "new"

    loaded = Vocabulary.load(path)

    assert await loaded.find(new) == -5
    assert (await loaded.add([*tokens, new])).tolist() == list(range(len(tokens) + 1))


async def test_a_variable_is_loaded_as_it_was_saved(path):
    variable = Variable.uninitialized("float16", [None])
    await variable.save(path)
    with pytest.raises(UninitializedError):
        await Variable.load(path).read()

    await variable.assign([1])
    await variable.grow(2, fill=-0.0)
    await variable.save(path)

    assert_same(await Variable.load(path).read(), np.array([1, -0.0], np.float16))
    await Variable.load(path).assign([1, 2, 3])


async def test_a_save_is_of_one_moment(path):
    variable = Variable(np.zeros(500_000, int))
    ones = np.ones(500_000, int)

    await asyncio.gather(variable.assign_add(ones), variable.save(path), variable.assign_add(ones))

    assert_same(await Variable.load(path).read(), ones)


def test_a_file_that_cannot_be_used_is_named(path):
    Variable(1).sync.save(path)
    with pytest.raises(CheckpointError, match=r"actor: expected a saved Vocabulary.*Variable"):
        Vocabulary.load(path)

    for data in (path.read_bytes()[:-1], b""):
        path.write_bytes(data)
        with pytest.raises(CheckpointError, match=r"actor: .*damaged"):
            Variable.load(path)


def test_files_of_version_1_still_open():
    table = LookupTable.load(KEPT / "lookup_table.v1")
    table.sync.insert(4, [4, 4])
    assert table.sync.find([1, 2, 3]).tolist() == [[1, 1.5], [0, -1], [3, 3.5]]

    vocab = Vocabulary.load(KEPT / "vocabulary.v1")
    assert (vocab.sync.find(["é", "<pad>", "unknown"]).tolist(), vocab.sync.size()) == (
        [1, 0, 2],
        3,
    )

    assert_same(Variable.load(KEPT / "variable.v1").sync.read(), np.array([[1, 2], [7, 7]], "i2"))


async def through_a_checkpoint(source, target):
    state = codec.loads(codec.dumps(await source._export_state(), kind="test"), kind="test")
    target._check_state(state)
    await target._import_state(state)


async def test_a_state_replaces_the_contents_of_an_actor_that_it_fits():
    grown, variable = Variable(np.zeros(0, int)), Variable(np.zeros(0, int))
    await grown.grow(2, fill=5)
    table, vocab = LookupTable(int, int, 0, max_size=2, ttl=60), Vocabulary(["old"])
    await table.insert(9, 9)

    await through_a_checkpoint(grown, variable)
    await through_a_checkpoint(LookupTable.from_arrays([1, 2, 3], [1, 2, 3], 0), table)
    await through_a_checkpoint(Vocabulary(["a", "b"]), vocab)

    assert (await variable.read()).tolist() == [5, 5]
    assert (await table.find([9, 1, 2, 3])).tolist() == [0, 0, 2, 3]
    assert (await vocab.add(["b", "old"])).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (Variable([1]), Vocabulary()),
        (Variable([1]), Variable([1.0])),
        (Variable([1]), Variable([1, 2])),
        (Variable([[1]]), Variable.uninitialized(int, [None])),
        (Vocabulary([1]), Vocabulary(["a"])),
        (Vocabulary(["a"]), Vocabulary(["a"], num_oov_buckets=1)),
        (LookupTable(int, int, 0), LookupTable(str, int, 0)),
        (LookupTable(int, int, 0), LookupTable(int, float, 0)),
        (LookupTable(int, int, 0), LookupTable(int, int, [0])),
    ],
)
async def test_a_state_that_does_not_fit_is_refused(source, target):
    for state in (await source._export_state(), None, {"step": 1}):
        with pytest.raises(CheckpointError):
            target._check_state(state)
