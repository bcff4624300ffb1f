"""`unbatch` to blocks."""

from types import NoneType
from typing import Any

import numpy as np

from ops.elements import rows
from ops.elements.arrays import Array, objects
from ops.elements.block import Block, Column
from ops.elements.collate import is_numeric
from ops.operators.unbatch import RowsStage


class UnbatchToBlocksStage(RowsStage):
    """Takes batches, and gives one block for each pull."""

    async def _pull(self, n: int) -> list[Any]:
        while self._batches or await self._refill(n):
            if pieces := self._pieces(n)[0]:
                blocks = [_block_of(batch, slice(start, stop)) for batch, start, stop in pieces]
                return [Block.join(blocks)]
        return []


def _block_of(batch: Any, part: slice) -> Block:
    """Those rows of a batch: as columns if it is a dict of arrays, and otherwise whole."""
    if type(batch) is dict and all(
        type(name) is str and type(array) is np.ndarray for name, array in batch.items()
    ):
        return Block.of_columns({name: _column(array[part]) for name, array in batch.items()})
    return Block.of_rows(rows.cut(batch, part), ())


def _column(array: Array) -> Column:
    """It is a copy, since a block's arrays may become those of a batch."""
    if array.ndim == 1 and is_numeric(array):
        return array.dtype.str, [array.copy()]
    if array.ndim == 1 and set(map(type, array)) <= {str, bytes, NoneType}:
        return "atom", [array.astype(object)]
    return "any", [objects(array)]
