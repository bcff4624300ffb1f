"""`interleave`, `parallel_interleave` and `merge`. Their one stage is in `fan_in`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from ops.calls import Function
from ops.operators.fan_in import FanInStage, Schedule
from ops.operators.flat_map import FlatMap
from ops.operators.inner_datasets import OpenStep, inner_scope
from ops.operators.sources.in_memory import ItemsStage
from ops.plan import InnerDataset, Op, Properties, build_input, opaque
from ops.runtime import AUTOTUNE, Determinism, Scope, Stage, Varies


class Interleave(FlatMap):
    """Several inner datasets take turns."""

    schedule: Schedule = opaque()

    def pass_on(self, given: Determinism) -> Determinism:
        given = given.adding(Varies.BY_TIMING) if self.schedule.sloppy else given
        # With a cycle of one, it is a `flat_map`. Otherwise the order depends on any timed cuts.
        return (FlatMap if self.schedule.cycle == 1 else Op).pass_on(self, given)

    def arguments(self) -> dict[str, Any]:
        return {"cycle_length": self.schedule.cycle, "block_length": self.schedule.block}

    def settings(self) -> dict[str, Any]:
        _, _, readers, sloppy, capacity, *_ = self.schedule
        buffer = None if capacity == AUTOTUNE else capacity
        own = {"read_at_once": readers or None, "buffer": buffer, "sloppy": sloppy}
        return own | super().settings()

    def lower(self, scope: Scope, upstream: Stage, local: type[FanInStage] = FanInStage) -> Stage:
        scope = inner_scope(scope, self, *self.properties.shards)
        stage = self.workers.nesting_stage if self.workers else local
        return stage(scope, upstream, self.step, self.schedule)


class Merge(Op):
    """A sloppy interleave over its own inputs."""

    opens_inputs = True

    def derive(self, given: Properties) -> Properties:
        return given._replace(rows=None)

    def pass_on(self, given: Determinism) -> Determinism:
        return given.adding(Varies.BY_TIMING)

    def lower(self, scope: Scope) -> Stage:
        count = len(self.inputs)
        step = OpenStep(Function(partial(_MergeInput, self)), "inline", self.label, None)
        schedule = Schedule(count, block=1, readers=count, sloppy=True, min_capacity=2)
        indices = ItemsStage(scope, list(range(count)), in_flight=True)
        return FanInStage(scope, indices, step, schedule)


@dataclass
class _MergeInput(InnerDataset):
    merge: Merge
    index: int

    def _build_inner(self, scope: Scope) -> Stage:
        # It is not seeded with its number, as a real inner dataset is.
        return build_input(self.merge, self.index, scope._replace(path=scope.path[:-1]))
