"""The operators that gather elements into lists: by position, by key or by time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from ops.calls.map import Map
from ops.calls.steps import EffectStep, KeyStep
from ops.errors import _LateError
from ops.operators.flat_map import FlatMap
from ops.operators.ignore_errors import IgnoreErrors
from ops.operators.inner import OpenStep
from ops.operators.window import GroupByKey, Window, WindowSizeStep
from ops.runtime.run import Scope
from ops.runtime.stage import Source, Stage
from pipeline.dsl import checks
from pipeline.dsl.base import Base, finite, own
from pipeline.dsl.nesting import Inner
from pipeline.plan import UNKNOWN, Order, declare, over

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

T = TypeVar("T", covariant=True)
U = TypeVar("U")


class Windowing(Base[T]):
    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Dataset[list[T]]:
        """Start a list of `size` every `shift` elements, taking every `stride`-th from there.

        >>> list(Dataset.range(5).window(3, shift=1, drop_remainder=True))
        [[0, 1, 2], [1, 2, 3], [2, 3, 4]]
        """
        size = checks.integer("size", size, least=1)
        step = checks.optional_integer("shift", shift, least=1) or size
        stride = checks.integer("stride", stride, least=1)
        short = (size - 1) * stride if drop_remainder else 0
        return self._then(
            declare("window", name),
            over(Window, size, step, stride, drop_remainder),
            arguments={
                "size": size,
                "shift": step,
                "stride": stride,
                "drop_remainder": drop_remainder,
            },
            cardinality=finite(self._node.cardinality, lambda n: max(0, -((short - n) // step))),
            spec=None,
        )

    def group_by_window(
        self,
        key_func: Callable[..., Any],
        reduce_func: Callable[[Any, list[T]], Inner[U]],
        window_size: int | None = None,
        window_size_func: Callable[[Any], Any] | None = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """Gather elements by key, and give the elements of each `reduce_func(key, window)`.

        A window is a list of `window_size` elements, or of `window_size_func(key)`. At the end
        the unfinished windows follow, in the order of their keys.

        >>> sums = Dataset.range(6).group_by_window(lambda x: x % 2, lambda _, xs: [sum(xs)], 2)
        >>> list(sums)
        [2, 4, 4, 5]
        """
        if (window_size is None) == (window_size_func is None):
            raise ValueError("pass either window_size or window_size_func")
        label = declare("group_by_window", name)
        keys = KeyStep(checks.function("key_func", key_func), "auto", label)
        function = checks.function("reduce_func", reduce_func, unpack=False).on_both()
        reduce = OpenStep(function, "auto", label, resume=None)
        if window_size_func is None:
            size = checks.integer("window_size", window_size, least=1)
            sizes = own(lambda pair: (size, pair), label)
        else:
            function = checks.function("window_size_func", window_size_func, unpack=False).on_part(
                0
            )
            sizes = WindowSizeStep(function, "auto", label, paired=True)

        def build(scope: Scope, source: Source) -> Stage[Any]:
            sized = Map(scope, Map(scope, source(scope), [keys]), [sizes])
            return FlatMap(scope, GroupByKey(scope, sized), reduce)

        arguments = {"window_size": window_size}
        return self._then(label, build, arguments=arguments, cardinality=UNKNOWN, spec=None)

    def window_by_time(
        self,
        seconds: float,
        *,
        key: Callable[..., Hashable] | None = None,
        timestamp: Callable[..., float | datetime | Any] | None = None,
        lateness: float = 0.0,
        on_late: Callable[..., object] | None = None,
        name: str | None = None,
    ) -> Dataset[tuple[Any, float, list[T]]]:
        """Give `(key, start, elements)` for each key, in windows aligned to `seconds`.

        By default time is the loop's clock as an element arrives, and a window closes when its
        time is up. With `timestamp`, which gives seconds or a `datetime`, it closes once any
        key has an element `lateness` past its end. An element for a closed window then goes
        to `on_late`, or fails with `ValueError`.

        >>> list(Dataset.from_iterable([1, 4, 12]).window_by_time(10, timestamp=float))
        [(None, 0.0, [1, 4]), (None, 10.0, [12])]
        """
        # Not at the top, so that importing stays quick.
        from ops.operators.time_windows import TimestampStep, TimeWindows

        seconds = checks.seconds("seconds", seconds, positive=True)
        lateness = checks.seconds("lateness", lateness)
        if timestamp is None and (lateness or on_late is not None):
            raise ValueError("lateness and on_late need timestamp=: no element can arrive late")
        label = declare("window_by_time", name)
        keys = own(lambda _: None, label, KeyStep)
        if key is not None:
            keys = KeyStep(checks.function("key", key), "auto", label)
        times = late = None
        if timestamp is not None:
            function = checks.function("timestamp", timestamp).on_part(1)
            times = TimestampStep(
                function,
                "auto",
                label,
                seconds=seconds,
                lateness=lateness,
                handled=on_late is not None,
            )
        if on_late is not None:
            function = checks.function("on_late", on_late).on_part(1)
            late = EffectStep(function, "auto", label, paired=True)

        def build(scope: Scope, source: Source) -> Stage[Any]:
            stage: Stage[Any] = Map(scope, source(scope), [keys])
            if times is None:
                return TimeWindows(scope, stage, seconds, None)
            stage = Map(scope, stage, [times])
            if late is not None:
                stage = IgnoreErrors(scope, stage, (_LateError,), late)
            return TimeWindows(scope, stage, seconds, lateness)

        return self._then(
            label,
            build,
            arguments={
                "seconds": seconds,
                "lateness": None if times is None else lateness,
                "on_late": late is not None,
            },
            cardinality=UNKNOWN,
            spec=None,
            order=Order.SLOPPY if times is None else self._node.order,
        )
