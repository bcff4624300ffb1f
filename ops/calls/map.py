"""`map`, `filter` and the other steps, one call at a time."""

from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from ops.calls.caller import Caller, Policy
from ops.calls.chain import Chain, Suspended
from ops.calls.steps import DROP, END, Step
from ops.runtime.buffer import Buffered
from ops.runtime.failure import Failure
from ops.runtime.run import Scope
from ops.runtime.slices import MOMENT, Pace
from ops.runtime.stage import Stage, State
from ops.runtime.stage_thread import Thread

_SAMPLES = 8


class Map(Buffered[Any]):
    """Takes chunks through a chain of steps: on the loop, in a thread, or in a task.

    On the loop, the pull itself does the work. Otherwise one background job at a time works
    through the chunk, for as long as its results are wanted.
    """

    def __init__(
        self,
        scope: Scope,
        upstream: Stage[Any],
        steps: Sequence[Step],
        policy: Policy | None = None,
    ) -> None:
        super().__init__(scope, upstream)
        self.paced = upstream.paced
        self.chain = Chain(scope, steps)
        self.pending: list[Any] = []
        self._backlog: deque[tuple[int, tuple[Any, ...]]] = deque()
        """Entries of a checkpoint, each with its step's index. They come before `pending`."""
        self._upstream = upstream
        self._policy = policy
        self._pace = Pace(self.run.loop)
        self._one_by_one = scope.frugal and any(step.may_end for step in steps)
        self._working = False
        self._caller: Caller | None = None

    @property
    def buffered(self) -> int:
        return len(self.items) + len(self.pending)

    @property
    def home(self) -> Thread:
        """The one thread on which this stage makes its calls."""
        return self._get_caller().thread

    async def _pull(self, n: int) -> list[Any]:
        run = self.run
        self.wanted = n
        ask = 1 if self._one_by_one else n
        while not self.ready():
            if self._working or run.paused:
                await self.changed.until(self._can_go_on)
            elif self._backlog:
                self._working = True
                self.spawn(self._catch_up(), calls=True)
            elif not self.pending:
                self.pending = await self._upstream.pull(min(ask, self._pace.size))
                if not self.pending:
                    return []
                if not self.scope.frugal:  # If this chunk gives nothing, a filter needs more.
                    ask = min(2 * ask, run.max_chunk)
            elif self.chain.awaits or self._policy or not self._on_loop():
                self._start(None)
            elif run.slicer.spent():
                await run.slicer.next_slice()
            else:
                self._sweep()
        if not (chunk := self.take(n)):
            await self._upstream.close()
        return chunk

    def _on_loop(self) -> bool:
        """Whether the pending elements should be dealt with on the loop."""
        return self.chain.inline

    def _can_go_on(self) -> bool:
        return self.ready() or not (self._working or self.run.paused)

    def _sweep(self) -> None:
        count = len(self.pending)
        self._pace.start()
        outcome = self.chain.sweep(self.pending, self.items)
        self._pace.stop(count - len(self.pending))
        if type(outcome) is Suspended:
            self._start(outcome)
        else:
            self._accept(outcome)

    def _accept(self, outcome: Any) -> None:
        if type(outcome) is Failure:
            self.failure = outcome
        elif outcome is END:
            self.pending.clear()
            self._backlog.clear()
            self.ended = True
        elif outcome is not DROP:
            self.items.append(outcome)

    def _get_caller(self) -> Caller:
        if self._caller is None:
            thread = self.thread(self.chain.context, calls=True)
            self._caller = Caller(self.run, self.chain, thread, self._policy)
        return self._caller

    def _start(self, suspended: Suspended | None) -> None:
        self._working = True
        self.spawn(self._work(suspended), calls=True)

    def _may_call(self) -> bool:
        return bool(self.pending) and self.has_room() and not self.run.paused

    async def _work(self, suspended: Suspended | None) -> None:
        caller, slicer = self._get_caller(), self.run.slicer
        count = len(self.pending)
        self._pace.start()
        if not (self.chain.awaits or self._policy):
            suspended = await caller.thread.call(self._work_in_thread)
        if suspended is not None:
            self._accept(await caller.resume(suspended))
            self.changed.notify()
        caller.start()
        turn = slicer.turn
        while (self.chain.awaits or self._policy) and self._may_call():
            self._accept(await caller.call(self.pending.pop(0)))
            self.changed.notify()
            self.weigh_once_a_slice()
            if slicer.spent():
                await caller.next_slice()
            elif turn != slicer.turn:
                turn = slicer.turn
                caller.lap()
        caller.stop()
        self._pace.stop(count - len(self.pending))
        self._working = False
        self.changed.notify()

    def _work_in_thread(self) -> Suspended | None:
        weigh_at = 0.0
        while self._may_call() and not self._on_loop():
            outcome = self.chain.call_in_thread(self.pending.pop(0))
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
        index, (kind, *content) = self._backlog.popleft()
        first = index + (kind == "value")
        if kind == "error":
            self.failure = Failure(*content)
        elif first == len(self.chain.steps):
            self.items += content
        else:
            self._accept(await self._get_caller().call(content[0], first))
        self._working = False
        self.changed.notify()

    # A checkpoint has one state for each step, in the form that `ParallelMap` uses too. So it
    # does not depend on which steps were fused, nor on how many calls ran at once.

    def _snapshot(self) -> State:
        states: list[State] = [
            {"ready": [], "rest": [], "pending": [], "step": step.save()}
            for step in self.chain.steps
        ]
        states[-1] |= self._buffer_state()
        for index, entry in self._backlog:
            states[index]["rest"].append(entry)
        states[0]["pending"] = self.pending[:]
        below = None if self.ended else self._upstream.snapshot()
        for state in states:
            state["inputs"], below = [below], state
        return states[-1]

    async def _restore(self, state: State) -> None:
        below: State | None = state
        last = len(self.chain.steps) - 1
        for index in range(last, -1, -1):
            if below is None:
                break
            self.chain.steps[index].load(below["step"])
            entries = below["rest"][:]
            if index == last:
                self.items += below["ready"]
            else:
                entries[:0] = [("value", value) for value in below["ready"]]
            if index == 0:
                self.pending = below["pending"]
            else:
                entries += [("input", element) for element in below["pending"]]
            self._backlog += [(index, entry) for entry in entries]
            (below,) = below["inputs"]
        await self._upstream.restore(below)


class SizedMap(Map):
    """Runs a function of ours whose cost follows from the bytes that it moves."""

    def __init__(
        self, scope: Scope, upstream: Stage[Any], step: Step, heavy: Callable[[Any], bool]
    ) -> None:
        super().__init__(scope, upstream, [step])
        # Few results at a time stay in the cache, and their memory is used again for the next.
        self._pace = Pace(self.run.loop, MOMENT)
        self._heavy = heavy
        self._judged: list[Any] | None = None
        self._light = True

    def _on_loop(self) -> bool:
        if self._judged is not self.pending:
            self._judged = self.pending
            self._light = not any(
                map(self._heavy, self.pending[:: 1 + len(self.pending) // _SAMPLES])
            )
        return self._light
