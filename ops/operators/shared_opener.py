"""Opens several inner datasets in one job, while they are small files."""

from collections import deque
from time import perf_counter
from typing import Any

from ops.calls.chain import Suspended
from ops.calls.saved import running
from ops.calls.steps import DROP
from ops.operators.inner_datasets import Opened, OpenerStage, OpenStep
from ops.operators.sources.in_memory import ItemsStage
from ops.plan import InnerDataset
from ops.runtime import MOMENT, Scope, take_first

_MAX_PATIENCE = 64


class SharingPolicy:
    """Decides whether inputs share a job, or each has a task and a thread of its own.

    They share once one has proved to be a small file. Slow calls or slow storage need a thread
    each, so every job that is late doubles the number of small files that must come first.
    """

    def __init__(self) -> None:
        self._seen = 0
        self._patience = 1

    @property
    def shares(self) -> bool:
        return self._seen >= self._patience

    def opened_alone(self, *, small: bool) -> None:
        self._seen += small

    def opened_together(self, *, small: bool, late: bool) -> None:
        self._patience = min(2 * self._patience, _MAX_PATIENCE) if late else 1
        if not small:
            self._seen = 0


class SharedOpener(OpenerStage):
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
