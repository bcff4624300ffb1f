import collections
import dataclasses
import datetime as dt
import enum
import io
import pickle
import struct
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from ops.storage.codec import dump, dumps, load, loads
from pipeline import CheckpointError
from tests.storage.values import everything, exact

Point = collections.namedtuple("Point", "x y")
Colour = enum.IntEnum("Colour", "RED")


@dataclasses.dataclass
class Row:
    id: int


class Zone(dt.tzinfo):
    def utcoffset(self, _):
        return dt.timedelta(0)


class Service:
    class RefusedError(ValueError, ConnectionError):
        __slots__ = ("slot",)
        made = 0

        def __new__(cls, *, status):
            cls.made += 1
            return ConnectionError.__new__(cls)

        def __init__(self, *, status):
            type(self).made += 1
            ValueError.__init__(self, f"status {status}", Row(1))
            self.status, self.slot, self.lock, self.itself = status, None, threading.Lock(), self


def round_trip(value, **options):
    return loads(dumps(value, kind="test", **options), kind="test", **options)


def record(payload, version=1):
    """A record built from docs/formats.md alone."""
    data = b"\x89AIODS\r\n" + struct.pack("<H", version)
    checksum = zlib.crc32(data)
    data += struct.pack("<I", checksum)
    for part in (b"s\x01\x04test" + payload, b""):
        frame = struct.pack("<I", len(part)) + part
        checksum = zlib.crc32(frame, checksum)
        data += frame + struct.pack("<I", checksum)
    return data


@pytest.mark.parametrize("value", everything(), ids=lambda value: type(value).__name__)
def test_a_value_comes_back_exactly(value):
    assert exact(round_trip(value)) == exact(value)


def test_a_file_of_version_1_still_opens():
    data = (Path(__file__).parent / "kept" / "values.v1").read_bytes()

    assert exact(loads(data, kind="test")) == exact(everything())


def test_the_bytes_are_as_documented():
    assert dumps([None, -2, "é"], kind="test") == record(b"l\x03*Ni\x01\xfes\x01\x02\xc3\xa9")


LEAVES = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.binary(), st.text(st.characters())
)
COLUMNS = st.one_of(
    [st.lists(leaf, min_size=8) for leaf in (st.integers(), st.text(), st.binary())]
)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.recursive(
        LEAVES | COLUMNS,
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(LEAVES, inner),
        max_leaves=10,
    )
)
def test_any_nesting_comes_back_exactly(value):
    assert exact(round_trip(value)) == exact(value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [*range(10_000), None, *map(str, range(10_000))],
        lambda: {str(n): float(n) for n in range(9000)},
        lambda: set(range(9000)),
        lambda: ["é😀" * 400_000, b"x" * 3_000_000, bytearray(2**20), -(7**100_000)],
        lambda: ["x" * 300] * 5000 + [b"y" * 255] * 9000,
        lambda: [np.arange(500_000).reshape(500, -1).T, np.arange(9000).astype(str).astype(object)],
    ],
)
def test_values_that_span_blocks_and_frames(make):
    assert exact(round_trip(make())) == exact(make())


def test_a_loaded_array_is_writable_and_a_mapped_one_becomes_plain(tmp_path):
    mapped = np.memmap(tmp_path / "data", np.uint8, "w+", shape=3)

    loaded = round_trip(mapped)
    loaded += 1

    assert exact(loaded) == exact(np.ones(3, np.uint8))


def test_records_follow_one_another():
    file = io.BytesIO()
    for value in (1, b"x" * 2**21, None):
        dump(value, file, kind="test")
    file.seek(0)

    assert [load(file, kind="test") for _ in range(3)] == [1, b"x" * 2**21, None]
    with pytest.raises(EOFError):
        load(file, kind="test")


def test_every_flipped_bit_and_every_cut_is_noticed():
    data = dumps({"a": [1, 2.0], "b": np.arange(3)}, kind="test")
    flips = [
        data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
        for at in range(len(data))
        for bit in range(8)
    ]
    for bad in [*flips, *(data[:at] for at in range(len(data))), data + b"\0"]:
        with pytest.raises(CheckpointError, match="damaged"):
            loads(bad, kind="test")


def test_a_record_that_is_cut_short_is_no_clean_end():
    with pytest.raises(CheckpointError, match="cut short"):
        load(io.BytesIO(dumps(1, kind="test")[:3]), kind="test")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (record(b"N", version=3), "version 3.*Upgrade"),
        (dumps(1, kind="cache"), "expected a saved test, but this is a saved cache"),
        (b"id,name\n1,a\n", "not data that aiodataset saved"),
        (record(b"?"), "cannot be read"),
        (record(b"NN"), "damaged"),
        (record(b"l\x02*N"), "damaged"),
        (record(b"l\x01*" * 2000 + b"N"), "cannot be read"),
        (record(b"xs\x01\x02oss\x01\x06systemt\x00\x00\x00\x00"), "no exception class"),
    ],
    ids=range(8),
)
def test_a_record_that_cannot_be_used_says_why(data, message):
    with pytest.raises(CheckpointError, match=message):
        loads(data, kind="test")


@pytest.mark.parametrize(
    "value",
    [
        Point(1, 2),
        Row(1),
        Colour.RED,
        collections.defaultdict(int, a=1),
        np.ma.array([1]),
        dt.datetime(2024, 1, 1, tzinfo=Zone()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_objects_need_allow_pickle_on_both_sides(value):
    message = f"{type(value).__name__}.*allow_pickle=True"
    with pytest.raises(CheckpointError, match=message):
        dumps([value], kind="test")
    data = dumps([value], kind="test", allow_pickle=True)
    with pytest.raises(CheckpointError, match=message):
        loads(data, kind="test")

    [loaded] = loads(data, kind="test", allow_pickle=True)

    assert (type(loaded), loaded) == (type(value), value)


@pytest.mark.parametrize("name", ["pad_and_stack", "encode_example", "parse_example", "Spec"])
def test_a_public_name_is_stored_without_its_internal_module(name):
    value = getattr(pipeline, name)

    assert b"ops" not in dumps(value, kind="test", allow_pickle=True)
    assert round_trip(value, allow_pickle=True) is value


@pytest.mark.parametrize(
    ("module", "value"),
    [
        ("ops.kernels.padding", pipeline.pad_and_stack),
        ("ops.files.example", pipeline.encode_example),
        ("ops.files.example", pipeline.parse_example),
        ("ops.stages.dispatch", type(pipeline.Batcher(list, batch_size=1).stats())),
    ],
)
def test_a_pickle_of_the_first_release_finds_what_has_moved(module, value):
    old = pickle.GLOBAL + f"{module}\n{value.__name__}\n".encode() + pickle.STOP
    data = record(b"ps\x01\x01?%c%b" % (len(old), old))

    assert loads(data, kind="test", allow_pickle=True) is value


def test_what_even_pickle_cannot_hold_is_a_checkpoint_error():
    with pytest.raises(CheckpointError, match=r"cannot pickle.*lock"):
        dumps(threading.Lock(), kind="test", allow_pickle=True)


def test_a_value_without_a_bottom_is_refused():
    loop, deep = [], []
    loop += loop, loop
    for _ in range(2000):
        deep = [deep]

    with pytest.raises(CheckpointError, match="contains itself"):
        dumps(loop, kind="test")
    with pytest.raises(CheckpointError, match="nested more than 100"):
        dumps(deep, kind="test")


def test_an_exception_is_rebuilt_without_running_its_code():
    error = Service.RefusedError(status=503)
    made = Service.RefusedError.made

    loaded = round_trip(error)

    assert type(loaded) is Service.RefusedError
    assert Service.RefusedError.made == made
    assert loaded.args == ("status 503", "Row(id=1)")
    assert (vars(loaded), loaded.slot) == ({"status": 503}, None)


def test_an_exceptions_module_is_never_imported(monkeypatch):
    import netrc

    data = dumps(netrc.NetrcParseError("bad"), kind="test")
    monkeypatch.delitem(sys.modules, "netrc")

    with pytest.raises(CheckpointError, match="Import netrc first"):
        loads(data, kind="test")
    assert "netrc" not in sys.modules


def test_an_exception_that_could_not_be_found_again_is_refused_at_once():
    class LocalError(Exception):
        pass

    with pytest.raises(CheckpointError, match="LocalError"):
        dumps(LocalError(), kind="test")
