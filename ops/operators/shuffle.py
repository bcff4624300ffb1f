"""`shuffle`: through a buffer or, for an indexed dataset, by a permutation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ops.elements.draws import draws
from ops.elements.permutation import permute, permute_by_blocks
from ops.operators.indexed.operators import Picking
from ops.plan import UNKNOWN, Op, Picker, Positions, Properties, Seed, opaque
from ops.runtime import Arrivals, ChunkStage, Determinism, Scope, Snapshot, Stage, State

_ALL = 2**62

HOW_TO_HOLD_LESS = "shrink the buffer: an element can stay in it for twenty times its size"


def _seeding(seed: Seed) -> dict[str, Any]:
    return {"seed": seed.given, "reshuffle": seed.renews}


class Permute(Picking):
    """Gives all the elements of a finite, indexed dataset in a random order."""

    block_size: int | None
    seed: Seed = opaque()

    def derive(self, given: Properties) -> Properties:
        return given

    def pass_on(self, given: Determinism) -> Determinism:
        return given.adding(self.seed.varies)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | _seeding(self.seed)

    def expand(self) -> Op:
        return self.by_position()  # It has no other way to run, whatever the rewrites are.

    def picker(self, scope: Scope, length: int) -> Picker:
        # The epoch and the passes come with each position instead.
        key = self.seed.key(scope._replace(path=()), "permutation", self.properties.shards)
        return _Permutation(length, self.block_size, key, self.seed.renews)


class _Permutation(Picker):
    def __init__(self, length: int, block: int | None, key: int, renews: bool) -> None:
        self.length = length
        self._block = block
        self._key = np.uint64(key)
        self._renews = np.uint64(renews)

    def pick(self, positions: Positions) -> Positions:
        numbers, keys = positions.numbers, positions.passes * self._renews ^ self._key
        if self._block is None:
            return positions._replace(numbers=permute(numbers, keys, self.length))
        return positions._replace(
            numbers=permute_by_blocks(numbers, keys, self.length, self._block)
        )


class Shuffle(Op):
    """Draws each output uniformly from the next `buffer_size` elements not yet given."""

    buffer_size: int
    """`UNKNOWN` for the whole input."""
    seed: Seed = opaque()

    positional = keeps_columns = True

    @property
    def capacity(self) -> int:
        """How many elements it draws from."""
        return _ALL if self.buffer_size == UNKNOWN else min(self.buffer_size, _ALL)

    def derive(self, given: Properties) -> Properties:
        return given

    def pass_on(self, given: Determinism) -> Determinism:
        return super().pass_on(given).adding(self.seed.varies)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | _seeding(self.seed)

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _ShuffleStage(scope, upstream, self)


class Picks:
    """The random choices of one pass of a `Shuffle`."""

    def __init__(self, op: Shuffle, scope: Scope) -> None:
        self.key = op.seed.key(scope, "shuffle", op.properties.shards)
        self.position = 0
        """How many numbers have been drawn."""

    def draw(self, sizes: Any, count: int) -> NDArray[np.uint64]:
        """The next `count` numbers, each below its size."""
        picks: NDArray[np.uint64] = draws(self.key, self.position, count) % sizes
        self.position += count
        return picks


class _ShuffleStage(ChunkStage[Shuffle]):
    saved = ("out", "_held")
    buffers = ("_held",)
    how_to_hold_less = HOW_TO_HOLD_LESS

    def setup(self) -> None:
        self._size = self.op.capacity
        self._picks = Picks(self.op, self.scope)
        self._held: list[Any] = []
        self._arrivals: Arrivals | None = None

    def held(self) -> int:
        return self._arrivals.span if self._arrivals and self._held else len(self._held)

    def needs(self, n: int) -> int:
        return self._size - 1 - len(self._held) + n

    def absorb(self, chunk: list[Any]) -> list[Any]:
        held, last = self._held, self._size - 1
        if self._arrivals is None and self.run.tracker is not None:
            self._arrivals = Arrivals(range(len(held)))
        if (room := last - len(held)) > 0:
            if self._arrivals is not None:
                for slot in range(len(held), min(last, len(held) + len(chunk))):
                    self._arrivals.add(slot)
            held += chunk[:room]
            del chunk[:room]
        if not chunk:
            return []
        # The newcomer is a candidate too, so no output waits for its replacement to be read.
        out = []
        held.append(None)
        picks = self._picks.draw(np.uint64(self._size), len(chunk)).tolist()
        for element, pick in zip(chunk, picks, strict=True):
            held[last] = element
            out.append(held[pick])
            held[pick] = element
        held.pop()
        if (arrivals := self._arrivals) is not None:
            for pick in picks:
                arrivals.empty(pick)
                arrivals.add(pick)
                arrivals.empty(last)
        return out

    def flush(self, n: int) -> list[Any]:
        held, out = self._held, []
        sizes = len(held) - np.arange(min(max(n, 64), len(held)))
        for pick in self._picks.draw(sizes.astype(np.uint64), len(sizes)).tolist():
            out.append(held[pick])
            held[pick] = held[-1]
            del held[-1]
        return out

    def save(self, snapshot: Snapshot) -> State:
        return super().save(snapshot) | {"position": self._picks.position, "key": self._picks.key}

    async def _restore(self, state: State) -> None:
        self._picks.position, self._picks.key = state["position"], state["key"]
        await super()._restore(state)
