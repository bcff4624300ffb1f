"""Builds the graph of stages for a compiled plan."""

from collections.abc import Hashable

from ops.plan.op import Op
from ops.runtime import Scope, Stage


def build(root: Op, place: Hashable, scope: Scope) -> Stage:
    """The stage for `root`, which feeds the stage at `scope` in the given place."""
    # Scopes flow from the consumer up to the sources, and stages are built on the way back.
    unvisited, visited = [(root, place, scope)], []
    while unvisited:
        op, place, scope = unvisited.pop()
        scope = Scope(scope.run, scope.meter.child(place, op.label), *scope[2:])
        feeds = () if op.opens_inputs else op.feeds
        visited.append((op, scope, feeds))
        if feeds:
            above = op.input_scope(scope)
            for index in reversed(range(len(feeds))):
                # A part has no meter of its own, so its input takes its place among the meters.
                unvisited.append((feeds[index], place if op.label.part else index, above))

    stages: list[Stage] = []
    for op, scope, feeds in reversed(visited):
        stages.append(op.lower(scope, *[stages.pop() for _ in feeds]))
        if not op.label.part:
            stages[-1].count_output()
    return stages[0]


def build_input(op: Op, index: int, scope: Scope) -> Stage:
    """A new stage for one input of an operator that `opens_inputs`, and stands at `scope`."""
    return build(op.inputs[index], index, op.input_scope(scope))
