"""`Dataset`: the operators of `pipeline.dsl`, and the ways to run them."""

from __future__ import annotations

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from ops.errors import printable_name
from ops.operators.scan import Reduce
from ops.plan import Op, explain
from pipeline.bare_iterator import BareIterator
from pipeline.blocking import BlockingStream
from pipeline.dsl import checks
from pipeline.dsl.arrow_files import ArrowFiles
from pipeline.dsl.base import T, declare
from pipeline.dsl.batching import Batching
from pipeline.dsl.combining import Combining
from pipeline.dsl.csv_files import CsvFiles
from pipeline.dsl.elementwise import Elementwise
from pipeline.dsl.files import Files
from pipeline.dsl.flow import Flow
from pipeline.dsl.nesting import Nesting
from pipeline.dsl.packing import Packing
from pipeline.dsl.sequential import Sequential
from pipeline.dsl.sinks import Sinks
from pipeline.dsl.slicing import Slicing
from pipeline.dsl.sources import Sources
from pipeline.dsl.time_windows import TimeWindows
from pipeline.stream import AcknowledgingStream, Options, Stream

R = TypeVar("R")

_SHORT_FORM = Options()


class Dataset(
    Sources[T],
    Files[T],
    Elementwise[T],
    Sequential[T],
    Nesting[T],
    Slicing[T],
    Batching[T],
    Packing[T],
    TimeWindows[T],
    Combining[T],
    Flow[T],
    Sinks[T],
    CsvFiles[T],
    ArrowFiles[T],
):
    """A recipe for a stream of elements.

    A dataset is immutable, and each operator returns a new one. Nothing runs until it is
    opened or iterated over, and it can be run any number of times, even at once.

    >>> asyncio.run(Dataset.range(6).map(lambda x: x * x).skip(3).collect())
    [9, 16, 25]
    """

    def open(
        self,
        *,
        epoch: int | None = None,
        read_ahead: bool = True,
        close_timeout: checks.Seconds = 5.0,
        checkpoint: str | os.PathLike[str] | None = None,
        restore: bytes | None = None,
        state: Mapping[str, object] | None = None,
        allow_pickle: bool = False,
        trace: str | os.PathLike[str] | None = None,
    ) -> Stream[T]:
        """Prepare a run, for `async with`. Leaving the block, in any way, stops all its work.

        `epoch` seeds shuffling. By default it counts the runs of this object, and goes on from
        a dataset that was made from the same parent in the same way. Without `read_ahead`, a
        stage that is not concurrent works on one element at a time, and only when asked for
        it. A call that has not stopped `close_timeout` seconds after the end is left behind
        with a warning.

        The run resumes from the local file `checkpoint` if that exists, or from the snapshot
        `restore`. `state` names the actors, and the objects with `state_dict` and
        `load_state_dict`, that are saved and restored with it. Only with `allow_pickle` can a
        checkpoint hold arbitrary objects, and then loading it runs code.

        `trace` names a local file, which is replaced by a timeline of the run's calls, waits and
        checkpoints. It is in the Chrome trace format, which Perfetto opens.

        >>> async def first(dataset):
        ...     async with dataset.open() as stream:
        ...         return await anext(stream)
        >>> asyncio.run(first(Dataset.counter(7)))
        7
        """
        grace = checks.seconds("close_timeout", close_timeout)
        options = Options(epoch, read_ahead, grace, checkpoint, restore, allow_pickle, trace=trace)
        acknowledges = any(getattr(op, "acknowledges", False) for op in self._op.walk())
        kind = AcknowledgingStream if acknowledges else Stream
        return kind(self._plan, self._epochs, checks.run_options(options, state))

    def open_sync(
        self,
        *,
        epoch: int | None = None,
        read_ahead: bool = True,
        close_timeout: checks.Seconds = 5.0,
        checkpoint: str | os.PathLike[str] | None = None,
        restore: bytes | None = None,
        state: Mapping[str, object] | None = None,
        allow_pickle: bool = False,
        trace: str | os.PathLike[str] | None = None,
    ) -> BlockingStream[T]:
        """As `open`, for a plain `with`. The pipeline runs on a private loop in a thread.

        >>> with Dataset.range(3).open_sync() as stream:
        ...     list(stream)
        [0, 1, 2]
        """
        grace = checks.seconds("close_timeout", close_timeout)
        options = Options(epoch, read_ahead, grace, checkpoint, restore, allow_pickle, trace=trace)
        return BlockingStream(self._stream(checks.run_options(options, state)))

    @classmethod
    def _of(cls, op: Op) -> Dataset[Any]:
        if cls not in (Dataset, SizedDataset):  # A subclass of the user's.
            return cls(op)
        return SizedDataset(op) if 0 <= op.properties.cardinality <= sys.maxsize else Dataset(op)

    if TYPE_CHECKING:

        def __len__(self) -> int: ...

    def __aiter__(self) -> AsyncIterator[T]:
        return BareIterator(self._stream())

    def __iter__(self) -> Iterator[T]:
        return BlockingStream(self._stream())._elements()

    async def collect(self) -> list[T]:
        """Run to the end, and return the elements.

        >>> asyncio.run(Dataset.range(3).collect())
        [0, 1, 2]
        """
        elements: list[T] = []
        await self._consume(self._stream(), elements.extend)
        return elements

    async def drain(self) -> int:
        """Run to the end, keep nothing, and return the number of elements.

        >>> asyncio.run(Dataset.range(3).drain())
        3
        """
        return await self._consume(self._stream(), len)

    @overload
    async def reduce(
        self,
        initial_state: R,
        reduce_func: Callable[[R, T], R | Awaitable[R]],
        name: str | None = None,
    ) -> R: ...
    @overload  # For an empty container, whose type only the function tells.
    async def reduce(
        self,
        initial_state: Collection[Any],
        reduce_func: Callable[[R, T], R | Awaitable[R]],
        name: str | None = None,
    ) -> R: ...
    async def reduce(
        self, initial_state: Any, reduce_func: Callable[[Any, T], Any], name: str | None = None
    ) -> Any:
        """Run to the end, and return the last of `state = reduce_func(state, element)`.

        >>> asyncio.run(Dataset.range(5).reduce(0, lambda total, x: total + x))
        10
        """
        function = checks.function("reduce_func", reduce_func, unpack=False)
        states = self._then(declare("reduce", name, function), Reduce, function, initial_state)
        state = initial_state

        def keep_last(chunk: list[Any]) -> None:
            nonlocal state
            state = chunk[-1]

        await self._consume(Stream(states._plan, self._epochs, _SHORT_FORM), keep_last)
        return state

    def cardinality(self) -> int:
        """The number of elements if none fails, or else `INFINITE` or `UNKNOWN`.

        Where it is known and finite, `len(dataset)` gives it too.

        >>> Dataset.range(10).batch(4).cardinality()
        3
        """
        return self._op.properties.cardinality

    @property
    def element_spec(self) -> Any:
        """An element's structure, with a `Spec` for each leaf, or `None` if only a run tells.

        >>> Dataset.range(10).batch(4).element_spec
        Spec(shape=(None,), dtype=int64)
        """
        return self._op.properties.spec

    def apply(self, transformation_func: Callable[[Dataset[T]], R]) -> R:
        """Return `transformation_func(self)`, so that operators of your own read as a chain.

        >>> list(Dataset.range(5).apply(lambda dataset: dataset.skip(1).take(2)))
        [1, 2]
        """
        return transformation_func(self)

    def explain(self, format: Literal["text", "mermaid"] = "text") -> str:
        """The compiled graph: which steps are fused, and where they run.

        >>> dataset = Dataset.range(9).map(abs, executor="thread").filter(bool, executor="thread")
        >>> print(dataset.explain())
        range [start=0, stop=9, step=1]
        map(abs) + filter(bool) [fused, thread]
        """
        checks.one_of("format", format, ("text", "mermaid"))
        return (explain.as_text if format == "text" else explain.as_mermaid)(self._plan.compiled())

    def __repr__(self) -> str:
        return f"<Dataset {printable_name(self._op.label.name)} element_spec={self.element_spec}>"

    def _repr_html_(self) -> str | None:
        """What a notebook shows: the plan. With `None`, it falls back on `repr`."""
        try:
            return explain.as_html(self._plan.compiled(), self.element_spec)
        except Exception:  # Showing a value must not fail a cell. `explain` raises the error.
            return None

    def _stream(self, options: Options = _SHORT_FORM) -> Stream[T]:
        return Stream(self._plan, self._epochs, options)

    @staticmethod
    async def _consume(stream: Stream[Any], take: Callable[[list[Any]], object]) -> int:
        count = 0
        async with stream:
            while chunk := await stream._pull(stream._run.max_chunk):
                take(chunk)
                count += len(chunk)
        return count


class SizedDataset(Dataset[T]):
    """A dataset whose length is known and finite.

    The others have no `__len__` at all, since `Pool.map` and its like look for the method.
    """

    def __len__(self) -> int:
        return self.cardinality()

    def __bool__(self) -> bool:
        return True
