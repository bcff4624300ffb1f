"""Sliding windows, and windows by key."""

import contextlib
import operator
from collections.abc import Hashable
from typing import Any

from ops.calls.steps import Step
from ops.runtime.run import Scope
from ops.runtime.stage import Stage, State
from ops.runtime.transform import Transform

_MAX_REFERENCES = 2**15
"""Overlapping windows repeat their elements. This bounds what one chunk of them holds."""


class Window(Transform):
    """Starts a list every `shift` elements, of every `stride`-th element from there."""

    saved = ("out", "_held", "_start")

    def __init__(
        self,
        scope: Scope,
        upstream: Stage[Any],
        size: int,
        shift: int,
        stride: int,
        drop_remainder: bool,
    ) -> None:
        super().__init__(scope, upstream)
        self._most = max(1, _MAX_REFERENCES // size)
        self._span = (size - 1) * stride + 1
        self._shift = shift
        self._stride = stride
        self._drop_remainder = drop_remainder
        self._held: list[Any] = []
        self._start = 0
        """Where the next window starts, which may be past the end of `_held`."""
        self._paused_at: State | None = None
        """The state before a pause flushed it: a resumed run needs the overlap."""

    @property
    def buffered(self) -> int:
        return len(self._held)

    def needs(self, n: int) -> int:
        return self._start + (min(n, self._most) - 1) * self._shift + self._span - len(self._held)

    def absorb(self, chunk: list[Any]) -> list[Any]:
        self._held += chunk
        return self._windows(range(self._start, len(self._held) - self._span + 1, self._shift))

    def flush(self, n: int) -> list[Any]:
        if self._drop_remainder:
            return []
        if self._paused_at is None and self._shift < self._span and self.upstream.is_paused():
            self._paused_at = {"out": [], "held": self._held[:], "start": self._start}
        return self._windows(range(self._start, len(self._held), self._shift)[: self._most])

    def _windows(self, starts: range) -> list[Any]:
        held, span, stride = self._held, self._span, self._stride
        windows = [held[start : start + span : stride] for start in starts]
        start = self._start + len(starts) * self._shift
        self._start = max(0, start - len(held))
        del held[:start]
        return windows

    def _snapshot(self) -> State:
        return super()._snapshot() | (self._paused_at or {})


class WindowSizeStep(Step):
    """Gives `(size, element)`, where the function gives the size."""

    kind = "general"

    def finish(self, element: Any, result: Any) -> Any:
        if operator.index(result) < 1:
            raise ValueError(f"window_size_func must return at least 1, not {result}")
        return result, element


class GroupByKey(Transform):
    """Takes `(size, (key, element))`, and gives `(key, list)` when a key has `size` elements."""

    saved = ("out", "_groups")

    def __init__(self, scope: Scope, upstream: Stage[Any], drop_remainder: bool = False) -> None:
        super().__init__(scope, upstream)
        self._drop_remainder = drop_remainder
        self._groups: dict[Hashable, list[Any]] = {}
        self._barren = 0

    @property
    def buffered(self) -> int:
        return sum(map(len, self._groups.values()))

    def needs(self, n: int) -> int:
        return n if self.scope.frugal else n + self._barren

    def absorb(self, chunk: list[Any]) -> list[Any]:
        groups, full = self._groups, []
        for size, (key, element) in chunk:
            group = groups.setdefault(key, [])
            group.append(element)
            if len(group) >= size:
                full.append((key, groups.pop(key)))
        self._barren = 0 if full else self._barren + len(chunk)
        return full

    def flush(self, n: int) -> list[Any]:
        if self._drop_remainder:
            return []
        groups, self._groups = self._groups, {}
        with contextlib.suppress(TypeError):  # Keys that have no order go in order of arrival.
            return sorted(groups.items())
        return list(groups.items())

    def _snapshot(self) -> State:
        return super()._snapshot() | {"groups": {k: group[:] for k, group in self._groups.items()}}
