"""Datasets from numbers, arrays, iterables and queues."""

from __future__ import annotations

import asyncio
import builtins
import io
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, Unpack, overload

from ops.calls import Backoff, Executor
from ops.elements import foreign, rows, structure
from ops.operators.from_generator import FromGenerator
from ops.operators.sources.from_indexable import FromIndexable
from ops.operators.sources.from_iterable import FromIterable, is_iterable
from ops.operators.sources.from_queue import NO_SENTINEL, FromQueue
from ops.operators.sources.in_memory import Counter, FromTensors, FromTensorSlices, Range
from ops.operators.sources.iterator_position import Resume
from pipeline.dsl import checks
from pipeline.dsl.base import Base, Result, T, U, declare
from pipeline.dsl.checks import AnyExecutor

if TYPE_CHECKING:
    from pipeline.dataset import Dataset
    from pipeline.extend import Source


class Indexable(Protocol[T]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T: ...


class IndexableOptions(TypedDict, total=False):
    """The options of `from_indexable`."""

    num_parallel_calls: int | None
    executor: AnyExecutor
    name: str | None


class Sources(Base[T]):
    @classmethod
    def range(cls, *args: int, name: str | None = None) -> Dataset[int]:
        """The Python ints of `range(*args)`.

        >>> list(Dataset.range(2, 9, 3))
        [2, 5, 8]
        """
        numbers = builtins.range(*args)
        return cls._of(Range(declare("range", name), (), numbers.start, numbers.stop, numbers.step))

    @classmethod
    def counter(cls, start: int = 0, step: int = 1, *, name: str | None = None) -> Dataset[int]:
        """The Python ints from `start`, without end.

        >>> list(Dataset.counter(10, -2).take(3))
        [10, 8, 6]
        """
        start, step = checks.integer("start", start), checks.integer("step", step)
        return cls._of(Counter(declare("counter", name), (), start, step))

    @classmethod
    def from_tensors(
        cls, value: U = checks.MISSING, name: str | None = None, *, tensors: U = checks.MISSING
    ) -> Dataset[U]:
        """One element: `value` itself.

        >>> list(Dataset.from_tensors([1, 2]))
        [[1, 2]]
        """
        value = checks.either("value", value, "tensors", tensors)
        return cls._of(FromTensors(declare("from_tensors", name), (), value))

    @overload
    @classmethod
    def from_tensor_slices(cls, value: list[U], name: str | None = None) -> Dataset[U]: ...
    @overload
    @classmethod
    def from_tensor_slices(
        cls, value: object = ..., name: str | None = None, *, tensors: object = ...
    ) -> Dataset[Any]: ...
    @classmethod
    def from_tensor_slices(
        cls, value: Any = checks.MISSING, name: str | None = None, *, tensors: Any = checks.MISSING
    ) -> Dataset[Any]:
        """The rows of `value`: its structure, with each leaf sliced along its first axis.

        Nothing is copied, so a row of an array is a view of it. A batch of rows is a copy.

        >>> list(Dataset.from_tensor_slices({"x": [1, 2], "y": ["a", "b"]}))
        [{'x': 1, 'y': 'a'}, {'x': 2, 'y': 'b'}]
        """
        value = checks.either("value", value, "tensors", tensors)
        value = structure.map_leaves(rows.sliceable, value)
        return cls._of(FromTensorSlices(declare("from_tensor_slices", name), (), value))

    @overload
    @classmethod
    def from_indexable(
        cls, source: Indexable[Awaitable[U]], **options: Unpack[IndexableOptions]
    ) -> Dataset[U]: ...
    @overload
    @classmethod
    def from_indexable(
        cls, source: Indexable[Result[U]], **options: Unpack[IndexableOptions]
    ) -> Dataset[U]: ...
    @classmethod
    def from_indexable(
        cls,
        source: Indexable[Any],
        *,
        num_parallel_calls: int | None = None,
        executor: AnyExecutor = "auto",
        name: str | None = None,
    ) -> Dataset[Any]:
        """`source[i]` for each `i` below `len(source)`, as for a PyTorch or Hugging Face dataset.

        It is indexed, so after `shuffle()`, `shard` or `skip` it reads only what it gives. It is
        called as `map` calls a function, with several indices at a time if it has `__getitems__`.

        >>> list(Dataset.from_indexable(list("abcdef")).skip(4))
        ['e', 'f']
        """
        kind = type(source)
        if not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
            raise TypeError(
                f"from_indexable needs __len__ and __getitem__, and this {kind.__name__} lacks "
                "one. For what can only be iterated over, use from_iterable."
            )
        if isinstance(source, str | bytes):
            raise TypeError("from_indexable takes a dataset. For a path, use a reader's index=.")
        is_table = hasattr(kind, "iloc") or hasattr(kind, "__arrow_c_stream__")
        if is_table and not hasattr(kind, "__getitems__"):
            raise TypeError(
                f"indexing a {kind.__name__} does not give its rows by position. Use from_arrow "
                "for a table or a frame, or from_tensor_slices for one column."
            )
        if isinstance(source, Mapping) and source and 0 not in source:
            raise TypeError(
                f"the keys of this {kind.__name__} are not positions. Use from_tensor_slices if "
                "its values are columns, or pick one of them if they are datasets."
            )
        options = checks.call_options(executor, num_parallel_calls)
        label = declare("from_indexable", name)
        return cls._of(FromIndexable(label, (), source, len(source), options))

    @classmethod
    def from_iterable(
        cls,
        iterable: Iterable[U] | AsyncIterable[U],
        *,
        executor: Executor = "auto",
        resume: Resume = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """The items of a sync or async iterable.

        A built-in container is read on the loop, any other sync iterable in one thread, and
        an async one in one task. An iterator is closed when the run ends, and a second run
        over it is an error: use `from_generator` to make a new one each time.

        >>> list(Dataset.from_iterable("abc"))
        ['a', 'b', 'c']
        """
        if not is_iterable(iterable):
            advice = "; for a function, use from_generator" if callable(iterable) else ""
            raise TypeError(f"cannot iterate over a {type(iterable).__name__}{advice}")
        fields = iterable, checks.executor(executor), checks.resume(resume), [False]
        label = declare("from_iterable", name)
        if doubt := foreign.doubt_of_iterating(iterable):
            label.warn(doubt)
        return cls._of(FromIterable(label, (), *fields))

    @classmethod
    def from_generator(
        cls,
        generator: Callable[..., Iterable[U] | AsyncIterable[U]],
        *,
        args: Sequence[Any] = (),
        output_signature: Any = None,
        executor: Executor = "auto",
        resume: Resume = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """The items of `generator(*args)`, which is called anew for each run.

        What it returns is read as by `from_iterable`. With `output_signature`, a structure of
        `Spec`s, each number or list of numbers is checked and converted to its dtype.

        >>> def countdown(n):
        ...     yield from range(n, 0, -1)
        >>> list(Dataset.from_generator(countdown, args=(3,)))
        [3, 2, 1]
        """
        if not callable(generator) and is_iterable(generator):
            raise TypeError(
                "from_generator takes the function, not its result: "
                "write from_generator(f, args=(x,)), or use from_iterable(f(x))"
            )
        if isinstance(args, str | bytes):
            raise TypeError(f"args must be a tuple of arguments: write args=({args!r},)")
        if output_signature is not None:
            checks.spec("output_signature", output_signature)
        function = checks.function("generator", generator, unpack=False)
        label = declare("from_generator", name, function)
        reading = checks.executor(executor), checks.resume(resume)
        return cls._of(FromGenerator(label, (), function, tuple(args), output_signature, *reading))

    @overload
    @classmethod
    def from_queue(
        cls,
        queue: asyncio.Queue[U | None],
        *,
        sentinel: None,
        ack: bool = False,
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    @classmethod
    def from_queue(
        cls,
        queue: asyncio.Queue[U],
        *,
        sentinel: object = ...,
        ack: bool = False,
        name: str | None = None,
    ) -> Dataset[U]: ...
    @classmethod
    def from_queue(
        cls,
        queue: asyncio.Queue[Any],
        *,
        sentinel: object = NO_SENTINEL,
        ack: bool = False,
        name: str | None = None,
    ) -> Dataset[Any]:
        """What is put in an `asyncio.Queue`, until `sentinel` or the queue's shutdown.

        `task_done` is called as each item is taken; or with `ack`, once all that was made from it
        is done, so that `queue.join()` waits for the whole pipeline. To stop without losing an item
        that has been taken, call `finish()` on the stream and read it to its end.

        >>> queue = asyncio.Queue()
        >>> for item in ("a", "b", None):
        ...     queue.put_nowait(item)
        >>> asyncio.run(Dataset.from_queue(queue, sentinel=None).collect())
        ['a', 'b']
        """
        if not isinstance(queue, asyncio.Queue):
            raise TypeError(
                f"from_queue takes an asyncio.Queue, not a {type(queue).__name__}. For a "
                "queue.Queue, use from_iterable(iter(queue.get, sentinel))."
            )
        return cls._of(FromQueue(declare("from_queue", name), (), queue, sentinel, bool(ack)))

    @classmethod
    def from_source(
        cls,
        source: Source[U],
        *,
        max_unacked: int = 10_000,
        retries: int = 0,
        backoff: Backoff | None = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """The elements of each page that `source.read()` gives, until it gives `None`.

        If the source has `ack`, that gets each message once all that was made from it is done, in
        lists and in order. No more than `max_unacked` are in the pipeline or waiting for that.

        A `read` or an `ack` that fails is tried `retries` more times, after `backoff(error,
        attempt)` seconds. It then ends the run with its error, whatever `ignore_errors` says.

        >>> class Letters:
        ...     pages = [["a", "b"], ["c"]]
        ...     async def read(self):
        ...         return self.pages.pop(0) if self.pages else None
        ...     async def ack(self, messages):
        ...         print("done:", messages)
        >>> asyncio.run(Dataset.from_source(Letters()).map(str.upper).collect())
        done: ['a', 'b', 'c']
        ['A', 'B', 'C']
        """
        # Not at the top, so that importing stays quick.
        from ops.operators.sources.from_source import FromSource

        if isinstance(source, type | io.IOBase) or not callable(getattr(source, "read", None)):
            raise TypeError(
                f"source must be an object whose method read() gives a list of elements, not "
                f"{source!r}. See pipeline.extend.Source. For an iterable, use from_iterable."
            )
        checks.optional_function("backoff", backoff)
        most = checks.integer("max_unacked", max_unacked, least=1)
        attempts = checks.integer("retries", retries, least=0)
        return cls._of(
            FromSource(declare("from_source", name), (), source, most, attempts, backoff)
        )
