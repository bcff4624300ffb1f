"""Cuts long work into pieces, so that a thread that does it shares the GIL."""

import time
from collections.abc import Iterable, Iterator

PIECE = 8192
"""Python objects that one C call can go through in about a millisecond."""

_TURN = 0.001


class Pacer:
    """Hands the GIL over once in every millisecond of work.

    Left alone, a thread keeps it for 5 ms each time that an event loop asks for it, and a
    loop has to ask again after every system call.
    """

    __slots__ = ("_due",)

    def __init__(self) -> None:
        self._due = time.perf_counter() + _TURN

    def pause(self) -> None:
        """Let other threads run, if that is due."""
        if time.perf_counter() > self._due:
            time.sleep(1e-6)
            self._due = time.perf_counter() + _TURN


def pieces(length: int, size: int = PIECE) -> Iterable[slice]:
    """Slices of at most `size` that cover `range(length)`, with pauses between them."""
    if length > size:
        return _paced(length, size)
    return (slice(0, length),) if length else ()


def _paced(length: int, size: int) -> Iterator[slice]:
    pacer = Pacer()
    for start in range(0, length, size):
        yield slice(start, min(start + size, length))
        pacer.pause()
