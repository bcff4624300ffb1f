"""`map_batch`: gathers elements, calls the function on batches, and gives results one by one."""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

from ops.calls import CallOptions, Keyed, ParallelMapStage, Step
from ops.calls.batch_caller import BatchStep, Group
from ops.calls.batch_stage import KeyedBatchStage
from ops.calls.saved import SavedCalls, Unstarted
from ops.operators.map import Map
from ops.plan import tuning
from ops.runtime import Failure, Holding, Meter, Scope, Snapshot, Stage, State, pull_until


class MapBatch(Map):
    """A checkpoint holds each element's own outcome, so it agrees with any size of batch."""

    batch_size: int = tuning()
    wait: float | None = tuning()

    def settings(self) -> dict[str, Any]:
        return self.values("tuning") | super().settings()

    def step(self) -> Step:
        return BatchStep(self.function, self.options.executor, self.label)

    def _calling(self, scope: Scope, upstream: Stage) -> Stage:
        calls = super()._calling(scope, _GatherStage(scope, upstream, self))
        return _SpreadStage(scope, calls, self.steps[0])

    def _parallel(self, options: CallOptions) -> type[ParallelMapStage]:
        return ParallelMapStage if options.key is None else KeyedBatchStage


def _outcome(place: tuple[Any, ...], meter: Meter) -> Any:
    """The result or the `Failure` in one place of a `Group`. `meter` is this operator's."""
    kind, *content = place
    if kind == "value":
        return content[0]
    return Failure(content[0], content[1], meter if kind == "failed" else None)


def _failures_in(group: Group, meter: Meter) -> Iterator[Failure]:
    return (_outcome(place, meter) for place in group if place[0] in ("failed", "error"))


class _GatherStage(Stage):
    """Gives one `Group` to a pull, with the keys of its elements if they have any.

    A failure upstream takes a place in the group. Passing it on at once would break the order,
    and closing the batch for it would waste requests.
    """

    saved = ("_held", "_keys")
    buffers = ("_held",)

    def __init__(self, scope: Scope, upstream: Stage, op: MapBatch) -> None:
        super().__init__(scope, upstream)
        self._size, self._wait = op.batch_size, op.wait
        self._keyed = op.options.key is not None
        self._held: Group = []
        self._keys: list[Hashable] = []
        self._since = self.run.loop.time()  # For a group from a checkpoint.

    def holding(self, supplier: Stage) -> Holding:
        return Holding(len(self._held))

    def failures(self) -> Iterator[Failure]:
        return _failures_in(self._held, self.meter)

    async def _pull(self, n: int) -> list[Any]:
        while len(self._held) < self._size:
            try:
                chunk = await self._pull_more()
            except Failure as failure:
                if not self._held:
                    raise
                kind = "failed" if failure.meter is self.meter else "error"
                self._held.append((kind, failure.error, failure.element))
                failure.release()
                continue
            if not chunk:
                is_due = self._held and (chunk is None or self.may_flush())
                return [self._close_group()] if is_due else []
            if not self._held:
                self._since = self.run.loop.time()
            if self._keyed:
                self._keys += [each.key for each in chunk]
                chunk = [each.element for each in chunk]
            self._held += [("input", each) for each in chunk]
        return [self._close_group()]

    async def _pull_more(self) -> list[Any] | None:
        missing = self._size - len(self._held)
        if self._held and self._wait is not None:
            return await pull_until(self.upstream, missing, self._since + self._wait)
        return await self.upstream.pull(missing)

    def _close_group(self) -> Group | Keyed:
        group, self._held = self._held, []
        keys, self._keys = tuple(dict.fromkeys(self._keys)), []
        return Keyed(keys, group) if self._keyed else group


class _SpreadStage(Stage):
    """Gives the outcomes in each `Group` whose call has ended."""

    def __init__(self, scope: Scope, upstream: Stage, step: Step) -> None:
        super().__init__(scope, upstream)
        self._step = step
        self._outcomes: deque[Any] = deque()

    @property
    def buffered(self) -> int:
        return len(self._outcomes)

    def holding(self, supplier: Stage) -> Holding:
        return Holding(outputs=len(self._outcomes))

    def failures(self) -> Iterator[Failure]:
        yield from (each for each in self._outcomes if type(each) is Failure)
        # To the stage that makes the calls a group is one element, whatever has failed inside it.
        state = self.upstream.save(Snapshot())
        ready, rest, pending = SavedCalls.from_state(state, self._step, self.meter)
        for held in [*ready, *rest, *pending]:
            item = held.input if type(held) is Unstarted else held
            if type(group := item.element if type(item) is Keyed else item) is list:
                yield from _failures_in(group, self.meter)

    async def _pull(self, n: int) -> list[Any]:
        outcomes = self._outcomes
        if not outcomes:
            for group in await self.upstream.pull(1):
                outcomes += [_outcome(place, self.meter) for place in group]
                group.clear()  # The tracebacks of its errors may lead back to it.
        if outcomes and type(outcomes[0]) is Failure:
            raise outcomes.popleft()
        chunk: list[Any] = []
        while outcomes and len(chunk) < n and type(outcomes[0]) is not Failure:
            chunk.append(outcomes.popleft())
        return chunk

    def on_stop(self) -> None:
        while self._outcomes:
            if type(outcome := self._outcomes.popleft()) is Failure:
                self.run.cleanup.drop(outcome)

    def save(self, snapshot: Snapshot) -> State:
        held = SavedCalls([], list(self._outcomes), [])
        return held.to_state(self._step, self.meter) | super().save(snapshot)

    async def _restore(self, state: State) -> None:
        self._outcomes += SavedCalls.from_state(state, self._step, self.meter).rest
        await super()._restore(state)
