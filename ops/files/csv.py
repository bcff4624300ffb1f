"""CSV: rows as dicts, under a header.

A file is read in two phases. The first looks for the header, which may come after *titles*, the
lines of free text that exports often begin with, and finds the delimiter from it. The second gives
all complete rows to the standard library's parser, and converts their cells.
"""

import io
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ops.errors import DataError
from ops.files import cells, csv_header
from ops.files.csv_header import DELIMITERS, MAX_HEADER_LINES, Header, csv_module, is_unfinished
from ops.files.parser import too_large
from ops.files.text import BAD_BYTES, TextParser

_MAX_TITLE_ROWS = 1000
_STILL_QUOTED = re.compile(r'(?:[^"]++|"")*+')
"""Matches text that cannot close a quoted cell, since all its quotes are doubled."""
_TITLE_ADVICE = "If the header is further down, pass skip_rows=, or name the columns=."


class CsvRows(TextParser):
    """Finds the header, and then gives a dict for each row with content.

    A column whose type is `None` is left as text for the user's converter. Each row then
    comes as `(row, path, line)`, so that the converter's error can say where it was.
    """

    saved = (*TextParser.saved, "_open", "_delimiters", "_header", "_titles", "_closest", "_doubt")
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
        # The delimiters to try. A header with a single name has none, and gets the first.
        self._delimiters = delimiter or (DELIMITERS if decimal == "." else ";,\t|")
        self._decimal = decimal
        self._na_values = na_values
        self._skip_rows = skip_rows
        self._open: list[str] = []
        """The lines that have not been parsed: those of a row whose quotes are still open."""
        self._open_length = 0
        self._header: tuple[Any, ...] | None = None
        """The `Header` as a plain tuple, which a checkpoint can hold. `None` until it is found."""
        self._titles = 0
        """How many rows have been passed over because they lack some of `columns`."""
        self._closest: tuple[list[str], int, list[str]] | None = None
        """For the error if no row has all `columns`: the names that the closest row lacks, its
        line, and its cells."""
        self._doubt = False
        """Whether the header, having a single name, may really be a title. It is one if the next
        row has several cells."""

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._open_length = sum(map(len, self._open))
        if self._header is not None:
            self._use_header(Header(*self._header))

    def too_long(self) -> None:
        # Unlike a long line, this ends the file: there is no telling where the next row starts.
        raise self.error(too_large("the row, which may lack a closing quote,", self.limit))

    def parse(self, text: str) -> None:
        # Text that cannot complete the open row is only stored. Otherwise a long quoted cell
        # would be parsed again from its start for each piece.
        waiting = bool(self._open and self._header and _STILL_QUOTED.fullmatch(text))
        self._open += io.StringIO(text, newline="")
        self._open_length += len(text)
        if not waiting:
            self._parse_lines(final=False)
        if self._open_length > self.limit:
            self.too_long()

    def finish(self) -> None:
        super().finish()
        if self._header is None:
            self._parse_lines(final=True)
        if self._open:
            raise self.error('a quote (") opens in this row and is never closed. Mend the file.')
        if self._header is None and self._closest is not None:
            raise self._no_header_error()

    def _parse_lines(self, *, final: bool) -> None:
        """Parse the complete rows in `_open`, and remove their lines from it."""
        lines, first = self._open, self.line
        while self._header is None and (start := self.line - first) < len(lines):
            if not (used := self._find_header(lines[start : start + MAX_HEADER_LINES], final)):
                break
            self.line += used
        if self._header is not None:
            self._read_rows(lines[self.line - first :])
        del lines[: self.line - first]
        self._open_length = sum(map(len, lines))

    def _find_header(self, lines: list[str], final: bool) -> int:
        """Take the first row as the header, or pass over it.

        Return how many lines that used, which is 0 if the row is not complete yet.
        """
        line = lines[0] = lines[0].removeprefix("\ufeff")
        if self.line <= self._skip_rows or not line.strip(f'{DELIMITERS}{self._delimiters}" \r\n'):
            return 1
        if BAD_BYTES in line:
            raise self.undecodable(line)
        if "\0" in line:
            raise self.error('the text has NULs. Pass its encoding=, such as "utf-16-le".')
        if hint := re.fullmatch(r'"?sep=(.)"?[,;]*\s*', line, re.IGNORECASE):  # Excel writes this.
            self._delimiters = self._delimiters if self._delimiter_given else hint[1]
            return 1
        if (found := csv_header.candidate_headers(lines, self._delimiters, final=final)) is None:
            return 0
        found.sort(key=lambda header: -len(header.names))
        if found and not any(found[0].names):
            return found[0].lines
        columns = self._columns
        header = self._widest(found) if columns is None else self._matching(found, columns)
        if header is None:
            return 1
        if BAD_BYTES in (text := "".join(header.names)):
            raise self.undecodable(text)
        self._use_header(header)
        self._doubt = len(header.names) == 1 and not (self._columns or self._delimiter_given)
        return header.lines

    def _widest(self, found: list[Header]) -> Header:
        """The candidate with the most names, which must be the only such. They come sorted."""
        if not found:
            raise self.error(f"the header has a stray quote. {_TITLE_ADVICE}")
        if len(found) > 1 and len(found[0].names) == len(found[1].names) > 1:
            raise self.error(
                f"the header could be split at {found[0].delimiter!r} or at "
                f"{found[1].delimiter!r}. Pass delimiter=."
            )
        return found[0]

    def _matching(self, found: list[Header], columns: Mapping[str, Any]) -> Header | None:
        """The first candidate that has all `columns`. Without one, the row counts as a title."""
        for header in found:
            if not (lacking := header.missing(columns)):
                return header
            if self._closest is None or len(lacking) < len(self._closest[0]):
                self._closest = lacking, self.line, header.names[:50]
        self._closest = self._closest or (list(columns), self.line, [])
        self._titles += 1
        if self._titles > _MAX_TITLE_ROWS:
            raise self._no_header_error()
        return None

    def _no_header_error(self) -> DataError:
        assert self._closest is not None
        lacking, self.line, names = self._closest
        return self.error(
            f"no row has all the names in columns=. This one comes closest, but lacks {lacking}: "
            f"it has {names}. Correct columns=, or pass delimiter= or skip_rows=."
        )

    def _use_header(self, header: Header) -> None:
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
        # A row may leave out the cells under trailing columns that have no name.
        self._min_width = max(i for i, name in enumerate(names) if name) + 1
        unused = set(range(len(names))).difference([i for _, i in named])
        self._unnamed = [] if self._columns else sorted(unused)
        kinds = self._columns or {}
        self._fields = [
            (name, i, cells.converter(kinds.get(name, str), self._decimal)) for name, i in named
        ]
        self._with_location = None in kinds.values()

    def _read_rows(self, lines: list[str]) -> None:
        """Read the rows that are complete, and advance `line` past them."""
        reader = csv_module().reader(lines, strict=True, **self._dialect)
        first, names, width, append = self.line, self._names, len(self._names), self.out.append
        text = "".join(lines)
        # Rows are checked one by one only if the text as a whole shows that one may fail.
        trusted = len(text) <= self.limit and BAD_BYTES not in text
        plain = trusted and not (self._columns or self._unnamed or self._doubt)
        while True:
            try:
                for row in reader:
                    # The fast path: a full row of text that is certainly not blank.
                    if plain and len(row) == width and row[0].strip():
                        append(dict(zip(names, row)))  # noqa: B905 (the keyword is slow)
                    elif trusted or self._decodable(lines[self.line - first : reader.line_num]):
                        self._add_row(row)
                    self.line = first + reader.line_num
                return
            except csv_module().Error as error:
                if is_unfinished(error):  # The rest of this row is in a later piece.
                    return
                self._row_text(lines[self.line - first : reader.line_num])
                last = first + reader.line_num - 1
                problem = f"a quoted cell goes on after its closing quote, on line {last}."
                self.reject(self.error(f'{problem} Inside quotes, a quote is written twice ("").'))
                self.line = last + 1

    def _row_text(self, lines: list[str]) -> str:
        """The text of one row. Raises `DataError` if it is too long."""
        if len(text := "".join(lines)) > self.limit:
            self.too_long()
        return text

    def _decodable(self, lines: list[str]) -> bool:
        """Whether all the bytes of this row have decoded. If not, the row is rejected."""
        if BAD_BYTES in (text := self._row_text(lines)):
            self.reject(self.undecodable(text))
        return BAD_BYTES not in text

    def _add_row(self, row: list[str]) -> None:
        """The general path for one row: skip it if it is blank, and else check and convert it."""
        if not (row and (row[0].strip() or "".join(row).strip())):
            return
        if self._doubt:
            self._doubt = False
            if len(row) > 1 or any(each in row[0] for each in self._delimiters[1:]):
                raise self.error(
                    f"this row seems to have several cells, but the header is {self._names}. "
                    f"{_TITLE_ADVICE} If there is one column, pass delimiter=."
                )
        if (len(row) != len(self._names) or self._unnamed) and (problem := self._problem(row)):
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
            why = cells.why_invalid(cell, kind, self._decimal)
            self.reject(cells.cell_error(self.path, self.line, name, cell, why))
        else:
            self.out.append((record, self.path, self.line) if self._with_location else record)

    def _problem(self, row: list[str]) -> str | None:
        """What is wrong with the shape of `row`, if anything."""
        width = len(self._names)
        if not self._min_width <= len(row) <= width:
            where = f"{self._names[len(row)]!r} has none" if len(row) < width else "it has too many"
            return (
                f"the row has {len(row)} cells for the header's {width} columns, so {where}. Quote "
                f"any cell that has a {self._dialect['delimiter']!r}, or pass the right "
                f"delimiter=. {_TITLE_ADVICE} To skip such rows, add ignore_errors()."
            )
        for i in self._unnamed:
            if i < len(row) and row[i].strip():
                return f"column {i + 1} has content, but no name in the header. {_TITLE_ADVICE}"
        return None
