"""The base of the binary formats, whose records say or imply how long they are."""

from abc import abstractmethod
from typing import Any, ClassVar

from ops.errors import DataError
from ops.files.parser import Parser, data_error


class Framed(Parser):
    """Gathers bytes until there are as many as the format has said that it needs."""

    saved: ClassVar[tuple[str, ...]] = ("offset", "need", "_parts", "_skip")
    pieces = 2**14, 2**18

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.offset = 0
        """Where the first byte that has not been parsed is."""
        self.need = 1
        self.held = 0
        """How many bytes have come from `offset` on."""
        self._parts: list[bytes] = []
        self._skip = 0

    @abstractmethod
    def parse(self, data: bytes) -> int:
        """Take the whole records in `data`, which starts at `offset`, and set `need`.

        Return the number of bytes used. To skip some that are still to come, count them in.
        """

    def feed(self, piece: bytes) -> None:
        if self._skip:
            skipped = min(self._skip, len(piece))
            self._skip -= skipped
            piece = piece[skipped:]
        if piece:
            self._parts.append(piece)
            self.held += len(piece)
        if self.held >= self.need and not self._skip:
            data = b"".join(self._parts)
            used = self.parse(data)
            self.offset += used
            self._skip = max(0, used - len(data))
            self._parts = [data[used:]]
            self.held = len(self._parts[0])

    def finish(self) -> None:
        if self.held or self._skip:
            raise self.cut_short()

    def cut_short(self) -> DataError:
        """The error for a file that ends inside a record."""
        return self.error("the file ends in the middle of a record. Fetch it again.")

    def error(self, problem: str, at: int = 0) -> DataError:
        return data_error(self.path, problem, offset=self.offset + at)

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.held = sum(map(len, self._parts))
