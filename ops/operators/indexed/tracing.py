"""Traces positions in an indexed dataset back to the rows of its sources."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, cast

import numpy as np

from ops.elements.draws import SPAN, draw_each
from ops.elements.permutation import Numbers
from ops.plan import ENDLESS, Op, Picker, Positions
from ops.runtime import Meter, Scope

if TYPE_CHECKING:
    from ops.operators.indexed.operators import IndexedSource


@dataclass(eq=False)
class _Node:
    """One operator at one place in the plan."""

    op: Op
    scope: Scope
    consumer: int | None
    inputs: list[int] = field(default_factory=list)
    length: int = 0
    picker: Picker | None = None
    starts: Numbers | None = None
    """Where each of several inputs begins, when they are laid end to end."""


class Tracer:
    """The operators of an indexed dataset, in one run. Each is known by its number.

    Like all that goes through a plan it does not recurse, as plans can be very long.
    """

    def __init__(self, scope: Scope, root: Op) -> None:
        self._path = scope.path
        nodes = self._nodes = [_Node(root, scope, None)]
        for number, node in enumerate(nodes):  # It grows meanwhile.
            above = node.op.input_scope(node.scope) if node.op.inputs else node.scope
            for index, op in enumerate(node.op.inputs):
                node.inputs.append(len(nodes))
                nodes.append(_Node(op, _scope_of(op, index, above), number))
        for node in reversed(nodes):
            if not node.inputs:
                node.length = cast("IndexedSource", node.op).length()
                continue
            ends = [min(end, ENDLESS) for end in accumulate(nodes[i].length for i in node.inputs)]
            node.starts = np.array([0, *ends[:-1]]) if len(ends) > 1 else None
            node.picker = node.op.picker(node.scope, ends[-1])
            node.length = node.picker.length
        self.length = nodes[0].length
        self.sources = {
            number: (cast("IndexedSource", node.op), node.scope)
            for number, node in enumerate(nodes)
            if not node.inputs
        }

    def trace(self, start: int, stop: int) -> Iterator[tuple[int, Numbers, Numbers]]:
        """For each source of these positions: its number, their offsets from `start`, its rows."""
        passes = np.zeros(1, np.uint64)
        for number in self._path:
            passes = draw_each(passes, np.uint64(number % SPAN))
        offsets = np.arange(stop - start)
        untraced = [(0, offsets, Positions(offsets + start, passes.repeat(len(offsets))))]
        while untraced:
            number, offsets, positions = untraced.pop()
            if (node := self._nodes[number]).picker is None:
                yield number, offsets, positions.numbers
                continue
            positions = node.picker.pick(positions)
            if node.starts is None:
                untraced.append((node.inputs[0], offsets, positions))
                continue
            owners = np.searchsorted(node.starts, positions.numbers, "right") - 1
            for index in np.unique(owners).tolist():
                own = np.flatnonzero(owners == index)
                share = Positions(
                    positions.numbers[own] - node.starts[index], positions.passes[own]
                )
                untraced.append((node.inputs[index], offsets[own], share))

    def meters(self, source: int) -> Iterator[Meter]:
        """Those of the operators that an element of this source leaves, but for the last."""
        node = self._nodes[source]
        while node.consumer is not None:
            if not node.op.label.part:
                yield node.scope.meter
            node = self._nodes[node.consumer]


def _scope_of(op: Op, place: Hashable, consumer: Scope) -> Scope:
    return consumer._replace(meter=consumer.meter.child(place, op.label))
