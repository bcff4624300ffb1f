"""Random numbers and hashes that depend on a key and a position, and on nothing else.

Checkpoints and users' splits rely on these values, so they must never change. That is why
they come from SplitMix64 and BLAKE2, and not from a generator that numpy may improve.
"""

import hashlib
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ops.tensors import as_key, is_tensor

SPAN = 2**64
"""Every draw and every digest is below this."""


def draws(key: int, start: int, count: int) -> NDArray[np.uint64]:
    """The uniform 64-bit numbers at `count` positions of the sequence `key`."""
    return draw_each(np.uint64(key), np.arange(start, start + count, dtype=np.uint64))


def draw_each(keys: Any, positions: Any) -> NDArray[np.uint64]:
    """The number at each position of the sequence with that key. One of the two is an array."""
    # SplitMix64: the state at a position is linear in it, and the rest mixes its bits.
    steps = np.array(positions, np.uint64, ndmin=1)
    steps += np.uint64(1)
    steps *= np.uint64(0x9E3779B97F4A7C15)
    z: NDArray[np.uint64] = steps + keys
    z ^= z >> np.uint64(30)
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> np.uint64(27)
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z


def digest(value: Any) -> int:
    """A 64-bit hash that is the same in every process, and for equal values."""
    return int.from_bytes(hashlib.blake2b(_canonical(value), digest_size=8).digest(), "little")


def _canonical(value: Any) -> bytes:
    """The bytes to hash. Equal values, such as 1, 1.0 and `np.int8(1)`, give the same."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return b"s" + value.encode("utf-8", "surrogatepass")
    if isinstance(value, bytes):
        return b"b" + value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return b"i%d" % value
    if isinstance(value, tuple):
        return b"t" + b"".join([b"%d:%s" % (len(part), part) for part in map(_canonical, value)])
    if value is None or isinstance(value, float):
        return b"r" + repr(value).encode()
    if is_tensor(value):
        return _canonical(as_key(value))
    raise TypeError(
        f"cannot hash a {type(value).__name__} in the same way in every process. "
        "Return a number, text, bytes or a tuple of these from key=."
    )
