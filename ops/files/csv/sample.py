"""The first rows of a CSV file, as each possible delimiter would split them."""

from collections.abc import Iterator
from itertools import islice

from ops.files.csv.dialect import DELIMITERS, WHITE_SPACE, Dialect, dialect, line_count, line_end
from ops.files.csv.header import Header
from ops.files.csv.options import CsvOptions

MAX_COLUMNS = 2**20
LOOKAHEAD = 2**17
"""How many characters beyond a row's first line are looked at to judge it as the header."""


class NeedMore(Exception):
    """The answer depends on text that has not been read yet."""


class Sample:
    """The row at `start`, and those after it.

    Invariant: an answer is the same however much text there is, or else it raises `NeedMore`.
    With `final`, there is no more text to be had.
    """

    def __init__(
        self, text: str, start: int, line: int, options: CsvOptions, limit: int, final: bool
    ) -> None:
        self._text = text
        self._start = start
        self._line = line
        self._options = options
        self._limit = limit
        self._final = final
        self._first_line_end = line_end(text, start)

    def rows(self, syntax: Dialect) -> Iterator[tuple[int, str]]:
        """The line and the text of each row within reach, but for blank lines and comments."""
        text, start, line, comment = self._text, self._start, self._line, self._options.comment
        stop = self._first_line_end + LOOKAHEAD
        while start < len(text):
            skipped = comment is not None and text.startswith(comment, start)
            end = line_end(text, start) if skipped else syntax.row_end(text, start)
            reach = len(text) if end is None else end
            if reach > stop or reach - start > self._limit:
                return
            if end is None:
                break
            row = text[start:end]
            if not (skipped or row.isspace()):
                yield line, row
            start, line = end, line + line_count(row)
        if not self._final:
            raise NeedMore

    def first_row(self, syntax: Dialect) -> str | None:
        """The text of the first row, unless a quote in it stays open."""
        return next((row for _, row in self.rows(syntax)), None)

    def outside_quotes(self, delimiters: tuple[str, ...]) -> str:
        """The first row with its quoted cells emptied, whichever of these is the delimiter."""
        syntax = dialect(*delimiters, spaced=True, quoting=self._options.quoting)
        row = self.first_row(syntax) or self._text[self._start : self._first_line_end]
        return syntax.outside_quotes(row)

    def header(self, delimiter: str, bare: str) -> Header | None:
        """The first row split at `delimiter`, if that is valid. `bare` is it `outside_quotes`."""
        spaced = bare.count(delimiter) == bare.count(f"{delimiter} ") > 0
        syntax = dialect(delimiter, spaced=spaced, quoting=self._options.quoting)
        if (row := self.first_row(syntax)) is None:
            return None
        if (cells := syntax.split(row, MAX_COLUMNS + 1)) is None:
            return None
        header = Header(list(map(str.strip, cells)), delimiter, spaced, line_count(row))
        if delimiter == " " and "  " in bare.rstrip():  # It is aligned, not full of empty names.
            return self.header(WHITE_SPACE, bare)
        return header

    def dialect_of(self, header: Header) -> Dialect:
        return dialect(header.delimiter, spaced=header.spaced, quoting=self._options.quoting)

    def below(self, header: Header, count: int) -> list[tuple[str, list[str]]]:
        """The text and the cells of the first rows under `header`. An invalid row has no cells."""
        syntax, most = self.dialect_of(header), len(header.names) + 2
        rows = islice(self.rows(syntax), 1, count + 1)
        return [(row, syntax.split(row, most) or []) for _, row in rows]

    def bare_rows(self, count: int) -> list[tuple[int, str]]:
        """The first rows with their lines, and with their quoted cells emptied."""
        syntax = dialect(*DELIMITERS, spaced=True, quoting=self._options.quoting)
        return [(n, syntax.outside_quotes(row)) for n, row in islice(self.rows(syntax), count)]


def as_header(line: str, delimiter: str, options: CsvOptions) -> Header | None:
    """A line that was passed over, as a header if it has all `columns`.

    A comment comes without its mark, though that may be a part of the first name.
    """
    between = WHITE_SPACE if delimiter == " " else delimiter
    syntax = dialect(between, spaced=True, quoting=options.quoting)
    for text in (line, f"{options.comment or ''}{line}"):
        names = list(map(str.strip, syntax.split(text, MAX_COLUMNS) or []))
        header = Header(names, delimiter, False, 0)
        if names and not header.missing(options.columns or ()):
            return header
    return None
