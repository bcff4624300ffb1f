"""The queue of a `Batcher`: decides when waiting requests become a batch."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ops.calls import Chain, Step
from ops.errors import Overloaded
from ops.plan import Op, opaque, tuning
from ops.runtime import AUTOTUNE, ParallelismTuner, Scope, Signal, Stage, StageThread
from ops.serving.answering import Chains, Request, Slot, reject

_MAX_TUNED_CALLS = 64
_CLOSED = "the Batcher was closed before it answered this request"
_STUCK = (
    "batch_func is still in a call that took longer than call_timeout={:g} seconds, and its thread "
    "cannot be stopped. Give what it waits for a timeout of its own, or make it async."
)


@dataclass(frozen=True, slots=True)
class BatcherStats:
    """What a `Batcher` has done since it was opened."""

    answered: int = 0
    """Callers who got a result."""
    failed: int = 0
    """Callers who were let in, and got an exception."""
    refused: int = 0
    """Callers who got `Overloaded`."""
    cancelled: int = 0
    """Callers who left before their answer."""
    backlog: int = 0
    """Requests that are waiting for a batch now."""
    parallelism: int = 0
    """How many calls it may have going at once."""
    busy_seconds: float = 0.0
    """Time in `batch_func`, summed over parallel calls."""
    batch_sizes: Mapping[int, int] = field(default_factory=dict)
    """For each size, how many batches have had it."""


class Dispatch(Op):
    """The one operator of a `Batcher`'s plan."""

    answer: Step = opaque()
    collate: Step = opaque()
    collate_heavy: Step = opaque()
    batch_size: float = tuning()
    """The most that the costs of a batch of several requests add up to."""
    timeout: float = tuning()
    max_pending: int = tuning()
    parallelism: int = tuning()
    call_timeout: float | None = tuning()

    def lower(self, scope: Scope) -> Stage:
        return Dispatcher(scope, self)


class Dispatcher(Stage):
    """Answers requests in batches. It gives no elements, and ends once it has drained.

    A batch is formed only when a slot is free for it. Until then its requests can still be
    cancelled, and others can join them, so batches grow with the load.
    """

    def __init__(self, scope: Scope, op: Dispatch) -> None:
        super().__init__(scope)
        collating = scope._replace(meter=scope.meter.child("collate", op.label))
        light, heavy = (Chain(collating, [step]) for step in (op.collate, op.collate_heavy))
        self._chains = Chains(Chain(scope, [op.answer]), light, heavy)
        self._op = op
        self._tuner = ParallelismTuner(_MAX_TUNED_CALLS) if op.parallelism == AUTOTUNE else None
        self._limit = self._tuner.limit if self._tuner else op.parallelism

        self._waiting: OrderedDict[asyncio.Future[Any], Request] = OrderedDict()
        self._waiting_cost = 0.0
        self._workers: dict[asyncio.Task[Any] | None, list[Request]] = {}
        """Each worker's task, with the batch that it is serving."""
        self._overdue = 0
        """How many of the workers only wait for a thread, whose call has timed out."""
        self._free_slots: list[Slot] = []
        self._worker_starting = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_fired_for = 0.0
        self._idle = Signal(self.run)
        self._answered = self._failed = self._refused = self._cancelled = 0
        self._sizes: dict[int, int] = {}

    async def ask(self, value: Any, cost: float) -> Any:
        """The answer to one request."""
        run = self.run
        if run.finishing or run.error is not None:
            raise RuntimeError("the Batcher is closed, and takes no more requests")
        if asyncio.get_running_loop() is not run.loop:
            raise RuntimeError(
                "the Batcher was opened on another event loop. Call it there, with "
                "asyncio.run_coroutine_threadsafe(batcher(request), loop)."
            )
        if len(self._waiting) >= self._op.max_pending:
            self._refused += 1
            raise Overloaded(f"max_pending={self._op.max_pending} requests are waiting already")
        reply = run.loop.create_future()
        self._waiting[reply] = Request(value, reply, run.loop.time() + self._op.timeout, cost)
        self._waiting_cost += cost
        self._schedule()
        try:
            result = await reply
        except asyncio.CancelledError:
            self._cancelled += 1
            if reply in self._waiting:
                self._remove(reply)
            raise
        except BaseException:
            self._failed += 1
            raise
        finally:
            del reply  # It holds the exception, whose traceback holds this frame.
        self._answered += 1
        return result

    def stats(self) -> BatcherStats:
        callers = self._answered, self._failed, self._refused, self._cancelled
        sizes = dict(sorted(self._sizes.copy().items()))
        busy = float(self.meter.busy)
        return BatcherStats(*callers, len(self._waiting), self._limit, busy, sizes)

    async def _pull(self, n: int) -> list[Any]:
        await self._idle.until(lambda: not self._waiting and len(self._workers) == self._overdue)
        return []

    def on_finish(self) -> None:
        self._schedule()

    def on_stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for requests in (self._waiting.values(), *self._workers.values()):
            reject(requests, RuntimeError(_CLOSED))
        self._waiting.clear()

    def _oldest(self) -> Request:
        return next(iter(self._waiting.values()))

    def _remove(self, reply: asyncio.Future[Any]) -> Request:
        request = self._waiting.pop(reply)
        # From zero again whenever it can be, so that rounding errors do not add up.
        self._waiting_cost = self._waiting_cost - request.cost if self._waiting else 0.0
        if not self._waiting and self.run.finishing:
            self._idle.notify()
        return request

    def _is_due(self) -> bool:
        if not self._waiting:
            return False
        if self._waiting_cost >= self._op.batch_size or self.run.finishing:
            return True
        # A timer may fire a little before the loop's clock shows its time.
        return self._oldest().deadline <= max(self.run.loop.time(), self._timer_fired_for)

    def _schedule(self) -> None:
        """Start a worker if there is a batch and a slot for it, or else see to the timer."""
        if self._worker_starting or len(self._workers) >= self._limit or not self._waiting:
            return
        if self._is_due():
            self._worker_starting = True
            task = self.spawn(self._work())
            self._workers[task] = []
            task.add_done_callback(self._on_worker_done)
        elif self._timer is None:
            deadline = self._oldest().deadline
            self._timer = self.run.loop.call_at(deadline, self._on_timer, deadline)

    def _on_timer(self, deadline: float) -> None:
        self._timer, self._timer_fired_for = None, deadline
        self._schedule()

    def _take(self) -> list[Request]:
        """The oldest requests that fit the budget together. One that exceeds it goes alone."""
        batch: list[Request] = []
        room = self._op.batch_size
        while self._waiting:
            request = self._oldest()
            if not request.reply.cancelled():
                if batch and request.cost > room:
                    break
                batch.append(request)
                room -= request.cost
            self._remove(request.reply)
        return batch

    async def _work(self) -> None:
        self._worker_starting = False
        task, slicer = asyncio.current_task(), self.run.slicer
        if not self._free_slots:
            thread = self.thread(self._chains.answer.context)
            timeout = self._op.call_timeout
            self._free_slots.append(Slot(self.run, self._chains, thread, self._sizes, timeout))
        slot = self._free_slots.pop()
        while self._is_due() and len(self._workers) <= self._limit and (batch := self._take()):
            self._workers[task] = batch
            self._schedule()
            await self._serve(slot, batch)
            if self._op.call_timeout is not None and slot.thread.busy:
                await self._outlast(slot.thread, self._op.call_timeout)
            if slicer.spent():
                await slicer.next_slice()
        self._free_slots.append(slot)
        del self._workers[task]

    async def _serve(self, slot: Slot, batch: list[Request]) -> None:
        if (tuner := self._tuner) is None:
            await slot.serve(batch)
            return
        round_, start = tuner.round, self.run.loop.time()
        answered = await slot.serve(batch)
        tuner.record(round_, self.run.loop.time() - start, len(self._workers), succeeded=answered)
        self._limit = tuner.limit

    async def _outlast(self, thread: StageThread, patience: float) -> None:
        """Keep a slot until its thread returns from a call that has timed out.

        A thread cannot be stopped, and the function may not be safe to call twice at once. So that
        no caller hangs with it, those who find every slot in this state wait only for `patience`.
        """
        now = self.run.loop.time
        self._overdue += 1
        self._idle.notify()
        try:
            until = now() + patience
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(until):
                        return await thread.idle()
                until = self._give_up_on_waiting(max(until, now()), patience)
        finally:
            self._overdue -= 1

    def _give_up_on_waiting(self, now: float, patience: float) -> float:
        """If no slot works, fail those who have run out of patience. Return when to look again."""
        while self._waiting and self._overdue >= self._limit:
            if (until := self._oldest().deadline + patience) > now:
                return until
            reject([self._remove(self._oldest().reply)], TimeoutError(_STUCK.format(patience)))
        return now + patience

    def _on_worker_done(self, task: asyncio.Task[None]) -> None:
        reject(self._workers.pop(task, []), RuntimeError(_CLOSED))
        if self.run.error is not None:  # Cancelled from outside: nobody may be left waiting.
            self.stop()
        self._schedule()
        self._idle.notify()
