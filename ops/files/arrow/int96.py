"""INT96, the timestamp of Spark, Hive and Impala, which has nanoseconds in any year.

No type of Arrow's or numpy's has both. Read as nanoseconds, a time outside 1677 to 2262 wraps
around without a word. So such a column is read twice, and travels as a struct of milliseconds
and the nanoseconds beyond them until it is known which values are to share an array.
"""

from functools import cache
from typing import Any

import numpy as np

from ops.files.arrow.types import arrow, children, null_mask, with_children


@cache
def int96_type() -> Any:
    """The struct in which such times travel."""
    pa = arrow()
    return pa.struct({"int96 milliseconds": pa.int64(), "int96 nanoseconds": pa.int64()})


def combine(wrapped: Any, coarse: Any) -> Any:
    """One exact column, from its readings in nanoseconds and in milliseconds. It may be nested."""
    pa = arrow()
    if wrapped.type == coarse.type:
        return wrapped
    if not pa.types.is_timestamp(wrapped.type):
        return with_children(wrapped, list(map(combine, children(wrapped), children(coarse))))
    millis = _integers(coarse)
    nanos = _integers(wrapped) - millis * 10**6  # Both wrap alike, so the difference is right.
    fields = list(int96_type())
    return pa.StructArray.from_arrays([millis, nanos], fields=fields, mask=null_mask(wrapped))


def as_timestamps(times: Any) -> Any:
    """The times in nanoseconds if they all fit, and otherwise in microseconds."""
    pa = arrow()
    millis, nanos = map(_integers, times.flatten())
    mask = times.is_null().to_numpy(zero_copy_only=False)
    for unit, step in ("ns", 1), ("us", 1000):
        per_milli = 10**6 // step
        counts = millis * per_milli + nanos // step
        if (counts // per_milli == millis).all() and not (nanos % step).any():
            return pa.array(counts, pa.timestamp(unit), mask=mask)
    raise OverflowError("no type has both nanoseconds and years outside 1677 to 2262")


def _integers(array: Any) -> Any:
    return np.asarray(array.cast(arrow().int64()).fill_null(0))
