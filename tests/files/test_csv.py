import csv
import io
import json
import random
import threading
import time
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pytest

from ops.files import blocks
from pipeline import DataError, Dataset
from tests.files.reading import SAMPLES, needs_samples, outcomes, places

COLUMNS = {"name": str, "size": float}
ROWS = [{"name": "a b", "size": 1.5}, {"name": "c", "size": None}]


async def test_random_tables_are_read_as_they_were_written(write, monkeypatch):
    draw = random.Random(0)
    for _ in range(100):
        monkeypatch.setattr(blocks, "BLOCK_BYTES", draw.randint(1, 30))
        rows = [
            {name: "".join(draw.choices('é ,;"\n\r|', k=draw.randint(0, 4))) for name in "abc"}
            for _ in range(6)
        ]
        text = io.StringIO()
        writer = csv.DictWriter(text, "abc", delimiter=draw.choice(",;\t|"))
        writer.writeheader()
        writer.writerows(rows)
        expected = [row for row in rows if "".join(row.values()).strip(" ")]
        assert await Dataset.from_csv(write(text.getvalue())).collect() == expected


@pytest.mark.parametrize(
    "content",
    [
        "name,size\na b,1.5\nc,NA\n",
        "\ufeffname;size\r\na b;1.5\r\nc;",
        "name\tsize\ra b\t1.5\rc\tNA\r",
        '"name"|"size"\n"a b"|"1.5"\n"c"|""\n',
        "\n,\nname,size\n\na b,1.5\n , \nc,\n,\n",
        "name,size,,\na b,1.5,,\nc,\n",
        'name, size\n"a b", 1.5\nc, NA\n',
        "\xa0\nname,size\na b,1.5\nc,\n",
        "sep=:\nname:size\na b:1.5\nc:\n",
    ],
)
async def test_any_dialect_gives_the_same_rows(write, any_blocks, content):
    path = write(content)
    assert await Dataset.from_csv(path, columns=COLUMNS).collect() == ROWS
    assert (await Dataset.from_csv(path).collect())[0] == {"name": "a b", "size": "1.5"}


@pytest.mark.parametrize(
    "header",
    [
        'Sizes, "2024"\n\nname;x;size',
        '"An open quote\nname;x;size',
        " NAME ;x;Si ze",
        'name;"two\nlines";size',
        "name;Size;size",
    ],
)
async def test_columns_find_their_header(write, any_blocks, header):
    path = write(f"{header}\na b;0;1,5\nc;0;NA\n")
    assert await Dataset.from_csv(path, columns=COLUMNS, decimal=",").collect() == ROWS


async def test_each_file_has_its_own_header(write):
    paths = [write("name,size\na b,1.5", "1"), write("", "2"), write("size;name\n;c", "3")]
    assert await Dataset.from_csv(paths, columns=COLUMNS).collect() == ROWS


@pytest.mark.parametrize("title", ["Report", "Report;", "Report;;"])
async def test_a_title_is_never_taken_for_the_header(write, title):
    path = write(f"{title}\na;b\n1;2\n")
    with pytest.raises(DataError, match=r"line 2: .*skip_rows="):
        await Dataset.from_csv(path).collect()
    assert await Dataset.from_csv(path, skip_rows=1).collect() == [{"a": "1", "b": "2"}]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b,a\n1,2,3", {}, r"line 1: the name 'a' is repeated, in the columns 1 and 3"),
        ("A,A\n1,2", {"columns": ["a"]}, r"line 1: the name 'a' is repeated"),
        ("a,b;c\n1,2;3", {}, r"line 1: .*delimiter="),
        ("Title\na,b\n1,2", {"columns": ["a", "z"]}, r"line 2: .*lacks \['z'\].*\['a', 'b'\]"),
        ("a,b\n" * 2000, {"columns": ["z"]}, r"line 1: no row has all the names"),
        ('a,b\n"1,2\n3,4\n', {}, r"line 2: a quote .* never closed"),
        ('a\n"' + "x\n" * 99, {"max_record_bytes": 50}, r"line 2: .*max_record_bytes=50"),
        (b"caf\xe9,b\n1,2", {}, r"line 1: cannot decode.*encoding="),
        ("a,b\n1,2".encode("utf-16-le"), {}, r"line 1: .*encoding="),
    ],
    ids=range(9),
)
async def test_a_file_that_cannot_be_read_fails_once(write, content, options, message):
    (error,) = await outcomes(Dataset.from_csv(write(content), **options))
    with pytest.raises(DataError, match=message):
        raise error


async def test_bad_rows_fail_alone_and_know_their_lines(write, any_blocks):
    path = write(b'a,b\n1,"x\ny"\n2\n3,x,y\nz,x\n\n4,"x"y\n5,"\n\xff"\n6,x\n')
    found = await outcomes(Dataset.from_csv(path, columns={"a": int, "b": str}))
    errors = [("line", line) for line in (4, 5, 6, 8, 9)]
    assert places(found) == [{"a": 1, "b": "x\ny"}, *errors, {"a": 6, "b": "x"}]
    assert "'b' has none" in str(found[1])


@pytest.mark.parametrize(
    ("kind", "cells", "value"),
    [
        (str, ["NA"], "NA"),
        (int, ["-7", " -07 ", "-7.0", "\N{MINUS SIGN}7"], -7),
        (float, ["1500", "1.5E3", "\uff11500\uff0e0"], 1500.0),
        (bool, ["TRUE", "yes", "1"], True),
        (bool, ["False", "N", "0"], False),
        (date, ["NA", " "], None),
        (
            date,
            ["2024-03-05", "2024/3/5", "05-Mar-2024", "March 5, 2024", "2024-03-05 00:00:00"],
            date(2024, 3, 5),
        ),
        (datetime, ["2024-03-05T07:08", "2024/03/05 7:08:00"], datetime(2024, 3, 5, 7, 8)),
        (datetime, ["2024-03-05 07:08Z"], datetime(2024, 3, 5, 7, 8, tzinfo=UTC)),
        (Decimal, ["0.10"], Decimal("0.10")),
        (Decimal, ["NA"], None),
    ],
)
async def test_types(write, kind, cells, value):
    path = write("x;y\n" + "".join(f"{cell};-\n" for cell in cells))
    found = [row["x"] for row in await Dataset.from_csv(path, columns={"x": kind}).collect()]
    assert [(type(each), each) for each in found] == [(type(value), value)] * len(cells)


@pytest.mark.parametrize(
    ("kind", "options", "good", "bad"),
    [
        (
            float,
            {"thousands": ","},
            {"1,234.5": 1234.5, "-12,34,567": -1234567, "1234": 1234, "1e3": 1000},
            ["1,5", "0,123", "1234,567", "1,234,56", ",123", "1.234,567", "1,234,56,789"],
        ),
        (int, {"thousands": ".", "decimal": ","}, {"1.000": 1000, "1.000,0": 1000}, ["1.0", "1,5"]),
        (float, {"thousands": " "}, {"1 234": 1234, "1\xa0234\u202f567.5": 1234567.5}, ["1 2"]),
        (int, {"thousands": "'"}, {"1'234": 1234, "\u22121\u2019234": -1234}, ["1'2"]),
        (
            date,
            {"date_format": "%d/%m/%Y"},
            {"1/2/2024": date(2024, 2, 1), "2024-02-01": date(2024, 2, 1)},
            ["01/13/2024", "01/02/24", "01/02/2024 10:00"],
        ),
        (
            datetime,
            {"date_format": "%d.%m.%y"},
            {"01.02.24 7:08": datetime(2024, 2, 1, 7, 8), "01.02.24": datetime(2024, 2, 1)},
            ["01.02.24 7:08 PM"],
        ),
        (date, {"date_format": "%Y-%d-%m"}, {"2024-01-02": date(2024, 2, 1)}, ["2024-01-13"]),
    ],
)
async def test_local_spellings(write, kind, options, good, bad):
    path = write("x;y\n" + "".join(f"{cell};-\n" for cell in [*good, *bad]))
    found = await outcomes(Dataset.from_csv(path, columns={"x": kind}, **options))
    assert found[: len(good)] == [{"x": value} for value in good.values()]
    assert [next(iter(options)) in str(error) for error in found[len(good) :]] == [True] * len(bad)


@pytest.mark.parametrize(
    ("kind", "cell", "decimal", "cure"),
    [
        (float, "1,5", ".", 'decimal=","'),
        (float, "1.234", ",", 'decimal="."'),
        (float, "1,234.5", ".", 'thousands=","'),
        (float, "1.234,5", ".", 'thousands="." and decimal=","'),
        (int, "1\xa0234", ".", 'thousands=" "'),
        (int, "1.5", ".", "ask for float"),
        (int, "1.000", ".", "grouped"),
        (float, "2024_01", ".", "converter"),
        (int, "n/a", ".", "na_values="),
        (bool, "maybe", ".", "converter"),
        (date, "01/02/2024", ".", 'date_format="%d/%m/%Y"'),
        (date, "2024-02-30", ".", "converter"),
        (date, "2024-02-03 04:05", ".", "ask for datetime"),
        (datetime, "1701010112345", ".", "converter"),
        (Decimal, "one", ".", "InvalidOperation"),
    ],
)
async def test_a_bad_cell_names_its_place_and_the_cure(write, kind, cell, decimal, cure):
    path, seen = write(f"w;x\n-;{cell}\n-;NA\n"), []
    dataset = Dataset.from_csv(path, columns={"x": kind}, decimal=decimal)
    rest = await dataset.ignore_errors(on_error=lambda *args: seen.append(args)).collect()
    ((error, element),) = seen
    assert (rest, element, error.path, error.line) == ([{"x": None}], None, path, 2)
    assert str(error).startswith(f"{path}, line 2: {cell!r} in the column 'x'")
    assert cure in str(error)


async def test_a_slow_converter_stays_off_the_loop(write):
    def slow(cell):
        time.sleep(0.002)
        return threading.get_ident()

    rows = await Dataset.from_csv(write("x\n" + "1\n" * 20), columns={"x": slow}).collect()
    assert len(rows) == 20
    assert {"x": threading.get_ident()} not in rows


async def test_a_huge_cell_needs_no_global_setting(write):
    cell, limit = 'say "a",\n' * 100_000, csv.field_size_limit()
    path = write('a,b\n"' + cell.replace('"', '""') + '",1\n')
    assert await Dataset.from_csv(path).collect() == [{"a": cell, "b": "1"}]
    assert csv.field_size_limit() == limit < len(cell)


async def test_a_data_frames_index_is_kept(write):
    assert await Dataset.from_csv(write(",a\n0,x\n")).collect() == [{"": "0", "a": "x"}]


@pytest.mark.parametrize(
    "options",
    [
        {"columns": "a"},
        {"columns": {}},
        {"columns": {"a": "int"}},
        {"columns": {"a": np.dtype(float)}},
        {"columns": {"a": Dataset.collect}},
        {"delimiter": "\\t"},
        {"decimal": ";"},
        {"na_values": "NA"},
        {"skip_rows": -1},
        {"header": 0},
        {"quoting": 3},
        {"delimiter": ""},
        {"comment": ""},
        {"comment": ";", "delimiter": ";"},
        {"thousands": "."},
        {"thousands": "1"},
        {"date_format": "dd/mm/yyyy"},
        {"date_format": "%d/%m"},
        {"date_format": "%Y %Q"},
    ],
)
def test_bad_arguments_fail_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Dataset.from_csv("a.csv", **options)


@needs_samples
async def test_files_that_others_wrote():
    paths = sorted(SAMPLES.glob("csv-spectrum/csvs/*.csv"))
    assert paths
    for path in paths:
        expected = json.loads((path.parents[1] / "json" / f"{path.stem}.json").read_bytes())
        assert await Dataset.from_csv(path).collect() == expected

    path = SAMPLES / "penguins" / "penguins_raw.csv"
    rows = await Dataset.from_csv(path).collect()
    assert (len(rows), sum(list(row.values()).count("NA") for row in rows)) == (344, 336)
    columns = {"date egg": date, "body mass (g)": int, "clutch completion": bool}
    first, *_ = await Dataset.from_csv(path, columns=columns).collect()
    assert list(first.values()) == [date(2007, 11, 11), 3750, True]


async def test_a_set_of_columns_is_refused_where_their_order_matters(write):
    path = write("b,a\n1,2\n")
    with pytest.raises(TypeError, match="a set has no order"):
        Dataset.from_csv(path, header=False, columns={"a", "b"})
    assert await Dataset.from_csv(path, columns={"a", "b"}).collect() == [{"a": "2", "b": "1"}]
