"""`prefetch`. Its stage, `ReadAhead`, is part of the runtime, as other operators use it too."""

from typing import Any

from ops.plan.op import Op, tuning
from ops.runtime.read_ahead import ReadAhead
from ops.runtime.scope import MAX_BYTES, Scope
from ops.runtime.stage import AnyStage
from ops.runtime.tuner import AUTOTUNE


class Prefetch(Op):
    """Works ahead of the consumer."""

    buffer_size: int = tuning()
    max_bytes: int = tuning()

    one_to_one = True

    def settings(self) -> dict[str, Any]:
        return {
            "buffer_size": "AUTOTUNE" if self.buffer_size == AUTOTUNE else self.buffer_size,
            "max_bytes": None if self.max_bytes == MAX_BYTES else self.max_bytes,
        }

    def input_scope(self, scope: Scope) -> Scope:
        # The limit holds upstream too, where what this stage has asked for piles up first.
        above = super().input_scope(scope)
        return (
            above._replace(on_demand=False, max_bytes=self.max_bytes) if self.buffer_size else above
        )

    def lower(self, scope: Scope, upstream: AnyStage) -> AnyStage:
        return ReadAhead(self.input_scope(scope), upstream, capacity=self.buffer_size)
