"""`flat_map`: one inner dataset after another."""

from typing import Any

from ops.operators.inner import Opening, OpenStep
from ops.runtime.run import Scope
from ops.runtime.stage import Stage, State


class FlatMap(Stage[Any]):
    """Opens one input at a time. While the function returns lists, it is called in chunks."""

    def __init__(self, scope: Scope, upstream: Stage[Any], step: OpenStep) -> None:
        self._opening = Opening(scope, upstream, step)
        super().__init__(scope, self._opening)
        self._opened: list[tuple[Any, Any]] = []
        self._count = 0
        self._reader: Stage[Any] | None = None
        self._reading: tuple[Any, Any] = None, None
        self._list_length = 0
        """The mean length of the latest inner lists, plus one; or 0 after anything else."""

    async def _pull(self, n: int) -> list[Any]:
        while True:
            if self._reader is not None:
                if chunk := await self._reader.pull(n):
                    return chunk
                if self._reader.is_paused():
                    return []
                await self.drop(self._reader)
                self._reader, self._reading = None, (None, None)
            elif not self._opened:
                lists = self._list_length and not self.scope.frugal
                self._opened = await self._opening.pull(1 + n // self._list_length if lists else 1)
                if not self._opened:
                    return []
            elif chunk := self._join_lists(n):
                return chunk
            elif self._opened:
                self._reader = self._read(self._opened.pop(0))

    def _read(self, opened: tuple[Any, Any]) -> Stage[Any]:
        inner, _ = self._reading = opened
        self.inputs.append(self._opening.read(self.scope.inside(self._count), inner, given=True))
        self._count += 1
        self._list_length = len(inner) + 1 if type(inner) in (list, tuple) else 0
        return self.inputs[-1]

    def _join_lists(self, n: int) -> list[Any]:
        chunk: list[Any] = []
        count = 0
        for inner, _ in self._opened:
            if type(inner) not in (list, tuple) or len(chunk) + len(inner) > n:
                break
            chunk += inner
            count += 1
        if count:
            del self._opened[:count]
            self._count += count
            self._list_length = len(chunk) // count + 1
        return chunk

    def _snapshot(self) -> State:
        opening, reader = self._opening, self._reader
        return {
            "count": self._count,
            "reading": None if reader is None else opening.freeze_reader(reader, *self._reading),
            "opened": [opening.freeze(*pair) for pair in self._opened],
            "inputs": [opening.snapshot()],
        }

    async def _restore(self, state: State) -> None:
        self._count = state["count"]
        if reading := state["reading"]:
            self._count -= 1
            self._reader = self._read(await self._opening.thaw(reading["opened"]))
            await self._reader.restore(reading["reader"])
        self._opened = [await self._opening.thaw(entry) for entry in state["opened"]]
        await self._opening.restore(*state["inputs"])
