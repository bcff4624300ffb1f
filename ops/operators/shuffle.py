"""`shuffle`."""

from typing import Any

import numpy as np

from ops.elements.draws import draws
from ops.plan import UNKNOWN, Op, Properties, Seed, opaque
from ops.runtime import ChunkStage, Determinism, Scope, Stage

_ALL = 2**62


class Shuffle(Op):
    """Draws each output uniformly from the next `buffer_size` elements not yet given."""

    buffer_size: int
    """`UNKNOWN` for the whole input."""
    seed: Seed = opaque()

    positional = True

    def derive(self, given: Properties) -> Properties:
        return given

    def pass_on(self, given: Determinism) -> Determinism:
        return super().pass_on(given).adding(self.seed.varies)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"seed": self.seed.given, "reshuffle": self.seed.renews}

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _ShuffleStage(scope, upstream, self)


class _ShuffleStage(ChunkStage[Shuffle]):
    saved = ("out", "_held", "_position", "_key")
    buffers = ("_held",)

    def setup(self) -> None:
        size = self.op.buffer_size
        self._size = _ALL if size == UNKNOWN else min(size, _ALL)
        self._key = self.op.seed.key(self.scope, "shuffle", self.op.properties.shards)
        self._held: list[Any] = []
        self._position = 0
        """How many numbers have been drawn."""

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
        picks = self._picks(np.uint64(self._size), len(chunk))
        for element, pick in zip(chunk, picks, strict=True):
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
