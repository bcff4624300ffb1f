"""`from_generator`: a source that is one inner dataset."""

import dataclasses
import inspect
from functools import partial
from typing import Any

from ops.calls import Executor, Function, Step
from ops.elements import conform
from ops.operators.inner_datasets import InnerStage, OpenStep
from ops.operators.sources.iterator_position import Resume
from ops.operators.stepwise import Apply
from ops.plan import Op, Properties, checksum, describe, immutable_part, opaque
from ops.runtime import Scope, Stage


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

    def cannot_be_saved(self) -> bool:
        return self.function.yields and self.resume is None

    def arguments(self) -> dict[str, Any]:
        # Only a checksum, as they may hold a secret.
        # A live source has no position that could depend on them.
        compared = self.args and self.resume != "live"
        args = checksum(describe(immutable_part(self.args))) if compared else None
        signature = None if self.output_signature is None else repr(self.output_signature)
        return {"args": args, "output_signature": signature}

    def expand(self) -> Op:
        if self.output_signature is None:
            return self
        convert = Function(partial(conform, self.output_signature, convert=True), unpack=False)
        # In the iterator's home, it and the steps after it see each item as a plain loop would.
        executor = "inline" if inspect.isasyncgenfunction(self.function.original) else self.executor
        source = dataclasses.replace(self, label=self.label.for_part("read"))
        return Apply.after(source, Step(convert, executor, self.label))

    def lower(self, scope: Scope) -> Stage:
        function = self.function.adapted(lambda call: lambda _: call(*self.args))
        step = OpenStep(function, self.executor, self.label, self.resume)
        return InnerStage(scope, step, None, in_flight=False)
