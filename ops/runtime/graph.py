"""All the stages of a run, and how they end together."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from ops.runtime.run import Run
from ops.runtime.stage import Stage


class Consumer(NamedTuple):
    """Where a stream reads."""

    root: Stage
    ready: list[Any]
    """What it has pulled and not yet given out, last first."""


class Graph:
    """The owner of a run holds this. The run does not, or its stages would be in a cycle."""

    def __init__(self, run: Run, *roots: Stage) -> None:
        self._run = run
        self.roots = list(roots)
        """The stages that the owner has built. The run's branches and services come on top."""
        self.consumer: Consumer | None = None
        run.graph = weakref.ref(self)

    def walk(self) -> Iterator[Stage]:
        """Every stage that there is now."""
        for root in self._all_roots():
            yield from root.walk()

    def has_failure_on_its_way(self) -> bool:
        """Whether a buffer holds a failure that no stage after it will drop."""
        unvisited: list[tuple[Stage, tuple[Stage, ...]]] = [(r, ()) for r in self._all_roots()]
        while unvisited:
            stage, after = unvisited.pop()
            if not all(any(each.drops(f) for each in after) for f in stage.failures()):
                return True
            if type(stage).drops is not Stage.drops:
                after += (stage,)
            unvisited += [(each, after) for each in stage.inputs]
        return False

    def finish(self, flush: bool = True) -> None:
        """Make the sources pause."""
        if not self._run.finishing:
            self._run.finish(flush)
            for stage in self.walk():
                stage.on_finish()

    def stop(self) -> None:
        """Tell every stage and thread to stop, without waiting for any."""
        self._run.abort(RuntimeError("the stream is closed"))
        for root in self._all_roots():
            root.stop()
        self._run.threads.retire()

    async def join(self) -> None:
        """After `stop`, wait for the tasks and threads. `close_timeout` bounds the wait."""
        for root in self._all_roots():
            await root.close()
        await self._run.threads.join()
        # The owner may be kept for long. What stages and inner datasets remember must not be.
        self.roots.clear()
        self.consumer = None
        self._run.branches.clear()

    def _all_roots(self) -> list[Stage]:
        return [*self.roots, *self._run.branches, *self._run.services.values()]
