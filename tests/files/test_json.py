import json
import random
import tracemalloc

import pytest

from ops.files import blocks
from pipeline import DataError, Dataset
from tests.files.reading import outcomes, places

SCALARS = [0, -12, 1.5e-30, 10**30, float("-inf"), True, None, "", 'a,]"\\', "é😀\n", "x" * 40]


def random_value(draw, depth=2):
    kind = draw.randrange(3) if depth else 0
    items = [random_value(draw, depth - 1) for _ in range(draw.randrange(4) * bool(kind))]
    return [draw.choice(SCALARS), items, {f"k{i}": each for i, each in enumerate(items)}][kind]


async def test_random_arrays_are_read_as_json_reads_them(write, monkeypatch):
    draw = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr(blocks, "BLOCK_BYTES", draw.choice([1, 2, 3, 17, 1000]))
        items = [random_value(draw) for _ in range(draw.randrange(6))]
        text = json.dumps(
            items,
            indent=draw.choice([None, 0, 2]),
            separators=draw.choice([(",", ":"), (" , ", " : ")]),
            ensure_ascii=draw.random() < 0.5,
        )
        encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16"])
        path = write(f" {text}\r\n".encode(encoding))
        options = {"encoding": "utf-16"} if encoding == "utf-16" else {}
        assert await Dataset.from_json(path, **options).collect() == items


async def test_an_array_cut_anywhere_gives_only_whole_items(write, any_blocks):
    items = [123, {"a": [1.5e30, "b"]}, True, "text", -4.25]
    text = json.dumps(items)
    for size in range(len(text)):
        *found, error = await outcomes(Dataset.from_json(write(text[:size])))
        assert found == items[: len(found)]
        assert isinstance(error, DataError)


async def test_it_resumes_anywhere(write, any_blocks):
    items = [{"n": n, "text": "é" * n * 5} for n in range(8)]
    dataset = Dataset.from_json(write(json.dumps(items, ensure_ascii=False)))
    async with dataset.open() as stream:
        snapshots = [await stream.snapshot() async for _ in stream]
    for done, snapshot in enumerate(snapshots, 1):
        async with dataset.open(restore=snapshot) as stream:
            assert [item async for item in stream] == items[done:]


@pytest.mark.parametrize(
    ("content", "items", "line", "message"),
    [
        ("[1,\n2,\n]", [1, 2], 3, "Expecting value"),
        ('[1,\n{"a": 1\n"b": 2}, 3, 4, 5, 6, 7]', [1], 3, "Expecting ','"),
        ('["a"\n"b"]', ["a"], 2, "expecting ','"),
        ("[1] x", [1], 1, "goes on after its array"),
        ("7", [], 1, "is not a JSON array"),
        (f'[1,\n"{"x" * 99}", 2]', [1], 2, "max_record_bytes=50"),
        (f'[1,\n"{"x" * 99}', [1], 2, "max_record_bytes=50"),
        ("[1]".encode("utf-16"), [], 1, "encoding="),
        ("[1]".encode("utf-16-le"), [], 1, "encoding="),
    ],
    ids=range(9),
)
async def test_bad_json_ends_the_file(write, any_blocks, content, items, line, message):
    *found, error = await outcomes(Dataset.from_json(write(content), max_record_bytes=50))
    assert (found, error.line) == (items, line)
    assert message in str(error)


async def test_an_undecodable_item_fails_alone(write, any_blocks):
    found = await outcomes(Dataset.from_json(write(b'[1,\n{"a":\n"caf\xe9"},\n2]')))
    assert places(found) == [1, ("line", 3), 2]


async def test_one_long_line_is_not_held(write):
    dataset = Dataset.from_json(write(json.dumps(["x" * 1000] * 20_000)))
    tracemalloc.start()
    try:
        assert await dataset.drain() == 20_000
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()
