"""The columns and frames of pandas, Polars and Arrow are read unchanged, or refused."""

import datetime as dt
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from pipeline import Dataset, Spec, pad_and_stack
from tests.libraries import pl, with_polars

ID = 2**53 + 1
"""The least integer that a float64 rounds."""
NOON = dt.datetime(2020, 1, 1, 12)

FRAMES = [pd.DataFrame, *with_polars(lambda: [pl.DataFrame]), pa.table]
COLUMNS = [pd.Series, *with_polars(lambda: [pl.Series]), pa.array]


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("row", [[ID, 1], [3, 0.5], [2**60, 0.5], [ID, "a"], [0.5, "a"]])
async def test_a_frame_that_numpy_holds_unchanged_is_sliced(frame, row):
    table = frame({"a": row[:1], "b": row[1:]})

    for dataset in (Dataset.from_tensor_slices(table), Dataset.from_tensors(table).unbatch()):
        assert [each.tolist() for each in await dataset.collect()] == [row]


@pytest.mark.parametrize(
    "table",
    [
        *[frame({"id": [1, ID], "price": [0.5, 1.5]}) for frame in FRAMES],
        *[frame({"at": [NOON], "count": [1]}) for frame in FRAMES[1:]],
        pd.DataFrame({"id": np.array([2**63 + 1], "uint64"), "sign": [-1]}),
        pd.DataFrame({"id": pd.array([ID, None], "Int64")}),
        pd.DataFrame({"id": pd.Categorical([ID, None]), "price": [0.5, 1.5]}),
        pa.array([[ID, None], [1]]),
        pa.table({"at": pa.array([NOON], pa.timestamp("ns")), "name": ["a"]}),
        *with_polars(
            lambda: [
                pl.DataFrame({"id": [ID, None], "name": ["a", "b"]}),
                pl.DataFrame({"item": [{"id": ID, "price": 0.5}]}),
                pl.Series([[ID, None], [1]]),
                pl.Series([{"id": ID, "price": 0.5}]),
                pl.LazyFrame({"id": [1]}),
            ]
        ),
    ],
)
async def test_a_frame_that_would_be_misread_is_refused(table):
    with pytest.raises(TypeError, match="from_arrow"):
        Dataset.from_tensor_slices({"features": table})
    elements = Dataset.from_iterable([table, [7]])
    with pytest.raises(TypeError, match="from_arrow"):
        await elements.rebatch(2).collect()
    assert await elements.unbatch().ignore_errors().collect() == [7]


async def test_a_frame_in_a_cell_is_not_rounded_by_a_writer(tmp_path):
    rows = Dataset.from_tensors({"cell": pd.DataFrame({"id": [ID], "price": [0.5]})})

    with pytest.raises(TypeError, match="column 'id'"):
        await rows.to_parquet(tmp_path / "rows")


@pytest.mark.parametrize(
    "column",
    [
        lambda x: pd.Series(x, dtype="Int64"),
        lambda x: pd.Series(pd.Categorical(x)),
        lambda x: pa.chunked_array([x]).dictionary_encode(),
        *COLUMNS[1:],
    ],
)
async def test_a_null_does_not_round_the_integers_of_a_column(column):
    assert await Dataset.from_tensor_slices(column([ID, None])).collect() == [ID, None]
    assert await Dataset.from_tensors(column([ID, None])).unbatch().collect() == [ID, None]


@pytest.mark.parametrize("frame", FRAMES)
async def test_a_frames_columns_are_not_taken_for_its_rows_in_silence(frame):
    tables = Dataset.from_tensors(table := frame({"a": [1, 2]}))

    with pytest.warns(UserWarning, match="from_arrow"):
        await tables.flat_map(lambda table: table).collect()
    with pytest.warns(UserWarning, match="from_arrow"):
        Dataset.from_iterable(table)
    assert await tables.flat_map(Dataset.from_arrow).collect() == [{"a": 1}, {"a": 2}]


class Wrapped:
    """All that another library's array needs."""

    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self._values, dtype)


@pytest.mark.parametrize("array", [*COLUMNS, Wrapped])
async def test_other_libraries_arrays_are_stacked_as_numpy(array):
    even = Dataset.from_iterable([array([1, 2]), array([3, 4])])
    ragged = [array([1]), array([2, 3])]

    [stacked] = await even.ensure_spec(Spec([2], "int64")).batch(2).collect()
    [objects] = await Dataset.from_iterable(ragged).batch(2).collect()

    np.testing.assert_array_equal(stacked, np.array([[1, 2], [3, 4]]), strict=True)
    assert list(map(id, objects)) == list(map(id, ragged))
    assert pad_and_stack(ragged).tolist() == [[1, 0], [2, 3]]


@pytest.mark.parametrize("table", [*[f({"a": [1]}) for f in FRAMES], pd.Series({"a": 1})])
async def test_frames_and_their_labelled_rows_stay_objects(table):
    twice = Dataset.from_tensors(table).repeat(2)

    for batches in (twice.batch(2), twice.padded_batch(2)):
        assert [row is table for row in await batches.unbatch().collect()] == [True, True]


def test_from_arrow_refuses_an_endless_series_of_rows():
    with pytest.raises(TypeError, match="from_iterable"):
        Dataset.from_arrow(itertools.repeat({"id": 1}))


async def test_datasets_of_hugging_face_and_pytorch_are_refused_with_the_cure():
    torch, datasets = pytest.importorskip("torch"), pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"label": [0, 1]})

    for source, cure in [
        (table, "from_indexable"),
        (datasets.DatasetDict(train=table), "from_indexable"),
        (torch.utils.data.TensorDataset(torch.ones(2)), "from_indexable"),
        (table.to_iterable_dataset(), "from_iterable"),
    ]:
        with pytest.raises(TypeError, match=cure):
            Dataset.from_tensor_slices(source)
        with pytest.raises(TypeError, match=cure):
            Dataset.from_arrow(source)
        with pytest.raises(TypeError, match=cure):
            await Dataset.from_tensors(source).unbatch().collect()
    assert await Dataset.from_tensor_slices(table["label"]).collect() == [0, 1]
