"""The outer layer of a record: a header, then checksummed frames. See docs/formats.md."""

import struct
from collections.abc import Callable, Iterator
from typing import IO, Any
from zlib import crc32

from ops.errors import CheckpointError
from ops.pieces import pieces

PLAIN_VERSION, SHARING_VERSION = 1, 2
"""A record has the later version only if it may hold references, so that the first release can
still read all others."""
MAX_FRAME_BYTES = 1 << 20

_MAGIC = b"\x89AIODS\r\n"
_HEADER = struct.Struct("<8sH")
_UINT32 = struct.Struct("<I")


def damaged(why: str) -> CheckpointError:
    """The error for a record that is not as it was written."""
    return CheckpointError(f"the saved data is damaged: {why}")


class FrameWriter:
    """Cuts a stream of bytes into frames. A record of less than a frame takes one write."""

    def __init__(self, write: Callable[[bytes], object], version: int) -> None:
        self._write = write
        header = _HEADER.pack(_MAGIC, version)
        self._checksum = crc32(header)
        self._header = header + _UINT32.pack(self._checksum)
        """It is written together with the first frame, and is empty from then on."""

    def write(self, data: bytes | bytearray | memoryview) -> None:
        """Write `data` as one or more frames."""
        view = memoryview(data)
        for piece in pieces(len(view), MAX_FRAME_BYTES):
            self._write_frames([view[piece]])

    def end(self, rest: bytes | bytearray) -> None:
        """Write what is left, which is at most a frame, and the empty frame that ends a record."""
        self._write_frames([rest, b""] if rest else [b""])

    def _write_frames(self, payloads: list[Any]) -> None:
        parts, self._header = [self._header], b""
        for payload in payloads:
            # Each checksum continues the previous one, so a lost or swapped frame is noticed.
            length = _UINT32.pack(len(payload))
            self._checksum = crc32(payload, crc32(length, self._checksum))
            parts += length, payload, _UINT32.pack(self._checksum)
        self._write(b"".join(parts))


class FrameReader:
    """The stream of bytes of one record. It gives out none that it has not verified."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._frame = b""
        self._position = 0
        if not (header := file.read(1)):
            raise EOFError("there is no further record")
        # A short file of another format should be called foreign, and not cut short.
        header += self._read(_HEADER.size - 1, exactly=False)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise CheckpointError("this is not data that aiodataset saved, or its start is damaged")
        self._checksum = crc32(header)
        self._verify()
        self.version: int = _HEADER.unpack(header)[1]
        if self.version > SHARING_VERSION:
            raise CheckpointError(
                f"the data was saved in format version {self.version}, and this release reads up "
                f"to version {SHARING_VERSION}. Upgrade aiodataset."
            )

    def byte(self) -> int:
        """The next byte."""
        if self._position == len(self._frame):
            self._refill()
        self._position += 1
        return self._frame[self._position - 1]

    def size(self) -> int:
        """The next LEB128 number."""
        size = shift = 0
        while (byte := self.byte()) > 127:
            size |= (byte & 127) << shift
            shift += 7
        return size | byte << shift

    def blob(self) -> bytes:
        """The bytes that follow a `size`."""
        # The fast path is for a size of one byte, far enough from the end of the frame.
        frame, start = self._frame, self._position + 1
        if start + 127 < len(frame) and (count := frame[start - 1]) < 128:
            self._position = start + count
            return frame[start : start + count]
        return self.take(self.size())

    def take(self, count: int) -> bytes:
        """The next `count` bytes."""
        if (end := self._position + count) > len(self._frame):
            return b"".join(self.chunks(count))
        start, self._position = self._position, end
        return self._frame[start:end]

    def chunks(self, count: int) -> Iterator[bytes]:
        """The next `count` bytes, at most a frame at a time."""
        while count:
            if self._position == len(self._frame):
                self._refill()
            chunk = self.take(min(count, len(self._frame) - self._position))
            count -= len(chunk)
            yield chunk

    def end(self) -> None:
        """Check that the record ends here, and leave the file just after it."""
        if self._position < len(self._frame) or self._next_frame():
            raise damaged("it goes on after its value")

    def _refill(self) -> None:
        self._frame, self._position = self._next_frame(), 0
        if not self._frame:
            raise damaged("it ends in the middle of a value")

    def _next_frame(self) -> bytes:
        word = self._read(_UINT32.size)
        if (length := _UINT32.unpack(word)[0]) > MAX_FRAME_BYTES:
            raise damaged("a frame has an impossible length")
        payload = self._read(length)
        self._checksum = crc32(payload, crc32(word, self._checksum))
        self._verify()
        return payload

    def _verify(self) -> None:
        if self._read(_UINT32.size) != _UINT32.pack(self._checksum):
            raise damaged("a checksum does not match")

    def _read(self, count: int, *, exactly: bool = True) -> bytes:
        """Read `count` bytes, even from a file that gives fewer at a time."""
        data = self._file.read(count)
        while len(data) < count and (more := self._file.read(count - len(data))):
            data += more
        if exactly and len(data) < count:
            raise damaged("it is cut short")
        return data
