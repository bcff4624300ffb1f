"""`map`, `filter` and `random_map` on workers."""

from collections import deque
from functools import partial
from typing import Any

from ops.calls.steps import Step
from ops.elements.sizes import estimate_bytes
from ops.remote import wire
from ops.remote.lanes import Lanes
from ops.remote.server import PATIENCE
from ops.remote.session import Piece, entries, pieces
from ops.runtime.buffer import Buffered
from ops.runtime.failure import Failure, blame
from ops.runtime.run import MAX_CHUNK, Scope, Signal
from ops.runtime.stage import Stage, State

_CHUNKS_PER_LANE = 3
_CHUNK_SECONDS = PATIENCE / 2


class _Span:
    """Neighbouring elements that have no outcomes yet."""

    __slots__ = ("elements", "running", "suspect")

    def __init__(self, elements: list[Any], *, suspect: bool = False) -> None:
        self.elements = elements
        self.running = False
        self.suspect = suspect
        """Whether a worker died with them. They then go one by one, to find which killed it."""

    def can_grow(self) -> bool:
        # Cutting a chunk from a span copies the rest, so it must not hold the whole window.
        return not (self.running or self.suspect) and len(self.elements) < 8 * MAX_CHUNK


class RemoteMap(Buffered[Any]):
    """A feeder task admits elements, and a dispatcher cuts chunks from them for the lanes.

    Invariant: an element stays in `_line` until its outcome has come. So a dead worker loses
    nothing, and a checkpoint never has to ask a worker.

    If `lazy`, it admits only elements that the consumer has asked for.
    """

    def __init__(
        self,
        scope: Scope,
        upstream: Stage[Any],
        step: Step,
        lanes: Lanes,
        *,
        ordered: bool,
        lazy: bool,
    ) -> None:
        super().__init__(scope, upstream, lanes)
        self._upstream = upstream
        self._step = step
        self._lanes = lanes
        self._ordered = ordered
        self._lazy = lazy
        self.meter.parallelism = lanes.width

        self._line: deque[_Span | Piece] = deque()
        self._admitted = 0
        """How many elements and outcomes are in the line."""
        self._consumed = 0
        self._running = 0
        self._size = 1
        self._input_bytes = 1
        self._room = Signal(self.run)
        self._work = Signal(self.run)
        self._started = self._drained = False

    @property
    def buffered(self) -> int:
        return len(self.items) + self._admitted

    async def _pull(self, n: int) -> list[Any]:
        if not self._started:
            self._started = True
            self.spawn(self._feed())
            self.spawn(self._dispatch())
        self.wanted = n
        if not self.ready():
            self._release()
            await self.changed.until(self.ready)
        try:
            chunk = self.take(n)
            self._consumed += len(chunk)
            return chunk
        except Failure:
            self.wanted = 0
            raise
        finally:
            self._release()

    def _free(self) -> int:
        width = self._lanes.width
        if self.failure is not None:
            return 0
        if self._upstream.paced:  # Whatever queued here would leave in a burst.
            return min(width - self._admitted, _CHUNKS_PER_LANE * width - self.buffered)
        window = self.wanted if self._lazy else _CHUNKS_PER_LANE * width * self._size
        return min(window, max(width, self.fits)) - self.buffered

    async def _feed(self) -> None:
        while not self._drained:
            await self._room.until(lambda: self._free() > 0)
            try:
                chunk = await self._upstream.pull(self._free())
            except Failure as failure:
                self._admit(failure)
            else:
                self._drained = not chunk
                if chunk:
                    self._input_bytes = max(estimate_bytes(chunk[0]), estimate_bytes(chunk[-1]))
                    self.weigh(chunk[:1], forget=False)
                    self._admit(_Span(chunk))
            self._release()

    def _admit(self, part: _Span | Piece) -> None:
        last = self._line[-1] if self._line else None
        if isinstance(part, _Span):
            self._admitted += len(part.elements)
            self._work.notify()
            if isinstance(last, _Span) and last.can_grow():
                last.elements += part.elements
                return
        else:
            self._admitted += 1 if isinstance(part, Failure) else len(part)
        self._line.append(part)

    def _runnable(self) -> _Span | None:
        if self._running == self._lanes.width or self.run.paused:
            return None
        return next((s for s in self._line if isinstance(s, _Span) and not s.running), None)

    async def _dispatch(self) -> None:
        while True:
            await self._work.until(self._runnable)
            while span := self._runnable():
                # The last elements are shared out, so that no lane is left to do them alone.
                size = min(self._size, -(-self._admitted // self._lanes.width))
                size = 1 if span.suspect else min(size, 1 + wire.CHUNK_BYTES // self._input_bytes)
                if size < len(span.elements):
                    rest = _Span(span.elements[size:], suspect=span.suspect)
                    self._line.insert(self._line.index(span) + 1, rest)
                    del span.elements[size:]
                span.running = True
                self._running += 1
                self.spawn(self._run(span), calls=True)

    async def _run(self, span: _Span) -> None:
        span.suspect = not await self._lanes.map(span.elements[:], partial(self._deliver, span))
        span.running = False
        self._running -= 1
        self._work.notify()

    def _deliver(self, span: _Span, values: list[Any], errors: wire.Errors, seconds: float) -> None:
        if not values:
            return
        step, count = self._step, len(values)
        elements = span.elements[:count]
        del span.elements[:count]
        outcomes = pieces(
            elements if step.kind == "filter" else values,
            errors,
            lambda index, error: blame(self.meter, error, step.blamed(elements[index])),
        )
        if step.kind == "filter":
            outcomes = self._kept(outcomes, values)
        self.meter.busy += seconds
        self._resize(count, seconds, values[-1])

        at = self._line.index(span)
        if not span.elements:
            del self._line[at]
        if not self._ordered:  # Behind those that have finished, and before all that have not.
            at = next((i for i, s in enumerate(self._line) if isinstance(s, _Span)), at)
        for piece in reversed(outcomes):
            self._line.insert(at, piece)
        self._release()

    def _kept(self, outcomes: deque[Piece], verdicts: list[bool]) -> deque[Piece]:
        kept: deque[Piece] = deque()
        verdict = iter(verdicts)
        for piece in outcomes:
            if isinstance(piece, Failure):
                next(verdict)
                kept.append(piece)
            else:
                kept.append(passed := [element for element in piece if next(verdict)])
                self._admitted -= len(piece) - len(passed)
                self._consumed += len(piece) - len(passed)
        return kept

    def _resize(self, count: int, seconds: float, sample: object) -> None:
        """Chunks grow only while calls are quick, results small, and the consumer keeps reading."""
        self.weigh([sample])
        quick = int(count * _CHUNK_SECONDS / (seconds + 1e-9))
        small = wire.CHUNK_BYTES // estimate_bytes(sample)
        self._size = max(1, min(quick, small, self._consumed, 4 * self._size, MAX_CHUNK))

    def _release(self) -> None:
        """Move outcomes from the head of the line to the buffer."""
        line = self._line
        while line and self.failure is None and not isinstance(head := line[0], _Span):
            line.popleft()
            if isinstance(head, Failure):
                self.failure = head
                self._admitted -= 1
            else:
                self.items += head
                self._admitted -= len(head)
        if self._drained and not line:
            self.ended = True
        if self.ready():
            self.changed.notify()
        if self._free() > 0:
            self._room.notify()

    def on_stop(self) -> None:
        super().on_stop()
        self._line.clear()

    # The state has the form of `Map`'s and `ParallelMap`'s, so a checkpoint suits any executor.

    def _snapshot(self) -> State:
        state = self._buffer_state()
        for part in self._line:
            if isinstance(part, _Span):
                state["rest"] += [("input", element) for element in part.elements]
            else:
                state["rest"] += entries(part)
        return state | {"pending": [], "step": None, "inputs": [self._upstream.snapshot()]}

    async def _restore(self, state: State) -> None:
        self.items += state["ready"]
        for kind, *content in state["rest"]:
            if kind == "input":
                self._admit(_Span(content))
            else:
                self._admit(Failure(*content) if kind == "error" else content)
        if state["pending"]:
            self._admit(_Span(state["pending"]))
        await self._upstream.restore(*state["inputs"])
