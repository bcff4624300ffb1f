"""Quick estimates of how much memory an element holds."""

import sys
from itertools import islice
from typing import Any

import numpy as np

_SAMPLES = 8
_FIELDS = 64
_UNKNOWN = 64
_FLAT = frozenset({int, float, bool, str, bytes, bytearray, type(None)})


def estimate_bytes(value: Any, budget: int = 256) -> int:
    """Estimate from a sample of the parts. It looks into about `budget` containers at most."""
    if type(value) in _FLAT:
        return int(value.__sizeof__())
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return 100 + value.nbytes
    if not budget:
        return _UNKNOWN
    if isinstance(value, (list, tuple)):
        step = 1 if len(value) <= 2 * _SAMPLES else len(value) // _SAMPLES
        return _extrapolate(value[::step], len(value), budget)
    if isinstance(value, dict):
        return _extrapolate(
            list(islice(value.values(), min(budget + 7, _FIELDS))), len(value), budget
        )
    if isinstance(value, set | frozenset):
        return _extrapolate(list(islice(value, _SAMPLES)), len(value), budget)
    try:
        return _estimate_object(value, budget)
    except Exception:  # An object's odd attributes are no reason to fail its element.
        return _UNKNOWN


def _estimate_object(value: Any, budget: int) -> int:
    if hasattr(type(value), "nbytes"):
        if getattr(value, "dtype", None) == "O":
            return _extrapolate(list(value.flat[:_SAMPLES]), value.size, budget)
        return 100 + int(value.nbytes)
    fields = getattr(value, "__dict__", None) or {
        name: getattr(value, name, None) for name in getattr(value, "__slots__", ())
    }
    return sys.getsizeof(value) + estimate_bytes(fields, budget)


def _extrapolate(sample: Any, count: int, budget: int) -> int:
    total, share = 0, budget // (len(sample) + 1)
    for part in sample:
        total += part.__sizeof__() if type(part) in _FLAT else estimate_bytes(part, share)
    return 64 + 8 * count + total * count // (len(sample) or 1)
