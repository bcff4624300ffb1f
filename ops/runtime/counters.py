"""Numbers that several threads can add to at once, with or without the GIL."""

import threading
from typing import Self, TypeVar, cast

from ops.runtime.compat import FREE_THREADED

N = TypeVar("N", int, float)


def counter(start: N) -> N:
    """A value for an attribute that any thread may change with `+=` and `-=`.

    Read it with `int` or `float`. With the GIL it is a plain number, since CPython does not switch
    threads within `x.count += n`, provided that `n` takes no call to compute.
    """
    return cast(N, _LockedCounter(start)) if FREE_THREADED else start


class _LockedCounter:
    """Changes in place, so that the assignment that ends a `+=` cannot undo another thread's."""

    __slots__ = ("_lock", "_value")

    def __init__(self, value: float) -> None:
        self._lock = threading.Lock()
        self._value = value

    def __iadd__(self, amount: float) -> Self:
        with self._lock:
            self._value += amount
        return self

    def __isub__(self, amount: float) -> Self:
        return self.__iadd__(-amount)

    def __int__(self) -> int:
        return int(self._value)

    def __float__(self) -> float:
        return float(self._value)

    def __bool__(self) -> bool:
        return bool(self._value)
