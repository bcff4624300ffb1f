"""The operators that look at one element after another, and may remember what they have seen."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Hashable
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, overload

from ops.calls import Executor
from ops.operators.filters import EnsureSpec, TakeWhile, Unique
from ops.operators.scan import Scan
from ops.operators.transform import UserTransform
from pipeline.dsl import checks
from pipeline.dsl.base import Base, OfElement, T, U, declare
from pipeline.extend import Transform

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

S = TypeVar("S")
Ts = TypeVarTuple("Ts")


class Sequential(Base[T]):
    @overload
    def scan(
        self,
        initial_state: S,
        scan_func: Callable[[S, T], Awaitable[tuple[S, U]]],
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def scan(
        self, initial_state: S, scan_func: Callable[[S, T], tuple[S, U]], name: str | None = None
    ) -> Dataset[U]: ...
    @overload  # For an empty container, whose type only the function tells.
    def scan(
        self,
        initial_state: Collection[Any] | None,
        scan_func: Callable[[S, T], tuple[S, U] | Awaitable[tuple[S, U]]],
        name: str | None = None,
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
        return self._then(declare("scan", name, function), Scan, function, initial_state)

    def transform(
        self,
        factory: Callable[[], Transform[T, U] | Awaitable[Transform[T, U]]],
        *,
        executor: Executor = "auto",
        name: str | None = None,
    ) -> Dataset[U]:
        """Run an operator of your own: an object that `factory()` makes for each pass.

        It gives the elements of each `process(element)`, and then those of `flush()`. Calls are
        made one after another, and all that one call gives is held at once. An error fails that
        call, after what it had yielded. See `pipeline.extend.Transform`.

        >>> class Differences:
        ...     last = 0
        ...     def process(self, x):
        ...         yield x - self.last
        ...         self.last = x
        >>> list(Dataset.from_iterable([1, 4, 9]).transform(Differences))
        [1, 3, 5]
        """
        if not isinstance(factory, type) and hasattr(factory, "process"):
            raise TypeError(
                "transform takes a factory, so that each run has an object of its own: write "
                f"transform({type(factory).__name__}), or transform(lambda: ...) to pass arguments"
            )
        function = checks.function("factory", factory, unpack=False)
        label = declare("transform", name, function)
        return self._then(label, UserTransform, function, checks.executor(executor))

    @overload
    def take_while(
        self, predicate: Callable[[T], object], name: str | None = None
    ) -> Dataset[T]: ...
    @overload
    def take_while(
        self: Sequential[tuple[*Ts]], predicate: Callable[[*Ts], object], name: str | None = None
    ) -> Dataset[tuple[*Ts]]: ...
    def take_while(self, predicate: Callable[..., object], name: str | None = None) -> Dataset[Any]:
        """End at the first element for which `predicate` is false, and stop the work upstream.

        >>> list(Dataset.counter().take_while(lambda x: x < 3))
        [0, 1, 2]
        """
        function = checks.function("predicate", predicate)
        return self._then(declare("take_while", name, function), TakeWhile, function)

    def unique(
        self,
        *,
        key: OfElement[T, Hashable] | None = None,
        max_size: int | None = None,
        name: str | None = None,
    ) -> Dataset[T]:
        """Drop an element if it, or its `key(element)`, has been seen before.

        With `max_size`, only that many of the most recently seen keys are remembered.

        >>> list(Dataset.from_iterable([1, 2, 1, 3, 2]).unique())
        [1, 2, 3]
        """
        max_size = checks.optional_integer("max_size", max_size, least=1)
        function = checks.optional_function("key", key)
        return self._then(declare("unique", name), Unique, function, max_size)

    def ensure_spec(self, spec: Any, *, name: str | None = None) -> Dataset[T]:
        """Fail each element that does not match `spec`, a structure of `Spec`s.

        Elements pass unchanged. An array must have exactly the dtype; Python's numbers and
        lists of them need only fit it. `spec` becomes the `element_spec`.

        >>> list(Dataset.from_tensors([1, 2]).ensure_spec(Spec([None], "int32")))
        [[1, 2]]
        """
        return self._then(declare("ensure_spec", name), EnsureSpec, checks.spec("spec", spec))
