"""Runs the calls of an ordered window on workers, a chunk at a time."""

from functools import partial
from typing import Any

from ops.calls import DROP, NO_KEY, Call, CallOptions, OrderedWindow, Step
from ops.calls.retries import with_retries
from ops.remote import wire
from ops.remote.lanes import Lanes
from ops.remote.map_service import CHUNK_SECONDS
from ops.runtime import MAX_CHUNK, Failure, Scope, Signal, Stage, blame, estimate_bytes, take_first

_CHUNKS_PER_LANE = 3


class RemoteMapStage(OrderedWindow):
    """A task cuts chunks from the runnable calls, and sends each down a lane.

    Invariant: a call keeps its element until its outcome has come. So a dead worker loses
    nothing, and a checkpoint never has to ask a worker.
    """

    def __init__(self, scope: Scope, upstream: Stage, step: Step, options: CallOptions) -> None:
        super().__init__(scope, upstream, step, options)
        self._lanes = Lanes(scope, step, options)
        self.inputs.append(self._lanes)
        self._width = self.meter.parallelism = self._lanes.width
        self._policy = options.policy
        self._on_demand = scope.on_demand and options.parallelism is None
        self._chunks: dict[int, list[Call]] = {}
        """For each chunk that is under way, the calls that have no outcome yet."""
        self._failed: dict[Call, Failure] = {}
        """The calls whose first attempt has failed, until the policy has had its say."""
        self._chunk_size = 1
        self._consumed = 0
        self._suspects = 0
        """How many calls were with a worker that died. They go singly, to find which killed it."""
        self._may_send = Signal(self.run)
        self._sending = False

    def take(self, n: int) -> list[Any]:
        wanted, self.wanted = self.wanted, 0  # After a failure, nothing is wanted for now.
        chunk = super().take(n)
        self.wanted += wanted
        self._consumed += len(chunk)
        return chunk

    def _free_places(self) -> int:
        if self.upstream.rate_limited:  # Whatever queued here would leave in a burst.
            room = _CHUNKS_PER_LANE * self._width - len(self.items)
            return min(self._width, room) - self._admitted
        window = _CHUNKS_PER_LANE * self._width * self._chunk_size
        return self._places_within(self.wanted if self._on_demand else window, self._width)

    def _start_runners(self) -> None:
        if not self._sending:
            self._sending = True
            self.spawn(self._send_chunks())
        self._may_send.notify()

    def _can_send(self) -> bool:
        free = len(self._chunks) < self._width
        return free and bool(self._runnable) and not self.run.calls.on_hold

    def can_be_cut(self) -> bool:
        return self.run.calls.may_redo or not (self._failed or any(self._chunks.values()))

    async def _send_chunks(self) -> None:
        runnable = self._runnable
        while True:
            await self._may_send.until(self._can_send)
            # The last elements are shared out, so that no lane is left to do them alone.
            left = len(runnable) if self._input_ended else self._admitted
            size = min(self._chunk_size, -(-left // self._width), len(runnable))
            weight = max(estimate_bytes(runnable[i].element) for i in (0, size - 1))
            size = 1 if self._suspects else min(size, 1 + wire.CHUNK_BYTES // weight)
            self._suspects = max(0, self._suspects - 1)
            calls = [runnable.popleft() for _ in range(size)]
            self._chunks[id(calls)] = calls[:]
            self.spawn(self._run(calls), calls=True)

    async def _run(self, calls: list[Call]) -> None:
        unanswered, elements = self._chunks[id(calls)], [call.element for call in calls]
        if not await self._lanes.map(elements, partial(self._deliver, unanswered)):
            self._suspects += len(unanswered)
        answered = calls[: len(calls) - len(unanswered)]
        self._runnable.extendleft(reversed(take_first(unanswered, len(unanswered))))
        for call in filter(self._failed.__contains__, answered) if self._failed else ():
            self._may_send.notify()
            await self._retry(call)
        if calls[0].key is not NO_KEY:  # Only now: a call that timed out has kept its key.
            for call in answered:
                self._unblock(call.key)
        del self._chunks[id(calls)]
        self._may_send.notify()

    async def _retry(self, call: Call) -> None:
        """Retries are made from here, since a worker may be killed between two attempts."""
        assert self._policy is not None
        attempt, first = partial(self._attempt, call.element), self._failed[call]
        outcome = await with_retries(attempt, self._policy, self.meter, first=first)
        del self._failed[call]
        self._record(call, outcome)
        self._consumed += outcome is DROP
        self._release()
        self.run.calls.changed()

    async def _attempt(self, element: Any) -> Any:
        outcomes = []

        def deliver(results: list[Any], errors: wire.Errors, seconds: float) -> None:
            self.meter.busy += seconds
            outcomes.extend([self._outcome(element, each, errors.get(0)) for each in results])

        await self._lanes.map([element], deliver)
        return outcomes.pop()

    def _outcome(self, element: Any, result: Any, error: BaseException | None) -> Any:
        if error is None:
            return self._step.finish(element, result)
        return blame(self.meter, error, self._step.blamed(element))

    def _deliver(
        self, unanswered: list[Call], results: list[Any], errors: wire.Errors, seconds: float
    ) -> None:
        if not results:
            return
        step, dropped = self._step, 0
        for index, call in enumerate(take_first(unanswered, len(results))):
            if index not in errors:
                self._record(call, step.finish(call.element, results[index]))
                dropped += step.kind == "filter" and not results[index]
            elif self._policy is not None and self._policy.retries:
                self._failed[call] = self._outcome(call.element, None, errors[index])
            else:
                self._record(call, self._outcome(call.element, None, errors[index]))
        self._consumed += dropped
        self.meter.busy += seconds
        self._resize(len(results), seconds, results[-1])
        self._release()
        self.run.calls.changed()  # All that is left may be a call that has timed out.

    def _resize(self, count: int, seconds: float, sample: object) -> None:
        """Chunks grow only while calls are quick, results small, and the consumer keeps reading."""
        self.weigh([sample])
        quick = int(count * CHUNK_SECONDS / (seconds + 1e-9))
        small = min(self._lanes.fitting, self.fits // (_CHUNKS_PER_LANE * self._width))
        most = min(self._consumed // self._width, 4 * self._chunk_size, MAX_CHUNK)
        self._chunk_size = max(1, min(quick, small, most))

    def on_stop(self) -> None:
        super().on_stop()
        self._failed.clear()
