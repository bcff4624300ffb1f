"""Parses regular CSV with pyarrow, in the reader's thread.

*Regular* text is that for which pyarrow is known to give what the row parser gives, without an
error. pyarrow is more lenient in many ways, so whatever is in doubt is left to the row parser.
"""

import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ops.elements.arrays import Array
from ops.elements.block import Block, Column, column_of
from ops.files.arrow.columns import number_column, text_column
from ops.files.csv import cells
from ops.files.csv.header import Header
from ops.files.csv.options import CsvOptions
from ops.pieces import pieces

_QUOTE, _CR, _LF = b'"\r\n'
_MOST_HELD = 2**21
"""An unfinished row that is longer is passed on, for the row parser to hold."""
_CASTS = {int: (pa.int64(), b"xX"), float: (pa.float64(), b"(")}
"""With the bytes of what only pyarrow takes for such a number: `0x1F`, and `nan(1)`."""


class Stretch(NamedTuple):
    """Some of the content and, if it is whole and regular rows, their block and their lines."""

    content: bytes
    block: Block | None = None
    lines: int = 0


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
        self._scratch = np.empty(0, np.uint8)
        self._borders = np.zeros(256, bool)
        """Which bytes may stand on the outer side of a quote."""
        self._borders[[ord(header.delimiter), _QUOTE, _CR, _LF]] = True

    @staticmethod
    def can_read(header: Header) -> bool:
        """Whether pyarrow has this dialect."""
        mark = header.delimiter
        return len(mark) == 1 and mark.isascii() and mark not in " \0" and not header.spaced

    def stretches(self, blocks: Iterator[bytes]) -> Iterator[Stretch]:
        """Cut content that starts with a row into stretches, and parse those that are regular."""
        held = b""
        try:
            for block in blocks:
                content, held = held + block, b""
                if (whole := self._whole_rows(content)) is None:
                    # The last line end is a guess at where a row starts. It is checked later.
                    end, lines = content.rfind(b"\n") + 1 or len(content), 0
                else:
                    end, lines = (
                        whole if whole[0] or len(content) < _MOST_HELD else (len(content), 0)
                    )
                content, held = content[:end], content[end:]
                may_be_regular = lines and self._is_plain(content)
                yield self._parse(content, lines) if may_be_regular else Stretch(content)
        except Exception:
            yield Stretch(held)
            raise
        yield Stretch(held)

    def _is_plain(self, content: bytes) -> bool:
        """Whether it is valid UTF-8 within the limit, with no comment and no BOM at its start."""
        comment = self._options.comment
        if len(content) > self._limit or content.startswith(codecs.BOM_UTF8):
            return False
        if comment is not None and comment.encode(errors="replace") in content:
            return False
        offsets = pa.py_buffer(np.array([0, len(content)], np.int64))
        try:
            pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(content)).validate(full=True)
        except pa.ArrowInvalid:
            return False
        return True

    def _whole_rows(self, content: bytes) -> tuple[int, int] | None:
        """Where the last whole row ends, and how many lines come before.

        `None` if there is a NUL, a CR without an LF, or a quote inside a cell's text.
        """
        codes = np.frombuffer(content, np.uint8)
        places = self._places_of_marks(codes)
        marks = codes[places]
        after_crs = places[marks == _CR] + 1
        quotes = places[(marks == _QUOTE) & self._options.quoting]
        outside = np.concatenate([quotes[0::2] - 1, quotes[1::2] + 1])
        if not (
            marks.all()
            and (codes[after_crs[after_crs < len(codes)]] == _LF).all()
            and self._borders[codes[outside[(outside >= 0) & (outside < len(codes))]]].all()
        ):
            return None
        line_ends = places[marks == _LF]
        lines = len(line_ends)
        while lines and (before := np.searchsorted(quotes, line_ends[lines - 1])) % 2:
            lines = int(np.searchsorted(line_ends, quotes[before - 1]))  # That was inside a cell.
        return int(line_ends[lines - 1]) + 1 if lines else 0, lines

    def _places_of_marks(self, codes: Array) -> Array:
        """Those of the quotes, the NULs and the line ends, and of a few other rare bytes."""
        if len(self._scratch) < len(codes):  # New memory for each block would cost page faults.
            self._scratch = np.empty(2 * len(codes), np.uint8)
        # With this bit flipped, a quote is 32, and so below a space. One comparison then finds all.
        flipped = np.bitwise_xor(codes, 2, out=self._scratch[: len(codes)])
        return np.flatnonzero(np.less_equal(flipped, 32, out=flipped.view(bool)))

    def _parse(self, content: bytes, lines: int) -> Stretch:
        try:
            self._reading.block_size = len(content) + 1
            options = self._reading, self._parsing, self._converting
            table = pa.csv.read_csv(pa.BufferReader(content), *options)
            # The row parser looks twice at a TSV's cell of several lines.
            if not len(table) or (self.header.delimiter == "\t" and len(table) != lines):
                return Stretch(content)
            [batch] = table.combine_chunks().to_batches()
            return Stretch(content, self._block(batch.columns), lines)
        except (pa.ArrowInvalid, _Irregular):
            return Stretch(content)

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
        _, offsets, content = text.buffers()
        cells_text = content.to_pybytes()
        if any(map(cells_text.__contains__, suspect)):
            return None
        if any(each and each.encode() in cells_text for each in self._options.na_values):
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
