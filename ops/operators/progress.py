"""`progress`: a bar on standard error."""

from functools import cache
from typing import Any

from ops.extras import require
from ops.plan import Op, opaque
from ops.runtime import ChunkStage, Scope, Stage


@cache
def bar_class() -> Any:
    """tqdm's bar, without the thread that it would leave running."""
    tqdm = require("tqdm", extra="progress", feature="progress()").tqdm
    return type("Bar", (tqdm,), {"monitor_interval": 0})


class Progress(Op):
    """Counts elements on a bar, which appears at the first of them."""

    description: str | None = opaque()
    """It often names the epoch, and must not make a dataset differ from its twin."""

    one_to_one = keeps_elements = True

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _ProgressStage(scope, upstream, self)


class _ProgressStage(ChunkStage[Progress]):
    saved = ("out", "_count")

    _count = 0
    _bar: Any = None

    def absorb(self, chunk: list[Any]) -> list[Any]:
        if self._bar is None:
            total = None if self.op.properties.cardinality < 0 else self.op.properties.cardinality
            bar = bar_class()
            self._bar = bar(initial=self._count, desc=self.op.description, total=total, miniters=1)
        self._bar.update(len(chunk))
        self._count += len(chunk)
        return chunk

    def flush(self, n: int) -> list[Any]:
        self.on_stop()
        return []

    def on_stop(self) -> None:
        if self._bar is not None:
            self._bar.close()
