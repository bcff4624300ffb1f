import contextlib
import enum
import itertools
import os
import random
import warnings
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ops.files.arrow.parquet_encoder import ParquetEncoder
from pipeline import Dataset
from tests.files.arrow_tables import UUIDS, comparable, random_table
from tests.libraries import pl

NOON = datetime(2024, 3, 5, 12)


@dataclass
class Point:
    x: int


@pytest.fixture
def small_row_groups(monkeypatch):
    monkeypatch.setattr(ParquetEncoder, "write_bytes", 1)


@pytest.fixture
def stored(tmp_path):
    """Writes values as a column, and gives what is read back."""

    async def stored(values, kind=None):
        schema = None if kind is None else pa.schema({"x": kind})
        rows = Dataset.from_iterable([{"x": value} for value in values])
        await rows.to_parquet(tmp_path / "t", schema=schema)
        return [row["x"] for row in await Dataset.from_parquet(tmp_path / "t").collect()]

    return stored


async def test_parquet_keeps_dtypes(tmp_path):
    row = {"x": np.int16(1), "grid": np.eye(2, dtype="float32"), "scalar": np.array(True)}
    await Dataset.from_iterable([row, row]).to_parquet(tmp_path / "t")
    table = pq.read_table(tmp_path / "t")
    assert table.schema.types == [pa.int16(), pa.list_(pa.list_(pa.float32())), pa.bool_()]
    assert table.to_pylist() == [{"x": 1, "grid": [[1, 0], [0, 1]], "scalar": True}] * 2


async def test_parquet_types_widen_and_carry_over_to_later_shards(tmp_path):
    rows = [Point(1)] * 499 + [{"x": 0.5, "y": "a"}, {"x": None}]
    await Dataset.from_iterable(rows).to_parquet(tmp_path / "{shard:d}", rows_per_file=500)
    first, second = pq.read_table(tmp_path / "0"), pq.read_table(tmp_path / "1")
    assert first.schema == second.schema == pa.schema({"x": pa.float64(), "y": pa.string()})
    assert first.to_pylist()[-2:] == [{"x": 1, "y": None}, {"x": 0.5, "y": "a"}]


@pytest.mark.parametrize(
    ("early", "late"),
    [
        ({"x": 1}, {"x": 0.5}),
        ({"x": 1}, {"x": "1"}),
        ({"x": "a"}, {"x": 1}),
        ({"x": True}, {"x": 2}),
        ({"x": date(2024, 3, 5)}, {"x": datetime(2024, 3, 5, 6)}),
        ({"x": None}, {"x": 1}),
        ({"x": 1}, {"x": 1, "y": 1}),
        ({"x": [{"a": 1}]}, {"x": [{"a": 1, "b": 1}]}),
    ],
)
async def test_a_late_parquet_row_is_never_altered_to_fit(tmp_path, small_row_groups, early, late):
    with pytest.raises(TypeError, match="schema="):
        await Dataset.from_iterable([early] * 32 + [late]).to_parquet(tmp_path / "t")
    assert not os.listdir(tmp_path)


async def test_a_parquet_schema(tmp_path, small_row_groups):
    schema = pa.schema({"x": pa.uint64(), "y": pa.float32()})
    rows = [{"x": None, "y": 1}] * 50 + [{"x": 2**64 - 1, "y": 0.5}]
    await Dataset.from_iterable(rows).to_parquet(tmp_path / "t", schema=schema)
    assert pq.read_table(tmp_path / "t") == pa.Table.from_pylist(rows, schema)


NESTINGS = [
    lambda x: x,
    lambda x: [x, None],
    lambda x: {"a": [{"b": x}]},
    lambda x: [("key", x)],
    lambda x: np.fromiter([x], object),
]
STRANGERS = [
    (NOON, NOON.replace(tzinfo=UTC)),
    (np.datetime64(NOON), NOON.replace(tzinfo=UTC)),
    (NOON, 5),
    (NOON, NOON.date()),
    (timedelta(1), 5),
    (time(1), time(1, tzinfo=UTC)),
    ("a", b"a"),
    (1, True),
    (0.5, np.True_),
    (0.5, 2**53 + 1),
    (np.float32(0.5), np.int64(2**53 + 1)),
    (-1, 2**63),
    (1, 2**64),
    (0.5, Decimal("0.1")),
    (Decimal(1), Decimal("NaN")),
    ([1], {1}),
    ([1], {}),
    (["a"], "a"),
    ({"a": 1}, {b"a": 1}),
    ({"a": 1}, [("a", 1)]),
    ({"a": 1, "b": 2}, (1, 2)),
    ([("a", 1)], [{"key": "a", "value": 1}]),
    (np.timedelta64(1, "s"), np.timedelta64(1, "M")),
]


@pytest.mark.parametrize(("usual", "odd"), STRANGERS, ids=repr)
async def test_a_stray_is_refused_at_any_place_and_depth(stored, usual, odd):
    for nest, place in zip(NESTINGS, [0, 1, 32, 39, 20], strict=True):
        with pytest.raises(TypeError, match=r"column 'x.*schema="):
            await stored([nest(odd if i == place else usual) for i in range(40)])


@pytest.mark.parametrize(("usual", "odd"), STRANGERS, ids=repr)
async def test_a_stray_is_refused_in_a_later_row_group(stored, small_row_groups, usual, odd):
    with pytest.raises(TypeError, match=r"column 'x.*schema="):
        await stored([[usual]] * 100 + [[odd]] * 32)


class Colour(enum.StrEnum):
    RED = "red"


NEIGHBOURS = [
    [np.int8(-1), np.uint8(255), 2**40],
    [np.uint64(2**64 - 1), 1, np.int8(3)],
    [np.float32(0.1), 0.1, np.float16(0.5), 2**53],
    [Decimal("1.5"), Decimal("123456.789"), 7],
    [NOON, pd.Timestamp(1), np.datetime64("2024-03-05T06", "h")],
    [
        NOON.replace(tzinfo=zone)
        for zone in (timezone(timedelta(hours=5.5)), ZoneInfo("Asia/Tokyo"))
    ],
    [date(1, 1, 1), np.datetime64("2024-03-05")],
    [timedelta(1), pd.Timedelta(1), np.timedelta64(2, "D")],
    [(1, 2), (3, 4, 5), [0.5], np.int8([[6, 7]])[0], ()],
    ["a", np.str_("b"), Colour.RED],
    [np.array(["a\0b"]), ["c"]],
    [np.eye(2, dtype="float32"), np.ones((1, 3), ">i2"), [[0.1]]],
]


@pytest.mark.parametrize("values", NEIGHBOURS, ids=repr)
async def test_values_that_can_share_a_column_are_kept_together_or_apart(stored, values):
    for nest, repeats in zip(NESTINGS, [1, 32, 2, 32, 1], strict=True):
        column = [nest(value) for value in [*values, None] for _ in range(repeats)]
        assert comparable(await stored(column)) == comparable(column)


async def test_refusal_does_not_depend_on_which_values_are_encoded_together(stored):
    for values in itertools.permutations([np.uint64(5), -1, 0.5]):
        for repeats in 1, 32:
            column = [value for value in values for _ in range(repeats)]
            assert await stored(column) == column


async def test_missing_values_of_pandas_and_numpy_are_null(stored):
    missing = [pd.NaT, pd.NA, np.datetime64("NaT", "us"), None]
    assert await stored([NOON, *missing]) == [NOON, None, None, None, None]
    assert await stored([[1, pd.NA], np.ma.array([2, 3], mask=[0, 1])]) == [[1, None], [2, None]]


async def test_one_zone_is_kept_and_several_become_utc(stored):
    paris = NOON.replace(tzinfo=ZoneInfo("Europe/Paris"))
    assert str((await stored([paris]))[0].tzinfo) == "Europe/Paris"
    both = [datetime.fromisoformat(f"2024-03-05T09:00+0{hours}:00") for hours in (1, 2)]
    assert [(each.hour, each.utcoffset()) for each in await stored(both)] == [
        (8, timedelta(0)),
        (7, timedelta(0)),
    ]


async def test_pairs_are_a_map_unless_they_are_points(stored):
    assert await stored([[("a", 1), ("a", 2)], []]) == [[("a", 1), ("a", 2)], []]
    assert await stored([[(0, 3), (4, 7)]]) == [[[0, 3], [4, 7]]]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (pa.map_(pa.int8(), pa.string()), {1: "a", 2: None}, [(1, "a"), (2, None)]),
        (pa.map_(pa.string(), pa.int8()), [["a", 1]], [("a", 1)]),
        (pa.struct({"a": pa.int8(), "b": pa.string()}), (1, "x"), {"a": 1, "b": "x"}),
        (pa.struct([pa.field("a", pa.int8(), nullable=False)]), {"a": 1}, {"a": 1}),
        (pa.decimal128(30, 2), 2**70, 2**70),
        (pa.decimal128(5, 2), 0.1, Decimal("0.10")),
        (pa.float64(), Decimal("0.1"), 0.1),
        (pa.float32(), np.float32(0.1), float(np.float32(0.1))),
        (pa.timestamp("ms", "UTC"), np.datetime64(NOON), NOON.replace(tzinfo=UTC)),
        (pa.list_(pa.struct({"a": pa.string_view()})), [None, {"a": "b"}], [None, {"a": "b"}]),
        (pa.uuid(), UUIDS[0].as_py(), UUIDS[0].as_py()),
    ],
)
async def test_a_schema_takes_what_it_can_hold(stored, kind, value, expected):
    assert await stored([value, None], kind) == [expected, None]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pa.float32(), 0.1),
        (pa.float32(), 1e300),
        (pa.float32(), 2**24 + 1),
        (pa.list_(pa.float16()), np.float32([0.1])),
        (pa.float64(), Decimal("0.12345678901234567890123")),
        (pa.decimal128(5, 2), 0.125),
        (pa.decimal128(5, 2), Decimal("0.125")),
        (pa.int8(), 128),
        (pa.uint64(), 0.5),
        (pa.int64(), float("nan")),
        (pa.timestamp("ms"), NOON.replace(microsecond=1)),
        (pa.timestamp("us"), NOON.replace(tzinfo=UTC)),
        (pa.timestamp("us", "UTC"), NOON),
        (pa.binary(), "a"),
        (pa.list_(pa.int8(), 2), [1]),
        (pa.map_(pa.string(), pa.int8()), [("a", 0.5)]),
        (pa.map_(pa.string(), pa.int8()), [(None, 1)]),
        (pa.struct([pa.field("a", pa.int8(), nullable=False)]), {"a": None}),
    ],
)
async def test_a_schema_refuses_what_it_would_change(stored, kind, value):
    with pytest.raises(TypeError, match="column 'x"):
        await stored([value], kind)


@pytest.mark.parametrize("seed", range(15))
async def test_what_the_readers_give_can_be_written(tmp_path, seed):
    table = random_table(random.Random(seed))
    expected = comparable(table.to_pylist())
    for rows in Dataset.from_arrow(table), Dataset.from_arrow(table, batch_size=5).unbatch():
        for schema in None, table.schema:
            await rows.to_parquet(tmp_path / "t", schema=schema)
            assert comparable(await Dataset.from_parquet(tmp_path / "t").collect()) == expected


@pytest.mark.parametrize("seed", range(15))
async def test_shards_open_together_or_one_warning_names_the_cure(tmp_path, seed):
    draw = random.Random(seed)
    table = random_table(draw, columns=2)
    stop = draw.choice([None, 5, 9])

    def pass_on(index, row):
        if index == stop:
            raise InterruptedError
        return row

    rows = Dataset.from_arrow(table).enumerate().map(pass_on)
    options = {"rows_per_file": draw.choice([1, 4]), "checkpoint": tmp_path / "saved"}
    with warnings.catch_warnings(record=True, action="always") as told:
        with contextlib.suppress(InterruptedError):
            await rows.to_parquet(tmp_path / "out/{shard}.parquet", allow_pickle=True, **options)
        stop = None
        await rows.to_parquet(tmp_path / "out/{shard}.parquet", allow_pickle=True, **options)

    expected = comparable(table.to_pylist())
    assert comparable(await Dataset.from_parquet(tmp_path / "out").collect()) == expected
    schemas = list(map(pq.read_schema, (tmp_path / "out").iterdir()))
    differ = any(schema != schemas[0] for schema in schemas)
    assert ["schema=" in str(warning.message) for warning in told] == [True] * differ
    if not differ:
        assert comparable(pq.read_table(tmp_path / "out").to_pylist()) == expected
        assert pd.read_parquet(tmp_path / "out").shape == table.shape
        assert pl.read_parquet(tmp_path / "out").shape == table.shape


async def test_shards_agree_on_zones_and_on_the_digits_of_decimals(tmp_path):
    zones = [timezone(timedelta(hours=hours)) for hours in (5.5, 1, 2)]
    rows = [
        {"at": NOON.replace(tzinfo=z), "sum": Decimal(f"{99**i}.5")} for i, z in enumerate(zones)
    ]
    await Dataset.from_iterable(rows).to_parquet(tmp_path / "{shard}.parquet", rows_per_file=1)
    assert pl.read_parquet(tmp_path).to_dicts() == rows


async def test_the_file_of_an_empty_run_has_no_rows_whatever_is_asked_for(tmp_path):
    await Dataset.from_iterable([]).to_parquet(tmp_path / "a")
    await Dataset.from_tensors({"x": 1}).to_parquet(tmp_path / "b")
    assert await Dataset.from_parquet(tmp_path / "a", columns=["x"], batch_size=2).drain() == 0
    assert await Dataset.from_parquet(tmp_path, columns=["x"]).collect() == [{"x": 1}]


@pytest.mark.parametrize(("option", "codec"), [("zstd", "ZSTD"), (None, "UNCOMPRESSED")])
async def test_compression(tmp_path, option, codec):
    rows = Dataset.from_tensors({"x": 1})
    await rows.to_parquet(tmp_path / "t", compression=option)
    assert pq.read_metadata(tmp_path / "t").row_group(0).column(0).compression == codec
    with pytest.raises(ValueError, match="snappy"):
        await rows.to_parquet(tmp_path / "t", compression="xz")
