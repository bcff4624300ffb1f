"""`window`: lists of neighbouring elements, which may overlap."""

from typing import Any

from ops.plan import Op, Properties
from ops.runtime import ChunkStage, Scope, Snapshot, Stage, State

_MAX_REFERENCES = 2**15
"""Overlapping windows repeat their elements. This bounds what one chunk of them holds."""


class Window(Op):
    """Starts a list every `shift` elements, of every `stride`-th element from there."""

    size: int
    shift: int
    stride: int
    drop_remainder: bool

    def derive(self, given: Properties) -> Properties:
        short = (self.size - 1) * self.stride if self.drop_remainder else 0
        return given.with_spec(None).recounted(lambda n: max(0, -((short - n) // self.shift)))

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _WindowStage(scope, upstream, self)


class _WindowStage(ChunkStage[Window]):
    saved = ("out", "_held", "_start")
    buffers = ("_held",)

    def setup(self) -> None:
        self._most = max(1, _MAX_REFERENCES // self.op.size)
        self._span = (self.op.size - 1) * self.op.stride + 1
        self._held: list[Any] = []
        self._start = 0
        """Where the next window starts, which may be past the end of `_held`."""
        self._paused_at: State | None = None
        """The state before a pause flushed it: a resumed run needs the overlap."""

    def needs(self, n: int) -> int:
        return self._start + (min(n, self._most) - 1) * self.op.shift + self._span - len(self._held)

    def absorb(self, chunk: list[Any]) -> list[Any]:
        self._held += chunk
        return self._windows(range(self._start, len(self._held) - self._span + 1, self.op.shift))

    def held(self) -> int:
        return len(self._held)

    def flush(self, n: int) -> list[Any]:
        if self.op.drop_remainder:
            return []
        if self._paused_at is None and self.op.shift < self._span and self.upstream.is_paused():
            self._paused_at = {"out": [], "held": self._held[:], "start": self._start}
        return self._windows(range(self._start, len(self._held), self.op.shift)[: self._most])

    def _windows(self, starts: range) -> list[Any]:
        held, span, stride = self._held, self._span, self.op.stride
        windows = [held[start : start + span : stride] for start in starts]
        start = self._start + len(starts) * self.op.shift
        self._start = max(0, start - len(held))
        del held[:start]
        return windows

    def save(self, snapshot: Snapshot) -> State:
        return super().save(snapshot) | (self._paused_at or {})
