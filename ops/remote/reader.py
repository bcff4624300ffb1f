"""The worker's side of a remote inner dataset: reads an ordinary one, as far as it is asked."""

import asyncio
import contextlib
from time import perf_counter, process_time
from typing import Any, NamedTuple

from ops.errors import CheckpointError
from ops.operators.inner import Inner, OpenStep
from ops.operators.pausing import pause
from ops.operators.prefetch import Prefetch
from ops.remote import wire
from ops.remote.server import PATIENCE, Service
from ops.runtime.failure import Failure, blame
from ops.runtime.meter import Label

_LULL = 0.005
"""Seconds without a new element, or work towards one, after which those that are ready are sent."""

_DID_NOT_REPEAT = (
    "a worker died, and its inner dataset ended early when it was read again. To be replayed, it "
    "must give the same elements each time."
)


class Read(NamedTuple):
    """Elements, and errors in the places of those that failed, and how the dataset stands."""

    parcel: wire.Parcel
    seconds: float
    opened: bool
    ended: bool
    over: bool
    """Whether it has ended for good, rather than paused as the run is finishing."""
    repeats: bool
    """Whether reading it again, in another process, is known to give the same."""
    unresumable: Label | None
    snapshot: bytes | wire.PackedError | None = None


class _Whole(Inner):
    """An inner dataset as the root of a run."""

    async def _pull(self, n: int) -> list[Any]:
        if not (chunk := await super()._pull(n)):
            await self.run.drain_branches()
        return chunk


class Reader(Service):
    """Nothing is read but for a `read`, so a slow consumer holds the worker back."""

    async def begin(self, step: OpenStep, *args: Any) -> None:
        """Start from an element, or from a snapshot, and skip what was delivered since."""
        origin, self._to_skip = args
        self._interrupted = -1
        self.run.repeats = True
        (element, state), errors = wire.unpack_apart(origin)
        self._inner = _Whole(self.scope, step, element)
        self._buffer = Prefetch[Any](
            self.scope._replace(max_bytes=wire.CHUNK_BYTES), self._inner, capacity=0
        )
        self.inputs.append(self._buffer)
        if 1 in errors:
            raise CheckpointError(f"cannot send a checkpoint to a worker: {errors[1]!r}")
        if 0 in errors:
            self._fail(errors[0])
        elif state is not None:
            self.run.restored = True
            await self._inner.restore(state)

    async def read(self, number: int, n: int, finishing: bool) -> Read:
        """About `n` elements; or none, if the request with this `number` is interrupted."""
        buffer, start = self._buffer, perf_counter()
        await self._catch_up()
        if finishing:
            self.graph().finish()

        def is_full() -> bool:
            return not buffer.has_room() or buffer.ended or self._interrupted >= number

        buffer.ask(n)
        await buffer.changed.until(lambda: buffer.items or is_full())
        deadline = perf_counter() + PATIENCE
        while not is_full() and perf_counter() < deadline:
            held, worked = len(buffer.items), process_time()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LULL):
                    await buffer.changed.until(is_full)
            if len(buffer.items) == held and process_time() - worked < _LULL / 4:
                break
        return self._hand_over(perf_counter() - start)

    async def interrupt(self, number: int) -> None:
        """Make that `read` return, even if this overtakes it."""
        self._interrupted = max(self._interrupted, number)
        self._buffer.changed.notify()

    async def freeze(self) -> Read:
        """All that is buffered, and the state after it. The run stays paused until a `read`."""
        if self._to_skip:
            await self._catch_up()
        snapshot: bytes | wire.PackedError
        try:
            await pause(self.run)
            self.run.recalls = False
            snapshot = wire.dumps((self._inner.snapshot(), self.run.recalls))
        except Exception as error:
            snapshot = wire.pack_error(error)
        return self._hand_over(0.0)._replace(snapshot=snapshot)

    async def _catch_up(self) -> None:
        self.run.set_paused(False)
        while self._to_skip:
            try:
                count = len(await self._buffer.pull(self._to_skip))
            except Failure:
                count = 1
            if not count:
                self._fail(RuntimeError(_DID_NOT_REPEAT))
            self._to_skip -= count or self._to_skip

    def _fail(self, error: BaseException) -> None:
        self._inner.stop()
        self._buffer.failure = blame(self.meter, error)

    def _hand_over(self, seconds: float) -> Read:
        buffer = self._buffer
        values, failure = buffer.items, buffer.failure
        buffer.items, buffer.failure, buffer.wanted = [], None, 0
        errors = {}
        if failure is not None:
            errors[len(values)] = failure.error
            values.append(failure.element)
        return Read(
            self._parcel(values, errors),
            seconds,
            self._inner.reader is not None,
            buffer.ended,
            buffer.ended and self._inner.stopped,
            self.run.repeats,
            self.run.unresumable,
        )
