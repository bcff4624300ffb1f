"""`from_iterable`, and which stage reads what kind of iterable."""

import sys
from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Sequence,
)
from numbers import Number
from typing import Any, NoReturn

import numpy as np

from ops import tensors
from ops.calls import Executor
from ops.checkpoint.named_state import has_state
from ops.elements.foreign import is_hugging_face_dataset
from ops.errors import fault
from ops.operators.sources.async_reading import AsyncIteratorStage
from ops.operators.sources.in_memory import ItemsStage
from ops.operators.sources.iterator_position import Resume
from ops.operators.sources.sync_reading import InlineIteratorStage, ThreadIteratorStage
from ops.plan import UNKNOWN, InnerDataset, Op, Properties, opaque
from ops.runtime import Determinism, Scope, Stage, StageThread, Varies

SLICEABLE = frozenset({list, tuple, range, str, bytes, np.ndarray})
_DICT_VIEWS = {type({}.keys()), type({}.values()), type({}.items())}
CONTAINERS = SLICEABLE | {set, frozenset, deque, dict} | _DICT_VIEWS
"""The types that are read on the loop, since iterating over them runs no user's code."""

_HASH_ORDER = Determinism(order=Varies.BY_PROCESS)


def is_iterable(value: object) -> bool:
    """Whether `read` can take `value`."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    indexable = hasattr(type(value), "__getitem__")
    return indexable or isinstance(value, Iterable | AsyncIterable | InnerDataset)


def read(
    scope: Scope,
    value: Any,
    executor: Executor,
    resume: Resume,
    *,
    in_flight: bool = False,
    home: StageThread | None = None,
) -> Stage:
    """The stage that reads `value`. See `ItemsStage` for `in_flight`."""
    # With `resume`, a tensor is read by an iterator, whose state released checkpoints hold.
    if type(value) in SLICEABLE or (resume is None and _is_sliceable_tensor(value)):
        return ItemsStage(scope, value, in_flight=in_flight)
    if isinstance(value, InnerDataset):
        return value._build_inner(scope)
    is_set = isinstance(value, set | frozenset)
    if is_set and scope.downstream and not _hashes_alike(value):
        scope.report(_HASH_ORDER)
    if type(value) in CONTAINERS and (in_flight or scope.nested or is_set):
        return ItemsStage(scope, list(value), in_flight=in_flight, repeatable=False)
    if type(value) in CONTAINERS:
        return InlineIteratorStage(scope, value, "replay")
    if isinstance(value, AsyncIterable):
        return AsyncIteratorStage(scope, value, resume)
    if resume is None and (type(value) is np.memmap or is_hugging_face_dataset(value)):
        resume = "replay"  # Its rows are stored, and are the same each time.
    if resume is None and scope.run.checkpoints:
        value = _for_one_pass(value)
    if executor == "inline":
        return InlineIteratorStage(scope, value, resume)
    return ThreadIteratorStage(scope, value, resume, home)


def _is_sliceable_tensor(value: Any) -> bool:
    return tensors.is_tensor(value) and tensors.is_dense(value) and value.ndim > 0


def _for_one_pass(iterable: Any) -> Any:
    """A shallow copy of a streaming dataset of Hugging Face's, or else the iterable itself.

    Such a dataset starts every later pass at the state that was once loaded into it, and reports
    the end of the last pass until the next has given an item.
    """
    if not isinstance(iterable, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
        return iterable
    copy = object.__new__(type(iterable))  # With `copy.copy`, the two would share one `__dict__`.
    vars(copy).update(vars(iterable))
    return copy


def _hashes_alike(items: Iterable[Any]) -> bool:
    """Whether each has one hash in every process. Of the common types, only numbers do."""
    return all(_hashes_alike(x) if type(x) is tuple else isinstance(x, Number) for x in items)


class FromIterable(Op):
    """Reads an iterable in each run, or just in the first if it is an iterator."""

    iterable: Any = opaque()
    executor: Executor = opaque()
    resume: Resume = opaque()
    used: list[bool] = opaque()
    """Holds whether a run has begun to read the iterator."""

    holds_data = True

    @property
    def has_inner_datasets(self) -> bool:  # type: ignore[override]
        return isinstance(self.iterable, InnerDataset)

    def derive(self, given: Properties) -> Properties:
        return Properties(len(self.iterable) if type(self.iterable) in CONTAINERS else UNKNOWN)

    def pass_on(self, given: Determinism) -> Determinism:
        return _HASH_ORDER if isinstance(self.iterable, set | frozenset) else given

    def listed(self) -> Sequence[Any]:
        return self.iterable if type(self.iterable) in (list, tuple, np.ndarray) else ()

    def wrapped(self) -> Iterable[Op]:
        return self.iterable._operators() if self.has_inner_datasets else ()

    def cannot_be_saved(self) -> bool:
        is_iterator = isinstance(self.iterable, Iterator | AsyncIterator)
        saves_itself = has_state(self.iterable) or _is_memory_stream(self.iterable)
        return is_iterator and self.resume is None and not saves_itself

    def arguments(self) -> dict[str, Any]:
        count = self.properties.cardinality
        return {"length": None if count == UNKNOWN else count}

    def lower(self, scope: Scope) -> Stage:
        iterable = self.iterable
        if _is_memory_stream(iterable):
            # Like a queue, it stays open: what the run did not take is still there for its owner.
            return AsyncIteratorStage(scope, _receive(iterable.__anext__), "live")
        if isinstance(iterable, Iterator | AsyncIterator):
            finished = getattr(iterable, "gi_frame", getattr(iterable, "ag_frame", True)) is None
            rewinds = scope.restored and hasattr(iterable, "load_state_dict")
            if finished or (self.used[0] and self.resume != "live" and not rewinds):
                return InlineIteratorStage(scope, map(_used_up, [type(iterable).__name__]), "live")
            self.used[0] = True
        return read(scope, iterable, self.executor, self.resume)


def _is_memory_stream(iterable: object) -> bool:
    streams = sys.modules.get("anyio.streams.memory")
    return streams is not None and isinstance(iterable, streams.MemoryObjectReceiveStream)


async def _receive(receive: Callable[[], Awaitable[Any]]) -> AsyncIterator[Any]:
    while True:
        try:
            item = await receive()
        except StopAsyncIteration:
            return
        yield item


def _used_up(kind: str) -> NoReturn:
    cure = "To run a dataset again, or to repeat it, use from_generator(function) or a list."
    raise fault(RuntimeError(f"this {kind} is an iterator, and has been used up. {cure}"))
