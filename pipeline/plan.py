"""The plan: an immutable description of a pipeline, one node for each operator."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ops.calls.functions import Function
from ops.calls.steps import Step
from ops.runtime.meter import Label
from ops.runtime.seed import Seed
from ops.runtime.stage import Stage

INFINITE = -1
UNKNOWN = -2

Build = Callable[..., Stage[Any]]
"""Takes a `Scope`, and a `Source` for each input."""


class Order(enum.IntFlag):
    """What is declared about the order of a dataset's elements."""

    FIXED = 0
    BY_EPOCH = 1
    """It changes from one epoch to the next."""
    BY_PROCESS = 2
    """It would be different in another process."""
    SLOPPY = BY_EPOCH | BY_PROCESS

    @classmethod
    def random(cls, seed: Seed, *, renew: bool) -> Order:
        """The order that a random operator gives."""
        return cls(cls.BY_EPOCH * renew | cls.BY_PROCESS * (seed.given is None))


class Kept(Protocol):
    """What a node keeps from one run to the next, and so a checkpoint too: a seed or a cache."""

    def save(self) -> Any: ...
    def bind(self, saved: Any) -> Kept: ...


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One operator. It knows how to build its stage, so there is no list of operators."""

    label: Label
    build: Build | None
    """`None` for a node that is just its `steps`."""
    inputs: tuple[Node, ...] = ()
    arguments: Mapping[str, object] = field(default_factory=dict)
    """The plain arguments that decide the results. A checkpoint must agree with them."""
    tuning: Mapping[str, object] = field(default_factory=dict)
    """The arguments that decide only how the work is done."""
    cardinality: int = UNKNOWN
    spec: Any = None
    rows: int | None = None
    """The length of every element's first axis, if that is fixed, even where `spec` is not."""
    order: Order = Order.FIXED
    shards: tuple[int, ...] = ()
    """The index of each `shard` upstream, so that each worker draws its own random numbers."""
    steps: tuple[Step, ...] = ()
    kept: Kept | None = None
    positional: bool = False
    """Whether it only picks, repeats or reorders elements, without looking at them."""
    arrays: Any = None
    """For a source of the rows of numeric arrays, those arrays."""

    def walk(self) -> Iterator[Node]:
        """Every node that feeds this one, sources first, and then this one."""
        for node in self.inputs:
            yield from node.walk()
        yield self

    def set_arguments(self) -> Iterator[tuple[str, object]]:
        """Those that are not `None` or false. So an option can be added and keep the outline."""
        return ((k, v) for k, v in self.arguments.items() if v is not None and v is not False)

    def outline(self) -> list[str]:
        """A line for each operator, with what decides its results."""
        lines = []
        for node in self.walk():
            given = [f"{key}={value!r}" for key, value in sorted(node.set_arguments())]
            lines.append(" ".join([node.label.name, f"inputs={len(node.inputs)}", *given]))
        return lines


def declare(operator: str, name: str | None, function: Function | None = None) -> Label:
    """The label of an operator that the user's code is adding right now."""
    if name is None:
        name = operator if function is None else f"{operator}({function.name})"
    elif not isinstance(name, str):
        raise TypeError(f"name must be a str, not a {type(name).__name__}")
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") in ("pipeline", "pipeline.dsl"):
        frame = frame.f_back
    if str(frame.f_globals.get("__package__")).startswith("ops."):
        return Label(operator, name, "", 0)  # A stage called us, as in flat_map(Dataset.range).
    return Label(operator, name, frame.f_code.co_filename, frame.f_lineno)


def over(stage: Build, *args: Any, **kwargs: Any) -> Build:
    """How to build a stage that takes its one input ready built."""
    return lambda scope, source: stage(scope, source(scope), *args, **kwargs)
