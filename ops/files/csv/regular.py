"""Parses regular CSV with pyarrow, in the reader's thread.

*Regular* text is that for which pyarrow is known to give what the row parser gives, without an
error. pyarrow is more lenient in many ways, so whatever is in doubt is left to the row parser.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ops.elements.block import Block, Column, column_of
from ops.files.arrow.columns import number_column
from ops.files.csv import cells
from ops.files.csv.header import Header
from ops.files.csv.options import CsvOptions
from ops.pieces import pieces

_QUOTE, _CR, _LF = b'"\r\n'
_MOST_HELD = 2**21
"""An unfinished row that is longer is passed on, for the row parser to hold."""
_CASTS = {int: (pa.int64(), b"xX"), float: (pa.float64(), b"(")}
"""With the bytes of what only pyarrow takes for such a number: `0x1F`, and `nan(1)`."""


class _Irregular(Exception):
    pass


class RegularRows:
    """For the rows under one header. `positions` has the place of each column that is wanted."""

    def __init__(
        self, options: CsvOptions, header: Header, positions: dict[str, int], limit: int
    ) -> None:
        self._options, self._positions, self._limit = options, positions, limit
        self.header = header
        self._missing = pa.array(sorted(options.na_values), pa.string())
        names = list(map(str, range(len(header.names))))
        self._reading = pa.csv.ReadOptions(use_threads=False, column_names=names)
        self._parsing = pa.csv.ParseOptions(
            delimiter=header.delimiter,
            quote_char='"' if options.quoting else False,
            newlines_in_values=True,
        )
        self._converting = pa.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=[names[i] for i in positions.values()],
        )
        self._borders = np.zeros(256, bool)
        """Which bytes may stand on the outer side of a quote."""
        self._borders[[ord(header.delimiter), _QUOTE, _CR, _LF]] = True

    @staticmethod
    def can_read(header: Header) -> bool:
        """Whether pyarrow has this dialect."""
        mark = header.delimiter
        return len(mark) == 1 and mark.isascii() and mark not in " \0" and not header.spaced

    def stretches(self, blocks: Iterator[bytes]) -> Iterator[tuple[bytes, Block | None]]:
        """Cut content that starts with a row into stretches, each with its block if it has one."""
        held = b""
        try:
            for block in blocks:
                content, held = held + block, b""
                if (end := self._end_of_rows(content)) is None:
                    # The last line end is a guess at where a row starts. It is checked later.
                    end, parsed = content.rfind(b"\n") + 1 or len(content), None
                else:
                    parsed = self._parse(content[:end]) if end else None
                    end = end if end or len(content) < _MOST_HELD else len(content)
                held = content[end:]
                yield content[:end], parsed
        except Exception:
            yield held, None
            raise
        yield held, None

    def _end_of_rows(self, content: bytes) -> int | None:
        """Where the last whole row ends. `None` if a quote or a CR stands where it should not."""
        codes = np.frombuffer(content, np.uint8)
        if (codes[np.flatnonzero(codes[:-1] == _CR) + 1] != _LF).any():
            return None
        quotes = np.flatnonzero(codes == _QUOTE) if self._options.quoting else np.empty(0, np.intp)
        outside = np.concatenate([quotes[0::2] - 1, quotes[1::2] + 1])
        if not self._borders[codes[outside[(outside >= 0) & (outside < len(codes))]]].all():
            return None
        end = content.rfind(b"\n") + 1
        while (before := np.searchsorted(quotes, end)) % 2:  # That line end is inside a cell.
            end = content.rfind(b"\n", 0, quotes[before - 1]) + 1
        return end

    def _parse(self, content: bytes) -> Block | None:
        comment = self._options.comment
        if len(content) > self._limit or content.startswith("\ufeff".encode()) or 0 in content:
            return None
        if comment is not None and comment.encode(errors="replace") in content:
            return None
        try:
            pa.array([content], pa.binary()).view(pa.string()).validate(full=True)
            self._reading.block_size = len(content) + 1
            options = self._reading, self._parsing, self._converting
            table = pa.csv.read_csv(pa.BufferReader(content), *options)
            # The row parser looks twice at a TSV's cell of several lines.
            is_tsv = self.header.delimiter == "\t"
            if not len(table) or (is_tsv and len(table) != content.count(b"\n")):
                return None
            return self._block([column.combine_chunks() for column in table.columns])
        except (pa.ArrowInvalid, _Irregular):
            return None

    def _block(self, texts: list[Any]) -> Block:
        types, columns = self._options.columns or {}, dict[str, Column]()
        # The rows that may have no content. The row parser would skip some of those.
        blank = np.ones(len(texts[0]), bool)
        for name, text in zip(self._positions, texts, strict=True):
            if (wanted := types.get(name, str)) is str:
                columns[name] = "atom", [text.to_numpy(zero_copy_only=False)]
            else:
                _, [_, *missing] = columns[name] = self._converted(text, wanted)
                blank &= missing[0] if missing else True
        for text in texts:
            if len(rows := np.flatnonzero(blank)):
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
        return kind, [array.take(encoded.indices.to_numpy()) for array in arrays]

    def _cast(self, text: Any, target: Any, suspect: bytes) -> Any:
        """The numbers, or `None` unless each cell is missing or plainly written."""
        if self._options.decimal != ".":
            suspect += b"."
        if any(map(text.buffers()[2].to_pybytes().__contains__, suspect)):
            return None
        if (missing := pc.is_in(text, self._missing)).true_count:
            # Only the bits that say which cells are present are new.
            present = pc.invert(missing).buffers()[1]
            text = pa.Array.from_buffers(text.type, len(text), [present, *text.buffers()[1:]])
        if self._options.decimal != ".":
            text = pc.replace_substring(text, self._options.decimal, ".")
        try:
            return text.cast(target)
        except pa.ArrowInvalid:
            return None
