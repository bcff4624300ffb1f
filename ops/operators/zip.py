"""`zip`."""

from collections.abc import Sequence
from typing import Any

from ops.operators.prefetch import Prefetch
from ops.runtime.failure import Failure
from ops.runtime.run import Scope, Signal
from ops.runtime.stage import Stage, State


class Zip(Stage[Any]):
    """Asks all its inputs at once. A failure drops its partners, so the rest stay aligned."""

    def __init__(self, scope: Scope, inputs: Sequence[Stage[Any]]) -> None:
        self._columns = [Prefetch[Any](scope, each, capacity=0) for each in inputs]
        super().__init__(scope, *self._columns)
        self._changed = Signal(self.run)
        self._failures: list[Failure] = []
        for column in self._columns:
            column.changed = self._changed

    async def _pull(self, n: int) -> list[Any]:
        if not self._failures:
            for column in self._columns:
                column.ask(n)
            await self._changed.until(self._decided)
            if count := min(n, *[len(column.items) for column in self._columns]):
                return list(zip(*[column.take(count) for column in self._columns], strict=True))
            await self._drop_row()
        if self._failures:
            raise self._failures.pop(0)
        return []

    def _decided(self) -> bool:
        for column in self._columns:
            if not column.ready():
                return False
            if not column.items and column.failure is None:
                break
        return True

    async def _drop_row(self) -> None:
        row = []
        for column in self._columns:
            if not column.items and column.failure is None:
                if self.run.finishing:
                    return
                break
            row.append(column)
        for column in row:
            try:
                column.take(1)
            except Failure as failure:
                self._failures.append(failure)
        if len(row) < len(self._columns):
            for column in self._columns:
                column.stop()
            for column in self._columns:
                await column.close()

    def _snapshot(self) -> State:
        return super()._snapshot() | {"failures": [each.entry() for each in self._failures]}

    async def _restore(self, state: State) -> None:
        self._failures = [Failure(error, element) for _, error, element in state["failures"]]
        await super()._restore(state)
