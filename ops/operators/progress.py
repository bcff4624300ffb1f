"""`progress`: a bar on standard error."""

from functools import cache
from typing import Any

from ops.extras import require
from ops.runtime.run import Scope
from ops.runtime.stage import Stage
from ops.runtime.transform import Transform


@cache
def bar_class() -> Any:
    """tqdm's bar, without the thread that it would leave running."""
    tqdm = require("tqdm", extra="progress", feature="progress()").tqdm
    return type("Bar", (tqdm,), {"monitor_interval": 0})


class Progress(Transform):
    """Counts elements on a bar, which appears at the first of them."""

    saved = ("out", "_count")

    def __init__(
        self, scope: Scope, upstream: Stage[Any], description: str | None, total: int | None
    ) -> None:
        super().__init__(scope, upstream)
        self._options = {"desc": description, "total": total, "miniters": 1}
        self._count = 0
        self._bar: Any = None

    def absorb(self, chunk: list[Any]) -> list[Any]:
        if self._bar is None:
            self._bar = bar_class()(initial=self._count, **self._options)
        self._bar.update(len(chunk))
        self._count += len(chunk)
        return chunk

    def flush(self, n: int) -> list[Any]:
        self.on_stop()
        return []

    def on_stop(self) -> None:
        if self._bar is not None:
            self._bar.close()
