"""A reader that is given another format says what it is, in a message fit for a log."""

import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from ops.files import tfrecord
from pipeline import DataError, Dataset
from tests.files.reading import outcomes, tar
from tests.files.test_compression import zipped

ROWS = [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]


def saved(save):
    save(content := io.BytesIO())
    return content.getvalue()


def arrow_stream(file):
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write(table)


TEXT_READERS = "from_text", "from_csv", "from_jsonl", "from_json"
READERS = *TEXT_READERS, "from_tfrecord", "from_webdataset", "from_parquet"

# A file, what the message says of it, and the readers that need not say so.
FILES = [
    (saved(lambda f: pa.parquet.write_table(pa.Table.from_pylist(ROWS), f)), "from_parquet", ()),
    (saved(lambda f: pa.feather.write_feather(pa.Table.from_pylist(ROWS), f)), "from_arrow", ()),
    (saved(arrow_stream), "from_arrow", ()),
    (tfrecord.framed([b"one"]), "from_tfrecord", ()),
    (tar([("a.txt", b"1\n")]), "from_webdataset", ()),
    (gzip.compress(b"a\n"), "gzip", ()),
    (zipped({"a": "1"}), "a zip archive", ()),
    (zipped({"[Content_Types].xml": "", "xl/workbook.xml": ""}), "a spreadsheet", ()),
    (saved(lambda f: np.save(f, np.eye(2))), "numpy", ()),
    (json.dumps(ROWS, indent=1), "a JSON array", ("from_text", "from_json")),
    (json.dumps(ROWS * 9000).replace("},", "},\n"), "a JSON array", ("from_text", "from_json")),
    (json.dumps(ROWS), "a JSON array", ("from_text", "from_json", "from_jsonl")),
    (json.dumps({"rows": ROWS}, indent=1), "a JSON object", ("from_text",)),
    ("\n".join(map(json.dumps, ROWS)), "from_jsonl", ("from_text",)),
    ("<!DOCTYPE html>\n<title>Sign in</title>", "a web page", ("from_text",)),
    ("version https://git-lfs.example/spec/v1\nsize 7\n", "git lfs pull", ("from_text",)),
    ("a,b\n1,x\n", "is text", TEXT_READERS),
]


@pytest.mark.parametrize(("content", "message", "exempt"), FILES, ids=range(len(FILES)))
async def test_one_error_says_what_the_file_is(write, content, message, exempt):
    path = write(content)
    for reader in set(READERS) - {message, *exempt}:
        (error,) = await outcomes(getattr(Dataset, reader)(path))
        assert isinstance(error, DataError)
        assert message in str(error), reader


async def test_a_table_given_to_from_jsonl(write):
    with pytest.raises(DataError, match="from_csv"):
        await Dataset.from_jsonl(write("a,b\n1,x\n")).collect()


@pytest.mark.parametrize("title", ['{"version": 1}', '{\n"version": 1}', "[2024, Q1],", "PAR1"])
async def test_a_title_that_looks_like_another_format(write, title):
    rows = Dataset.from_csv(write(f"{title}\na,b\n1,x\n"), columns={"a": int, "b": str})
    assert await rows.collect() == ROWS[:1]


async def test_a_file_of_the_readers_own_format_may_start_like_another(write):
    record = bytes(0x088B1F)  # The bytes of its length are those with which gzip starts.
    assert await Dataset.from_tfrecord(write(tfrecord.framed([record]))).collect() == [record]
    assert await Dataset.from_webdataset(write(tar([("BZh91AY&SY.x", b"")]))).drain() == 1
    assert await Dataset.from_fixed_length(write(gzip.compress(b"")), 1).drain() == 20


@pytest.mark.parametrize(
    ("reader", "content"),
    [
        (Dataset.from_csv, "a," * 50_000 + "a\n"),
        (Dataset.from_csv, ("\x1b[2J" * 9000 + ",") * 2 + "\n"),
        (Dataset.from_jsonl, "\x1b" * 9000),
        (Dataset.from_webdataset, tar([("\u202e" * 9000 + ".x", b"")] * 2)),
    ],
    ids=range(4),
)
async def test_messages_are_short_and_printable(write, reader, content):
    path = write(content, "a\n\x1b[31m")
    (error,) = await outcomes(reader(path))
    assert error.path == path
    assert str(error).isprintable()
    assert len(str(error)) <= 1500
    assert str(error).endswith(".")


async def test_a_first_line_that_is_cut_after_its_brace_fails_alone(write):
    error, *rows = await outcomes(Dataset.from_jsonl(write("{\n" + '{"a": 1}\n' * 5)))
    assert (error.line, rows) == (1, [{"a": 1}] * 5)
