"""`transform`: an operator of the user's own, as an object with `process` and `flush`."""

import asyncio
import inspect
import math
import operator
import weakref
from collections.abc import AsyncIterable
from functools import partial
from typing import Any, NamedTuple

from ops.calls import Executor, Function, MapStage, Step, is_interruption
from ops.checkpoint.named_state import has_state
from ops.elements.foreign import doubt_of_iterating
from ops.errors import CheckpointError
from ops.operators.inner_datasets import check_gives_elements
from ops.plan import Op, opaque, tuning
from ops.runtime import (
    NOTHING,
    Failure,
    Feed,
    Holding,
    Scope,
    Signal,
    Snapshot,
    Stage,
    State,
    blame,
    take_first,
)
from ops.runtime.methods import awaited, entered


class UserTransform(Op):
    """Gives the elements of each `process(element)`, and at the end those of `flush()`."""

    factory: Function = opaque()
    executor: Executor = tuning()

    selects_by_value = True

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _TransformStage(scope, upstream, self)


class _Outputs(NamedTuple):
    """All that one call gave. A generator may have failed after giving some."""

    elements: list[Any]
    error: Exception | None = None
    input: Any = None
    held: float = 0
    """How many of the latest inputs the transform may still need after this call."""


def _call(cell: list[Any], arguments: tuple[Any, ...]) -> Any:
    """Call `process` with its one argument, or `flush` with none, and run what it returns."""
    [transform] = cell
    # A generator is run to its end here, so that a checkpoint never finds it half way.
    method: Any = transform.process if arguments else getattr(transform, "flush", list)
    result = method(*arguments)
    if type(result) is not list and (inspect.isawaitable(result) or hasattr(result, "__aiter__")):
        gathering = _gather_async(transform, result, arguments)
        _close_with(gathering, result)
        return gathering
    return _with_held(_gather(result, arguments), transform, arguments)


def _with_held(outputs: _Outputs, transform: Any, arguments: tuple[Any, ...]) -> _Outputs:
    held = _held_by(transform) if arguments else 0
    return _Outputs(outputs.elements, outputs.error, outputs.input, held) if held else outputs


def _held_by(transform: Any) -> float:
    if not hasattr(transform, "flush"):
        return 0
    held = getattr(transform, "held", None)  # An attribute of that name is something else.
    return operator.index(held()) if inspect.ismethod(held) else math.inf


def _close_with(owner: object, result: Any) -> Any:
    """Spare a coroutine the warning that it was never awaited, if the run is left too soon."""
    if inspect.iscoroutine(result):
        weakref.finalize(owner, result.close)
    return result


def _gather(result: Any, arguments: tuple[Any, ...]) -> _Outputs:
    if type(result) is list:
        return _Outputs(result[:])
    check_gives_elements(result, "an iterable or an async iterable")
    if doubt := doubt_of_iterating(result):
        raise TypeError(f"the function returned a {type(result).__name__}. {doubt}")
    elements: list[Any] = []
    try:
        elements.extend(result)
    except Exception as error:
        return _Outputs(elements, error, *arguments)
    return _Outputs(elements)


async def _gather_async(transform: Any, result: Any, arguments: tuple[Any, ...]) -> _Outputs:
    return _with_held(await _await_outputs(result, arguments), transform, arguments)


async def _await_outputs(result: Any, arguments: tuple[Any, ...]) -> _Outputs:
    result = await awaited(result)
    if not isinstance(result, AsyncIterable):
        return _gather(result, arguments)
    elements = []
    try:
        async for element in result:
            elements.append(element)
    except Exception as error:
        return _Outputs(elements, error, *arguments)
    return _Outputs(elements)


class _CallStep(Step):
    gives = _Outputs
    repeatable = False

    def blamed(self, element: tuple[Any, ...]) -> Any:
        return element[0] if element else None


class _ArgumentsStage(Stage):
    """Gives the arguments of each call: `(element,)` for `process`, and at the end `()`."""

    saved = ("_flushed",)
    _flushed = _ended = False

    def holding(self, supplier: Stage) -> Holding:
        return NOTHING

    async def _pull(self, n: int) -> list[tuple[Any, ...]]:
        if self._flushed or self._ended:
            return []
        if chunk := await self.upstream.pull(n):
            return list(zip(chunk))
        if not self.may_flush():
            return []
        # After a pause, a resumed run has more elements, and another `flush` at their end.
        self._ended, self._flushed = True, not self.upstream.is_paused()
        return [()]

    async def open_feed(self) -> Feed | None:
        if self._flushed or self._ended:
            return None
        if (feed := await self.pass_feed(self.upstream.open_feed())) is not None:
            feed.elements = zip(feed.elements)
        return feed


class _TransformStage(Stage):
    """A task makes, enters and exits the user's object. The input makes the calls in between."""

    how_to_hold_less = "give the transform a method held(), as pipeline.extend.Transform describes"

    def __init__(self, scope: Scope, upstream: Stage, op: UserTransform) -> None:
        self._cell: list[Any] = []
        """Holds the object once it is ready for calls."""
        step = _CallStep(Function(partial(_call, self._cell), unpack=False), op.executor, op.label)
        self._calls = MapStage(scope, _ArgumentsStage(scope, upstream), [step])
        super().__init__(scope, self._calls)
        self._op = op
        self._outputs: list[_Outputs] = []
        self._held: float = 0
        """That of the last call whose outputs have all been given."""
        self._outputs_per_call = 0
        self._state_to_load: list[Any] = []
        self._changed = Signal(self.run)
        self._may_exit = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._exited = False

    @property
    def buffered(self) -> int:
        return sum(len(each.elements) for each in self._outputs[:])

    def holding(self, supplier: Stage) -> Holding:
        return Holding(len(self._outputs) + self._held)

    def failures(self) -> list[Failure]:
        errors = [each.error for each in self._outputs if each.error is not None]
        return [Failure(error, meter=self.meter) for error in errors]

    async def _pull(self, n: int) -> list[Any]:
        if self._task is None:
            await self._changed.until(lambda: not self.run.calls.on_hold)
            self._task = self.spawn(self._live(), calls=True)
        await self._changed.until(lambda: self._cell)
        while not (chunk := self._take(n)):
            guess = 0 if self.scope.on_demand else self._outputs_per_call
            self._outputs = await self.upstream.pull(1 + n // guess if guess else 1)
            if not self._outputs:
                return await self._end(self._task)
            self._outputs_per_call = 1 + self.buffered // len(self._outputs)
        return chunk

    def _take(self, n: int) -> list[Any]:
        chunk: list[Any] = []
        emptied = 0
        for elements, error, element, held in self._outputs:
            chunk += take_first(elements, n - len(chunk))
            if elements or (error is not None and chunk):
                break
            emptied, self._held = emptied + 1, held
            if error is not None:
                del self._outputs[:emptied]
                raise blame(self.meter, error, element)
        del self._outputs[:emptied]
        return chunk

    async def _end(self, task: asyncio.Task[None]) -> list[Any]:
        self.let_finish(task)
        # Otherwise a checkpoint may still ask the object for its state.
        if not (self.is_paused() or self.run.keeps_ended_inputs):
            self._may_exit.set()
            await self._changed.until(lambda: self._exited)
            await self.close()
        return []

    async def _live(self) -> None:
        run = self.run
        try:
            transform = await self._make()
            async with entered(transform):
                for state in self._state_to_load:
                    await awaited(transform.load_state_dict(state))
                    self._held = min(self._held, _held_by(transform))
                self._cell.append(transform)
                self._changed.notify()
                run.calls.leave()
                try:
                    await self._may_exit.wait()
                finally:  # A call that is in a thread may still need what exiting closes.
                    await self._calls.wait_for_work(run.loop.time() + run.cleanup.timeout)
        except BaseException as error:
            if is_interruption(error):
                raise
            # No element is at fault, so `ignore_errors` must not see this.
            cause = error.error if isinstance(error, Failure) else blame(self.meter, error).error
            (run.cleanup.errors.append if self.stopped else run.abort)(cause)
        self._exited = True
        self._changed.notify()

    async def _make(self) -> Any:
        factory = self._op.factory

        def make() -> Any:
            try:
                return _close_with(self, factory.original())
            except Exception as error:
                raise blame(self.meter, error) from None

        on_loop = factory.is_async or self._op.executor == "inline"
        made = await awaited(make() if on_loop else await self._calls.caller.thread.call(make))
        if not callable(getattr(made, "process", None)):
            raise TypeError(
                f"the factory returned a {type(made).__name__}, which has no method "
                "process(element). See pipeline.extend.Transform."
            )
        return made

    def on_stop(self) -> None:
        self._may_exit.set()
        self._task = None  # Its traceback would tie it to this stage in a cycle.
        self._outputs = []

    def save(self, snapshot: Snapshot) -> State:
        state = self._state_to_load
        for transform in self._cell:
            if inspect.iscoroutinefunction(getattr(transform, "state_dict", None)):
                raise CheckpointError(
                    f"cannot save the stage {self.meter.label}, as all stages are read at one "
                    f"moment. Make {type(transform).__name__}.state_dict a plain def."
                )
            if has_state(transform):
                state = [transform.state_dict()]
            elif hasattr(transform, "flush"):
                raise CheckpointError(
                    f"cannot save what the stage {self.meter.label} holds for its flush. Give "
                    f"{type(transform).__name__} state_dict and load_state_dict methods."
                )
        outputs = [each._replace(elements=each.elements[:]) for each in self._outputs]
        return super().save(snapshot) | {"outputs": outputs, "state": state}

    async def _restore(self, state: State) -> None:
        self._outputs = [_Outputs(*each) for each in state["outputs"]]
        self._state_to_load = state["state"]
        self._held = len(state["state"])  # Whatever it holds lies before this run's first element.
        await super()._restore(state)
