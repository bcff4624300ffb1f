"""Local files that fit one block. Each is read whole, and several share one job in a thread.

Anything unusual, an error included, is left to the block reader, which reads the file again.
"""

import io
import os
import stat
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from ops.files import blocks, compression
from ops.files.locations import Location
from ops.files.versions import local_stamp
from ops.runtime import MOMENT, Signal, Stage, StageThread
from ops.runtime.pace import Pace
from ops.urls import is_url

_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_USUAL_EXPANSION = 8
"""A compressed file is tried if its content would fit a block when this much larger."""


class SmallFile:
    """The whole content of a file that is closed again. A stage reads it as it does `Blocks`."""

    def __init__(self, data: bytes, stamp: list[Any]) -> None:
        self.stamp = stamp
        self.data = data
        self._used = 0

    def ready(self) -> bool:
        return True

    def waits_for_writer(self) -> bool:
        return False

    def take(self, most: int) -> bytes | None:
        piece = self.data[self._used : self._used + most]
        self._used += most
        return piece or None

    def close(self) -> None:
        pass


def read_if_small(location: Location, split: blocks.Split) -> SmallFile | None:
    """The file, if it is local, regular and sound, and its content fits a block. This blocks."""
    if is_url(path := location.path):
        return None
    try:
        # Look before opening: a pipe would wait for its writer, and cannot be read twice. Nor can
        # some files of /proc, which claim to be empty.
        status = os.stat(path)
        if not (stat.S_ISREG(status.st_mode) and 0 < status.st_size < blocks.BLOCK_BYTES):
            return None
        large = status.st_size * _USUAL_EXPANSION > blocks.BLOCK_BYTES
        if large and compression.resolve(location.compression, path):
            return None
        descriptor = os.open(path, _READ_ONLY)
        try:
            data = os.read(descriptor, status.st_size + 1)
        finally:
            os.close(descriptor)
        if len(data) != status.st_size:  # It is being written.
            return None
        content = b""
        for block in split(path, io.BytesIO(data), 0):
            if len(content := content + block) >= blocks.BLOCK_BYTES:
                return None
    except Exception:
        return None
    return SmallFile(content, local_stamp(status))


class SmallFiles:
    """Reads the small ones among a stage's files: in one job, up to a slice's or a block's worth.

    `changed` is notified when `has_tried` or `busy` may have changed.
    """

    def __init__(
        self,
        stage: Stage,
        thread: StageThread,
        changed: Signal,
        files: Sequence[Location],
        split: blocks.Split,
    ) -> None:
        self.busy = False
        """Whether a job is under way."""
        self._scope = stage.scope
        self._thread = thread
        self._changed = changed
        self._files = files
        self._split = split
        self._pace = stage.meter.paces.setdefault("files", Pace())
        self._tried: dict[int, SmallFile | None] = {}
        self._closed = False

    def has_tried(self, index: int) -> bool:
        """Whether `take` has an answer."""
        return index in self._tried

    def take(self, index: int) -> SmallFile | None:
        """The file with this index, or `None` if it needs the block reader."""
        return self._tried.pop(index)

    def can_start(self) -> bool:
        """Whether `start` need not wait for the next slice."""
        return not self._pace.waits or self._scope.run.slicer.can_lend()

    def start(self, index: int) -> None:
        """Try the files from `index` on. If files have been quick, wait within the slice."""
        end = index + 1 if self._scope.on_demand else len(self._files)
        seconds = self._scope.run.slicer.lend() - perf_counter() if self._pace.waits else MOMENT
        wait = max(0.0, seconds) + MOMENT if self._pace.waits else 0
        job = self._thread.submit(
            self._read, range(index, end), perf_counter() + seconds, wait=wait
        )
        if not job.done():
            self.busy = True
            job.add_done_callback(self._job_done)

    def close(self) -> None:
        """Begin no other file."""
        self._closed = True
        self._tried.clear()

    def _job_done(self, job: object) -> None:
        self.busy = False
        if self._closed:
            self._tried.clear()
        self._changed.notify()

    def _read(self, indices: range, deadline: float) -> None:
        start, count, room = perf_counter(), 0, blocks.BLOCK_BYTES
        for index in indices:
            if self._changed.waiters and count:  # The next file may take long.
                self._changed.notify_from_thread()
            file = self._tried[index] = read_if_small(self._files[index], self._split)
            count += 1
            if file is None or self._closed:
                break
            if (room := room - len(file.data)) <= 0 or perf_counter() > deadline:
                break
        seconds = perf_counter() - start
        self._pace.record(count, seconds)
        self._scope.meter.add_work(seconds)
