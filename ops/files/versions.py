"""Tells one version of a file from another, while it is read and when a run resumes.

A *stamp* is plain data that names a version. That of a local path is `[size, mtime_ns]`. That of
a URL is `[size, version, modified, sample]`, with `None` or `""` for what the store does not tell.
The *sample* backs up a version that could miss a change: it is the start, length and checksum of
some of the content. The first release saved only the first two items, so stamps are compared as
far as both go.
"""

import errno
import os
import stat
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

Stamp = list[Any]

CHANGED = "The file changed while it was being read. Read it again, or read a copy"
SAMPLE_BYTES = 2**16

_MODIFIED = "has been modified since the checkpoint"
_EDGE_BYTES = 1024
_APPEND_SECONDS = 0.05
"""An append sets a file's time first and its size afterwards. This is ample for both."""


class OpenFile(NamedTuple):
    """One version of a file."""

    file: BinaryIO
    stamp: Callable[[], Stamp]
    """Best called after the first read, which may provide the sample."""
    check: Callable[[], None]
    """Raises if what has been read so far cannot be trusted."""

    def change_since(self, saved: Stamp) -> str | None:
        """How this version differs from the one that had that stamp, if it does."""
        problem = change(saved, self.stamp())
        sample = saved[3] if len(saved) > 3 else None
        if not problem and sample and take_sample(self.file, *sample[:2]) != sample:
            return _MODIFIED
        return problem


def local_stamp(status: os.stat_result) -> Stamp:
    """The stamp of a file on this machine."""
    return [status.st_size, status.st_mtime_ns]


def change(saved: Stamp, now: Stamp) -> str | None:
    """How two stamps differ, samples aside, if they do."""
    if None not in (saved[0], now[0]) and saved[0] != now[0]:
        return f"has changed from {saved[0]} to {now[0]} bytes since the checkpoint"
    pairs = zip(saved[1:3], now[1:3], strict=False)
    return _MODIFIED if any(old != "" and bare(old) != bare(new) for old, new in pairs) else None


def bare(version: Any) -> str:
    """A version without what servers add to an ETag when they compress a response."""
    return str(version).removeprefix("W/").strip('"').removesuffix("-gzip")


def sample_of(start: int, content: bytes) -> list[int]:
    return [start, len(content), zlib.crc32(content)]


def take_sample(file: BinaryIO, start: int, length: int) -> list[int]:
    """The sample of a part of `file`, which is left at its position."""
    position = file.tell()
    file.seek(start)
    sample = sample_of(start, file.read(length))
    file.seek(position)
    return sample


class LocalVersion:
    """Notices that an open local file is rewritten in place. It may grow, as a log does."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self.status = self._seen = os.fstat(file.fileno())
        """As the file was opened."""
        # The files of /proc claim to be empty, and pipes and devices have no versions.
        self._watched = stat.S_ISREG(self.status.st_mode) and self.status.st_size > 0
        self._edges = self._sample_edges() if self._watched else []

    def check(self) -> None:
        if not self._watched or self._file.closed:
            return
        seen, now = self._seen, os.fstat(self._file.fileno())
        if now.st_size == seen.st_size:
            if now.st_mtime_ns == seen.st_mtime_ns:
                return
            time.sleep(_APPEND_SECONDS)
            now = os.fstat(self._file.fileno())
        if now.st_size <= seen.st_size or self._sample_edges() != self._edges:
            raise OSError(errno.ESTALE, CHANGED, self._name)
        self._seen = now
        self._edges = self._sample_edges()

    def _sample_edges(self) -> list[list[int]]:
        """Samples of the start and end of what was last seen, which an append leaves alone."""
        length = min(self._seen.st_size, _EDGE_BYTES)
        starts = sorted({0, self._seen.st_size - length})
        if sys.platform == "win32":  # It lacks `pread`, which saves three system calls.
            return [take_sample(self._file, start, length) for start in starts]
        return [sample_of(start, os.pread(self._file.fileno(), length, start)) for start in starts]
