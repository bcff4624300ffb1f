"""A chain of fused steps: calls their functions, times them, and hands them to their thread."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from itertools import islice
from threading import current_thread
from time import perf_counter
from typing import Any, TypeVar

from ops.calls.fusion import fuse
from ops.calls.steps import DROP, END, Step
from ops.runtime import MOMENT, Failure, Feed, Scope, StageThread, Worker, blame
from ops.runtime.failure import explain_threads
from ops.runtime.meter import Meter, Stopwatch
from ops.runtime.pace import Pace
from ops.runtime.stage_thread import Jobs
from ops.runtime.tracer import Tracer, ended_by

R = TypeVar("R")

_MAX_STRIDE = 16
"""The most calls between two readings of the clock."""

_SWEEPS_PER_SAMPLE = 16

_THREAD_ADVICE = (
    "A sync function runs in a thread of its operator's. If it needs the event loop, or an object "
    'that belongs to the thread of the loop, make it async or pass executor="inline". Or let it '
    "make that object itself, at its first call."
)


@dataclass(slots=True)
class Suspended:
    """The outcome of an element for which a step's function has returned an awaitable."""

    index: int
    element: Any
    awaitable: Awaitable[Any] | None

    def take(self) -> Any:
        """Give up the awaitable, to whoever awaits it."""
        awaitable, self.awaitable = self.awaitable, None
        return awaitable

    def __del__(self) -> None:
        # A thread may return one after its stage has stopped. That is not the user's
        # mistake, so Python should not warn that it was never awaited.
        if isinstance(self.awaitable, Coroutine):
            self.awaitable.close()


_EXCEPTIONAL = (Failure, Suspended)


def runs_on_loop(steps: Sequence[Step]) -> bool:
    """Whether the loop is the home of these steps, which have one executor. If not, a thread is."""
    executor = steps[0].executor
    harmless = executor == "auto" and all(step.function.is_harmless for step in steps)
    return harmless or executor == "inline"


def meters_of(last: Meter, steps: Sequence[Step]) -> list[Meter]:
    """The meter of each step, given that of the last: the same ones as if they were not fused."""
    meters = [last]
    for step in reversed(steps[:-1]):
        meters.append(meters[-1].child(0, step.label))
    return meters[::-1]


def _trace_call(tracer: Tracer, step: Step, start: float, outcome: Any) -> None:
    if type(outcome) is Failure:
        tracer.record("call", start, span_name(step), ended_by(type(outcome.error)))
    elif not step.function.is_async:  # That has not run yet. Awaiting it is the call.
        tracer.record("call", start, span_name(step))


def span_name(step: Step) -> str:
    """What a trace calls a call. An operator with several functions has a part for each."""
    return f"{step.label.name}: {step.label.part}" if step.label.part else step.label.name


class Chain:
    """The steps of one stage, which all have the same executor.

    An element's *outcome* is its value, `DROP`, `END`, a `Failure` or `Suspended`.
    """

    def __init__(
        self, scope: Scope, steps: Sequence[Step], *, aside: bool = False, pace: type[Pace] = Pace
    ) -> None:
        self.steps = [step.start() for step in steps]
        self.meters = meters_of(scope.meter, steps)
        self._counted = [not step.label.part for step in steps[:-1]] + [False]
        """Whether to count what each step gives. The stage does that for the last."""
        self._aside = aside
        """Whether it only assists the operator's main function, whose executor `stats` shows."""
        self.inline = runs_on_loop(steps)
        self.awaits = steps[0].function.is_async
        """Whether a function has been seen to return an awaitable."""
        self.context = scope.run.context.copy()
        self.pace = scope.meter.paces.setdefault(steps[-1].label.part, pace())
        self.stopwatch = Stopwatch(self.meters[0], scope.run.loop.time) if self.awaits else None
        """Times the calls of an async function, which is always alone in its chain."""
        self._slicer = scope.run.slicer
        self._sampled = [1e-9] * (len(steps) + 1)
        """The seconds of each step, and last of the feed, in the calls that were timed alone."""
        self._stride = _MAX_STRIDE
        self._fused = fuse(tuple([step.kind for step in steps]))
        self._sweeps = 0

    def hand_over(
        self, thread: StageThread, job: Callable[..., R], *args: object, owned: Jobs | None = None
    ) -> asyncio.Future[R]:
        """Give a job to `thread`. If the calls have been quick, wait for it within the slice."""
        if not self.pace.waits or thread.busy:
            return thread.submit(job, *args, owned=owned)
        wait = max(0.0, self._slicer.lend() - perf_counter()) + MOMENT
        if not (future := thread.submit(job, *args, owned=owned, wait=wait)).done():
            self.pace.was_late()
        return future

    def call(self, element: Any, first: int = 0) -> Any:
        """The outcome of `element`, from the step `first` on."""
        where = "thread" if isinstance(current_thread(), Worker) else "inline"
        start = now = perf_counter()
        for index in range(first, len(self.steps)):
            step = self.steps[index]
            try:
                result = step.call(element)
            except BaseException as error:
                if self.is_ctrl_c(error):
                    raise
                element = self.fail(index, element, error)
            else:
                conclude = self.suspend if step.must_await(type(result)) else self.finish
                element = conclude(index, element, result)
            before, now = now, perf_counter()
            meter = self.meters[index]
            meter.busy += now - before
            if meter.tracer is not None:
                _trace_call(meter.tracer, step, before, element)
                now = perf_counter()  # Or the next step would be charged for the tracing.
            if not self._aside:
                meter.executor = where
            self._sampled[index] += now - before
            if element is DROP or element is END or type(element) in _EXCEPTIONAL:
                break
        self.pace.record(1, now - start)
        return element

    def must_yield(self) -> bool:
        """Whether to wait for the next slice before making calls."""
        slicer = self._slicer
        return slicer.spent() if self.inline or not self.pace.sweeps else not slicer.can_lend()

    def sweep(self, feed: Feed, out: list[Any]) -> Any:
        """Take elements from `feed` through the steps to `out`, until the slice ends.

        Returns `DROP`, or the outcome of the last element if that is not yet in `out`.
        """
        inputs, sampled, outcome = feed.elements, 0, DROP
        # Now and then one goes the general way, which tells how the steps share the time.
        self._sweeps += 1
        if self._sweeps % _SWEEPS_PER_SAMPLE == 1:
            start = perf_counter()
            for element in islice(inputs, 1):
                self._sampled[-1] += perf_counter() - start
                sampled, outcome = 1, self.call(element)
            if outcome is END or type(outcome) in _EXCEPTIONAL:
                feed.count()
                return outcome
            if outcome is not DROP:
                out.append(outcome)

        start, limit = perf_counter(), feed.limit - sampled
        if feed.is_endless:
            inputs = islice(inputs, limit)
        dropped: list[int] = []
        blocks, deadline = -(-limit // self._stride), self._slicer.deadline
        stop = self._fused(self, inputs, blocks, self._stride, deadline, out.append, dropped)
        seconds = perf_counter() - start
        scale = seconds / sum(self._sampled if feed.is_endless else self._sampled[:-1])
        if calls := feed.count(self._sampled[-1] * scale) - sampled:
            self.pace.record(calls, seconds)
            self._stride = min(_MAX_STRIDE, 1 + int(calls * (MOMENT / 4) / (seconds + 1e-9)))
            self._count(calls, scale, dropped, stop[0] if stop else None)
            if (tracer := self.meters[0].tracer) is not None:
                names = " + ".join(step.label.name for step in self.steps)
                tracer.record("call", start, names, {"elements": calls})
        return DROP if stop is None else stop[1]

    def finish(self, index: int, element: Any, result: Any) -> Any:
        """The outcome of one step, given its function's result."""
        try:
            outcome = self.steps[index].finish(element, result)
        except Exception as error:
            return self.fail(index, element, error)
        if self._counted[index] and outcome is not DROP and outcome is not END:
            self.meters[index].elements += 1
        return outcome

    def fail(self, index: int, element: Any, error: BaseException) -> Failure:
        """The outcome of a step that raised."""
        failure = blame(self.meters[index], error, self.steps[index].blamed(element))
        if isinstance(current_thread(), Worker):
            explain_threads(failure.error, _THREAD_ADVICE)
        return failure

    def suspend(self, index: int, element: Any, awaitable: Any) -> Suspended:
        """The outcome of a step whose result has to be awaited."""
        self.awaits = True
        self.pace.saw_awaitable()
        return Suspended(index, element, awaitable)

    @staticmethod
    def is_ctrl_c(error: BaseException) -> bool:
        """Whether `error` is the user's key press, which never reaches a worker thread."""
        return isinstance(error, KeyboardInterrupt) and not isinstance(current_thread(), Worker)

    def _count(self, calls: int, scale: float, dropped: list[int], stopped: int | None) -> None:
        """Share a sweep's elements and seconds out among the steps' meters."""
        for index, meter in enumerate(self.meters):
            calls -= dropped[index] + (index == stopped)
            meter.elements += calls * self._counted[index]
            meter.busy += self._sampled[index] * scale
