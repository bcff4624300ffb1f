"""`progress`: a bar on standard error."""

from functools import cache
from typing import Any

from ops.extras import require
from ops.plan.op import Op, opaque
from ops.runtime.chunk_stage import ChunkStage
from ops.runtime.scope import Scope
from ops.runtime.stage import AnyStage


@cache
def bar_class() -> Any:
    """tqdm's bar, without the thread that it would leave running."""
    tqdm = require("tqdm", extra="progress", feature="progress()").tqdm
    return type("Bar", (tqdm,), {"monitor_interval": 0})


class Progress(Op):
    """Counts elements on a bar, which appears at the first of them."""

    description: str | None = opaque()
    """It often names the epoch, and must not make a dataset differ from its twin."""

    one_to_one = True

    def lower(self, scope: Scope, upstream: AnyStage) -> AnyStage:
        return _ProgressStage(scope, upstream, self)


class _ProgressStage(ChunkStage[Progress]):
    saved = ("out", "_count")

    _count = 0
    _bar: Any = None

    def absorb(self, chunk: list[Any]) -> list[Any]:
        if self._bar is None:
            count = self.op.properties.cardinality
            total = count if count >= 0 else None
            self._bar = bar_class()(
                initial=self._count, desc=self.op.description, total=total, miniters=1
            )
        self._bar.update(len(chunk))
        self._count += len(chunk)
        return chunk

    def flush(self, n: int) -> list[Any]:
        self.on_stop()
        return []

    def on_stop(self) -> None:
        if self._bar is not None:
            self._bar.close()
