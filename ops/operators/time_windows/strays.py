"""`max_ahead`: tells a stray timestamp from a real leap in time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ops.operators.time_windows.steps import Event
from ops.operators.time_windows.watermark import NEVER, Partition, Watermark

_VOTES = 2
"""How many votes either way decide. With one, two strays in a row would close every window, and
one straggler would refute a real leap."""

Verdict = Callable[[Partition, Event, int], None]
"""Takes an event, with its partition and its position in the input."""


@dataclass(slots=True)
class _Suspect:
    """An event that is too far ahead, and the votes of those after it."""

    event: Event
    position: int
    ayes: int = 0
    noes: int = 0


class StrayFilter:
    """Passes each event to `let_through` at once, unless it is too far ahead.

    Such a suspect waits for the next events of its partition. One that is at most `max_ahead`
    before it, or later, votes for it, and any other against. It then goes to `admit` or `reject`.

    A new partition is measured against the latest of the others. The very first event has nothing
    to be measured against, and could be a stray too. So it waits for one vote, from any partition.
    """

    def __init__(
        self,
        watermark: Watermark,
        max_ahead: float,
        let_through: Verdict,
        admit: Verdict,
        reject: Verdict,
    ) -> None:
        self._watermark = watermark
        self._max_ahead = max_ahead
        self._let_through, self._admit, self._reject = let_through, admit, reject
        self._suspects: dict[Partition, list[_Suspect]] = {}

    def offer(self, partition: Partition, event: Event, position: int) -> None:
        """Deal with the next event, and with the suspects that it decides."""
        if self._suspects:
            self._vote(partition, event.time)
        if event.time <= self._reach(partition):
            self._let_through(partition, event, position)
            if partition in self._suspects:
                self._judge(partition)
        else:
            self._suspects.setdefault(partition, []).append(_Suspect(event, position))

    def settle(self, partitions: list[Partition]) -> None:
        """Decide by the votes so far, as these are silent. The other partitions break a tie."""
        for partition in partitions:
            for suspect in self._suspects.pop(partition, ()):
                latest = self._watermark.latest
                plausible = latest == NEVER or suspect.event.time <= latest + self._max_ahead
                self._decide(partition, suspect, plausible)

    def settle_all(self) -> None:
        """At the end of the input. A partition's first event is not ahead of any of its own."""
        for partition in list(self._suspects):
            for suspect in self._suspects.pop(partition):
                ahead = suspect.event.time > self._watermark.latest + self._max_ahead
                self._decide(partition, suspect, partition.latest == NEVER or not ahead)

    def positions(self) -> list[int]:
        """Where in the input the suspects stood."""
        return [suspect.position for each in list(self._suspects.values()) for suspect in each]

    def _decide(self, partition: Partition, suspect: _Suspect, if_tied: bool) -> None:
        borne_out = if_tied if suspect.ayes == suspect.noes else suspect.ayes > suspect.noes
        in_reach = suspect.event.time <= self._reach(partition)
        verdict = self._admit if borne_out or in_reach else self._reject
        verdict(partition, suspect.event, suspect.position)

    def _reach(self, partition: Partition) -> float:
        """The latest time that is not too far ahead."""
        watermark = self._watermark
        if partition.latest == NEVER:
            return watermark.latest + self._max_ahead
        waited = watermark.clock - partition.advanced_at
        return partition.latest + self._max_ahead + (waited if waited >= watermark.idle else 0)

    def _vote(self, voter: Partition, time: float) -> None:
        for partition in list(self._suspects) if self._watermark.latest == NEVER else [voter]:
            for suspect in self._suspects.get(partition, ()):
                if time >= suspect.event.time - self._max_ahead:
                    suspect.ayes += 1
                elif partition is voter:  # Another partition may simply be far behind.
                    suspect.noes += 1
            self._judge(partition)

    def _judge(self, partition: Partition) -> None:
        for suspect in self._suspects.pop(partition, ()):
            needed = 1 if partition.latest == NEVER and not suspect.noes else _VOTES
            if suspect.ayes >= needed or suspect.event.time <= self._reach(partition):
                self._admit(partition, suspect.event, suspect.position)
            elif suspect.noes >= _VOTES:
                self._reject(partition, suspect.event, suspect.position)
            else:
                self._suspects.setdefault(partition, []).append(suspect)

    def save(self) -> list[tuple[Any, ...]]:
        """What a checkpoint holds."""
        return [(tuple(s.event), s.ayes, s.noes) for each in self._suspects.values() for s in each]

    def load(self, state: list[tuple[Any, ...]]) -> None:
        """Take on what `save` gave. They stand before all that the input will give."""
        for fields, ayes, noes in state:
            event = Event(*fields)
            partition = self._watermark.hear(event.partition)
            self._suspects.setdefault(partition, []).append(_Suspect(event, -1, ayes, noes))
