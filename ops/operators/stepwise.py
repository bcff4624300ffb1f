"""The operators that are one step, and the rewrite that fuses them."""

from __future__ import annotations

from functools import cached_property

from ops.calls import MapStage, Step, meters_of, runs_on_loop
from ops.plan import FUSE_STEPS, Op, Properties, opaque
from ops.runtime import Determinism, Label, Scope, Stage


class StepOp(Op):
    """Calls a function once for each element. A subclass says what becomes of the result."""

    def step(self) -> Step:
        """A new step that does this operator's work."""
        raise NotImplementedError

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """Those that its stages run."""
        return (self.step(),)

    @property
    def fusable(self) -> bool:
        """Whether it is no more than a plain call for each element."""
        return not self.steps[0].function.is_async

    def rewrite(self, enabled: frozenset[str]) -> Op:
        match self.inputs:
            case [StepOp(fusable=True) as before] if self.fusable and FUSE_STEPS in enabled:
                if before.steps[0].executor == self.steps[0].executor:
                    earlier = before.parts if isinstance(before, Fused) else (before,)
                    return Fused(self.label, before.inputs, (*earlier, self))
        return self

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return MapStage(scope, upstream, self.steps)

    def why_rows(self) -> str:
        return f"{self.steps[0].label.operator} calls a function on each"

    def explained(self) -> tuple[list[Label], list[str]]:
        steps = self.steps
        where = "inline" if runs_on_loop(steps) else "thread"
        where = "task" if steps[0].function.is_async else where
        return [step.label for step in steps], ["fused", where] if len(steps) > 1 else [where]


class Apply(StepOp):
    """The primitive by which a composite operator calls a function."""

    given_step: Step = opaque()

    one_to_one = True

    @classmethod
    def after(cls, source: Op, step: Step) -> Apply:
        """The primitive that takes the elements of `source` through `step`."""
        return cls(step.label, (source,), step)

    def step(self) -> Step:
        return self.given_step


class Fused(StepOp):
    """Neighbouring synchronous steps with the same executor, which run in one pass."""

    parts: tuple[StepOp, ...] = opaque()

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return tuple([part.steps[0] for part in self.parts])

    def derive(self, given: Properties) -> Properties:
        return self.parts[-1].properties

    def pass_on(self, given: Determinism) -> Determinism:
        for part in self.parts:
            given = part.pass_on(given)
        return given

    def input_scope(self, scope: Scope) -> Scope:
        return super().input_scope(scope)._replace(meter=meters_of(scope.meter, self.steps)[0])
