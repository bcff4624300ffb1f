"""`map`, `filter` and the other steps, one call at a time."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from time import perf_counter
from typing import Any

from ops.calls.caller import Caller
from ops.calls.callers import new_caller
from ops.calls.chain import Chain, Suspended
from ops.calls.options import Policy, RemoteAttempts, is_costly
from ops.calls.saved import Running, SavedCalls, Unstarted, running
from ops.calls.steps import DROP, END, Step
from ops.runtime import MOMENT, Buffered, ChunkSizer, Failure, Feed, Holding, ListFeed, Scope, Stage
from ops.runtime.chunk_stage import take_first
from ops.runtime.snapshots import Snapshot, State

_SAMPLES = 8
_FIRST_CHUNK = 16


class MapStage(Buffered):
    """Takes elements through a chain of steps: on the loop, in a thread, or in a task.

    On the loop, the pull itself does the work. Otherwise one job or task at a time does, for as
    long as its results are wanted. The elements come from a pulled chunk or, straight after a
    sync iterator, from a `Feed`: the steps then run in the iterator's home.
    """

    buffers = ("items", "_pending")

    def __init__(
        self,
        scope: Scope,
        upstream: Stage,
        steps: Sequence[Step],
        policy: Policy | None = None,
        remote: RemoteAttempts | None = None,
    ) -> None:
        super().__init__(scope, upstream)
        self._remote = remote
        if remote is not None:
            self.inputs.append(remote)
        self.rate_limited = upstream.rate_limited
        self.chain = Chain(scope, steps)
        self._pending: list[Any] = []
        self._backlog: deque[tuple[int, Any]] = deque()
        """What a checkpoint held between the steps, each with its step's index: an outcome, or
        an `Unstarted` call. It comes before `_pending`."""
        self._policy = policy
        self._costly = is_costly(policy)
        self._sizer = ChunkSizer(self.run.loop)
        if upstream.passive and not self.chain.inline:  # Each chunk costs a hand-over.
            self._sizer.size = _FIRST_CHUNK
        self._job_seconds = 0.0
        self._one_by_one = self._costly or (scope.on_demand and any(s.may_end for s in steps))
        self._working = False
        self._feed: Feed | None = None
        """That of the job in the thread."""
        self._running: Running | None = None
        self._handing_in = threading.Lock()
        """Makes one change of a call's end and its outcome's arrival, for a checkpoint."""
        self._has_had_feed = False
        self._unused = 0
        """How many inputs were thrown away because a step had ended the stream."""

    def holding(self, supplier: Stage) -> Holding:
        # In this order, since a thread may be turning an input into an output.
        inputs = len(self._pending) + self._working + self._unused
        outputs = len(self.items) + (self.failure is not None) + len(self._backlog)
        return Holding(inputs, outputs, one_each=not self._has_had_feed)  # A feed is one input.

    def failures(self) -> list[Failure]:
        return [*super().failures(), *(each for _, each in self._backlog if type(each) is Failure)]

    def is_working(self) -> bool:
        return self._working and self._costly  # It may be waiting between attempts.

    def inject(self, element: Any) -> None:
        """Deal with `element` before anything more from the input."""
        self._pending.append(element)

    @cached_property
    def caller(self) -> Caller:
        """It has the one thread on which this stage makes its calls."""
        thread = self.thread(self.chain.context)
        return new_caller(self.scope, self.chain, thread, self._policy, self._remote)

    async def _pull(self, n: int) -> list[Any]:
        run = self.run
        self.wanted = n
        ask = 1 if self._one_by_one else n
        while not self.ready():
            # A thread may make it ready at any moment from here on, and still be at work.
            if not self._can_go_on():
                await self.changed.until(lambda: self.ready() or self._can_go_on())
            elif self._backlog:
                self._start(self._catch_up())
            elif self._pending and (self.chain.awaits or self._policy):
                self._start(self._work(None))
            elif run.slicer.spent() or (self._pending and self.chain.must_yield()):
                await run.slicer.next_slice()
            elif self._pending:
                self._call_for(None)
            elif not (await self._take_in(ask) or self.ready()):
                return []
            elif not (self.scope.on_demand or self._costly):
                ask = min(2 * ask, run.max_chunk)  # A filter needs more, if this gives nothing.
        if not (chunk := self.take(n)):
            await self.upstream.close()
        return chunk

    def _can_go_on(self) -> bool:
        if self.run.calls.on_hold:
            return False
        # The source decides how long a finishing run waits for its iterator.
        left_to_source = self.run.finishing and self._is_reading() and not self._pending
        return left_to_source or not self._working

    def _is_reading(self) -> bool:
        return self._feed is not None and self._feed.waiting

    async def _take_in(self, n: int) -> bool:
        """Start on a feed, or pull a chunk. Return whether the input goes on."""
        step = self.chain.steps[0]
        feed = None if step.function.is_async else await self.upstream.open_feed()
        self._has_had_feed |= feed is not None
        if feed is not None and (feed.thread is None) == (step.executor == "inline"):
            # A call that times out keeps its thread, which must then not be the iterator's.
            if feed.thread is not None and self._policy is None:
                self.caller.thread = feed.thread
            if feed.is_open and self._policy is None:
                feed.limit = n
                self._call_for(feed)
                return True
            n = 1
        self._pending = await self.upstream.pull(min(n, self._sizer.size))
        return bool(self._pending)

    def _on_loop(self) -> bool:
        """Whether the pending elements should be dealt with on the loop."""
        return self.chain.inline

    def _call_for(self, feed: Feed | None) -> None:
        """Make calls for the elements of `feed`, or else the pending ones."""
        chain = self.chain
        on_loop = self._on_loop() if feed is None else feed.thread is None
        count = len(self._pending)
        if sweeps := on_loop or (chain.pace.sweeps and not chain.inline):
            feed = feed or ListFeed(self._pending)
            job = partial(chain.sweep, feed, self.items)
        else:
            job = partial(self._call_one_by_one, feed)
        job = partial(self._timed, job)
        if on_loop:
            context = feed.context if feed and feed.context is not None else chain.context
            return self._conclude(feed, count, context.run(job))

        future = chain.hand_over(self.caller.thread, job, owned=feed.owned if feed else None)
        if sweeps and feed is not None and not future.done():
            feed.interrupt()  # A sweep tells nobody of its results, and the next call may be slow.
        return self._follow(future, feed, count)

    def _timed(self, job: Callable[[], Any]) -> Any:
        """Leave out the wait for the thread to wake, and for the loop to hear of the result.

        On a busy machine those take longer than a chunk should. If they counted, chunks would
        shrink to one element, which would then pay for all that waiting alone.
        """
        self._sizer.start()
        outcome = job()
        self._job_seconds = self._sizer.elapsed()
        return outcome

    def _follow(self, job: asyncio.Future[Any], feed: Feed | None, count: int) -> None:
        """Conclude a job that the thread has been given: now if it has ended, or else then."""
        if job.done():
            self._conclude(feed, count, job.result())
        else:
            self._working, self._feed = True, feed
            self.run.calls.enter(self, job)
            job.add_done_callback(partial(self._job_done, count))

    def _job_done(self, count: int, job: asyncio.Future[Any]) -> None:
        feed, self._feed, self._working = self._feed, None, False
        if job.exception() is None and not self.stopped:
            self._conclude(feed, count, job.result())
        self.run.calls.leave(job)
        self.changed.notify()

    def _conclude(self, feed: Feed | None, count: int, outcome: Any) -> None:
        """End a job that began with `count` pending elements, given the outcome of its last."""
        if isinstance(feed, ListFeed):
            self._pending[:] = feed.rest
        if count:
            self._sizer.stop(count - len(self._pending), self._job_seconds)
        if type(outcome) is Suspended:
            self._start(self._work(outcome))
        else:
            self._accept(outcome)

    def _accept(self, outcome: Any) -> None:
        self._running = None
        if type(outcome) is Failure and self.stopped:
            outcome.release()
        elif type(outcome) is Failure:
            self.failure = outcome
        elif outcome is END:
            self._unused = len(self._pending) + 1
            self._pending.clear()
            self._backlog.clear()
            self.ended = True
        elif outcome is not DROP:
            self.items.append(outcome)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._working = True
        self.spawn(work, calls=True)

    def _may_call(self) -> bool:
        return self.has_room() and not (self.run.calls.on_hold or self.ended)

    async def _work(self, suspended: Suspended | None) -> None:
        caller, slicer, calls = self.caller, self.run.slicer, self.run.calls
        pending, count = self._pending, len(self._pending)
        self._sizer.start()
        if suspended is not None:
            self._accept(await caller.resume(suspended))
            self.changed.notify()
        caller.start()
        turn = slicer.turn
        while pending and self.has_room() and not calls.on_hold:
            element = pending.pop(0)
            self._running = running(element, calls.copy_inputs and not self._costly)
            self._accept(await caller.call(element))
            self.changed.notify()
            self.weigh_once_a_slice()
            if slicer.spent():
                await caller.next_slice()
            elif turn != slicer.turn:
                turn = slicer.turn
                caller.lap()
        caller.stop()
        if count:
            self._sizer.stop(count - len(pending))
        self._working = False
        self.changed.notify()

    def _call_one_by_one(self, feed: Feed | None) -> Any:
        """In the thread: hand in each outcome as it comes, until the calls have proved quick."""
        weigh_at, start = 0.0, perf_counter()
        for element in self._inputs(feed):
            if feed is not None:
                feed.count(perf_counter() - start)
            self._running = running(element, self.run.calls.copy_inputs)
            if type(outcome := self.chain.call(element)) is Suspended:
                return outcome
            with self._handing_in:
                self._accept(outcome)
            if (start := perf_counter()) > weigh_at and _is_element(outcome):
                self.weigh([outcome])
                weigh_at = start + MOMENT
            # After the last one, the end of the job wakes the consumer.
            if self.changed.waiters and self.items and (feed or self._pending) and self._may_call():
                self.changed.notify_from_thread()
        return DROP

    def _inputs(self, feed: Feed | None) -> Iterator[Any]:
        pending, chain = self._pending, self.chain
        while self._may_call() and (chain.inline or not chain.pace.sweeps):
            if not (taken := list(islice(feed.elements, 1)) if feed else take_first(pending, 1)):
                return
            yield taken.pop()

    def can_be_cut(self) -> bool:
        if (call := self._running) is None:
            return self._is_reading()
        repeatable = not self._costly and all(step.repeatable for step in self.chain.steps)
        return self.run.calls.may_redo and repeatable and call.is_intact()

    def on_stop(self) -> None:
        super().on_stop()
        self._backlog.clear()
        self._running = None

    async def _catch_up(self) -> None:
        index, held = self._backlog[0]
        if type(held) is Unstarted:
            held = await self.caller.call(held.input, index)
        elif type(held) is not Failure and index + 1 < len(self.chain.steps):
            held = await self.caller.call(held, index + 1)
        if not self.stopped:
            self._backlog.popleft()  # Only now: a checkpoint may come before a retry.
        self._accept(held)
        self._working = False
        self.changed.notify()

    # A checkpoint has a state for each step, so it does not depend on which steps were fused.

    def save(self, snapshot: Snapshot) -> State:
        steps, meters = self.chain.steps, self.chain.meters
        held = [SavedCalls([], [], []) for _ in steps]
        with self._handing_in:
            held[0].pending.extend([self._running.input] if self._running else [])
            held[0].pending.extend(self._pending)
            held[-1].add_buffer(self)
        for index, each in self._backlog:
            held[index].rest.append(each)
        last = state = held.pop().to_state(steps[-1], meters[-1])
        while held:
            index = len(held) - 1
            state["inputs"] = [snapshot.add(held.pop().to_state(steps[index], meters[index]))]
            [state] = state["inputs"]
        state["inputs"] = [None if self.ended else snapshot.of(self.upstream)]
        return last

    async def _restore(self, state: State) -> None:
        above: State | None = state
        for index, step in reversed(list(enumerate(self.chain.steps))):
            if above is None:
                break
            step.load(above["step"])
            ready, rest, pending = SavedCalls.from_state(above, step, self.chain.meters[index])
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


def _is_element(outcome: Any) -> bool:
    return outcome is not DROP and outcome is not END and type(outcome) is not Failure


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
