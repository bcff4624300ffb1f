"""The reader of an indexed source whose rows have to be fetched."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from ops.elements.permutation import Numbers
from ops.files.index.open_files import OpenFiles
from ops.operators.indexed.stage import RowQueue
from ops.runtime import MOMENT, ChunkSizer, Scope, Signal, Stage, blame, take_first

FETCH_BYTES = 16 * 2**20
"""About the most that one fetch should give."""

_FIRST_WINDOW, _MOST_WINDOW = 16, 2**13
_LEAST_PIECE = 8


class Fetched(Protocol):
    """Some rows that have been fetched, in the order in which they were asked for."""

    def __len__(self) -> int: ...

    def decode(self, start: int, most: int) -> tuple[list[Any], int]:
        """On the loop: the elements for some rows from `start` on, and how many rows those are.

        An exception stands in the place of a row that has failed.
        """


class Fetcher(ABC):
    """Serves one stage."""

    files: OpenFiles

    @abstractmethod
    def fetch(self, rows: Numbers) -> Fetched:
        """In the thread: as many of the first rows as fit `FETCH_BYTES`, but at least one."""

    def close(self) -> None:
        """In the thread, after the last fetch."""
        self.files.close()


class FetchingStage(Stage):
    """A thread fetches a *window* of rows at a time, and the loop decodes them in pieces.

    The window doubles with each fetch. So the first element comes soon, and later rows that lie
    near one another are read together, however far apart they come out.
    """

    passive = True
    buffers = ("_out",)
    _has_fetched = False

    def __init__(
        self, scope: Scope, rows: RowQueue, fetcher: Fetcher, *, in_blocks: bool = False
    ) -> None:
        super().__init__(scope, rows)
        self._in_blocks = in_blocks
        """Whether its elements are blocks: one for each pull, of about `n` rows."""
        self.meter.executor = "thread"
        self._rows = rows
        self._fetcher = fetcher
        self._thread = self.thread()
        self._changed = Signal(self.run)
        self._sizer = ChunkSizer(self.run.loop, MOMENT)
        self._window = _FIRST_WINDOW
        self._wanted: list[int] = []
        """The rows that have been taken from the input, and not fetched."""
        self._job: asyncio.Future[Fetched] | None = None
        self._fetched: deque[Fetched] = deque()
        self._decoded = 0
        """How much of the first of those has gone to `_out`."""
        self._out: list[Any] = []

    async def _pull(self, n: int) -> list[Any]:
        while not self._out:
            if self._job is None and len(self._fetched) < 2 and await self._gather():
                self._start_fetch()
            elif self._fetched and self.run.slicer.spent():
                await self.run.slicer.next_slice()
            elif self._fetched:
                self._decode(n)
            elif self._job is not None:
                await self._changed.until(lambda: self._job is None)
            elif not (rows := await self._rows.pull(self._window)):
                return []
            else:
                self._wanted += rows
        n = 1 if self._in_blocks else n
        failed = [isinstance(each, Exception) for each in self._out[:n]]
        if failed[0]:
            raise blame(self.meter, self._out.pop(0))
        return take_first(self._out, failed.index(True) if True in failed else n)

    async def _gather(self) -> bool:
        """Fill the window, as far as rows can be had without waiting. Return whether it has any."""
        while (room := self._window - len(self._wanted)) > 0:
            if not (rows := await self._rows.pull_traced(room)):
                break
            self._wanted += rows
        return bool(self._wanted) and not self.stopped

    def _start_fetch(self) -> None:
        self._has_fetched = True
        self._job = self._thread.submit(self._fetch, self._wanted[: self._window])
        self._job.add_done_callback(self._fetch_done)

    def _fetch(self, rows: list[int]) -> Fetched:
        start = perf_counter()
        fetched = self._fetcher.fetch(np.array(rows))
        self.meter.add_work(perf_counter() - start)
        return fetched

    def _fetch_done(self, job: asyncio.Future[Fetched]) -> None:
        self._job = None
        if job.exception() is None and not self.stopped:  # Otherwise the run has ended.
            self._fetched.append(fetched := job.result())
            del self._wanted[: len(fetched)]
            self._window = min(max(2 * len(fetched), _FIRST_WINDOW), _MOST_WINDOW)
        self._changed.notify()

    def _decode(self, n: int) -> None:
        fetched, start = self._fetched[0], perf_counter()
        most = max(_LEAST_PIECE, self._sizer.size)
        self._sizer.start()
        self._out, count = fetched.decode(self._decoded, n if self._in_blocks else most)
        self._sizer.stop(count)
        self._decoded += count
        if self._decoded == len(fetched):
            self._fetched.popleft()
            self._decoded = 0
        self.meter.add_work(perf_counter() - start)

    def on_stop(self) -> None:
        self._fetched.clear()
        self._fetcher.files.stop()
        if self._has_fetched:
            self._thread.submit(self._fetcher.close)
