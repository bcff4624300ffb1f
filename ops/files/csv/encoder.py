"""Writes CSV.

The standard library's writer is not used, since it quotes too little for a file to read back: not
a delimiter other than its own, outer spaces or a BOM, nor empty text as distinct from `None`.
"""

import datetime
import enum
import os
import re
import uuid
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, BinaryIO

import numpy as np

from ops.elements.foreign import as_numeric
from ops.errors import CheckpointError, DataError
from ops.files.csv.dialect import DELIMITERS
from ops.files.csv.doubts import swallows_rows
from ops.files.csv.options import excerpt, excerpts, is_tsv
from ops.files.csv.parser import CsvRows
from ops.files.encoders import ByteEncoder
from ops.files.parser import MAX_RECORD_BYTES
from ops.files.records import as_record, is_missing_in_pandas

_FORMULA_STARTS = frozenset("=+-@\t\r\n\uff1d\uff0b\uff0d\uff20")
"""What a spreadsheet takes for the start of a formula, by OWASP's list, with the wide forms."""
_SIGNED_NUMBER = re.compile(r"[-+][.,]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?%?")
_PLAIN_NAME = re.compile(r"[^\W\d][\w .()/%-]*")
"""Any other name is quoted, so that no reader takes it for data, a comment or another format."""


class CsvEncoder(ByteEncoder):
    """Writes the header and rows of each file. It carries the names of the columns."""

    def __init__(
        self, columns: list[str] | None, delimiter: str, escape_formulas: bool, packing: str | None
    ) -> None:
        super().__init__(self._lines, packing)
        self._columns = columns
        """The columns that the user chose, or `None` for those of the first row."""
        self._delimiter = delimiter
        self._escapes = _FORMULA_STARTS if escape_formulas else frozenset()
        self._special = rf'"\r\n\0\ufeff{re.escape(DELIMITERS + delimiter)}'
        self._needs_quotes = re.compile(f"[{self._special}]").search
        self._header: bytes | None = None
        self._has_header = False
        """Whether the header has been encoded for the present file."""
        self._text_column: int | None = None
        """Where an empty row gets its quotes. Among numbers, they would make Polars infer text."""
        self._formats: dict[type, Callable[[Any], str]] = {
            str: self._text,
            type(None): lambda _: "",
        }
        if delimiter in DELIMITERS:  # No number can hold it.
            self._formats |= {int: repr, bool: repr, float: _float}

    def start(self, file: BinaryIO, path: str) -> None:
        if self._columns and self.carried and self._columns != list(self.carried):
            raise CheckpointError(
                f"the files that are already written have the columns {excerpts(self.carried)}, "
                f"not columns={excerpts(self._columns)}. Pass those, or delete the checkpoint to "
                "write all files anew."
            )
        super().start(file, path)
        self._path = path
        self._has_header, self._text_column = False, None

    def end(self) -> None:
        if self._columns and not self._has_header:
            self.write([self._lines([])])
        super().end()

    def use_columns(self, names: list[str]) -> bytes:
        """Settle the columns, and return their header. Raises if it would not read back."""
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"the name of a column must be a str, not {name!r:.60}")
        if len(names) == 1:  # Text with spaces or the like might pass for a table.
            self._needs_quotes = re.compile(rf"[{self._special}]|[^\w.+/@-]").search
        written = list(map(self._escaped, names))
        cells = [self._quoted(n) if _PLAIN_NAME.fullmatch(n) else _in_quotes(n) for n in written]
        line = self._delimiter.join(cells) + "\n"
        if (lost := self._lost_names(line, written)) is not None:
            raise ValueError(
                f"the names {excerpts(lost)} would not read back from a header. A name has no "
                "white space at its ends, is unlike the others, and is empty only as the first of "
                "several. Rename the columns with map()."
            )
        self.carried, self._known = names, frozenset(names)
        self._header = line.encode()
        return self._header

    def _lost_names(self, line: str, names: list[str]) -> list[str] | None:
        """The names that our own reader would not find in this header, if there are any."""
        options = {"delimiter": self._delimiter, "header": True, "warn": id}
        reader = CsvRows("", "utf-8", MAX_RECORD_BYTES, **options)
        try:
            reader.feed(f"{line}{self._delimiter.join('x' * len(names))}\n".encode())
            reader.finish()
        except (DataError, UnicodeError):
            return names
        found = reader.out[0] if reader.out and not reader.rejected else {}
        return None if list(found) == names else [n for n in names if n not in found] or names

    def _lines(self, elements: list[Any]) -> bytes:
        rows = [row if type(row) is dict and row else as_record(row) for row in elements]
        if (header := self._header) is None:
            header = self.use_columns(list(self._columns or self.carried or rows[0]))
            if self._delimiter == "," and is_tsv(self._path) and len(self.carried) > 1:
                self.warn(f"{self._path} gets commas. For a TSV file, pass delimiter='\\t'.")
        try:
            data = "".join(map(self._line, rows)).encode()
        except UnicodeEncodeError:
            raise self._surrogate_error(rows) from None
        had_header, self._has_header = self._has_header, True
        return data if had_header else header + data

    def _line(self, row: Mapping[Any, Any]) -> str:
        if row.keys() != self._known:
            self._check_keys(row)
        formats, other, cells = self._formats, self._other, []
        for name in self.carried:
            value = row.get(name)
            try:
                cells.append(formats.get(type(value), other)(value))
            except (TypeError, ValueError) as error:
                raise TypeError(f"cannot write the column {excerpt(name)}: {error}") from None
        if not any(cells):  # Readers skip a row of bare delimiters.
            cells[self._text_column or 0] = '""'
        elif self._text_column is None:
            texts = (i for i, name in enumerate(self.carried) if isinstance(row.get(name), str))
            self._text_column = next(texts, 0)
        line = self._delimiter.join(cells)
        if self._delimiter == "\t" and '"' in line and swallows_rows(line, len(cells)):
            # With all cells quoted, the quotes cannot be taken for stray ones.
            line = "\t".join([cell if cell.startswith('"') else f'"{cell}"' for cell in cells])
        return line + "\n"

    def _check_keys(self, row: Mapping[Any, Any]) -> None:
        unknown = [str(key) for key in row if key not in self._known]
        if self._columns is None and unknown:
            raise ValueError(
                f"a row has {excerpts(unknown)}, but the header has the names of the first row, "
                f"{excerpts(self.carried)}. List all that are to be written in columns=."
            )
        if len(unknown) == len(row):
            raise ValueError(
                f"a row has {excerpts(unknown)}, and none of columns={excerpts(self.carried)}."
            )

    def _surrogate_error(self, rows: list[Mapping[Any, Any]]) -> ValueError:
        cells = ((name, self._other(row.get(name))) for row in rows for name in self.carried)
        name, cell = next(each for each in cells if re.search("[\ud800-\udfff]", each[1]))
        return ValueError(
            f"cannot write the column {excerpt(name)}: {excerpt(cell)} has a lone surrogate, which "
            'UTF-8 cannot hold. Mend it with map(), as by text.encode(errors="replace").decode().'
        )

    def _text(self, text: str) -> str:
        return self._quoted(self._escaped(text) if text[:1] in self._escapes else text)

    def _escaped(self, text: str) -> str:
        # Text such as "-5" is what `from_csv` gives for a number, and a spreadsheet runs nothing.
        is_formula = text[:1] in self._escapes and not _SIGNED_NUMBER.fullmatch(text)
        return f"'{text}" if is_formula else text

    def _quoted(self, text: str) -> str:
        if not text or text[0] == "#" or self._needs_quotes(text) or text != text.strip():
            return _in_quotes(text)
        return text

    def _other(self, value: Any) -> str:
        """The cell for a value of any type."""
        if isinstance(value, enum.Enum):
            return self._other(value.value)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str):
            return self._text(str.__str__(value))
        text = _spelling(value)
        return _in_quotes(text) if self._delimiter in text else text


def _in_quotes(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _float(value: float) -> str:
    return float.__repr__(value) if value == value else "NaN"


def _spelling(value: Any) -> str:
    """The text that keeps all of a value that is not text itself. A missing one has none."""
    if (array := as_numeric(value)) is not None:  # A tensor, say, which may be a single number.
        value = array[()]
    if value is None or is_missing_in_pandas(type(value)):
        return ""
    if isinstance(value, np.datetime64 | np.timedelta64) and np.isnat(value):
        return ""
    if isinstance(value, float | np.float32 | np.float16):
        # As a float64, so that it equals what was written whichever width it is read in.
        return _float(float(value))
    if isinstance(value, bool | np.bool_):
        return str(bool(value))
    if isinstance(value, datetime.timedelta | np.timedelta64):
        cure = "Convert it to a number, such as its seconds, with map() first."
    elif isinstance(value, int | np.integer):
        return str(int(value))
    elif isinstance(value, Decimal | np.longdouble | np.datetime64 | uuid.UUID):
        return str(value)
    elif isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    elif isinstance(value, bytes | bytearray | memoryview):
        cure = "Decode it with map() first, or use to_parquet."
    elif isinstance(value, np.ndarray | list | tuple | Mapping):
        cure = (
            "If the elements are batches, unbatch() them. Otherwise make text of it with map(), "
            "as json.dumps does, or use to_jsonl or to_parquet."
        )
    else:
        cure = "Convert it to text or a number with map() first."
    raise TypeError(f"a CSV cell cannot hold a {type(value).__name__}. {cure}")
