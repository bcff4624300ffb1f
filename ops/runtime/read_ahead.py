"""The stage that pulls its input in a task of its own, ahead of its consumer."""

from typing import Any

from ops.runtime.buffer import Buffered
from ops.runtime.failure import Failure
from ops.runtime.holding import Holding
from ops.runtime.run import Signal
from ops.runtime.scope import Scope
from ops.runtime.snapshots import Snapshot, State
from ops.runtime.stage import Stage
from ops.runtime.tuner import AUTOTUNE, BufferTuner

MAX_TUNED_CAPACITY = 4096


class ReadAhead(Buffered):
    """Keeps up to `capacity` elements ready; with 0, fetches only what has been asked for.

    It is the stage of `prefetch`, and operators with several inputs put one on each of them.
    """

    _min_tuned = 2

    def __init__(
        self, scope: Scope, upstream: Stage, capacity: int = 0, changed: Signal | None = None
    ) -> None:
        super().__init__(scope, upstream, changed=changed)
        tuned = capacity == AUTOTUNE
        self._tuner = BufferTuner(self._min_tuned, MAX_TUNED_CAPACITY) if tuned else None
        self._capacity = self.wanted = self._min_tuned if tuned else capacity
        self._room = self.room_signal()
        self.started = False

    def start(self) -> None:
        """Begin to read ahead, if that has not begun."""
        if not (self.started or self.stopped):
            self.started = True
            self.spawn(self._produce())

    def ask(self, n: int) -> None:
        """Have `n` elements made ready, this once, whatever the capacity."""
        self.start()
        self.wanted = n
        self._room.notify()

    def fail_instead(self, failure: Failure) -> None:
        """Stop the input, and give `failure` in place of the rest of it."""
        self.upstream.stop()
        self.failure = failure

    def holding(self, supplier: Stage) -> Holding:
        return Holding(len(self.items) + (self.failure is not None), one_each=True)

    async def _pull(self, n: int) -> list[Any]:
        self.start()
        if not self.ready():
            self.ask(self._capacity or n)
            await self.changed.until(self.ready)
        return self.take(n)

    def take(self, n: int) -> list[Any]:
        held = len(self.items)
        try:
            return Buffered.take(self, n)
        finally:
            self.refill(held, n)

    def refill(self, held: int, asked: int) -> None:
        """Take note that the consumer has `asked` for so many of `held` items, and removed them."""
        if self._tuner is not None:
            self._tuner.taking(held, asked)
            self._capacity = self._tuner.capacity
        capacity = self.wanted = self._capacity
        # A large buffer is refilled in large pieces.
        low = capacity // 2 if self._tuner else capacity * 3 // 4
        if self._room.waiters and (len(self.items) <= low or capacity <= 32):
            self._room.notify()

    async def _produce(self) -> None:
        while not self.ended:
            if not self.has_room():
                await self._room.until(self.has_room)
            await self.fetch(min(self.wanted, self.fits) - len(self.items))
            self.changed.notify()

    async def fetch(self, n: int) -> int:
        """Pull once, into the buffer, and return the number of elements."""
        try:
            chunk = await self.upstream.pull(n)
        except Failure as failure:
            self.failure = failure
            return 0
        if chunk:
            self.items += chunk
            self.weigh(chunk[:: len(chunk) // 2] if len(chunk) > 64 else chunk[-1:])
        else:
            if not (self.upstream.is_paused() or self.run.keeps_ended_inputs):
                await self.upstream.close()
            self.ended = True
        return len(chunk)

    def save(self, snapshot: Snapshot) -> State:
        return self._buffer_state() | super().save(snapshot)

    async def _restore(self, state: State) -> None:
        self._restore_buffer(state)
        await super()._restore(state)
