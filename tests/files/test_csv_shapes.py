"""CSV files that are not one clean table under one header."""

import gzip
import pickle
import random
import tracemalloc

import pytest

from ops.files import blocks
from ops.files.csv import header_checks as csv_header_checks
from ops.files.csv import rows as csv_rows
from pipeline import CheckpointError, DataError, Dataset
from tests.files.reading import outcomes, places
from tests.files.test_resume import midway, rest, step

ROWS = [{"id": "1", "name": "Ann"}, {"id": "2", "name": "Bo"}]
NAMED = {"columns": ["id", "name"]}
HEADLESS = {"header": False, **NAMED}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,name\n1,Ann,\n2,Bo,,\n", {}),
        ("id;name;\n1;Ann\n2;Bo\n", {}),
        ('"id" , "name" \n"1" , "Ann" \n2, "Bo"\n', {}),
        ("\ufeff1;Ann\n\n2;Bo;\n", HEADLESS),
        ("Title\n1,Ann\n2,Bo", {"skip_rows": 1, **HEADLESS}),
        ('# a, "b\n#\nid,name\n#,"\n1,Ann\n# 3,Cy\n2,Bo\n# end', {"comment": "#"}),
        (b"// caf\xe9\n1,Ann\n// \xff\n2,Bo\n", {"comment": "//", **HEADLESS}),
        ("# Made by, me\n#id,name\n# ---,---\n1,Ann\n2,Bo\n", {"comment": "#", **NAMED}),
        ("# id,name\nid,name\n1,Ann\n2,Bo\n", {"comment": "#", **NAMED}),
        ("# id,name\nid,name\n1,Ann\n2,Bo\n", {"comment": "#"}),
        ("# id,name\nMade by,me\nid,name\n1,Ann\n2,Bo\n", {"comment": "#", **NAMED}),
        ("  id   name\n   1   Ann \n   2    Bo\n", {"delimiter": " "}),
        ("id name\n1   Ann\n2 Bo\n", {"delimiter": " "}),
        (' 1 \t"Ann"\n \t\n2\t\tBo\n', {"delimiter": r"\s+", **HEADLESS}),
        ('1::Ann\n#::\n"2"::Bo\n', {"delimiter": "::", "comment": "#", **HEADLESS}),
    ],
)
async def test_other_shapes_give_the_same_rows(write, any_blocks, content, options):
    assert await Dataset.from_csv(write(content), **options).collect() == ROWS


async def test_any_number_of_titles(write):
    path = write("A note\n" * 1500 + "id;name\n1;Ann\n2;Bo\n")
    assert await Dataset.from_csv(path, **NAMED).collect() == ROWS


async def test_a_comment_cannot_start_inside_quotes_or_a_row(write, any_blocks):
    path = write('a,b\n"#1","x\n# y"\n# z\n2,#\n3\n')
    found = places(await outcomes(Dataset.from_csv(path, comment="#")))
    assert found == [{"a": "#1", "b": "x\n# y"}, {"a": "2", "b": "#"}, ("line", 6)]


async def test_a_quoted_empty_cell_is_content(write, any_blocks):
    path = write('a,b\n,\n"",\n , \n"",""\n')
    assert await Dataset.from_csv(path, columns={"a": int}).collect() == [{"a": None}] * 2


async def test_without_a_header_cells_are_numbered_or_all_named(write):
    path = write("1,5;x\n2;y\n")
    assert (await Dataset.from_csv(path, header=False).collect())[0] == {"0": "1,5", "1": "x"}
    with pytest.raises(DataError, match="line 1: with header=False, columns= names every cell"):
        await Dataset.from_csv(path, header=False, columns=list("abc")).collect()
    with pytest.raises(DataError, match="header=False"):
        await Dataset.from_csv(path, columns=list("ab")).collect()


@pytest.mark.parametrize(
    "row",
    ["5.1,3.5,red", "1,Ann,Rome", "0,Ann", "Ann,Rome,34", "2024-01-05,tea", '"3","x"', "M,0.4,0.3"],
)
async def test_names_that_look_like_data_warn_at_the_users_line(write, row):
    path = write(f"{row}\n{row}\n")
    with pytest.warns(UserWarning, match="looks like data.*header=False") as seen:
        rows = await Dataset.from_csv(path).collect()
    assert [each.filename for each in seen] == [__file__]
    assert await Dataset.from_csv(path, header=True).collect() == rows != []


@pytest.mark.parametrize(
    "header",
    ["country,2019,2020", "2019,2020", ",0,1", "0,1,2", "q,0.1,0.5,0.9", "at,1/22/20,1/23/20"],
)
async def test_ordinary_names_do_not_warn(write, header):
    path = write(f"{header}\n{','.join('7' * len(header.split(',')))}\n")
    assert len(await Dataset.from_csv(path).collect()) == 1


@pytest.mark.parametrize(
    ("content", "name", "options", "message"),
    [
        ("#name,city\nAnn,Rome\nBo,Oslo\n", "a", {"comment": "#"}, "under the comment.*columns="),
        ("# x y\n1 2\n3 4\n", "a", {"comment": "#", "delimiter": " "}, "under the comment"),
        ("Sales, March\nid,name\n1,Ann\n", "a", {}, "looks like a title.*skip_rows="),
        ("a,b\n1,2\n", "a", {"delimiter": ";"}, "one column.*delimiter="),
        ("a,b\n1,2\n", "a.tsv", {}, "says TSV.*delimiter="),
        ('a\tb\n1\t"x\n2\ty"\n', "a", {"delimiter": "\t"}, "quoting=False"),
    ],
)
async def test_a_doubtful_reading_warns(write, content, name, options, message):
    with pytest.warns(UserWarning, match=message):
        assert await Dataset.from_csv(write(content, name), **options).collect()


@pytest.mark.parametrize("name", ["a.tsv", "a.TSV.gz"])
async def test_a_tsv_may_have_commas_anywhere(write, name):
    content = b"last, first, title\tage\nDoe, J, Dr\t3\n"
    path = write(gzip.compress(content) if name.endswith("gz") else content, name)
    assert await Dataset.from_csv(path).collect() == [
        {"last, first, title": "Doe, J, Dr", "age": "3"}
    ]


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ("w, net, kg\tn\n5\t3\n", {"w, net, kg": "5", "n": "3"}),
        ("a;w, kg;b\nx;1,5;y\n", {"a": "x", "w, kg": "1,5", "b": "y"}),
        ("a,b;c\n1;2\n", {"a,b": "1", "c": "2"}),
        ('a,"b;c;d"\n1,"2;3;4"\n', {"a": "1", "b;c;d": "2;3;4"}),
    ],
)
async def test_the_rows_settle_the_delimiter(write, any_blocks, content, row):
    assert await Dataset.from_csv(write(content)).collect() == [row]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("last, first, title\tage\nDoe, J, Dr\t3\n", "a.txt"),
        ("last, first\nDoe, J\n", "a.tsv"),
        ("a b c\n1 2 3\n", "a"),
        ("name   city\nAnn    Rome\nBo     Oslo\n", "a"),
        ("Title\na b\n1 2\n3 4\n", "a"),
        ("# Weights\n1.5 2.0\n3.5 4.0\n5.5 6.0\n", "a"),
        ("a:b\nx:2\n", "a"),
        ("a^b\nx^y\n", "a"),
    ],
)
async def test_a_doubtful_delimiter_is_an_error(write, any_blocks, content, name):
    (error,) = await outcomes(Dataset.from_csv(write(content, name)))
    assert "delimiter=" in str(error)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("titles", [2, 150])
@pytest.mark.parametrize(
    ("rows", "footer"), [(1, ""), (3, "Source: us\n"), (40, "End\n" * 99)], ids=range(3)
)
async def test_a_table_under_titles_is_never_one_column(write, delimiter, titles, rows, footer):
    table = "id,name\n" + "1,Ann\n" * rows
    path = write("Title\n" * titles + table.replace(",", delimiter) + footer)
    with pytest.raises(DataError, match=rf"line {titles + 1}: .*skip_rows="):
        await Dataset.from_csv(path).take(1 if titles < 9 else 999).collect()


async def test_a_title_that_is_also_a_name_is_not_the_header(write):
    with pytest.raises(DataError, match=r"line 2: .*skip_rows="):
        await Dataset.from_csv(write("Price\nitem;price\ntea;2\n"), columns=["price"]).collect()


@pytest.mark.parametrize(
    "lines",
    [
        ["text", "I came; I saw", "Yes", "a|b", "No; never; no", "So; be it"],
        ["full name", "Ann Lee", "Bo Ray"],
        ["start time", "2024-01-01 10:00", "2024-01-01 11:00"],
        ["phone", "555 1234", "555 4321", "555 6789"],
        ["url", "http://a/b", "http://a/c"],
        ["text", *["plain", "one; two", "three; four", "plain"] * 100],
    ],
)
async def test_one_column_still_reads(write, lines):
    rows = await Dataset.from_csv(write("\n".join(lines))).collect()
    assert rows == [{lines[0]: line} for line in lines[1:]]


@pytest.mark.parametrize(
    "texts", [['"Wait', "plain", 'done"'], ['"Yes," he said'], ["x", '"never closed', "y"]]
)
async def test_quotes_that_mean_nothing(write, any_blocks, texts):
    path = write("id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts)))
    with pytest.raises(DataError, match="quoting=False"):
        await Dataset.from_csv(path).collect()
    assert [row["text"] for row in await Dataset.from_csv(path, quoting=False).collect()] == texts


async def test_results_depend_neither_on_the_pieces_nor_on_the_parser(write, monkeypatch):
    draw = random.Random(0)
    parts = ["a", "1", ",", ",", ";", "\t", '"', '"', '""', " ", "\n", "\n", "\r", "\r\n", "#"]

    async def read(dataset, block_bytes, bulk):
        monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
        monkeypatch.setattr(csv_rows, "_BULK", bulk)
        return list(map(repr, await outcomes(dataset)))

    for _ in range(80):
        header = draw.choice(["", "a\n", "a,b\n", "a, b\n", "a\tb\n", "a,b;c\n"])
        options = {
            "header": draw.choice([True, True, False]),
            "comment": draw.choice([None, "#"]),
            "quoting": draw.random() < 0.8,
            "columns": draw.choice([None, None, ["a"]]),
            "max_record_bytes": draw.choice([12, 999, 999]),
        }
        content = header + "".join(draw.choices(parts, k=30))
        dataset = Dataset.from_csv(write(content), **options)
        whole = await read(dataset, 999, 999)
        assert await read(dataset, draw.randint(1, 9), 999) == whole, (content, options)
        assert await read(dataset, 999, 0) == whole, (content, options)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('#c\n1;"a\n#b"\n#c\n2;x;\n3\n"";""\n4;y', {"header": False, "comment": "#"}),
        ('a\tb\n"1\t2\n3\t4"\n5\t6\n', {"quoting": False}),
        ('a   b\n1   "x\ny"\n2  3\n4\n5 6', {"delimiter": " "}),
        ("Title\n" * 3 + "a;b\n" * 40, {}),
    ],
    ids=["comments", "no quoting", "aligned", "late table"],
)
async def test_resuming_anywhere(write, monkeypatch, content, options):
    monkeypatch.setattr(csv_header_checks, "_SAMPLE_ROWS", 2)
    dataset = pickle.loads(pickle.dumps(Dataset.from_csv(write(content), **options)))
    async with dataset.open() as stream:
        expected = await rest(stream)
    draw, saved = random.Random(0), None
    for outcome in [*expected, None]:
        monkeypatch.setattr(blocks, "BLOCK_BYTES", draw.choice([3, 11, 40]))
        async with dataset.open(restore=saved, read_ahead=False) as stream:
            assert await step(stream) == outcome
            saved = await stream.snapshot()


@pytest.mark.parametrize(
    "option",
    [
        {"header": False},
        {"quoting": False},
        {"comment": "#"},
        {"thousands": ","},
        {"date_format": "%Y"},
    ],
)
async def test_a_checkpoint_knows_the_options(write, option):
    path = write("a,b\n1,2\n3,4\n")
    saved = await midway(Dataset.from_csv(path))
    with pytest.raises(CheckpointError, match=next(iter(option))):
        await Dataset.from_csv(path, **option).open(restore=saved).__aenter__()
    async with Dataset.from_csv(path, header=True).open(restore=saved) as stream:
        assert await anext(stream) == {"a": "3", "b": "4"}


LIMIT = 1_000_000


@pytest.mark.parametrize(
    ("start", "unit", "share", "end"),
    [
        ('a,b\n1,"', "x\n", 2, ""),
        ('a,b\n1,"', 'some text\n","', 2, ""),
        ('a,b\n1,"', "x\n", 0.9, '"z\n'),
        ('a,b\n1,"', "x", 0.9, "\n"),
        ('"a,b\n', "x\n", 2, ""),
        ("a,b\n", "xy,", 0.9, "\n"),
    ],
)
async def test_a_huge_bad_row_takes_memory_near_the_limit(
    write, monkeypatch, start, unit, share, end
):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**15)
    path = write(start + unit * int(share * LIMIT / len(unit)) + end)
    dataset = Dataset.from_csv(path, max_record_bytes=LIMIT)
    tracemalloc.start()
    try:
        (error,) = await outcomes(dataset)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert isinstance(error, DataError)
    assert peak < 3 * LIMIT


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a," * 50_000, {}),
        ("a," * 2**20, {}),
        ("x" * 50_000 + "\n1,2\n3,4\n", {}),
        ("a," + "x" * 50_000 + "\n1\n", {}),
        (",".join(f"c{i}" for i in range(20_000)), {"columns": [f"d{i}" for i in range(5000)]}),
    ],
    ids=range(5),
)
async def test_a_wide_header_gives_a_short_message(write, content, options):
    (error,) = await outcomes(Dataset.from_csv(write(content), **options))
    assert len(str(error)) < 1000
