"""Follows what the consumer is done with up to the sources, and notices when they are stuck."""

from __future__ import annotations

import asyncio
import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator

from ops.acks.links import Output
from ops.acks.readers import Readers
from ops.acks.route import Route
from ops.runtime import PASSING, Consumer, Holding, Scope, Stage

_DELAY = 0.01
"""Seconds from a change to the look at it, so that acknowledgements come in lists."""
_STUCK_SECONDS = 0.05
"""How long nothing must move before a run counts as stuck. A wake-up may just be on its way."""
_WARNING_SECONDS = 30.0
"""How long a full source waits for the user to take a checkpoint before we warn."""


class AcknowledgingStage(Stage):
    """Stands straight after the reader of a source, and hears which of its messages are done.

    Its positions are those in the reader's output.
    """

    max_unacked: float = math.inf
    is_full = False
    """Whether a pull is waiting because `max_unacked` messages are out."""

    def __init__(self, scope: Scope, reader: Stage) -> None:
        super().__init__(scope, reader)
        self._tracked = False
        self.ended = False
        self.taken = 0
        self.done = -1.0
        """The messages before this are done. What a checkpoint held is so once it reaches 0."""
        self.covered = -1.0 if self.run.is_durable else math.inf
        """Those before this were done, or in the consumer's hand, at the last stored checkpoint."""
        self.cut = -1.0
        """The same for the checkpoint that is being taken."""

    def track(self) -> Tracker:
        """Begin to follow the messages, if that has not begun. Call it before taking one."""
        if self.run.tracker is None:
            if (graph := self.run.graph()) is None or graph.consumer is None:
                raise ValueError(
                    f"{self.meter.label} acknowledges its messages, and so cannot run in a worker, "
                    "which does not know when they are done. Read it in this process."
                )
            self.run.tracker = Tracker(graph.consumer)
        if not self._tracked:
            self._tracked = True
            self.run.tracker.add(self)
        return self.run.tracker

    def holding(self, supplier: Stage) -> Holding:
        return PASSING

    @abstractmethod
    def acknowledge(self, position: int) -> None:
        """The messages before `position` may be acknowledged, and some may have been already."""

    @property
    @abstractmethod
    def acknowledged(self) -> int:
        """The position up to which that has been done."""

    def all_acknowledged(self) -> None:
        """It will take no more messages, and `acknowledge` has been called for the last."""


class Tracker:
    """One for a run, from the moment that a source first needs it."""

    def __init__(self, consumer: Consumer) -> None:
        self._root = consumer.root
        self._run = consumer.root.run
        self._outputs = {self._root: Output(self._root)}
        self._routes: dict[AcknowledgingStage, Route] = {}
        self.readers = Readers(self._outputs[self._root], consumer.ready)
        self._run.calls.on_leave = self.changed
        self._next_look: asyncio.Handle | None = None
        self._is_urgent = self._closed = self._warned = False
        self._stuck_check: asyncio.Handle | None = None

    def add(self, source: AcknowledgingStage) -> None:
        """Follow the messages of `source`, which has yet to take its first."""
        self._routes[source] = Route(self._root, source.upstream, self._outputs)

    # What stages report.

    def gave(self, stage: Stage, count: int | None) -> None:
        """A pull of `stage` has returned so many elements, or with `None` has raised a failure."""
        if (output := self._outputs.get(stage)) is not None:
            if count is None:
                output.add_failure()
            else:
                output.position += count
                output.ended = not (count or stage.is_paused())
            output.mark()
        self.changed()

    def stopping(self, stages: list[Stage]) -> None:
        """Take a last look at stages that are about to throw away what they hold."""
        for stage in stages:
            if (output := self._outputs.get(stage)) is not None:
                output.mark()
        self.changed()

    def changed(self, *, urgent: bool = False) -> None:
        """Something has moved, so look soon; or if a source is waiting for room, at once."""
        if self._stuck_check is not None:
            self._stuck_check.cancel()
            self._stuck_check = None
        if urgent and not self._is_urgent and self._next_look is not None:
            self._next_look.cancel()
            self._next_look = None
        self._is_urgent |= urgent
        if self._next_look is None and self._routes and not self._closed:
            self._next_look = self._run.loop.call_later(
                0 if self._is_urgent else _DELAY, self._look
            )

    # What the stream asks.

    def asks(self, reader: Hashable) -> None:
        """See `Readers.asks`."""
        self.readers.asks(reader)
        self.changed()

    def cut(self) -> Callable[[], None]:
        """A checkpoint is being taken. Returns what to call once it has been stored for good."""
        self._mark()
        for source, route in self._routes.items():
            traced = route.trace(self.readers.read)[source.upstream]
            source.cut = max(source.done, min(traced, source.taken))
        cuts = {source: source.cut for source in self._routes}

        def stored() -> None:
            for source, position in cuts.items():
                source.covered = max(source.covered, position)
            self.changed(urgent=True)

        return stored

    def close(self) -> None:
        """The stream is about to stop. Let all that is done by now be acknowledged."""
        self._advance()
        self._closed = True
        for handle in (self._next_look, self._stuck_check):
            if handle is not None:
                handle.cancel()
        self._run.tracker = self._run.calls.on_leave = self._next_look = self._stuck_check = None
        self.readers.waiting.clear()

    def _mark(self) -> None:
        for output in self._outputs.values():
            output.mark()

    def _advance(self) -> None:
        self._mark()
        position = self.readers.done
        for source, route in list(self._routes.items()):
            done = route.trace(position)
            route.forget(done)
            source.done = max(source.done, min(done[source.upstream], source.taken))
            if (allowed := min(source.done, source.covered)) >= 0:
                source.acknowledge(int(allowed))
            if (source.ended or source.stopped) and allowed == source.taken:
                self._routes.pop(source).close()
                source.all_acknowledged()

    def _look(self) -> None:
        self._next_look = None
        self._advance()
        self._is_urgent = any(source.is_full for source in self._routes)
        uncovered = any(max(0, each.covered) < each.done for each in self._routes)
        if self._run.on_hold_up is not None:
            self._run.on_hold_up(self._is_urgent, uncovered)
        if self._is_urgent and self._stuck_check is None:
            self._stuck_check = self._run.loop.call_later(_STUCK_SECONDS, self._check_if_stuck)

    # A full source reads no more. If its oldest message can only leave once it does, that is final.

    def _check_if_stuck(self) -> None:
        self._stuck_check = None
        full = [each for each in self._routes if each.is_full]
        waiting = [each for each in full if each.acknowledged >= each.done]
        holders = {each: list(self._holders(each)) for each in waiting}
        pinned = {each for each in waiting if holders[each]}
        for source in waiting:
            if self.readers.has_lost_an_element():
                reason = (
                    "a task that read the stream has failed with an element in hand. No later "
                    "message can be acknowledged before that one, so end the run when a task fails"
                )
            elif holder := next((h for h in holders[source] if _waits_only_for(h, pinned)), None):
                reason = (
                    f"the stage {holder.meter.label} needs more before it lets go of the oldest. "
                    f"Raise max_unacked, or {holder.how_to_hold_less}"
                )
            else:
                continue
            return self._run.abort(RuntimeError(f"{_describe(source)}, and {reason}."))
        unsaved = [each for each in full if max(0, each.covered) < each.done]
        if unsaved and not self._warned:
            self._stuck_check = self._run.loop.call_later(_WARNING_SECONDS, self._warn, unsaved[0])
        return None

    def _holders(self, source: AcknowledgingStage) -> Iterator[Stage]:
        """The stages that keep the source's oldest message from being done."""
        route = self._routes[source]
        done = route.trace(self.readers.done)
        for link in reversed(route.links):
            if link.is_pinned_at(done[link.supplier.stage]):
                yield link.output.stage

    def _warn(self, source: AcknowledgingStage) -> None:
        self._warned = True
        try:
            source.meter.label.warn(
                f"{_describe(source)}, which wait for a checkpoint. It reads no more until you "
                "call save(). Save more often, or raise max_unacked."
            )
        except Warning as error:  # The program has made warnings errors.
            self._run.abort(error)


def _describe(source: AcknowledgingStage) -> str:
    return f"{source.meter.label} has max_unacked={source.max_unacked} messages out"


def _waits_only_for(holder: Stage, sources: set[AcknowledgingStage]) -> bool:
    """Whether `holder` is waiting for input, and for nothing but these full sources."""
    calling = set(holder.run.calls.running.values())
    unvisited = [holder]
    while unvisited:
        stage = unvisited.pop()
        if stage in sources or stage.stopped:
            continue
        suppliers = stage.suppliers()
        if stage in calling or stage.is_working() or any(s.pulled_until for s in suppliers):
            return False
        if stage.pulled and not any(each.pulled for each in suppliers):
            return False  # It waits for a timer, a file or an iterator.
        unvisited += suppliers
    return holder.pulled
