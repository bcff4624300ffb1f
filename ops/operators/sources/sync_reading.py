"""The stages that read a plain iterator: in a thread, or on the loop."""

from collections.abc import Iterable, Iterator
from contextvars import Context
from threading import current_thread
from time import perf_counter
from typing import Any

from ops.operators.sources.iterator_position import Continuing, IteratorStage, Resume
from ops.runtime import MOMENT, Feed, Scope, StageThread, Worker
from ops.runtime.failure import explain_threads

_THREAD_ADVICE = (
    "A sync iterator is read in a thread of its own. If it belongs to the thread that made it, as "
    "an SQLite cursor does, open it in a generator function and pass that to from_generator. In "
    'async code you can instead pass executor="inline", which reads it on the event loop.'
)


class SyncIteratorStage(IteratorStage):
    """What reading a plain iterable takes, wherever that is done."""

    _iterator: Continuing | None = None
    _home: StageThread | None = None
    _context: Context | None = None
    _reading = False
    waiting = interrupted = False
    """These are its feed's. There, they would tie that in a cycle with `elements`."""

    async def open_feed(self) -> Feed | None:
        feed = IteratorFeed(self)
        feed.thread, feed.context, feed.owned = self._home, self._context, self._owned
        feed.is_open = not (self.ready() or self._reading or self._to_skip or self.run.finishing)
        if feed.is_open:
            self.waiting = self.interrupted = False
        return self.count_feed(feed)

    def is_used_up(self) -> bool:
        """Whether a pull would give nothing."""
        return self.ended and not self.items and self.failure is None

    def elements(self) -> Iterator[Any]:
        """In the iterator's home: take its items, without letting them rest in the buffer."""
        run, calls = self.run, self.run.calls
        try:
            # A checkpoint puts calls on hold and then looks at `waiting`. This does the reverse,
            # so at least one sees what the other did.
            self.waiting = True
            if self.interrupted or calls.on_hold or self.stopped:
                return
            for item in self._continuing():
                self.waiting = False
                if calls.on_hold or run.finishing or self.stopped:
                    self.items.append(item)
                    return
                self.taken += 1
                if self._stateful is not None:
                    item, self._source_state = item
                yield item
                self.waiting = True
                if self.interrupted or calls.on_hold or run.finishing or self.stopped:
                    return
        except GeneratorExit:
            raise
        except BaseException as error:
            self._fail_unless_ctrl_c(error)
        self._end()

    def _read(self, deadline: float) -> None:
        """Buffer elements until there is no room or `deadline` has passed."""
        items, waiters = self.items, self.changed.waiters
        start = perf_counter()
        try:
            for item in self._continuing():
                items.append(item)
                if waiters:
                    self.changed.notify_from_thread()
                held = len(items)
                if held >= self.wanted or held >= self.fits or perf_counter() > deadline:
                    self.weigh([item])
                    return
        except BaseException as error:
            self._fail_unless_ctrl_c(error)
        finally:
            self.meter.add_work(perf_counter() - start)
        self._end()

    def _continuing(self) -> Continuing:
        if self._iterator is None:
            _, self._iterator = self._begin(iter)
        return self._iterator

    def _fail_unless_ctrl_c(self, error: BaseException) -> None:
        if isinstance(current_thread(), Worker):
            explain_threads(error, _THREAD_ADVICE)
        elif isinstance(error, KeyboardInterrupt):
            raise error
        self._fail(error)

    def _end(self) -> None:
        self._exhausted = True
        self._close()
        self.ended = True

    def _close(self) -> None:
        iterator, self._iterable, self._iterator = self._iterable, None, None
        if isinstance(iterator, Iterator) and (close := getattr(iterator, "close", None)):
            try:
                close()
            except Exception as error:
                explain_threads(error, _THREAD_ADVICE)
                self._fail_to_close(error)


class IteratorFeed(Feed):
    """The items of a sync iterator, on their way to a step through stages that pass them on."""

    def __init__(self, source: SyncIteratorStage) -> None:
        self.elements, self.meters = source.elements(), []
        self._source = source
        self._counted = source.taken

    @property
    def waiting(self) -> bool:
        return self._source.waiting

    def interrupt(self) -> None:
        self._source.interrupted = True

    def count(self, seconds: float = 0.0) -> int:
        count, self._counted = self._source.taken - self._counted, self._source.taken
        self._source.meter.add_work(seconds)
        for meter in self.meters:
            meter.elements += count
        return count


class InlineIteratorStage(SyncIteratorStage):
    """Reads an iterable on the loop."""

    _context: Context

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

    _home: StageThread

    def __init__(
        self, scope: Scope, iterable: Iterable[Any], resume: Resume, home: StageThread | None
    ) -> None:
        super().__init__(scope, iterable, resume)
        self.meter.executor = "thread"
        self._home = home or self.thread()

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
        if self._owned or hasattr(self._iterable, "close"):
            self.submit_to(self._home, self._close)
