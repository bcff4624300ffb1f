"""The operators that call a function for each element."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Hashable
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, TypeVarTuple, Unpack, overload

import numpy as np

from ops.calls.caller import Policy
from ops.calls.functions import Function
from ops.calls.map import Map
from ops.calls.parallel_map import ParallelMap
from ops.calls.steps import FilterStep, KeyStep, Step
from ops.elements.spec import conform
from ops.operators.filters import TakeWhileStep, UniqueStep
from ops.operators.scan import ScanStep
from ops.operators.slicing import Enumerate
from ops.remote.pool import Remote
from ops.runtime.run import Scope
from ops.runtime.seed import Seed
from ops.runtime.stage import Source, Stage
from pipeline.dsl import checks
from pipeline.dsl.base import AnyExecutor, Base, own
from pipeline.plan import UNKNOWN, Order, declare

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

T = TypeVar("T", covariant=True)
U = TypeVar("U")
S = TypeVar("S")
Ts = TypeVarTuple("Ts")

RetryOn = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Any], object]


class CallOptions(TypedDict, total=False):
    """The keyword-only options of `map`."""

    executor: AnyExecutor
    key: Callable[..., Hashable] | None
    timeout: float | None
    retries: int
    retry_on: RetryOn
    name: str | None


class MapOptions(CallOptions, total=False):
    """All the options of `map`."""

    num_parallel_calls: int | None
    deterministic: bool | None


class Elementwise(Base[T]):
    @overload
    def map(
        self,
        map_func: Callable[[T], Coroutine[Any, Any, U]],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        **options: Unpack[CallOptions],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self,
        map_func: Callable[[T], U],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        **options: Unpack[CallOptions],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self: Elementwise[tuple[*Ts]],
        map_func: Callable[[*Ts], Coroutine[Any, Any, U]],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        **options: Unpack[CallOptions],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self: Elementwise[tuple[*Ts]],
        map_func: Callable[[*Ts], U],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        **options: Unpack[CallOptions],
    ) -> Dataset[U]: ...
    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        *,
        executor: AnyExecutor = "auto",
        key: Callable[..., Hashable] | None = None,
        timeout: float | None = None,
        retries: int = 0,
        retry_on: RetryOn = Exception,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Replace each element with `map_func(element)`, which may be sync or async.

        Up to `num_parallel_calls` calls run at once, and results keep their order unless
        `deterministic` is false. Elements with equal `key(element)` run one after another,
        retries included, and hold no slot while they wait.

        An attempt fails with `TimeoutError` after `timeout` seconds; a sync call cannot be
        interrupted, and keeps its slot until it returns. A failed call is made again up to
        `retries` times, with backoff, if its error matches `retry_on`: types or a predicate.

        With `executor="process"` or a `RayExecutor`, the calls are made in other processes, on
        pickled copies of the function and the elements. `AUTOTUNE` then uses every core or worker.

        >>> async def double(x):
        ...     return 2 * x
        >>> list(Dataset.range(4).map(double, num_parallel_calls=2))
        [0, 2, 4, 6]
        """
        function = checks.function("map_func", map_func)
        local, remote = checks.any_executor(executor)
        step = Step(function, local, declare("map", name, function))
        policy = _policy(timeout, retries, retry_on)
        return self._calling(
            step, remote, num_parallel_calls, deterministic, key, policy, spec=None
        )

    @overload
    def filter(
        self, predicate: Callable[[T], object], **options: Unpack[MapOptions]
    ) -> Dataset[T]: ...
    @overload
    def filter(
        self: Elementwise[tuple[*Ts]],
        predicate: Callable[[*Ts], object],
        **options: Unpack[MapOptions],
    ) -> Dataset[tuple[*Ts]]: ...
    def filter(
        self,
        predicate: Callable[..., object],
        *,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = True,
        executor: AnyExecutor = "auto",
        key: Callable[..., Hashable] | None = None,
        timeout: float | None = None,
        retries: int = 0,
        retry_on: RetryOn = Exception,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Keep the elements for which `predicate` is true. The options are those of `map`.

        >>> list(Dataset.range(6).filter(lambda x: x % 2))
        [1, 3, 5]
        """
        function = checks.function("predicate", predicate)
        local, remote = checks.any_executor(executor)
        step = FilterStep(function, local, declare("filter", name, function))
        policy = _policy(timeout, retries, retry_on)
        return self._calling(
            step, remote, num_parallel_calls, deterministic, key, policy, cardinality=UNKNOWN
        )

    @overload
    def random_map(
        self,
        map_func: Callable[[T, np.random.Generator], Coroutine[Any, Any, U]],
        seed: int | None = None,
        **options: Unpack[MapOptions],
    ) -> Dataset[U]: ...
    @overload
    def random_map(
        self,
        map_func: Callable[[T, np.random.Generator], U],
        seed: int | None = None,
        **options: Unpack[MapOptions],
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
        timeout: float | None = None,
        retries: int = 0,
        retry_on: RetryOn = Exception,
        name: str | None = None,
    ) -> Dataset[Any]:
        """As `map`, but call `map_func(element, generator)` with a numpy `Generator`.

        The generator depends on the seed, the epoch and the element's position, never on
        timing or parallelism. A retry gets the same numbers again.

        >>> noisy = Dataset.range(3).random_map(lambda x, rng: x + rng.random(), seed=1)
        >>> [int(x) for x in noisy]
        [0, 1, 2]
        """
        function = checks.function("map_func", map_func, unpack=False).adapted(_with_generator)
        label = declare("random_map", name, function)
        local, remote = checks.any_executor(executor)
        step = Step(function, local, label, paired=True)
        policy = _policy(timeout, retries, retry_on)
        drawn, shards = Seed(checks.optional_integer("seed", seed)), self._node.shards

        def number(scope: Scope, upstream: Stage[Any]) -> Stage[Any]:
            # An element's number, with this pass's key in its upper half, seeds its generator.
            return Enumerate(scope, upstream, drawn.key(scope, "map", shards, renew=True) << 64)

        return self._calling(
            step,
            remote,
            num_parallel_calls,
            deterministic,
            key,
            policy,
            number,
            spec=None,
            kept=drawn,
            arguments={"seed": drawn.given},
        )

    @overload
    def scan(
        self,
        initial_state: S,
        scan_func: Callable[[S, T], Coroutine[Any, Any, tuple[S, U]]],
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def scan(
        self, initial_state: S, scan_func: Callable[[S, T], tuple[S, U]], name: str | None = None
    ) -> Dataset[U]: ...
    def scan(
        self, initial_state: Any, scan_func: Callable[[Any, T], Any], name: str | None = None
    ) -> Dataset[Any]:
        """Give the outputs of `state, output = scan_func(state, element)`.

        Each run starts from its own deep copy of `initial_state`.

        >>> list(Dataset.range(1, 5).scan(0, lambda total, x: (total + x, total + x)))
        [1, 3, 6, 10]
        """
        function = checks.function("scan_func", scan_func, unpack=False)
        label = declare("scan", name, function)
        return self._step(ScanStep(function, "auto", label, state=initial_state), spec=None)

    def take_while(self, predicate: Callable[..., object], name: str | None = None) -> Dataset[T]:
        """End at the first element for which `predicate` is false, and stop the work upstream.

        >>> list(Dataset.counter().take_while(lambda x: x < 3))
        [0, 1, 2]
        """
        function = checks.function("predicate", predicate)
        step = TakeWhileStep(function, "auto", declare("take_while", name, function))
        return self._step(step, cardinality=UNKNOWN)

    def unique(
        self,
        *,
        key: Callable[..., Hashable] | None = None,
        max_size: int | None = None,
        name: str | None = None,
    ) -> Dataset[T]:
        """Drop an element if it, or its `key(element)`, has been seen before.

        With `max_size`, only that many of the most recently seen keys are remembered.

        >>> list(Dataset.from_iterable([1, 2, 1, 3, 2]).unique())
        [1, 2, 3]
        """
        max_size = checks.optional_integer("max_size", max_size, least=1)
        function = Function(hash) if key is None else checks.function("key", key)
        step = UniqueStep(
            function,
            "inline" if key is None else "auto",
            declare("unique", name),
            keyed=key is not None,
            max_size=max_size,
        )
        return self._step(step, cardinality=UNKNOWN, arguments={"max_size": max_size})

    def ensure_spec(self, spec: Any, *, name: str | None = None) -> Dataset[T]:
        """Fail each element that does not match `spec`, a structure of `Spec`s.

        Elements pass unchanged. An array must have exactly the dtype; Python's numbers and
        lists of them need only fit it. `spec` becomes the `element_spec`.

        >>> list(Dataset.from_tensors([1, 2]).ensure_spec(Spec([None], "int32")))
        [[1, 2]]
        """
        checks.spec("spec", spec)
        label = declare("ensure_spec", name)
        return self._step(own(lambda item: conform(spec, item, convert=False), label), spec=spec)

    def _calling(
        self,
        step: Step,
        remote: Remote | None,
        parallelism: int | None,
        deterministic: bool | None,
        key: Callable[..., Hashable] | None,
        policy: Policy | None,
        prepare: Callable[[Scope, Stage[Any]], Stage[Any]] | None = None,
        **fields: Any,
    ) -> Dataset[Any]:
        """Add `step` with the options of `map`. `prepare` pairs each element with a number."""
        keys = None
        if key is not None:
            function = checks.function("key", key)
            if prepare is not None:
                function = function.on_part(1)
            if parallelism is not None:  # Otherwise all calls run one after another anyway.
                keys = KeyStep(function, "auto", step.label, paired=prepare is not None)
        if parallelism is not None:
            parallelism = checks.tunable("num_parallel_calls", parallelism)
        elif policy is None and prepare is None and keys is None and remote is None:
            return self._step(step, **fields)
        ordered = parallelism is None or deterministic is None or bool(deterministic)

        def build(scope: Scope, source: Source) -> Stage[Any]:
            upstream = source(scope)
            if prepare is not None:
                upstream = prepare(scope, upstream)
            if keys is not None:
                upstream = Map(scope, upstream, [keys])
            if remote is not None:
                return _on_workers(
                    scope, upstream, step, policy, remote, parallelism, ordered, keys is not None
                )
            if parallelism is None:
                return Map(scope, upstream, [step], policy)
            return ParallelMap(
                scope,
                upstream,
                step,
                policy,
                parallelism=parallelism,
                ordered=ordered,
                keyed=keys is not None,
            )

        if keys is not None:
            fields["arguments"] = {**fields.get("arguments", {}), "key": keys.function.name}
        return self._then(
            step.label,
            build,
            order=self._node.order if ordered else Order.SLOPPY,
            tuning={
                "num_parallel_calls": parallelism,
                "executor": remote or ("task" if step.function.is_async else step.executor),
                "sloppy": not ordered,
                "timeout": policy and policy.timeout,
                "retries": (policy and policy.retries) or None,
            },
            **fields,
        )


def _on_workers(
    scope: Scope,
    upstream: Stage[Any],
    step: Step,
    policy: Policy | None,
    executor: Remote,
    parallelism: int | None,
    ordered: bool,
    keyed: bool,
) -> Stage[Any]:
    # Not at the top, since these need an extra.
    from ops.remote.keyed_map import KeyedRemoteMap
    from ops.remote.lanes import Lanes
    from ops.remote.map import RemoteMap

    lanes = Lanes(scope, step, policy, executor, parallelism or 1)
    if keyed:
        return KeyedRemoteMap(scope, upstream, step, lanes, ordered=ordered)
    lazy = parallelism is None and scope.frugal
    return RemoteMap(scope, upstream, step, lanes, ordered=ordered, lazy=lazy)


def _with_generator(call: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda pair: call(pair[1], np.random.Generator(np.random.PCG64(pair[0])))


def _policy(timeout: float | None, retries: int, retry_on: RetryOn) -> Policy | None:
    retries = checks.integer("retries", retries, least=0)
    if timeout is not None:
        timeout = checks.seconds("timeout", timeout, positive=True)
    if callable(retry_on) and not isinstance(retry_on, type):
        policy = Policy(timeout, retries, retry_on)
    else:
        types = checks.error_types("retry_on", retry_on)
        policy = Policy(timeout, retries, lambda error: isinstance(error, types))
    return policy if retries or timeout else None
