"""The operator that groups elements by time."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from pipeline.dsl import checks
from pipeline.dsl.base import Base, OfElement, T, declare
from pipeline.dsl.checks import Seconds

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


_MAX_OVERLAP = 100_000
"""The most windows that one element may be in. It is put into all of them at once."""


class TimeWindows(Base[T]):
    def window_by_time(
        self,
        seconds: Seconds,
        *,
        key: OfElement[T, Hashable] | None = None,
        timestamp: OfElement[T, object] | None = None,
        lateness: Seconds = 0.0,
        on_late: OfElement[T, object] | None = None,
        shift: Seconds | None = None,
        idle: Seconds | None = None,
        max_ahead: Seconds | None = None,
        partition: OfElement[T, Hashable] | None = None,
        num_partitions: int | None = None,
        name: str | None = None,
    ) -> Dataset[tuple[Any, float, list[T]]]:
        """Give `(key, start, elements)` for each key, in windows that last for `seconds`.

        A window starts at each multiple of `shift`, which is `seconds` by default. Time is the
        loop's clock as an element arrives, and a window closes when its time is up.

        With `timestamp`, which gives seconds or a `datetime`, a window closes once any key has an
        element `lateness` past its end. An element whose windows have all closed goes to
        `on_late`, or fails with `ValueError`. So does one that is more than `max_ahead` beyond the
        latest time, unless those after it bear it out.

        With `partition`, each partition has its own latest time, and the least of them closes
        windows, once `num_partitions` have been seen. After `idle` seconds of silence a partition
        holds nothing back, and when all are silent event time goes on by the clock.

        >>> times = Dataset.from_iterable([1, 6, 12])
        >>> list(times.window_by_time(10, timestamp=float))
        [(None, 0.0, [1, 6]), (None, 10.0, [12])]
        >>> [window for _, _, window in times.window_by_time(10, shift=5, timestamp=float)]
        [[1], [1, 6], [6, 12], [12]]
        """
        # Not at the top, so that importing stays quick.
        from ops.operators.time_windows.operator import WindowByTime

        seconds = checks.seconds("seconds", seconds, positive=True)
        lateness = checks.seconds("lateness", lateness)
        shift, idle = _positive_seconds("shift", shift), _positive_seconds("idle", idle)
        max_ahead = _positive_seconds("max_ahead", max_ahead)
        count = checks.optional_integer("num_partitions", num_partitions, least=1)
        if shift is not None and seconds > shift * _MAX_OVERLAP:
            raise ValueError(
                f"shift={shift:g} would put each element into more than {_MAX_OVERLAP:,} windows "
                f"of {seconds:g} seconds. Raise it."
            )
        if count is not None and partition is None:
            raise ValueError("num_partitions needs partition=, which tells an element's partition")
        if timestamp is None:
            if lateness or on_late is not None:
                raise ValueError("lateness and on_late need timestamp=: no element can arrive late")
            if idle or max_ahead or partition is not None:
                raise ValueError(
                    "idle, max_ahead and partition need timestamp=: without it, the clock alone "
                    "closes windows"
                )
        return self._then(
            declare("window_by_time", name),
            WindowByTime,
            seconds,
            None if shift == seconds else shift,
            checks.optional_function("key", key),
            checks.optional_function("timestamp", timestamp),
            None if timestamp is None else lateness,
            checks.optional_function("on_late", on_late),
            checks.optional_function("partition", partition),
            max_ahead,
            count,
            idle,
        )


def _positive_seconds(name: str, value: Seconds | None) -> float | None:
    return None if value is None else checks.seconds(name, value, positive=True)
