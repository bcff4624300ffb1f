"""`tap`: a second graph that is fed every element, and drained."""

import asyncio
from collections.abc import Hashable
from typing import Any

from ops.operators.prefetch import Prefetch
from ops.runtime.buffer import Buffered
from ops.runtime.run import Run, Scope, Signal
from ops.runtime.stage import Source, Stage, State


class _Feed(Buffered[Any]):
    """The source of a branch."""

    def __init__(self, scope: Scope, taken: Signal) -> None:
        super().__init__(scope)
        self._taken = taken
        self.appetite = 1
        """How many elements the branch asked for last."""

    async def _pull(self, n: int) -> list[Any]:
        self.appetite = n
        await self.changed.until(self.ready)
        self._taken.notify()
        return self.take(n)

    def end(self) -> None:
        self.ended = True
        self.changed.notify()

    def on_stop(self) -> None:
        super().on_stop()
        self._taken.notify()


class _Drain(Prefetch[Any]):
    """Reads a branch to its end. Pulling it ends the feed, and gives only the failures."""

    orphaned = False
    """Whether its tap has stopped, so that no snapshot of the main graph includes it."""
    alarm: asyncio.Timeout | None = None
    """Interrupts the tap's wait for its input, which a quiet source might never end."""

    def __init__(self, scope: Scope, branch: Stage[Any], feed: _Feed) -> None:
        super().__init__(scope, branch, capacity=scope.run.max_chunk)
        self._feed = feed

    async def _pull(self, n: int) -> list[Any]:
        self._feed.end()
        return await super()._pull(n)

    async def fetch(self, n: int) -> int:
        count = await super().fetch(n)
        self.items.clear()
        if self.failure is not None and self.alarm is not None:
            self.alarm.reschedule(0)
        if self.upstream.stopped and self.ended:
            self.run.branches.remove(self)
        return count


class Tap(Stage[Any]):
    """Pulls a chunk only once the branch has taken the last, so the slower side sets the pace.

    The branch is not among the `inputs`: if a `take` downstream stops this stage, the branch
    still has to deal with what it was given.
    """

    def __init__(
        self, scope: Scope, upstream: Stage[Any], branch: Source, placeholder: Hashable
    ) -> None:
        super().__init__(scope, upstream)
        self._upstream = upstream
        self._changed = Signal(self.run)
        self._feed = _Feed(scope, self._changed)
        inside = scope._replace(frugal=False, bindings={**scope.bindings, placeholder: self._feed})
        self._drain = _Drain(scope, branch(inside), self._feed)
        self._drain.changed = self._changed
        self._restored = False
        self.run.branches.append(self._drain)

    async def _pull(self, n: int) -> list[Any]:
        feed, drain = self._feed, self._drain
        drain.start()
        chunk = None
        while chunk is None:
            await self._changed.until(lambda: not feed.items or drain.ready())
            drain.take(1)
            chunk = await self._pull_input(min(n, feed.appetite) if self._is_feeding() else n)
        if not chunk:
            await drain.pull(1)
        elif self._is_feeding():
            feed.items += chunk
            feed.changed.notify()
        return chunk

    def _is_feeding(self) -> bool:
        """Whether the branch still reads. It may end first, as after a `take`."""
        return not (self._feed.stopped or self._drain.ended)

    async def _pull_input(self, n: int) -> list[Any] | None:
        """A chunk, or `None` if the branch fails first."""
        try:
            async with asyncio.timeout(None) as self._drain.alarm:
                return await self._upstream.pull(n)
        except TimeoutError:  # Never a user's, which would be inside a Failure.
            return None
        finally:
            self._drain.alarm = None

    def on_stop(self) -> None:
        self._feed.cut_short |= not self._feed.ended
        self._feed.end()
        self._drain.orphaned = True
        if not (self._drain.started or self._restored):
            self.run.branches.remove(self._drain)
            self._drain.stop()

    def _snapshot(self) -> State:
        return super()._snapshot() | {"fed": self._feed.items[:], "branch": self._drain.snapshot()}

    async def _restore(self, state: State) -> None:
        self._restored = True
        self._feed.items += state["fed"]
        await self._drain.restore(state["branch"])
        await super()._restore(state)


def orphans(run: Run) -> list[Prefetch[Any]]:
    """The branches that are still at work, or have failed, after their tap has stopped."""
    return [b for b in run.branches if isinstance(b, _Drain) and b.orphaned and not b.ended]
