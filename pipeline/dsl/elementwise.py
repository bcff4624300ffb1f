"""The operators that call a function for each element, on any number of elements at once."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Protocol,
    TypeAlias,
    TypeGuard,
    TypeVarTuple,
    Unpack,
    overload,
)

import numpy as np

from ops.calls import Backoff
from ops.calls.options import Batching
from ops.operators.batch import STACK
from ops.operators.map import Filter, Map, RandomMap
from ops.operators.map_batch import MapBatch
from ops.plan import Seed
from pipeline.dsl import checks
from pipeline.dsl.base import Base, Result, T, U, declare
from pipeline.dsl.call_options import (
    AnyLimit,
    BatchOptions,
    ErrorMatch,
    KeywordOptions,
    MapOptions,
    OnError,
    checked_policy,
    error_match,
)
from pipeline.dsl.checks import AnyExecutor, Seconds

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

Ts = TypeVarTuple("Ts")


class _Array(Protocol):
    def __array__(self) -> Any: ...


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


Arrays: TypeAlias = _Array | _Dataclass | Mapping[Any, Any] | tuple[Any, ...]
"""A batch that is cut along its first axis, into rows of which the types tell nothing."""


class Elementwise(Base[T]):
    @overload
    def map(
        self,
        map_func: Callable[[T], Awaitable[U]],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        **options: Unpack[KeywordOptions[T]],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self,
        map_func: Callable[[T], Result[U]],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        **options: Unpack[KeywordOptions[T]],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self: Elementwise[tuple[*Ts]],
        map_func: Callable[[*Ts], Awaitable[U]],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        **options: Unpack[KeywordOptions[T]],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self: Elementwise[tuple[*Ts]],
        map_func: Callable[[*Ts], Result[U]],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        **options: Unpack[KeywordOptions[T]],
    ) -> Dataset[U]: ...
    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        *,
        executor: AnyExecutor = "auto",
        key: Callable[..., Hashable] | None = None,
        timeout: Seconds | None = None,
        retries: int = 0,
        retry_on: ErrorMatch = Exception,
        backoff: Backoff | None = None,
        limit: AnyLimit = None,
        on_error: OnError = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Replace each element with `map_func(element)`, which may be sync or async.

        Up to `num_parallel_calls` calls run at once, and results keep their order unless
        `deterministic` is false. Elements with equal `key(element)` run one after another,
        retries included, and hold no slot while they wait.

        An attempt fails with `TimeoutError` after `timeout` seconds; a sync call cannot be
        interrupted, and keeps its slot until it returns. A failed call is made again up to
        `retries` times if its error matches `retry_on`: types or a predicate. In between it
        waits `backoff(error, attempt)` seconds. By default that doubles from 0.1 to 10, and obeys
        a `Retry-After` header on the error, which also pauses the limits.

        Every attempt waits for `limit`, a `RateLimit` or a list of them, before its `timeout`
        begins. `on_error(error, element)` takes the elements that fail in this stage, in order,
        and they are dropped.

        With `executor="process"`, a `ProcessExecutor` or a `RayExecutor`, the calls are made in
        other processes, on pickled copies of the function and the elements. `AUTOTUNE` then uses
        every core or worker, and a worker whose call hangs past `timeout` is replaced.

        >>> async def double(x):
        ...     return 2 * x
        >>> list(Dataset.range(4).map(double, num_parallel_calls=2))
        [0, 2, 4, 6]
        """
        function = checks.function("map_func", map_func)
        policy = checked_policy(timeout, retries, retry_on, backoff, limit)
        options = checks.call_options(
            executor, num_parallel_calls, deterministic, key, policy, on_error
        )
        return self._then(declare("map", name, function), Map, function, options)

    @overload
    def map_batch(
        self,
        batch_func: Callable[[list[T]], Arrays | Awaitable[Arrays]],
        batch_size: int,
        **options: Unpack[BatchOptions[T]],
    ) -> Dataset[Any]: ...
    @overload
    def map_batch(
        self,
        batch_func: Callable[[list[T]], Awaitable[Sequence[U | Exception]]],
        batch_size: int,
        **options: Unpack[BatchOptions[T]],
    ) -> Dataset[U]: ...
    @overload
    def map_batch(
        self,
        batch_func: Callable[[list[T]], Sequence[U | Exception]],
        batch_size: int,
        **options: Unpack[BatchOptions[T]],
    ) -> Dataset[U]: ...
    @overload
    def map_batch(
        self,
        batch_func: Callable[[Any], Any],
        batch_size: int,
        *,
        collate: Callable[[list[T]], Any] | None,
        **options: Unpack[BatchOptions[T]],
    ) -> Dataset[Any]: ...
    def map_batch(
        self,
        batch_func: Callable[[Any], Any],
        batch_size: int,
        *,
        wait: Seconds | None = None,
        collate: Callable[[list[T]], Any] | None = list,
        split_on: ErrorMatch = (),
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        executor: AnyExecutor = "auto",
        key: Callable[..., Hashable] | None = None,
        timeout: Seconds | None = None,
        retries: int = 0,
        retry_on: ErrorMatch = Exception,
        backoff: Backoff | None = None,
        limit: AnyLimit = None,
        on_error: OnError = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Call `batch_func` on lists of up to `batch_size` elements, and give each result alone.

        It returns one result for each element, in order: a list, or a structure of arrays. An
        exception in a result's place fails that element, and one that it raises fails them all.
        But a batch whose error matches `split_on`, types or a predicate, is halved until the bad
        elements stand alone. `wait` closes a batch that many seconds after its first element.
        `collate` makes the function's argument of the list, and `None` stacks it as `batch` does.

        The other options are those of `map`. `key`, `on_error` and a limit's cost function still
        get single elements, and a batch waits for each earlier one with which it shares a key.

        >>> def parse(texts):
        ...     return [int(text) for text in texts]
        >>> texts = Dataset.from_iterable(["1", "x", "3"])
        >>> list(texts.map_batch(parse, 100, split_on=ValueError, on_error=lambda *_: None))
        [1, 3]
        """
        function = checks.function("batch_func", batch_func, unpack=False)
        size = checks.integer("batch_size", batch_size, least=1)
        seconds = None if wait is None else checks.seconds("wait", wait)
        collator = checks.optional_function("collate", collate, unpack=False) or STACK
        batching = Batching(collator, error_match("split_on", split_on))
        policy = checked_policy(timeout, retries, retry_on, backoff, limit, batching)
        options = checks.call_options(
            executor, num_parallel_calls, deterministic, key, policy, on_error
        )
        label = declare("map_batch", name, function)
        return self._then(label, MapBatch, function, options, size, seconds)

    @overload  # For a predicate that returns `Any`, which would otherwise pass for a `TypeGuard`.
    def filter(
        self, predicate: Callable[[T], None], **options: Unpack[MapOptions[T]]
    ) -> Dataset[T]: ...
    @overload
    def filter(  # type: ignore[overload-overlap]
        self, predicate: Callable[[T], TypeGuard[U]], **options: Unpack[MapOptions[T]]
    ) -> Dataset[U]: ...
    @overload
    def filter(
        self, predicate: Callable[[T], object], **options: Unpack[MapOptions[T]]
    ) -> Dataset[T]: ...
    @overload
    def filter(
        self: Elementwise[tuple[*Ts]],
        predicate: Callable[[*Ts], object],
        **options: Unpack[MapOptions[T]],
    ) -> Dataset[tuple[*Ts]]: ...
    def filter(
        self,
        predicate: Callable[..., object],
        *,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        executor: AnyExecutor = "auto",
        key: Callable[..., Hashable] | None = None,
        timeout: Seconds | None = None,
        retries: int = 0,
        retry_on: ErrorMatch = Exception,
        backoff: Backoff | None = None,
        limit: AnyLimit = None,
        on_error: OnError = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Keep the elements for which `predicate` is true. The options are those of `map`.

        >>> list(Dataset.range(6).filter(lambda x: x % 2))
        [1, 3, 5]
        """
        function = checks.function("predicate", predicate)
        policy = checked_policy(timeout, retries, retry_on, backoff, limit)
        options = checks.call_options(
            executor, num_parallel_calls, deterministic, key, policy, on_error
        )
        return self._then(declare("filter", name, function), Filter, function, options)

    @overload
    def random_map(
        self,
        map_func: Callable[[T, np.random.Generator], Awaitable[U]],
        seed: int | None = None,
        **options: Unpack[MapOptions[T]],
    ) -> Dataset[U]: ...
    @overload
    def random_map(
        self,
        map_func: Callable[[T, np.random.Generator], Result[U]],
        seed: int | None = None,
        **options: Unpack[MapOptions[T]],
    ) -> Dataset[U]: ...
    def random_map(
        self,
        map_func: Callable[[T, np.random.Generator], Any],
        seed: int | None = None,
        *,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        executor: AnyExecutor = "auto",
        key: Callable[..., Hashable] | None = None,
        timeout: Seconds | None = None,
        retries: int = 0,
        retry_on: ErrorMatch = Exception,
        backoff: Backoff | None = None,
        limit: AnyLimit = None,
        on_error: OnError = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """As `map`, but call `map_func(element, generator)` with a numpy `Generator`.

        The generator depends on the seed, the epoch and the element's position, never on
        timing or parallelism. A retry gets the same numbers again.

        >>> noisy = Dataset.range(3).random_map(lambda x, rng: x + rng.random(), seed=1)
        >>> [int(x) for x in noisy]
        [0, 1, 2]
        """
        function = checks.function("map_func", map_func, unpack=False)
        policy = checked_policy(timeout, retries, retry_on, backoff, limit)
        options = checks.call_options(
            executor, num_parallel_calls, deterministic, key, policy, on_error
        )
        drawn = Seed(checks.optional_integer("seed", seed), renews=True)
        label = declare("random_map", name, function)
        return self._then(label, RandomMap, function, options, drawn)
