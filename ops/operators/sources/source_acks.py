"""Keeps the messages of a `from_source` until they may be acknowledged."""

import hashlib
import io
import pickle
from collections import Counter
from typing import Any

from ops.acks.tracker import AcknowledgingStage
from ops.checkpoint.named_state import has_state
from ops.operators.sources.source_pages import PageStage
from ops.operators.sources.source_session import Session
from ops.runtime import Scope, Snapshot, State, take_first


class SourceAcksStage(AcknowledgingStage):
    """Lets `max_unacked` messages out at a time.

    A checkpoint can hold what was made of a message that is not yet acknowledged, as in an open
    window. If the source has state, it goes on after that message, so the checkpoint holds the
    message too, and the resumed run acknowledges it. If it has none, it delivers the message
    again, so the checkpoint holds its fingerprint, and the resumed run drops it as a repeat.
    """

    def __init__(self, scope: Scope, pages: PageStage, session: Session) -> None:
        super().__init__(scope, pages)
        self.max_unacked = session.op.max_unacked
        self._session = session
        self._has_state = has_state(session.op.source)
        self._unacked: list[Any] = []
        """The messages that have not gone to the session. The last is just before `taken`."""
        self._restored = 0
        """How many messages came from a checkpoint."""
        self._fingerprints: list[bytes | None] = []
        """The fingerprint of each of `_unacked`, if repeats have to be recognised."""
        self._expected: Counter[bytes] = Counter()
        """The fingerprints of the repeats that have yet to come."""
        self._drops_repeats = self.run.is_durable and not self._has_state

    @property
    def acknowledged(self) -> int:
        return self._session.acknowledged - self._restored

    def _room(self) -> int:
        if self.run.finishing:  # A page that has been read is given whole.
            return self.run.max_chunk
        return self._session.op.max_unacked - (self.taken - max(0, self.acknowledged))

    async def _pull(self, n: int) -> list[Any]:
        self._session.start()
        tracker = self.track()
        while True:
            if self._room() <= 0:
                self.is_full = True
                try:
                    tracker.changed(urgent=True)
                    await self._session.changed.until(lambda: self._room() > 0)
                finally:
                    self.is_full = False
            if not (chunk := await self.upstream.pull(min(n, self._room()))):
                self.ended = not self.is_paused()
                return []
            self.taken += len(chunk)
            self._unacked += chunk
            prints = list(map(_fingerprint, chunk)) if self._drops_repeats or self._expected else []
            if self._drops_repeats:
                self._fingerprints += prints
            if chunk := self._without_repeats(chunk, prints) if self._expected else chunk:
                return chunk

    def _without_repeats(self, chunk: list[Any], prints: list[bytes | None]) -> list[Any]:
        fresh, expected = [], self._expected
        for message, found in zip(chunk, prints, strict=True):
            if found is None or found not in expected:
                fresh.append(message)
            elif expected[found] > 1:
                expected[found] -= 1
            else:
                del expected[found]
        return fresh

    def acknowledge(self, position: int) -> None:
        if (count := len(self._unacked) - (self.taken - position)) > 0:
            self._session.acknowledge(take_first(self._unacked, count))
            del self._fingerprints[:count]

    def all_acknowledged(self) -> None:
        self._session.leave()

    def save(self, snapshot: Snapshot) -> State:
        unacked = [*self._session.unsent, *self._unacked] if self._has_state else []
        after_cut = self.taken - int(self.cut)
        held = self._fingerprints[max(0, len(self._fingerprints) - after_cut) :]
        repeats = [*self._expected.elements(), *filter(None, held)]
        return super().save(snapshot) | {"unacked": unacked, "repeats": repeats}

    async def _restore(self, state: State) -> None:
        self._unacked, self._restored = state["unacked"], len(state["unacked"])
        self._expected.update(state["repeats"])
        await super()._restore(state)


def _fingerprint(message: Any) -> bytes | None:
    """The same for messages that hold the same; `None` if there is no telling.

    A repeat that is not recognised is processed twice, as after any crash. Nothing is unpickled.
    """
    pickler = pickle.Pickler(file := io.BytesIO(), protocol=5)
    pickler.fast = True  # Otherwise it would matter which equal strings are the same object.
    try:
        pickler.dump(message)
    except Exception:
        return None
    return hashlib.blake2b(file.getbuffer(), digest_size=16).digest()
