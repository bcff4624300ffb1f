"""The stages that read a plain iterator: in a thread, or on the loop."""

from collections.abc import Iterable, Iterator
from threading import current_thread
from time import perf_counter
from typing import Any

from ops.operators.sources.iterator_position import Continuing, IteratorStage, Resume
from ops.runtime import MOMENT, Scope, StageThread, Worker


class SyncIteratorStage(IteratorStage):
    """What reading a plain iterable takes, wherever that is done."""

    _iterator: Continuing | None = None

    def _read(self, deadline: float) -> None:
        """Buffer elements until there is no room or `deadline` has passed."""
        items, waiters = self.items, self.changed.waiters
        start = perf_counter()
        try:
            if self._iterator is None:
                _, self._iterator = self._begin(iter)
            for item in self._iterator:
                items.append(item)
                if waiters:
                    self.changed.notify_from_thread()
                held = len(items)
                if held >= self.wanted or held >= self.fits or perf_counter() > deadline:
                    self.weigh([item])
                    return
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and not isinstance(current_thread(), Worker):
                raise
            self._fail(error)
        finally:
            self.meter.busy += perf_counter() - start
        self._exhausted = True
        self._close()
        self.ended = True

    def _close(self) -> None:
        iterator, self._iterable = self._iterable, None
        if isinstance(iterator, Iterator) and (close := getattr(iterator, "close", None)):
            try:
                close()
            except Exception as error:
                self._fail_to_close(error)


class InlineIteratorStage(SyncIteratorStage):
    """Reads an iterable on the loop."""

    def __init__(self, scope: Scope, iterable: Iterable[Any], resume: Resume) -> None:
        super().__init__(scope, iterable, resume)
        self._context = self.run.context.copy()

    async def _advance(self) -> None:
        if self.run.calls.on_hold:
            await self.changed.until(lambda: not self.run.calls.on_hold)
        else:
            self._context.run(self._read, self.run.slicer.deadline)

    def on_stop(self) -> None:
        super().on_stop()
        self._context.run(self._close)


class ThreadIteratorStage(SyncIteratorStage):
    """Reads an iterable on one thread: its own, or the one on which it was made."""

    def __init__(
        self, scope: Scope, iterable: Iterable[Any], resume: Resume, home: StageThread | None
    ) -> None:
        super().__init__(scope, iterable, resume)
        self.meter.executor = "thread"
        self._home = home or self.thread()
        self._reading = False

    async def _advance(self) -> None:
        run = self.run
        if not (self._reading or run.calls.on_hold):
            self._reading = True
            self.submit_to(self._home, self._fill).add_done_callback(self._filled)
        await self.changed.until(
            lambda: self.ready() or run.finishing or not (self._reading or run.calls.on_hold)
        )

    def _fill(self) -> None:
        while self.has_room() and not self.ended:
            self._read(perf_counter() + MOMENT)

    def _filled(self, _: object) -> None:
        self._reading = False
        self.changed.notify()

    def on_stop(self) -> None:
        super().on_stop()
        if self._reading or hasattr(self._iterable, "close"):
            self.submit_to(self._home, self._close)
