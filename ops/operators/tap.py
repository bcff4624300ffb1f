"""`tap`: a second graph that is fed every element, and drained."""

import math
from typing import Any

from ops.plan import Op, Properties, build, opaque
from ops.runtime import (
    EVERYTHING,
    NOTHING,
    Buffered,
    Deadline,
    Determinism,
    Failure,
    Holding,
    ReadAhead,
    Scope,
    Signal,
    Snapshot,
    Stage,
    State,
)


class Tapped(Op):
    """The source of a tap's branch."""

    known: Properties = opaque()

    def derive(self, given: Properties) -> Properties:
        return self.known

    def pass_on(self, given: Determinism) -> Determinism:
        return self.known.determinism

    def lower(self, scope: Scope) -> Stage:
        feed: Stage = scope.bindings[self]
        return feed


class Tap(Op):
    """Passes its first input on, and feeds it to the second, the branch that starts at `tapped`."""

    tapped: Tapped = opaque()

    one_to_one = keeps_elements = True

    @property
    def feeds(self) -> tuple[Op, ...]:
        return self.inputs[:1]

    def input_scope(self, scope: Scope) -> Scope:
        above = super().input_scope(scope)
        if not any(op.checks_order for op in self.inputs[1].walk()):
            return above
        return above._replace(downstream=(self._check_branch, *above.downstream))

    def _check_branch(self, given: Determinism) -> Determinism:
        """Let a `shard` or `split` in the branch refuse what opens upstream of the tap."""
        reached: dict[Op, Determinism] = {self.tapped: given}
        for op in self.inputs[1].walk():
            for each in reached.keys() & op.inputs:
                reached[op] = op.pass_on(reached[each])
                if isinstance(op, Tap) and each in op.feeds:
                    op._check_branch(reached[each])
        return given

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _TapStage(scope, upstream, self)


class _Feed(Buffered):
    """The first stage of a branch."""

    def __init__(self, scope: Scope, tapped: Stage, taken: Signal) -> None:
        super().__init__(scope)
        self._tapped = tapped
        self._taken = taken
        self.last_asked = 1
        """The size of the branch's last pull."""

    def suppliers(self) -> list[Stage]:
        return [self._tapped]

    def holding(self, supplier: Stage) -> Holding:
        return Holding(0, len(self.items))

    async def _pull(self, n: int) -> list[Any]:
        self.last_asked = n
        await self.changed.until(self.ready)
        self._taken.notify()
        return self.take(n)

    def give(self, chunk: list[Any]) -> None:
        self.items += chunk
        self.changed.notify()

    def end(self, *, early: bool = False) -> None:
        self.cut_short |= early and not self.ended
        self.ended = True
        self.changed.notify()

    def on_stop(self) -> None:
        super().on_stop()
        self._taken.notify()


class Branch(ReadAhead):
    """Reads a branch to its end. Pulling it ends the feed, and gives only the failures."""

    orphaned = False
    """Whether its tap has stopped, so that no snapshot of the main graph includes it."""
    failure_count = 0
    """How many it has had."""
    _restored = False

    def __init__(self, scope: Scope, last: Stage, feed: _Feed, changed: Signal) -> None:
        super().__init__(scope, last, capacity=scope.run.max_chunk, changed=changed)
        self._feed = feed
        self._on_failure = Deadline(self.run.loop)
        self.run.branches.append(self)

    async def _pull(self, n: int) -> list[Any]:
        self._feed.end()
        return await super()._pull(n)

    async def fetch(self, n: int) -> int:
        count = await super().fetch(n)
        self.items.clear()
        self.failure_count += self.failure is not None
        if self.failure is not None:
            self._on_failure.within(0)
        if self.upstream.stopped and self.ended:
            self.run.branches.remove(self)
        return count

    async def pull_unless_failing(self, stage: Stage, n: int) -> list[Any] | None:
        """A chunk of `stage`, or `None` if the branch fails first: a quiet source gives none."""
        self._on_failure.clear()
        return await self._on_failure.pull(stage, n)

    def orphan(self) -> None:
        """Go on without the tap, until all that it has fed is dealt with."""
        self._feed.end(early=True)
        self.orphaned = True
        if not (self.started or self._restored):
            self.run.branches.remove(self)
            self.stop()

    async def restore(self, state: State | None) -> None:
        self._restored = True
        await super().restore(state)
        self.failure_count += self.failure is not None


class _TapStage(Stage):
    """Pulls a chunk only once the branch has taken the last, so the slower side sets the pace.

    The branch is not among the `inputs`: if a `take` downstream stops this stage, the branch
    still has to deal with what it was given.
    """

    reports_when_stopped = True

    def __init__(self, scope: Scope, upstream: Stage, op: Tap) -> None:
        super().__init__(scope, upstream)
        self._changed = Signal(self.run)
        self._feed = _Feed(scope, upstream, self._changed)
        bindings = {**scope.bindings, op.tapped: self._feed}
        inside = scope._replace(on_demand=False, bindings=bindings, downstream=())
        self._branch = Branch(scope, build(op.inputs[1], 1, inside), self._feed, self._changed)
        self._failures_given = self._given_since_failure = 0

    def suppliers(self) -> list[Stage]:
        return [self.upstream, self._branch.upstream]

    def holding(self, supplier: Stage) -> Holding:
        if supplier is self.upstream:
            return NOTHING
        if self._branch.failure_count > self._failures_given:
            return EVERYTHING
        # Only the branch's failures go on from here, so its progress waits for no later output.
        # Once it has ended, as after a `take`, it needs no element at all.
        is_over = self._branch.ended and not (self._branch.stopped or self._branch.is_paused())
        return Holding(-math.inf if is_over else 0, -self._given_since_failure)

    async def _pull(self, n: int) -> list[Any]:
        try:
            chunk = await self._pull_and_feed(n)
        except Failure:
            if self._branch.failure is None and self._failures_given < self._branch.failure_count:
                self._failures_given, self._given_since_failure = self._branch.failure_count, 0
            raise
        self._given_since_failure += len(chunk)
        return chunk

    async def _pull_and_feed(self, n: int) -> list[Any]:
        feed, branch = self._feed, self._branch
        branch.start()
        chunk = None
        while chunk is None:
            await self._changed.until(lambda: not feed.items or branch.ready())
            branch.take(1)  # This raises its failure, if it has one.
            count = min(n, feed.last_asked) if self._is_feeding() else n
            chunk = await branch.pull_unless_failing(self.upstream, count)
        if not chunk:
            await branch.pull(1)
        elif self._is_feeding():
            feed.give(chunk)
        return chunk

    def _is_feeding(self) -> bool:
        """Whether the branch still reads. It may end first, as after a `take`."""
        return not (self._feed.stopped or self._branch.ended)

    def on_stop(self) -> None:
        self._branch.orphan()

    def save(self, snapshot: Snapshot) -> State:
        branch = {"fed": self._feed.items[:], "branch": snapshot.of(self._branch)}
        return super().save(snapshot) | branch

    async def _restore(self, state: State) -> None:
        self._feed.give(state["fed"])
        await self._branch.restore(state["branch"])
        await super()._restore(state)
