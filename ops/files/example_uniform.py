"""Parses a batch of `Example` records that differ only in their values.

Such a batch is a grid of bytes with one record in each row. The first record tells which columns
hold each feature, and the columns between those must be the same all the way down. See
`example_wire.py` for the layout of a record and the terms.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ops.files import example_wire as wire
from ops.files.example_wire import BYTES, INTEGERS, KINDS, Column, Indices, UnexpectedLayout

_MAX_RECORD_BYTES = 4096
"""For records longer than this, the time goes into copying, and `parse_vectorized` is as quick."""
_CONTINUATION_BITS = bytes(byte >> 7 for byte in range(256))
"""For `translate`: whether a byte of a varint is followed by another."""


def parse_uniform(records: list[bytes], wanted: wire.Wanted) -> dict[str, Column]:
    """The features that are wanted. Raises `UnexpectedLayout` unless the records form a grid."""
    first, count = records[0], len(records)
    if not len(records[-1]) == len(first) <= _MAX_RECORD_BYTES or len(set(map(len, records))) > 1:
        raise UnexpectedLayout
    data = b"".join(records)

    def across(start: int, stop: int) -> Any:
        """A view of these bytes of every record."""
        return np.ndarray(count, f"V{stop - start}", data, start, (len(first),))

    columns, checked = {}, 0
    for name, kind, start, stop in _payloads(first):
        if across(checked, start).tobytes() != first[checked:start] * count:
            raise UnexpectedLayout
        checked = stop
        if wanted is not None and name not in wanted:
            continue
        if kind == BYTES:
            values = across(start, stop).tolist()
        elif kind == INTEGERS:
            values = _integers(across(start, stop).tobytes(), count)
        elif (stop - start) % 4:
            raise UnexpectedLayout
        else:
            values = across(start, stop).copy().view("<f4")
        columns[name] = Column(kind, values, np.full(count, len(values) // count))
    return columns


def _payloads(record: bytes) -> Iterator[tuple[str, str, int, int]]:
    """The name, kind, start and end of each feature's payload. Each must have exactly one."""
    at, end = _field(record, 0, wire.FIRST)
    if end != len(record):
        raise UnexpectedLayout
    while at < end:
        entry, at = _field(record, at, wire.FIRST)
        name, after = _field(record, entry, wire.FIRST)
        feature, feature_end = _field(record, after, wire.SECOND)
        values, values_end = _field(record, feature, None)
        start, stop = _field(record, values, wire.FIRST)
        if not start < stop == values_end == feature_end == at or record[feature] not in KINDS:
            raise UnexpectedLayout
        yield record[name:after].decode(), KINDS[record[feature]], start, stop


def _field(record: bytes, at: int, tag: int | None) -> tuple[int, int]:
    """Where the content of a field starts and ends. No size here needs more than two bytes."""
    if at + 2 >= len(record) or tag not in (None, record[at]):
        raise UnexpectedLayout
    start, size = at + 2, record[at + 1]
    if size > 127:
        start, size = start + 1, size - 128 + (record[start] << 7)
    if start + size > len(record):
        raise UnexpectedLayout
    return start, start + size


def _integers(packed: bytes, count: int) -> NDArray[np.int64]:
    """Decode `count` payloads, whose varints must have the same widths in each."""
    digits = np.frombuffer(packed, np.uint8).astype(np.int64)
    if packed.isascii():  # Every varint is a single byte.
        return digits
    continues = packed.translate(_CONTINUATION_BITS)
    pattern = continues[: len(packed) // count]
    if continues != pattern * count:
        raise UnexpectedLayout
    firsts, shifts = _varint_layout(pattern)
    shifted = (digits & 127).reshape(count, -1) << shifts
    return np.add.reduceat(shifted, firsts, axis=1).ravel()


@lru_cache(64)
def _varint_layout(pattern: bytes) -> tuple[Indices, Indices]:
    """Where in a payload each number starts, and how far to shift each byte's seven bits."""
    widths = np.array([len(part) + 1 for part in pattern.split(b"\0")[:-1]], np.intp)
    if pattern[-1] or widths.max() > 10:
        raise UnexpectedLayout
    firsts = widths.cumsum() - widths
    return firsts, 7 * (np.arange(len(pattern)) - firsts.repeat(widths))
