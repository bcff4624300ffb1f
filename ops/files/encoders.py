"""The interface that a file format implements in order to be written. See `writer.py`."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, BinaryIO

from ops.files import compression


class FileEncoder(ABC):
    """Writes one file after another. It encodes on the loop, and writes in a thread."""

    least_rows = 1
    """How many elements to gather for one `encode`, so that its fixed cost is worth paying."""
    write_bytes = 2**20
    """How many bytes of encoded parts to gather for one `write`."""
    carried: Any = None
    """What one file passes on to the next, as plain data for a checkpoint."""
    warn: Callable[[str], None]
    """Gives a warning at the user's line that started the writer. The stage sets it."""

    def start(self, file: BinaryIO, path: str) -> None:
        """In the thread: begin a file, which will have this `path`."""
        self.file = file

    @abstractmethod
    def encode(self, elements: list[Any]) -> tuple[Any, int]:
        """On the loop: a part of the file, and its size in bytes."""

    @abstractmethod
    def write(self, parts: list[Any]) -> None:
        """In the thread: add to the file."""

    @abstractmethod
    def end(self) -> None:
        """In the thread: complete the file."""

    def abandon(self) -> None:
        """In the thread: let go of a file that will not be completed."""


class ByteEncoder(FileEncoder):
    """A format whose file is the results of `to_bytes(elements)`, one after another.

    `packing` is the kind of compression, or `None`.
    """

    def __init__(self, to_bytes: Callable[[list[Any]], bytes], packing: str | None) -> None:
        self._to_bytes = to_bytes
        self._compression = packing
        self._compressed: compression.Output | None = None

    def start(self, file: BinaryIO, path: str) -> None:
        super().start(file, path)
        if self._compression is not None:
            self._compressed = compression.compress(self._compression, file, path)

    def encode(self, elements: list[Any]) -> tuple[bytes, int]:
        data = self._to_bytes(elements)
        return data, len(data)

    def write(self, parts: list[bytes]) -> None:
        (self._compressed or self.file).write(b"".join(parts))

    def end(self) -> None:
        compressed, self._compressed = self._compressed, None
        if compressed is not None:
            compressed.close()

    def abandon(self) -> None:
        # Left open, a zip archive would write to the closed file when it is collected.
        with contextlib.suppress(Exception):
            self.end()
