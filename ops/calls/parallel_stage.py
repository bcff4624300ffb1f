"""Runs the calls of an ordered window in this process: in tasks, and in their threads."""

import asyncio
import os
from collections import deque
from functools import cached_property, partial
from time import perf_counter, thread_time
from typing import Any

from ops.calls.caller import STILL_PENDING, Caller, is_interruption
from ops.calls.callers import new_caller
from ops.calls.chain import Chain, Suspended
from ops.calls.options import CallOptions, RemoteAttempts
from ops.calls.saved import running
from ops.calls.steps import DROP, Step
from ops.calls.window import NO_KEY, Call, OrderedWindow
from ops.runtime import (
    AUTOTUNE,
    Failure,
    ListFeed,
    ParallelismTuner,
    Scope,
    Signal,
    Stage,
    StageThread,
    take_first,
)
from ops.runtime.compat import copy_deque, has_gil
from ops.runtime.pace import Pace, ParallelPace
from ops.runtime.threads import post, resolve

_WINDOW_PER_CALL = 4
_QUEUED_FOR_A_BATCH = 64
"""How many more calls may queue if a batch needs them anyway, so that the loop wakes less often."""
_MAX_TUNED_TASKS = 1024
_MAX_TUNED_THREADS = 64
_SWITCHES_IN_A_FULL_TURN = 32
"""If so many runners follow one another in a turn of the loop, none of it is the host's."""

_UNKNOWN = object()
"""Stands for the input of a call that a sweep has begun."""


def _tuner_for(step: Step) -> ParallelismTuner:
    if step.function.is_async:
        return ParallelismTuner(_MAX_TUNED_TASKS)
    return ParallelismTuner(_MAX_TUNED_THREADS, cores=os.cpu_count())


class ParallelMapStage(OrderedWindow):
    """Up to `_limit` tasks, the runners, each make one call after another."""

    def __init__(
        self,
        scope: Scope,
        upstream: Stage,
        step: Step,
        options: CallOptions,
        remote: RemoteAttempts | None = None,
    ) -> None:
        super().__init__(scope, upstream, step, options)
        self._remote = remote
        if remote is not None:
            self.inputs.append(remote)
        overlaps = options.parallelism not in (None, 1) and not has_gil()
        self._chain = Chain(scope, [step], pace=ParallelPace if overlaps else Pace)
        self._policy = options.policy
        self._tuner = None
        if options.parallelism == AUTOTUNE:
            self._tuner = _tuner_for(step)
        self._limit = self._tuner.limit if self._tuner else options.parallelism or 1
        self.meter.parallelism = self._limit
        loop_decides = options.policy or options.key or upstream.rate_limited
        self._threads_go_on = not (step.function.is_async or loop_decides)
        """Whether a thread may go from call to call, as the loop has nothing to decide between."""
        self._queues_none = upstream.rate_limited or self._costly
        """Whether an element is taken only once there is a runner for it."""
        self._is_plain = step.function.is_async and step.kind == "map"
        self._is_plain &= not (loop_decides or self._tuner)

        self._active = 0
        """How many runners are not idle."""
        self._idle: list[tuple[asyncio.Task[Any] | None, asyncio.Future[None]]] = []
        """Each idle runner, with the future that wakes it."""
        self._last_caller: Caller | None = None
        self._turn = -1
        self._switches = 0
        """How often in that turn of the loop one runner has followed another."""
        self._release_posted = False
        self._needed_together = 0
        self._timings: deque[tuple[int, float, bool, bool, float]] = deque()
        """What threads have to tell the tuner: the arguments of `_tune`, for each call."""

    def _can_sweep(self) -> bool:
        """Whether the function is so cheap that nothing beats calling it in a plain loop."""
        chain = self._chain
        quick = chain.inline or chain.pace.sweeps
        return quick and not (chain.awaits or self._policy or self._keyed)

    def _free_places(self) -> int:
        window = _WINDOW_PER_CALL * self._limit
        if self._threads_go_on:
            window += min(self._needed_together, _QUEUED_FOR_A_BATCH)
        if self._can_sweep():
            window = 0 if self._admitted else max(window, self._asked)
        elif (
            type(pace := self._chain.pace) is ParallelPace
            and self._threads_go_on
            and not self._chain.awaits
        ):
            window = max(window, min(self._asked, self._limit * pace.calls_ahead))
        # Only a number of calls that the user gave may exceed the byte limit.
        free = self._places_within(window, 1 if self._tuner else self._limit)
        return min(free, self._limit - self._active) if self._queues_none else free

    async def _admit_pending(self, count: int) -> None:
        if self._admitted or not self._can_sweep():
            await super()._admit_pending(count)
        elif self._chain.must_yield():
            await self.run.slicer.next_slice()
        else:
            self._sweep()

    def _sweep(self) -> None:
        chain, feed, outputs = self._chain, ListFeed(self._pending), list[Any]()
        job = partial(chain.sweep, feed, outputs)
        future = None if chain.inline else chain.hand_over(self._sweeping_thread, job)
        if future is None or future.done():
            outcome = chain.context.run(job) if future is None else future.result()
        else:
            # One call has turned out slow. It becomes a call like any other, and frees the rest.
            feed.interrupt()
            outcome = DROP
            self._admit(late := Call(_UNKNOWN), started=True)
            self._active += 1
            self.run.calls.enter(self, future)
            future.add_done_callback(partial(self._sweep_done, late, outputs))
        self._pending = feed.rest[:]
        self.items += take_first(outputs, len(outputs))
        if type(outcome) is Suspended:
            self._admit(Call(outcome, before=running(outcome.element, False)))
        elif outcome is not DROP:
            self.failure = outcome

    def _sweep_done(self, call: Call, outputs: list[Any], job: asyncio.Future[Any]) -> None:
        self._active -= 1
        if job.exception() is None and not self.stopped:
            if type(outcome := outputs.pop() if outputs else job.result()) is Suspended:
                call.element, call.before = outcome, running(outcome.element, False)
                self._runnable.appendleft(call)
            else:
                self._record(call, outcome)
            self._start_runners()
            self._release()
        self.run.calls.leave(job)

    @cached_property
    def _sweeping_thread(self) -> StageThread:
        return self._shared_thread()

    def _shared_thread(self) -> StageThread:
        """One that has a worker only during a job, so that there are as many as calls overlap."""
        thread = self.thread(self._chain.context)
        thread.release()
        return thread

    def can_be_cut(self) -> bool:
        may_redo = self.run.calls.may_redo and not self._costly
        return may_redo and all(each.is_intact() for each in self._unfinished_inputs())

    def _start_runners(self) -> None:
        for _ in range(min(len(self._runnable), self._limit - self._active)):
            self._active += 1
            if self._idle:
                task, wake = self._idle.pop()
                self.run.calls.enter(self, task)
                resolve(wake)
            else:
                self.spawn(self._run(), calls=True)

    async def _run(self) -> None:
        thread, loop = self._shared_thread(), self.run.loop
        caller = new_caller(self.scope, self._chain, thread, self._policy, self._remote)
        calls = self.run.calls
        while not self.stopped:
            caller.start()
            await (self._make_plain_calls if self._is_plain else self._make_calls)(caller)
            caller.stop()
            calls.leave(asyncio.current_task(loop))
            if calls.on_hold:
                await Signal(self.run).until(lambda: not calls.on_hold)
                calls.enter(self)
            elif not self.stopped:
                self._active -= 1
                if self._queues_none:
                    self._room.notify()
                self._idle.append((asyncio.current_task(loop), wake := loop.create_future()))
                await wake

    async def _make_calls(self, caller: Caller) -> None:
        """Go on until no call is runnable, fewer runners are wanted, or calls are on hold."""
        runnable, calls, tuner = self._runnable, self.run.calls, self._tuner
        while runnable and self._active <= self._limit and not self.stopped:
            if calls.on_hold and not self._has_half_made_call():
                return
            if self._threads_go_on and self._may_call_in_thread():
                call = await caller.in_thread(self._make_calls_in_thread)
                self._tune_by_timings()
            else:
                call = self._next_call()
            if call is None:
                continue
            if tuner is not None:
                round_, start = tuner.round, self.run.loop.time()
            element = call.element
            resumes = type(element) is Suspended
            self._record(call, await (caller.resume(element) if resumes else caller.call(element)))
            del element
            if tuner is not None:
                succeeded = type(call.outcome) is not Failure
                self._tune(round_, self.run.loop.time() - start, succeeded, not self.items)
            if not self.items:  # Otherwise the consumer's next pull does it, for many at once.
                self._release()
            if self._policy is not None:
                await caller.outlast_timed_out_call()  # It keeps its place and its key.
            if call.key is not NO_KEY and not self.stopped:
                self._unblock(call.key)
            if self._must_yield(caller):
                await caller.next_slice()

    async def _make_plain_calls(self, caller: Caller) -> None:
        """`_make_calls` for an async `map` with no options, whose quick calls feel every frame."""
        runnable, calls, function = self._runnable, self.run.calls, caller.function
        while runnable and not (self.stopped or calls.on_hold):
            call = runnable.popleft()
            try:
                result = await function(call.element)
                while isinstance(result, STILL_PENDING):
                    result = await result
                self._record(call, result)
            except BaseException as error:
                if is_interruption(error):
                    raise
                self._record(call, caller.fail(0, call.element, error))
            if not self.items:
                self._release()
            if self._must_yield(caller):
                await caller.next_slice()

    def _next_call(self) -> Call | None:
        try:
            return self._runnable.popleft()
        except IndexError:  # A thread may take the last one at any moment.
            return None

    def _has_half_made_call(self) -> bool:
        """Whether a coroutine waits to be run, which a checkpoint could not hold."""
        return any(type(call.element) is Suspended for call in copy_deque(self._runnable))

    def _must_yield(self, caller: Caller) -> bool:
        """Count a call that has ended, and say whether its runner has held the loop too long."""
        slicer = self.run.slicer
        if self._last_caller is caller:  # If another has run since, this one has let the loop poll.
            if slicer.spent():
                return True
        elif self._switches < _SWITCHES_IN_A_FULL_TURN:
            self._switches += 1
        elif self._switches == _SWITCHES_IN_A_FULL_TURN:
            self._switches += 1
            slicer.skip_host_turns()  # While the feeder waited for those, calls would run out.
        self._last_caller = caller
        if self._turn != slicer.turn:
            self._turn, self._switches = slicer.turn, 0
            caller.lap()
        return False

    def _may_call_in_thread(self) -> bool:
        chain = self._chain
        return not (chain.inline or chain.awaits or self.run.calls.on_hold or self.stopped)

    def _make_calls_in_thread(self) -> Call | None:
        """Go from call to call without waiting for the loop. Return one that has to be awaited."""
        tuner = self._tuner
        while self._may_call_in_thread() and (call := self._next_call()) is not None:
            if type(call.element) is Suspended:
                return call
            if tuner is not None:
                round_, start, cpu_start = tuner.round, perf_counter(), thread_time()
            if type(outcome := self._chain.call(call.element)) is Suspended:
                call.before = call.before or running(call.element, False)
                call.element = outcome
                return call
            self._record(call, outcome)
            if tuner is not None:
                seconds, cpu = perf_counter() - start, thread_time() - cpu_start
                succeeded = type(outcome) is not Failure
                self._timings.append((round_, seconds, succeeded, not self.items, cpu))
            if type(outcome) is Failure:
                self._needed_together = 0
            if not (self.items or self._release_posted or self._loop_may_sleep()):
                self._release_posted = True
                post(self.run.loop, self._posted_release)
            if self._active > self._limit:
                break
        return None

    def needed_together(self, count: int) -> None:
        self._needed_together = count

    def _loop_may_sleep(self) -> bool:
        """Whether waking the loop would gain nothing yet. It costs a tenth of a short call.

        That is so while the threads have work, and too few calls have begun to fill a batch.
        """
        queued = len(self._runnable)
        return queued > self._limit and self._admitted - queued < self._needed_together

    def _posted_release(self) -> None:
        self._release_posted = False
        self._tune_by_timings()
        self._release()

    def _tune_by_timings(self) -> None:
        while self._timings and not self.stopped:
            self._tune(*self._timings.popleft())

    def _tune(
        self, round_: int, seconds: float, succeeded: bool, awaited: bool, cpu: float = 0.0
    ) -> None:
        tuner = self._tuner
        assert tuner is not None
        tuner.record(
            round_, seconds, self._active, succeeded=succeeded, awaited=awaited, cpu_seconds=cpu
        )
        if tuner.limit != self._limit:
            self._limit = self.meter.parallelism = tuner.limit
            self._start_runners()

    def on_stop(self) -> None:
        super().on_stop()
        self._idle.clear()
