"""Time slices: how work that never has to wait still shares the event loop."""

import asyncio
import threading
import time
from collections import deque
from time import perf_counter
from weakref import WeakKeyDictionary, proxy

from ops.runtime.compat import has_gil

SLICE = 0.0008
"""Seconds that all our work together may hold the loop before the host has its turns."""

MOMENT = 0.0003
"""Seconds for a piece of work that cannot be interrupted, and may begin as a slice ends."""

_HOST_TURN = 0.002
"""A turn that outlasts its slice by more than this has gone mostly to the host."""

_SLICES_PER_SLEEP = 4
_GIL_SLEEP = 0.00005


class _ThreadSlice(threading.local):
    deadline = 0.0


_this_thread = _ThreadSlice()


class Slicer:
    """The time budget of one event loop, shared by every pipeline and actor on it.

    Use it as `if slicer.spent(): await slicer.next_slice()`. A hot loop may compare
    `perf_counter()` with `deadline` first, and ask only once that has passed.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = proxy(loop)  # Asking asyncio for it is a system call before Python 3.12.
        self.deadline = 0.0
        self.turn = 0
        """A task that sees this change has let the loop poll meanwhile."""
        self._crowded = False
        self._open = False
        """Whether a slice has begun, and the callbacks that end it have yet to run."""
        self._full_slices = 0
        self._lent_in = -1
        self._waiting: deque[asyncio.Future[None]] = deque()

    def spent(self) -> bool:
        """Whether this turn's slice is over. The first to ask in a turn starts it."""
        if self._open:
            return perf_counter() > self.deadline
        self._begin()
        return False

    def lend(self) -> float:
        """The deadline for a thread that the loop is about to wait for.

        A hand-over costs as much as a few hundred cheap calls, so it should be for a whole slice.
        One that comes early in a slice gets that, once.
        """
        self.spent()
        renewed = perf_counter() + SLICE
        if self._lent_in != self.turn and renewed < self.deadline + SLICE / 2:
            self._lent_in, self._full_slices = self.turn, 0  # Other threads get their chance too.
            self.deadline = _this_thread.deadline = renewed
        return self.deadline

    def can_lend(self) -> bool:
        """Whether enough of the slice is left to be worth a hand-over."""
        return not self.spent() and self.deadline - perf_counter() > SLICE / 2

    def skip_host_turns(self) -> None:
        """Leave no free turns after this slice: users' async calls would fill them anyway."""
        self._crowded = True

    async def next_slice(self) -> None:
        """Let the loop poll, and return with a fresh slice.

        Tasks get their slices in order of arrival, one at a time. If each took a slice in
        every turn, the host's latency would grow with their number.
        """
        self.spent()  # Only the end of a slice wakes the next waiting task.
        self._waiting.append(turn := self._loop.create_future())
        self._loop.call_soon(self._end_if_interrupted, self.turn)
        await turn
        self._begin()

    def _end_if_interrupted(self, turn: int) -> None:
        # While `_open`, one of the callbacks below is due, and comes before this one. But a signal
        # handler that raises can break it off, and then no slice would ever begin again.
        if turn == self.turn:
            self._end()

    def _begin(self) -> None:
        self.deadline = _this_thread.deadline = perf_counter() + SLICE
        if not self._open:
            self._open = True
            self._loop.call_soon(self._end)

    def _end(self) -> None:
        self.turn += 1
        overrun = perf_counter() - self.deadline
        self.deadline = _this_thread.deadline = 0.0
        if overrun > 0 and has_gil():
            self._let_threads_run()
        crowded, self._crowded = self._crowded, False
        if self._waiting and 0 < overrun < _HOST_TURN and not crowded:
            # A request takes the host two turns at least: one to read it, and one for the task
            # that this wakes. So this turn and the next have no slice, and it waits for only one.
            self._loop.call_soon(self._end_host_turn)
        else:
            self._wake_first()
            self._reopen()

    def _end_host_turn(self) -> None:
        self.turn += 1
        self._loop.call_soon(self._reopen)
        self._wake_first()

    def _wake_first(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                break

    def _reopen(self) -> None:
        self.turn += 1
        self._open = False
        if self._waiting:  # The task just woken may be cancelled before it begins a slice.
            self._begin()

    def _let_threads_run(self) -> None:
        # A loop that never idles takes the GIL back at every poll, before a waiting thread
        # wakes, and so starves every thread in the process. Only a real sleep hands it over.
        self._full_slices += 1
        if self._full_slices % _SLICES_PER_SLEEP == 0 and threading.active_count() > 1:
            time.sleep(_GIL_SLEEP)


class ChunkSizer:
    """Sizes chunks so that dealing with one takes about `target` seconds.

    The size starts at one, and grows only while the work is quick.
    """

    __slots__ = ("_loop_time", "_started", "_target", "size")

    def __init__(self, loop: asyncio.AbstractEventLoop, target: float = 5 * MOMENT) -> None:
        self.size = 1
        self._target = target
        self._loop_time = loop.time
        self._started = 0.0, 0.0

    def start(self) -> None:
        """Start timing a chunk."""
        self._started = perf_counter(), self._loop_time()

    def elapsed(self) -> float:
        """The seconds since `start`."""
        # A loop's clock may stand still within a turn, or be virtual and skip ahead.
        real, looped = self._started
        seconds, looped = perf_counter() - real, self._loop_time() - looped
        return seconds if seconds > looped else looped

    def stop(self, count: int, seconds: float | None = None) -> None:
        """Take note that `count` elements have been dealt with, in `seconds` or since `start`."""
        if seconds is None:
            seconds = self.elapsed()
        fitting = count * self._target / (seconds + 1e-9)
        if fitting > 4 * self.size:
            self.size *= 4
        # Do not shrink after a very short sample: it measures a chunk's overhead, not an
        # element's cost.
        elif fitting > self.size or 10 * seconds > self._target:
            self.size = int(fitting) or 1


_slicers: WeakKeyDictionary[asyncio.AbstractEventLoop, Slicer] = WeakKeyDictionary()


def current_slicer() -> Slicer:
    """The running loop's slicer."""
    loop = asyncio.get_running_loop()
    return _slicers.get(loop) or _slicers.setdefault(loop, Slicer(loop))


def has_time() -> bool:
    """`not current_slicer().spent()`, without the look-up while a slice lasts."""
    return perf_counter() < _this_thread.deadline or not current_slicer().spent()
