"""Any mapping is structure, and one that cannot be taken apart stays whole."""

from collections import ChainMap, UserDict
from collections.abc import MutableMapping
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

from pipeline import Batcher, Dataset, Spec, pad_and_stack


class Record(MutableMapping):
    """A shallow copy of one shares its items."""

    def __init__(self, items):
        self._items, self.reads = dict(items), 0

    def __getitem__(self, key):
        self.reads += 1
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@pytest.fixture(params=[UserDict, MappingProxyType, ChainMap, Record])
def mapping(request):
    return request.param


def lists(batch):
    return {key: leaf.tolist() for key, leaf in batch.items()}


async def test_mappings_are_stacked_and_cut_by_key(mapping):
    elements = [mapping({"x": [i, i], "y": str(i)}) for i in range(3)]
    batches = Dataset.from_iterable(elements).batch(2)

    first, _ = await batches.collect()
    [joined] = await batches.rebatch(3).collect()
    rows = await batches.unbatch().collect()

    assert type(first) is (UserDict if mapping is UserDict else dict)
    assert lists(first) == {"x": [[0, 0], [1, 1]], "y": ["0", "1"]}
    assert lists(joined) == {"x": [[0, 0], [1, 1], [2, 2]], "y": ["0", "1", "2"]}
    assert [(row["x"].tolist(), row["y"]) for row in rows] == [([i, i], str(i)) for i in range(3)]
    assert elements[0] == {"x": [0, 0], "y": "0"}


def test_mappings_are_padded_by_key_in_any_order_and_beside_dicts(mapping):
    elements = [mapping({"x": [1], "y": [2]}), {"y": [3, 4], "x": [5, 6]}]

    batch = pad_and_stack(elements, padding_values=mapping({"x": -1, "y": -2}))

    assert lists(batch) == {"x": [[1, -1], [5, 6]], "y": [[2, -2], [3, 4]]}


@pytest.mark.parametrize("other", [{"y": [1]}, {"x": [1], "y": [1]}, {"x": [1, 2]}, None, "text"])
async def test_mappings_that_cannot_be_stacked_stay_objects(mapping, other):
    elements = [mapping({"x": [1]}), mapping(other) if type(other) is dict else other]
    batches = Dataset.from_iterable(elements).map(lambda x: {"in": x}).batch(2)

    [batch] = await batches.collect()

    assert batch["in"].dtype == object
    assert [id(row["in"]) for row in await batches.unbatch().collect()] == list(map(id, elements))


def test_mappings_with_other_keys_stay_objects_when_padded(mapping):
    elements = [mapping({"x": [1]}), mapping({"y": [1, 2]})]

    assert pad_and_stack(elements).tolist() == elements


async def test_a_mapping_is_sliced_checked_and_written(mapping, tmp_path):
    rows = Dataset.from_tensor_slices(mapping({"x": np.arange(2)}))
    checked = rows.map(mapping).ensure_spec({"x": Spec((), "int64")})

    await checked.map(lambda row: {"in": row}).to_jsonl(tmp_path / "rows")

    assert rows.element_spec == {"x": Spec((), "int64")}
    assert (tmp_path / "rows").read_text() == '{"in":{"x":0}}\n{"in":{"x":1}}\n'
    assert len(await checked.ensure_spec(Spec((), object)).collect()) == 2
    with pytest.raises(ValueError, match=r"element\['x'\] has shape \(\)"):
        await checked.ensure_spec({"x": Spec([1], "int64")}).collect()


async def test_a_mappings_keys_are_not_taken_for_its_rows_in_silence():
    columns = UserDict(x=[1, 2])
    once = Dataset.from_tensors(columns)

    with pytest.warns(UserWarning, match="from_tensor_slices"):
        assert await once.flat_map(lambda columns: columns).collect() == ["x"]
    with pytest.raises(TypeError, match="from_tensor_slices"):
        await once.transform(lambda: SimpleNamespace(process=lambda columns: columns)).collect()
    with pytest.raises(TypeError, match="from_tensor_slices"):
        Dataset.from_indexable(columns)
    assert await Dataset.from_indexable({1: "b", 0: "a"}).collect() == ["a", "b"]


async def test_the_arrays_of_an_npz_file_are_sliced(tmp_path):
    np.savez(tmp_path / "data", x=[1, 2], y=[3, 4])
    with np.load(tmp_path / "data.npz") as arrays:
        dataset = Dataset.from_tensor_slices(arrays)

    assert await dataset.collect() == [{"x": 1, "y": 3}, {"x": 2, "y": 4}]


async def test_a_mapping_that_is_only_passed_on_is_not_read():
    database = Record({"x": 1})

    [element] = await Dataset.from_tensors(database).prefetch(2).cache().collect()

    assert element is database
    assert database.reads == 0


async def test_a_batcher_takes_and_answers_with_mappings(mapping):
    async with Batcher(lambda batch: mapping({"y": batch["x"] * 2}), 1) as double:
        assert await double(mapping({"x": 2})) == {"y": 4}
