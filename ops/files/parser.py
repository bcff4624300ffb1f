"""The interface that a file format implements in order to be read.

The stage in `reader.py` does the I/O. It makes one `Parser` for each file, feeds it the content in
pieces, and takes the elements from its `out`.
"""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ops.errors import DataError, printable

MAX_RECORD_BYTES = 256 * 2**20


class Damage(Exception):
    """The content cannot be read any further, as when a compressed stream is cut short.

    It is raised before the parser, where the position is not known. The reader turns it into a
    `DataError` with the parser's `error`.
    """


class Parser(ABC):
    """Turns one file's content, fed in pieces, into elements. It does no I/O, and never waits.

    Invariant: what it puts in `out` does not depend on where the pieces were cut. A resumed
    run cuts them elsewhere, and finds its place by counting.
    """

    saved: ClassVar[tuple[str, ...]] = ()
    """The attributes that a checkpoint holds, under these names less their underscore.

    They are keys in users' checkpoints, so these attributes must not be renamed.
    """
    pieces = 2**12, 2**15
    """The least and the greatest size of a piece. A smaller one would not be worth the fixed cost
    of a call, and a larger one could hold the event loop for too long."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.out: list[Any] = []
        self.rejected: list[int] = []
        """The positions at which `out` holds an error instead of an element."""

    @abstractmethod
    def feed(self, piece: Any) -> None:
        """Add to `out` what this piece completes. Raise `DataError` to give up the file."""

    def finish(self) -> None:
        """As `feed`, at the end of the content."""

    def settle(self) -> None:
        """Give what is held back only for want of more content, since none may ever come.

        That is so when a pipe has run dry, or the content has ended in an error.
        """

    def error(self, problem: str) -> DataError:
        """An error at the record that is being read. Formats add its line or its offset."""
        return data_error(self.path, problem, line=None)

    def reject(self, error: Exception) -> None:
        """Put an error in the place of one element."""
        self.rejected.append(len(self.out))
        self.out.append(error)

    def snapshot(self) -> dict[str, Any]:
        """All that is carried from one piece to the next, as plain data."""
        return {name.lstrip("_"): copy.copy(getattr(self, name)) for name in self.saved}

    def restore(self, state: dict[str, Any]) -> None:
        """Continue from a snapshot. The snapshot itself is not changed, then or later."""
        for name in self.saved:
            setattr(self, name, copy.copy(state[name.lstrip("_")]))


def data_error(path: str, problem: str, line: int | None, offset: int | None = None) -> DataError:
    """An error whose message begins with its place."""
    place = "" if offset is None else f", offset {offset}"
    place = place if line is None else f", line {line}"
    return DataError(printable(f"{path}{place}: {problem}"), path, line, offset)


def too_large(what: str, limit: int) -> str:
    """The message for a record that is longer than the limit."""
    return f"{what} is longer than max_record_bytes={limit}. If it is meant to be, raise that."
