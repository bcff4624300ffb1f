"""Makes the calls of `map_batch`, and halves a refused batch until the bad elements stand alone."""

from typing import Any, NamedTuple

from ops.calls.backoff import retry_after
from ops.calls.chain import Chain
from ops.calls.costly_caller import CostlyCaller
from ops.calls.options import Policy, RemoteAttempts, matches
from ops.calls.retries import withdraw
from ops.calls.steps import DROP, Step
from ops.elements import rows
from ops.runtime import Failure, Scope, StageThread, blame, is_stopping

Group = list[tuple[Any, ...]]
"""The places of one batch, in order, as plain data. Each is one of these:

    ("input", element)          It has no outcome yet.
    ("value", result)
    ("failed", error, element)  By this operator.
    ("error", error, element)   By one upstream. It only keeps its place in the order.

A call replaces inputs as their outcomes come. So a checkpoint that is taken between the two
halves of a batch holds the results of the first.
"""


class BatchStep(Step):
    """Takes a collated batch, and gives a list of results."""

    kind = "general"

    def finish(self, element: Any, result: Any) -> list[Any]:
        return rows.of_result(result, "the result of batch_func")


class _Member(NamedTuple):
    """An input, with its place in the group and its cost in each limit."""

    place: int
    element: Any
    prices: list[float]


class BatchCaller(CostlyCaller):
    """Its element is a `Group`, and so is its outcome."""

    def __init__(
        self,
        scope: Scope,
        chain: Chain,
        thread: StageThread,
        policy: Policy,
        remote: RemoteAttempts | None,
    ) -> None:
        super().__init__(scope, chain, thread, policy, remote)
        assert policy.batching is not None
        collate, self._split_on = policy.batching
        label = chain.steps[0].label.for_part("collate")
        step = Step(collate, "inline" if self._inline else "auto", label)
        self._collator = None if collate.original is list else self._caller_aside(step)

    async def call(self, element: Group, first: int = 0) -> Any:
        await self.outlast_timed_out_call()  # The cost functions need its thread.
        batches = [await self._members(element)]
        while batches and not is_stopping():
            if (batch := batches.pop()) and not await self._settle(batch, element):
                half = len(batch) // 2
                batches += [batch[half:], batch[:half]]
        return DROP if is_stopping() else element

    async def _members(self, group: Group) -> list[_Member]:
        """The inputs of `group`, but for those that fail for want of a cost."""
        members = [_Member(i, each[1], []) for i, each in enumerate(group) if each[0] == "input"]
        for pricer in self._pricers:
            prices = await pricer.call_each([member.element for member in members])
            for member, price in zip(members, prices, strict=False):  # Stopping cuts them short.
                if type(price) is Failure:
                    group[member.place] = "failed", price.release(), member.element
                else:
                    member.prices.append(price)
            members = [member for member in members if group[member.place][0] == "input"]
        return members

    async def _settle(self, batch: list[_Member], group: Group) -> bool:
        """Give each of `batch` its outcome in `group`. Return false if it must be halved first."""
        totals = [sum(each) for each in zip(*[member.prices for member in batch], strict=True)]
        error: BaseException | None = self._set_costs(totals)
        if error is None:
            policy = self._policy
            if len(batch) > 1:
                policy = policy._replace(retry_on=self._retries_whole)
            outcome = await self._with_retries([member.element for member in batch], policy)
            if type(outcome) is not Failure:
                self._deal_out(outcome, batch, group)
                return True
            error = withdraw(outcome, self._scope.meter)
            try:
                splits = len(batch) > 1 and await matches(error, self._split_on)
            except Exception as other:
                other.__context__, error, splits = error, other, False
        else:
            splits = len(batch) > 1
        if not splits:
            self._deal_out([error] * len(batch), batch, group)
        return not splits

    def _deal_out(self, results: list[Any], batch: list[_Member], group: Group) -> None:
        if len(results) != len(batch):
            error = ValueError(
                f"batch_func returned {len(results)} results for {len(batch)} elements. It must "
                "return one for each, in order: a list, or a structure of arrays."
            )
            results = [error] * len(batch)
        meter = self._scope.meter
        for member, result in zip(batch, results, strict=True):
            if isinstance(result, BaseException):
                group[member.place] = "failed", blame(meter, result).release(), member.element
            else:
                group[member.place] = "value", result

    async def _attempt_in_time(self, element: list[Any], policy: Policy) -> Any:
        batch = element[:]  # Anew for each attempt, as the function may change it.
        if self._collator is not None:
            await self.outlast_timed_out_call()
            if type(batch := await self._collator.call(batch)) is Failure:
                return batch
        return [] if is_stopping() else await super()._attempt_in_time(batch, policy)

    async def _retries_whole(self, error: BaseException) -> bool:
        """Whether to try a batch of several again, before any halving."""
        # One that was refused for what it holds would only be refused again. But the user may
        # have named the error in `retry_on` as well, or the server may ask us to come back.
        retry_on = self._policy.retry_on
        may_pass = retry_on != (Exception,) or retry_after(error)
        if not may_pass and await matches(error, self._split_on):
            return False
        return await matches(error, retry_on)
