"""`Batcher`: many callers, one vectorised call."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    Unpack,
    cast,
    overload,
)

from ops.calls import Executor, Function, Step
from ops.elements import pad_and_stack, stack
from ops.elements.collate import refuse_missing
from ops.runtime import Label
from ops.runtime.methods import awaited
from ops.serving.answering import AnswerStep, Collated
from ops.serving.dispatch import BatcherStats, Dispatch, Dispatcher
from pipeline.dataset import Dataset
from pipeline.dsl import checks
from pipeline.dsl.base import T, declare
from pipeline.dsl.checks import Seconds
from pipeline.stream import Stream

if TYPE_CHECKING:  # With defaults, a bare `Batcher` is a complete annotation.
    from typing_extensions import TypeVar

    In = TypeVar("In", default=Any)
    Out = TypeVar("Out", default=Any)
else:
    from typing import TypeVar

    In, Out = TypeVar("In"), TypeVar("Out")


class _List(Protocol[T]):
    """A list, of any subtype of `T`. `Sequence` would match a tuple, which is structure."""

    def pop(self) -> T: ...


# Pyright keeps `Exception` out of `Out` only if it is named here itself.
_Answers: TypeAlias = _List[Out | Exception | BaseException]
Results: TypeAlias = _Answers[Out] | Awaitable[_Answers[Out]]
Cost: TypeAlias = Callable[[Any], float | Awaitable[float]]


class _Options(TypedDict, total=False):
    """The keyword-only options that have no bearing on the types."""

    max_pending: int
    num_parallel_calls: int | None
    executor: Executor
    call_timeout: Seconds | None
    cost: Cost | None


class Batcher(Generic[In, Out]):
    """Gathers concurrent requests into batches, and gives each caller its own answer.

    A batch goes to `batch_func` once one of `num_parallel_calls` slots is free, and either
    `batch_size` requests are waiting or the oldest has waited `timeout` seconds. It is
    collated as by `Dataset.batch`. The function returns one result for each request, in order:
    a list, or a structure of arrays.

    With `cost`, `batch_size` is a budget for the sum of `cost(request)`, and a request that
    exceeds it goes alone. `cost` is called in the caller's own task.

    A result that is an exception is raised to that caller alone, and so is the error of a
    request that cannot be collated with the others. If the call raises, or returns the wrong
    number of results, that batch fails and no other. So it does, with `TimeoutError`, if the call
    takes longer than `call_timeout`.

    Leaving `async with` normally answers all that was let in. Leaving it with an exception
    stops the work, and raises `RuntimeError` to the callers who are still waiting.

    >>> async def main():
    ...     async with Batcher(lambda batch: (batch * 10).tolist(), 8) as times_ten:
    ...         answers = await asyncio.gather(times_ten(1), times_ten(2), times_ten(3))
    ...     return answers, times_ten.stats().batch_sizes
    >>> asyncio.run(main())
    ([10, 20, 30], {3: 1})
    """

    @overload
    def __init__(
        self,
        batch_func: Callable[[list[In]], Results[Out]],
        batch_size: int,
        timeout: Seconds = ...,
        *,
        collate: type[list[Any]],
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self,
        batch_func: Callable[[Any], Results[Out]],
        batch_size: int,
        timeout: Seconds = ...,
        *,
        collate: Callable[[list[In]], Any] | None = ...,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self,
        batch_func: Callable[[Any], object],
        batch_size: int,
        timeout: Seconds = ...,
        *,
        collate: Callable[[list[In]], Any] | None = ...,
        **options: Unpack[_Options],
    ) -> None: ...
    def __init__(
        self,
        batch_func: Callable[[Any], Any],
        batch_size: int,
        timeout: Seconds = 0.005,
        *,
        max_pending: int = 1024,
        num_parallel_calls: int | None = 1,
        collate: Callable[[list[Any]], Any] | None = None,
        executor: Executor = "thread",
        call_timeout: Seconds | None = None,
        cost: Cost | None = None,
    ) -> None:
        function = checks.function("batch_func", batch_func, unpack=False).on_field("element")
        label = declare("Batcher", None, function)
        answer = AnswerStep(function, checks.executor(executor), label, takes=Collated)
        size = checks.integer("batch_size", batch_size, least=1)
        timeout = checks.seconds("timeout", timeout)
        most = checks.integer("max_pending", max_pending, least=1)
        calls = 1 if num_parallel_calls is None else num_parallel_calls
        calls = checks.tunable("num_parallel_calls", calls)
        if call_timeout is not None:
            call_timeout = checks.seconds("call_timeout", call_timeout, positive=True)
        collating = _collating(collate, label)
        self._op = Dispatch(label, (), answer, *collating, size, timeout, most, calls, call_timeout)
        self._cost = None if cost is None else checks.function("cost", cost, unpack=False).call
        self._stream: Stream[Any] | None = None
        self._dispatcher: Dispatcher | None = None

    async def __aenter__(self) -> Self:
        if self._stream is not None:
            raise RuntimeError("the Batcher is open already; share it, and enter it only once")
        # As the one stage of a stream, it starts and ends the way that any pipeline does.
        self._stream = await Dataset._of(self._op).open().__aenter__()
        self._dispatcher = cast(Dispatcher, self._stream._root)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._stream is not None
        stream = self._stream
        try:
            if error is None:
                await asyncio.sleep(0)  # Tasks that the block has just made have yet to ask.
                stream.finish()
                await anext(stream, None)
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self._stream = None
            await stream._close(error)

    async def __call__(self, request: In) -> Out:
        """Return this request's result, or raise its exception.

        `Overloaded` is raised at once if `max_pending` requests are waiting for a batch. A
        request that is cancelled before its batch is formed never reaches the function.
        """
        if self._dispatcher is None:
            raise RuntimeError("the Batcher is not open: use `async with Batcher(...) as batcher`")
        cost = 1 if self._cost is None else await _cost_of(request, self._cost)
        result: Out = await self._dispatcher.ask(request, cost)
        return result

    def stats(self) -> BatcherStats:
        """The counters since it was last opened. They can be read from any thread, at any time."""
        return BatcherStats() if self._dispatcher is None else self._dispatcher.stats()

    def __repr__(self) -> str:
        return f"<{self._op.label.name}>"


async def _cost_of(request: Any, cost: Cost) -> float:
    return checks.real("a request's cost", await awaited(cost(request)))


def _collating(collate: Callable[[list[Any]], Any] | None, label: Label) -> tuple[Step, Step]:
    """The steps that collate a light batch and a heavy one."""
    if collate is None or collate is pad_and_stack:
        ours = Function(partial(_without_missing, collate or stack), unpack=False)
        return Step(ours, "inline", label), Step(ours, "thread", label)
    function = checks.function("collate", collate, unpack=False)
    step = Step(function, "inline" if collate is list else "auto", label)
    return step, step


def _without_missing(collate: Callable[[list[Any]], Any], requests: list[Any]) -> Any:
    """One request's `None` must not turn what the others sent into an array of objects."""
    refuse_missing(requests)
    return collate(requests)
