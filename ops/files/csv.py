"""CSV: rows as dicts, under a header."""

import io
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ops.errors import DataError
from ops.files import cells
from ops.files.csv_header import (
    DELIMITERS,
    MAX_HEADER_LINES,
    Header,
    engine,
    is_unfinished,
    readings,
)
from ops.files.parser import too_large
from ops.files.text import FLAW, Decoded

_MAX_TITLE_ROWS = 1000
_STILL_QUOTED = re.compile(r'(?:[^"]++|"")*+')
_TITLE_ADVICE = "If the header is further down, pass skip_rows=, or name the columns=."


class CsvRows(Decoded):
    """Finds the header, and then gives a dict for each row with content.

    A column whose type is `None` is left as text for the user's converter. Each row then
    comes as `(row, path, line)`, so that the converter's error can be placed.
    """

    saved = (*Decoded.saved, "_open", "_delimiters", "_header", "_titles", "_closest", "_doubt")
    pieces = 2**11, 2**14

    def __init__(
        self,
        path: str,
        encoding: str,
        limit: int,
        columns: Mapping[str, type | None] | None,
        delimiter: str | None,
        decimal: str,
        na_values: frozenset[str],
        skip_rows: int,
    ) -> None:
        super().__init__(path, encoding, limit)
        self.cr_ends = True
        self._columns = columns
        self._delimiter_given = delimiter is not None
        # A header of one name has no delimiter, and gets the first of these.
        self._delimiters = delimiter or (DELIMITERS if decimal == "." else ";,\t|")
        self._decimal = decimal
        self._na_values = na_values
        self._skip_rows = skip_rows
        self._open: list[str] = []
        """The lines of a row whose quotes have not been closed."""
        self._open_length = 0
        self._header: tuple[Any, ...] | None = None
        self._titles = 0
        self._closest: tuple[list[str], int, list[str]] | None = None
        """Of the row that came nearest to being the header: what it lacks, its line, its cells."""
        self._doubt = False
        """Whether the header may be a title, which the next row will show."""

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._open_length = sum(map(len, self._open))
        if self._header is not None:
            self._lay_out(Header(*self._header))

    def overlong(self) -> None:
        # There is no telling where the next row starts.
        raise self.error(too_large("the row, which may lack a closing quote,", self.limit))

    def parse(self, text: str) -> None:
        # Without this, a long cell would be parsed again for each of its pieces.
        waiting = bool(self._open and self._header and _STILL_QUOTED.fullmatch(text))
        self._open += io.StringIO(text, newline="")
        self._open_length += len(text)
        if not waiting:
            self._parse_lines(final=False)
        if self._open_length > self.limit:
            self.overlong()

    def finish(self) -> None:
        super().finish()
        if self._header is None:
            self._parse_lines(final=True)
        if self._open:
            raise self.error('a quote (") opens in this row and is never closed. Mend the file.')
        if self._header is None and self._closest is not None:
            raise self._no_header()

    def _parse_lines(self, *, final: bool) -> None:
        lines, first = self._open, self.line
        while self._header is None and (start := self.line - first) < len(lines):
            if not (used := self._seek_header(lines[start : start + MAX_HEADER_LINES], final)):
                break
            self.line += used
        if self._header is not None:
            self._read_rows(lines[self.line - first :])
        del lines[: self.line - first]
        self._open_length = sum(map(len, lines))

    def _seek_header(self, lines: list[str], final: bool) -> int:
        """Take the first row as the header, or pass over it. Return the lines that this used."""
        line = lines[0] = lines[0].removeprefix("\ufeff")
        if self.line <= self._skip_rows or not line.strip(f'{DELIMITERS}{self._delimiters}" \r\n'):
            return 1
        if FLAW in line:
            raise self.undecodable(line)
        if "\0" in line:
            raise self.error('the text has NULs. Pass its encoding=, such as "utf-16-le".')
        if hint := re.fullmatch(r'"?sep=(.)"?[,;]*\s*', line, re.IGNORECASE):  # Excel's.
            self._delimiters = self._delimiters if self._delimiter_given else hint[1]
            return 1
        if (found := readings(lines, self._delimiters, final=final)) is None:
            return 0
        found.sort(key=lambda header: -len(header.names))
        if found and not any(found[0].names):
            return found[0].lines
        if self._columns is None:
            header = self._widest(found)
        elif (matching := self._matching(found, self._columns)) is None:
            return 1
        else:
            header = matching
        if FLAW in (text := "".join(header.names)):
            raise self.undecodable(text)
        self._lay_out(header)
        self._doubt = len(header.names) == 1 and not (self._columns or self._delimiter_given)
        return header.lines

    def _widest(self, found: list[Header]) -> Header:
        if not found:
            raise self.error(f"the header has a stray quote. {_TITLE_ADVICE}")
        if len(found) > 1 and len(found[0].names) == len(found[1].names) > 1:
            raise self.error(
                f"the header could be split at {found[0].delimiter!r} or at "
                f"{found[1].delimiter!r}. Pass delimiter=."
            )
        return found[0]

    def _matching(self, found: list[Header], columns: Mapping[str, Any]) -> Header | None:
        for header in found:
            if not (lacking := header.lacks(columns)):
                return header
            if self._closest is None or len(lacking) < len(self._closest[0]):
                self._closest = lacking, self.line, header.names[:50]
        self._closest = self._closest or (list(columns), self.line, [])
        self._titles += 1
        if self._titles > _MAX_TITLE_ROWS:
            raise self._no_header()
        return None

    def _no_header(self) -> DataError:
        assert self._closest is not None
        lacking, self.line, names = self._closest
        return self.error(
            f"no row has all the names in columns=. This one comes closest, but lacks {lacking}: "
            f"it has {names}. Correct columns=, or pass delimiter= or skip_rows=."
        )

    def _lay_out(self, header: Header) -> None:
        """Work out which cell of a row goes under which name."""
        self._header = tuple(header)
        self._dialect = {"delimiter": header.delimiter, "skipinitialspace": header.spaced}
        names = header.names
        if self._columns is None:
            # A data frame's index comes first and has no name. Other such columns are padding.
            named = [(name, i) for i, name in enumerate(names) if name or (not i and names[1])]
        else:
            named = [(name, i) for name in self._columns for i in header.positions(name)]
        for name, count in Counter([name for name, _ in named]).items():
            if count > 1:
                places = " and ".join([str(i + 1) for other, i in named if other == name])
                raise self.error(
                    f"the name {name!r} is repeated, in the columns {places}. Rename one, or "
                    "choose others with columns=. If this row is a title, pass skip_rows=."
                )
        self._names = names
        self._least_width = max(i for i, name in enumerate(names) if name) + 1
        unused = set(range(len(names))).difference([i for _, i in named])
        self._padding = [] if self._columns else sorted(unused)
        kinds = self._columns or {}
        self._fields: list[tuple[str, int, Callable[[str], Any] | None]] = [
            (name, i, self._converter(kinds.get(name, str))) for name, i in named
        ]
        self._placed = None in kinds.values()

    def _converter(self, kind: type | None) -> Callable[[str], Any] | None:
        return None if kind is str else cells.converter(kind or str, self._decimal)

    def _read_rows(self, lines: list[str]) -> None:
        """Read the rows that are complete, and advance `line` past them."""
        reader = engine().reader(lines, strict=True, **self._dialect)
        first, names, width, append = self.line, self._names, len(self._names), self.out.append
        text = "".join(lines)
        suspect = len(text) > self.limit or FLAW in text
        plain = not (self._columns or self._padding or self._doubt or suspect)
        while True:
            try:
                for row in reader:
                    if plain and len(row) == width and row[0].strip():
                        append(dict(zip(names, row)))  # noqa: B905 (the keyword is slow)
                    elif not suspect or self._decodable(lines[self.line - first : reader.line_num]):
                        self._take(row)
                    self.line = first + reader.line_num
                return
            except engine().Error as error:
                if is_unfinished(error):
                    return
                self._within_limit(lines[self.line - first : reader.line_num])
                last = first + reader.line_num - 1
                self.reject(
                    self.error(
                        f"a quoted cell goes on after its closing quote, on line {last}. "
                        'Inside quotes, a quote is written twice ("").'
                    )
                )
                self.line = last + 1

    def _within_limit(self, lines: list[str]) -> str:
        if len(text := "".join(lines)) > self.limit:
            self.overlong()
        return text

    def _decodable(self, lines: list[str]) -> bool:
        if FLAW in (text := self._within_limit(lines)):
            self.reject(self.undecodable(text))
        return FLAW not in text

    def _take(self, row: list[str]) -> None:
        if not (row and (row[0].strip() or "".join(row).strip())):
            return
        if self._doubt:
            self._doubt = False
            if len(row) > 1 or any(each in row[0] for each in self._delimiters[1:]):
                raise self.error(
                    f"this row seems to have several cells, but the header is {self._names}. "
                    f"{_TITLE_ADVICE} If there is one column, pass delimiter=."
                )
        if (len(row) != len(self._names) or self._padding) and (problem := self._misfit(row)):
            self.reject(self.error(problem))
            return
        record: dict[str, Any] = {}
        missing = self._na_values
        try:
            for name, i, convert in self._fields:
                if convert is None:
                    record[name] = row[i]
                else:
                    cell = row[i].strip()
                    record[name] = None if cell in missing else convert(cell)
        except (ValueError, KeyError):
            kind: Any = (self._columns or {})[name]
            why = cells.complaint(cell, kind, self._decimal)
            self.reject(cells.unconvertible(self.path, self.line, name, cell, why))
        else:
            self.out.append((record, self.path, self.line) if self._placed else record)

    def _misfit(self, row: list[str]) -> str | None:
        """What is wrong with the shape of `row`, if anything."""
        width = len(self._names)
        if not self._least_width <= len(row) <= width:
            where = f"{self._names[len(row)]!r} has none" if len(row) < width else "it has too many"
            return (
                f"the row has {len(row)} cells for the header's {width} columns, so {where}. Quote "
                f"any cell that has a {self._dialect['delimiter']!r}, or pass the right "
                f"delimiter=. {_TITLE_ADVICE} To skip such rows, add ignore_errors()."
            )
        for i in self._padding:
            if i < len(row) and row[i].strip():
                return f"column {i + 1} has content, but no name in the header. {_TITLE_ADVICE}"
        return None
