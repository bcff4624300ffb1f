"""Rewrites a plan into a faster one with the same results, and builds its graph of stages."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ops.calls.functions import Function
from ops.calls.map import Map, SizedMap
from ops.calls.steps import Step
from ops.elements import rows, structure
from ops.operators.batch import LIGHT_BYTES, Batch
from ops.operators.containers import RowNumbers
from ops.runtime.run import Scope
from ops.runtime.stage import Source, Stage
from pipeline.plan import Node


def optimize(node: Node) -> Node:
    """Apply the rewrites, from the sources down."""
    inputs = tuple([optimize(each) for each in node.inputs])
    if inputs != node.inputs:
        node = replace(node, inputs=inputs)
    return _batch_rows_by_index(_fuse(node))


def build(node: Node, place: Hashable, scope: Scope) -> Stage[Any]:
    """Build `node`, which feeds the stage at `scope` in the given place."""
    scope = Scope(scope.run, scope.meter.child(place, node.label), *scope[2:])
    sources = [partial(build, each, ("input", i)) for i, each in enumerate(node.inputs)]
    if node.build is None:
        stage: Stage[Any] = Map(scope, sources[0](scope), node.steps)
    else:
        stage = node.build(scope, *sources)
    stage.counted = True
    return stage


def _fuse(node: Node) -> Node:
    """Join neighbouring synchronous steps that have the same executor into one pass."""
    if node.build is not None or (before := node.inputs[0]).build is not None:
        return node
    first, second = before.steps[0], node.steps[0]
    if first.executor != second.executor or first.function.is_async or second.function.is_async:
        return node
    return replace(node, inputs=before.inputs, steps=before.steps + node.steps)


def _batch_rows_by_index(node: Node) -> Node:
    """Rather than cut arrays into rows and stack those again, batch the rows' numbers."""
    if (
        node.label.operator != "batch"
        or node.arguments["collate"]
        or node.tuning["timeout"] is not None
    ):
        return node
    origin = node.inputs[0]
    while origin.positional:
        origin = origin.inputs[0]
    if (arrays := origin.arrays) is None:
        return node

    def numbers(of: Node) -> Node:
        if of is origin:
            return replace(of, build=lambda scope: RowNumbers(scope, origin.cardinality))
        return replace(of, inputs=(numbers(of.inputs[0]),))

    size: Any = node.arguments["batch_size"]
    leaves = [leaf for _, leaf in structure.leaves(arrays)]
    heavy = size * sum(leaf[:1].nbytes + 100 for leaf in leaves) > LIGHT_BYTES or any(
        isinstance(leaf, np.memmap) for leaf in leaves
    )
    gather = Step(Function(partial(rows.gather, arrays)), "inline", node.label)

    def build_batch(scope: Scope, source: Source) -> Stage[Any]:
        groups = Batch(scope, source(scope), size, bool(node.arguments["drop_remainder"]))
        return SizedMap(scope, groups, gather, lambda _: heavy)

    return replace(
        node, build=build_batch, inputs=(numbers(node.inputs[0]),), tuning={"rows": "by index"}
    )
