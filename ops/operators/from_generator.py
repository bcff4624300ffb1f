"""`from_generator`: a source that is one inner dataset."""

from functools import partial
from typing import Any

from ops.calls.functions import Function
from ops.calls.map_stage import MapStage
from ops.calls.steps import Executor, Step
from ops.elements.spec import conform
from ops.operators.inner_datasets import InnerStage, OpenStep
from ops.operators.sources.iterator_position import Resume
from ops.plan.describe import checksum, describe, immutable_part
from ops.plan.op import Op, opaque
from ops.plan.properties import Properties
from ops.runtime.scope import Scope
from ops.runtime.stage import AnyStage


class FromGenerator(Op):
    """Reads what `function(*args)` returns, which is called anew for each run."""

    function: Function = opaque()
    args: tuple[Any, ...] = opaque()
    output_signature: Any = opaque()
    executor: Executor = opaque()
    resume: Resume = opaque()

    has_inner_datasets = holds_data = True

    def derive(self, given: Properties) -> Properties:
        return Properties(spec=self.output_signature)

    def arguments(self) -> dict[str, Any]:
        # Only a checksum, as they may hold a secret.
        # A live source has no position that could depend on them.
        compared = self.args and self.resume != "live"
        return {
            "args": checksum(describe(immutable_part(self.args))) if compared else None,
            "output_signature": None
            if self.output_signature is None
            else repr(self.output_signature),
        }

    def lower(self, scope: Scope) -> AnyStage:
        function = self.function.adapted(lambda call: lambda _: call(*self.args))
        step = OpenStep(function, self.executor, self.label, self.resume)
        stage = InnerStage(scope, step, None, in_flight=False)
        if self.output_signature is None:
            return stage
        convert = partial(conform, self.output_signature, convert=True)
        return MapStage(scope, stage, [Step.ours(convert, self.label)])
