"""`ignore_errors`."""

import logging
from typing import Any

from ops.calls import Dropped, EffectStep, Function, MapStage
from ops.errors import is_fault
from ops.operators.sources.in_memory import ItemsStage
from ops.plan import Op, opaque, tuning
from ops.runtime import Failure, Holding, Scope, Stage, annotate


class IgnoreErrors(Op):
    """Drops the failures of some types."""

    types: tuple[type[BaseException], ...] = opaque()
    on_error: Function | None
    log_warning: bool = tuning()
    max_errors: int | None = tuning()

    keeps_elements = selects_by_value = True

    def arguments(self) -> dict[str, Any]:
        names = sorted({each.__name__ for each in self.types})
        return {"types": names, "on_error": self.on_error and True}

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _IgnoreErrorsStage(scope, upstream, self)


class _IgnoreErrorsStage(Stage):
    """`on_error` is called by a stage of its own, which has finished before the next pull."""

    saved = ("_ignored", "_handling")

    def __init__(self, scope: Scope, upstream: Stage, op: IgnoreErrors) -> None:
        super().__init__(scope, upstream)
        self._op = op
        self._ignored = 0
        self._handling = False
        self._handler = None
        if op.on_error is not None:
            step = EffectStep(op.on_error.on_all_fields(), "auto", op.label, takes=Dropped)
            self._handler = MapStage(scope, ItemsStage(scope, (), in_flight=True), [step])
            self.inputs.append(self._handler)

    def holding(self, supplier: Stage) -> Holding:
        return Holding(self._handling, one_each=True)

    async def _pull(self, n: int) -> list[Any]:
        while True:
            if self._handling and self._handler is not None:
                await self._handler.pull(1)
                self._handling = False
            try:
                return await self.upstream.pull(n)
            except Failure as failure:
                if not self._ignores(failure.error):
                    raise
                if self._handler is not None:
                    self._handler.inject(Dropped(failure.error, failure.element))
                    self._handling = True
                failure.release()

    def drops(self, failure: Failure) -> bool:
        return self._matches(failure.error) and not self._is_at_limit()

    def _is_at_limit(self) -> bool:
        # A resumed run may have a lower limit than the count that it has loaded.
        return self._op.max_errors is not None and self._ignored >= self._op.max_errors

    def _matches(self, error: BaseException) -> bool:
        if not isinstance(error, self._op.types) or is_fault(error):
            return False
        named = any(issubclass(each, ImportError) for each in self._op.types)
        return named or not isinstance(error, ImportError)  # That would fail every element.

    def _ignores(self, error: BaseException) -> bool:
        if not self._matches(error):
            return False
        if self._is_at_limit():
            annotate(error, f"Past max_errors={self._op.max_errors} of {self.meter.label}")
            return False
        self._ignored += 1
        if self._op.log_warning:
            logger = logging.getLogger("pipeline")
            logger.warning("%s ignored %r", self.meter.label, error, exc_info=error)
        return True
