"""CSV: rows as dicts, under a header.

A file is read in two phases. A `HeaderFinder` looks for the header, and finds the delimiter from
it. A `RowReader` then gets all the text that follows.
"""

from typing import Any

from ops.files.csv.dialect import line_count
from ops.files.csv.finder import HeaderFinder
from ops.files.csv.header import Header
from ops.files.csv.options import CsvOptions
from ops.files.csv.rows import RowReader
from ops.files.csv.sample import LOOKAHEAD
from ops.files.parser import too_large
from ops.files.text import TextParser


class CsvRows(TextParser):
    """Finds the header, and then gives a dict for each row with content."""

    pieces = 2**11, 2**14

    def __init__(self, path: str, encoding: str, limit: int, **options: Any) -> None:
        super().__init__(path, encoding, limit)
        self.cr_ends = True
        self._options = CsvOptions(**options)
        self._finder = HeaderFinder(self, self._options)
        self._rows: RowReader | None = None
        self._undecided: list[str] = []
        """The lines from a possible header on, while the finder needs to see more of them."""
        self._wanted = 0
        """How many more characters to gather, so that the finder starts over only a few times."""

    def snapshot(self) -> dict[str, Any]:
        header, rows = self._finder.header, self._rows
        own = {
            "header": header and tuple(header),
            "open": list(rows.open if rows else self._undecided),
            "doubt": bool(rows and rows.watch),
            "watch": rows and rows.watch and rows.watch.snapshot(),
        }
        return super().snapshot() | self._finder.snapshot() | own

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._finder.restore(state)
        if state["header"] is None:
            self._undecided = list(state["open"])
            return
        self._finder.header = Header(*state["header"])
        self._rows = rows = RowReader(self, self._options, self._finder.header, state["doubt"])
        if rows.watch and state.get("watch"):
            rows.watch.restore(state["watch"])
        for part in state["open"]:
            rows.hold(part)

    def parse(self, text: str) -> None:
        if self._rows is not None:
            self._rows.read(text)
            return
        self._undecided.append(text)
        self._wanted -= len(text)
        if self._wanted <= 0:
            self._find_header(final=False)

    def finish(self) -> None:
        super().finish()
        self._find_header(final=True)
        (self._rows or self._finder).finish()

    def settle(self) -> None:
        text = "".join(self._undecided)
        if line_count(text) > 1 and not text.count('"') % 2:  # A header, and a whole row.
            self._find_header(final=True)

    def too_long(self) -> None:
        self._find_header(final=True)  # The rows before the long line are not lost.
        if self._rows is not None:
            self._rows.check_length(self.limit + 1)
        raise self.error(too_large("the line", self.limit))

    def _find_header(self, *, final: bool) -> None:
        if self._rows is not None:
            return
        text, self._undecided = "".join(self._undecided), []
        rest = text[self._finder.find(text, final=final) :]
        if (header := self._finder.header) is None:
            self._undecided, self._wanted = [rest], min(len(rest), LOOKAHEAD)
        else:
            self._rows = RowReader(self, self._options, header, self._finder.doubt)
            self._rows.read(rest)
