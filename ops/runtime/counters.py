"""Numbers that several threads can add to at once, with or without the GIL."""

from threading import get_ident
from typing import Self, TypeVar, cast

from ops.runtime.compat import FREE_THREADED

N = TypeVar("N", int, float)


def counter(kind: type[N]) -> N:
    """A zero for an attribute that any thread may change with `+=` and `-=`.

    Read it with `int` or `float`. With the GIL it is a plain number, since CPython does not switch
    threads within `x.count += n`, provided that `n` takes no call to compute.
    """
    return cast(N, _SplitCounter()) if FREE_THREADED else kind()


class _SplitCounter:
    """Each thread adds to a share of its own, so there is no lock for Ctrl-C to leave held.

    It changes in place, so the assignment that ends a `+=` cannot undo another thread's.
    """

    __slots__ = ("_shares",)

    def __init__(self) -> None:
        self._shares: dict[int, float] = {}

    def __iadd__(self, amount: float) -> Self:
        thread = get_ident()
        self._shares[thread] = self._shares.get(thread, 0) + amount
        return self

    def __isub__(self, amount: float) -> Self:
        return self.__iadd__(-amount)

    def __float__(self) -> float:
        return float(sum(self._shares.copy().values()))

    def __int__(self) -> int:
        return int(float(self))

    def __bool__(self) -> bool:
        return bool(float(self))
