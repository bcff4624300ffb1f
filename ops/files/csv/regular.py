"""Parses regular CSV with pyarrow, in the reader's thread.

*Regular* text is that for which pyarrow is known to give what the row parser gives, without an
error. pyarrow is more lenient in many ways, so whatever is in doubt is left to the row parser.

After each call of pyarrow or numpy, the thread has to win the GIL back from a busy loop, which can
take longer than the call did. The two work side by side only if the calls are few and long. So a
stretch is large, and one regular expression checks all of it.
"""

import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ops.elements.block import Block, Column, column_of
from ops.files import blocks
from ops.files.arrow.columns import number_column, text_column
from ops.files.csv import cells
from ops.files.csv.header import Header
from ops.files.csv.options import CsvOptions
from ops.pieces import pieces

_MOST_HELD = 2**21
"""An unfinished row that is longer is passed on, for the row parser to hold."""
_CASTS = {int: (pa.int64(), b"xX"), float: (pa.float64(), b"(")}
"""With the bytes of what only pyarrow takes for such a number: `0x1F`, and `nan(1)`."""


class Stretch(NamedTuple):
    """Some of the content and, if it is whole and regular rows, their block and their lines."""

    content: bytes | memoryview
    block: Block | None = None
    lines: int = 0


class _Irregular(Exception):
    pass


class _Grammar:
    """Rows with no NUL, no CR without an LF, and no quote inside a cell's text."""

    def __init__(self, delimiter: str, quoting: bool) -> None:
        mark = rf"\x{ord(delimiter):02x}"
        cell = last = rf"[^{mark}\r\n\x00]*"
        if quoting:
            bare, opened = rf'[^"{mark}\r\n\x00]*', r'"(?:[^"\r\x00]|\r\n|"")*'
            cell, last = f'(?:{bare}|{opened}")', f'(?:{bare}|{opened}"?)'
        self._rows = rf"^(?:(?:{cell}{mark})*{cell}\r?\n)*"
        self._beginning = rf"^(?:{cell}{mark})*{last}\r?$"

    def whole_rows(self, text: memoryview) -> int:
        """How many bytes at its start are whole rows."""
        [rest] = pc.replace_substring_regex(_one_value(text, pa.large_binary()), self._rows, "")
        return len(text) - len(rest.as_buffer())

    def begins_a_row(self, text: memoryview) -> bool:
        """Whether all of it is the start of one row."""
        [found] = pc.match_substring_regex(_one_value(text, pa.large_binary()), self._beginning)
        return bool(found.as_py())


def _one_value(content: memoryview, kind: Any) -> Any:
    """An Arrow array of a large type that has just this, without a copy."""
    offsets = pa.py_buffer(np.array([0, len(content)], np.int64))
    return pa.Array.from_buffers(kind, 1, [None, offsets, pa.py_buffer(content)])


class RegularRows:
    """For the rows under one header. `positions` has the place of each column that is wanted."""

    def __init__(
        self, options: CsvOptions, header: Header, positions: dict[str, int], limit: int
    ) -> None:
        self._options, self._positions, self._limit = options, positions, limit
        self._least = self._size = min(blocks.BLOCK_BYTES // 4, limit)
        """`_size` is that of the next stretch. It grows while the text is regular, and falls back
        where it is not, so that the row parser gets little beyond the rows that need it."""
        self._grammar = _Grammar(header.delimiter, options.quoting)
        self.header = header
        self._missing = pa.array(sorted(options.na_values), pa.string())
        names = list(map(str, range(len(header.names))))
        self._reading = pa.csv.ReadOptions(use_threads=False, column_names=names)
        # A stretch is parsed as one block, so pyarrow need not look for line ends inside cells.
        self._parsing = pa.csv.ParseOptions(
            delimiter=header.delimiter,
            quote_char='"' if options.quoting else False,
        )
        self._converting = pa.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=[names[i] for i in positions.values()],
        )

    @staticmethod
    def can_read(header: Header) -> bool:
        """Whether pyarrow has this dialect."""
        mark = header.delimiter
        return len(mark) == 1 and mark.isascii() and mark not in " \0" and not header.spaced

    def stretches(self, parts: Iterator[bytes]) -> Iterator[Stretch]:
        """Cut content that starts with a row into stretches, and parse those that are regular."""
        rest = b""
        try:
            for part in parts:
                # Unlike `+`, `join` lets go of the GIL while it copies much.
                content, start, rest = b"".join([rest, part]), 0, b""
                while (stretch := self._stretch_at(content, start)) is not None:
                    start += len(stretch.content)
                    yield stretch
                rest = content[start:]
                if not start:
                    yield Stretch(b"")  # The reader can be stopped only between two stretches.
        except Exception:
            yield Stretch(rest)
            raise
        yield Stretch(rest)

    def _stretch_at(self, content: bytes, start: int) -> Stretch | None:
        """The one that begins at `start`, or `None` if that is to wait for more content."""
        if content.find(b"\n", start) < 0 and len(content) - start < _MOST_HELD:
            return None
        view, grammar = memoryview(content), self._grammar  # A copy would hold the GIL.
        text = view[start : start + self._size]
        if not (end := grammar.whole_rows(text)) and grammar.begins_a_row(text):
            text = view[start:]  # The row may only be longer than a stretch.
            if not (end := grammar.whole_rows(text)) and grammar.begins_a_row(text):
                return None if len(text) < _MOST_HELD else Stretch(text)
        stop = start + end
        if end and self._is_plain(content, start, stop) and (parsed := self._parse(text[:end])):
            self._size = min(2 * self._size, 2 * _MOST_HELD, self._limit)
            return parsed
        if self._size > self._least:
            self._size = self._least
            return self._stretch_at(content, start)
        if not end:  # The last line end is a guess at where a row starts. It is checked later.
            stop = content.rfind(b"\n", start, start + len(text)) + 1 or start + len(text)
        return Stretch(view[start:stop])

    def _is_plain(self, content: bytes, start: int, stop: int) -> bool:
        """Whether that part is valid UTF-8 within the limit, with no comment and no BOM first."""
        comment = self._options.comment
        if stop - start > self._limit or content.startswith(codecs.BOM_UTF8, start):
            return False
        if comment is not None and content.find(comment.encode(errors="replace"), start, stop) >= 0:
            return False
        try:
            _one_value(memoryview(content)[start:stop], pa.large_string()).validate(full=True)
        except pa.ArrowInvalid:
            return False
        return True

    def _parse(self, content: memoryview) -> Stretch | None:
        lines = int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))
        try:
            self._reading.block_size = len(content) + 1
            options = self._reading, self._parsing, self._converting
            table = pa.csv.read_csv(pa.BufferReader(pa.py_buffer(content)), *options)
            # The row parser looks twice at a TSV's cell of several lines.
            if not len(table) or (self.header.delimiter == "\t" and len(table) != lines):
                return None
            [batch] = table.combine_chunks().to_batches()
            return Stretch(content, self._block(batch.columns), lines)
        except (pa.ArrowInvalid, _Irregular):
            return None

    def _block(self, texts: list[Any]) -> Block:
        types, columns = self._options.columns or {}, dict[str, Column]()
        # The rows that may have no content. The row parser would skip some of those.
        blank = np.ones(len(texts[0]), bool)
        for name, text in zip(self._positions, texts, strict=True):
            if (wanted := types.get(name, str)) is str:
                columns[name] = text_column(text)
            else:
                _, [_, *missing] = columns[name] = self._converted(text, wanted)
                blank &= missing[0] if missing else True
        for text in texts:
            if not len(rows := np.flatnonzero(blank)):
                break
            visible = pc.match_substring_regex(text.take(rows), r"[!-~\pL\pN]")
            blank[rows] = ~visible.to_numpy(zero_copy_only=False)
        if blank.any():
            raise _Irregular
        return Block.of_columns(columns)

    def _converted(self, text: Any, wanted: Any) -> Column:
        if wanted in _CASTS and (numbers := self._cast(text, *_CASTS[wanted])) is not None:
            return number_column(numbers)
        # Any other cell is converted as the row parser does it, but each distinct one only once.
        convert, missing = cells.converter(wanted, self._options), self._options.na_values
        assert convert is not None
        encoded, values = text.dictionary_encode(), []
        try:
            for part in pieces(len(encoded.dictionary), 128):
                stripped = map(str.strip, encoded.dictionary[part].to_pylist())
                values += [None if cell in missing else convert(cell) for cell in stripped]
        except (ValueError, KeyError):
            raise _Irregular from None
        kind, arrays = column_of(values, cells.KINDS[wanted])
        indices = encoded.indices.to_numpy()
        return kind, [array.take(indices) for array in arrays]

    def _cast(self, text: Any, target: Any, suspect: bytes) -> Any:
        """The numbers, or `None` unless each cell is missing or plainly written."""
        if self._options.decimal != ".":
            suspect += b"."
        _, offsets, content = text.buffers()
        cells_text = content.to_pybytes()
        if any(map(cells_text.__contains__, suspect)):
            return None
        # To look for one byte is many times quicker than to look for several.
        words = [each.encode() for each in self._options.na_values if each]
        if any(word[0] in cells_text and word in cells_text for word in words):
            present = ~pc.is_in(text, self._missing).to_numpy(zero_copy_only=False)
        else:  # Only empty cells can be missing, which is quicker to see.
            lengths = np.diff(np.frombuffer(offsets, np.int32, len(text) + 1))
            present = lengths >= ("" in self._options.na_values)
        if not present.all():
            validity = pa.py_buffer(np.packbits(present, bitorder="little"))
            text = pa.Array.from_buffers(text.type, len(text), [validity, offsets, content])
        if self._options.decimal != ".":
            text = pc.replace_substring(text, self._options.decimal, ".")
        try:
            return text.cast(target)
        except pa.ArrowInvalid:
            return None
