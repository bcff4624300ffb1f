"""The way from one source to the consumer, and how much of the source is done."""

import math

from ops.acks.links import Link, Output
from ops.runtime import Stage


class Route:
    """The links through which one source's messages go. It forks only at a `tap`."""

    def __init__(self, root: Stage, source: Stage, outputs: dict[Stage, Output]) -> None:
        """`outputs` are the run's. Those that are missing are added, and the others shared."""
        self._outputs = outputs
        consumers = _consumers(root)
        self._stages = _downstream_first(source, consumers)
        for stage in self._stages:
            outputs.setdefault(stage, Output(stage)).users += 1
        self.links: list[Link] = []
        """Each comes after those that lead from its stage to the consumer."""
        for stage in self._stages:
            for consumer in consumers[stage]:
                if stage not in (links := outputs[consumer].links):
                    links[stage] = Link(outputs[consumer], outputs[stage])
                self.links.append(links[stage])

    def trace(self, position: float) -> dict[Stage, float]:
        """How much of each stage's output is done, if the root's is up to `position`."""
        done = {self._stages[0]: position}
        for link in self.links:
            supplier = link.supplier.stage
            found = link.upstream_of(done[link.output.stage])
            done[supplier] = min(found, done.get(supplier, math.inf))
        return done

    def forget(self, done: dict[Stage, float]) -> None:
        """Drop what only told of earlier positions than these."""
        for link in self.links:
            link.forget(done[link.output.stage])
            link.supplier.forget(done[link.supplier.stage])

    def close(self) -> None:
        """Stop tracking the stages that no other source needs."""
        for stage in self._stages:
            self._outputs[stage].users -= 1
        for link in self.links:
            if not link.supplier.users:
                del link.output.links[link.supplier.stage]
                self._outputs.pop(link.supplier.stage, None)


def _consumers(root: Stage) -> dict[Stage, list[Stage]]:
    """For each stage of the run, those that it supplies."""
    consumers: dict[Stage, list[Stage]] = {root: []}
    unvisited = [root]
    while unvisited:
        for supplier in (stage := unvisited.pop()).suppliers():
            if supplier not in consumers:
                unvisited.append(supplier)
            consumers.setdefault(supplier, []).append(stage)
    return consumers


def _downstream_first(source: Stage, consumers: dict[Stage, list[Stage]]) -> list[Stage]:
    """`source` and the stages that it leads to, each after all that it supplies."""
    ordered: dict[Stage, None] = {}
    stack = [source]
    while stack:
        if missing := [each for each in consumers[stack[-1]] if each not in ordered]:
            stack += missing
        else:
            ordered[stack.pop()] = None
    return list(ordered)
