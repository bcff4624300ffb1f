"""The operators that turn each element into an inner dataset."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Coroutine, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from ops.operators.flat_map import FlatMap
from ops.operators.inner import OpenStep
from ops.operators.interleave import Interleave, Schedule
from ops.remote.pool import Remote
from ops.runtime.run import Scope
from ops.runtime.stage import Source, Stage
from ops.runtime.tuner import AUTOTUNE
from pipeline.dsl import checks
from pipeline.dsl.base import AnyExecutor, Base, Resume
from pipeline.plan import UNKNOWN, Order, declare

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

T = TypeVar("T", covariant=True)
U = TypeVar("U")

Inner: TypeAlias = (
    Iterable[U] | AsyncIterable[U] | Coroutine[Any, Any, Iterable[U] | AsyncIterable[U]]
)

_Nest = Callable[[Scope, Stage[Any], OpenStep], Stage[Any]]

_DEFAULT_CYCLE = 16


class Nesting(Base[T]):
    def flat_map(
        self,
        map_func: Callable[..., Inner[U]],
        *,
        executor: AnyExecutor = "auto",
        resume: Resume = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """Give the elements of each `map_func(element)`, one inner dataset after another.

        An inner dataset is a Dataset, an iterable or an async iterable, and is closed before
        the next is opened.

        >>> list(Dataset.from_iterable(["a b", "c"]).flat_map(str.split))
        ['a', 'b', 'c']
        """
        step, remote = _opener("flat_map", map_func, executor, resume, name)
        return self._nested(step, _flattener(remote), tuning={"executor": executor})

    def interleave(
        self,
        map_func: Callable[..., Inner[U]],
        cycle_length: int | None = _DEFAULT_CYCLE,
        block_length: int | None = 1,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        *,
        executor: AnyExecutor = "auto",
        resume: Resume = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """Take `block_length` elements in turn from each of `cycle_length` inner datasets.

        With `num_parallel_calls`, that many of them are read at once, ahead of their turns.
        The order stays the same, unless `deterministic` is false.

        >>> list(Dataset.range(3).interleave(lambda i: [i] * 3, cycle_length=2, block_length=2))
        [0, 0, 1, 1, 0, 1, 2, 2, 2]
        """
        step, remote = _opener("interleave", map_func, executor, resume, name)
        cycle = checks.tunable("cycle_length", AUTOTUNE if cycle_length is None else cycle_length)
        cycle = _DEFAULT_CYCLE if cycle == AUTOTUNE else cycle
        block = checks.optional_integer("block_length", block_length, least=1) or 1
        readers = 0
        if num_parallel_calls is not None:
            readers = checks.tunable("num_parallel_calls", num_parallel_calls)
            readers = cycle if readers == AUTOTUNE else min(readers, cycle)
        sloppy = readers > 0 and deterministic is not None and not deterministic
        return self._interleaved(step, remote, Schedule(cycle, block, readers, sloppy))

    def parallel_interleave(
        self,
        map_func: Callable[..., Inner[U]],
        cycle_length: int,
        block_length: int = 1,
        sloppy: bool = False,
        buffer_output_elements: int | None = None,
        prefetch_input_elements: int | None = None,
        *,
        executor: AnyExecutor = "auto",
        resume: Resume = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """As `interleave`, with all the inner datasets of the cycle read at once.

        The order does not depend on timing. If `sloppy`, the inputs that are ready take turns
        instead, so a stalled one delays no other. Each input is read ahead by up to
        `buffer_output_elements`, a number that is tuned by default. At most `cycle_length +
        prefetch_input_elements` inputs are open, and by default none beyond the cycle.

        With `executor="process"` or a `RayExecutor`, each inner dataset runs whole on a worker,
        and only its elements travel. A worker serves several at once.

        >>> async def pages(source):
        ...     for page in range(2):
        ...         yield f"{source}{page}"
        >>> list(Dataset.from_iterable("ab").parallel_interleave(pages, cycle_length=2))
        ['a0', 'b0', 'a1', 'b1']
        """
        step, remote = _opener("parallel_interleave", map_func, executor, resume, name)
        cycle = checks.integer("cycle_length", cycle_length, least=1)
        ahead = checks.optional_integer("prefetch_input_elements", prefetch_input_elements, least=0)
        capacity = AUTOTUNE if buffer_output_elements is None else buffer_output_elements
        schedule = Schedule(
            cycle,
            checks.integer("block_length", block_length, least=1),
            readers=cycle + (ahead or 0),
            sloppy=bool(sloppy),
            capacity=checks.tunable("buffer_output_elements", capacity),
            opened_ahead=ahead or 0,
        )
        return self._interleaved(step, remote, schedule)

    def _interleaved(
        self, step: OpenStep, remote: Remote | None, schedule: Schedule
    ) -> Dataset[Any]:
        return self._nested(
            step,
            _scheduler(schedule, remote),
            arguments={"cycle_length": schedule.cycle, "block_length": schedule.block},
            tuning={
                "read_at_once": schedule.readers or None,
                "sloppy": schedule.sloppy,
                "executor": remote or step.reading[0],
            },
            order=Order.SLOPPY if schedule.sloppy else self._node.order,
        )

    def _nested(
        self,
        step: OpenStep,
        stage: _Nest,
        **fields: Any,
    ) -> Dataset[Any]:
        shards = self._node.shards

        def build(scope: Scope, source: Source) -> Stage[Any]:
            return stage(scope.inside(*shards), source(scope), step)

        return self._then(step.label, build, cardinality=UNKNOWN, spec=None, **fields)


def _opener(
    operator: str, map_func: Callable[..., Any], executor: Any, resume: Resume, name: str | None
) -> tuple[OpenStep, Remote | None]:
    function = checks.function("map_func", map_func)
    label = declare(operator, name, function)
    local, remote = checks.any_executor(executor)
    return OpenStep(function, local, label, resume=checks.resume(resume)), remote


def _flattener(remote: Remote | None) -> _Nest:
    if remote is None:
        return FlatMap
    from ops.remote.interleave import RemoteFlatMap  # Not at the top, since it needs an extra.

    return partial(RemoteFlatMap, executor=remote)


def _scheduler(schedule: Schedule, remote: Remote | None) -> _Nest:
    if remote is None:
        return partial(Interleave, schedule=schedule)
    from ops.remote.interleave import RemoteInterleave  # Not at the top, since it needs an extra.

    return partial(RemoteInterleave, schedule=schedule, executor=remote)
