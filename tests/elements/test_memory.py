"""Byte limits weigh the values of other libraries, and a cache lets go of what a view is of."""

import asyncio
import subprocess
import sys
import weakref
from collections import UserDict
from types import MappingProxyType

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from pipeline import Dataset
from tests.libraries import pl

MIB = 2**20


def torch():
    return pytest.importorskip("torch")


def hugging_face():
    return pytest.importorskip("datasets")


def texts():
    return ["x" * 1000] * 1024


ABOUT_A_MEBIBYTE = {
    "grey image": lambda: Image.new("L", (1024, 1024)),
    "colour image": lambda: Image.new("RGB", (512, 512)),
    "images in a batch": lambda: np.fromiter([Image.new("L", (256, 256))] * 16, object),
    "images in a clip": lambda: {"clip": [[Image.new("F", (32, 32))] * 16] * 16},
    "user dict": lambda: UserDict(x=bytes(MIB)),
    "mapping proxy": lambda: MappingProxyType({"x": bytes(MIB)}),
    "pandas numbers": lambda: pd.DataFrame(np.ones((1024, 128))),
    "pandas text": lambda: pd.DataFrame({"id": range(1024), "text": texts()}),
    "pandas objects": lambda: pd.Series(texts(), dtype=object),
    "polars frame": lambda: pl.DataFrame({"text": texts()}),
    "polars series": lambda: pl.Series(np.ones(MIB // 8)),
    "arrow": lambda: pa.table({"text": texts()}),
    "hugging face": lambda: hugging_face().Dataset.from_dict({"text": texts()}),
    "tensor": lambda: torch().ones(MIB // 2, dtype=torch().bfloat16),
    "sparse tensor": lambda: torch().ones(MIB // 12).to_sparse(),
}


@pytest.mark.parametrize("kind", ABOUT_A_MEBIBYTE)
async def test_max_bytes_bounds_what_is_read_ahead(kind, virtual_clock):
    value, made = ABOUT_A_MEBIBYTE[kind](), []

    async def source():
        while True:
            await asyncio.sleep(1)
            made.append(None)
            yield value

    dataset = Dataset.from_generator(source).prefetch(500, max_bytes=8 * MIB)
    async with dataset.open() as stream:
        await anext(stream)
        await asyncio.sleep(1000)

    assert 6 <= len(made) <= 20


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: {"x": (1, [x])}], ids=["bare", "in a structure"]
)
async def test_a_cache_does_not_keep_what_a_crop_was_cut_from(wrap):
    wholes = []

    def crop(i):
        wholes.append(weakref.ref(whole := np.full(10_000, i)))
        return wrap(whole[:1])

    cached = Dataset.range(50).map(crop).cache()

    for _ in range(2):
        assert await cached.collect() == [wrap(np.array([i])) for i in range(50)]
    assert [whole() for whole in wholes] == [None] * 50


@pytest.mark.parametrize("through_numpy", [False, True])
async def test_a_cache_does_not_keep_the_storage_of_a_tensors_view(through_numpy):
    ones, storages = torch().ones, []

    def first_tokens(i):
        hidden = ones(4, 100, 8) * i
        storages.append(weakref.ref(hidden.untyped_storage()))
        return hidden[:, 0] if through_numpy else list(hidden[:, 0])

    cached = Dataset.range(5).map(first_tokens).unbatch().cache()
    rows = await cached.collect()

    assert [row.tolist() for row in rows] == [[i] * 8 for i in range(5) for _ in range(4)]
    assert [storage() for storage in storages] == [None] * 5


async def test_a_cache_does_not_multiply_an_array_that_is_seen_through_a_window():
    series = np.arange(2000)
    cached = Dataset.range(1900).map(lambda i: series[i : i + 100]).cache()

    windows = await cached.collect()

    assert [window[0] for window in windows] == list(range(1900))
    assert sum(w.nbytes for w in windows if w.base is None) <= series.nbytes / 4


async def test_a_cache_copies_no_row_of_an_array_that_the_dataset_holds():
    array = np.ones((2000, 2))[1:]

    rows = await Dataset.from_tensor_slices({"x": array}).cache().collect()

    assert {row["x"].base is array.base for row in rows} == {True}


def test_no_library_is_imported_for_plain_data():
    program = """if True:
        import sys
        from pipeline import Dataset
        with Dataset.range(4).unique().cache().padded_batch(2).prefetch(2).open_sync() as stream:
            next(stream), stream.snapshot()
        print({"torch", "PIL", "pandas", "polars", "datasets", "transformers"} & set(sys.modules))
    """

    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
