"""Reads CSV as blocks of columns.

Where pyarrow is installed, the reader's thread cuts the content into stretches of whole rows, and
parses each that is regular. That is only an offer. The row parser, on the loop, takes it if it is
then at the start of a row under the same header, and otherwise parses those bytes itself.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING, Any, BinaryIO

from ops.elements.block import Block, Layout
from ops.errors import DataError
from ops.files.block_reader import BlockParser
from ops.files.csv.cells import KINDS
from ops.files.csv.header import Header
from ops.files.csv.parser import CsvRows

if TYPE_CHECKING:
    from ops.files.csv.regular import RegularRows

_LEAST_BYTES = 2**16
"""A file that starts with fewer is not worth loading pyarrow for."""
_SCOUTING_BYTES = 256


class Offer:
    """Some whole rows, both as bytes and parsed. It is cut into pieces as its bytes would be."""

    def __init__(
        self, content: bytes | memoryview, header: Header, block: Block, lines: int
    ) -> None:
        self.content = content
        self.header = header
        self.block = block
        self.lines = lines

    def __len__(self) -> int:
        return len(self.content)

    def __getitem__(self, part: slice) -> "_Piece":
        return _Piece(self, range(len(self.content))[part])


class _Piece:
    def __init__(self, offer: Offer, part: range) -> None:
        self.offer = offer
        self.part = part

    def __len__(self) -> int:
        return len(self.part)


class CsvBlocks(CsvRows, BlockParser):
    """Gives a block for each offer that it takes, and rows for all else."""

    _taking = False

    @property
    def layout(self) -> Layout:  # type: ignore[override]
        assert self._rows is not None
        types = self._options.columns or {}
        return tuple([(name, KINDS[types.get(name, str)]) for name in self._rows.positions])

    def feed(self, piece: Any, *, final: bool = False) -> None:
        if type(piece) is not _Piece:
            return super().feed(piece, final=final)
        offer, part = piece.offer, piece.part
        if not part.start:
            self._taking = self._finder.header == offer.header and self._is_between_rows()
        if not self._taking:
            super().feed(bytes(offer.content[part.start : part.stop]))
        elif part.stop == len(offer):  # Not before: a mark must not fall inside an offer.
            self.add_block(offer.block)
            self.line += offer.lines
            self.pieces = CsvRows.pieces
        else:
            self.pieces = len(offer), len(offer)  # The rest of it takes no time.
        return None

    def scout(self, head: bytes) -> "tuple[RegularRows, int] | None":
        """Find the header in the first block, for a parser that is then thrown away.

        Return what parses the rows under it, if they can be regular, and where one of those starts.
        """
        fed = 0
        with suppress(DataError):
            while self._rows is None and (stop := head.find(b"\n", fed + _SCOUTING_BYTES) + 1):
                self.feed(head[fed:stop])
                fed = stop
        rows, header = self._rows, self._finder.header
        if not (rows and header and rows.is_unwatched and self._encoding.startswith("utf-8")):
            return None
        from ops.files.csv.regular import RegularRows

        if not RegularRows.can_read(header):
            return None
        return RegularRows(self._options, header, rows.positions, self.limit), fed

    def _is_between_rows(self) -> bool:
        assert self._rows is not None
        return not (self._rest or self._rows.open or self._decoder.getstate()[0])


def is_worth_offers(head: bytes) -> bool:
    """Whether pyarrow should parse a file whose first block is this."""
    return len(head) >= _LEAST_BYTES and find_spec("pyarrow") is not None


def with_offers(
    read: Callable[[str, BinaryIO, int], Generator[bytes]],
    new_parser: Callable[[str], CsvBlocks],
    path: str,
    file: BinaryIO,
    offset: int,
) -> Iterator[Any]:
    """The `Split` that gives the bytes of `read`, as offers where it can."""
    head = b""
    if offset and file.seekable():  # The header is at the start, wherever reading goes on.
        with closing(read(path, file, 0)) as blocks:
            head = next(blocks, b"")
        file.seek(0)
    with closing(read(path, file, offset)) as blocks:
        while (first := next(blocks, None)) == b"":
            yield first  # Between two empty blocks, a long catch-up can be stopped.
        if first is None:
            return
        head = head if offset else first
        if not (found := is_worth_offers(head) and new_parser(path).scout(head)):
            yield first
            yield from blocks
            return
        regular, start = found
        start = first.find(b"\n") + 1 if offset else start
        yield first[:start]
        for content, block, lines in regular.stretches(chain([first[start:]], blocks)):
            yield bytes(content) if block is None else Offer(content, regular.header, block, lines)
