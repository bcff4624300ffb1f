"""Takes one element at a time through a chain, from a task: awaits, time limits and retries."""

import asyncio
from collections.abc import Callable
from functools import partial
from types import CoroutineType
from typing import Any

from ops.calls.chain import Chain, Suspended, span_name
from ops.calls.options import Policy
from ops.calls.retries import with_retries
from ops.calls.steps import DROP, END
from ops.runtime import Failure, Run, Signal, StageThread, is_stopping

STILL_PENDING = (CoroutineType, asyncio.Future)
"""What is awaited in turn if awaiting gives it. Others, such as a connection, give themselves."""


class Caller:
    """Makes one call after another, in `thread` if the function cannot run on the loop."""

    def __init__(self, run: Run, chain: Chain, thread: StageThread, policy: Policy | None) -> None:
        self.thread = thread
        self._run = run
        self._chain = chain
        self._policy = policy
        self._async_step = chain.steps[0] if chain.steps[0].function.is_async else None
        self.function = chain.steps[0].call
        """How to call an async function, which is always alone in its chain."""
        if chain.meters[0].tracer is not None:
            self.function = partial(_traced_call, chain)
        self._stopwatch = chain.stopwatch if policy is None else None

    def start(self) -> None:
        """Begin a stretch of calls."""
        self.lap(1)

    def stop(self) -> None:
        """End a stretch of calls."""
        self.lap(-1)

    def lap(self, started: int = 0) -> None:
        """Bring the statistics up to date. Once in a slice is enough for the whole stage."""
        if self._stopwatch is not None:
            self._stopwatch.lap(started)

    async def next_slice(self) -> None:
        """Wait for a time slice, which is not being busy."""
        self.stop()
        await self._run.slicer.next_slice()
        self.start()

    async def call(self, element: Any, first: int = 0) -> Any:
        """The outcome of `element` from the step `first` on, which is never `Suspended`."""
        if (policy := self._policy) is not None:
            attempt = partial(self._attempt_in_time, element, policy)
            return await with_retries(attempt, policy, self._chain.meters[0])
        if (step := self._async_step) is None:
            return await self._attempt(element, first)
        try:  # What `_attempt` does for a lone async function, in one frame instead of three.
            result = await self.function(element)
            while isinstance(result, STILL_PENDING):
                result = await result
        except BaseException as error:
            if is_interruption(error):
                raise
            return self.fail(0, element, error)
        return result if step.kind == "map" else self._chain.finish(0, element, result)

    async def call_each(self, elements: list[Any]) -> list[Any]:
        """The outcome of each, with no policy, in one job if they are made in the thread."""
        chain, outcomes, slicer = self._chain, list[Any](), self._run.slicer
        if not (chain.inline or chain.awaits):
            outcomes = await self.in_thread(list, map(chain.call, elements))
        for index, element in enumerate(elements):
            if is_stopping():
                return outcomes[:index]
            if index == len(outcomes):
                if slicer.spent():
                    await slicer.next_slice()
                outcomes.append(await self.call(element))
            elif type(outcomes[index]) is Suspended:
                outcomes[index] = await self.resume(outcomes[index])
        return outcomes

    async def resume(self, suspended: Suspended) -> Any:
        """Await a step's result, and go on through the steps after it."""
        chain, index, now = self._chain, suspended.index, self._run.loop.time
        start = now()
        try:
            if chain.meters[index].tracer is None:
                result = await suspended.take()
            else:
                result = await _traced(chain, index, suspended.take())
            while isinstance(result, STILL_PENDING):
                result = await result
            outcome = chain.finish(index, suspended.element, result)
        except BaseException as error:
            if is_interruption(error):
                raise
            outcome = self.fail(index, suspended.element, error)
        chain.meters[index].busy += now() - start
        stopped = outcome is DROP or outcome is END or type(outcome) is Failure
        if stopped or index + 1 == len(chain.steps):
            return outcome
        if is_stopping():  # It was only left to finish a `finally`.
            return DROP
        return await self._attempt(outcome, index + 1)

    async def in_thread(self, job: Callable[..., Any], *args: object) -> Any:
        """The result of a job that calls the functions. Cancelling leaves the job running."""
        if self._chain.pace.waits and self._run.slicer.spent():
            await self._run.slicer.next_slice()
        future = self._chain.hand_over(self.thread, job, *args)
        try:
            return future.result() if future.done() else await asyncio.shield(future)
        except asyncio.CancelledError:
            future.add_done_callback(_release_failure)
            raise

    async def outlast_timed_out_call(self) -> None:
        """Wait for a call that may still be running in the thread. A checkpoint goes ahead."""
        if self.thread.busy:
            calls = self._run.calls
            stage = calls.leave()
            await self.thread.idle()
            await Signal(self._run).until(lambda: not calls.on_hold)
            if stage is not None:
                calls.enter(stage)

    async def _attempt(self, element: Any, first: int) -> Any:
        chain = self._chain
        if chain.inline:
            outcome = chain.context.run(chain.call, element, first)
        else:
            outcome = await self.in_thread(chain.call, element, first)
        return await self.resume(outcome) if type(outcome) is Suspended else outcome

    async def _attempt_in_time(self, element: Any, policy: Policy) -> Any:
        await self.outlast_timed_out_call()
        if policy.timeout is None:
            return await self._attempt(element, 0)
        try:
            async with asyncio.timeout(policy.timeout):
                return await self._attempt(element, 0)
        except TimeoutError:
            late = f"the call took longer than timeout={policy.timeout:g} seconds"
            return self._chain.fail(0, element, TimeoutError(late))

    def fail(self, index: int, element: Any, error: BaseException) -> Failure:
        """The outcome of a call that has raised `error`."""
        failure = self._chain.fail(index, element, error)
        if is_stopping() and isinstance(error.__context__, asyncio.CancelledError):
            self._run.cleanup.errors.append(failure.error)  # A `finally` of the user's raised it.
        return failure


async def _traced_call(chain: Chain, element: Any) -> Any:
    return await _traced(chain, 0, chain.steps[0].call(element))


async def _traced(chain: Chain, index: int, awaitable: Any) -> Any:
    """Await what the function of a step has returned, as a span of the trace."""
    with chain.meters[index].span("call", span_name(chain.steps[index])):
        result = await awaitable
        while isinstance(result, STILL_PENDING):
            result = await result
        return result


def _release_failure(job: asyncio.Future[Any]) -> None:
    """Nobody waits for `job` any more. A failure's traceback would tie the two in a cycle."""
    if job.exception() is None and type(outcome := job.result()) is Failure:
        outcome.release()


def is_interruption(error: BaseException) -> bool:
    """Whether `error` comes from outside, rather than from the user's code that it passed.

    A `CancelledError` in a task that nobody cancelled is the user's own: their code awaited
    something that was cancelled.
    """
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is not None and task.cancelling() > 0
    return isinstance(error, KeyboardInterrupt | GeneratorExit)
