"""Writes a run's spans to a file as they come, from a thread of its own."""

import asyncio
import contextlib
import errno
import logging
import os
from functools import partial
from io import FileIO
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX, Thread

from ops.runtime import tracer
from ops.runtime.threads import Worker
from ops.runtime.trace_layout import Layout
from ops.runtime.tracer import Recorder

_SECONDS_BETWEEN_WRITES = 0.1

_SPANS_PER_WRITE = 128
"""Each write lets go of the GIL, so the event loop never waits longer than these take to spell."""

_END = b"\n]".ljust(255) + b"\n"
"""The spaces keep room on the disk, in which to say that the disk is full."""


class TraceFile:
    """A JSON array of events.

    Invariant: between writes the file is complete, since each write ends the array and the next
    overwrites that end. So nothing has to happen at an error, or before the process is killed.
    """

    def __init__(self, path: str) -> None:
        self.recorder = Recorder()
        self._path = path
        self._layout = Layout(self.recorder)
        self._worker = Worker(asyncio.get_running_loop())
        """Starts the thread that writes, and waits for it. At exit, no new one could be started."""
        self._writer: Thread | None = None
        self._closing: SimpleQueue[None] = SimpleQueue()
        self._length = 0
        """The bytes before the end of the array."""
        self._spans_left = tracer.MAX_SPANS

    async def open(self) -> None:
        """Create the file. Whatever this raises, `close` is due."""
        await asyncio.shield(self._worker.submit(self._start))

    async def close(self, timeout: float) -> None:
        """Write what is left. After `timeout` seconds, the thread goes on with that by itself."""
        self.recorder.is_on = False
        self._closing.put(None)
        if self._worker.is_alive():
            self._worker.put(partial(self._join_writer, timeout))
            await self._worker.stop()

    def _join_writer(self, timeout: float) -> None:
        if (writer := self._writer) is not None:
            self._writer = None
            writer.join(min(timeout, TIMEOUT_MAX))

    def _start(self) -> None:
        with contextlib.ExitStack() as on_error:
            try:
                file = on_error.enter_context(_replace(self._path))
                self._append(file, self._layout.heading())
            except OSError as error:
                problem = f"cannot write the trace ({error.strerror})"
                cure = "Pass trace= the name of a file in a folder that you can write to"
                raise OSError(error.errno, f"{problem}. {cure}", self._path) from None
            writer = Thread(target=self._run, args=[file], name="aiodataset-trace", daemon=True)
            writer.start()
            self._writer = writer
            on_error.pop_all()

    def _run(self, file: FileIO) -> None:
        try:
            with file:
                self._write_until_closed(file)
        except OSError as error:
            message = "The trace %s is cut short, and the run goes on without it: %s"
            logging.getLogger("pipeline").warning(message, self._path, error)
        finally:
            self.recorder.is_on = False
            self.recorder.spans.clear()

    def _write_until_closed(self, file: FileIO) -> None:
        is_closing = False
        while not is_closing:
            with contextlib.suppress(Empty):
                self._closing.get(timeout=_SECONDS_BETWEEN_WRITES)
                is_closing = True
            while self.recorder.spans:
                if not self._spans_left:
                    reason = f"only the first {tracer.MAX_SPANS:,} spans are kept"
                    return self._append(file, self._layout.cut(reason))
                self._write_some(file)
        return None

    def _write_some(self, file: FileIO) -> None:
        spans = self.recorder.take(min(_SPANS_PER_WRITE, self._spans_left))
        self._spans_left -= len(spans)
        self._append(file, [event for span in spans for event in self._layout.events(span)])

    def _append(self, file: FileIO, events: list[str]) -> None:
        data = ((",\n" if self._length else "[\n") + ",\n".join(events)).encode()
        try:
            _write_at(file, self._length, data + _END)
        except OSError:
            if self._length:
                with contextlib.suppress(OSError):
                    self._take_back(file)
            raise
        self._length += len(data)

    def _take_back(self, file: FileIO) -> None:
        """Undo a write that has failed halfway, and say so, in bytes that the file had before."""
        file.truncate(self._length + len(_END))
        [mark] = self._layout.cut("the file could not be written")
        _write_at(file, self._length, f",\n{mark}\n]".encode().ljust(len(_END)))


def _replace(path: str) -> FileIO:
    """A new file at `path`. If another run is still writing there, the two do not get mixed."""
    path = os.path.realpath(path)
    while True:
        with contextlib.suppress(FileExistsError):
            return FileIO(path, "x")
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError(errno.EISDIR if os.path.isdir(path) else errno.EINVAL, "not a plain file")
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)


def _write_at(file: FileIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    while data:
        data = data[file.write(data) :]
