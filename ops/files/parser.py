"""What a file format has to provide."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ops.errors import DataError

MAX_RECORD_BYTES = 256 * 2**20


class Damage(Exception):
    """Content that cannot be split into blocks. The parser, which knows the place, reports it."""


class Parser(ABC):
    """Turns one file's content, fed in pieces, into elements. It does no I/O, and never waits.

    Invariant: what it puts in `out` does not depend on where the pieces were cut. A resumed
    run cuts them elsewhere, and finds its place by counting.
    """

    saved: ClassVar[tuple[str, ...]] = ()
    """The attributes that a checkpoint holds, under these names less their underscore."""
    pieces = 2**12, 2**15
    """The least size of piece that is worth its fixed cost, and the most that stays quick."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.out: list[Any] = []
        self.rejected: list[int] = []
        """Where `out` holds an error in the place of an element."""

    @abstractmethod
    def feed(self, piece: Any) -> None:
        """Add to `out` what this piece completes. Raise `DataError` to give up the file."""

    @abstractmethod
    def finish(self) -> None:
        """As `feed`, at the end of the content."""

    @abstractmethod
    def error(self, problem: str) -> DataError:
        """An error at the record that is being read."""

    def reject(self, error: Exception) -> None:
        """Put an error in the place of one element."""
        self.rejected.append(len(self.out))
        self.out.append(error)

    def snapshot(self) -> dict[str, Any]:
        """All that is carried from one piece to the next, as plain data."""
        return {name.lstrip("_"): _own(getattr(self, name)) for name in self.saved}

    def restore(self, state: dict[str, Any]) -> None:
        """Take on a snapshot, and leave it unchanged."""
        for name in self.saved:
            setattr(self, name, _own(state[name.lstrip("_")]))


def _own(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict) else value


def data_error(
    path: str, problem: str, *, line: int | None = None, offset: int | None = None
) -> DataError:
    """An error whose message begins with its place."""
    place = "" if offset is None else f", offset {offset}"
    place = place if line is None else f", line {line}"
    return DataError(f"{path}{place}: {problem}", path, line, offset)


def too_large(what: str, limit: int) -> str:
    """The problem of a record that is beyond the limit."""
    return f"{what} is longer than max_record_bytes={limit}. If it is meant to be, raise that."
