"""Calls a function for an inner dataset, and opens, saves and closes what it returns."""

from collections.abc import AsyncIterable, Coroutine, Iterable, Iterator, Sequence
from itertools import chain
from types import GeneratorType
from typing import Any, Literal, NamedTuple, Self

from ops.calls import Executor, Function, MapStage, Step
from ops.calls.copies import copy_of
from ops.calls.steps import new_record
from ops.checkpoint.outline import Outlined, difference, outline
from ops.elements.foreign import doubt_of_iterating
from ops.errors import CheckpointError
from ops.operators.preloading import Preloaded, preload
from ops.operators.sources.async_reading import AsyncIteratorStage
from ops.operators.sources.from_iterable import CONTAINERS, SLICEABLE, is_iterable, read
from ops.operators.sources.in_memory import ItemsStage
from ops.operators.sources.iterator_position import Resume
from ops.operators.sources.sync_reading import ThreadIteratorStage
from ops.plan import InnerDataset, Op, drawn_seeds
from ops.runtime import (
    PASSING,
    Buffered,
    Failure,
    Feed,
    Holding,
    Label,
    Scope,
    Signal,
    Stage,
    Varies,
    compat,
)
from ops.runtime.snapshots import Snapshot, State

_ENOUGH_CONTAINERS = 64


def inner_scope(scope: Scope, op: Op, *numbers: int) -> Scope:
    """The scope in which `op` opens inner datasets, with `numbers` added to what seeds them."""
    outer = op.inputs[0].properties.determinism
    varies = outer.order & (Varies.BY_PROCESS | Varies.BY_TIMING) or outer.timed_levels
    if (share := op.properties.share) is not None:
        numbers, scope = share.shards, scope._replace(outer_positions=share.positions(scope))
    return scope._replace(path=scope.path + numbers, path_varies=scope.path_varies or bool(varies))


def check_gives_elements(result: object, expected: str) -> None:
    """Refuse a function's result that is more likely one element than a series of them."""
    if isinstance(result, str | bytes | bytearray | dict) or not is_iterable(result):
        raise TypeError(
            f"the function returned a {type(result).__name__}, but must return {expected}, other "
            "than str, bytes and dict. To give one element, return a list of one."
        )


class Opened(NamedTuple):
    """What the function returned for an element."""

    inner: Any
    element: Any
    preloaded: Preloaded | None = None


_NOTHING = Opened(None, None)


class SavedItems(NamedTuple):
    """An `Opened` container in a checkpoint, which holds its items."""

    kind: Literal["items"]
    items: Sequence[Any]


class SavedCall(NamedTuple):
    """Any other `Opened` in a checkpoint. The function is called again with the element."""

    kind: Literal["call"]
    element: Any
    outline: list[Outlined] | None
    """What it must then return, if that is a `Dataset`."""
    seeds: Sequence[int] = ()
    """Those that the `Dataset` drew for itself, and would now draw anew."""


class OpenStep(Step):
    """Gives `Opened`. The executor and `resume` also say how to read the inner dataset."""

    kind = "general"

    def __init__(self, function: Function, executor: Executor, label: Label, resume: Resume):
        super().__init__(function, executor, label)
        self.reader_executor = executor
        self.resume = resume

    def must_await(self, kind: type) -> bool:
        """A query may be both awaitable and async iterable. It is then read, not awaited."""
        if not super().must_await(kind):
            return False
        return issubclass(kind, Coroutine) or not issubclass(kind, AsyncIterable)

    def finish(self, element: Any, result: Any) -> Opened:
        preloaded = None
        if type(result) is list:
            pass
        elif not isinstance(result, InnerDataset):
            check_gives_elements(result, "a Dataset, an iterable or an async iterable")
            if type(result) is not GeneratorType and (doubt := doubt_of_iterating(result)):
                self.label.warn(doubt)
        elif compat.running_loop() is None:  # The function has run in a thread, so this may block.
            preloaded = preload(result)
        return new_record(Opened, (result, element, preloaded))


class _CopyingOpenStep(OpenStep):
    """For one stage of a run with checkpoints: gives each element as it was before the call.

    A resumed run calls the function again with that, and the function or its generator may change
    it in place. A container is saved by its items, so a function that gives only those is spared.
    """

    def __init__(self, step: OpenStep) -> None:
        vars(self).update(vars(step))
        function, last = step.call, _LastCall()

        def call(element: Any) -> Any:
            spared = last.containers_in_a_row >= _ENOUGH_CONTAINERS
            last.element = element if spared else copy_of(element).value
            return function(element)

        self.call, self._last = call, last

    def finish(self, element: Any, result: Any) -> Opened:
        last = self._last
        opened, last.element = super().finish(last.element, result), None
        if type(result) not in CONTAINERS:
            last.containers_in_a_row = 0
        elif len(result):  # An empty one often just stands in for a generator.
            last.containers_in_a_row += 1
        return opened


class _LastCall:
    element: Any = None
    containers_in_a_row = 0


class OpenerStage(MapStage):
    """Calls the function of an `OpenStep`, and closes the results that nobody takes."""

    def __init__(self, scope: Scope, upstream: Stage, step: OpenStep) -> None:
        super().__init__(
            scope, upstream, [_CopyingOpenStep(step) if scope.run.checkpoints else step]
        )
        self._step = step

    def weigh(self, samples: Iterable[Any], *, forget: bool = True) -> None:
        """A `Dataset` counts as large: to look through its plan would cost more than to open it."""
        if any(isinstance(each.inner, InnerDataset) for each in samples):
            self.assume_large_items()
        else:
            super().weigh(samples, forget=forget)

    def reader_for(self, scope: Scope, opened: Opened, *, in_flight: bool) -> Stage:
        """The stage that reads a result: if it needs a thread, the one that made it."""
        inner, _, preloaded = opened
        if preloaded is not None:
            scope = preloaded.bind(scope)
        if isinstance(inner, InnerDataset) and (stand_in := scope.bindings.get(self._step)):
            inner = stand_in(inner)  # See `ops.operators.columns.nesting`.
        executor, resume = self._step.reader_executor, self._step.resume
        if type(inner) in CONTAINERS or isinstance(inner, InnerDataset | AsyncIterable):
            return read(scope, inner, executor, resume, in_flight=in_flight)
        # A cursor, say, belongs to the thread that made it.
        return read(scope, inner, executor, resume, in_flight=in_flight, home=self.caller.thread)

    def give_back(self, unread: list[Opened]) -> None:
        """Take back results, just before this stage is stopped, so that it closes them."""
        self.items[:0] = unread

    def save_unread(self, opened: Opened, snapshot: Snapshot) -> SavedItems | SavedCall:
        """A result of which nothing has been read, for a checkpoint."""
        if type(inner := opened.inner) in CONTAINERS:
            return SavedItems("items", inner if type(inner) in SLICEABLE else list(inner))
        return _saved_call(opened, snapshot)

    def save_reading(self, opened: Opened, reader: Stage, snapshot: Snapshot) -> State:
        """A result that `reader` is reading, for a checkpoint."""
        self_contained = reader.stopped or (isinstance(reader, ItemsStage) and reader.in_flight)
        saved = SavedItems("items", ()) if self_contained else _saved_call(opened, snapshot)
        return {"opened": saved, "reader": snapshot.of(reader)}

    async def reopen(self, saved: Any) -> Opened:
        """The result that was saved. This must be called before `restore`."""
        if saved[0] == "items":
            return Opened(SavedItems(*saved).items, None)
        call = SavedCall(*saved)
        self.inject(call.element)
        try:
            opened: Opened = (await self.pull(1))[0]
        except Failure as failure:
            raise CheckpointError(
                f"cannot open an inner dataset of {self.meter.label} again: {failure.error!r}"
            ) from failure.error
        ops = list(opened.inner._operators()) if isinstance(opened.inner, InnerDataset) else []
        if reason := difference(call.outline or [], ops):
            raise CheckpointError(
                f"the checkpoint is of another inner dataset of {self.meter.label}: {reason}"
            )
        for seed, value in zip(drawn_seeds(ops), call.seeds, strict=False):
            seed.value = value
        return opened

    def save(self, snapshot: Snapshot) -> State:
        ready = [self.save_unread(opened, snapshot) for opened in self.items]
        return super().save(snapshot) | {"ready": ready}

    async def _restore(self, state: State) -> None:
        ready = [await self.reopen(saved) for saved in state["ready"]]
        await super()._restore(state | {"ready": ready})

    def on_stop(self) -> None:
        unread: list[Opened] = self.items[:]
        super().on_stop()
        if self._working or any(_holds_resources(each.inner) for each in unread):
            if self.chain.inline:
                self._close(unread)
            else:
                self.caller.thread.submit(self._close, unread, self.items)

    def _close(self, *unread: list[Opened]) -> None:
        for each in chain(*unread, self.items):  # A call that was running may have added one.
            if _holds_resources(each.inner):
                each.inner.close()


def _saved_call(opened: Opened, snapshot: Snapshot) -> SavedCall:
    snapshot.will_reopen()
    inner, element, _ = opened
    if not isinstance(inner, InnerDataset):
        return SavedCall("call", element, None)
    ops = list(inner._operators())
    return SavedCall("call", element, outline(ops), [seed.value for seed in drawn_seeds(ops)])


def _holds_resources(inner: object) -> bool:
    closable = isinstance(inner, Iterator) and hasattr(inner, "close")
    return closable and type(inner) is not GeneratorType


class InnerStage(Stage):
    """One inner dataset: calls the function on `element`, then reads what that returned.

    A call that fails makes a dataset of just that failure.
    """

    def __init__(self, scope: Scope, step: OpenStep, element: Any, in_flight: bool = True) -> None:
        opener = OpenerStage(scope, ItemsStage(scope, [element], in_flight=in_flight), step)
        self._set_up(scope, opener, in_flight)
        self.inputs.append(opener)

    @classmethod
    def called_by(cls, scope: Scope, opener: OpenerStage, opened: Opened | None) -> Self:
        """One whose call `opener` has made. Without `opened`, it takes the opener over."""
        stage = cls.__new__(cls)
        stage._set_up(scope, opener, in_flight=True)
        if opened is None:
            stage.inputs.append(opener)
        else:
            stage._opened = opened
        return stage

    def _set_up(self, scope: Scope, opener: OpenerStage, in_flight: bool) -> None:
        super().__init__(scope)
        self.reader: Stage | None = None
        self.is_small_file = False
        self._opener = opener
        self._opened = _NOTHING
        self._in_flight = in_flight
        self._target: tuple[Buffered, Signal] | None = None

    def may_write_to(self, target: Buffered, room: Signal) -> None:
        """Offer the consumer's buffer to a reader that can `write_directly_to` it."""
        self._target = target, room

    def holding(self, supplier: Stage) -> Holding:
        return PASSING

    async def _pull(self, n: int) -> list[Any]:
        reader = self._reader_if_opened() or await self._open()
        return await reader.pull(n) if reader else []

    def take_all(self, most: int) -> list[Any] | None:
        """All the elements, if it is just a small file that has up to `most`. It then stops."""
        if self.reader is not None or (preloaded := self._opened.preloaded) is None:
            return None
        if (elements := preloaded.elements(self.scope, most)) is not None:
            self.is_small_file = self.stopped = True  # It has no inputs and no work to stop.
            self.on_stop()
        return elements

    async def open_feed(self) -> Feed | None:
        reader = None if self.stopped else self._reader_if_opened() or await self._open()
        return None if reader is None else self.count_feed(await reader.open_feed())

    def _reader_if_opened(self) -> Stage | None:
        if self.reader is None and self._opened is not _NOTHING:
            self._read(self._opened)
        return self.reader

    async def _open(self) -> Stage | None:
        for opened in await self._opener.pull(1):
            reader = self._read_own(opened)
            if self._target is not None and isinstance(reader, AsyncIteratorStage):
                reader.write_directly_to(*self._target)
        return self.reader

    def on_stop(self) -> None:
        self._target, self._opened = None, _NOTHING

    def _read(self, opened: Opened) -> Stage:
        self._opened, self.is_small_file = opened, opened.preloaded is not None
        self.reader = self._opener.reader_for(self.scope, opened, in_flight=self._in_flight)
        self.inputs.append(self.reader)
        return self.reader

    def _read_own(self, opened: Opened) -> Stage:
        """Read the result of an opener that serves only this stage."""
        if not isinstance(reader := self._read(opened), ThreadIteratorStage):
            self._opener.release_threads()  # For the call that opens the next inner dataset.
        return reader

    def save(self, snapshot: Snapshot) -> State:
        if (reader := self._reader_if_opened()) is None:
            return super().save(snapshot)
        return self._opener.save_reading(self._opened, reader, snapshot)

    async def _restore(self, state: State) -> None:
        if "reader" in state:
            opened = await self._opener.reopen(state["opened"])
            await self._read_own(opened).restore(state["reader"])
        else:
            await super()._restore(state)
