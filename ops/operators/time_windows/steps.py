"""The steps that find an element's time and its partition."""

import copy
import math
from collections.abc import Hashable
from datetime import datetime
from typing import Any, NamedTuple, Self

import numpy as np

from ops.calls import Function, Keyed, Step
from ops.calls.steps import new_record
from ops.operators.time_windows.grid import Grid
from ops.runtime import Label


class Timed(NamedTuple):
    """An element with its time and its key."""

    time: float
    key: Hashable
    element: Any


class Event(NamedTuple):
    """An element with its time, its key and its partition."""

    time: float
    key: Hashable
    element: Any
    partition: Hashable


def _as_seconds(timestamp: Any) -> float:
    seconds = math.nan
    if type(timestamp) is float:
        seconds = timestamp
    elif isinstance(timestamp, datetime):
        seconds = timestamp.timestamp()
    elif isinstance(timestamp, np.datetime64):
        seconds = float((timestamp - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    else:
        try:  # noqa: SIM105 (`contextlib.suppress` is too slow for this path.)
            seconds = float(timestamp)
        except (TypeError, ValueError):
            pass
    if not abs(seconds) < 1e100:  # So that dividing by a window cannot overflow.
        raise ValueError(
            f"a timestamp must be a datetime or a finite number of seconds, not {timestamp!r}"
        )
    return seconds


class EventStep(Step):
    """Takes `Keyed` elements, and gives each as an `Event` of the partition `None`."""

    kind, gives = "general", Event

    def __init__(self, timestamp: Function, label: Label) -> None:
        super().__init__(timestamp.on_field("element"), "auto", label, takes=Keyed)

    def finish(self, element: Keyed, result: Any) -> Event:
        return new_record(Event, (_as_seconds(result), element[0], element[1], None))


class PartitionStep(Step):
    """Gives each `Event` its partition, and fails it if that cannot be hashed."""

    kind, gives = "general", Event

    def __init__(self, partition: Function, label: Label) -> None:
        super().__init__(partition.on_field("element"), "auto", label, takes=Event)

    def finish(self, element: Event, result: Any) -> Event:
        hash(result)
        return new_record(Event, (element[0], element[1], element[2], result))


class OnTimeStep(Step):
    """Takes `Keyed` elements, gives `Timed` ones, and fails with `error` those that are late."""

    kind, gives = "general", Timed

    def __init__(
        self, timestamp: Function, label: Label, grid: Grid, lateness: float, error: type[Exception]
    ) -> None:
        super().__init__(timestamp.on_field("element"), "auto", label, takes=Keyed)
        self._grid = grid
        self._lateness = lateness
        self._error = error
        self._latest = -math.inf

    def start(self) -> Self:
        return copy.copy(self)

    def save(self) -> float:
        return self._latest

    def load(self, state: float) -> None:
        self._latest = state

    def finish(self, element: Keyed, result: Any) -> Timed:
        time, latest, number = _as_seconds(result), self._latest, self._grid.last
        if time < latest and number(time) < number(latest - self._lateness):
            raise self._error(
                f"an element with timestamp {time} came after one with {latest} had closed its "
                "window. Raise lateness=, or pass on_late= to take such elements."
            )
        self._latest = max(latest, time)
        return new_record(Timed, (time, *element))
