"""`from_indexable`: a user's object with `__len__` and `__getitem__`, as PyTorch's datasets are."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ops.calls import CallOptions, Function
from ops.errors import fault
from ops.operators.indexed.operators import IndexedSource
from ops.operators.map import Map
from ops.plan import Properties, opaque
from ops.runtime import Failure, Scope, Stage, blame, take_first
from ops.runtime.methods import awaited

_MAX_GROUP = 64
"""The most rows for one call of `__getitems__`. More would save little, and they may be large."""


class FromIndexable(IndexedSource):
    """Calls the object as a `map` would call a function, on the numbers of the rows."""

    source: Any = opaque()
    rows: int
    options: CallOptions = opaque()

    holds_data = True

    def derive(self, given: Properties) -> Properties:
        return Properties(self.rows)

    def settings(self) -> dict[str, Any]:
        return self._calls(self.source.__getitem__).settings()

    def reader(self, scope: Scope, rows: Stage) -> Stage:
        if not callable(get_items := getattr(self.source, "__getitems__", None)):
            return self._calls(self.source.__getitem__).lower(scope, rows)
        awaits = Function(get_items).is_async or Function(self.source.__getitem__).is_async
        groups = _Groups(scope, rows)
        calls = self._calls(partial(_await_group if awaits else _read_group, self.source))
        return _Items(scope, calls.lower(scope, groups), groups)

    def _calls(self, function: Any) -> Map:
        return Map(self.label, (), Function(function, unpack=False), self.options)


class _Raised(NamedTuple):
    """Stands in a group's results for a row that could not be read."""

    error: BaseException
    row: int


# If `__getitems__` fails, its rows are read one by one, so that only those at fault are lost.


def _read_group(source: Any, rows: list[int]) -> list[Any]:
    try:
        items = source.__getitems__(rows[:])
    except Exception:
        pass  # The rows are read outside the handler, or this would be their errors' context.
    else:
        return _checked(items, rows)
    items = []
    for row in rows:
        try:
            items.append(source[row])
        except Exception as error:
            items.append(_Raised(error, row))
    return items


async def _await_group(source: Any, rows: list[int]) -> list[Any]:
    items = None
    with contextlib.suppress(Exception):
        items = await awaited(source.__getitems__(rows[:]))
    if items is not None:
        return _checked(items, rows)
    items = []
    for row in rows:
        try:
            items.append(await awaited(source[row]))
        except Exception as error:
            items.append(_Raised(error, row))
    return items


def _checked(items: Any, rows: list[int]) -> list[Any]:
    # A tuple or a dict is more likely a batch that is collated already.
    is_list = isinstance(items, Sequence) and not isinstance(items, tuple | str | bytes)
    if not (is_list or hasattr(items, "shape")) or len(items) != len(rows):
        raise fault(
            TypeError(
                f"__getitems__ must return a list with an element for each of {len(rows)} "
                f"indices, not this {type(items).__name__}. To have only __getitem__ called, set "
                "__getitems__ = None."
            )
        )
    return list(items)


class _Groups(Stage):
    """Gives lists of row numbers, as long as the consumer's last request."""

    passive = True
    size = 1

    async def _pull(self, n: int) -> list[Any]:
        rows = await self.upstream.pull(self.size)
        return [rows] if rows else []


class _Items(Stage):
    """Gives the results of each group one by one."""

    buffers = ("_items",)

    def __init__(self, scope: Scope, upstream: Stage, groups: _Groups) -> None:
        super().__init__(scope, upstream)
        self._groups = groups
        self._items: list[Any] = []

    async def _pull(self, n: int) -> list[Any]:
        self._groups.size = min(n, _MAX_GROUP)
        if not self._items:
            try:
                self._items = (await self.upstream.pull(1) or [[]])[0]
            except Failure as failure:  # The whole call has failed, as when its worker has died.
                rows, error = failure.element, failure.release()
                if not isinstance(rows, list):
                    self.run.abort(error)  # There is no telling how many positions it used.
                    raise error from error.__cause__
                self.meter.errors -= 1  # It is counted for each row.
                self._items = [_Raised(error, row) for row in rows]
        kinds = list(map(type, self._items[:n]))
        if count := kinds.index(_Raised) if _Raised in kinds else len(kinds):
            return take_first(self._items, count)
        if self._items:
            raise blame(self.meter, *self._items.pop(0))
        return []
