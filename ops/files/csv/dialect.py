"""How the text of a CSV file is divided into rows and cells.

The standard library's parser reads the bulk of a file. The patterns here follow the same grammar,
for what it cannot do: find the end of a row without building its cells, take a delimiter of several
characters, and split a huge row without a buffer of up to eight times its size.
"""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib.util import find_spec, module_from_spec
from typing import Any

DELIMITERS = ",;\t|"
"""The delimiters that are recognised without being named."""

WHITE_SPACE = r"\s+"
"""The `delimiter` of a table that is aligned with spaces or tabs, as pandas spells it."""

_QUOTED = r'(?:[^"]++|"")*+'
"""What stands between the quotes of a cell."""
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)?")


@cache
def csv_module() -> Any:
    """A private instance of the standard library's parser, without its limit on a cell.

    In the instance that `csv` shares, that limit is a setting of the whole process.
    """
    spec: Any = find_spec("_csv")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


def is_unfinished(error: Exception) -> bool:
    """Whether the parser's error says that its lines ended inside quotes."""
    return "unexpected end of data" in str(error)


def line_end(text: str, start: int) -> int:
    """Where the next line begins."""
    line = _LINE.match(text, start)
    assert line is not None
    return line.end()


def line_count(text: str) -> int:
    ends = text.count("\n") + text.count("\r") - text.count("\r\n")
    return ends + (not text.endswith(("\n", "\r")))


class Dialect:
    """One way to split rows.

    With `spaced`, spaces after a delimiter are no part of the cell. Without `quoting`, a quote is
    a character like any other. Of several `delimiters`, any ends a cell, which serves to look at
    a row before its delimiter is known.
    """

    def __init__(self, delimiters: tuple[str, ...], spaced: bool, quoting: bool) -> None:
        self.delimiter = delimiters[0]
        self.spaced = spaced
        self.quoting = quoting
        self.standard = len(self.delimiter) == 1
        """Whether the standard library's parser can read it."""
        self._aligned = self.delimiter == WHITE_SPACE
        if self._aligned:
            between, plain, lead = r"[ \t]++", r"[^ \t\r\n]*+", r"[ \t]*+"
        else:
            between = f"(?:{'|'.join(map(re.escape, delimiters))})"
            plain = rf"(?:(?!{between})[^\r\n])*+"
            if self.standard:  # The same, but many times quicker.
                plain = rf"[^{re.escape(''.join(delimiters))}\r\n]*+"
            lead = " *+" if spaced and " " not in delimiters else ""
        opening = rf'(?:{lead}(?!"){plain}{between})*+{lead}"'
        inside = rf'{_QUOTED}(?:"{between}{opening}{_QUOTED})*+'
        # Both stop at the row's last closing quote, or else run to the end of the text.
        self._from_start = re.compile(opening + inside)
        self._from_inside = re.compile(inside)
        end = rf"(?:(?P<more>{between})|[ \t]*+[\r\n]*+\Z)"
        unquoted = f'(?!"){plain}' if quoting else plain
        quoted = f'"(?P<quoted>{_QUOTED})" *?' if quoting else "(?!)(?P<quoted>)"
        self._cell = re.compile(f"{lead}(?:{quoted}|(?P<plain>{unquoted})){end}")
        self._quoted_cell = re.compile(
            rf'(\A *+|{between} *+)"{_QUOTED}"(?= *?(?:{between}|[\r\n]|\Z))'
        )

    def reader(self, lines: Iterable[str]) -> Any:
        """The standard library's parser for these lines."""
        module = csv_module()
        options = {} if self.quoting else {"quoting": module.QUOTE_NONE, "quotechar": None}
        return module.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self.spaced, strict=True, **options
        )

    def row_end(self, text: str, start: int, *, inside_quotes: bool = False) -> int | None:
        """Where the next row begins, or `None` if the text ends inside quotes."""
        pattern = self._from_inside if inside_quotes else self._from_start
        if not (self.quoting and (quotes := pattern.match(text, start))):
            return line_end(text, start)
        return None if quotes.end() == len(text) else line_end(text, quotes.end())

    def split(self, row: str, most: int) -> list[str] | None:
        """The first cells of one row, up to `most`. `None` if one goes on after its quotes.

        Unlike the standard library's parser, it allows spaces after a closing quote.
        """
        if self._aligned:
            row = row.strip(" \t\r\n")
        elif not (self.quoting and '"' in row):
            cells = row.rstrip("\r\n").split(self.delimiter, most)[:most]
            return [cell.lstrip(" ") for cell in cells] if self.spaced else cells
        cells, start = [], 0
        while cell := self._cell.match(row, start):
            if len(cells) < most:
                plain = cell["plain"]
                cells.append(cell["quoted"].replace('""', '"') if plain is None else plain)
            if cell["more"] is None:
                return cells
            start = cell.end()
        return None

    def outside_quotes(self, row: str) -> str:
        """The row with its quoted cells emptied, so that each delimiter in it is a real one."""
        return self._quoted_cell.sub(r'\1""', row) if self.quoting and '"' in row else row


@lru_cache(256)
def dialect(*delimiters: str, spaced: bool = False, quoting: bool = True) -> Dialect:
    return Dialect(delimiters, spaced, quoting)
