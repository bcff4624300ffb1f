"""The base of the binary formats, whose records say or imply how long they are."""

from abc import abstractmethod
from typing import Any, ClassVar

from ops.errors import DataError
from ops.files.parser import Parser, data_error


class BinaryParser(Parser):
    """Buffers bytes, and calls `parse` once there are as many as the format has asked for.

    So a large record that arrives in many pieces is joined once, and not once for each piece.
    """

    saved: ClassVar[tuple[str, ...]] = ("offset", "need", "_parts", "_skip")
    pieces = 2**14, 2**18

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.offset = 0
        """The position in the content of the first byte that has not been parsed."""
        self.need = 1
        """How many bytes from `offset` on `parse` needs in order to make progress."""
        self.buffered = 0
        """How many bytes from `offset` on have arrived, which is the total length of `_parts`."""
        self._parts: list[bytes] = []
        self._skip = 0
        """How many of the coming bytes to drop, because `parse` has skipped them in advance."""

    @abstractmethod
    def parse(self, data: bytes) -> int:
        """Take the whole records in `data`, which starts at `offset`, and set `need`.

        Return the number of bytes used. That may be more than `len(data)`, to skip a record
        without buffering it.
        """

    def feed(self, piece: bytes) -> None:
        if self._skip:
            skipped = min(self._skip, len(piece))
            self._skip -= skipped
            piece = piece[skipped:]
        if piece:
            self._parts.append(piece)
            self.buffered += len(piece)
        if self.buffered >= self.need and not self._skip:
            data, self._parts = b"".join(self._parts), []  # Or a large record is held thrice.
            used = self.parse(data)
            self.offset += used
            self._skip = max(0, used - len(data))
            self._parts = [data[used:]]
            self.buffered = len(self._parts[0])

    def finish(self) -> None:
        if self.buffered or self._skip:
            raise self.error("the file ends in the middle of a record. Fetch it again.")

    def error(self, problem: str, at: int = 0) -> DataError:
        """An error at the position `at` in the data that `parse` was given."""
        return data_error(self.path, problem, line=None, offset=self.offset + at)

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.buffered = sum(map(len, self._parts))
