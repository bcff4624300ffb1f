"""The buffer between a producer, in a task or a thread, and the stage that pulls from it."""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, ClassVar

from ops.runtime.failure import Failure, from_entry, to_entry
from ops.runtime.run import Run, Signal
from ops.runtime.scope import Scope
from ops.runtime.sizes import estimate_bytes
from ops.runtime.snapshots import State
from ops.runtime.stage import Stage
from ops.runtime.tracer import Tracer


class _TracedRoom(Signal):
    __slots__ = ("_tracer",)

    def __init__(self, run: Run, tracer: Tracer) -> None:
        super().__init__(run)
        self._tracer = tracer

    async def until(self, condition: Callable[[], object]) -> None:
        start = perf_counter()
        try:
            await super().until(condition)
        finally:
            self._tracer.got_room(start)


class Buffered(Stage):
    """A stage whose elements are made in the background.

    The producer appends each element to `items` the moment that it exists, so chunks form
    only from what piles up, and nothing is held back to fill one. After the items come a
    `failure`, if there is one, and then the end. A producer stops at a failure until that
    has been taken, which keeps it in its place in the order.
    """

    buffers: ClassVar[tuple[str, ...]] = ("items",)

    def __init__(self, scope: Scope, *inputs: Stage, changed: Signal | None = None) -> None:
        super().__init__(scope, *inputs)
        self.items: list[Any] = []
        self.failure: Failure | None = None
        self.ended = False
        self.changed = changed or Signal(self.run)
        """Notified when there is something to take. A consumer may share one among its inputs."""
        self.wanted = 0
        """How many items the consumer has asked for and not yet taken."""
        self.fits = 1
        """How many items stay within the scope's `max_bytes`, going by those that were weighed."""
        self._item_bytes = 0
        self._weighed_in = -1

    def room_signal(self) -> Signal:
        """A new signal on which the producer waits for room, so that a trace shows that."""
        tracer = self.meter.tracer
        return Signal(self.run) if tracer is None else _TracedRoom(self.run, tracer)

    def ready(self) -> bool:
        """Whether `take` has an answer."""
        return self.ended or self.failure is not None or bool(self.items)

    def failures(self) -> Iterable[Failure]:
        return () if (failure := self.failure) is None else (failure,)

    def has_room(self) -> bool:
        """Whether the producer may make another element."""
        held = len(self.items)
        return held < self.wanted and held < self.fits and self.failure is None

    def want(self, count: int) -> None:
        """Let the producer hold up to `count` items."""
        self.wanted = count

    def assume_large_items(self) -> None:
        """Admit one item at a time, until the next has been weighed."""
        self.fits = 1

    def weigh(self, samples: Iterable[object], *, forget: bool = True) -> None:
        """Update `fits` from some recent elements. A large one is forgotten only slowly."""
        size = self._item_bytes * 7 // 8 if forget else self._item_bytes
        for sample in samples:
            if (weight := estimate_bytes(sample)) > size:
                size = weight
        self._item_bytes = size
        self.fits = self.scope.max_bytes // (size or 1) or 1

    def weigh_once_a_slice(self) -> None:
        """Weigh the newest item, unless one has been weighed in this slice."""
        if self._weighed_in != self.run.slicer.turn and self.items:
            self._weighed_in = self.run.slicer.turn
            self.weigh(self.items[-1:])

    def take(self, n: int) -> list[Any]:
        """Remove up to `n` items. If there are none, raise the failure or return `[]`."""
        # In this order, a thread that appends and then fails cannot be overtaken by its failure.
        failure = self.failure
        if chunk := self.items[:n]:
            self.wanted -= len(chunk)
            del self.items[: len(chunk)]
        elif failure is not None:
            self.failure = None
            raise failure
        return chunk

    def _buffer_state(self) -> State:
        """The items under "ready", and under "rest" an entry for the failure, if there is one."""
        failure = self.failure
        return {"ready": self.items[:], "rest": [to_entry(failure)] if failure else []}

    def _restore_buffer(self, state: State) -> None:
        self.items += state["ready"]
        for entry in state["rest"]:
            self.failure = from_entry(entry)

    def on_stop(self) -> None:
        self.wanted = 0
        self.ended = True
        self._empty()

    def on_close(self) -> None:
        self._empty()

    def _empty(self) -> None:
        if (failure := self.failure) is not None:
            self.failure = None
            self.run.cleanup.drop(failure)
        self.items.clear()
