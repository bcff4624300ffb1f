"""Parses a batch of `Example` records that differ only in their values.

Such a batch is a grid of bytes with one record in each row. The first record tells which columns
hold each feature, and the columns between those must be the same all the way down.
"""

from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ops.files.example_wire import BYTES, FIRST, INTEGERS, KINDS, SECOND, Column, Places, Unusual

_LONGEST = 4096
"""For records longer than this, the time goes into copying, which `scan` does as well."""
_GOES_ON = bytes(byte >> 7 for byte in range(256))
"""For `translate`: whether a byte of a packed integer is followed by another."""


def cut(records: list[bytes], wanted: Collection[str] | None) -> dict[str, Column]:
    """The features that are wanted. Raises `Unusual` unless the records form a grid."""
    first, count = records[0], len(records)
    if not len(records[-1]) == len(first) <= _LONGEST or len(set(map(len, records))) > 1:
        raise Unusual
    data = b"".join(records)

    def strip(start: int, stop: int) -> Any:
        return np.ndarray(count, f"V{stop - start}", data, start, (len(first),))

    columns, checked = {}, 0
    for name, kind, start, stop in _runs(first):
        if strip(checked, start).tobytes() != first[checked:start] * count:
            raise Unusual
        checked = stop
        if wanted is not None and name not in wanted:
            continue
        if kind == BYTES:
            values = strip(start, stop).tolist()
        elif kind == INTEGERS:
            values = _integers(strip(start, stop).tobytes(), count)
        elif (stop - start) % 4:
            raise Unusual
        else:
            values = strip(start, stop).copy().view("<f4")
        columns[name] = Column(kind, values, np.full(count, len(values) // count))
    return columns


def _runs(record: bytes) -> Iterator[tuple[str, str, int, int]]:
    """The name, kind, start and end of each feature's one run."""
    at, end = _field(record, 0, FIRST)
    if end != len(record):
        raise Unusual
    while at < end:
        entry, at = _field(record, at, FIRST)
        name, after = _field(record, entry, FIRST)
        feature, feature_end = _field(record, after, SECOND)
        runs, runs_end = _field(record, feature, None)
        start, stop = _field(record, runs, FIRST)
        if not start < stop == runs_end == feature_end == at or record[feature] not in KINDS:
            raise Unusual
        yield record[name:after].decode(), KINDS[record[feature]], start, stop


def _field(record: bytes, at: int, tag: int | None) -> tuple[int, int]:
    """Where the content of a field starts and ends. No size here needs more than two bytes."""
    if at + 2 >= len(record) or tag not in (None, record[at]):
        raise Unusual
    start, size = at + 2, record[at + 1]
    if size > 127:
        start, size = start + 1, size - 128 + (record[start] << 7)
    if start + size > len(record):
        raise Unusual
    return start, start + size


def _integers(packed: bytes, count: int) -> NDArray[np.int64]:
    """Decode `count` runs, whose numbers must have the same widths in each."""
    digits = np.frombuffer(packed, np.uint8).astype(np.int64)
    if packed.isascii():
        return digits
    goes_on = packed.translate(_GOES_ON)
    pattern = goes_on[: len(packed) // count]
    if goes_on != pattern * count:
        raise Unusual
    firsts, shifts = _digit_places(pattern)
    shifted = (digits & 127).reshape(count, -1) << shifts
    return np.add.reduceat(shifted, firsts, axis=1).ravel()


@lru_cache(64)
def _digit_places(pattern: bytes) -> tuple[Places, Places]:
    """Where in a run each number starts, and how far each byte's seven bits are to be shifted."""
    widths = np.array([len(part) + 1 for part in pattern.split(b"\0")[:-1]], np.intp)
    if pattern[-1] or widths.max() > 10:
        raise Unusual
    firsts = widths.cumsum() - widths
    return firsts, 7 * (np.arange(len(pattern)) - firsts.repeat(widths))
