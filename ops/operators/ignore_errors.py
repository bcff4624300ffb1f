"""`ignore_errors`."""

import logging
from typing import Any

from ops.calls.map import Map
from ops.calls.steps import EffectStep
from ops.operators.containers import Items
from ops.runtime.failure import Failure, annotate
from ops.runtime.run import Scope
from ops.runtime.stage import Stage


class IgnoreErrors(Stage[Any]):
    """Drops failures of some types. `handler` gets `(error, element)` before the next pull."""

    saved = ("_ignored", "_handling")

    def __init__(
        self,
        scope: Scope,
        upstream: Stage[Any],
        types: tuple[type[BaseException], ...],
        handler: EffectStep | None,
        *,
        log_warning: bool = False,
        max_errors: int | None = None,
    ) -> None:
        super().__init__(scope, upstream)
        self._upstream = upstream
        self._types = types
        self._log_warning = log_warning
        self._max_errors = max_errors
        self._ignored = 0
        self._handling = False
        self._handler = None
        if handler is not None:
            self._handler = Map(scope, Items(scope, (), given=True), [handler])
            self.inputs.append(self._handler)

    async def _pull(self, n: int) -> list[Any]:
        while True:
            if self._handling and self._handler is not None:
                await self._handler.pull(1)
                self._handling = False
            try:
                return await self._upstream.pull(n)
            except Failure as failure:
                if not isinstance(failure.error, self._types):
                    raise
                if self._ignored == self._max_errors:
                    annotate(
                        failure.error, f"Past max_errors={self._ignored} of {self.meter.label}"
                    )
                    raise
                self._ignore(failure)

    def _ignore(self, failure: Failure) -> None:
        self._ignored += 1
        if self._log_warning:
            logging.getLogger("pipeline").warning(
                "%s ignored %r", self.meter.label, failure.error, exc_info=failure.error
            )
        if self._handler is not None:
            self._handler.pending.append((failure.error, failure.element))
            self._handling = True
