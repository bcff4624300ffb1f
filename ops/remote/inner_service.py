"""The worker's side of a remote inner dataset: reads an ordinary one, as far as it is asked."""

import asyncio
import contextlib
from functools import reduce
from time import perf_counter, process_time
from typing import Any, NamedTuple

from ops.checkpoint.cut import hold_calls
from ops.errors import CheckpointError, fault
from ops.operators.inner_datasets import InnerStage, OpenStep
from ops.remote import wire
from ops.remote.server import Service
from ops.runtime import DETERMINISTIC, Determinism, Failure, Label, ReadAhead, Snapshot, blame

_IDLE_SECONDS = 0.005
"""Seconds without a new element, or work towards one, after which those that are ready are sent."""

_BUSY_SECONDS = 0.06
"""Seconds after the first element at which they are sent in any case."""

_DID_NOT_REPEAT = (
    "a worker died, and its inner dataset ended early when it was read again. To be replayed, it "
    "must give the same elements each time."
)


class InnerReply(NamedTuple):
    """Elements, and errors in the places of those that failed, and how the dataset stands."""

    parcel: wire.Parcel
    seconds: float
    opened: bool
    ended: bool
    over: bool
    """Whether it has ended for good, rather than paused as the run is finishing."""
    determinism: Determinism
    """That of all that it has opened so far."""
    unresumable: Label | None
    snapshot: bytes | wire.PackedError | None = None


class _RootStage(InnerStage):
    """An inner dataset as the root of a run."""

    async def _pull(self, n: int) -> list[Any]:
        if not (chunk := await super()._pull(n)):
            await self.run.drain_branches()
        return chunk


class InnerService(Service):
    """Nothing is read but for a `read`, so a slow consumer holds the worker back."""

    async def begin(self, step: OpenStep, *args: Any) -> None:
        """Start from an element, or from a snapshot, and skip what was delivered since."""
        origin, self._to_skip = args
        self._interrupted = -1
        opened = self._opened = {DETERMINISTIC}
        """The determinism of each thing that the inner dataset has opened."""

        def note(determinism: Determinism) -> Determinism:
            opened.add(determinism)
            return determinism

        (element, states), errors = wire.unpack_apart(origin)
        self._inner = _RootStage(self.scope._replace(downstream=(note,)), step, element)
        self._buffer = ReadAhead(self.scope._replace(max_bytes=wire.CHUNK_BYTES), self._inner)
        self.inputs.append(self._buffer)
        if 1 in errors:
            raise CheckpointError(f"cannot send a checkpoint to a worker: {errors[1]!r}")
        if 0 in errors:
            self._fail(errors[0])
        elif states:
            await self._inner.restore(states[-1])

    async def read(self, number: int, n: int, finishing: bool) -> InnerReply:
        """About `n` elements; or none, if the request with this `number` is interrupted."""
        buffer, start = self._buffer, perf_counter()
        await self._catch_up()
        if finishing:
            self.graph().finish()

        def is_full() -> bool:
            return not buffer.has_room() or buffer.ended or self._interrupted >= number

        buffer.ask(n)
        await buffer.changed.until(lambda: buffer.items or is_full())
        deadline = perf_counter() + _BUSY_SECONDS
        while not is_full() and perf_counter() < deadline:
            held, worked = len(buffer.items), process_time()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await buffer.changed.until(is_full)
            if len(buffer.items) == held and process_time() - worked < _IDLE_SECONDS / 4:
                break
        return self._hand_over(perf_counter() - start)

    async def interrupt(self, number: int) -> None:
        """Make that `read` return, even if this overtakes it."""
        self._interrupted = max(self._interrupted, number)
        self._buffer.changed.notify()

    async def take_snapshot(self) -> InnerReply:
        """All that is buffered, and the state after it. Calls stay on hold until a `read`."""
        if self._to_skip:
            await self._catch_up()
        snapshot: bytes | wire.PackedError
        try:
            await hold_calls(self.run)
            stages = Snapshot()
            root = stages.of(self._inner)
            snapshot = wire.dumps((stages.complete(), root, stages.reopens))
        except Exception as error:
            snapshot = wire.pack_error(error)
        return self._hand_over(0.0)._replace(snapshot=snapshot)

    async def _catch_up(self) -> None:
        self.run.calls.hold(False)
        while self._to_skip:
            try:
                count = len(await self._buffer.pull(self._to_skip))
            except Failure:
                count = 1
            if not count:
                self._fail(fault(RuntimeError(_DID_NOT_REPEAT)))
            self._to_skip -= count or self._to_skip

    def _fail(self, error: BaseException) -> None:
        self._buffer.fail_instead(blame(self.meter, error))

    def _hand_over(self, seconds: float) -> InnerReply:
        buffer, inner = self._buffer, self._inner
        values, errors = buffer.take(len(buffer.items)) if buffer.items else [], {}
        buffer.want(0)
        try:
            buffer.take(1)
        except Failure as failure:
            values.append(failure.element)
            errors[len(values) - 1] = failure.release()
        progress = inner.reader is not None, buffer.ended, buffer.ended and inner.stopped
        known = reduce(Determinism.union, self._opened), self.run.unresumable
        return InnerReply(self._parcel(values, errors), seconds, *progress, *known)
