"""`map`, `filter` and the other steps, one call at a time."""

from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from functools import cached_property
from time import perf_counter
from typing import Any

from ops.calls.caller import Caller
from ops.calls.chain import Chain, Suspended
from ops.calls.options import Policy
from ops.calls.saved import SavedCalls, Unstarted
from ops.calls.steps import DROP, END, Step
from ops.runtime import MOMENT, Buffered, ChunkSizer, Failure, Scope, Snapshot, Stage, State

_SAMPLES = 8


class MapStage(Buffered):
    """Takes chunks through a chain of steps: on the loop, in a thread, or in a task.

    On the loop, the pull itself does the work. Otherwise one background job at a time works
    through the chunk, for as long as its results are wanted.
    """

    buffers = ("items", "_pending")

    def __init__(
        self, scope: Scope, upstream: Stage, steps: Sequence[Step], policy: Policy | None = None
    ) -> None:
        super().__init__(scope, upstream)
        self.rate_limited = upstream.rate_limited
        self.chain = Chain(scope, steps)
        self._pending: list[Any] = []
        self._backlog: deque[tuple[int, Any]] = deque()
        """What a checkpoint held between the steps, each with its step's index: an outcome, or
        an `Unstarted` call. It comes before `_pending`."""
        self._policy = policy
        self._sizer = ChunkSizer(self.run.loop)
        self._one_by_one = scope.on_demand and any(step.may_end for step in steps)
        self._working = False

    def inject(self, element: Any) -> None:
        """Deal with `element` before anything more from the input."""
        self._pending.append(element)

    @cached_property
    def caller(self) -> Caller:
        """It has the one thread on which this stage makes its calls."""
        thread = self.thread(self.chain.context, calls=True)
        return Caller(self.run, self.chain, thread, self._policy)

    async def _pull(self, n: int) -> list[Any]:
        run = self.run
        self.wanted = n
        ask = 1 if self._one_by_one else n
        while not self.ready():
            if self._working or run.calls.on_hold:
                await self.changed.until(self._can_go_on)
            elif self._backlog:
                self._start(self._catch_up())
            elif not self._pending:
                self._pending = await self.upstream.pull(min(ask, self._sizer.size))
                if not self._pending:
                    return []
                if not self.scope.on_demand:  # If this chunk gives nothing, a filter needs more.
                    ask = min(2 * ask, run.max_chunk)
            elif self.chain.awaits or self._policy or not self._on_loop():
                self._start(self._work(None))
            elif run.slicer.spent():
                await run.slicer.next_slice()
            else:
                self._sweep()
        if not (chunk := self.take(n)):
            await self.upstream.close()
        return chunk

    def _on_loop(self) -> bool:
        """Whether the pending elements should be dealt with on the loop."""
        return self.chain.inline

    def _can_go_on(self) -> bool:
        return self.ready() or not (self._working or self.run.calls.on_hold)

    def _sweep(self) -> None:
        count = len(self._pending)
        self._sizer.start()
        outcome = self.chain.sweep(self._pending, self.items)
        self._sizer.stop(count - len(self._pending))
        if type(outcome) is Suspended:
            self._start(self._work(outcome))
        else:
            self._accept(outcome)

    def _accept(self, outcome: Any) -> None:
        if type(outcome) is Failure:
            self.failure = outcome
        elif outcome is END:
            self._pending.clear()
            self._backlog.clear()
            self.ended = True
        elif outcome is not DROP:
            self.items.append(outcome)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._working = True
        self.spawn(work, calls=True)

    def _may_call(self) -> bool:
        return bool(self._pending) and self.has_room() and not self.run.calls.on_hold

    async def _work(self, suspended: Suspended | None) -> None:
        caller, slicer = self.caller, self.run.slicer
        count = len(self._pending)
        self._sizer.start()
        if not (self.chain.awaits or self._policy):
            suspended = await caller.thread.call(self._work_in_thread)
        if suspended is not None:
            self._accept(await caller.resume(suspended))
            self.changed.notify()
        caller.start()
        turn = slicer.turn
        while (self.chain.awaits or self._policy) and self._may_call():
            self._accept(await caller.call(self._pending.pop(0)))
            self.changed.notify()
            self.weigh_once_a_slice()
            if slicer.spent():
                await caller.next_slice()
            elif turn != slicer.turn:
                turn = slicer.turn
                caller.lap()
        caller.stop()
        self._sizer.stop(count - len(self._pending))
        self._working = False
        self.changed.notify()

    def _work_in_thread(self) -> Suspended | None:
        weigh_at = 0.0
        while self._may_call() and not self._on_loop():
            outcome = self.chain.call_in_thread(self._pending.pop(0))
            if type(outcome) is Suspended:
                return outcome
            self._accept(outcome)
            if (now := perf_counter()) > weigh_at and outcome is not DROP:
                self.weigh([outcome])
                weigh_at = now + MOMENT
            # After the last one, the end of the job wakes the consumer.
            if self.changed.waiters and self.items and self._may_call():
                self.changed.notify_from_thread()
        return None

    async def _catch_up(self) -> None:
        index, held = self._backlog.popleft()
        if type(held) is Unstarted:
            held = await self.caller.call(held.input, index)
        elif type(held) is not Failure and index + 1 < len(self.chain.steps):
            held = await self.caller.call(held, index + 1)
        self._accept(held)
        self._working = False
        self.changed.notify()

    # A checkpoint has a state for each step, so it does not depend on which steps were fused.

    def save(self, snapshot: Snapshot) -> State:
        steps = self.chain.steps
        held = [SavedCalls([], [], []) for _ in steps]
        held[0].pending.extend(self._pending)
        held[-1].add_buffer(self)
        for index, each in self._backlog:
            held[index].rest.append(each)
        last = state = held.pop().to_state(steps[-1])
        while held:
            state["inputs"] = [snapshot.add(held.pop().to_state(steps[len(held)]))]
            [state] = state["inputs"]
        state["inputs"] = [None if self.ended else snapshot.of(self.upstream)]
        return last

    async def _restore(self, state: State) -> None:
        above: State | None = state
        for index, step in reversed(list(enumerate(self.chain.steps))):
            if above is None:
                break
            step.load(above["step"])
            ready, rest, pending = SavedCalls.from_state(above, step)
            if above is state:
                self.items += ready
            else:
                rest[:0] = ready
            if index == 0:
                self._pending = pending
            else:
                rest += map(Unstarted, pending)
            self._backlog += [(index, each) for each in rest]
            [above] = above["inputs"]
        await self.upstream.restore(above)


class SizedMapStage(MapStage):
    """Runs a function of ours whose cost follows from the bytes that it moves."""

    def __init__(self, scope: Scope, upstream: Stage, step: Step, heavy: Callable[[Any], bool]):
        super().__init__(scope, upstream, [step])
        # Few results at a time stay in the cache, and their memory is used again for the next.
        self._sizer = ChunkSizer(self.run.loop, MOMENT)
        self._heavy = heavy
        self._judged: list[Any] | None = None
        """The chunk of which `_light` tells."""
        self._light = True

    def _on_loop(self) -> bool:
        if self._judged is not self._pending:
            self._judged = self._pending
            samples = self._pending[:: 1 + len(self._pending) // _SAMPLES]
            self._light = not any(map(self._heavy, samples))
        return self._light
