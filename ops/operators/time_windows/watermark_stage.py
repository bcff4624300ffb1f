"""The stage for windows that overlap, or have partitions, `idle` or `max_ahead`."""

import math
from collections import deque
from typing import Any, NamedTuple

from ops.operators.time_windows.grid import Grid
from ops.operators.time_windows.stages import WindowsStage
from ops.operators.time_windows.steps import Event
from ops.operators.time_windows.strays import StrayFilter
from ops.operators.time_windows.watermark import Partition, Watermark
from ops.runtime import (
    Failure,
    Holding,
    Scope,
    Snapshot,
    Stage,
    State,
    blame,
    pull_until,
    take_first,
)


class _Refusal(NamedTuple):
    """An element that is to fail, once the windows before it have been given."""

    reason: str
    element: Any


class WatermarkStage(WindowsStage):
    """Takes `Event`s. One that is late, or a stray, fails with `error`."""

    def __init__(
        self,
        scope: Scope,
        upstream: Stage,
        grid: Grid,
        watermark: Watermark,
        max_ahead: float | None,
        error: type[Exception],
    ) -> None:
        super().__init__(scope, upstream, grid)
        self._watermark = watermark
        self._max_ahead = max_ahead
        self._error = error
        self._pending: deque[Event] = deque()
        """The rest of the last chunk."""
        self._refused: deque[_Refusal] = deque()
        self._strays: StrayFilter | None = None
        if max_ahead is not None:
            self._strays = StrayFilter(
                watermark, max_ahead, self._admit, self._admit_suspect, self._reject
            )
        self._closed_before = watermark.closed
        self._was_starved = False
        """Whether silence has had an effect while a source was kept from reading."""

    @property
    def buffered(self) -> int:
        suspects = len(self._strays.positions()) if self._strays else 0
        return super().buffered + len(self._pending) + len(self._refused) + suspects

    def holding(self, supplier: Stage) -> Holding:
        held = super().holding(supplier)
        return Holding(held.inputs, held.outputs + len(self._refused))

    def failures(self) -> list[Failure]:
        return [Failure(self._error(each.reason), meter=self.meter) for each in self._refused]

    def _oldest_position(self) -> int:
        suspects = self._strays.positions() if self._strays else []
        return min(super()._oldest_position(), self._taken - len(self._pending), *suspects)

    async def _pull(self, n: int) -> list[Any]:
        while not self._out:
            if self._refused:
                self._warn_if_starved()
                reason, element = self._refused.popleft()
                raise blame(self.meter, self._error(reason), element)
            if self._pending:
                self._absorb()
            elif self._heed_silence():
                pass
            elif chunk := await self._listen():
                self._pending += chunk
                self._taken += len(chunk)
            elif chunk is not None and not self._settle_suspects():
                self._flush()
                break
            if self._closed_before < self._watermark.closed:
                self._closed_before = self._watermark.closed
                self._close(self._closed_before)
        return take_first(self._out, n)

    async def _listen(self) -> list[Event] | None:
        """The next chunk, or `None` if silence has an effect first."""
        watermark, now = self._watermark, self.run.loop.time
        if watermark.idle == math.inf:
            return await self.upstream.pull(self._chunk_size)
        due, start = watermark.next_change(self._open), now()
        try:
            if due == math.inf:
                return await self.upstream.pull(self._chunk_size)
            deadline = start + (due - watermark.clock)
            chunk = await pull_until(self.upstream, self._chunk_size, deadline)
        finally:
            watermark.clock += now() - start
        if chunk is None:  # A timer may ring a little early.
            watermark.clock = max(watermark.clock, due)
        return chunk

    def _heed_silence(self) -> bool:
        """Let the time that has passed have its effect. Return whether it had any."""
        watermark = self._watermark
        if watermark.next_change(self._open) > watermark.clock:
            return False
        if self.run.tracker is not None:
            self._was_starved |= any(getattr(stage, "is_full", False) for stage in self.walk())
        if silent := watermark.silent():
            if self._strays is not None:
                self._strays.settle(silent)
            watermark.set_idle(silent)
        else:
            # Event time goes on only as far as there are windows to close. So when a source comes
            # back from an outage, what has piled up meanwhile is not late.
            watermark.closed = min(self._open) + 1
        return True

    def _warn_if_starved(self) -> None:
        if self._was_starved:
            self._was_starved = False
            self.meter.label.warn(
                f"{self.meter.label.name} took its source for idle while that had max_unacked "
                "messages out, and now elements are late. Raise max_unacked."
            )

    def _settle_suspects(self) -> bool:
        """At the end of the input, decide on those that wait. Return whether there were any."""
        if self._strays is None or not self._strays.positions() or not self.may_flush():
            return False
        self._strays.settle_all()
        return True

    def _absorb(self) -> None:
        """Take in the pending events, up to the first that is refused."""
        pending, refused, hear = self._pending, self._refused, self._watermark.hear
        take = self._admit if self._strays is None else self._strays.offer
        for position in range(self._taken - len(pending), self._taken):
            event = pending.popleft()
            take(hear(event.partition), event, position)
            if refused:
                return

    def _admit(self, partition: Partition, event: Event, position: int) -> None:
        """Put an element in those of its windows that are open. If none is, it is late."""
        time, key, element, _ = event
        (first, last), closed = self._grid.span(time), self._watermark.closed
        if first <= last < closed:
            reason = (
                f"an element with timestamp {time} came after event time had reached "
                f"{self._grid.end(int(closed) - 1)}, and closed its window. Raise "
                "lateness=, or pass on_late= to take such elements."
            )
            self._refused.append(_Refusal(reason, element))
        else:
            windows = self._open
            for number in range(first if first > closed else int(closed), last + 1):
                groups = windows.get(number) or self._begin(number, position)
                groups.setdefault(key, []).append(element)
        if time > partition.latest:
            self._watermark.advance(partition, time)

    def _admit_suspect(self, partition: Partition, event: Event, position: int) -> None:
        """As `_admit`, for an element that may be older than those in its windows."""
        (first, last), since = self._grid.span(event.time), self._open_since
        for number in since.keys() & range(first, last + 1):
            since[number] = min(since[number], position)
        self._admit(partition, event, position)

    def _reject(self, partition: Partition, event: Event, position: int) -> None:
        reason = (
            f"the timestamp {event.time} is more than max_ahead={self._max_ahead:g} seconds beyond "
            "those around it. Raise max_ahead=, or pass on_late= to take such elements."
        )
        self._refused.append(_Refusal(reason, event.element))

    def on_stop(self) -> None:
        self._pending.clear()
        self._refused.clear()
        self._strays = None

    def save(self, snapshot: Snapshot) -> State:
        return super().save(snapshot) | {
            "pending": list(map(tuple, self._pending)),
            "refused": list(map(tuple, self._refused)),
            "watermark": self._watermark.save(),
            "suspects": self._strays.save() if self._strays else [],
        }

    async def _restore(self, state: State) -> None:
        await super()._restore(state)
        self._pending += map(Event._make, state["pending"])
        self._refused += map(_Refusal._make, state["refused"])
        self._watermark.load(state["watermark"])
        if self._strays is not None:
            self._strays.load(state["suspects"])
