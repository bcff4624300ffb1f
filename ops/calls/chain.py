"""A chain of fused steps: calls their functions, times them, and knows where they belong."""

import re
from collections.abc import Coroutine, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import length_hint
from time import perf_counter
from typing import Any

from ops.calls.fusion import fuse, is_coroutine
from ops.calls.steps import DROP, END, Step
from ops.runtime import MOMENT, Failure, Scope, annotate, blame
from ops.runtime.meter import Meter, Stopwatch
from ops.runtime.placement import STALL, Profile, Usage, current_profile

_MAX_STRIDE = 16
"""Calls between two readings of the clock: so many slow calls can reach the loop, at most."""

_SWEEPS_PER_SAMPLE = 16

_ABOUT_THREADS = re.compile(r"\bthread|event loop", re.IGNORECASE)
_THREAD_ADVICE = (
    'Under executor="auto" a function moves between a worker thread and the event loop. If it '
    'needs the loop, make it async or pass executor="inline"; if it needs one thread of its own, '
    'pass executor="thread".'
)


@dataclass(slots=True)
class Suspended:
    """The outcome of an element for which a step's function has returned a coroutine."""

    index: int
    element: Any
    coroutine: Coroutine[Any, Any, Any]

    def __del__(self) -> None:
        # A thread may return one after its stage has stopped. That is not the user's
        # mistake, so Python should not warn that it was never awaited.
        self.coroutine.close()


_EXCEPTIONAL = (Failure, Suspended)


@lru_cache(maxsize=4096)
def _profile(identities: tuple[Hashable, ...]) -> Profile:
    return Profile()


def profile_of(steps: Sequence[Step]) -> Profile:
    """What this and earlier runs have learnt of the cost of these steps together."""
    return _profile(tuple([step.function.identity for step in steps]))


def meters_of(last: Meter, steps: Sequence[Step]) -> list[Meter]:
    """The meter of each step, given that of the last: the same ones as if they were not fused."""
    meters = [last]
    for step in reversed(steps[:-1]):
        meters.append(meters[-1].child(0, step.label))
    return meters[::-1]


class Chain:
    """The steps of one stage, which all have the same executor.

    An element's *outcome* is its value, `DROP`, `END`, a `Failure` or `Suspended`.
    """

    def __init__(self, scope: Scope, steps: Sequence[Step]) -> None:
        self.steps = [step.start() for step in steps]
        self.meters = meters_of(scope.meter, steps)
        self._counted = [not step.label.part for step in steps[:-1]] + [False]
        """Whether to count what each step gives. The stage does that for the last."""
        self.executor = steps[0].executor
        self.awaits = steps[0].function.is_async
        """Whether a function has been seen to return a coroutine."""
        self.context = scope.run.context.copy()
        self.profile = Profile()
        if self.executor == "auto":
            # Each inner dataset of a run brings new closures, which cost what the last ones did.
            code = tuple([step.function.code for step in steps])
            if code not in scope.meter.profiles:
                scope.meter.profiles[code] = profile_of(steps)
            self.profile = scope.meter.profiles[code]
            self.context.run(current_profile.set, self.profile)
        self.stopwatch = Stopwatch(self.meters[0], scope.run.loop.time) if self.awaits else None
        """Times the calls of an async function, which is always alone in its chain."""
        self._slicer = scope.run.slicer
        self._sampled = [1e-9] * len(steps)
        """The seconds of each step in the calls that were timed one by one."""
        self._stride = _MAX_STRIDE
        self._usage: Usage | None = None
        self._usage_turn = -1
        self._fused = fuse(tuple([step.kind for step in steps]))
        self._sweeps = 0

    @property
    def inline(self) -> bool:
        """Whether the functions should be called on the loop now."""
        return self.profile.cheap if self.executor == "auto" else bool(self.executor == "inline")

    def call_in_thread(self, element: Any, first: int = 0) -> Any:
        """The outcome of `element`, from the step `first` on. For a worker thread."""
        outcome, seconds, index = self._call(element, first, "thread")
        self.profile.tried(seconds, complete=index == len(self.steps) - 1)
        return outcome

    def call_on_loop(self, element: Any, first: int = 0) -> Any:
        """The outcome of `element`, from the step `first` on. For the loop's thread."""
        self._note_usage()
        outcome, seconds, _ = self.context.run(self._call, element, first, "inline")
        self._learn_cost(1, seconds)
        return outcome

    def sweep(self, pending: list[Any], out: list[Any]) -> Any:
        """On the loop, move elements from `pending` to `out` until the slice ends.

        Returns `DROP`, or the outcome of the last element if that is not yet in `out`.
        """
        # Now and then one goes the general way, which tells how the steps share the time.
        self._sweeps += 1
        if self._sweeps % _SWEEPS_PER_SAMPLE == 1:
            outcome = self.call_on_loop(pending.pop(0))
            if outcome is END or type(outcome) in _EXCEPTIONAL:
                return outcome
            if outcome is not DROP:
                out.append(outcome)
            if not pending or not self.inline or perf_counter() > self._slicer.deadline:
                return DROP
        self._note_usage()
        start = perf_counter()
        inputs = iter(pending)
        dropped: list[int] = []
        pace = -(-len(pending) // self._stride), self._stride, self._slicer.deadline
        stop = self.context.run(self._fused, inputs, *pace, out.append, dropped, self.steps)
        seconds = perf_counter() - start
        calls = len(pending) - length_hint(inputs)
        del pending[:calls]
        self._learn_cost(calls, seconds)
        self._count(calls, seconds, dropped, stop[0] if stop else None)

        if stop is None:
            return DROP
        index, element, result = stop
        if isinstance(result, BaseException):
            return self.fail(index, element, result)
        return END if result is END else self._suspend(index, element, result)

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
        if self.executor == "auto" and _ABOUT_THREADS.search(" ".join(map(repr, error.args))):
            annotate(failure.error, _THREAD_ADVICE)
        return failure

    def _call(self, element: Any, first: int, where: str) -> tuple[Any, float, int]:
        """The outcome, the seconds that it took, and the last step that was called."""
        start = now = perf_counter()
        for index in range(first, len(self.steps)):
            try:
                result = self.steps[index].call(element)
            except BaseException as error:
                if where == "inline" and isinstance(error, KeyboardInterrupt):
                    raise
                element = self.fail(index, element, error)
            else:
                if is_coroutine(type(result)):
                    element = self._suspend(index, element, result)
                else:
                    element = self.finish(index, element, result)
            before, now = now, perf_counter()
            meter = self.meters[index]
            meter.busy += now - before
            meter.executor = where
            self._sampled[index] += now - before
            if element is DROP or element is END or type(element) in _EXCEPTIONAL:
                break
        return element, now - start, index

    def _suspend(self, index: int, element: Any, coroutine: Any) -> Suspended:
        self.awaits = True
        return Suspended(index, element, coroutine)

    def _note_usage(self) -> None:
        """Read the thread's counters once in a turn, to tell later what has caused a stall."""
        if self._usage_turn != self._slicer.turn and self.executor == "auto":
            self._usage, self._usage_turn = Usage.now(), self._slicer.turn

    def _learn_cost(self, calls: int, seconds: float) -> None:
        """After calls on the loop, decide how often to read the clock, and whether to stay."""
        fitting = calls * (MOMENT / 4) / (seconds + 1e-9)
        self._stride = _MAX_STRIDE if fitting > _MAX_STRIDE else int(fitting) or 1
        if seconds <= STALL:
            self.profile.ran(calls)
        elif self._usage is not None and not self._usage.explains_stall():
            self.profile.stalled(seconds)

    def _count(self, calls: int, seconds: float, dropped: list[int], stopped: int | None) -> None:
        """Share a sweep's elements and seconds out among the steps' meters."""
        meters, sampled = self.meters, self._sampled
        if len(meters) > 1:
            scale = seconds / sum(sampled)
            for index in range(len(meters) - 1):
                calls -= dropped[index] + (index == stopped)
                meters[index].elements += calls * self._counted[index]
                meters[index].busy += sampled[index] * scale
            seconds = sampled[-1] * scale
        meters[-1].busy += seconds
