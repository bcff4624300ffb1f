"""The operator, which picks the stage that its options need."""

from typing import Any

from ops.calls import Function, KeyStep, Step
from ops.errors import _LateError
from ops.operators.ignore_errors import IgnoreErrors
from ops.operators.stepwise import Apply
from ops.operators.time_windows.grid import Grid
from ops.operators.time_windows.stages import ArrivalTimeStage, LatestTimeStage
from ops.operators.time_windows.steps import EventStep, OnTimeStep, PartitionStep
from ops.operators.time_windows.watermark import Watermark
from ops.operators.time_windows.watermark_stage import WatermarkStage
from ops.plan import Op, tuning
from ops.runtime import Determinism, Scope, Stage, Varies


class WindowByTime(Op):
    """Gives `(key, start, elements)` for windows of `seconds`, in the order of their starts."""

    seconds: float
    shift: float | None
    key: Function | None
    timestamp: Function | None
    """Without it, an element's time is that of the loop's clock as it arrives."""
    lateness: float | None
    on_late: Function | None
    partition: Function | None
    max_ahead: float | None
    num_partitions: int | None = tuning()
    idle: float | None = tuning()

    selects_by_value = True

    @property
    def _has_watermark(self) -> bool:
        """Whether the latest time so far is not enough to tell which windows an element is in.

        Otherwise a step finds the late elements, and checkpoints hold that time as its state.
        """
        options = self.shift, self.partition, self.max_ahead, self.idle
        return self.timestamp is not None and any(each is not None for each in options)

    def pass_on(self, given: Determinism) -> Determinism:
        timed = self.timestamp is None or self.idle is not None
        return super().pass_on(given.adding(Varies.BY_TIMING) if timed else given)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"on_late": self.on_late and True, "idle": self.idle and True}

    def expand(self) -> Op:
        source = self.inputs[0]
        for step in self._steps():
            source = Apply.after(source, step)
        if self.on_late is not None and not self._has_watermark:
            source = self._taking_late(self.on_late, source)
        return self.with_inputs(source)

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        grid, lateness = Grid(self.seconds, self.shift), self.lateness or 0.0
        if self.timestamp is None:
            return ArrivalTimeStage(scope, upstream, grid)
        if not self._has_watermark:
            return LatestTimeStage(scope, upstream, grid, lateness)
        watermark = Watermark(grid, lateness, self.num_partitions or 1, self.idle)
        stage = WatermarkStage(scope, upstream, grid, watermark, self.max_ahead, self._late_error)
        if self.on_late is None:
            return stage
        return self._taking_late(self.on_late, self).lower(scope, stage)

    @property
    def _late_error(self) -> type[Exception]:
        return _LateError if self.on_late else ValueError

    def _steps(self) -> list[Step]:
        part = self.label.for_part
        steps: list[Step] = []
        if self.key is None:
            steps.append(KeyStep.ours(lambda _: None, part("key")))
        else:
            steps.append(KeyStep(self.key, "auto", part("key")))
        if self.timestamp is not None and self._has_watermark:
            steps.append(EventStep(self.timestamp, part("timestamp")))
        elif self.timestamp is not None:
            rule = Grid(self.seconds, None), self.lateness or 0.0, self._late_error
            steps.append(OnTimeStep(self.timestamp, part("timestamp"), *rule))
        if self.partition is not None:
            steps.append(PartitionStep(self.partition, part("partition")))
        return steps

    def _taking_late(self, on_late: Function, source: Op) -> IgnoreErrors:
        handler = on_late.adapted(lambda call: lambda _, element: call(element))
        label = self.label.for_part("late")
        return IgnoreErrors(label, (source,), (_LateError,), handler, False, None)
