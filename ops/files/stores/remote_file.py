"""A seekable file over a store's requests. It retries from where it stopped, and never splices."""

import errno
import io
import os
import sys
import tempfile
import zlib
from collections.abc import Generator
from contextlib import closing
from typing import IO, Any

from ops.files import waiting
from ops.files.stores.failures import Changed, Retrier
from ops.files.versions import SAMPLE_BYTES, Stamp, sample_of

_OVERLAP_BYTES = 4096
_TO_THE_END = sys.maxsize


class Source:
    """One version of a file on some store."""

    size: int | None = None
    ranged = False
    """Whether it serves any range. It then has a size. It may find out later that it does not."""
    versioned = False
    """Whether the store tells more of a version than its size."""
    exact = False
    """Whether the store is sure to report any change. A time or a weak ETag can miss one."""
    stamp: Stamp

    def chunks(self, start: int, stop: int | None) -> Generator[bytes]:
        """The answer to one request, or `Changed`. Unless `ranged`, it is for the whole file."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what is open."""


class RemoteFile(io.BufferedIOBase):
    """`read(n)` fetches just those bytes. `read1` is for reading on, and fetches ahead.

    Where there are no ranges the file is streamed, and once a `read` has to jump, it is copied
    to a temporary file, the *spool*.
    """

    def __init__(self, source: Source, retrier: Retrier) -> None:
        self._source, self._retrier = source, retrier
        self._size = source.size
        self._position = 0
        self._spool: IO[bytes] | None = None
        self._sample = sample_of(0, b"")
        self._request: Generator[bytes] | None = None
        self._move_to(0)

    def _move_to(self, start: int) -> None:
        """Begin a *run*: consecutive bytes, which may take several requests."""
        self._end_request()
        self._run_start = self._run_end = start
        self._chunk = b""
        """The last of the run, which ends at `_run_end`."""
        self._checksum, self._tail = 0, b""
        """Of the run, to be compared with what a later request gives, unless that is `exact`."""
        self._request_end: int | None = None
        self._ended = False

    def stamp(self) -> Stamp:
        return [*self._source.stamp, None if self._source.exact else self._sample]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._fill_spool(_TO_THE_END) if self._size is None else self._size
        elif whence == os.SEEK_CUR:
            offset += self._position
        if offset < 0:
            raise OSError(errno.EINVAL, "Cannot seek to before the start of the file")
        self._position = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        stop = _TO_THE_END if size is None or size < 0 else self._position + size
        if self._source.ranged:
            if self._request is None and self._position == self._run_end:
                self._move_to(self._position)  # So that nothing is fetched twice, as an overlap.
        elif self._spool is None and not self._is_in_chunk():
            self._fill_spool(0)
        pieces = []
        while self._position < stop and (piece := self._piece(stop - self._position, stop)):
            pieces.append(piece)
        return self._sampled(b"".join(pieces))

    def read1(self, size: int = -1) -> bytes:
        # Without a version, a second request could not be trusted as the first can.
        stop = self._position + waiting.REQUEST_BYTES if self._source.versioned else _TO_THE_END
        return self._sampled(self._piece(size if size >= 0 else _TO_THE_END, stop)) if size else b""

    def close(self) -> None:
        self._end_request()
        self._source.close()
        self._chunk = b""
        if self._spool is not None:
            self._spool.close()
        super().close()

    def _sampled(self, content: bytes) -> bytes:
        if not self._source.exact and self._sample[1] < min(len(content), SAMPLE_BYTES):
            self._sample = sample_of(self._position - len(content), content[:SAMPLE_BYTES])
        return content

    def _is_in_chunk(self) -> bool:
        return self._run_end - len(self._chunk) <= self._position <= self._run_end

    def _piece(self, most: int, stop: int) -> bytes:
        """Up to `most` bytes from the position on. If that takes a request, it ends at `stop`."""
        if self.closed:
            raise ValueError("read of a closed file")
        if self._spool is not None:
            available = max(0, self._fill_spool(self._position + 1) - self._position)
            self._spool.seek(self._position)
            piece = self._spool.read(min(most, available, waiting.REQUEST_BYTES))
        else:
            if not self._is_in_chunk() and (self._source.ranged or self._position < self._run_end):
                self._move_to(self._position if self._source.ranged else 0)
            while self._position >= self._run_end:
                if not self._retrier.call(self._fetch, stop):
                    return b""
            offset = len(self._chunk) - (self._run_end - self._position)
            piece = self._chunk[offset : offset + most]
        self._position += len(piece)
        return piece

    def _fill_spool(self, stop: int) -> int:
        """Copy the file as far as `stop`, and return how much of it the spool holds."""
        if self._spool is None:
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (it closes with this file)
            if self._run_end > len(self._chunk):
                self._move_to(0)
            self._spool.write(self._chunk)
        while self._run_end < stop and self._retrier.call(self._fetch, _TO_THE_END):
            self._spool.seek(0, os.SEEK_END)
            self._spool.write(self._chunk)
        return self._run_end

    def _fetch(self, stop: int) -> bool:
        """Add a chunk to the run, unless the file has ended. After a failure it can go on."""
        size = self._source.size if self._source.ranged else None
        if self._ended or (size is not None and self._run_end >= size):
            return False
        if self._request is None:
            self._request_end = None if size is None else min(stop, size)
            self._request = self._continuation(self._request_end)
        try:
            chunk = next(self._request, b"")
            if not chunk and self._run_end < (self._request_end or self._size or 0):
                raise EOFError("the response was cut short")
        except BaseException:
            self._end_request()
            raise
        self._run_end += len(chunk)
        if not chunk or self._run_end == self._request_end:
            self._end_request()
        if not chunk:
            self._ended, self._size = True, self._run_end
            return False
        self._chunk = chunk
        if not self._source.exact:
            self._checksum = zlib.crc32(chunk, self._checksum)
            self._tail = (self._tail + chunk[-_OVERLAP_BYTES:])[-_OVERLAP_BYTES:]
        return True

    def _continuation(self, stop: int | None) -> Generator[bytes]:
        """What follows the run. Any part of the run that comes again must be as it was."""
        known_end = self._run_end
        if stop is None:
            at, known_start, expected = 0, self._run_start, self._checksum
        else:
            at = known_start = known_end - len(self._tail)
            expected = zlib.crc32(self._tail)
        checksum, verified = 0, self._source.exact or known_start == known_end
        with closing(self._source.chunks(at, stop)) as chunks:
            for chunk in chunks:
                start, at = at, at + len(chunk)
                if not verified:
                    known = chunk[max(0, known_start - start) : known_end - start]
                    checksum = zlib.crc32(known, checksum)
                    if (verified := at >= known_end) and checksum != expected:
                        raise Changed
                if new := chunk[max(0, known_end - start) : None if stop is None else stop - start]:
                    yield new
        if at < known_end:
            raise EOFError("the response was cut short")

    def _end_request(self) -> None:
        if self._request is not None:
            self._request.close()
            self._request = None


class ReadAhead(io.RawIOBase):
    """For a buffered reader of an archive, whose reads are small and jump from member to member."""

    _LONG_RUN = 2**18

    def __init__(self, file: RemoteFile, name: str) -> None:
        self.name = name
        self._file = file
        self._run = 0
        """How much has been read since the last jump."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if self._file.tell() != (position := self._file.seek(offset, whence)):
            self._run = 0
        return position

    def readinto(self, buffer: Any) -> int:
        read = self._file.read1 if self._run >= self._LONG_RUN else self._file.read
        piece = read(len(buffer))
        buffer[: len(piece)] = piece
        self._run += len(piece)
        return len(piece)
