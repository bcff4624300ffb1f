"""What a format has to provide to be written, and the formats that are a stream of bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, BinaryIO

from ops.files import compression


class Encoder(ABC):
    """Writes one file after another. It encodes on the loop, and writes in a thread."""

    least_rows = 1
    """How many elements are worth the fixed cost of encoding."""
    write_bytes = 2**20
    """How much is gathered for one `write`."""
    carried: Any = None
    """What one file passes on to the next, as plain data for a checkpoint."""

    def start(self, file: BinaryIO) -> None:
        """In the thread: begin a file."""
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

    def abandon(self) -> None:  # noqa: B027
        """In the thread: let go of a file that will not be completed."""


class ByteEncoder(Encoder):
    """A format in which `to_bytes(elements)` simply follow one another."""

    def __init__(self, to_bytes: Callable[[list[Any]], bytes], packing: str | None) -> None:
        self._to_bytes = to_bytes
        self._packing = packing

    def start(self, file: BinaryIO) -> None:
        super().start(file)
        self._compressor: Any = self._packing and compression.compressor(self._packing)

    def encode(self, elements: list[Any]) -> tuple[bytes, int]:
        data = self._to_bytes(elements)
        return data, len(data)

    def write(self, parts: list[bytes]) -> None:
        data = b"".join(parts)
        self.file.write(self._compressor.compress(data) if self._packing else data)

    def end(self) -> None:
        if self._packing:
            self.file.write(self._compressor.flush())
