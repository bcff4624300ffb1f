import bz2
import gzip
import io
import lzma
import random
import sys
import zipfile
import zlib

import pytest

from ops.files import blocks
from pipeline import DataError, Dataset
from tests.files.reading import outcomes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACKERS = {
    "gz": gzip.compress,
    "zlib": zlib.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstd.compress,
}


def zipped(members, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


@pytest.mark.parametrize("suffix", PACKERS)
async def test_several_members(write, any_blocks, suffix):
    pack = PACKERS[suffix]
    path = write(pack(b"a\nb") + pack(b"") + pack(b"c\nd\n") + bytes(4), f"x.{suffix.upper()}")
    assert await Dataset.from_text(path).collect() == ["a", "bc", "d"]


@pytest.mark.parametrize("suffix", PACKERS)
async def test_an_archive_cut_anywhere_is_one_error(write, suffix):
    lines = ["first", "second", "third"]
    packed = PACKERS[suffix]("\n".join(lines).encode())
    for size in range(len(packed)):
        *found, error = await outcomes(Dataset.from_text(write(packed[:size], f"x.{suffix}")))
        assert found == lines[: len(found)]
        assert isinstance(error, DataError)
        assert "cut short" in str(error)


async def test_compression_can_be_named(write):
    packed, plain = write(gzip.compress(b"a\n")), write("not packed\n", "plain.gz")
    assert await Dataset.from_text(packed, compression="gzip").collect() == ["a"]
    assert await Dataset.from_text(plain, compression=None).collect() == ["not packed"]
    for path in packed, plain:
        with pytest.raises(DataError, match="compression="):
            await Dataset.from_text(path).collect()


@pytest.mark.parametrize("suffix", PACKERS)
async def test_members_of_any_size_in_blocks_of_any_size(write, monkeypatch, suffix):
    draw = random.Random(0)
    for block_bytes in 100, 5000, 2**19:
        monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
        lines = [draw.randbytes(draw.choice([0, 9, 9, 3000, 20_000])).hex() for _ in range(20)]
        members = [PACKERS[suffix](f"{line}\n".encode()) for line in lines]
        content = b"".join([each + bytes(draw.choice([0, 0, 3000])) for each in members])
        assert await Dataset.from_text(write(content, f"x.{suffix}")).collect() == lines


async def test_the_members_before_a_damaged_one_are_read(write):
    path = write(gzip.compress(b"a\n") * 3 + b"no gzip at all", "x.gz")
    *lines, error = await outcomes(Dataset.from_text(path))
    assert (lines, error.line) == (["a"] * 3, 4)


async def test_zstd_with_a_long_window(write):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 30})
    path = write(packer.compress(b"a\n") + packer.flush(), "x.zst")
    assert await Dataset.from_text(path).collect() == ["a"]


@pytest.mark.parametrize("suffix", [*PACKERS, "zip"])
async def test_a_flipped_bit_in_what_we_wrote_is_noticed(write, tmp_path, suffix):
    rows = random.Random(0).sample(range(2**60), 200)
    await Dataset.from_iterable(rows).to_jsonl(path := tmp_path / f"x.{suffix}")
    content = path.read_bytes()
    for at in range(100, len(content) - 200, len(content) // 20):
        damaged = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
        found = await outcomes(Dataset.from_jsonl(write(damaged, f"y.{suffix}")))
        assert isinstance(found[-1], DataError)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
async def test_a_zip_with_one_member(write, any_blocks, method):
    members = {"in/": "", "in/a.csv": "x,y\n1,2\n3,4\n", "__MACOSX/in/._a.csv": "?"}
    dataset = Dataset.from_csv(write(zipped(members, method), "a.ZIP"))
    async with dataset.open() as stream:
        assert await anext(stream) == {"x": "1", "y": "2"}
        saved = await stream.snapshot()
    async with dataset.open(restore=saved) as stream:
        assert [row async for row in stream] == [{"x": "3", "y": "4"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped({"a": "1", "b": "2"}), r"2 files.*\['a', 'b'\].*zip://"),
        (zipped({}), "0 files"),
        (zipped({"a": "1"})[:-9], "cut short"),
        (b"plain", "compression="),
    ],
    ids=range(4),
)
async def test_any_other_zip_is_refused(write, content, message):
    with pytest.raises(DataError, match=message):
        await Dataset.from_text(write(content, "a.zip")).collect()


async def test_a_written_zip_has_one_member_and_is_whole_or_absent(tmp_path):
    rows = Dataset.range(-3, 1).map(lambda x: 6 // x)
    with pytest.raises(ZeroDivisionError):
        await rows.to_jsonl(tmp_path / "{shard:d}.jsonl.zip", rows_per_file=2)
    (path,) = tmp_path.iterdir()
    with zipfile.ZipFile(path) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == {"0.jsonl": b"-2\n-3\n"}
