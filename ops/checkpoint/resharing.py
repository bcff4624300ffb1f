"""Checkpoints that resume on other ranks, because a position in the whole dataset says it all.

That takes an indexed dataset that ends in `distribute`, followed only by operators that have an
`inputs_per_output`. The number of elements that one rank has read then tells how many rounds it
has had, and ranks that are in step have had the same ones.
"""

from __future__ import annotations

import math
from typing import cast

from ops.plan import ENDLESS, INFINITE, Op, Rank
from ops.runtime import Meter, Snapshot, Stage, State

LAYOUT = frozenset({"num_ranks", "rank", "batch_size"})
"""The arguments that may then change, from `distribute` on."""


class Resharing:
    """Follows one run of such a plan. `tail` is its `distribute` and all that comes after."""

    def __init__(self, tail: list[Op]) -> None:
        self.tail = tail
        self._rank = cast(Rank, tail[0].kept)
        self.given_before: int | None = 0
        """What `progress` had as "given", if this run's stages were restored from a checkpoint."""
        self._batch_size = math.prod(op.inputs_per_output() or 1 for op in tail[1:])
        whole = tail[0].inputs[0].properties.cardinality
        self._whole = ENDLESS if whole == INFINITE else whole

    @classmethod
    def of(cls, plan: Op) -> Resharing | None:
        """`None` for a plan whose checkpoints fit only the same rank."""
        tail = _tail(plan)
        fits = isinstance(tail[0].kept, Rank) and tail[0].properties.indexed
        return cls(tail) if fits else None

    def progress(self, root: Stage, stream: Meter, unread: int) -> State | None:
        """How far the consumer has come; or `None`, if this rank has fallen out of step.

        `stream` counts what `root` has given, of which the last `unread` have not been read.
        """
        # A batch makes up for a failed element with the next one, which is of a later round.
        if self.given_before is None or (stream.errors and self._batch_size > 1):
            return None
        rank = self._rank.bound(root.scope)
        given = self.given_before + int(stream.elements) + int(stream.errors)
        rounds, countable = (given - unread) * self._batch_size, True
        if root.run.finishing and (dealt := _position_of_source(root)) < rank.count_of(self._whole):
            # The last batch may be short, and so would be miscounted by stages that are restored.
            rounds, countable = min(rounds, dealt), self._batch_size == 1
        position = rank.position_after(rounds, self._whole)
        return {"position": position, "given": given if countable else None}


def why_not_reshared(plan: Op) -> str:
    """For the message about a checkpoint that is of another rank, or of another batch size."""
    if Resharing.of(plan) is not None:
        cause = "its rank was out of step, after a failed element or a batch cut short by finish()"
    elif isinstance((first := _tail(plan)[0]).kept, Rank):
        cause = "the input of distribute is not indexed"
    else:
        cause = f"{first.label.name} comes after distribute"
    return (
        f". It cannot be shared out anew, as {cause}. Give each rank its own checkpoint; or "
        "distribute an indexed dataset, with only map, random_map, batch and prefetch after that, "
        "and none of those with deterministic=False, on_error or a batch's timeout"
    )


def _tail(plan: Op) -> list[Op]:
    """The last operator without an `inputs_per_output`, and those after it."""
    tail = [plan]
    while tail[-1].inputs_per_output() is not None:
        tail.append(tail[-1].inputs[0])
    return tail[::-1]


def _position_of_source(root: Stage) -> int:
    source = next(stage for stage in root.walk() if stage.rewindable() is stage)
    return int(source.save(Snapshot())["position"])
