"""The rate limits of one operator, and what a call costs in each."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from ops.calls.functions import Function
from ops.calls.permits import Costs, Lane, Limit
from ops.calls.steps import Executor, Step
from ops.runtime import Label


class Priced(NamedTuple):
    """A limit with the function that gives an element's cost. With none, a call costs 1."""

    limit: Limit
    cost: Function | None

    def __repr__(self) -> str:
        return repr(self.limit) + (f".by({self.cost.name})" if self.cost else "")


class Limits:
    """All the stages of the operator wait in one lane, whichever run they belong to."""

    def __init__(self, priced: Sequence[Priced]) -> None:
        self._priced = priced
        self.by_cost = [each for each in priced if each.cost is not None]
        self.lane = Lane(each.limit for each in priced)

    def cost_steps(self, label: Label, *, inline: bool) -> list[Step]:
        """For each limit of `by_cost`, the step that gives an element's cost."""
        return [_CostStep(each, "inline" if inline else "auto", label) for each in self.by_cost]

    def costs(self, totals: Iterable[float]) -> Costs:
        """Those of one call, given what its elements cost in each limit of `by_cost`."""
        costs, totals = dict.fromkeys(self.lane.limits, 0.0), iter(totals)
        for limit, cost in self._priced:
            costs[limit] += 1 if cost is None else next(totals)
        return costs

    def pause(self, seconds: float) -> None:
        """Pause every one."""
        for limit in self.lane.limits:
            limit.pause(seconds)

    def __repr__(self) -> str:
        return " and ".join(map(repr, self._priced))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def excess(costs: Costs) -> ValueError | None:
    """The error for a call that could never be let through, if it is one."""
    return next(
        (too_costly(*each) for each in costs.items() if not each[0].can_hold(each[1])), None
    )


def too_costly(limit: Limit, cost: float) -> ValueError:
    """The error for a cost that `limit` cannot hold."""
    return ValueError(
        f"a cost of {cost:.12g} is more than {limit!r} ever allows. Split the work, or raise the "
        "count together with its period."
    )


class _CostStep(Step):
    kind = "general"

    def __init__(self, priced: Priced, executor: Executor, label: Label) -> None:
        assert priced.cost is not None
        super().__init__(priced.cost, executor, label.for_part("cost"))
        self._priced = priced

    def finish(self, element: Any, result: Any) -> float:
        if not isinstance(result, numbers.Real):
            raise TypeError(f"the cost for {self._priced!r} must be a number, not {result!r}")
        if not 0 <= (cost := float(result)) < math.inf:
            raise ValueError(
                f"the cost for {self._priced!r} must be finite and not negative, not {result!r}"
            )
        if not self._priced.limit.can_hold(cost):
            raise too_costly(self._priced.limit, cost)
        return cost
