"""The files that pyarrow is given to read, and what becomes of its errors."""

import contextlib
import io
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from ops.files.arrow.types import arrow
from ops.files.parser import Damage

MOST_REQUEST_BYTES = 4 * 2**20
_LEAST_REQUEST_BYTES = 2**20
_HELD_BYTES = 64 * 2**20
"""What the requests of all the columns may hold together, unless each is at its least."""
_MAX_WASTE = 0.1
"""How much of a request may be gaps between the ranges that are wanted."""


@dataclass(slots=True)
class _Request:
    start: int
    stop: int
    unread: int
    """How many wanted bytes have yet to be read. At none, the data is dropped."""
    data: bytes | None = None


class RangeReader:
    """Reads a file by position. Ranges that were planned are fetched once, in few requests.

    pyarrow reads all the columns of a row group in turns, a little of each. A cache that reads
    ahead of one position would be refilled at each turn, and would fetch unwanted columns too.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._failure: Exception | None = None
        self._requests: list[_Request] = []
        self._starts: list[int] = []
        self._held: dict[int, _Request] = {}

    @contextlib.contextmanager
    def reporting_damage(self, format_name: str) -> Iterator[None]:
        """Make `Damage` of pyarrow's errors, but let the file's own come out as they are.

        Their types cannot tell them apart: pyarrow reports some damage as a bare `OSError`.
        """
        try:
            yield
        except (arrow().ArrowException, OSError, UnicodeDecodeError) as error:
            if error is self._failure or getattr(error, "errno", None):
                raise
            if self._failure is not None:
                raise self._failure from None
            raise Damage(f"the file is damaged, or is not {format_name}: {error}") from error

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = error
            raise

    def size(self) -> int:
        """The length of the file."""
        with self._noting_failure():
            return self._file.seek(0, io.SEEK_END)

    def plan(self, ranges: Iterable[range], columns: int) -> None:
        """Say which ranges will be read, and how many of them side by side."""
        step = max(_LEAST_REQUEST_BYTES, min(MOST_REQUEST_BYTES, _HELD_BYTES // max(1, columns)))
        requests = self._requests
        for wanted in sorted(ranges, key=lambda each: each.start):
            first = max(wanted.start, requests[-1].stop) if requests else wanted.start
            for start in range(first, wanted.stop, step):
                stop = min(start + step, wanted.stop)
                if start == first and requests and _can_extend(requests[-1], start, stop):
                    requests[-1].stop = stop
                    requests[-1].unread += stop - start
                else:
                    requests.append(_Request(start, stop, stop - start))
        self._starts = [request.start for request in requests]

    def drop_before(self, position: int) -> None:
        """Let go of what ends before `position`, though not all of it was read."""
        for request in list(self._held.values()):
            if request.stop <= position:
                self._held.pop(request.start).data = None

    def read(self, start: int, size: int, *, again: bool = False) -> bytes:
        """Up to `size` bytes from `start`. With `again`, they are kept for another read."""
        parts, stop = [], start + size
        while start < stop and (part := self._read_some(start, stop, again)):
            parts.append(part)
            start += len(part)
        return b"".join(parts)

    def _read_some(self, start: int, stop: int, again: bool) -> bytes:
        index = bisect_right(self._starts, start)
        if not index or start >= (request := self._requests[index - 1]).stop:
            return self._fetch(start, min([stop, *self._starts[index : index + 1]]))
        if request.unread <= 0:  # For one old writer, pyarrow reads a little beyond each chunk.
            return self._fetch(start, min(stop, request.stop))
        if request.data is None:
            request.data = self._fetch(request.start, request.stop)
            self._held[request.start] = request
        part = request.data[start - request.start : stop - request.start]
        if not again:
            request.unread -= len(part)
            if request.unread <= 0:
                self._held.pop(request.start).data = None
        return part

    def _fetch(self, start: int, stop: int) -> bytes:
        parts = []
        with self._noting_failure():
            if self._file.seekable():  # A pipe is read from start to end.
                self._file.seek(start)
            while start < stop and (part := self._file.read(stop - start)):
                parts.append(part)
                start += len(part)
        return b"".join(parts)


def _can_extend(request: _Request, start: int, stop: int) -> bool:
    wanted, whole = request.unread + stop - start, stop - request.start
    return whole <= MOST_REQUEST_BYTES and whole <= wanted * (1 + _MAX_WASTE)


class Cursor(io.RawIOBase):
    """A file with a position of its own, which reads through a `RangeReader`."""

    def __init__(self, reader: RangeReader, *, again: bool = False) -> None:
        self._reader = reader
        self._again = again
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += self._reader.size() if whence == io.SEEK_END else self._position
        self._position = offset
        return offset

    def read(self, size: int = -1) -> Any:
        size = self._reader.size() - self._position if size < 0 else size
        data = self._reader.read(self._position, size, again=self._again)
        self._position += len(data)
        return data
