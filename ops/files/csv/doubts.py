"""Signs, in the rows of a CSV file, that it is not what it was taken for.

These only ever decide an error or a warning. What a row holds never depends on them.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ops.files.csv.dialect import DELIMITERS, WHITE_SPACE, dialect
from ops.files.csv.options import TITLE_ADVICE

_CERTAIN_RUN = 30
"""So many rows on end with the same number of some delimiter are a table, whatever follows."""


def swallows_rows(text: str, width: int) -> bool:
    """Whether a tab-separated row of several lines is also a whole row on each of its lines.

    That is what two stray quotes make of the rows between them. A doubled quote, or two quoted
    cells side by side, show a writer that means its quotes.
    """
    if width < 2 or '""' in text or '"\t"' in text:
        return False
    tabs = (text.count("\t", *line.span()) for line in re.finditer(r"[^\r\n]+", text))
    return next(tabs, 0) == next(tabs, 0) == width - 1 and all(n == width - 1 for n in tabs)


class Table(NamedTuple):
    """Rows on end that one delimiter splits alike, in a file that seemed to have one column."""

    delimiter: str
    width: int
    line: int
    last_line: int
    rows: int

    def problem(self, has_header: bool) -> str:
        shown = f'r"{WHITE_SPACE}"' if self.delimiter == WHITE_SPACE else repr(self.delimiter)
        advice = TITLE_ADVICE if has_header else "Pass skip_rows=, or name all cells in columns=."
        return (
            f"the file began as one column, but here a table with delimiter={shown} seems to "
            f"start. Pass that. {advice} If there is only one column, pass a delimiter= that the "
            "file lacks."
        )


class TableWatch:
    """Watches the rows of one column for a table, which would show that they began with titles.

    Real text has delimiters here and there. A table has the same number of them in row after row.
    """

    def __init__(self, delimiters: Iterable[str], quoting: bool) -> None:
        self._any = dialect(*DELIMITERS, quoting=quoting)
        self._counts = dict.fromkeys(delimiters, 0)
        """For each delimiter, how many rows have had it."""
        self._any_delimiter = re.compile("|".join(map(re.escape, self._counts))).search
        self._current: dict[str, Table] = {}
        self._longest: dict[str, Table] = {}

    def may_react(self, text: str) -> bool:
        """Whether `see` has to be shown the rows in this text."""
        return bool(self._current) or self._any_delimiter(text) is not None

    def see(self, row: str, line: int) -> Table | None:
        """Take the text of the next row. Return a table once it is certain."""
        row, before, self._current = self._any.outside_quotes(row), self._current, {}
        for delimiter in self._counts:
            if delimiter not in row or not (
                count := row.rstrip(f"{delimiter} \r\n").count(delimiter)
            ):
                continue
            width = 2 if delimiter == "\t" else count + 1  # Text has no tabs: any number counts.
            table = before.get(delimiter)
            if table is None or table.width != width:
                table = Table(delimiter, width, line, line, 0)
            table = self._current[delimiter] = table._replace(last_line=line, rows=table.rows + 1)
            self._counts[delimiter] += 1
            if table.rows >= self._longest.get(delimiter, table).rows:
                self._longest[delimiter] = table
            if table.rows >= _CERTAIN_RUN:
                return table
        return None

    def end(self, line: int) -> Table | None:
        """At the end of the file: a shorter table that ends it, or that only a footer follows."""
        for table in self._current.values():
            # In a long file of text, the last rows may agree by chance.
            if table.rows > 1 and (line <= 100 or 2 * table.rows > self._counts[table.delimiter]):
                return table
        for table in self._longest.values():
            most = 2 * table.rows > self._counts[table.delimiter]
            least = 2 if table.delimiter == "\t" else 3
            if most and table.rows >= least and line - table.last_line <= table.rows + 5:
                return table
        return None

    def snapshot(self) -> dict[str, Any]:
        return {
            "counts": dict(self._counts),
            "current": list(map(tuple, self._current.values())),
            "longest": list(map(tuple, self._longest.values())),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._counts = dict(state["counts"])
        self._current = {table[0]: Table(*table) for table in state["current"]}
        self._longest = {table[0]: Table(*table) for table in state["longest"]}
