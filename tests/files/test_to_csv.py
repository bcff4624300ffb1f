import csv
import dataclasses
import enum
import gzip
import random
from collections import namedtuple
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pipeline import CheckpointError, Dataset
from tests.libraries import pl


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.csv"


async def written(path, rows, **options):
    assert await Dataset.from_iterable(rows).to_csv(path, **options) == len(rows)
    return path.read_bytes().decode()


def random_table(draw, parts):
    def text():
        return "".join(draw.choices(parts, k=draw.randint(0, 4)))

    names = dict.fromkeys(text().strip() or "n" for _ in range(draw.randint(1, 3)))
    return [{name: text() for name in names} for _ in range(draw.randint(1, 4))]


PARTS = ["a", "é", "1", "2.5", ",", ";", "\t", "|", '"', " ", "\n", "\r", "#", ":", "=", "-"]


async def test_random_tables_read_back(path):
    draw = random.Random(0)
    for _ in range(120):
        rows = random_table(draw, [*PARTS, "\0", "\ufeff", "\xa0", "^"])
        delimiter = draw.choice(",,;\t\t| :.")
        await written(path, rows, delimiter=delimiter, escape_formulas=False)
        for given in {delimiter, None if delimiter in ",;\t|" else delimiter}:
            assert await Dataset.from_csv(path, delimiter=given).collect() == rows


async def test_others_read_random_tables(path):
    draw = random.Random(1)
    for _ in range(40):
        rows, delimiter = random_table(draw, PARTS), draw.choice(",;\t")
        await written(path, rows, delimiter=delimiter, escape_formulas=False)
        with path.open(encoding="utf-8", newline="") as file:
            assert list(csv.DictReader(file, delimiter=delimiter)) == rows
        frame = pd.read_csv(path, sep=delimiter, dtype=str, na_filter=False)
        assert frame.to_dict("records") == rows
        frame = pl.read_csv(path, separator=delimiter, infer_schema=False)
        assert frame.rows() == [tuple(row.values()) for row in rows]


@pytest.mark.parametrize(
    "rows",
    [
        [{"": "0", "a": "x"}],
        [{"5.1": "4.9", "3": "2"}],
        [{"a": "1", "b": "x\n2\ty"}],
        [{"a b": "1 2"}, {"a b": "3 4"}],
    ],
)
async def test_what_the_reader_would_doubt_reads_back(path, rows):
    await written(path, rows, delimiter="\t")
    assert await Dataset.from_csv(path).collect() == rows


class Colour(enum.StrEnum):
    RED = "red"


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *[(missing, "") for missing in (None, pd.NA, pd.NaT, np.datetime64("NaT", "s"))],
        ("", '""'),
        (float("nan"), "NaN"),
        (-float("inf"), "-inf"),
        (0.1 + 0.2, "0.30000000000000004"),
        (np.float64(-0.0), "-0.0"),
        (np.float32(0.1), "0.10000000149011612"),
        (np.uint64(2**64 - 1), "18446744073709551615"),
        (np.True_, "True"),
        (Decimal("-0.10"), "-0.10"),
        (date(2024, 3, 5), "2024-03-05"),
        (time(7, 8), "07:08:00"),
        (datetime(2024, 3, 5, 7, tzinfo=UTC), "2024-03-05T07:00:00+00:00"),
        (np.datetime64(1, "ns"), "1970-01-01T00:00:00.000000001"),
        (pd.Timestamp(1), "1970-01-01T00:00:00.000000001"),
        (np.str_("=a,b"), '"\'=a,b"'),
        (Colour.RED, "red"),
        (Path("a"), "a"),
    ],
)
async def test_values(path, value, cell):
    assert await written(path, [{"i": 1, "x": value}]) == f"i,x\n1,{cell}\n"


@pytest.mark.parametrize(
    "value",
    [b"a", [1], {"a": 1}, np.zeros(1), 1j, timedelta(1), np.timedelta64(1, "s"), "\udc80"],
    ids=range(8),
)
@pytest.mark.parametrize("place", [0, 300])
async def test_a_value_that_a_cell_cannot_keep_is_refused(path, value, place):
    with pytest.raises((TypeError, ValueError), match=r"the column 'x': .*map\(\)"):
        await written(path, [{"x": 1}] * place + [{"x": value}])
    assert not path.exists()


@pytest.mark.parametrize("names", [[" a"], ["a", ""], [""], ["=a", "'=a"], ["\udc80"], ["sep=;"]])
async def test_names_that_would_not_read_back_are_refused(path, names):
    with pytest.raises(ValueError, match="would not read back"):
        await written(path, [dict.fromkeys(names, 1)])


@pytest.mark.parametrize("names", ["a", "ab"])
async def test_empty_and_blank_rows_survive(path, names):
    await written(path, [dict.fromkeys(names, value) for value in (None, "", " ")])
    assert [row["a"] for row in await Dataset.from_csv(path).collect()] == ["", "", " "]


async def test_an_empty_row_leaves_numbers_numbers(path):
    await written(path, [{"n": 1, "text": "a"}, {"n": None, "text": None}])
    assert pl.read_csv(path)["n"].to_list() == [1, None]


async def test_formulas_are_escaped_and_numbers_are_not(path):
    formulas = ["=1", "+A1", "-2+3", "@x", "\tx", "\rx", "\uff1d1"]
    others = ["-5", "+1.5e-3", "-1,5", "a=b", "'x", -5, -0.5]
    await written(path, [{"=n": value} for value in formulas + others])
    expected = [f"'{text}" for text in formulas] + list(map(str, others))
    assert await Dataset.from_csv(path).collect() == [{"'=n": text} for text in expected]


async def test_kinds_of_rows_and_the_choice_of_columns(path):
    point = dataclasses.make_dataclass("Point", "xy")
    rows = [{"x": 1, "y": 2}, point(3, 4), namedtuple("Pair", "y x")(6, 5), {"y": 7}]
    assert await written(path, rows) == "x,y\n1,2\n3,4\n5,6\n,7\n"
    assert await written(path, rows[:1], columns=["z", "y"]) == "z,y\n,2\n"
    assert await written(path, [], columns=["x"]) == "x\n"
    assert await written(path, []) == ""
    with pytest.raises(ValueError, match=r"\['x'\].*columns="):
        await written(path, rows[::-1])
    with pytest.raises(ValueError, match="none of columns="):
        await written(path, rows, columns=["z"])
    with pytest.raises(TypeError, match="a row must be a dict"):
        await written(path, [(1, 2)])


async def test_shards_have_the_same_header_after_a_resume(tmp_path):
    rows = Dataset.from_iterable([{"a": 1, "b": 2}, {"b": 3, "c": 0}, {"b": 4, "a": 5}])
    options = {"rows_per_file": 1, "checkpoint": tmp_path / "saved"}
    target = tmp_path / "{shard}.csv.gz"
    for _ in range(2):
        with pytest.raises(ValueError, match="columns="):
            await rows.to_csv(target, **options)
    for option in {"columns": ["a", "b", "c"]}, {"delimiter": ";"}, {"escape_formulas": False}:
        with pytest.raises(CheckpointError, match=next(iter(option))):
            await rows.to_csv(target, **options, **option)
    assert await rows.to_csv(target, columns=["a", "b"], **options) == 3
    shards = [gzip.decompress(file.read_bytes()) for file in sorted(tmp_path.glob("*.gz"))]
    assert shards == [b"a,b\n1,2\n", b"a,b\n,3\n", b"a,b\n5,4\n"]


async def test_commas_in_a_tsv_warn(tmp_path):
    with pytest.warns(UserWarning, match="delimiter="):
        await written(tmp_path / "a.tsv", [{"a": 1, "b": 2}])


@pytest.mark.parametrize(
    "options",
    [
        {"columns": "a"},
        {"columns": []},
        {"columns": {"a", "b"}},
        {"columns": ["a", "a"]},
        {"delimiter": "::"},
        {"delimiter": '"'},
        {"escape_formulas": "no"},
    ],
)
async def test_bad_arguments_fail_at_once(path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        await written(path, [], **options)
