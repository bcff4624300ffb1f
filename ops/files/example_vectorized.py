"""Parses a batch of `Example` records of any lengths with numpy, all records in step.

The records are joined into one buffer. Positions in it come as arrays, with one for each record,
so that each numpy call advances all records by a field. See `example_wire.py` for the layout of a
record and the terms.

A *round* is the first entry of every record, or the second, and so on. Usually a round is the same
feature in all records, and then its headers need only be compared with what its sizes imply. The
entries of any other rounds are grouped by name, which is slower.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ops.files import example_wire as wire
from ops.files.example_wire import BYTES, FLOATS, KINDS, Column, Indices, UnexpectedLayout

_LONG_STRING = 1024
"""The size of string from which copying it only once matters more than a loop in Python."""
_TABLE_SIZE = 1 << 14
"""The length of the tables of `_expected_headers`. A size below it takes two bytes at most."""
_END_PADDING = bytes(16)
"""Follows the data, so that reading a header at its very end stays within the array."""


class _Fields(NamedTuple):
    """Where the content of some fields starts and ends, and the index of each one's message."""

    parents: Indices
    starts: Indices
    ends: Indices


def _expect(condition: Any) -> None:
    """Give up unless the condition holds in every place."""
    if np.count_nonzero(condition) < len(condition):  # Several times quicker than `all`.
        raise UnexpectedLayout


def parse_vectorized(records: list[bytes], wanted: wire.Wanted) -> dict[str, Column]:
    """The features that are wanted. Raises `UnexpectedLayout` if it cannot tell."""
    return _JoinedRecords(records).columns(wanted)


class _JoinedRecords:
    """The joined records, with a view of the byte and of the 8-byte word at each position."""

    def __init__(self, records: list[bytes]) -> None:
        self._count = len(records)
        self._data = b"".join([*records, _END_PADDING])
        self._bytes = np.frombuffer(self._data, np.uint8)
        self._words = np.ndarray(len(self._data) - 7, "<i8", self._data, 0, (1,))
        sizes = np.fromiter(map(len, records), np.intp, len(records))
        self._ends = sizes.cumsum()
        self._starts = self._ends - sizes

    def columns(self, wanted: wire.Wanted) -> dict[str, Column]:
        found, mixed = [], []
        features = self._sole_field(self._starts, self._ends, wire.FIRST)
        for entries in self._rounds(features, self._ends):
            if (feature := self._one_feature(entries)) is None:
                mixed.append(entries)
            elif wanted is None or feature[0] in wanted:
                name, kind, payloads = feature
                found.append((name, Column(kind, *self._values(kind, payloads))))
        if mixed:
            found += self._mixed_columns(_in_order(mixed), wanted)
        if len(columns := dict(found)) < len(found):  # A name is repeated in a record.
            raise UnexpectedLayout
        return columns

    def _one_feature(self, entries: _Fields) -> tuple[str, str, _Fields] | None:
        """The name, kind and payloads, if this round is one payload of one feature throughout."""
        parents, starts, ends = entries
        if len(parents) < self._count:
            return None
        data, first = self._data, int(starts[0])
        # The first record's name field and the tag after it, which all must have.
        label = data[first : first + data[first + 1] + 3]
        if not (label[0] == wire.FIRST and 0 < label[1] < 128 and label[-1] == wire.SECOND):
            return None
        after, labels = starts + len(label), label * len(starts)
        if after[-1] >= ends[-1] or self._gather(starts, len(label)).tobytes() != labels:
            return None
        first += len(label)
        if (tag := data[first + 1 + (data[first] > 127)]) not in KINDS:
            return None
        # The three headers before the payload are checked together, as one word.
        sizes, (words, masks, lengths) = ends - after, _expected_headers(tag)
        found = self._words[after] & masks.take(sizes, mode="clip")
        if found.tobytes() != words.take(sizes, mode="clip").tobytes():
            return None
        return label[2:-1].decode(), KINDS[tag], _Fields(parents, after + lengths.take(sizes), ends)

    def _mixed_columns(self, entries: _Fields, wanted: wire.Wanted) -> Iterator[tuple[str, Column]]:
        """The general path: the columns of entries whose names may come in any order."""
        parents, starts, ends = entries
        names, after = self._field(starts, wire.FIRST)
        _expect(after < ends)
        features = self._sole_field(after, ends, wire.SECOND)
        _expect(features < ends)
        lists = self._sole_field(features, ends, None)
        every_tag = self._bytes[features]

        for name, chosen in self._by_name(names, after):
            if wanted is None or name in wanted:
                tags, records = every_tag[chosen], parents[chosen]
                _expect(records[1:] != records[:-1])
                if not _all_equal(tags) or (kind := KINDS.get(int(tags[0]))) is None:
                    raise UnexpectedLayout
                payloads = _in_order(self._rounds(lists[chosen], ends[chosen]))
                payloads = payloads._replace(parents=records[payloads.parents])
                yield name, Column(kind, *self._values(kind, payloads))

    def _field(self, at: Indices, tag: int | None) -> tuple[Indices, Indices]:
        """Where the content of the field at each position starts and ends."""
        data = self._bytes
        if tag is not None:
            _expect(data[at] == tag)
        sizes = data[1:][at].astype(np.intp)
        starts = at + 2
        longer, shift = (sizes > 127).nonzero()[0], 7
        while len(longer):  # Add the next byte of those sizes that have one.
            if shift > 28:
                raise UnexpectedLayout
            more = data[starts[longer]].astype(np.intp)
            sizes[longer] += (more - 1) << shift  # Less the bit that said there was more.
            starts[longer] += 1
            longer, shift = longer[more > 127], shift + 7
        return starts, starts + sizes

    def _sole_field(self, at: Indices, ends: Indices, tag: int | None) -> Indices:
        """Where the content starts, of a field that must fill its message."""
        starts, after = self._field(at, tag)
        _expect(after == ends)
        return starts

    def _rounds(self, at: Indices, ends: Indices) -> list[_Fields]:
        """The first field of each of these messages, then the second, and so on."""
        parents = (at < ends).nonzero()[0]
        at, ends, rounds = at[parents], ends[parents], []
        while True:
            starts, at = self._field(at, wire.FIRST)
            rounds.append(_Fields(parents, starts, at))
            if at.tobytes() == ends.tobytes():
                return rounds
            if np.count_nonzero(unfinished := at < ends) < len(at):
                _expect(at <= ends)
                parents, at, ends = parents[unfinished], at[unfinished], ends[unfinished]
            if len(rounds) > 64 and len(parents) < 8:  # protobuf is quicker for so few records.
                raise UnexpectedLayout

    def _by_name(self, starts: Indices, ends: Indices) -> Iterator[tuple[str, Indices]]:
        """Each name, with the entries that have it."""
        sizes, left = ends - starts, np.ones(len(starts), bool)
        while np.count_nonzero(left):
            first = left.argmax()
            name = self._data[starts[first] : ends[first]]
            if not name:
                raise UnexpectedLayout
            same_size = (sizes == len(name)).nonzero()[0]
            texts = np.ndarray(len(self._data) - len(name), f"S{len(name)}", self._data, 0, (1,))
            chosen = same_size[texts[starts[same_size]] == name]
            left[chosen] = False
            yield name.decode(), chosen

    def _values(self, kind: str, payloads: _Fields) -> tuple[Any, Indices]:
        """The values in these payloads, and how many each record has."""
        parents, starts, stops = payloads
        sizes = stops - starts
        if kind == BYTES:
            return self._slices(starts, sizes), np.bincount(parents, minlength=self._count)
        _expect(parents[1:] != parents[:-1])
        packed, counts = self._joined(starts, sizes), np.zeros(self._count, np.intp)
        if kind == FLOATS:
            _expect(sizes & 3 == 0)
            counts[parents] = sizes >> 2
            return packed.view("<f4"), counts
        _expect(self._bytes[stops - 1] < 128)
        # Each varint ends in a byte below 128, so counting those counts the values.
        lasts = (packed < 128).nonzero()[0]
        totals = lasts.searchsorted(sizes.cumsum())
        totals[1:] -= totals[:-1]
        counts[parents] = totals
        return _varints(packed, lasts), counts

    def _gather(self, starts: Indices, size: int) -> NDArray[np.void]:
        """A copy of `size` bytes from each start."""
        return np.ndarray(len(self._data) - size, f"V{size}", self._data, 0, (1,))[starts]

    def _slices(self, starts: Indices, sizes: Indices) -> list[bytes]:
        if _all_equal(sizes) and 0 < sizes[0] < _LONG_STRING:
            return list(self._gather(starts, int(sizes[0])).tolist())
        data = self._data
        return [data[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]

    def _joined(self, starts: Indices, sizes: Indices) -> NDArray[np.uint8]:
        """The bytes of these ranges, joined in a new array."""
        if _all_equal(sizes) and sizes[0]:
            return self._gather(starts, int(sizes[0])).view(np.uint8)
        bounds = sizes.cumsum()
        if (total := int(bounds[-1]) if len(bounds) else 0) < 32 * len(sizes):
            # For short ranges, indexing each byte is quicker than a slice for each range.
            places: Indices = (starts - bounds + sizes).repeat(sizes) + np.arange(total)
            return self._bytes[places]
        return np.frombuffer(bytearray().join(self._slices(starts, sizes)), "u1")


def _all_equal(numbers: NDArray[Any]) -> bool:
    """Whether there are some, and all are equal. numpy's comparison takes several times longer."""
    data = numbers.tobytes()
    return bool(data) and data[numbers.itemsize :] == data[: -numbers.itemsize]


def _in_order(rounds: list[_Fields]) -> _Fields:
    """The fields of all the rounds, in the order of their positions."""
    if len(rounds) == 1:
        return rounds[0]
    parents, starts, ends = map(np.concatenate, zip(*rounds, strict=True))
    order = starts.argsort(kind="stable")
    return _Fields(parents[order], starts[order], ends[order])


@cache
def _expected_headers(kind: int) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """The headers of a feature that is one payload, by the size of all that follows its tag.

    They are `size kind size 0A size`, at most eight bytes. The three tables hold them as a word,
    a mask for that, and their length. For a size that no such feature has, no word matches.
    """
    sizes = np.arange(_TABLE_SIZE - 9)  # Leaves the last place free, to stand for all larger sizes.
    words, lengths = np.zeros_like(sizes), np.zeros_like(sizes)
    for tag in wire.FIRST, kind, None:  # From the inside out.
        widths = 1 + (sizes > 127)
        header = np.where(sizes > 127, sizes & 127 | 128 | sizes >> 7 << 8, sizes)
        if tag is not None:
            header, widths = header << 8 | tag, widths + 1
        words, lengths, sizes = words << 8 * widths | header, lengths + widths, sizes + widths
    table = np.zeros((3, _TABLE_SIZE), np.int64)
    table[0] = 1
    table[:, sizes] = words, ~(-1 << 8 * lengths), lengths
    return table[0], table[1], table[2]


def _varints(packed: NDArray[np.uint8], lasts: Indices) -> NDArray[np.int64]:
    """Decode each number from its last byte, the most significant, backwards."""
    values = packed[lasts].astype(np.int64)
    if len(lasts) < len(packed):
        # Before the first number, the index wraps round to the end of the last.
        longer, back = (packed[lasts - 1] > 127).nonzero()[0], 1
        while len(longer):
            if back > 9:
                raise UnexpectedLayout
            at = lasts[longer] - back
            values[longer] = values[longer] << 7 | packed[at] & 127
            longer, back = longer[packed[at - 1] > 127], back + 1
    return values
