"""Reads files as blocks of columns, with the positions and the checkpoints of reading rows."""

from itertools import takewhile
from typing import Any, NamedTuple

from ops.elements.block import Block, Layout
from ops.files.parser import Parser
from ops.files.reader import ReaderStage

_ROWS_AT_A_TIME = 256


class _InBlock(NamedTuple):
    """Stands in a parser's `out` for each row of a block, so that places there still count rows."""

    block: Block
    first: int
    """The place of the block's first row."""


class BlockParser(Parser):
    """A parser that gives blocks where it can, and otherwise rows."""

    layout: Layout = ()
    """That of the rows that it gives."""

    def add_block(self, block: Block) -> None:
        """Add the rows of `block` to `out`. It is sliced as it is delivered."""
        self.out += [_InBlock(block, len(self.out))] * len(block)


class BlockReaderStage(ReaderStage):
    """Gives one block for each pull."""

    _parser: BlockParser

    def _deliver(self, n: int) -> list[Any]:
        out, start = self._parser.out, self._delivered
        if type(held := out[start]) is _InBlock:
            first = start - held.first
            block = held.block[first : first + held.block.rows_at_a_time(n)]
            self._delivered += len(block)
            return [block]
        rows = takewhile(
            lambda row: type(row) is not _InBlock, out[start : start + _ROWS_AT_A_TIME]
        )
        return [Block.of_rows(super()._deliver(len(list(rows))), self._parser.layout)]
