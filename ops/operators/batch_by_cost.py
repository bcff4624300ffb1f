"""`batch_by_cost`: batches that are limited by a budget, rather than a number of elements."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ops.calls import Function, Step
from ops.calls.steps import new_record
from ops.operators.batch import PAD_AND_STACK, collating, padded_spec
from ops.operators.stepwise import Apply
from ops.plan import INFINITE, UNKNOWN, Op, Properties
from ops.runtime import ChunkStage, Scope, Stage


class Priced(NamedTuple):
    """An element with its cost."""

    cost: float
    element: Any


class BatchByCost(Op):
    """Gathers consecutive elements while their costs fit the budget, and collates each group."""

    budget: float
    cost: Function
    collate: Function | None

    selects_by_value = True

    def derive(self, given: Properties) -> Properties:
        count = given.cardinality if given.cardinality in (0, INFINITE) else UNKNOWN
        spec = None if self.collate else padded_spec(given.spec, None, None)
        return given.with_count(count).with_spec(spec)

    def expand(self) -> Op:
        label = self.label.for_part("cost")
        if self.cost.original is len:
            step = _CostStep.ours(_length, label)
        else:
            step = _CostStep(self.cost, "auto", label)
        return self.with_inputs(Apply.after(self.inputs[0], step))

    def lower(self, scope: Scope, priced: Stage) -> Stage:
        groups = _BudgetStage(scope, priced, self)
        return collating(scope, groups, self.collate or PAD_AND_STACK, self.label)


def _length(element: Any) -> int:
    """`len`, but not of a record, where it would count the fields and so break every budget."""
    if isinstance(element, list | str | np.ndarray):
        return len(element)
    if isinstance(element, Mapping) or (
        isinstance(element, tuple) and any(hasattr(part, "__len__") for part in element)
    ):
        key = next(iter(element), "tokens") if isinstance(element, Mapping) else 0
        raise TypeError(
            f"the len of this {type(element).__name__} is only its number of fields. Say what "
            f"counts, as in cost=lambda element: len(element[{key!r}])."
        )
    return len(element)


class _CostStep(Step):
    kind, gives = "general", Priced

    def finish(self, element: Any, result: Any) -> Priced:
        # Not numpy's own numbers, whose sum would wrap around.
        cost = result.item() if getattr(result, "ndim", None) == 0 else result
        if not isinstance(cost, int | float):
            raise TypeError(f"cost must return an int or a float, not a {type(result).__name__}")
        if not 0 <= cost < math.inf:
            raise ValueError(f"a cost must be finite and not negative, not {cost}")
        return new_record(Priced, (cost, element))


class _BudgetStage(ChunkStage[BatchByCost]):
    """Takes `Priced` elements, and gives lists of elements."""

    saved = ("out", "_held", "_cost")
    buffers = ("_held",)
    how_to_hold_less = "give batch_by_cost a smaller budget"

    def setup(self) -> None:
        self._held: list[Any] = []
        self._cost: float = 0
        self._last_size = 1

    def held(self) -> int:
        return len(self._held)

    def needs(self, n: int) -> int:
        if self.scope.on_demand:
            return 1  # The very next element may fill the budget, and even close two batches.
        return n * max(self._last_size, len(self._held))

    def absorb(self, chunk: list[Priced]) -> list[list[Any]]:
        groups, budget = [], self.op.budget
        held, total = self._held, self._cost
        for cost, element in chunk:
            if held and total + cost > budget:
                groups.append(held)
                held, total = [], 0
            held.append(element)
            total += cost
            if total >= budget:
                groups.append(held)
                held, total = [], 0
        self._held, self._cost = held, total
        if groups:
            self._last_size = len(groups[-1])
        return groups

    def flush(self, n: int) -> list[list[Any]]:
        held, self._held, self._cost = self._held, [], 0
        return [held] if held else []
