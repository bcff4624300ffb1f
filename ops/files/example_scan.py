"""Takes a batch of `Example` records apart with numpy, all records in step.

A *round* is the first entry of every record, or the second, and so on. Usually it is one feature
in all of them, and then its headers need only be compared with what its sizes imply. The entries
of other rounds are sorted out by name.
"""

from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ops.files.example_wire import BYTES, FIRST, FLOATS, KINDS, SECOND, Column, Places, Unusual

_LONG = 1024
"""The size of string from which copying it only once matters more than a loop in Python."""
_NESTINGS = 1 << 14
"""Sizes below this take two bytes at most."""
_SLACK = bytes(16)
"""Follows the data, so that reading a header at its very end stays within the array."""


class _Fields(NamedTuple):
    """Where the content of some fields starts and ends, and the number of each one's message."""

    owners: Places
    starts: Places
    ends: Places


def _expect(condition: Any) -> None:
    if np.count_nonzero(condition) < len(condition):  # Several times quicker than `all`.
        raise Unusual


def scan(records: list[bytes], wanted: Collection[str] | None) -> dict[str, Column]:
    """The features that are wanted. Raises `Unusual` if it cannot tell."""
    return _Batch(records).columns(wanted)


class _Batch:
    def __init__(self, records: list[bytes]) -> None:
        self._count = len(records)
        self._data = b"".join([*records, _SLACK])
        self._bytes = np.frombuffer(self._data, np.uint8)
        self._words = np.ndarray(len(self._data) - 7, "<i8", self._data, 0, (1,))
        sizes = np.fromiter(map(len, records), np.intp, len(records))
        self._ends = sizes.cumsum()
        self._starts = self._ends - sizes

    def columns(self, wanted: Collection[str] | None) -> dict[str, Column]:
        found, mixed = [], []
        for entries in self._rounds(self._only(self._starts, self._ends, FIRST), self._ends):
            if (feature := self._one_feature(entries)) is None:
                mixed.append(entries)
            elif wanted is None or feature[0] in wanted:
                name, kind, runs = feature
                found.append((name, Column(kind, *self._values(kind, runs))))
        if mixed:
            found += self._sort_out(_in_order(mixed), wanted)
        if len(columns := dict(found)) < len(found):
            raise Unusual
        return columns

    def _one_feature(self, entries: _Fields) -> tuple[str, str, _Fields] | None:
        """The name, kind and runs, if every record has here one run of the same feature."""
        owners, starts, ends = entries
        if len(owners) < self._count:
            return None
        data, first = self._data, int(starts[0])
        label = data[first : first + data[first + 1] + 3]
        if not (label[0] == FIRST and 0 < label[1] < 128 and label[-1] == SECOND):
            return None
        after = starts + len(label)
        if after[-1] >= ends[-1] or self._runs(starts, len(label)).tobytes() != label * len(starts):
            return None
        first += len(label)
        if (tag := data[first + 1 + (data[first] > 127)]) not in KINDS:
            return None
        sizes, (words, masks, lengths) = ends - after, _nestings(tag)
        found = self._words[after] & masks.take(sizes, mode="clip")
        if found.tobytes() != words.take(sizes, mode="clip").tobytes():
            return None
        return label[2:-1].decode(), KINDS[tag], _Fields(owners, after + lengths.take(sizes), ends)

    def _sort_out(
        self, entries: _Fields, wanted: Collection[str] | None
    ) -> Iterator[tuple[str, Column]]:
        """The columns of any entries."""
        owners, starts, ends = entries
        names, after = self._field(starts, FIRST)
        _expect(after < ends)
        features = self._only(after, ends, SECOND)
        _expect(features < ends)
        lists = self._only(features, ends, None)
        every_tag = self._bytes[features]

        for name, chosen in self._by_name(names, after):
            if wanted is None or name in wanted:
                tags, records = every_tag[chosen], owners[chosen]
                _expect(records[1:] != records[:-1])
                if not _all_alike(tags) or (kind := KINDS.get(int(tags[0]))) is None:
                    raise Unusual
                runs = _in_order(self._rounds(lists[chosen], ends[chosen]))
                runs = runs._replace(owners=records[runs.owners])
                yield name, Column(kind, *self._values(kind, runs))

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
                raise Unusual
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

    def _rounds(self, at: Places, ends: Places) -> list[_Fields]:
        """The first field of each of these messages, then the second, and so on."""
        owners = (at < ends).nonzero()[0]
        at, ends, rounds = at[owners], ends[owners], []
        while True:
            starts, at = self._field(at, FIRST)
            rounds.append(_Fields(owners, starts, at))
            if at.tobytes() == ends.tobytes():
                return rounds
            if np.count_nonzero(going := at < ends) < len(at):
                _expect(at <= ends)
                owners, at, ends = owners[going], at[going], ends[going]
            if len(rounds) > 64 and len(owners) < 8:  # So few are quicker one by one.
                raise Unusual

    def _by_name(self, starts: Places, ends: Places) -> list[tuple[str, Places]]:
        """Each name, with the entries that have it."""
        sizes, groups = ends - starts, []
        left = np.ones(len(starts), bool)
        while np.count_nonzero(left):
            first = left.argmax()
            name = self._data[starts[first] : ends[first]]
            if not name:
                raise Unusual
            alike = (sizes == len(name)).nonzero()[0]
            texts = np.ndarray(len(self._data) - len(name), f"S{len(name)}", self._data, 0, (1,))
            chosen = alike[texts[starts[alike]] == name]
            left[chosen] = False
            groups.append((name.decode(), chosen))
        return groups

    def _values(self, kind: str, runs: _Fields) -> tuple[Any, Places]:
        """The values in these runs, and how many each record has."""
        owners, starts, stops = runs
        sizes = stops - starts
        if kind == BYTES:
            return self._slices(starts, sizes), np.bincount(owners, minlength=self._count)
        _expect(owners[1:] != owners[:-1])
        packed, counts = self._joined(starts, sizes), np.zeros(self._count, np.intp)
        if kind == FLOATS:
            _expect(sizes & 3 == 0)
            counts[owners] = sizes >> 2
            return packed.view("<f4"), counts
        _expect(self._bytes[stops - 1] < 128)
        lasts = (packed < 128).nonzero()[0]
        totals = lasts.searchsorted(sizes.cumsum())
        totals[1:] -= totals[:-1]
        counts[owners] = totals
        return _varints(packed, lasts), counts

    def _runs(self, starts: Places, size: int) -> NDArray[np.void]:
        """A copy of `size` bytes from each start."""
        return np.ndarray(len(self._data) - size, f"V{size}", self._data, 0, (1,))[starts]

    def _slices(self, starts: Places, sizes: Places) -> list[bytes]:
        if _all_alike(sizes) and 0 < sizes[0] < _LONG:
            return list(self._runs(starts, int(sizes[0])).tolist())
        data = self._data
        return [data[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]

    def _joined(self, starts: Places, sizes: Places) -> NDArray[np.uint8]:
        """These runs of bytes in one new array."""
        if _all_alike(sizes) and sizes[0]:
            return self._runs(starts, int(sizes[0])).view(np.uint8)
        bounds = sizes.cumsum()
        if (total := int(bounds[-1]) if len(bounds) else 0) < 32 * len(sizes):
            places: Places = (starts - bounds + sizes).repeat(sizes) + np.arange(total)
            return self._bytes[places]
        return np.frombuffer(bytearray().join(self._slices(starts, sizes)), "u1")


def _all_alike(numbers: NDArray[Any]) -> bool:
    """Whether there are some, and all are equal. numpy's comparison takes several times longer."""
    data = numbers.tobytes()
    return bool(data) and data[numbers.itemsize :] == data[: -numbers.itemsize]


def _in_order(rounds: list[_Fields]) -> _Fields:
    """The fields of all the rounds, as they stand in the data."""
    if len(rounds) == 1:
        return rounds[0]
    owners, starts, ends = map(np.concatenate, zip(*rounds, strict=True))
    order = starts.argsort(kind="stable")
    return _Fields(owners[order], starts[order], ends[order])


@cache
def _nestings(kind: int) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """The headers of a feature that is one run, by the size of all that follows its tag.

    They are `size kind size 0A size`, at most eight bytes. The three tables hold them as a word,
    a mask for that, and their length. For a size that no such feature has, no word matches.
    """
    sizes = np.arange(_NESTINGS - 9)  # Leaves the last place free, to stand for all larger sizes.
    words, lengths = np.zeros_like(sizes), np.zeros_like(sizes)
    for tag in FIRST, kind, None:  # From the inside out.
        widths = 1 + (sizes > 127)
        header = np.where(sizes > 127, sizes & 127 | 128 | sizes >> 7 << 8, sizes)
        if tag is not None:
            header, widths = header << 8 | tag, widths + 1
        words, lengths, sizes = words << 8 * widths | header, lengths + widths, sizes + widths
    table = np.zeros((3, _NESTINGS), np.int64)
    table[0] = 1
    table[:, sizes] = words, ~(-1 << 8 * lengths), lengths
    return table[0], table[1], table[2]


def _varints(packed: NDArray[np.uint8], lasts: Places) -> NDArray[np.int64]:
    """Decode each number from its last byte, the most significant, backwards."""
    values = packed[lasts].astype(np.int64)
    if len(lasts) < len(packed):
        # Before the first number, the index wraps round to the end of the last.
        longer, back = (packed[lasts - 1] > 127).nonzero()[0], 1
        while len(longer):
            if back > 9:
                raise Unusual
            at = lasts[longer] - back
            values[longer] = values[longer] << 7 | packed[at] & 127
            longer, back = longer[packed[at - 1] > 127], back + 1
    return values
