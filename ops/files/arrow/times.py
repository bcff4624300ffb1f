"""Makes Arrow arrays of the times and durations of Python, numpy and pandas."""

from collections.abc import Callable
from datetime import MAXYEAR, MINYEAR, timedelta, timezone
from typing import Any

import numpy as np

from ops.files.arrow.inference import ANY_ZONE, Refusal
from ops.files.arrow.types import arrow

_UNITS = {"h": "s", "m": "s", "ps": "ns", "fs": "ns", "as": "ns"}
"""For a unit of numpy's that Arrow lacks, the nearest one that it has."""
_DATE_UNITS = _UNITS | dict.fromkeys("YMW", "D")
_DURATION_UNITS = _UNITS | dict.fromkeys("WD", "s")


def moment_kind(cls: type) -> Callable[[Any], tuple[bool, bool]]:
    """What tells of a `datetime` of this class whether it has a zone, and nanoseconds."""
    if not hasattr(cls, "nanosecond"):
        return lambda moment: (moment.utcoffset() is not None, False)

    def kind(moment: Any) -> tuple[bool, bool]:
        if not MINYEAR <= moment.year <= MAXYEAR:  # pyarrow would read a stand-in year.
            raise Refusal(f"a Timestamp is in the year {moment.year}, which needs a datetime64")
        return moment.tzinfo is not None, moment.nanosecond != 0

    return kind


def moments(kind: tuple[bool, bool], values: list[Any]) -> Any:
    """Times of one `moment_kind`. If their zones differ, they become the same instants in UTC."""
    pa, (aware, nanoseconds) = arrow(), kind
    zone = None
    if aware:
        samples = {id(each.tzinfo): each.tzinfo for each in values if each is not None}
        try:
            zones = set(samples.values())
        except TypeError:  # Those of dateutil have no hash.
            zones = samples.values()  # type: ignore[assignment]
        names = set(map(_zone_name, zones))
        zone = names.pop() if len(names) == 1 else "UTC"
    if nanoseconds:
        return pa.array(_counts(values), pa.timestamp("ns", zone))
    return pa.array(values, pa.timestamp("us", zone))


def _zone_name(zone: Any) -> str:
    """The name under which every reader knows the zone, or else UTC."""
    if isinstance(zone, timezone):
        hours, rest = divmod(zone.utcoffset(None), timedelta(hours=1))
        # Polars refuses a file with any other offset.
        return f"{hours:+03}:00" if hours and not rest and -12 <= hours <= 14 else "UTC"
    return str(getattr(zone, "key", None) or getattr(zone, "zone", None) or "UTC")


def has_nanoseconds(duration: Any) -> bool:
    """Whether it is one of pandas' durations, with digits that a `timedelta` lacks."""
    return bool(getattr(duration, "nanoseconds", 0))


def durations(nanoseconds: bool, values: list[Any]) -> Any:
    """Durations that agree in `has_nanoseconds`."""
    pa = arrow()
    if nanoseconds:
        return pa.array(_counts(values), pa.duration("ns"))
    return pa.array(values, pa.duration("us"))


def _counts(values: list[Any]) -> list[int | None]:
    return [None if value is None else value.value for value in values]


def from_numpy(array: Any, hint: Any) -> Any:
    """A vector of `datetime64` or `timedelta64`, in which NaT is null."""
    pa, missing = arrow(), np.isnat(array)
    is_moment, unit = array.dtype.kind == "M", np.datetime_data(array.dtype)[0]
    if unit == "generic" and missing.all():
        return pa.nulls(len(array))
    unit = (_DATE_UNITS if is_moment else _DURATION_UNITS).get(unit, unit)
    if unit in ("generic", "Y", "M"):
        raise Refusal(f"a {array.dtype} has no fixed length")
    converted = array.astype(f"{array.dtype.kind}8[{unit}]", copy=False)
    if converted is not array and (converted.astype(array.dtype) != array)[~missing].any():
        raise Refusal(f"a {array.dtype} does not fit Arrow's nearest unit, {unit}")
    counts = pa.array(converted.view(np.int64), mask=missing)
    if not is_moment:
        return counts.view(pa.duration(unit))
    if unit == "D":
        return counts.cast(pa.int32()).view(pa.date32())
    # A `datetime64` has no zone, and is how the readers give times in UTC too: in batches, and in
    # a row if the time needs its nanoseconds, where its neighbours may be aware `datetime`s.
    zone = getattr(hint, "tz", None)
    if zone is None and (missing | (unit == "ns") & (converted.view(np.int64) % 1000 != 0)).all():
        zone = ANY_ZONE
    return counts.view(pa.timestamp(unit, zone))
