"""Keeps files open between the reads of an indexed source."""

import contextlib
import errno
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import ClassVar, NamedTuple, TypeVar

from ops.errors import fault
from ops.files.locations import Location
from ops.files.versions import OpenFile, Stamp, change
from ops.files.waiting import Waiter, side_by_side
from ops.urls import is_url, shown

R = TypeVar("R")

_MOST_IDLE = 128
"""How many files all readers of the process keep open for later. Many allow only 1,024 in all."""
_FAULTS = errno.ESTALE, errno.EMFILE, errno.ENFILE
"""No record is to blame for these, and `ignore_errors` would drop every one."""
_CHANGED = "The file has changed since the dataset was made. Make the dataset again"


def for_each(work: Callable[[Location], R], files: Sequence[Location]) -> list[R]:
    """The result of `work` for each file."""
    return side_by_side(work, files, remote=any(is_url(file.path) for file in files))


class _Handle(NamedTuple):
    number: int
    opened: OpenFile
    closing: ExitStack


class OpenFiles:
    """Lends files that are still as they were stamped, each to one thread at a time."""

    _all_idle: ClassVar[set[int]] = set()
    """The ids of the idle handles of all instances."""

    def __init__(self, files: list[Location], stamps: list[Stamp]) -> None:
        self.remote = any(is_url(file.path) for file in files)
        self._files = files
        self._stamps = stamps
        self._lock = threading.Lock()
        self._idle: list[_Handle] = []
        """The least recently used first."""
        self._waiters: set[Waiter] = set()
        self._stopped = False

    @contextlib.contextmanager
    def borrow(self, number: int) -> Iterator[OpenFile]:
        """The file with this number. What is read holds if the block ends normally."""
        try:
            handle = self._take_idle(number) or self._open(number)
            try:
                yield handle.opened
                handle.opened.check()
            except BaseException:
                with handle.closing:
                    handle.opened.check()  # What looks like damage may be a change.
                raise
        except OSError as error:
            raise fault(error) if error.errno in _FAULTS else error from error.__cause__
        with self._lock:
            self._idle.append(handle)
            self._all_idle.add(id(handle))
        if len(self._all_idle) > _MOST_IDLE and (oldest := self._take_idle()):
            oldest.closing.close()

    def stop(self) -> None:
        """From any thread: end all waits for the network."""
        self._stopped = True
        for waiter in list(self._waiters):
            waiter.stop()

    def close(self) -> None:
        """Close the files, once none is borrowed."""
        while handle := self._take_idle():
            handle.closing.close()

    def _take_idle(self, number: int | None = None) -> _Handle | None:
        """The least recently used handle of this file, or of any."""
        with self._lock:
            for place, handle in enumerate(self._idle):
                if number in (None, handle.number):
                    self._all_idle.discard(id(handle))
                    return self._idle.pop(place)
        return None

    def _open(self, number: int) -> _Handle:
        file, waiter = self._files[number], Waiter()
        with ExitStack() as closing:
            self._waiters.add(waiter)
            closing.callback(self._waiters.discard, waiter)
            if self._stopped:
                waiter.stop()
            opened = closing.enter_context(file.open_version(waiter))
            if (stamp := self._stamps[number]) and change(stamp, opened.stamp()):
                raise OSError(errno.ESTALE, _CHANGED, shown(file.path))
            return _Handle(number, opened, closing.pop_all())
