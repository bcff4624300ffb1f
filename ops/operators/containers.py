"""Sources that read by position from what is already in memory."""

from collections.abc import Sequence
from typing import Any

from ops.elements import rows
from ops.runtime.failure import blame
from ops.runtime.run import Scope
from ops.runtime.stage import Stage, State


class Items(Stage[Any]):
    """The items of a list, a tuple, a range or an array.

    Those that a user's function returned are `given`. A checkpoint keeps the rest of them
    rather than the position, as it does if they are not `repeatable` in this order.
    """

    passive = True

    def __init__(
        self, scope: Scope, items: Sequence[Any], *, given: bool = False, repeatable: bool = True
    ) -> None:
        super().__init__(scope)
        self.items = items
        self.position = 0
        self.given = given
        self._repeatable = repeatable and not given

    @property
    def pauses(self) -> bool:
        # Data that came with an outer element has already left a source, and must come out.
        return type(self.items) is range or not (self.given or self.scope.nested)

    async def _pull(self, n: int) -> list[Any]:
        if self.run.finishing and self.pauses:
            return []
        chunk = self._read(slice(self.position, self.position + n))
        self.position += len(chunk)
        return chunk

    def _read(self, part: slice) -> list[Any]:
        return list(self.items[part])

    def _snapshot(self) -> State:
        if self._repeatable:
            return {"position": self.position}
        return {"items": self.items[self.position :]}

    async def _restore(self, state: State) -> None:
        self.items = state.get("items", self.items)
        self.position = state.get("position", 0)


class Slices(Items):
    """A structure whose leaves are sliced along their first axis."""

    def __init__(self, scope: Scope, value: Any) -> None:
        super().__init__(scope, ())
        self._value = value

    def _read(self, part: slice) -> list[Any]:
        return rows.cut(self._value, part)


class RowNumbers(Items):
    """Stands in for `Slices`, with the numbers of the rows."""

    def __init__(self, scope: Scope, count: int) -> None:
        super().__init__(scope, range(count))

    @property
    def pauses(self) -> bool:
        return not self.scope.nested


class Counter(Items):
    """The integers from `start`, without end."""

    def __init__(self, scope: Scope, start: int, step: int) -> None:
        super().__init__(scope, range(0))
        self._start = start
        self._step = step

    def _read(self, part: slice) -> list[Any]:
        start, step = self._start, self._step
        if step == 0:
            return [start] * (part.stop - part.start)
        return list(range(start + part.start * step, start + part.stop * step, step))


class Broken(Stage[Any]):
    """A source that fails once, and ends."""

    def __init__(self, scope: Scope, error: Exception) -> None:
        super().__init__(scope)
        self._error: Exception | None = error

    async def _pull(self, n: int) -> list[Any]:
        error, self._error = self._error, None
        if error is not None:
            raise blame(self.meter, error)
        return []
