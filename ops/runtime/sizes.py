"""Quick estimates of how much memory an element holds, by which buffers limit their bytes.

An estimate must cost far less than the element did, so it looks at a sample of a large container,
and scales the result up.
"""

import sys
from collections import deque
from itertools import islice
from types import MappingProxyType
from typing import Any

from ops import tensors

_SAMPLES = 8
"""How many items of a long container to look at."""
_DICT_SAMPLES = 64
"""The same for a dict. It is more, since the fields of a record can differ greatly in size."""
_UNKNOWN_BYTES = 64
"""The size that is assumed for what cannot be looked into."""
_TENSOR_BYTES = 400
"""What a tensor takes beside its elements."""
_BYTES_PER_TOKEN = 100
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
    if isinstance(value, (list, tuple)):
        step = 1 if len(value) <= 2 * _SAMPLES else len(value) // _SAMPLES
        return _extrapolate(value[::step], len(value), budget) if budget else _UNKNOWN_BYTES
    try:
        if isinstance(value, (dict, MappingProxyType)):
            if not budget:
                return _UNKNOWN_BYTES
            sample = list(islice(value.values(), min(budget + 7, _DICT_SAMPLES)))
            return _extrapolate(sample, len(value), budget)
        return _estimate_object(value, budget)
    except Exception:
        # An object's odd attributes are no reason to fail its element. Nor is a change to it: a
        # thread weighs an element after handing it in, when the consumer may already have it.
        return _UNKNOWN_BYTES


def _estimate_object(value: Any, budget: int) -> int:
    """An array, an image or a table by what it says of itself, and the rest by its attributes."""
    kind = type(value)
    if tensors.is_tensor_type(kind):
        return _TENSOR_BYTES + _tensor_bytes(value)
    if hasattr(kind, "iloc"):
        return _pandas_bytes(value, budget)
    if hasattr(kind, "nbytes"):
        return _array_bytes(value, budget)
    if hasattr(kind, "estimated_size"):  # Polars.
        return 100 + int(value.estimated_size())
    if hasattr(kind, "getbands"):  # Pillow. One that is not yet decoded soon will be.
        return 100 + int(value.width * value.height * _bytes_per_pixel(value.mode))
    if hasattr(kind, "token_to_chars") and hasattr(kind, "ids"):  # What a fast tokenizer keeps.
        return _BYTES_PER_TOKEN * len(value)
    if not budget:
        return _UNKNOWN_BYTES
    if isinstance(value, set | frozenset | deque):
        return _extrapolate(list(islice(value, _SAMPLES)), len(value), budget)
    return sys.getsizeof(value) + estimate_bytes(attributes_of(value), budget)


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its `__dict__`, and in the slots of its class and its bases."""
    state = object.__getstate__(value)  # Not its own, which could run any code.
    if isinstance(state, tuple):
        return {**(state[0] or {}), **state[1]}
    return state if isinstance(state, dict) else {}


def _array_bytes(array: Any, budget: int) -> int:
    if getattr(array, "dtype", None) != "O":
        return 100 + int(array.nbytes)
    sample = list(array.flat[:: array.size // _SAMPLES or 1]) if budget else []
    return _extrapolate(sample, array.size, budget)


def _tensor_bytes(tensor: Any) -> int:
    if tensor.layout is tensors.torch().strided:
        return int(tensor.nbytes)
    values = tensor._values() if tensor.is_sparse else tensor.values()
    return int(values.nbytes + 8 * tensor.ndim * len(values))  # With their indices.


def _bytes_per_pixel(mode: str) -> int:
    """Pillow gives a pixel of two or three bands as many bytes as one of four."""
    return 1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4


def _pandas_bytes(table: Any, budget: int) -> int:
    """Its own `memory_usage` either leaves out what objects hold, or reads every one of them."""
    if table.ndim == 1:
        stored = table.array
        holds_objects = table.dtype == "O" or getattr(table.dtype, "storage", None) == "python"
        return _array_bytes(stored.__array__() if holds_objects else stored, budget)
    dtypes = table.dtypes.tolist()
    varying = [number for number, dtype in enumerate(dtypes) if dtype.kind in "OUS"]
    fixed = sum([getattr(dtype, "itemsize", 8) for dtype in dtypes if dtype.kind not in "OUS"])
    sample = [table.iloc[:, number] for number in varying[:: len(varying) // _SAMPLES or 1]]
    return int(len(table) * fixed) + _extrapolate(sample, len(varying), budget)


def _extrapolate(sample: Any, count: int, budget: int) -> int:
    """The size of a container of `count` items like those in `sample`, which share the budget."""
    total, share = 0, budget // (len(sample) + 1)
    for part in sample:
        total += part.__sizeof__() if type(part) in _ATOMIC else estimate_bytes(part, share)
    return 64 + 8 * count + total * count // (len(sample) or 1)
