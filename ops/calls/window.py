"""The ordered window: what every `map` with several calls at a time has in common."""

from abc import abstractmethod
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count as numbers_from
from typing import Any, Final

from ops.calls.options import CallOptions, is_costly
from ops.calls.saved import Running, SavedCalls, Unstarted, running
from ops.calls.steps import DROP, Keyed, Step
from ops.runtime import (
    Buffered,
    Failure,
    Holding,
    Scope,
    Snapshot,
    Stage,
    State,
    take_first,
)
from ops.runtime.compat import copy_deque

_UNFINISHED: Final = object()
NO_KEY: Final = object()

_KEYED_WINDOW = 1024
"""Calls that wait for their key must leave room for those with other keys."""


@dataclass(slots=True, eq=False)
class Call:
    """One element's place in the window."""

    element: Any
    key: Hashable = NO_KEY
    outcome: Any = _UNFINISHED
    before: Running | None = None
    """Its input as it was, if `element` is not that or may change."""


class OrderedWindow(Buffered):
    """A task admits elements to the window, and their outcomes leave it in order.

    A subclass runs the calls: it takes them from `_runnable`, gives each its outcome with
    `_record`, and then calls `_release`.

    Invariant: admitted calls + undelivered results <= the window. A place comes back on
    delivery, not on completion: otherwise one slow element would let the results behind it
    pile up without bound.

    With a key, the inputs are `Keyed`, and a call waits for the earlier ones with its key.
    """

    def __init__(self, scope: Scope, upstream: Stage, step: Step, options: CallOptions) -> None:
        super().__init__(scope, upstream)
        self._step = step
        self._ordered = options.ordered
        self._keyed = options.key is not None
        self._pending: list[Any] = []
        """Inputs that have been pulled, but not admitted."""
        self._admitted = 0
        self._delivery: deque[Call] = deque()
        """Calls in the order of delivery. If that is the order of completion, finished ones."""
        self._unfinished: dict[Call, int] = {}
        """In that case, each call until it is released, with its number in the order of admission.
        Only the loop changes this."""
        self._numbered = 0
        self._costly = is_costly(options.policy)
        self._copies_inputs = options.workers is None and not self._costly
        """Whether a call can change an input that a checkpoint needs. A worker gets a copy."""
        self._runnable: deque[Call] = deque()
        self._blocked: dict[Hashable, deque[Call]] = {}
        """For each key that has a runnable or running call, the calls that come after it."""
        self._room = self.room_signal()
        self._asked = 0
        """The size of the consumer's last pull."""
        self._input_ended = False

    @abstractmethod
    def _free_places(self) -> int:
        """How many more elements may be admitted now. See `_places_within`."""

    @abstractmethod
    def _start_runners(self) -> None:
        """See to it that the runnable calls are made."""

    @property
    def buffered(self) -> int:
        return len(self.items) + self._admitted + len(self._pending)

    def holding(self, supplier: Stage) -> Holding:
        # In this order, since a thread may be finishing a call.
        oldest = min(self._unfinished.copy().values(), default=self._numbered)
        made = len(self.items) + (self.failure is not None)
        if self._ordered:
            return Holding(len(self._pending) + self._admitted, made, one_each=True)
        return Holding(len(self._pending) + self._numbered - oldest, made + len(self._delivery))

    def failures(self) -> list[Failure]:
        outcomes = (call.outcome for call in self._calls())
        return [*super().failures(), *(each for each in outcomes if type(each) is Failure)]

    def is_working(self) -> bool:
        return self._admitted > 0

    async def _pull(self, n: int) -> list[Any]:
        if not self._asked:
            self.spawn(self._feed())
        self.wanted = self._asked = n
        self._release()
        if not self.ready():
            await self.changed.until(self.ready)
            self._release()
        try:
            return self.take(n)
        finally:
            self._release()

    def _places_within(self, window: int, at_least: int) -> int:
        """The free places in `window`, which the byte limit may cut down to `at_least`."""
        if self._keyed:
            window = max(window, _KEYED_WINDOW)
        return min(window, max(at_least, self.fits)) - self._admitted - len(self.items)

    def _may_admit(self) -> bool:
        return self._free_places() > 0 and self.failure is None and not self.run.calls.on_hold

    async def _feed(self) -> None:
        while not self._input_ended:
            self._start_runners()
            self._release()
            if not self._may_admit():
                await self._room.until(self._may_admit)
            count = max(1, self._free_places())  # A thread may have changed that meanwhile.
            if self._pending:
                await self._admit_pending(count)
                continue
            try:
                self._pending = await self.upstream.pull(count)
                self._input_ended = not self._pending
            except Failure as failure:
                self._admit(Call(None, outcome=failure))
        self._release()

    async def _admit_pending(self, count: int) -> None:
        # Small inputs say nothing of the size of their results.
        self.weigh([self._pending[0], *self.items[-1:]], forget=False)
        inputs = take_first(self._pending, count)
        if self._keyed or self.run.calls.copy_inputs:
            for each in inputs:
                self._admit(self._call_for(each))
            return
        calls = list(map(Call, inputs))
        self._admitted += len(calls)
        if self._ordered:
            self._delivery += calls
        else:
            self._unfinished |= zip(calls, numbers_from(self._numbered), strict=False)
            self._numbered += len(calls)
        self._runnable += calls  # Last, since a thread may take one at once.

    def _call_for(self, item: Any) -> Call:
        call = Call(item.element, item.key) if self._keyed else Call(item)
        if self._copies_inputs and self.run.calls.copy_inputs:
            call.before = running(call.element, True)
        return call

    def _admit(self, call: Call, *, started: bool = False) -> None:
        self._admitted += 1
        if self._ordered or call.outcome is not _UNFINISHED:
            self._delivery.append(call)
        else:
            self._unfinished[call] = self._numbered
        self._numbered += 1
        if not started and call.outcome is _UNFINISHED:
            self._enqueue(call)

    def _enqueue(self, call: Call) -> None:
        """Make a call runnable, or put it in line for its key."""
        if call.key in self._blocked:
            self._blocked[call.key].append(call)
            return
        if call.key is not NO_KEY:
            self._blocked[call.key] = deque()
        self._runnable.append(call)

    def _record(self, call: Call, outcome: Any) -> None:
        """Give a call its outcome. A thread may do that while `save` reads, in reverse order."""
        if type(outcome) is Failure and self.stopped:  # Its traceback leads back to `call`.
            outcome.release()
            outcome = DROP
        call.outcome = outcome
        call.element = call.before = None
        if not self._ordered:
            self._delivery.append(call)

    def _unblock(self, key: Hashable) -> None:
        """Let the next call with this key run."""
        if behind := self._blocked[key]:
            self._runnable.appendleft(behind.popleft())
        else:
            del self._blocked[key]

    def _release(self) -> None:
        """Move the finished calls that are next in order to the buffer."""
        calls, items, released = self._delivery, self.items, 0
        while calls and self.failure is None and (outcome := calls[0].outcome) is not _UNFINISHED:
            call = calls.popleft()
            if not self._ordered:
                self._unfinished.pop(call, None)
            released += 1
            if type(outcome) is Failure:
                self.failure = outcome
            elif outcome is not DROP:
                items.append(outcome)
        self._admitted -= released
        self.weigh_once_a_slice()
        if self._input_ended and not self._admitted:
            self.ended = True
        if self.changed.waiters and self.ready():
            self.changed.notify()
        if self._room.waiters and self._may_admit():
            self._room.notify()

    def on_stop(self) -> None:
        super().on_stop()
        # Left to the cycle collector, a call's coroutine could be reported as never awaited.
        for call in self._calls():
            if type(call.outcome) is Failure:
                self.run.cleanup.drop(call.outcome)
        for line in (self._delivery, self._runnable, *self._blocked.values()):
            line.clear()
        self._unfinished.clear()
        self._pending = []

    def _calls(self) -> list[Call]:
        """All that are admitted and not released, in the order in which they would be."""
        unfinished = list(self._unfinished)
        return list(dict.fromkeys([*copy_deque(self._delivery), *unfinished]))

    def _unfinished_inputs(self) -> list[Running]:
        inputs = [(call.before or running(call.element, False), call) for call in self._calls()]
        return [each for each, call in inputs if call.outcome is _UNFINISHED]

    def save(self, snapshot: Snapshot) -> State:
        held = SavedCalls([], [], self._pending[:])
        held.add_buffer(self)
        for call in self._calls():
            element, before = call.element, call.before
            if call.outcome is _UNFINISHED:
                element = before.input if before else element
                held.rest.append(Unstarted(Keyed(call.key, element) if self._keyed else element))
            elif call.outcome is not DROP:
                held.rest.append(call.outcome)
        return held.to_state(self._step, self.meter) | {"inputs": [snapshot.of(self.upstream)]}

    async def _restore(self, state: State) -> None:
        saved = SavedCalls.from_state(state, self._step, self.meter, keyed=self._keyed)
        ready, rest, self._pending = saved
        self.items += ready
        for each in rest:
            unstarted = type(each) is Unstarted
            self._admit(self._call_for(each.input) if unstarted else Call(None, outcome=each))
        await self.upstream.restore(*state["inputs"])
