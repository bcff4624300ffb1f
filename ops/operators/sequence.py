"""`repeat` and `concatenate`: inputs that are built, read and closed one after another."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from ops.runtime.run import Scope
from ops.runtime.stage import Source, Stage, State


class _OneAfterAnother(Stage[Any]):
    saved = ("_index", "_gave")

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._index = 0
        self._gave = True
        """Whether the current input, or else the last one, has given an element."""

    @property
    def pauses(self) -> bool:
        return False

    @abstractmethod
    def _open(self) -> Stage[Any] | None:
        """The input at `_index`, if there is one."""

    async def _pull(self, n: int) -> list[Any]:
        while True:
            if not self.inputs:
                if (opened := self._open()) is None:
                    return []
                self.inputs.append(opened)
                self._gave = False
            if chunk := await self.inputs[0].pull(n):
                self._gave = True
                return chunk
            if self.inputs[0].is_paused() or (self.run.finishing and self.pauses):
                return []
            await self.drop(self.inputs[0])
            self._index += 1

    async def _restore(self, state: State) -> None:
        self._index = state["index"]
        if "inputs" in state and (opened := self._open()) is not None:
            self.inputs.append(opened)
        await super()._restore(state)


class Repeat(_OneAfterAnother):
    """Reads its input `count` times; if that is `None`, until a pass gives nothing."""

    def __init__(self, scope: Scope, source: Source, count: int | None) -> None:
        super().__init__(scope)
        self._source = source
        self._count = count

    @property
    def pauses(self) -> bool:
        return self._count is None

    def _open(self) -> Stage[Any] | None:
        again = self._gave if self._count is None else self._index < self._count
        return self._source(self.scope.inside(self._index)) if again else None


class Concatenate(_OneAfterAnother):
    """Reads each of its inputs once."""

    def __init__(self, scope: Scope, sources: Sequence[Source]) -> None:
        super().__init__(scope)
        self._sources = sources

    def _open(self) -> Stage[Any] | None:
        more = self._index < len(self._sources)
        return self._sources[self._index](self.scope) if more else None
