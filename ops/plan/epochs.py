"""Which epoch a run is in.

A dataset counts its own runs. But `for batch in shuffled.batch(8)` inside an epoch loop makes a new
dataset each time, which would always be in epoch 0. So a dataset that has a *twin*, one made from
the same parent in the same way, starts after the last epoch that its twin has run.
"""

import contextlib
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from ops.calls import Function
from ops.plan.describe import describe_all
from ops.plan.op import Op
from ops.plan.plan import Plan

_REMEMBERED = 10_000
"""How many kinds of twin a source remembers. A service may derive one for each request."""


@dataclass
class _History:
    """What twins share."""

    last_epoch: int = -1


_histories: weakref.WeakKeyDictionary[Op, OrderedDict[Hashable, _History]]
_histories = weakref.WeakKeyDictionary()
"""For each source, those of the datasets that were made from it, the least recently used first."""


class Epochs:
    """Numbers the runs of one dataset."""

    def __init__(self, plan: Plan, upcoming: int | None = None) -> None:
        self._plan = plan
        self._upcoming = upcoming
        """`None` until the dataset has counted a run of its own."""
        self._history: _History | None = None
        self._made_by: set[int] = set()
        """The processes in which the seeds that it draws anew for each epoch were made."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Epochs, (self._plan, self._upcoming)

    def begin(self, epoch: int | None, *, resumed: bool = False) -> int:
        """The epoch of a run that is starting: the given one, or else the next.

        The count goes on from a checkpoint's epoch, but not from one that the user passed.
        """
        if self._history is None:
            self._made_by = {seed.made_by for seed in self._plan.seeds() if seed.renews}
            self._history = self._find_twins(warn=epoch is None and bool(self._made_by))
        if epoch is None:
            if self._made_by - {os.getpid()}:
                self._plan.root.label.warn(
                    "This dataset is reshuffled in each epoch, but runs in a forked process, whose "
                    "count of epochs never reaches its parent. Workers that are forked for each "
                    "epoch would all repeat one order. Pass the epoch: dataset.open_sync(epoch=)."
                )
            epoch = self._history.last_epoch + 1 if self._upcoming is None else self._upcoming
            self._upcoming = epoch + 1
        elif resumed:
            self._upcoming = epoch + 1
        self._history.last_epoch = epoch
        return epoch

    def _find_twins(self, *, warn: bool) -> _History:
        ops = list(self._plan.root.walk())
        if not (self._made_by or any(op.has_inner_datasets for op in ops)):
            return _History()  # Its epoch makes no difference.
        recipe = tuple(map(_recipe, ops))
        functions = [each.original for op in ops for each in _functions(op)]
        sources = [op for op in dict.fromkeys(ops) if not op.inputs]
        history, found = _look_up(sources, (recipe, *map(_identity, functions)))
        if warn:
            lines = [(op.label.file, op.label.line) for op in ops]
            _, same_code = _look_up(sources, (recipe, *lines, *map(_code, functions)))
            if same_code and not found:
                self._plan.root.label.warn(
                    "This dataset is made again with a new function object, such as a lambda in a "
                    "loop, so it starts at epoch 0 and repeats its order. Make the dataset or the "
                    "function once, before the loop; or pass the epoch: dataset.open(epoch=)."
                )
        return history


def _look_up(sources: list[Op], key: Hashable) -> tuple[_History, bool]:
    """The history that any of the sources has under `key`, or a new one; and if it was found."""
    key = frozenset([key])  # Unlike a tuple it remembers its hash, and there may be many sources.
    tables = [_histories.setdefault(source, OrderedDict()) for source in sources]
    for table in tables:
        if (history := table.pop(key, None)) is not None:
            table[key] = history
            return history, True
    history = _History()
    for table in tables:
        table[key] = history
        if len(table) > _REMEMBERED:
            table.popitem(last=False)
    return history, False


def _recipe(op: Op) -> tuple[Any, ...]:
    """Equal for the same operator with equal arguments. It keeps none of the user's data alive."""
    arguments = describe_all(op.arguments() | op.settings())
    data = weakref.ref(op) if op.holds_data else None
    seed = getattr(op.kept, "value", None)
    return type(op), op.label.name, len(op.inputs), data, seed, tuple(arguments.items())


def _functions(op: Op) -> list[Function]:
    return [value for value in vars(op).values() if isinstance(value, Function)]


def _identity(function: Any) -> Hashable:
    """Equal only for the same function."""
    if isinstance(function, MethodType | BuiltinMethodType):  # Each look-up makes a new object.
        return function.__qualname__, _Same(function.__self__)
    return _Same(function)


class _Same:
    """Compares an object by identity. Unless it has no weak references, it is not kept alive."""

    def __init__(self, target: object) -> None:
        self._id = id(target)
        self._target: Callable[[], object] = lambda: target
        with contextlib.suppress(TypeError):
            self._target = weakref.ref(target)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._target() is other._target()


def _code(function: Any) -> Hashable:
    """Equal also for a lambda, a closure or a partial that the same line has made anew."""
    while isinstance(function, partial):
        function = function.func
    return function.__code__ if isinstance(function, FunctionType) else _identity(function)
