"""Opens several inner datasets in one job, while they are small files."""

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ops.calls.chain import Suspended
from ops.calls.saved import running
from ops.calls.steps import DROP
from ops.operators.inner_datasets import InnerStage, Opened, OpenerStage, OpenStep
from ops.operators.sources.in_memory import ItemsStage
from ops.plan import InnerDataset
from ops.runtime import MOMENT, Scope, Stage, take_first

_SLOW_JOBS = 4
"""So many slow jobs in a row end the sharing. One or two may only have met a busy machine."""
_PAUSE = 100
"""How many small files are then opened one by one, before the next try."""


class Sharing:
    """Decides when the inputs of a fan-in share a job, and keeps the stages that run those jobs.

    They share once an input has proved to be a small file, and for as long as that is quick. Slow
    calls and slow storage are better served by a thread for each input.
    """

    def __init__(self, step: OpenStep, *, allowed: bool) -> None:
        self._step = step
        self._allowed = allowed
        self._files_to_go = 1
        """How many more small files must be seen before inputs share."""
        self._slow_jobs = 0
        self._openers: list[_SharedOpener] = []
        """There is a second only if the thread of the first was late."""

    def is_on(self) -> bool:
        """Whether to open the next inputs together."""
        return self._allowed and self._files_to_go <= 0

    def saw_small_file(self) -> None:
        self._files_to_go -= 1

    def open(
        self, owner: Stage, elements: deque[Any], scope_of: Callable[[int], Scope], first: int
    ) -> list[InnerStage]:
        """Remove some of the `elements`, and return their stages, numbered from `first`."""
        if (opener := next((each for each in self._openers if not each.late), None)) is None:
            self._openers.append(opener := _SharedOpener(scope_of(first), self._step))
            owner.inputs.append(opener)
        results, kept = opener.open(elements)
        if kept:
            self._openers.remove(opener)
            owner.inputs.remove(opener)

        slow = opener.late or (len(results) < 2 and bool(elements))
        self._slow_jobs = self._slow_jobs + 1 if slow else 0
        if self._slow_jobs == _SLOW_JOBS:
            self._files_to_go, self._slow_jobs = _PAUSE, 0
        elif not (opener.late or any(each.preloaded for each in results)):
            self._files_to_go = 1
        calls = enumerate([*results, None] if kept else results, first)
        return [InnerStage.called_by(scope_of(index), opener, each) for index, each in calls]


class _SharedOpener(OpenerStage):
    """Makes the calls for many inputs of a fan-in, while the loop waits.

    No input ever waits for the call of another. If a call is late, or gives anything but a
    `Dataset`, this stage keeps that one call and becomes the ordinary opener of its input.
    """

    def __init__(self, scope: Scope, step: OpenStep) -> None:
        super().__init__(scope, ItemsStage(scope, [], in_flight=True), step)

    @property
    def late(self) -> bool:
        """Whether the last job has yet to end."""
        return self._working

    def open(self, elements: deque[Any]) -> tuple[list[Opened], bool]:
        """Remove the first elements, as many as fit the slice, and call the function for them.

        Returns their datasets, and whether it has removed one more element, and kept its call.
        """
        deadline, queue = self.run.slicer.lend(), elements.copy()
        wait = max(0.0, deadline - perf_counter()) + MOMENT
        job = self.caller.thread.submit(self._call_for_each, queue, deadline, wait=wait)
        with self._handing_in:
            for _ in range(len(elements) - len(queue)):
                elements.popleft()
            queue.clear()
            opened = take_first(self.items, sum(map(_is_dataset, self.items)))
            kept = self._running is not None or self.ready()
        self._follow(job, None, 0)
        return opened, kept

    def _call_for_each(self, queue: deque[Any], deadline: float) -> Any:
        while True:
            with self._handing_in:
                if not queue:
                    return DROP
                self._running = running(element := queue.popleft(), self.run.calls.copy_inputs)
            # Each input has a context of its own, in which an iterator would also be read.
            context = self.chain.context = self.caller.thread.context = self.run.context.copy()
            if type(outcome := context.run(self.chain.call, element)) is Suspended:
                return outcome
            with self._handing_in:
                self._accept(outcome)
            if not _is_dataset(outcome) or perf_counter() > deadline:
                return DROP


def _is_dataset(outcome: Any) -> bool:
    return type(outcome) is Opened and isinstance(outcome.inner, InnerDataset)
