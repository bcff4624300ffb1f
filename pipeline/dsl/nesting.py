"""The operators that turn each element into an inner dataset."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias, TypedDict, Unpack, overload

from ops.operators.fan_in import Schedule
from ops.operators.flat_map import FlatMap
from ops.operators.interleave import Interleave
from ops.operators.sources.iterator_position import Resume
from ops.runtime import AUTOTUNE
from pipeline.dsl import checks
from pipeline.dsl.base import Base, Fields, T, U, declare
from pipeline.dsl.checks import AnyExecutor

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


Elements: TypeAlias = Iterable[U] | AsyncIterable[U]
Inner: TypeAlias = Elements[U] | Awaitable[Elements[U]]

_DEFAULT_CYCLE = 16


class ReadingOptions(TypedDict, total=False):
    """The keyword-only options of the operators here."""

    executor: AnyExecutor
    resume: Resume
    name: str | None


class Nesting(Base[T]):
    @overload
    def flat_map(
        self, map_func: Callable[[T], Inner[U]], **options: Unpack[ReadingOptions]
    ) -> Dataset[U]: ...
    @overload
    def flat_map(
        self: Nesting[tuple[*Fields]],
        map_func: Callable[[*Fields], Inner[U]],
        **options: Unpack[ReadingOptions],
    ) -> Dataset[U]: ...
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
        function = checks.function("map_func", map_func)
        reading = checks.reading(executor, resume)
        return self._then(declare("flat_map", name, function), FlatMap, function, *reading)

    @overload
    def interleave(
        self,
        map_func: Callable[[T], Inner[U]],
        cycle_length: int | None = ...,
        block_length: int | None = ...,
        num_parallel_calls: int | None = ...,
        deterministic: bool | None = ...,
        **options: Unpack[ReadingOptions],
    ) -> Dataset[U]: ...
    @overload
    def interleave(
        self: Nesting[tuple[*Fields]],
        map_func: Callable[[*Fields], Inner[U]],
        cycle_length: int | None = ...,
        block_length: int | None = ...,
        num_parallel_calls: int | None = ...,
        deterministic: bool | None = ...,
        **options: Unpack[ReadingOptions],
    ) -> Dataset[U]: ...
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
        function = checks.function("map_func", map_func)
        cycle = checks.tunable("cycle_length", AUTOTUNE if cycle_length is None else cycle_length)
        cycle = _DEFAULT_CYCLE if cycle == AUTOTUNE else cycle
        block = checks.optional_integer("block_length", block_length, least=1) or 1
        readers = 0
        if num_parallel_calls is not None:
            readers = checks.tunable("num_parallel_calls", num_parallel_calls)
            readers = cycle if readers == AUTOTUNE else min(readers, cycle)
        sloppy = readers > 0 and deterministic is not None and not deterministic
        schedule = Schedule(cycle, block, readers, sloppy)
        label = declare("interleave", name, function)
        return self._then(label, Interleave, function, *checks.reading(executor, resume), schedule)

    @overload
    def parallel_interleave(
        self,
        map_func: Callable[[T], Inner[U]],
        cycle_length: int,
        block_length: int = ...,
        sloppy: bool = ...,
        buffer_output_elements: int | None = ...,
        prefetch_input_elements: int | None = ...,
        **options: Unpack[ReadingOptions],
    ) -> Dataset[U]: ...
    @overload
    def parallel_interleave(
        self: Nesting[tuple[*Fields]],
        map_func: Callable[[*Fields], Inner[U]],
        cycle_length: int,
        block_length: int = ...,
        sloppy: bool = ...,
        buffer_output_elements: int | None = ...,
        prefetch_input_elements: int | None = ...,
        **options: Unpack[ReadingOptions],
    ) -> Dataset[U]: ...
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
        function = checks.function("map_func", map_func)
        cycle = checks.integer("cycle_length", cycle_length, least=1)
        ahead = checks.integer("prefetch_input_elements", prefetch_input_elements or 0, least=0)
        capacity = AUTOTUNE if buffer_output_elements is None else buffer_output_elements
        capacity = checks.tunable("buffer_output_elements", capacity)
        block = checks.integer("block_length", block_length, least=1)
        schedule = Schedule(cycle, block, cycle + ahead, bool(sloppy), capacity, opened_ahead=ahead)
        label = declare("parallel_interleave", name, function)
        return self._then(label, Interleave, function, *checks.reading(executor, resume), schedule)
