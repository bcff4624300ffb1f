"""`unbatch` and `rebatch`: takes batches apart."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ops.elements import rows
from ops.elements.collate import Piece
from ops.elements.sizes import estimate_bytes
from ops.operators.batch import LIGHT_BYTES
from ops.runtime.run import Scope
from ops.runtime.stage import Stage


class _Unpacking(Stage[Any]):
    """Goes through the rows of batches, given as `(length, batch)`."""

    saved: ClassVar[tuple[str, ...]] = ("_batches", "_offset")

    def __init__(self, scope: Scope, upstream: Stage[Any]) -> None:
        super().__init__(scope, upstream)
        self._upstream = upstream
        self._batches: list[tuple[int, Any]] = []
        self._offset = 0
        self._typical = 0

    async def _refill(self, rows_wanted: int) -> bool:
        guess = self._typical and not self.scope.frugal
        self._batches = await self._upstream.pull(1 + rows_wanted // self._typical if guess else 1)
        if self._batches:
            self._typical = max(1, self._batches[-1][0])
        return bool(self._batches)

    def _pieces(self, count: int) -> tuple[list[Piece], int]:
        """Take up to `count` rows from the batches at hand. Also return how many are missing."""
        pieces = []
        start, used = self._offset, 0
        for length, batch in self._batches:
            if length - start > count:
                if count:
                    pieces.append((batch, start, start + count))
                start, count = start + count, 0
                break
            if length > start:
                pieces.append((batch, start, length))
            count -= length - start
            start, used = 0, used + 1
        self._offset = start
        del self._batches[:used]
        return pieces, count


class Unbatch(_Unpacking):
    """Gives the rows."""

    async def _pull(self, n: int) -> list[Any]:
        chunk: list[Any] = []
        while not chunk and (self._batches or await self._refill(n)):
            for batch, start, stop in self._pieces(n)[0]:
                part = slice(start, stop)
                chunk.extend(batch[part] if type(batch) is np.ndarray else rows.cut(batch, part))
        return chunk


class Rebatch(_Unpacking):
    """Gives lists of pieces, whose numbers of rows cycle through `sizes`."""

    saved = (*_Unpacking.saved, "_index", "_held", "_missing")

    def __init__(
        self, scope: Scope, upstream: Stage[Any], sizes: Sequence[int], drop_remainder: bool
    ) -> None:
        super().__init__(scope, upstream)
        self._sizes = sizes
        self._drop_remainder = drop_remainder
        self._index = 0
        self._held: list[Piece] = []
        self._missing = sizes[0]

    async def _pull(self, n: int) -> list[Any]:
        groups: list[Any] = []
        while not groups:
            if not (self._batches or await self._refill(n * self._missing)):
                return [self._close_group()] if self._held and not self._drop_remainder else []
            while self._batches and len(groups) < n:
                pieces, self._missing = self._pieces(self._missing)
                self._held += pieces
                if not self._missing:
                    groups.append(self._close_group())
        return groups

    def _close_group(self) -> list[Piece]:
        self._index = (self._index + 1) % len(self._sizes)
        self._missing = self._sizes[self._index]
        held, self._held = self._held, []
        return held


def are_heavy(pieces: Sequence[Piece]) -> bool:
    """Whether joining `pieces` could hold the loop for too long."""
    return len(pieces) * estimate_bytes(pieces[0][0]) > LIGHT_BYTES
