"""TFRecord framing: a length, its checksum, the data, its checksum."""

import io
import struct
from functools import cache, lru_cache
from typing import Any

import numpy as np

from ops.extras import require
from ops.files.binary import BinaryParser
from ops.files.parser import too_large

_HEADER = struct.Struct("<QI")
_HEADER_BYTES, _FOOTER_BYTES = _HEADER.size, 4
"""The bytes before the data of a record, and after it."""
_MASK_DELTA = 0xA282EAD8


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
        used = 0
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

    def _take_records(self, data: bytes, start: int) -> int:
        """Take records for as long as they are whole and have good headers."""
        file = io.BytesIO(data)  # Reading from it is quicker than adding up positions and slicing.
        file.seek(start)
        read, lengths, records, footers = file.read, self._lengths, [], []
        while True:
            header = read(_HEADER_BYTES)
            try:
                records.append(read(lengths[header]))
            except KeyError:
                if (length := self._verified_length(header)) is None:
                    break
                records.append(read(length))
            footers.append(read(_FOOTER_BYTES))
        end = file.tell() - len(header)
        if footers and len(footers[-1]) < _FOOTER_BYTES:
            end -= _HEADER_BYTES + len(records.pop()) + len(footers.pop())
        if b"".join(footers) == _checksums(records):
            self.out += records
        else:
            self._add_each(records, footers, start)
        return end

    def _add_each(self, records: list[bytes], footers: list[bytes], at: int) -> None:
        """Add the records that start `at`, with an error for each whose checksum is wrong."""
        for record, footer in zip(records, footers, strict=True):
            if _masked(crc32c()(record)) == int.from_bytes(footer, "little"):
                self.out.append(record)
            else:
                problem = "the record has the wrong checksum. To skip it, add ignore_errors()."
                self.reject(self.error(problem, at))
            at += _HEADER_BYTES + len(record) + _FOOTER_BYTES
