"""`shuffle`."""

from typing import Any

import numpy as np

from ops.elements.draws import draws
from ops.runtime.run import Scope
from ops.runtime.stage import Stage
from ops.runtime.transform import Transform


class Shuffle(Transform):
    """Each output is drawn uniformly from the next `size` elements not yet given."""

    saved = ("out", "_held", "_position", "_key")

    def __init__(self, scope: Scope, upstream: Stage[Any], size: int, key: int) -> None:
        super().__init__(scope, upstream)
        self._size = size
        self._key = key
        self._held: list[Any] = []
        self._position = 0

    @property
    def buffered(self) -> int:
        return len(self._held)

    def needs(self, n: int) -> int:
        return self._size - 1 - len(self._held) + n

    def absorb(self, chunk: list[Any]) -> list[Any]:
        held, last = self._held, self._size - 1
        if (room := last - len(held)) > 0:
            held += chunk[:room]
            del chunk[:room]
        if not chunk:
            return []
        # The newcomer is a candidate too, so no output waits for its replacement to be read.
        out = []
        held.append(None)
        for element, pick in zip(
            chunk, self._picks(np.uint64(self._size), len(chunk)), strict=True
        ):
            held[last] = element
            out.append(held[pick])
            held[pick] = element
        held.pop()
        return out

    def flush(self, n: int) -> list[Any]:
        held, out = self._held, []
        sizes = len(held) - np.arange(min(max(n, 64), len(held)))
        for pick in self._picks(sizes.astype(np.uint64), len(sizes)):
            out.append(held[pick])
            held[pick] = held[-1]
            del held[-1]
        return out

    def _picks(self, sizes: Any, count: int) -> list[int]:
        picks: list[int] = (draws(self._key, self._position, count) % sizes).tolist()
        self._position += count
        return picks
