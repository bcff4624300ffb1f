"""The operator that groups elements by time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pipeline.dsl import checks
from pipeline.dsl.base import Base, T, declare

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


class TimeWindows(Base[T]):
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
