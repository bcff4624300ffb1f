"""`cache`, in memory."""

from typing import Any

from ops.runtime.run import Scope
from ops.runtime.stage import Source, Stage
from ops.runtime.transform import Transform
from ops.stages.containers import Items


class MemoryCache:
    """Outlives runs, and holds the elements of the first pass that was whole and faultless."""

    def __init__(self) -> None:
        self.elements: list[Any] | None = None

    def open(self, scope: Scope, source: Source) -> Stage[Any]:
        """The stage for one pass."""
        if self.elements is None:
            return _Filling(scope, source(scope), self)
        return Items(scope, self.elements)


class _Filling(Transform):
    def __init__(self, scope: Scope, upstream: Stage[Any], cache: MemoryCache) -> None:
        super().__init__(scope, upstream)
        self._cache = cache
        self._seen: list[Any] | None = []

    def absorb(self, chunk: list[Any]) -> list[Any]:
        if self._seen is not None:
            self._seen += chunk
        return chunk

    def failed(self) -> None:
        self._seen = None  # Later passes would lack the element, and not even have its error.

    def flush(self, n: int) -> list[Any]:
        if self._cache.elements is None and not self.run.finishing:
            self._cache.elements = self._seen
        return []
