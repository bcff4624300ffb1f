"""`prefetch`. Its stage, `ReadAhead`, is part of the runtime, as other operators use it too."""

from typing import Any

from ops.plan import Op, tuning
from ops.runtime import AUTOTUNE, MAX_BYTES, ReadAhead, Scope, Stage


class Prefetch(Op):
    """Works ahead of the consumer."""

    buffer_size: int = tuning()
    max_bytes: int = tuning()

    one_to_one = keeps_elements = True

    def inputs_per_output(self) -> int:
        return 1

    def settings(self) -> dict[str, Any]:
        size = "AUTOTUNE" if self.buffer_size == AUTOTUNE else self.buffer_size
        return {"buffer_size": size, "max_bytes": self.max_bytes != MAX_BYTES and self.max_bytes}

    def input_scope(self, scope: Scope) -> Scope:
        if self.buffer_size:
            # The limit holds upstream too, where what this stage has asked for piles up first.
            scope = scope._replace(on_demand=False, max_bytes=self.max_bytes)
        return super().input_scope(scope)

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return ReadAhead(self.input_scope(scope), upstream, capacity=self.buffer_size)
