"""TFRecord framing: a length, its checksum, the data, its checksum."""

import struct
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ops.extras import require
from ops.files.binary import BinaryParser
from ops.files.parser import too_large

_HEADER = struct.Struct("<QI")
_HEADER_BYTES, _FOOTER_BYTES = _HEADER.size, 4
"""The bytes before the data of a record, and after it."""
_MASK_DELTA = 0xA282EAD8
_MIN_STRIDED_RECORDS = 16
"""The number of records of one length from which numpy cuts them quicker than a loop."""


@cache
def crc32c() -> Any:
    """The checksum function."""
    return require("google_crc32c", extra="tfrecord", feature="TFRecord").value


def _masked(crc: Any) -> Any:
    """A checksum as it is stored: of an int, or of an array of uint32."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def _checksums(records: list[bytes]) -> bytes:
    crcs = np.fromiter(map(crc32c(), records), np.uint32, len(records))
    return bytes(_masked(crcs).astype("<u4").data)


@lru_cache(maxsize=4096)
def _header(length: int) -> bytes:
    return _HEADER.pack(length, _masked(crc32c()(length.to_bytes(8, "little"))))


def framed(records: list[bytes]) -> bytes:
    """The records as they stand in a file."""
    for kind in set(map(type, records)):
        if not issubclass(kind, bytes):
            raise TypeError(
                f"a record must be bytes, not {kind.__name__}. For a dict of features, "
                "add map(encode_example); for text, map(str.encode)."
            )
    checksums = _checksums(records)
    parts: list[bytes] = []
    for start, record in zip(range(0, len(checksums), _FOOTER_BYTES), records, strict=True):
        parts += _header(len(record)), record, checksums[start : start + _FOOTER_BYTES]
    return b"".join(parts)


class TFRecords(BinaryParser):
    """Gives each record whose checksum is right. After a bad length, nothing can be trusted."""

    def __init__(self, path: str, limit: int) -> None:
        super().__init__(path)
        self._limit = limit
        self._lengths: dict[bytes, int] = {}
        """The length that each verified header stands for. Most files have few different ones."""

    def parse(self, data: bytes) -> int:
        used = self._take_equal_lengths(data)
        while True:
            # This stops at a record that is incomplete, has a bad header, or is too long.
            used = self._take_records(data, used)
            self.need = _HEADER_BYTES
            if used + _HEADER_BYTES > len(data):
                return used
            length, _ = _HEADER.unpack_from(data, used)
            if not data.startswith(_header(length), used):
                advice = "is damaged from here on"
                if not self.offset + used:
                    advice = "is not a TFRecord file, or needs the right compression="
                raise self.error(f"a length has the wrong checksum. The file {advice}.", used)
            if length <= self._limit:
                self.need += length + _FOOTER_BYTES
                return used
            self.reject(self.error(too_large(f"a record of {length} bytes", self._limit), used))
            used += _HEADER_BYTES + length + _FOOTER_BYTES

    def _verified_length(self, header: bytes) -> int | None:
        """The length in a header, or `None` if it is incomplete, damaged or over the limit."""
        length = int.from_bytes(header[:8], "little")
        if length > self._limit or header != _header(length):
            return None
        if len(self._lengths) < 4096:
            self._lengths[header] = length
        return length

    def _take_equal_lengths(self, data: bytes) -> int:
        """Take all the whole records at once, if they have one length, as in many files."""
        header = data[:_HEADER_BYTES]
        if not (length := self._verified_length(header)):
            return 0
        stride = _HEADER_BYTES + length + _FOOTER_BYTES
        count = len(data) // stride
        if count < _MIN_STRIDED_RECORDS or not data.startswith(header, stride):
            return 0
        if np.ndarray(count, f"V{_HEADER_BYTES}", data, 0, (stride,)).tobytes() != header * count:
            return 0
        records = np.ndarray(count, f"V{length}", data, _HEADER_BYTES, (stride,)).tolist()
        self._add_checked(data, records, np.arange(_HEADER_BYTES + length, count * stride, stride))
        return count * stride

    def _take_records(self, data: bytes, start: int) -> int:
        """Take records for as long as they are whole and have good headers."""
        records, ends, lengths, last = [], [], self._lengths, len(data) - _FOOTER_BYTES
        while True:
            body = start + 12  # Literals for the two sizes, since this loop runs for each record.
            try:
                end = body + lengths[data[start:body]]
            except KeyError:
                if (length := self._verified_length(data[start:body])) is None:
                    break
                end = body + length
            if end > last:
                break
            records.append(data[body:end])
            ends.append(end)
            start = end + 4
        if records:
            self._add_checked(data, records, np.fromiter(ends, np.intp, len(ends)))
        return start

    def _add_checked(self, data: bytes, records: list[Any], ends: NDArray[np.intp]) -> None:
        """Add the records to `out`, with an error for each whose checksum, at `ends`, is wrong."""
        # A view with a 32-bit word at every byte offset, to fetch all checksums in one step.
        words = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))
        stored, computed = words[ends], _checksums(records)
        if stored.tobytes() != computed:
            for i in np.flatnonzero(stored != np.frombuffer(computed, "<u4")).tolist():
                problem = "the record has the wrong checksum. To skip it, add ignore_errors()."
                records[i] = self.error(problem, int(ends[i]) - len(records[i]) - _HEADER_BYTES)
                self.rejected.append(len(self.out) + i)
        self.out += records
