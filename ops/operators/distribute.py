"""`distribute`: deals elements out to ranks as `shard` does, and evens out the last round."""

from typing import Any

from ops.operators.partition import EveryNth
from ops.operators.slicing import CountingStage
from ops.plan import Op, Picker, Positions, Properties, Rank, Share, opaque
from ops.runtime import Scope, Stage


class Distribute(EveryNth):
    """Keeps one element of each round."""

    rank: Rank = opaque()

    def derive(self, given: Properties) -> Properties:
        rank = self.rank
        shards = given.shards if rank.num_ranks == 1 else (*given.shards, rank.index)
        share = Share.of(rank, given.shards, given.share)
        return given.recounted(rank.count_of)._replace(shards=shards, share=share)

    def arguments(self) -> dict[str, Any]:
        rank = self.rank
        return {"num_ranks": rank.num_ranks, "rank": rank.index, "remainder": rank.remainder}

    def expand(self) -> Op:
        # Only that stage can begin in the middle, so it runs whatever the rewrites are.
        return self.by_position() if self.properties.indexed else self

    def picker(self, scope: Scope, length: int) -> Picker:
        return _Deal(self.rank.bound(scope), length)

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return DistributeStage(scope, upstream, self)


class _Deal(Picker):
    def __init__(self, rank: Rank, whole: int) -> None:
        self.length = rank.count_of(whole)
        # Reduced here, so that no number of ranks can overflow int64.
        self._first = (rank.start + rank.index) % max(whole, 1)
        self._step = min(rank.num_ranks, whole)
        self._whole = whole

    def pick(self, positions: Positions) -> Positions:
        numbers = positions.numbers * self._step + self._first
        return positions._replace(numbers=numbers % self._whole)  # Padding begins again at 0.


class DistributeStage(CountingStage[Distribute]):
    """Deals out an input whose end is not known until it comes."""

    saved = ("out", "position", "_held", "_padding")
    buffers = ("out", "_held", "_padding")
    how_to_hold_less = (
        'pass remainder="drop" or "keep", as "pad" holds the first elements to the end'
    )

    def setup(self) -> None:
        self._size, self._index = self.op.rank.num_ranks, self.op.rank.index
        self._remainder = self.op.rank.remainder
        self._held: list[Any] = []
        """With "drop": this rank's element of a round that may yet turn out incomplete."""
        self._padding: list[Any] = []
        """With "pad": the elements before this rank's first, one of which may be its last."""

    def held(self) -> int:
        if self._padding:
            return self.position
        return self.position % self._size - self._index if self._held else 0

    def needs(self, n: int) -> int:
        if self._remainder == "drop":
            return n * self._size - self.position % self._size
        return (self._index - self.position) % self._size + (n - 1) * self._size + 1

    def absorb(self, chunk: list[Any]) -> list[Any]:
        start = self.advance(chunk)
        if self._remainder == "pad" and start < self._index:
            self._padding += chunk[: self._index - start]
        self._held += chunk[(self._index - start) % self._size :: self._size]
        return self._release()

    def failed(self) -> None:
        super().failed()
        self.out += self._release()

    def _waits(self) -> bool:
        """Whether this rank's last element has to wait for the rest of its round."""
        return self._remainder == "drop" and self.position % self._size > self._index

    def _release(self) -> list[Any]:
        count = len(self._held) - self._waits()
        ready, self._held = self._held[:count], self._held[count:]
        return ready

    def flush(self, n: int) -> list[Any]:
        left = self.position % self._size
        if not (self._padding and 0 < left <= self._index) or self.upstream.is_paused():
            return []
        padding, self._padding = self._padding, []
        return [padding[(self._index - left) % len(padding)]]
