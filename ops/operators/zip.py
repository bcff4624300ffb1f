"""`zip`."""

from collections.abc import Sequence
from typing import Any

from ops.calls import MapStage, Step
from ops.elements import structure
from ops.plan import INFINITE, Op, Properties
from ops.runtime import EVERYTHING, Holding, ReadAhead, Scope, Signal, Snapshot, Stage, State
from ops.runtime.failure import Failure, from_entry, to_entry


class Zip(Op):
    """Gives one element of each input at a time."""

    shape: Any
    """The structure of an element, with a number for each input; or `None` for a plain tuple."""

    def derive(self, given: Properties) -> Properties:
        inputs = [op.properties for op in self.inputs]
        counts = [each.cardinality for each in inputs if each.cardinality != INFINITE]
        spec = self._arrange(tuple([each.spec for each in inputs]))
        return given.with_spec(spec).with_count(min(counts, default=INFINITE))

    def lower(self, scope: Scope, *inputs: Stage) -> Stage:
        rows = _ZipStage(scope, inputs)
        if self.shape is None:
            return rows
        return MapStage(scope, rows, [Step.ours(self._arrange, self.label)])

    def _arrange(self, row: tuple[Any, ...]) -> Any:
        return row if self.shape is None else structure.map_leaves(row.__getitem__, self.shape)


class _ZipStage(Stage):
    """Asks all its inputs at once. A failure drops its partners, so the rest stay aligned."""

    def __init__(self, scope: Scope, inputs: Sequence[Stage]) -> None:
        self._changed = Signal(scope.run)
        self._columns = [ReadAhead(scope, each, changed=self._changed) for each in inputs]
        super().__init__(scope, *self._columns)
        self._failures: list[Failure] = []

    def suppliers(self) -> list[Stage]:
        return [column.upstream for column in self._columns]

    def holding(self, supplier: Stage) -> Holding:
        column = self._columns[self.suppliers().index(supplier)]
        if column.stopped:  # What it had read beyond the shortest input is not done.
            return EVERYTHING
        return Holding(column.holding(supplier).inputs, len(self._failures))

    def failures(self) -> list[Failure]:
        return self._failures

    async def _pull(self, n: int) -> list[Any]:
        if not self._failures:
            for column in self._columns:
                column.ask(n)
            for column in self._columns:  # Wait for each answer, up to an input that has ended.
                if not column.ready():
                    await self._changed.until(column.ready)
                if not column.items and column.failure is None:
                    break
            if count := min(n, *[len(column.items) for column in self._columns]):
                return list(zip(*[column.take(count) for column in self._columns], strict=True))
            await self._drop_row()
        if self._failures:
            raise self._failures.pop(0)
        return []

    def on_stop(self) -> None:
        while self._failures:
            self.run.cleanup.drop(self._failures.pop(0))

    async def _drop_row(self) -> None:
        """Deal with a row in which an input has failed, or has ended."""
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

    def save(self, snapshot: Snapshot) -> State:
        return super().save(snapshot) | {"failures": list(map(to_entry, self._failures))}

    async def _restore(self, state: State) -> None:
        self._failures = list(map(from_entry, state["failures"]))
        await super()._restore(state)
