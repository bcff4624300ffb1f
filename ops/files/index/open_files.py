"""Keeps files open between the reads of an indexed source, and makes requests side by side."""

import contextlib
import errno
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

from ops.files.locations import Location, is_url, shown
from ops.files.versions import OpenFile, Stamp, change
from ops.files.waiting import Waiter
from ops.runtime import start_thread

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS_AT_ONCE = 16
_MOST_IDLE = 64
_CHANGED = "The file has changed since the dataset was made. Make the dataset again"


def for_each(work: Callable[[Location], R], files: Sequence[Location]) -> list[R]:
    """The result of `work` for each file."""
    return side_by_side(work, files, remote=any(is_url(file.path) for file in files))


def side_by_side(work: Callable[[T], R], tasks: Sequence[T], *, remote: bool) -> list[R]:
    """The result of each task, or the first error. If they are `remote`, several run at once."""
    waiting, results, errors = deque(enumerate(tasks)), dict[int, R](), dict[int, Exception]()

    def work_on() -> None:
        with contextlib.suppress(IndexError):
            while not errors:
                number, task = waiting.popleft()
                try:
                    results[number] = work(task)
                except Exception as error:
                    errors[number] = error

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # Without more threads, it only takes longer.
            for _ in range(min(len(tasks), _REQUESTS_AT_ONCE) - 1 if remote else 0):
                helpers.append(start_thread("aiodataset-request", work_on))
        work_on()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(tasks))]


class _Handle(NamedTuple):
    number: int
    opened: OpenFile
    waiter: Waiter
    closing: ExitStack


class OpenFiles:
    """Lends files that are still as they were stamped, each to one thread at a time."""

    def __init__(self, files: list[Location], stamps: list[Stamp]) -> None:
        self.remote = any(is_url(file.path) for file in files)
        self._files = files
        self._stamps = stamps
        self._lock = threading.Lock()
        self._idle: OrderedDict[int, list[_Handle]] = OrderedDict()
        self._waiters: set[Waiter] = set()
        self._stopped = False

    @contextlib.contextmanager
    def borrow(self, number: int) -> Iterator[OpenFile]:
        """The file with this number. What is read holds if the block ends normally."""
        handle = self._take_idle(number) or self._open(number)
        try:
            yield handle.opened
            handle.opened.check()
        except BaseException:
            with handle.closing:
                handle.opened.check()  # What looks like damage may be a change.
            raise
        with self._lock:
            self._idle.setdefault(number, []).append(handle)
            self._idle.move_to_end(number)
            too_many = sum(map(len, self._idle.values())) > _MOST_IDLE
            oldest = self._idle.popitem(last=False)[1] if too_many else []
        for each in oldest:
            each.closing.close()

    def stop(self) -> None:
        """From any thread: end all waits for the network."""
        self._stopped = True
        for waiter in list(self._waiters):
            waiter.stop()

    def close(self) -> None:
        """Close the files, once none is borrowed."""
        while self._idle:
            for handle in self._idle.popitem()[1]:
                handle.closing.close()

    def _take_idle(self, number: int) -> _Handle | None:
        with self._lock:
            handle = self._idle[number].pop() if number in self._idle else None
            if handle is not None and not self._idle[number]:
                del self._idle[number]
        return handle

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
            return _Handle(number, opened, waiter, closing.pop_all())
