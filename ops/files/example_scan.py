"""Takes a batch of `Example` records apart with numpy, all records in step.

protobuf parses quickly, but every value costs a microsecond to fetch from it. This knows only
the layout that every usual writer produces, and gives up on any other:

    0A size { 0A size { 0A size name  12 size { kind size { 0A size values } } } ... }

Packed numbers are one such run of values, and each string is a run of its own.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BYTES, FLOATS, INTEGERS = "bytes", "float32", "int64"

Places = NDArray[np.intp]

_KINDS = {0x0A: BYTES, 0x12: FLOATS, 0x1A: INTEGERS}
_FIRST, _SECOND = 0x0A, 0x12
_SLACK = bytes(16)
"""Follows the data, so that reading a header at its very end stays within the array."""


class Column(NamedTuple):
    """One feature in every record of a batch."""

    kind: str | None
    values: Any
    counts: Places
    """How many of the values belong to each record."""


class _Unusual(Exception):
    pass


def _expect(condition: Any) -> None:
    if np.count_nonzero(condition) < len(condition):  # Several times quicker than `all`.
        raise _Unusual


def scan(records: list[bytes], wanted: Collection[str] | None) -> dict[str, Column] | None:
    """The features that are wanted, or `None` if a record is unusual or invalid."""
    try:
        return _Batch(records).columns(wanted)
    except (_Unusual, UnicodeDecodeError):
        return None


class _Batch:
    def __init__(self, records: list[bytes]) -> None:
        self._count = len(records)
        self._data = b"".join([*records, _SLACK])
        self._bytes = np.frombuffer(self._data, np.uint8)
        sizes = np.fromiter(map(len, records), np.intp, len(records))
        self._ends = sizes.cumsum()
        self._starts = self._ends - sizes

    def columns(self, wanted: Collection[str] | None) -> dict[str, Column]:
        starts = self._only(self._starts, self._ends, _FIRST)
        owners, starts, ends = self._repeated(starts, self._ends)
        names, after = self._field(starts, _FIRST)
        _expect(after < ends)
        features = self._only(after, ends, _SECOND)
        _expect(features < ends)
        lists = self._only(features, ends, None)
        every_tag = self._bytes[features]

        columns = {}
        for name, chosen in self._by_name(names, after):
            if wanted is None or name in wanted:
                tags, records = every_tag[chosen], owners[chosen]
                _expect(tags == tags[0])
                _expect(records[1:] != records[:-1])
                if (kind := _KINDS.get(int(tags[0]))) is None:
                    raise _Unusual
                values, counts = self._values(kind, lists[chosen], ends[chosen])
                columns[name] = Column(kind, values, np.zeros(self._count, np.intp))
                columns[name].counts[records] = counts
        return columns

    def _field(self, at: Places, tag: int | None) -> tuple[Places, Places]:
        """Where the content of the field at each place starts and ends."""
        data = self._bytes
        if tag is not None:
            _expect(data[at] == tag)
        sizes = data[1:][at].astype(np.intp)
        starts = at + 2
        longer, shift = (sizes > 127).nonzero()[0], 7
        while len(longer):
            if shift > 28:
                raise _Unusual
            more = data[starts[longer]].astype(np.intp)
            sizes[longer] += (more - 1) << shift  # Less the bit that said there was more.
            starts[longer] += 1
            longer, shift = longer[more > 127], shift + 7
        return starts, starts + sizes

    def _only(self, at: Places, ends: Places, tag: int | None) -> Places:
        """Where the content starts, of a field that must fill its message."""
        starts, after = self._field(at, tag)
        _expect(after == ends)
        return starts

    def _repeated(self, at: Places, ends: Places) -> tuple[Places, Places, Places]:
        """For every field of these messages, in order: its message's number, its start, its end."""
        owners = (at < ends).nonzero()[0]
        at, ends, rounds = at[owners], ends[owners], []
        while True:
            starts, at = self._field(at, _FIRST)
            rounds.append((owners, starts, at))
            if np.count_nonzero(going := at < ends) < len(at):
                _expect(at <= ends)
                owners, at, ends = owners[going], at[going], ends[going]
            if not len(owners):
                break
            if len(rounds) > 64 and len(owners) < 8:  # So few are quicker one by one.
                raise _Unusual
        if len(rounds) == 1:
            return rounds[0]
        owners, starts, ends = map(np.concatenate, zip(*rounds, strict=True))
        order = starts.argsort(kind="stable")
        return owners[order], starts[order], ends[order]

    def _by_name(self, starts: Places, ends: Places) -> list[tuple[str, Places]]:
        """Each name, with the entries that have it."""
        sizes, groups = ends - starts, []
        left = np.ones(len(starts), bool)
        while np.count_nonzero(left):
            first = left.argmax()
            name = self._data[starts[first] : ends[first]]
            if not name:
                raise _Unusual
            alike = (sizes == len(name)).nonzero()[0]
            texts = np.ndarray(len(self._data) - len(name), f"S{len(name)}", self._data, 0, (1,))
            chosen = alike[texts[starts[alike]] == name]
            left[chosen] = False
            groups.append((name.decode(), chosen))
        return groups

    def _values(self, kind: str, at: Places, ends: Places) -> tuple[Any, Places]:
        """The values in these lists, and how many each has."""
        owners, starts, stops = self._repeated(at, ends)
        if kind == BYTES:
            return self._slices(starts, stops), np.bincount(owners, minlength=len(at))
        _expect(owners[1:] != owners[:-1])
        sizes = stops - starts
        packed, bounds = self._joined(starts, sizes)
        counts = np.zeros(len(at), np.intp)
        if kind == FLOATS:
            _expect(sizes & 3 == 0)
            counts[owners] = sizes >> 2
            return packed.view("<f4"), counts
        _expect(self._bytes[stops - 1] < 128)
        lasts = (packed < 128).nonzero()[0]
        totals = lasts.searchsorted(bounds)
        counts[owners] = totals
        counts[owners[1:]] -= totals[:-1]
        return _varints(packed, lasts), counts

    def _slices(self, starts: Places, ends: Places) -> list[bytes]:
        data = self._data
        return [data[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]

    def _joined(self, starts: Places, sizes: Places) -> tuple[NDArray[np.uint8], Places]:
        """These runs of bytes in one new array, and where each ends in it."""
        bounds = sizes.cumsum()
        total = int(bounds[-1]) if len(bounds) else 0
        if total and not np.count_nonzero(sizes - sizes[0]):
            size = int(sizes[0])
            runs = np.ndarray(len(self._data) - size, f"V{size}", self._data, 0, (1,))
            return runs[starts].view(np.uint8), bounds
        if total < 32 * len(sizes):
            return self._bytes[(starts - bounds + sizes).repeat(sizes) + np.arange(total)], bounds
        return np.frombuffer(bytearray().join(self._slices(starts, starts + sizes)), "u1"), bounds


def _varints(packed: NDArray[np.uint8], lasts: Places) -> NDArray[np.int64]:
    """Decode each number from its last byte, the most significant, backwards."""
    values = packed[lasts].astype(np.int64)
    if len(lasts) < len(packed):
        # Before the first number, the index wraps round to the end of the last.
        longer, back = (packed[lasts - 1] > 127).nonzero()[0], 1
        while len(longer):
            if back > 9:
                raise _Unusual
            at = lasts[longer] - back
            values[longer] = values[longer] << 7 | packed[at] & 127
            longer, back = longer[packed[at - 1] > 127], back + 1
    return values
