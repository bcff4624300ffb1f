"""Answers one batch of requests: collates them, calls the function and deals out its results."""

import asyncio
from collections.abc import Iterable
from typing import Any, NamedTuple

from ops.calls import Caller, Chain, Step
from ops.elements import rows
from ops.operators.batch import is_heavy
from ops.runtime import Failure, Run, StageThread, annotate, blame, resolve

_MISFIT = (
    "This request cannot be collated with the others of its batch. If requests may differ, give "
    "the Batcher collate=list or collate=pad_and_stack."
)


class Request(NamedTuple):
    value: Any
    reply: asyncio.Future[Any]
    deadline: float
    """When it has waited long enough for others to join it."""
    cost: float
    """How much of `batch_size` it takes up."""


class Collated(NamedTuple):
    """A batch, with the number of requests in it."""

    size: int
    element: Any


class AnswerStep(Step):
    """Takes a `Collated` batch, and gives a list with a result for each request."""

    kind = "general"

    def finish(self, element: Collated, result: Any) -> Any:
        results = rows.of_result(result, "the result")
        if (count := len(results)) != element.size:
            raise ValueError(
                f"batch_func returned {count} results for {element.size} requests. It must return "
                "one for each, in order: a list, or a structure of arrays."
            )
        return results


class Chains(NamedTuple):
    """What all the slots of a batcher call."""

    answer: Chain
    collate: Chain
    collate_heavy: Chain


class Slot:
    """Serves one batch at a time, with one thread."""

    def __init__(
        self,
        run: Run,
        chains: Chains,
        thread: StageThread,
        sizes: dict[int, int],
        call_timeout: float | None,
    ) -> None:
        self.thread = thread
        """It is still busy after `serve` if a call that timed out goes on there."""
        self._answer, self._light, self._heavy = (Caller(run, c, thread, None) for c in chains)
        self._meter = chains.answer.meters[0]
        self._sizes = sizes
        self._call_timeout = call_timeout

    async def serve(self, requests: list[Request]) -> int:
        """Reply to every request, and return how many the function has answered."""
        try:
            if type(batch := await self._collate(requests)) is Failure:
                return await self._serve_mixed(requests)
            return await self._call(requests, batch)
        except TimeoutError:  # Never the function's own, which would be inside a Failure.
            late = f"the call took longer than call_timeout={self._call_timeout:g} seconds"
            reject(requests, blame(self._meter, TimeoutError(late)).release())
            return 0

    async def _collate(self, requests: list[Request]) -> Any:
        values = [request.value for request in requests]
        caller = self._heavy if is_heavy(values) else self._light
        return await caller.call(values)

    async def _call(self, requests: list[Request], batch: Any) -> int:
        count = len(requests)
        self._sizes[count] = self._sizes.get(count, 0) + 1
        self._answer.start()
        try:
            async with asyncio.timeout(self._call_timeout):
                results = await self._answer.call(Collated(count, batch))
        finally:
            self._answer.stop()
        if type(results) is Failure:
            reject(requests, results.release())
            return 0
        for request, result in zip(requests, results, strict=True):
            if isinstance(result, BaseException):
                reject([request], blame(self._meter, result).error)
            else:
                resolve(request.reply, result)
        return count

    async def _serve_mixed(self, requests: list[Request]) -> int:
        """Serve requests that do not all go together.

        Only the function knows which are the odd ones, for they may be first, or the most.
        So it is offered each group, largest first, and the rest fail once it has taken one.
        """
        groups = []
        while requests:
            group: list[Request] = []
            requests = await self._gather(group, requests)
            groups.append(group)

        taken: list[Request] = []
        for group in sorted(filter(None, groups), key=len, reverse=True):
            if taken:
                for request in group:
                    await self._reject_misfit(request, taken)
            elif await self._serve_group(group):
                taken = group
        return len(taken)

    async def _gather(self, group: list[Request], others: list[Request]) -> list[Request]:
        """Add to `group` each of `others` that fits. Return those that might fit elsewhere."""
        await asyncio.sleep(0)  # There may be many attempts, all on the loop.
        outcome = await self._collate(group + others)
        if type(outcome) is not Failure:
            group += others
        elif half := len(others) // 2:
            left = await self._gather(group, others[:half])
            return left + await self._gather(group, others[half:])
        elif group:
            return others
        else:
            reject(others, outcome.release())
        return []

    async def _serve_group(self, group: list[Request]) -> int:
        if all(request.reply.done() for request in group):  # They have left, or it has closed.
            return 0
        batch = await self._collate(group)
        if type(batch) is not Failure:
            return await self._call(group, batch)
        reject(group, batch.release())
        return 0

    async def _reject_misfit(self, request: Request, taken: list[Request]) -> None:
        await asyncio.sleep(0)
        outcome = await self._collate([*taken, request])
        if type(outcome) is Failure:
            annotate(outcome.error, _MISFIT)
            reject([request], outcome.release())
        else:
            await self._serve_group([request])


def reject(requests: Iterable[Request], error: BaseException) -> None:
    """Raise `error` to the callers of these requests, but for those who have gone."""
    for request in requests:
        if not request.reply.done():
            request.reply.set_exception(error)
