"""`map` and `filter` with several calls at a time."""

import asyncio
import itertools
from collections import deque
from collections.abc import Hashable
from typing import Any, Final

from ops.calls.caller import Caller, Policy, is_interruption
from ops.calls.chain import Chain, Suspended
from ops.calls.steps import DROP, Step
from ops.runtime.buffer import Buffered
from ops.runtime.failure import Failure
from ops.runtime.run import Scope, Signal
from ops.runtime.stage import Stage, State
from ops.runtime.threads import post, resolve
from ops.runtime.tuner import AUTOTUNE, ParallelismTuner

_WAITING: Final = object()
_NO_KEY: Final = object()

_WINDOW_PER_CALL = 4
_KEYED_WINDOW = 1024
_CROWD = 32
_MOST_TUNED_TASKS = 1024
_MOST_TUNED_THREADS = 64


class _Call:
    __slots__ = ("element", "key", "outcome")

    def __init__(self, element: Any, key: Hashable = _NO_KEY, outcome: Any = _WAITING) -> None:
        self.element = element
        self.key = key
        self.outcome = outcome


class ParallelMap(Buffered[Any]):
    """A feeder task admits elements, and up to `limit` worker tasks make the calls.

    Invariant: admitted calls + undelivered results <= the window. A place comes back on
    delivery, not on completion: otherwise one slow element would let the results behind it
    pile up without bound.

    If `keyed`, the input is `(key, element)`, and a call waits for earlier ones with its key.
    """

    def __init__(
        self,
        scope: Scope,
        upstream: Stage[Any],
        step: Step,
        policy: Policy | None,
        *,
        parallelism: int,
        ordered: bool,
        keyed: bool,
    ) -> None:
        super().__init__(scope, upstream)
        self._upstream = upstream
        self._chain = Chain(scope, [step])
        self._policy = policy
        self._ordered = ordered
        self._keyed = keyed
        self._tuner = None
        if parallelism == AUTOTUNE:
            most = _MOST_TUNED_TASKS if step.function.is_async else _MOST_TUNED_THREADS
            self._tuner = ParallelismTuner(most)
            parallelism = self._tuner.limit
        self._limit = self.meter.parallelism = parallelism
        self._plain = not (policy or keyed or upstream.paced)
        """Whether any call may start as soon as a worker is free, and is made just once."""
        self._unattended = self._plain and not self._tuner
        """Whether the loop has nothing to decide between one call and the next."""

        self._pending: list[Any] = []
        self._admitted = 0
        self._line: deque[_Call] = deque()
        """Calls in the order of delivery. If that is the order of completion, finished ones."""
        self._runnable: deque[_Call] = deque()
        self._blocked: dict[Hashable, deque[_Call]] = {}
        """For each key that has a runnable or running call, the calls that come after it."""
        self._workers = 0
        """How many are not parked."""
        self._parked: list[tuple[asyncio.Task[Any], asyncio.Future[None]]] = []
        self._latest: Caller | None = None
        self._turn = -1
        self._handovers = 0
        """How often in that turn of the loop one worker has followed another."""
        self._room = Signal(self.run)
        self._started = self._drained = self._rung = False

    @property
    def buffered(self) -> int:
        return len(self.items) + self._admitted + len(self._pending)

    async def _pull(self, n: int) -> list[Any]:
        if not self._started:
            self._started = True
            self.spawn(self._feed())
        self.wanted = n
        if not self.ready():
            await self.changed.until(self.ready)
        self._release()
        try:
            return self.take(n)
        finally:
            self.wanted = n
            self._release()

    def _can_sweep(self) -> bool:
        """Whether the function is so cheap that nothing beats calling it in a plain loop."""
        chain = self._chain
        return chain.inline and not (chain.awaits or self._policy or self._keyed)

    def _free(self) -> int:
        window = _WINDOW_PER_CALL * self._limit
        if self._keyed:  # Calls that wait for their key must leave room for other keys.
            window = max(window, _KEYED_WINDOW)
        elif self._can_sweep():
            window = 0 if self._admitted else max(window, self.wanted)
        asked_for = 1 if self._tuner else self._limit  # Only a user may exceed the byte limit.
        free = min(window, max(asked_for, self.fits)) - self._admitted - len(self.items)
        return min(free, self._limit - self._workers) if self._upstream.paced else free

    def _may_admit(self) -> bool:
        return self._free() > 0 and self.failure is None and not self.run.paused

    async def _feed(self) -> None:
        while True:
            self._hire()
            self._release()
            if not self._may_admit():
                await self._room.until(self._may_admit)
            count = max(1, self._free())  # A thread may have changed the profile meanwhile.
            if not self._pending:
                try:
                    self._pending = await self._upstream.pull(count)
                except Failure as failure:
                    self._admit(_Call(None, outcome=failure))
                else:
                    if not self._pending:
                        break
            elif self._can_sweep() and not self._admitted:
                await self._sweep()
            else:
                # Small inputs say nothing of the size of their results.
                self.weigh([self._pending[0], *self.items[-1:]], forget=False)
                self._admit_all(self._pending[:count])
                del self._pending[:count]
        self._drained = True
        self._release()

    async def _sweep(self) -> None:
        if self.run.slicer.spent():
            await self.run.slicer.next_slice()
        elif type(outcome := self._chain.sweep(self._pending, self.items)) is Suspended:
            self._admit(_Call(outcome))
        elif outcome is not DROP:
            self.failure = outcome

    def _call_for(self, item: Any) -> _Call:
        return _Call(item[1], item[0]) if self._keyed else _Call(item)

    def _admit_all(self, items: list[Any]) -> None:
        if self._keyed:
            for item in items:
                self._admit(self._call_for(item))
            return
        calls = list(map(_Call, items))
        self._admitted += len(calls)
        self._runnable += calls
        if self._ordered:
            self._line += calls

    def _admit(self, call: _Call) -> None:
        self._admitted += 1
        if self._ordered or call.outcome is not _WAITING:
            self._line.append(call)
        if call.outcome is not _WAITING:
            return
        if call.key is _NO_KEY:
            self._runnable.append(call)
        elif call.key in self._blocked:
            self._blocked[call.key].append(call)
        else:
            self._blocked[call.key] = deque()
            self._runnable.append(call)

    def _hire(self) -> None:
        for _ in range(min(len(self._runnable), self._limit - self._workers)):
            self._workers += 1
            if self._parked:
                task, wake = self._parked.pop()
                self.run.calling.add(task)
                resolve(wake)
            else:
                self.spawn(self._work(), calls=True)

    def _release(self) -> None:
        """Move finished calls from the head of the line to the buffer."""
        line, items, released = self._line, self.items, 0
        while line and self.failure is None and (outcome := line[0].outcome) is not _WAITING:
            line.popleft()
            released += 1
            if type(outcome) is Failure:
                self.failure = outcome
            elif outcome is not DROP:
                items.append(outcome)
        self._admitted -= released
        self.weigh_once_a_slice()
        if self._drained and not self._admitted:
            self.ended = True
        if self.changed.waiters and self.ready():
            self.changed.notify()
        if self._room.waiters and self._may_admit():
            self._room.notify()

    async def _work(self) -> None:
        thread = self.thread(self._chain.context, calls=True)
        caller = Caller(self.run, self._chain, thread, self._policy)
        step = self._chain.steps[0]
        bare = self._plain and step.function.is_async and step.kind == "map"
        while True:
            caller.start()
            await (self._serve_bare(caller) if bare else self._serve(caller))
            caller.stop()
            if self.stopped:
                return
            if self._upstream.paced:
                self._room.notify()
            self._workers -= 1
            wake = self.run.loop.create_future()
            self._parked.append((self._step_aside(), wake))
            await wake

    async def _serve(self, caller: Caller) -> None:
        """Make calls until none is runnable, or fewer workers are wanted."""
        while self._runnable and self._workers <= self._limit and not self.stopped:
            if self._may_call_in_thread():
                call = await caller.thread.call(self._serve_in_thread)
            elif self.run.paused and not self._next_has_begun():
                await self._sit_out_the_pause(caller)
                continue
            else:
                call = self._next_call()
            if call is None:
                continue
            if type(call.element) is Suspended:
                self._record(call, await caller.resume(call.element))
            elif self._tuner is not None:
                began = self._tuner.round, self.run.loop.time()
                self._record(call, await caller.call(call.element))
                self._tune(self._tuner, began, call)
            else:
                self._record(call, await caller.call(call.element))
            if not self.items:  # Otherwise the consumer's next pull does it, for many at once.
                self._release()
            if self._policy is not None:
                await caller.thread.idle()  # A call that timed out keeps its slot and its key.
            if call.key is not _NO_KEY:
                self._unblock(call.key)
            if self._must_yield(caller):
                await caller.next_slice()

    async def _serve_bare(self, caller: Caller) -> None:
        """`_serve` for a plain map of an async function, whose quickest calls feel each frame."""
        run, runnable, function = self.run, self._runnable, self._chain.steps[0].call
        tuner = self._tuner
        while runnable and self._workers <= self._limit and not self.stopped:
            if run.paused:
                await self._sit_out_the_pause(caller)
                continue
            call = runnable.popleft()
            if tuner is not None:
                began = tuner.round, run.loop.time()
            try:
                call.outcome = await function(call.element)
            except BaseException as error:
                if is_interruption(error):
                    raise
                call.outcome = caller.fail(0, call.element, error)
            call.element = None
            if tuner is not None:
                self._tune(tuner, began, call)
            if not self._ordered:
                self._line.append(call)
            if not self.items:
                self._release()
            if self._must_yield(caller):
                await caller.next_slice()

    def _next_call(self) -> _Call | None:
        try:
            return self._runnable.popleft()
        except IndexError:  # A thread may take the last one at any moment.
            return None

    def _record(self, call: _Call, outcome: Any) -> None:
        call.element, call.outcome = None, outcome
        if not self._ordered:
            self._line.append(call)

    def _must_yield(self, caller: Caller) -> bool:
        """Count a call that has ended, and say whether its worker has held the loop too long."""
        slicer = self.run.slicer
        if self._latest is caller:  # Otherwise another has run, so this one has let the loop poll.
            if slicer.spent():
                return True
        elif self._handovers < _CROWD:
            self._handovers += 1
        else:  # Waiting for the host's turns, the feeder would let the workers run dry.
            slicer.crowded = True
        self._latest = caller
        if self._turn != slicer.turn:
            self._turn, self._handovers = slicer.turn, 0
            caller.lap()
        return False

    def _next_has_begun(self) -> bool:
        """Whether a call waits that is half made, which a checkpoint could not hold."""
        return any(type(call.element) is Suspended for call in self._runnable.copy())

    async def _sit_out_the_pause(self, caller: Caller) -> None:
        caller.stop()
        task = self._step_aside()
        await self._room.until(lambda: not self.run.paused)
        self.run.calling.add(task)
        caller.start()

    def _may_call_in_thread(self) -> bool:
        chain = self._chain
        return self._unattended and not (
            chain.inline or chain.awaits or self.run.paused or self.stopped
        )

    def _serve_in_thread(self) -> _Call | None:
        """Go from call to call without waiting for the loop. Return one that has to be awaited."""
        while self._may_call_in_thread() and (call := self._next_call()) is not None:
            if type(call.element) is Suspended:
                return call
            if type(outcome := self._chain.call_in_thread(call.element)) is Suspended:
                call.element = outcome
                return call
            self._record(call, outcome)
            if not (self.items or self._rung):
                self._rung = True
                post(self.run.loop, self._answer_ring)
        return None

    def _answer_ring(self) -> None:
        self._rung = False
        self._release()

    def _tune(self, tuner: ParallelismTuner, began: tuple[int, float], call: _Call) -> None:
        """Report a call that has just ended, with the round and the time at which it `began`."""
        round_, start = began
        seconds = self.run.loop.time() - start
        succeeded = type(call.outcome) is not Failure
        tuner.record(round_, seconds, self._workers, succeeded=succeeded, awaited=not self.items)
        if tuner.limit != self._limit:
            self._limit = self.meter.parallelism = tuner.limit
            self._hire()

    def _unblock(self, key: Hashable) -> None:
        if behind := self._blocked[key]:
            self._runnable.appendleft(behind.popleft())
        else:
            del self._blocked[key]

    def _step_aside(self) -> asyncio.Task[Any]:
        """Let a checkpoint go ahead without waiting for the current worker, and return that."""
        task = asyncio.current_task()
        assert task is not None
        self.run.stopped_calling(task)
        return task

    def on_stop(self) -> None:
        super().on_stop()
        self._parked.clear()
        # Left to the cycle collector, a call's coroutine could be reported as never awaited.
        self._line.clear()

    def _snapshot(self) -> State:
        calls = list(self._line)
        if not self._ordered:
            calls += itertools.chain(self._runnable, *self._blocked.values())
        state = self._buffer_state()
        for call in calls:
            if call.outcome is _WAITING:
                item = (call.key, call.element) if self._keyed else call.element
                state["rest"].append(("input", item))
            elif type(call.outcome) is Failure:
                state["rest"].append(call.outcome.entry())
            elif call.outcome is not DROP:
                state["rest"].append(("value", call.outcome))
        return state | {"pending": self._pending[:], "step": None} | super()._snapshot()

    async def _restore(self, state: State) -> None:
        self.items += state["ready"]
        for kind, *content in state["rest"]:
            if kind == "input":
                self._admit(self._call_for(*content))
            else:
                outcome = Failure(*content) if kind == "error" else content[0]
                self._admit(_Call(None, outcome=outcome))
        self._pending = state["pending"]
        await super()._restore(state)
