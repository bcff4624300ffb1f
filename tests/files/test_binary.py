"""TFRecord framing, records of fixed length and WebDataset archives."""

import gzip
import io
import itertools
import tarfile

import pytest

from ops.files import tfrecord
from pipeline import DataError, Dataset
from tests.files.reading import outcomes, places, tar

RECORDS = [b"one", b"", b"three" * 3]
FRAMED = tfrecord.framed(RECORDS)
STARTS = [0, 19, 35]


async def test_tfrecords(write, any_blocks):
    assert await Dataset.from_tfrecord(write(FRAMED)).collect() == RECORDS


async def test_every_flipped_byte_of_a_tfrecord_file_is_noticed(write):
    for at in range(len(FRAMED)):
        damaged = bytearray(FRAMED)
        damaged[at] ^= 0x40
        i = sum(start <= at for start in STARTS) - 1
        after = RECORDS[i + 1 :] if at >= STARTS[i] + 12 else []  # A bad length ends the file.
        found = await outcomes(Dataset.from_tfrecord(write(damaged)))
        assert places(found) == [*RECORDS[:i], ("offset", STARTS[i]), *after]


async def test_a_tfrecord_file_cut_inside_a_record(write):
    for size in set(range(len(FRAMED))) - set(STARTS):
        i = sum(start < size for start in STARTS) - 1
        found = await outcomes(Dataset.from_tfrecord(write(FRAMED[:size])))
        assert places(found) == [*RECORDS[:i], ("offset", STARTS[i])]


async def test_a_tfrecord_beyond_the_limit_is_skipped(write, any_blocks):
    found = await outcomes(Dataset.from_tfrecord(write(FRAMED * 2), max_record_bytes=3))
    assert places(found) == [b"one", b"", ("offset", 35), b"one", b"", ("offset", 101)]
    with pytest.raises(DataError, match=f"{2**60} bytes is longer than max_record_bytes="):
        await Dataset.from_tfrecord(write(tfrecord._header(2**60))).collect()


async def test_a_compressed_tfrecord_file_without_its_suffix(write):
    with pytest.raises(DataError, match=r"offset 0: .*compression="):
        await Dataset.from_tfrecord(write(gzip.compress(FRAMED))).collect()


async def test_fixed_length(write, any_blocks):
    for size, header, footer, count in itertools.product([1, 3], [0, 2], [0, 4], [0, 3]):
        records = [bytes([i]) * size for i in range(count)]
        path = write(b"h" * header + b"".join(records) + b"f" * footer)
        assert await Dataset.from_fixed_length(path, size, header, footer).collect() == records


@pytest.mark.parametrize(("content", "expected"), [("haabff", [b"aa", 3]), ("hf", [1]), ("", [0])])
async def test_fixed_length_with_bytes_left_over(write, any_blocks, content, expected):
    *records, error = await outcomes(Dataset.from_fixed_length(write(content), 2, 1, 2))
    assert [*records, error.offset] == expected
    assert "record_bytes=2" in str(error)


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
async def test_webdataset(write, form):
    long = "v1.0/" + "é" * 40 + "/" + "x" * 60
    members = [
        ("a.JPG", b"\0" * 1024),
        ("._a.jpg", b"from a Mac"),
        ("__meta__/info.json", b"{}"),
        ("README", b"x" * 700),
        ("a.seg.png", b""),
        (f"{long}.cls", b"7"),
        ("a.jpg", b"again"),
    ]
    expected = [
        {"__key__": "a", "jpg": b"\0" * 1024, "seg.png": b""},
        {"__key__": long, "cls": b"7"},
        {"__key__": "a", "jpg": b"again"},
    ]
    archive = tar(members, form)
    paths = [write(archive + archive), write(gzip.compress(archive), "shard.tgz")]
    assert await Dataset.from_webdataset(paths).collect() == expected * 3


async def test_bad_samples_fail_alone(write):
    members = [("a.x", b"1"), ("a.x", b"2"), ("a.y", b"3"), ("b.x", b"12"), ("b.y", b"34")]
    path = write(tar([*members, ("c.x", b"5")])[: 13 * 512])
    found = await outcomes(Dataset.from_webdataset(path, max_record_bytes=3))
    assert places(found) == [("offset", 1024), ("offset", 4096), {"__key__": "c", "x": b"5"}]


def with_pax_header(body):
    header = tarfile.TarInfo("pax")
    header.type, header.size = tarfile.XHDTYPE, len(body)
    return header.tobuf() + body + bytes(-len(body) % 512) + tar([("a.x", b"1")])


@pytest.mark.parametrize("body", [b"2 " * 9999 + b"=\n", b"99 path=b.x\n", b"1 a=b\n", b"path"])
async def test_a_malformed_pax_header_is_refused(write, body):
    with pytest.raises(DataError, match=r"offset 0: a pax header"):
        await Dataset.from_webdataset(write(with_pax_header(body))).collect()


@pytest.mark.parametrize("body", [b"22 GNU.sparse.major=1\n", b"24 GNU.sparse.size=1000\n"])
async def test_a_sparse_file_is_refused(write, body):
    with pytest.raises(DataError, match="without --sparse"):
        await Dataset.from_webdataset(write(with_pax_header(body))).collect()


async def test_joined_archives_that_are_cut_inside_the_seconds_first_header(write):
    content = tar([("a.x", b"1")]) + tar([("b.x", b"2")])[:300]
    sample, error = await outcomes(Dataset.from_webdataset(write(content)))
    assert (sample["__key__"], "cut short" in str(error)) == ("a", True)


async def test_the_names_in_a_sample_are_bounded_too(write):
    members = [(f"a.{i}{'x' * 100_000}", b"") for i in range(20)]
    dataset = Dataset.from_webdataset(write(tar([*members, ("b.x", b"")])), max_record_bytes=9)
    error, sample = await outcomes(dataset)
    assert ("max_record_bytes=9" in str(error), sample) == (True, {"__key__": "b", "x": b""})


async def test_a_link_is_not_dropped_in_silence(write):
    link, content = tarfile.TarInfo("b.x"), io.BytesIO()
    link.type, link.linkname = tarfile.LNKTYPE, "a.x"
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.addfile(link)
    with pytest.raises(DataError, match="--hard-dereference"):
        await Dataset.from_webdataset(write(content.getvalue())).collect()


async def test_a_damaged_tar_never_gives_half_a_sample(write):
    archive = tar([("a.x", b"1"), ("b.x", b"2"), ("b.y", b"3")])
    contents = [archive[:size] for size in range(0, 3073, 256)]
    for content in [*contents, archive[:2048] + b"?" + archive[2049:]]:
        *samples, error = await outcomes(Dataset.from_webdataset(write(content)))
        assert samples == [{"__key__": "a", "x": b"1"}] * (len(content) >= 1536)
        assert isinstance(error, DataError)
