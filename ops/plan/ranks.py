"""Where one rank's elements stand in the whole dataset that `distribute` deals out.

A *round* is `num_ranks` consecutive elements of the whole, one for each rank.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from ops.plan.kept import Kept
from ops.runtime import Scope

Remainder = Literal["drop", "pad", "keep"]
"""What becomes of an incomplete last round."""


class Rank(Kept):
    """One of the ranks among which the whole is dealt out, from its position `start` on.

    That is 0, except in a run that has resumed from a position alone.
    """

    def __init__(self, num_ranks: int, index: int, remainder: Remainder, start: int = 0) -> None:
        self.num_ranks = num_ranks
        self.index = index
        self.remainder = remainder
        self.start = start

    def save(self) -> int:
        return self.start

    def bind(self, saved: int | None) -> Rank:
        return self if saved is None else Rank(self.num_ranks, self.index, self.remainder, saved)

    def bound(self, scope: Scope) -> Rank:
        """The one that a run uses."""
        rank: Rank = scope.bindings.get(self, self)
        return rank

    def count_of(self, length: int) -> int:
        """How many elements it gets of a whole that is so long."""
        rounds, left = divmod(max(0, length - self.start), self.num_ranks)
        if self.remainder == "drop":
            return rounds
        return rounds + (left > (0 if self.remainder == "pad" else self.index))

    def position_after(self, rounds: int, length: int) -> int:
        """Where the rest of the whole begins, once all ranks have asked for so many elements."""
        if self.remainder == "drop":
            rounds = min(rounds, self.count_of(length))
        return min(self.start + rounds * self.num_ranks, length)


class Share(NamedTuple):
    """Says of a dataset that it is one rank's part of a whole."""

    rank: Rank
    """That of the nearest `distribute`."""
    shards: tuple[int, ...]
    """Those of the whole, which are the same on all ranks."""
    first: int
    """The position of its first element in the whole. A batch has that of its first row."""
    step: int
    unit: int
    """The step of the input of that `distribute`, which may itself be a share."""

    @classmethod
    def of(cls, rank: Rank, shards: tuple[int, ...], given: Share | None) -> Share:
        """What `rank` gets of an input with these properties."""
        _, shards, first, step, _ = given or cls(rank, shards, 0, 1, 1)
        return cls(rank, shards, first + rank.index * step, step * rank.num_ranks, step)

    def positions(self, scope: Scope) -> tuple[int, int]:
        """`first` and `step` in one run."""
        return self.first + self.rank.bound(scope).start * self.unit, self.step


def common_share(shares: list[Share | None]) -> Share | None:
    """That of a dataset made from several, if all those are dealt out in the same way."""
    known = [share for share in shares if share is not None]
    if len(known) < len(shares) or len({(share.first, share.step) for share in known}) != 1:
        return None
    return known[0]._replace(shards=tuple([index for share in known for index in share.shards]))
