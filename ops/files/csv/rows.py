"""Reads the rows of a CSV file, once its header is known."""

import io
from collections.abc import Iterator
from typing import Any

from ops.files.csv import cells
from ops.files.csv.dialect import (
    DELIMITERS,
    WHITE_SPACE,
    csv_module,
    dialect,
    is_unfinished,
    line_count,
    line_end,
)
from ops.files.csv.doubts import Table, TableWatch, swallows_rows
from ops.files.csv.header import Header
from ops.files.csv.options import QUOTE_ADVICE, TITLE_ADVICE, CsvOptions, excerpt
from ops.files.parser import data_error, too_large
from ops.files.text import BAD_BYTES, TextParser

_BULK = 2**16
"""The longest text that goes to the standard library's parser, which needs many times its size."""
_MAX_PADDING = 1000
"""How many empty cells a row may have beyond the header's. Further cells are not even built."""


class RowReader:
    """Gives `file` a dict or an error for each row with content, and advances its `line`.

    If a column is left as text for the user's converter, each row comes as `(row, path, line)`,
    so that the converter's error can say where it was.
    """

    def __init__(self, file: TextParser, options: CsvOptions, header: Header, doubt: bool) -> None:
        self.open: list[str] = []
        """The text of a row whose quotes are still open, in the parts in which it came."""
        self._open_length = 0
        self._file = file
        self._options = options
        self._names = header.names
        self._least = header.width()
        self._dialect = dialect(header.delimiter, spaced=header.spaced, quoting=options.quoting)
        self.watch: TableWatch | None = None
        if doubt:  # A row with the file's own delimiter fails anyway.
            self.watch = TableWatch(DELIMITERS.replace(header.delimiter, ""), options.quoting)
        try:
            self.positions = positions = header.positions(options.columns)
        except ValueError as error:
            raise data_error(file.path, str(error), file.line - header.lines) from None
        kinds = options.columns or {}
        self._unnamed = [] if kinds else sorted({*range(len(header.names))} - {*positions.values()})
        converters = {kind: cells.converter(kind, options) for kind in {str, *kinds.values()}}
        self._fields = [
            (name, i, converters[kinds.get(name, str)]) for name, i in positions.items()
        ]
        self._with_location = None in kinds.values()
        self._checks_quotes = header.delimiter == "\t" and options.quoting

    @property
    def is_unwatched(self) -> bool:
        """Whether a full row needs no check beyond the conversion of its cells."""
        return not (self.watch or self._unnamed)

    def read(self, text: str) -> None:
        """Take whole lines."""
        start = 0
        while start < len(text):
            if self.open or not self._dialect.standard or len(text) - start > _BULK:
                start = self._read_one(text, start)
            else:
                self._read_many(text[start:])
                return

    def finish(self) -> None:
        if self.open:
            problem = 'a quote (") opens in this row and is never closed. Mend the file.'
            raise self._file.error(f"{problem} {QUOTE_ADVICE}")
        if self.watch:
            self._refuse(self.watch.end(self._file.line))

    def hold(self, text: str) -> None:
        """Keep a part of a row whose quotes are still open."""
        self.open.append(text)
        self._open_length += len(text)
        self.check_length(self._open_length)

    def check_length(self, length: int) -> None:
        # Unlike a long line, this ends the file: there is no telling where the next row starts.
        if length > self._file.limit:
            if not self._options.quoting:
                raise self._file.error(too_large("the row", self._file.limit))
            problem = too_large("the row, which may lack a closing quote,", self._file.limit)
            raise self._file.error(f"{problem} {QUOTE_ADVICE}")

    def _read_one(self, text: str, start: int) -> int:
        """Read the row at `start`, or the rest of the open one. Return where it ends."""
        comment = self._options.comment
        if comment is not None and not self.open and text.startswith(comment, start):
            after = line_end(text, start)
            self.check_length(after - start)
            self._file.line += 1
            return after
        if (end := self._dialect.row_end(text, start, inside_quotes=bool(self.open))) is None:
            self.hold(text[start:])
            return len(text)
        self.check_length(self._open_length + end - start)
        row = "".join([*self.open, text[start:end]])
        self.open, self._open_length = [], 0
        self._add(row, None)
        self._file.line += line_count(row)
        return end

    def _read_many(self, text: str) -> None:
        """Read all complete rows with the standard library's parser, and hold the rest."""
        file, comment = self._file, self._options.comment
        lines = list(io.StringIO(text, newline=""))
        first, names, width, append = file.line, self._names, len(self._names), file.out.append
        has_comment = comment is not None and comment in text
        reader = self._dialect.reader(self._blank_comments(lines) if has_comment else lines)
        # Rows are checked one by one only if the text as a whole shows that one may fail.
        trusted = len(text) <= file.limit and BAD_BYTES not in text
        watch = self.watch if self.watch and self.watch.may_react(text) else None
        suspect = self._checks_quotes and '"' in text
        quick = trusted and not self._unnamed
        plain, convert = self._options.columns is None, self._convert
        while True:
            try:
                for row in reader:
                    end = first + reader.line_num
                    # The fast path: a full row that is certainly not blank, and needs no check.
                    if (
                        quick
                        and len(row) == width
                        and row[0].strip()
                        and not (suspect and end - file.line > 1 and "\t" in "".join(row))
                        and not (watch and watch.may_react(row[0]))
                    ):
                        if plain:
                            append(dict(zip(names, row)))  # noqa: B905 (the keyword is slow)
                        else:
                            convert(row)
                    elif trusted and end - file.line == 1 and not watch and self._is_regular(row):
                        convert(row)
                    else:
                        self._add("".join(lines[file.line - first : end - first]), row)
                    file.line = end
                return
            except csv_module().Error as error:
                rest = "".join(lines[file.line - first : reader.line_num])
                if is_unfinished(error):  # The rest of this row is in a later piece.
                    self.hold(rest)
                    return
                self._add(rest, None)
                file.line = first + reader.line_num

    def _is_regular(self, row: list[str]) -> bool:
        """Whether `_add` would only convert this row, which may end in empty cells."""
        least = self._least
        return (
            least <= len(row) <= least + _MAX_PADDING
            and bool(row[0].strip())
            and not any(row[least:])
            and not (self._unnamed and self._unnamed[0] < least)
        )

    def _blank_comments(self, lines: list[str]) -> Iterator[str]:
        """The lines, with a blank one for each comment. Only where a row starts can one begin."""
        file, comment = self._file, self._options.comment or ""
        for number, line in enumerate(lines, file.line):
            yield "\n" if number == file.line and line.startswith(comment) else line

    def _add(self, text: str, row: list[str] | None) -> None:
        """The general path for one row: skip it if it is blank, and else check and convert it.

        `row` has its cells, if they are known yet.
        """
        file, width = self._file, len(self._names)
        self.check_length(len(text))
        if row == []:
            return
        if BAD_BYTES in text:
            file.reject(file.undecodable(text))
            return
        most = width + _MAX_PADDING + 1
        row = self._dialect.split(text, most) if row is None else row[:most]
        if row is not None and not (row[0].strip() or "".join(row).strip()):
            # Bare delimiters are padding, but quotes show that someone meant an empty cell.
            if len(row) < self._least or ('"' not in text and len(row) < most):
                return
            if not text.replace(self._dialect.delimiter, "").strip():
                return
        if self.watch:
            self._refuse(self.watch.see(text, file.line))
        if row is None:
            last = file.line + line_count(text) - 1
            problem = f"a quoted cell goes on after its closing quote, on line {last}."
            advice = f'Inside quotes, a quote is written twice (""). {QUOTE_ADVICE}'
            file.reject(file.error(f"{problem} {advice}"))
            return
        if self._dialect.delimiter == " " and len(row) > width == len(row) - row.count(""):
            row = list(filter(None, row))  # The row is aligned, though the header was not.
        if wrong := self._wrong_shape(text, row) or self._stray_quotes(text):
            file.reject(file.error(wrong))
        else:
            self._convert(row)

    def _convert(self, row: list[str]) -> None:
        file, missing = self._file, self._options.na_values
        record: dict[str, Any] = {}
        try:
            for name, i, convert in self._fields:
                if convert is None:
                    record[name] = row[i]
                else:
                    cell = row[i].strip()
                    record[name] = None if cell in missing else convert(cell)
        except (ValueError, KeyError):
            kind: Any = (self._options.columns or {})[name]
            why = cells.why_invalid(cell, kind, self._options)
            file.reject(cells.cell_error(file.path, file.line, name, cell, why))
        else:
            file.out.append((record, file.path, file.line) if self._with_location else record)

    def _wrong_shape(self, text: str, row: list[str]) -> str | None:
        """What is wrong with the number of cells, if anything. Empty ones at the end are fine."""
        width, has_header = len(self._names), self._options.header is not False
        by_position = "To read by position, pass header=False and skip_rows=."
        if len(row) < self._least:
            count, where = str(len(row)), f"{excerpt(self._names[len(row)])} has none"
        elif len(row) > width + _MAX_PADDING:
            count, where = f"over {width + _MAX_PADDING}", "it has too many"
        elif "".join(row[width:]).strip():
            count, where = str(len(row)), "it has too many"
        else:
            for i in self._unnamed:
                if i < len(row) and row[i].strip():
                    problem = f"column {i + 1} has content, but no name in the header."
                    return f"{problem} {TITLE_ADVICE} {by_position}"
            return None
        delimiter = self._dialect.delimiter
        advice = [
            f"the row has {count} cells for the {'header' if has_header else 'file'}'s {width} "
            f"columns, so {where}. Quote any cell that has "
            f"{'a space' if delimiter == WHITE_SPACE else f'a {delimiter!r}'}, or pass the right "
            "delimiter=."
        ]
        if self._options.quoting and '"' in text:
            advice.append(QUOTE_ADVICE)
        if has_header:
            advice += [TITLE_ADVICE, by_position] if len(row) > width else [TITLE_ADVICE]
        else:
            advice.append("To pass over titles, use skip_rows= or comment=.")
        return " ".join([*advice, "To skip such rows, add ignore_errors()."])

    def _stray_quotes(self, text: str) -> str | None:
        """The problem with a row that is valid, but is more likely several rows."""
        if not (self._checks_quotes and swallows_rows(text, len(self._names))):
            return None
        problem = (
            f"quotes join {line_count(text)} lines that each look like a whole row. {QUOTE_ADVICE}"
        )
        if self._options.delimiter is None:
            return f"{problem} If they are meant, pass delimiter='\\t'."
        # Only a warning, and the same for each row: such a file may be valid, and must be readable.
        self._options.warn(
            f"{self._file.path}: quotes join lines that each look like a whole row. {QUOTE_ADVICE}"
        )
        return None

    def _refuse(self, table: Table | None) -> None:
        if table is not None:
            problem = table.problem(self._options.header is not False)
            raise data_error(self._file.path, problem, table.line)
