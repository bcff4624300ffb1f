"""Values that are saved as a name and a tuple of simpler values."""

import datetime as dt
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np


class Composite(NamedTuple):
    """How to take one type apart, and put it together again."""

    name: str
    """It is on disk, so it must never change."""
    split: Callable[[Any], tuple[Any, ...] | None]
    """Gives `None` for a value that would not come back the same."""
    join: Callable[..., Any]


def _split_time(value: dt.time | dt.datetime) -> tuple[Any, ...] | None:
    zone: Any = value.tzinfo
    zoneinfo = sys.modules.get("zoneinfo")  # If it is not imported, no value can have its zones.
    if type(zone) is dt.timezone:
        zone = zone.__getinitargs__()  # type: ignore[attr-defined]
    elif zoneinfo and type(zone) is zoneinfo.ZoneInfo and zone.key:
        zone = zone.key
    elif zone is not None:
        return None
    return value.hour, value.minute, value.second, value.microsecond, value.fold, zone


def _join_time(hour: int, minute: int, second: int, micro: int, fold: int, zone: Any) -> dt.time:
    if isinstance(zone, str):
        from zoneinfo import ZoneInfo

        zone = ZoneInfo(zone)
    elif zone is not None:
        zone = dt.timezone(*zone)
    return dt.time(hour, minute, second, micro, zone, fold=fold)


def _split_datetime(value: dt.datetime) -> tuple[Any, ...] | None:
    time = _split_time(value)
    return time and (value.year, value.month, value.day, *time)


def _join_datetime(year: int, month: int, day: int, *time: Any) -> dt.datetime:
    return dt.datetime.combine(dt.date(year, month, day), _join_time(*time))


def _text(value: object) -> tuple[str]:
    return (str(value),)


BY_TYPE: dict[type, Composite] = {
    complex: Composite("complex", lambda z: (z.real, z.imag), complex),
    Decimal: Composite("decimal", _text, Decimal),
    Fraction: Composite("fraction", Fraction.as_integer_ratio, Fraction),
    UUID: Composite("uuid", lambda u: (u.bytes,), lambda data: UUID(bytes=data)),
    range: Composite("range", lambda r: (r.start, r.stop, r.step), range),
    dt.date: Composite("date", lambda d: (d.year, d.month, d.day), dt.date),
    dt.time: Composite("time", _split_time, _join_time),
    dt.datetime: Composite("datetime", _split_datetime, _join_datetime),
    dt.timedelta: Composite(
        "timedelta", lambda d: (d.days, d.seconds, d.microseconds), dt.timedelta
    ),
    type(Path()): Composite("path", _text, Path),
    PurePosixPath: Composite("posix_path", _text, PurePosixPath),
    PureWindowsPath: Composite("windows_path", _text, PureWindowsPath),
    # As arrays, these two would lose their trailing NULs.
    np.str_: Composite("numpy_str", lambda text: (str.__str__(text),), np.str_),
    np.bytes_: Composite("numpy_bytes", lambda data: (bytes.__bytes__(data),), np.bytes_),
}
BY_NAME = {composite.name: composite for composite in BY_TYPE.values()}
