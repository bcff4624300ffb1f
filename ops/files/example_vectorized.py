"""Parses a batch of `Example` records of any lengths with numpy, all records in step.

The records are joined into one buffer. Positions in it come as arrays, with one for each record,
so that each numpy call advances all records by a field. See `example_wire.py` for the layout of a
record and the terms.

A *round* is the first entry of every record, or the second, and so on. Usually a round is the same
feature in all records. Its headers then need only be compared with those of the first record or,
if its size varies, with what each size implies. The entries of any other rounds are grouped by
name, which is slower.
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


class _Feature(NamedTuple):
    """A feature that has one payload in each record, and where those start and end."""

    name: str
    kind: str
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
        features, mixed = [], []
        at = self._sole_field(self._starts, self._ends, wire.FIRST)
        while np.count_nonzero(at < self._ends) == self._count:
            if (feature := self._one_feature(at)) is None:
                starts, at = self._field(at, wire.FIRST)
                mixed.append(_Fields(np.arange(self._count), starts, at))
            else:
                features.append(feature)
                at = feature.ends
        if at.tobytes() != self._ends.tobytes():  # Some records have more entries than others.
            _expect(at <= self._ends)
            mixed += self._rounds(at, self._ends)
        found = [
            (name, Column(kind, *self._values(kind, starts, ends)))
            for name, kind, starts, ends in features
            if wanted is None or name in wanted
        ]
        if mixed:
            found += self._mixed_columns(_in_order(mixed), wanted)
        if len(columns := dict(found)) < len(found):  # A name is repeated in a record.
            raise UnexpectedLayout
        return columns

    def _one_feature(self, at: Indices) -> _Feature | None:
        """The feature, if the entries at these positions are one payload of the same one."""
        if (entry := wire.entry_at(self._data, int(at[0]))) is None:
            return None
        name, kind = entry.name, KINDS[entry.tag]
        if self._all_have(at, entry.head):  # It has one size throughout, as most features do.
            starts = at + len(entry.head)
            return _Feature(name, kind, starts, starts + entry.size)
        starts, ends = self._field(at, wire.FIRST)
        if np.count_nonzero(ends > self._ends) or not self._all_have(starts, entry.label):
            return None
        # The three headers before the payload are checked together, as one word.
        after = starts + len(entry.label)
        sizes, (words, masks, lengths) = ends - after, _expected_headers(entry.tag)
        found = self._words[after] & masks.take(sizes, mode="clip")
        if found.tobytes() != words.take(sizes, mode="clip").tobytes():
            return None
        return _Feature(name, kind, after + lengths[sizes], ends)

    def _all_have(self, at: Indices, text: bytes) -> bool:
        """Whether these bytes stand at each of these ascending positions."""
        fits = at[-1] + len(text) <= self._ends[-1]
        return bool(fits) and self._gather(at, len(text)).tobytes() == text * len(at)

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
                values, each = self._values(kind, payloads.starts, payloads.ends)
                counts = np.zeros(self._count, np.intp)
                np.add.at(counts, records[payloads.parents], each)
                yield name, Column(kind, values, counts)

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

    def _values(self, kind: str, starts: Indices, ends: Indices) -> tuple[Any, Indices]:
        """The values in these payloads, and how many each has."""
        sizes = ends - starts
        if kind == BYTES:
            return self._slices(starts, sizes), np.ones(len(sizes), np.intp)
        packed = self._joined(starts, sizes)
        if kind == FLOATS:
            if np.count_nonzero(sizes & 3):
                raise UnexpectedLayout
            return packed.view("<f4"), sizes >> 2
        # Each varint ends in a byte below 128, so counting those counts the values.
        lasts = (packed < 128).nonzero()[0]
        if len(lasts) == len(packed):
            return packed.astype(np.int64), sizes
        _expect(self._bytes[ends - 1] < 128)
        counts = lasts.searchsorted(sizes.cumsum())
        counts[1:] -= counts[:-1]
        return wire.varints(packed, lasts), counts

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
