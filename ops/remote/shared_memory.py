"""Anonymous shared memory, through which one process lends large buffers to another.

A segment has no name, and no open file once it is mapped. So the kernel frees it when the last
process unmaps it or dies, and neither a kill nor the size of /dev/shm matters.

Invariant: the sender writes to a segment only while it is idle. It is not, from `fill` until the
receiver reports that nothing refers to its contents any more.
"""

import ctypes
import functools
import itertools
import mmap
import os
import sys
import time
import weakref
from collections import deque
from typing import Any, NamedTuple

# The C library's function, since some builds of Python lack `os.memfd_create`, as conda's do.
AVAILABLE = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "memfd_create")
_CLOSE_ON_EXEC = 1

IDLE_SECONDS = 1.0
_KEPT_BYTES = 64 * 2**20
"""Idle segments beyond this many bytes are freed after `IDLE_SECONDS`."""

_MAX_LOANS = 8192
"""Linux allows a process 65,530 mappings. A consumer that holds more arrays than this gets copies
of any more."""

_loans: set[int] = set()
"""The addresses of the segments whose contents this process holds."""

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if AVAILABLE:
    # On both sides of it, since other threads take and end loans meanwhile.
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


class Release(NamedTuple):
    """The receiver's word that it has finished with the contents of a segment."""

    segment: int
    reusable: bool
    """Not after a fork: the child may hold the contents still, and could never say."""


@functools.cache
def _libc() -> ctypes.CDLL:
    # The `mmap` module keeps a file open for each mapping, and a process may have only 1,024.
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return libc


def _new_file() -> int:
    if (file := int(_libc().memfd_create(b"aiodataset", _CLOSE_ON_EXEC))) < 0:
        raise OSError(ctypes.get_errno(), "cannot make shared memory")
    return file


class _Mapping:
    """A whole segment, mapped for as long as this object lives."""

    def __init__(self, file: int) -> None:
        libc, self.capacity = _libc(), os.fstat(file).st_size
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = libc.mmap(None, self.capacity, access, mmap.MAP_SHARED, file, 0)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), "cannot map shared memory")
        weakref.finalize(self, libc.munmap, self.address, self.capacity).atexit = False


class _Contents:
    """The first bytes of a segment. Every array over them, and every view, refers to this."""

    def __init__(self, mapping: _Mapping, size: int) -> None:
        self._mapping = mapping
        data = mapping.address, False
        self.__array_interface__ = {"version": 3, "data": data, "shape": (size,), "typestr": "|u1"}


class Lender:
    """The sender's segments. Only one thread may use it."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._lent: dict[int, _Mapping] = {}
        self._idle: dict[int, deque[tuple[int, _Mapping, float]]] = {}
        """By capacity: the segments, each with the time of its release, the latest last."""

    def fill(self, array: Any) -> tuple[int, int | None]:
        """Copy `array` into a segment, in C order, and give its number; or raise `OSError`.

        A new segment comes with its file, which the caller must send and close.
        """
        import numpy as np

        # Few sizes make for much reuse, and the pages that are never touched cost nothing.
        capacity, file = 1 << (array.nbytes - 1).bit_length(), None
        if idle := self._idle.get(capacity):
            number, mapping, _ = idle.pop()  # The latest may still be in the processor's cache.
        else:
            number, file = next(self._numbers), _new_file()
            try:
                os.ftruncate(file, capacity)
                os.posix_fallocate(file, 0, array.nbytes)  # Far quicker than a fault for each page.
                mapping = _Mapping(file)
            except OSError:
                os.close(file)
                raise
        contents = np.asarray(_Contents(mapping, array.nbytes))
        np.ndarray(array.shape, array.dtype, contents)[...] = array  # This lets go of the GIL.
        self._lent[number] = mapping
        return number, file

    def take_back(self, release: Release) -> None:
        """Let a segment be filled again, or else forget it, as the receiver has."""
        mapping = self._lent.pop(release.segment)
        if release.reusable:
            idle = self._idle.setdefault(mapping.capacity, deque())
            idle.append((release.segment, mapping, time.monotonic()))

    def trim(self) -> list[int]:
        """Forget the surplus of idle segments. Give their numbers, for the receiver to do so."""
        freed = []
        surplus = sum(capacity * len(idle) for capacity, idle in self._idle.items()) - _KEPT_BYTES
        for capacity, idle in self._idle.items():
            while surplus > 0 and idle and idle[0][2] < time.monotonic() - IDLE_SECONDS:
                freed.append(idle.popleft()[0])
                surplus -= capacity
        return freed


class Borrower:
    """The receiver's view of the sender's segments."""

    def __init__(self) -> None:
        self._mappings: dict[int, _Mapping] = {}
        self._releases: deque[Release] = deque()

    def add(self, segment: int, file: int) -> None:
        """Map a new segment, and close its file."""
        try:
            self._mappings[segment] = _Mapping(file)
        finally:
            os.close(file)

    def forget(self, segment: int) -> None:
        """Unmap a segment, as soon as nothing refers to its contents."""
        self._mappings.pop(segment, None)

    def close(self) -> None:
        """Forget every segment."""
        self._mappings.clear()

    def borrow(self, segment: int, size: int) -> Any:
        """The contents of a segment, as an array of bytes that is good for as long as it lives."""
        import numpy as np

        mapping = self._mappings[segment]
        contents = _Contents(mapping, size)
        _loans.add(mapping.address)
        weakref.finalize(contents, self._release, segment, mapping.address, _forks).atexit = False
        return np.asarray(contents) if len(_loans) <= _MAX_LOANS else np.array(contents)

    def take_releases(self) -> list[Release]:
        """Those that have yet to be reported."""
        return [self._releases.popleft() for _ in range(len(self._releases))]

    def _release(self, segment: int, address: int, forks: int) -> None:
        # The garbage collector may call this anywhere, so it takes no lock.
        _loans.discard(address)
        if forks != _forks:
            self.forget(segment)
        self._releases.append(Release(segment, forks == _forks))
