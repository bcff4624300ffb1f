"""What the fast parser of `Example` records knows of protobuf's encoding.

protobuf parses quickly, but fetching a value from its messages costs a microsecond. The fast
parser reads the bytes with numpy instead. It knows only the layout that every usual writer
produces, and gives up on any other:

    0A size { 0A size { 0A size name  12 size { kind size { 0A size values } } } ... }

A *field* is a tag of one byte, a size, and that many bytes of content. A size, like an integer
value, is a *varint*: seven bits a byte, the lowest first, with the top bit set in all bytes but
the last. An *entry* is the field that holds one name and its feature. A *payload* is the content
of an innermost field: all the packed numbers of a feature, or one of its strings.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BYTES, FLOATS, INTEGERS = "bytes", "float32", "int64"

FIRST, SECOND = 0x0A, 0x12
"""The tags of a message's first and second field."""
KINDS = {0x0A: BYTES, 0x12: FLOATS, 0x1A: INTEGERS}
"""The kind of a feature's values, by the tag of their list."""

_DIGIT_MASKS = np.array([int.from_bytes(b"\x7f" * width) for width in range(9)], np.int64)
"""For each number of bytes, the bits of a word that hold their seven-bit digits."""
_GAPS = (0x7F007F007F007F00, 1), (0x3FFF00003FFF0000, 2), (0x0FFFFFFF00000000, 4)
"""The steps that close the gaps between eight digits: which bits move down, and how far."""

Indices = NDArray[np.intp]
Wanted = Collection[str] | None
"""The names of the features to parse, or `None` for all."""


class Column(NamedTuple):
    """One feature in every record of a batch."""

    kind: str | None
    values: Any
    counts: Indices
    """How many of the values belong to each record."""


class UnexpectedLayout(Exception):
    """A record is invalid, or is not laid out as expected. protobuf will tell which."""


class Entry(NamedTuple):
    """How an entry with exactly one payload is laid out."""

    name: str
    tag: int
    """That of its list, which tells its kind."""
    head: bytes
    """All its bytes before the payload."""
    label: bytes
    """The part of those that holds none of the sizes that may vary: `0A size name 12`."""
    size: int
    """That of the payload."""


def entry_at(data: bytes, at: int) -> Entry | None:
    """The entry at this position, unless it has no payload or several, or is invalid."""
    try:
        start, end = _field(data, at)
        name, after = _field(data, start)
        feature, feature_end = _field(data, after)
        values, values_end = _field(data, feature)
        payload, payload_end = _field(data, values)
    except IndexError:
        return None
    tags = data[at], data[start], data[after], data[values]
    if tags != (FIRST, FIRST, SECOND, FIRST) or data[feature] not in KINDS:
        return None
    if not end == feature_end == values_end == payload_end:
        return None
    head, label = data[at:payload], data[start : after + 1]
    return Entry(data[name:after].decode(), data[feature], head, label, end - payload)


def _field(data: bytes, at: int) -> tuple[int, int]:
    """Where the content of a field starts and ends."""
    size, start, shift = data[at + 1], at + 2, 7
    while data[start - 1] > 127:
        if shift > 28:
            raise UnexpectedLayout
        size += data[start] - 1 << shift  # Less the bit that said there was more.
        start, shift = start + 1, shift + 7
    return start, start + size


def varints(packed: NDArray[np.uint8], lasts: Indices) -> NDArray[np.int64]:
    """The numbers that `packed` holds, given the position of the last byte of each."""
    words = np.ndarray(len(packed), "<i8", packed.tobytes() + bytes(7), 0, (1,))
    firsts = np.concatenate(([0], lasts[:-1] + 1))
    widths = lasts - firsts + 1
    values = _join_digits(words[firsts], widths)
    if len(longer := (widths > 8).nonzero()[0]):
        if widths.max() > 10:
            raise UnexpectedLayout
        values[longer] |= _join_digits(words[firsts[longer] + 8], widths[longer] - 8) << 56
    return values


def _join_digits(words: NDArray[np.int64], widths: Indices) -> NDArray[np.int64]:
    """The number in the first `widths` bytes of each word. It takes the place of the word."""
    words &= _DIGIT_MASKS.take(widths, mode="clip")
    for mask, distance in _GAPS:
        upper = words & mask
        words ^= upper
        words |= upper >> distance
    return words
