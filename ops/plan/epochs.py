"""Which epoch a run is in.

A dataset counts its own runs. But `for batch in shuffled.batch(8)` inside an epoch loop makes a new
dataset each time, which would always be in epoch 0. So a dataset that has a *twin*, one made from
the same parent in the same way, starts after the last epoch that its twin has run.
"""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import Any

from ops.calls import Function
from ops.plan.describe import describe_all
from ops.plan.op import Op
from ops.plan.plan import Plan

_BUILTIN_METHOD = BuiltinMethodType | MethodWrapperType
_REMEMBERED = 10_000
"""How many kinds of twin a source remembers. A service may derive one for each request."""
_KEPT_ALIVE = 16
"""How many of those may keep a list or a dict alive, as the twins of `map(results.append)` do."""


@dataclass
class _History:
    """What twins share."""

    owners: list[Callable[[], object]]
    """Refers to the objects whose ids are in its key. Once one is gone, its id may be reused."""
    last_epoch: int = -1

    @cached_property
    def keeps_alive(self) -> bool:
        return not all(isinstance(each, weakref.ref) for each in self.owners)


_histories: weakref.WeakKeyDictionary[Op, OrderedDict[Hashable, _History]]
_histories = weakref.WeakKeyDictionary()
"""For each source, those of the datasets that were made from it, the least recently used first."""

_counting = threading.RLock()
"""Guards the histories and all counts, since several threads may open a dataset or its twins."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_counting.acquire,
        after_in_parent=_counting.release,
        after_in_child=_counting.release,
    )


class Epochs:
    """Numbers the runs of one dataset."""

    def __init__(self, plan: Plan, upcoming: int | None = None) -> None:
        self._plan = plan
        self._upcoming = upcoming
        """`None` until the dataset has had a run of its own."""
        self._history: _History | None = None
        self._made_by: set[int] = set()
        """The processes in which the seeds that it draws anew for each epoch were made."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Epochs, (self._plan, self.upcoming())

    def upcoming(self) -> int:
        """The epoch of the next run that is given none."""
        with _counting:
            return self._next(self._history or self._find_twins(warn=False))

    def begin(self, epoch: int | None, *, resumed: bool = False) -> int:
        """The epoch of a run that is starting: the given one, or else the next.

        The count goes on from a checkpoint's epoch, but not from one that the user passed.
        """
        counted = epoch is None or resumed
        with _counting:
            if self._history is None:
                self._history = self._find_twins(warn=epoch is None)
                self._upcoming = self._next(self._history)
            number = self._next(self._history) if epoch is None else epoch
            self._history.last_epoch = number
            if counted:
                self._upcoming = number + 1
        if epoch is None and self._made_by - {os.getpid()}:
            self._plan.root.label.warn(
                "This dataset is reshuffled in each epoch, but runs in a forked process, whose "
                "count of epochs never reaches its parent. Workers that are forked for each "
                "epoch would all repeat one order. Pass the epoch: dataset.open_sync(epoch=)."
            )
        return number

    def _next(self, history: _History) -> int:
        return history.last_epoch + 1 if self._upcoming is None else self._upcoming

    def _find_twins(self, *, warn: bool) -> _History:
        ops = list(self._plan.root.walk())
        self._made_by = {seed.made_by for seed in self._plan.seeds() if seed.renews}
        if not (self._made_by or any(op.has_inner_datasets for op in ops)):
            return _History([])  # Its epoch makes no difference.
        recipe = tuple(map(_recipe, ops))
        functions = [each.original for op in ops for each in _functions(op)]
        sources = [op for op in dict.fromkeys(ops) if not op.inputs]
        history, found = _look_up(sources, recipe, functions)
        if warn and self._made_by:
            lines = tuple([(op.label.file, op.label.line) for op in ops])
            _, same_code = _look_up(sources, (recipe, lines), list(map(_code, functions)))
            if same_code and not found:
                self._plan.root.label.warn(
                    "This dataset is made again with a new function object, such as a lambda in a "
                    "loop, so it starts at epoch 0 and repeats its order. Make the dataset or the "
                    "function once, before the loop; or pass the epoch: dataset.open(epoch=)."
                )
        return history


def _look_up(sources: list[Op], recipe: Hashable, functions: list[Any]) -> tuple[_History, bool]:
    """The history that any of the sources has for these, or a new one; and if it was found."""
    identities = list(map(_identity, functions))
    # Unlike a tuple, a frozenset remembers its hash, and there may be many sources.
    key = frozenset([(recipe, *[(id(owner), method) for owner, method in identities])])
    tables = [_histories.setdefault(source, OrderedDict()) for source in sources]
    for table in tables:
        if (history := table.pop(key, None)) and all(each() is not None for each in history.owners):
            table[key] = history
            return history, True
    history = _History([_reference(owner) for owner, _ in identities])
    for table in tables:
        table[key] = history
        if len(table) > _REMEMBERED:
            table.popitem(last=False)
        if history.keeps_alive:
            for old in [old for old, each in table.items() if each.keeps_alive][:-_KEPT_ALIVE]:
                del table[old]
    return history, False


def _recipe(op: Op) -> tuple[Any, ...]:
    """Equal for the same operator with equal arguments. It keeps none of the user's data alive."""
    arguments = describe_all(op.arguments() | op.settings())
    data = weakref.ref(op) if op.holds_data else None
    seed = getattr(op.kept, "value", None)
    return type(op), op.label.name, len(op.inputs), data, seed, tuple(arguments.items())


def _functions(op: Op) -> list[Function]:
    values = [*vars(op).values(), *op.arguments().values()]
    return [value for value in values if isinstance(value, Function)]


def _identity(function: Any) -> tuple[object, Hashable]:
    """The object that stands for a function, and which of its methods that is."""
    if isinstance(function, MethodType):  # Each look-up of a method makes a new object.
        return function.__self__, id(function.__func__)
    if isinstance(function, _BUILTIN_METHOD) and function.__self__ is not None:
        return function.__self__, function.__name__
    return function, None


def _reference(target: object) -> Callable[[], object]:
    try:
        return weakref.ref(target)
    except TypeError:  # A list or a dict has no weak references.
        return lambda: target


def _code(function: Any) -> object:
    """The same also for a lambda, a closure or a partial that the same line has made anew."""
    while isinstance(function, partial):
        function = function.func
    return function.__code__ if isinstance(function, FunctionType) else function
