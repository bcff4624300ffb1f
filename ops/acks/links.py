"""Translates a position in a stage's output into a position in its input.

A *position* counts the elements and failures that a stage has given since it was first tracked.
Whatever the run held before that, as from a checkpoint, lies at negative positions.
"""

import math
from collections import deque
from typing import NamedTuple

from ops.runtime import Holding, Stage


class Output:
    """What one stage has given."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.position = 0
        self.ended = False
        """Whether it has given all, and has not merely paused."""
        self.links: dict[Stage, Link] = {}
        """One for each of its suppliers from which messages can come."""
        self.users = 0
        """How many sources' messages pass through it."""
        self._failures: deque[int] = deque()

    def add_failure(self) -> None:
        """Count a failure, which takes a position but is not an element."""
        self._failures.append(self.position)
        self.position += 1

    def before_latest(self, count: float) -> float:
        """The position of the first of the latest `count` elements."""
        position = self.position - count
        for failure in reversed(self._failures):
            if failure < position:
                break
            position -= 1
        return position

    def forget(self, done: float) -> None:
        """Nobody will ask again about what lies before `done`."""
        while self._failures and self._failures[0] < done:
            self._failures.popleft()

    def mark(self) -> None:
        """Record how far the stage has got with each supplier."""
        for link in self.links.values():
            link.mark()


class Mark(NamedTuple):
    """All that was made of the inputs before `taken` lies before `given` in the output."""

    given: float
    taken: float


class Link:
    """Joins a stage to one of its suppliers."""

    def __init__(self, output: Output, supplier: Output) -> None:
        self.output = output
        self.supplier = supplier
        self.holds = False
        """Whether, at the last look, the stage had an input that it was not through with."""
        self._marks: deque[Mark] = deque()
        """Both of their positions rise."""
        self._one_each = False
        self.mark()

    def mark(self) -> None:
        """Record how far the stage has got. It must be at an `await`, or have just given."""
        stage, marks = self.output.stage, self._marks
        # A stage that has stopped has thrown away what it held, and none of that is done.
        if stage.stopped and not stage.reports_when_stopped:
            return
        held = stage.holding(self.supplier.stage)
        # What is left at the very end, such as a remainder, has been dropped on purpose.
        if self.output.ended and self.supplier.ended and len(stage.suppliers()) == 1:
            held = Holding(one_each=held.one_each)
        self.holds, self._one_each = held.inputs > 0 or held.failure, held.one_each
        if held.inputs == math.inf:
            return
        taken = self.supplier.before_latest(held.inputs)
        if held.failure:
            taken = min(taken, self.supplier.position - 1)
        new = Mark(self.output.position + held.outputs, taken)
        while marks and marks[-1].given >= new.given and marks[-1].taken < new.taken:
            marks.pop()
        if not marks or marks[-1].taken < new.taken:
            marks.append(new)

    def upstream_of(self, done: float) -> float:
        """How much of the supplier's output is done, if so much of the stage's is."""
        if done == math.inf:
            return done
        found = -math.inf
        for given, taken in self._marks:
            if given > done:
                break
            found = max(found, taken + (done - given) * self._one_each)
        return found

    def is_pinned_at(self, taken: float) -> bool:
        """Whether the stage itself, and none after it, keeps the supplier from passing `taken`."""
        return self.holds and not (self._marks and self._marks[-1].taken > taken)

    def forget(self, done: float) -> None:
        """Nobody will ask again about what lies before `done` in the stage's output."""
        marks = self._marks
        while len(marks) > 1 and marks[1].given <= done:
            given, taken = marks.popleft()
            if self._one_each:  # The older mark can say more, if a thread was at work at the next.
                marks[0] = marks[0]._replace(
                    taken=max(marks[0].taken, taken + marks[0].given - given)
                )
