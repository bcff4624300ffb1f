"""What a stage is called, and what it has done so far."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from ops.runtime.counters import counter
from ops.runtime.pace import Pace
from ops.runtime.tracer import Kind, Timing, Tracer

_NOT_TRACED = nullcontext()

_warned: dict[Any, Any] = {}
"""Where `warnings` notes what it has shown, so that a loop does not repeat a warning."""


class Label(NamedTuple):
    """How messages refer to an operator: its name, and the line that declared it."""

    operator: str
    name: str
    file: str
    line: int
    named: bool = False
    """Whether the user has chosen the name."""
    part: str = ""
    """The job of a primitive within a composite operator. The last primitive has none, as it
    stands for the whole."""

    def for_part(self, part: str) -> Label:
        """The label of one of this operator's primitives."""
        return self._replace(part=part)

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        """Issue a warning that points at the user's line."""
        warnings.warn_explicit(message, category, self.file, self.line, registry=_warned)

    def __str__(self) -> str:
        named = "" if self.name.partition("(")[0] == self.operator else f" ({self.operator})"
        return f"{self.name}{named}, declared at {self.file}:{self.line}"


@dataclass(slots=True, eq=False, repr=False)
class Meter:
    """The counters of one place in a plan.

    Meters form a tree of the plan's shape. Every pass of a `repeat`, and every inner
    dataset of an interleave, counts on the same ones, so their number stays flat. Several
    threads may therefore add to one at once: see `counter` for how to read it.
    """

    label: Label
    elements: int = field(default_factory=partial(counter, int))
    errors: int = field(default_factory=partial(counter, int))
    busy: float = field(default_factory=partial(counter, float))
    parallelism: int = 1
    executor: str = "inline"
    paces: dict[str, Pace] = field(default_factory=dict)
    """One for each part of the operator that calls functions."""
    children: dict[tuple[Hashable, ...], Meter] = field(default_factory=dict)
    tracer: Tracer | None = None
    """Only in a run that is traced."""

    def add_work(self, seconds: float) -> None:
        """Count the stage's own work, which has just ended in this thread."""
        self.busy += seconds
        if self.tracer is not None:
            self.tracer.record("work", perf_counter() - seconds)

    def span(self, kind: Kind, name: str = "") -> AbstractContextManager[None]:
        """Show the body of a `with` in the trace, if there is one. It is not counted as busy."""
        return _NOT_TRACED if self.tracer is None else Timing(self.tracer, kind, name)

    def child(self, place: Hashable, label: Label) -> Meter:
        """The meter of the operator at `place` among those that feed this one.

        The primitives of a composite operator all count on one.
        """
        if label.part:
            return self
        key = place, label.operator, label.file, label.line
        if (meter := self.children.get(key)) is None:
            if not label.file:
                label = label._replace(file=self.label.file, line=self.label.line)
            meter = self.children[key] = Meter(label)
            if self.tracer is not None:
                meter.tracer = self.tracer.for_input(label.name)
        return meter


class Stopwatch:
    """Times any number of overlapping stretches of calls together.

    Reading the clock for each call of an async function can cost more than the call does.
    """

    def __init__(self, meter: Meter, clock: Callable[[], float]) -> None:
        self._meter = meter
        self._clock = clock
        self._running = 0
        self._since = 0.0

    def lap(self, started: int) -> None:
        """Count the time so far as busy. Then so many stretches start, or if negative, stop."""
        now = self._clock()
        self._meter.busy += (now - self._since) * self._running
        self._since = now
        self._running += started
