"""Finds where each record of a file is. Each scanner agrees with its format's parser on that."""

import tarfile
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ops.errors import DataError
from ops.files.parser import Damage
from ops.files.text import NEWLINE_SAMPLE
from ops.files.tfrecord import TFRecords
from ops.files.webdataset import Samples, stem_and_field

Spans = NDArray[np.int64]
"""A row for each record: where it starts and stops, and its line if the file is text."""

_FRAME_BYTES = 16
"""What a TFRecord has around its data: the length, and two checksums."""
_BOM = "\ufeff"
_LONGEST_BLANK = 64
"""A line with so many bytes, after its leading ASCII spaces, is not blank."""


class Scanner(ABC):
    """Takes one file's content in blocks."""

    @abstractmethod
    def feed(self, block: bytes) -> Spans:
        """The records that this block completes. An empty block is the end."""

    def scan(self, blocks: Iterator[bytes]) -> Iterator[Spans]:
        """All the records of the content."""
        for block in filter(None, blocks):
            yield self.feed(block)
        yield self.feed(b"")


def _spans(rows: list[tuple[int, int]]) -> Spans:
    return np.array([(start, stop, 0) for start, stop in rows], np.int64).reshape(-1, 3)


class LineScanner(Scanner):
    """For an encoding in which a line ends with the byte LF. JSON Lines has no `blanks`."""

    def __init__(self, encoding: str, *, blanks: bool) -> None:
        self._encoding = encoding
        self._blanks = blanks
        self._offset = self._line_start = 0
        self._line = 1
        self._first_bytes = b""
        """Of the file, until they show how it starts and how its lines end."""
        self._unfinished = b""
        """The start of the line that has not ended, without its leading spaces."""

    def feed(self, block: bytes) -> Spans:
        if not self._offset:
            self._first_bytes += block
            if block and len(self._first_bytes) < NEWLINE_SAMPLE:
                return _spans([])
            content, self._first_bytes = self._begin(self._first_bytes), b""
            return np.concatenate([self._lines(content), *([] if block else [self._last_line()])])
        return self._lines(block) if block else self._last_line()

    def _begin(self, content: bytes) -> bytes:
        if b"\n" not in (sample := content[:NEWLINE_SAMPLE]) and b"\r" in sample:
            raise Damage("its lines end in CR alone, which index= cannot read. Convert them to LF.")
        if self._encoding == "utf-8-sig" and content.startswith(_BOM.encode()):
            self._offset = self._line_start = len(_BOM.encode())
        return content[self._offset :]

    def _lines(self, block: bytes) -> Spans:
        codes = np.frombuffer(block, np.uint8)
        bounds = np.append(self._line_start - self._offset, np.flatnonzero(codes == 10) + 1)
        lines = np.arange(self._line, self._line + len(bounds) - 1)
        spans = np.stack([bounds[:-1] + self._offset, bounds[1:] + self._offset, lines], 1)
        if not self._blanks:
            spans = np.delete(spans, self._blank_lines(block, bounds), 0)
        self._line_start = int(bounds[-1]) + self._offset
        self._offset += len(block)
        self._line += len(lines)
        return spans

    def _blank_lines(self, block: bytes, bounds: Spans) -> list[int]:
        starts = np.maximum(bounds, 0)
        firsts = np.frombuffer(block, np.uint8)[starts[:-1]]
        doubtful = (firsts <= ord(" ")) | (firsts >= 128) | (bounds[:-1] < 0)
        blank = []
        for i in np.flatnonzero(doubtful).tolist():
            if self._is_blank(self._unfinished * (i == 0) + block[starts[i] : starts[i + 1]]):
                blank.append(i)
        rest = self._unfinished * (len(bounds) == 1) + block[starts[-1] :]
        self._unfinished = rest.lstrip()[:_LONGEST_BLANK]
        return blank

    def _is_blank(self, line: bytes) -> bool:
        if len(line := line.lstrip()) >= _LONGEST_BLANK:
            return False
        return not line.decode(self._encoding, "replace").removeprefix(_BOM).strip()

    def _last_line(self) -> Spans:
        """The one that has no line end, if there is one."""
        is_record = self._blanks or not self._is_blank(self._unfinished)
        span = np.array([[self._line_start, self._offset, self._line]])
        return span[: int(is_record and self._line_start < self._offset)]


class TFRecordScanner(Scanner):
    """A record whose checksum is wrong is a record too, which fails when it is read."""

    def __init__(self, path: str, limit: int) -> None:
        self._parser = TFRecords(path, limit)

    def feed(self, block: bytes) -> Spans:
        parser = self._parser
        parser.feed(block) if block else parser.finish()
        stop, rows = parser.offset, []
        for record in reversed(parser.out):
            failed = isinstance(record, DataError)
            start = record.offset if failed else stop - len(record) - _FRAME_BYTES
            rows.append((start, stop))
            stop = start
        parser.out, parser.rejected = [], []
        return _spans(rows[::-1])


class TarScanner(Scanner):
    """A sample's span has the headers of its files, and whatever stands between those."""

    def __init__(self, path: str, limit: int) -> None:
        self._parser = _SampleSpans(path, limit)

    def feed(self, block: bytes) -> Spans:
        parser = self._parser
        parser.feed(block) if block else parser.finish()
        rows, parser.out = parser.out, []
        return _spans(rows)


class _SampleSpans(Samples):
    """Gives the start and the stop of each sample, and skips all content."""

    _stem: str | None = None
    _start = _stop = 0
    _next_member = 0
    """Where the next member begins, with the extensions of its header."""

    def _field_for(self, member: tarfile.TarInfo, at: int) -> None:
        start, size = self._next_member, member.size + -member.size % tarfile.BLOCKSIZE
        self._next_member = self.offset + at + tarfile.BLOCKSIZE + size
        if (names := stem_and_field(member)) is not None:
            if names[0] != self._stem:
                self._complete_sample()
                self._stem, self._start = names[0], start
            self._stop = self._next_member

    def _complete_sample(self) -> None:
        if self._stem is not None:
            self.out.append((self._start, self._stop))
        self._stem = None
