"""The operators that gather elements into lists: by position, by key or by time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from datetime import datetime
from typing import TYPE_CHECKING, Any

from ops.operators.grouping import GroupByWindow
from ops.operators.window import Window
from pipeline.dsl import checks
from pipeline.dsl.base import Base, T, U, declare
from pipeline.dsl.nesting import Inner

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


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
        return self._then(declare("window", name), Window, size, step, stride, drop_remainder)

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
        key = checks.function("key_func", key_func)
        reduce = checks.function("reduce_func", reduce_func, unpack=False)
        size = checks.optional_integer("window_size", window_size, least=1)
        sizes = checks.optional_function("window_size_func", window_size_func, unpack=False)
        return self._then(declare("group_by_window", name), GroupByWindow, key, reduce, size, sizes)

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
        from ops.operators.time_windows import WindowByTime

        seconds = checks.seconds("seconds", seconds, positive=True)
        lateness = checks.seconds("lateness", lateness)
        if timestamp is None and (lateness or on_late is not None):
            raise ValueError("lateness and on_late need timestamp=: no element can arrive late")
        keys = checks.optional_function("key", key)
        times = checks.optional_function("timestamp", timestamp)
        late = lateness if times else None, checks.optional_function("on_late", on_late)
        label = declare("window_by_time", name)
        return self._then(label, WindowByTime, seconds, keys, times, *late)
