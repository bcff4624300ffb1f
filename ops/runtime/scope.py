"""Where in a run a stage stands, and what the stages downstream ask of it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from ops.runtime.determinism import Determinism, PassOn
from ops.runtime.failure import annotate
from ops.runtime.meter import Meter
from ops.runtime.run import Run

MAX_BYTES = 256 * 2**20


class Scope(NamedTuple):
    """Each operator derives the scope of its inputs from its own."""

    run: Run
    meter: Meter
    rewrites: frozenset[str]
    """The rewrites with which inner datasets are compiled: those of the plan around them."""
    path: tuple[int, ...] = ()
    """The epoch, then the number of each enclosing pass and outer element. It seeds randomness."""
    keeper: Meter | None = None
    """The outermost operator around that builds this place anew, for a pass or an inner dataset."""
    path_varies: bool = False
    """Whether another process would number those outer elements differently."""
    on_demand: bool = False
    """Whether to ask only for elements that are certain to be needed, as above a `take`."""
    nested: bool = False
    """Whether this is an inner dataset, whose data in memory has come from an outer element."""
    max_bytes: int = MAX_BYTES
    """The limit on the estimated bytes in one buffer."""
    restored: bool = False
    """Whether the run began from a checkpoint."""
    bindings: Mapping[Hashable, Any] = {}
    """What stands in for a part of the plan: a `tap`'s feed, or a seed from a checkpoint."""
    downstream: tuple[PassOn, ...] = ()
    """The operators from here to the last one that cares about determinism, nearest first."""
    outer_positions: tuple[int, int] | None = None
    """After `distribute`: where the first outer element stands in the whole, and the step to the
    next. Those positions then stand in the path, so that it is the same on any number of ranks."""

    def inside(self, number: int) -> Scope:
        """The scope of one pass or one inner dataset."""
        # `_replace` takes three times as long.
        run, meter, rewrites, path, keeper, *rest, positions = self
        path += (number if positions is None else positions[0] + number * positions[1],)
        return tuple.__new__(Scope, (run, meter, rewrites, path, keeper or meter, *rest, None))

    def report(self, determinism: Determinism) -> None:
        """Tell the operators downstream of what has just been opened here.

        A refusal ends the run. As a mere failed element, `ignore_errors` could hide it.
        """
        try:
            for pass_on in self.downstream:
                determinism = pass_on(determinism)
        except ValueError as error:
            annotate(error, f"That order comes from what the stage {self.meter.label} has opened")
            self.run.abort(error)
            raise
