import gzip
import pickle
import random
import re
import tracemalloc

import pytest

from ops.files import blocks
from pipeline import Dataset
from tests.files.reading import outcomes, places


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("", []),
        ("\n", [""]),
        ("a\n\nb", ["a", "", "b"]),
        ("a\r\n\r\nb\r\n", ["a", "", "b"]),
        ("\ufeffé€😀\nb\n", ["é€😀", "b"]),
        ("a\x0b\x0c\x1c\x85\u2028b\rc\n", ["a\x0b\x0c\x1c\x85\u2028b\rc"]),
        ("a\r\rb\r", ["a", "", "b"]),
    ],
)
async def test_only_line_ends_split(write, any_blocks, content, lines):
    assert await Dataset.from_text(write(content)).collect() == lines


async def test_a_long_file_with_cr_alone(write):
    lines = [str(i) for i in range(50_000)]
    assert await Dataset.from_text(write("\r".join(lines))).collect() == lines


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "shift_jis", "iso2022_jp"])
async def test_other_encodings(write, any_blocks, encoding):
    path = write("日本\r\n上語\n".encode(encoding))
    assert await Dataset.from_text(path, encoding=encoding).collect() == ["日本", "上語"]


async def test_random_files_match_a_plain_split(write, monkeypatch):
    draw = random.Random(0)
    for _ in range(150):
        monkeypatch.setattr(blocks, "BLOCK_BYTES", draw.randint(1, 20))
        content = "\n" + "".join(draw.choices(["a", "é", "\n", "\r\n", "\r", "long"], k=20))
        limit = draw.randint(1, 12)
        lines = re.split(r"\r?\n", content)
        lines = lines if lines[-1] else lines[:-1]
        expected = [("line", i) if len(line) > limit else line for i, line in enumerate(lines, 1)]
        dataset = Dataset.from_text(write(content), max_record_bytes=limit)
        assert places(await outcomes(dataset)) == expected


async def test_an_undecodable_line_fails_alone(write, any_blocks):
    path = write(b"one\ncaf\xe9\nthree\n\xe2\x82")
    found = await outcomes(Dataset.from_text(path))
    assert places(found) == ["one", ("line", 2), "three", ("line", 4)]
    error = pickle.loads(pickle.dumps(found[1]))
    assert (error.path, error.line) == (path, 2)
    assert re.match(rf"{re.escape(path)}, line 2: .*<e9> after 'caf'.*encoding=", str(error))


async def test_a_file_that_is_not_such_text_fails_once(write):
    paths = [write("a\nb\nc\n".encode("utf-16"), "wide"), write("next")]
    assert places(await outcomes(Dataset.from_text(paths))) == [("line", 1), "next"]


async def test_an_endless_line_is_refused_without_being_held(write):
    path = write(gzip.compress(b"a\n" + b"x" * 30_000_000 + b"\nb\n", 1), "bomb.gz")
    tracemalloc.start()
    try:
        found = await outcomes(Dataset.from_text(path, max_record_bytes=100_000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert places(found) == ["a", ("line", 2), "b"]
    assert "max_record_bytes=100000" in str(found[1])
    assert peak < 4_000_000


@pytest.mark.parametrize(
    ("paths", "options", "error"),
    [
        (3, {}, TypeError),
        ([None], {}, TypeError),
        (Dataset.range(1), {}, TypeError),
        ("a", {"encoding": "utf-9"}, LookupError),
        ("a", {"encoding": "hex"}, LookupError),
        ("a", {"compression": "rar"}, ValueError),
        ("a", {"max_record_bytes": 0}, ValueError),
        ("a", {"storage_options": "key"}, TypeError),
    ],
)
def test_bad_arguments_fail_at_once(paths, options, error):
    with pytest.raises(error):
        Dataset.from_text(paths, **options)
