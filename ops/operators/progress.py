"""`progress`: a bar on standard error."""

from functools import cache
from typing import Any

from ops.extras import require
from ops.operators.ignore_errors import IgnoreErrors
from ops.operators.map import Filter, Map
from ops.plan import UNKNOWN, Op, opaque
from ops.plan.properties import union
from ops.runtime import ChunkStage, Scope, Stage


@cache
def bar_class() -> Any:
    """tqdm's bar, without the thread that it would leave running."""
    tqdm = require("tqdm", extra="progress", feature="progress()").tqdm
    return type("Bar", (tqdm,), {"monitor_interval": 0})


def expected_length(last: Op) -> int | None:
    """How many elements the plan gives if none fails, where that is known."""
    counts: dict[Op, int] = {}
    for op in last.walk(skip=lambda op: op.properties.cardinality != UNKNOWN):
        feeds = [f.properties.with_count(counts.get(f, f.properties.cardinality)) for f in op.feeds]
        if feeds:
            given = union(feeds)
            drops_only_failures = isinstance(op, IgnoreErrors | Map) and not isinstance(op, Filter)
            counts[op] = (given if drops_only_failures else op.derive(given)).cardinality
    count = counts.get(last, last.properties.cardinality)
    return count if count >= 0 else None


class Progress(Op):
    """Counts elements on a bar, which appears at the first of them."""

    description: str | None = opaque()
    """It often names the epoch, and must not make a dataset differ from its twin."""
    total: int | None = opaque()
    is_estimate: bool = opaque()
    """Whether `total` counts elements that may yet fail, and be dropped."""

    one_to_one = keeps_elements = True

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _ProgressStage(scope, upstream, self)


class _ProgressStage(ChunkStage[Progress]):
    saved = ("out", "_count")

    _count = 0
    _bar: Any = None

    def absorb(self, chunk: list[Any]) -> list[Any]:
        if self._bar is None:
            bar, op = bar_class(), self.op
            self._bar = bar(initial=self._count, desc=op.description, total=op.total, miniters=1)
        self._bar.update(len(chunk))
        self._count += len(chunk)
        return chunk

    def held(self) -> int:
        return 0

    def flush(self, n: int) -> list[Any]:
        if self._bar is not None and self.op.is_estimate and self.is_whole():
            self._bar.total = self._count
        self.on_stop()
        return []

    def on_stop(self) -> None:
        if self._bar is not None:
            self._bar.close()
