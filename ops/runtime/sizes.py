"""Quick estimates of how much memory an element holds, by which buffers limit their bytes.

An estimate must cost far less than the element did, so it looks at a sample of a large container,
and scales the result up.
"""

import sys
from itertools import islice
from typing import Any

_SAMPLES = 8
"""How many items of a long container to look at."""
_DICT_SAMPLES = 64
"""The same for a dict. It is more, since the fields of a record can differ greatly in size."""
_UNKNOWN_BYTES = 64
"""The size that is assumed for what cannot be looked into."""
_ATOMIC = frozenset({int, float, bool, str, bytes, bytearray, type(None)})
"""The types that refer to no other objects, so that `__sizeof__` tells all."""


def estimate_bytes(value: Any, budget: int = 256) -> int:
    """Estimate from a sample of the parts. It looks into about `budget` containers at most."""
    if type(value) in _ATOMIC:
        return int(value.__sizeof__())
    # numpy is not imported for this, so that a worker process which has no arrays starts sooner.
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    if type(value) is ndarray and not value.dtype.hasobject:
        return 100 + int(value.nbytes)
    if not budget:
        return _UNKNOWN_BYTES
    if isinstance(value, (list, tuple)):
        step = 1 if len(value) <= 2 * _SAMPLES else len(value) // _SAMPLES
        return _extrapolate(value[::step], len(value), budget)
    if isinstance(value, dict):
        sample = list(islice(value.values(), min(budget + 7, _DICT_SAMPLES)))
        return _extrapolate(sample, len(value), budget)
    if isinstance(value, set | frozenset):
        return _extrapolate(list(islice(value, _SAMPLES)), len(value), budget)
    try:
        return _estimate_object(value, budget)
    except Exception:  # An object's odd attributes are no reason to fail its element.
        return _UNKNOWN_BYTES


def _estimate_object(value: Any, budget: int) -> int:
    """An array of any library by its `nbytes`, and any other object by its attributes."""
    if hasattr(type(value), "nbytes"):
        if getattr(value, "dtype", None) == "O":
            return _extrapolate(list(value.flat[:_SAMPLES]), value.size, budget)
        return 100 + int(value.nbytes)
    fields = getattr(value, "__dict__", None) or {
        name: getattr(value, name, None) for name in getattr(value, "__slots__", ())
    }
    return sys.getsizeof(value) + estimate_bytes(fields, budget)


def _extrapolate(sample: Any, count: int, budget: int) -> int:
    """The size of a container of `count` items like those in `sample`, which share the budget."""
    total, share = 0, budget // (len(sample) + 1)
    for part in sample:
        total += part.__sizeof__() if type(part) in _ATOMIC else estimate_bytes(part, share)
    return 64 + 8 * count + total * count // (len(sample) or 1)
