"""One local worker process, started by loky, as its parent sees it."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

from ops.remote import process_main, wire
from ops.remote.channel import Channel
from ops.remote.pool import Answer, RemoteWorker
from ops.runtime.compat import disown_process
from ops.runtime.threads import post, resolve

_GRACE_SECONDS = 0.5
"""Seconds that a worker gets to flush its output and exit, before it is killed."""

_sockets: WeakSet[socket.socket] = WeakSet()
"""Each side learns of the other's death when these close, so no fork may keep them open."""

_processes: WeakSet[Any] = WeakSet()
"""A fork inherits these as its own children, and would end them as it exits."""


def _leave_workers_to_parent() -> None:
    for end in _sockets:
        end.close()
    for process in _processes:
        disown_process(process)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_workers_to_parent)


class ProcessWorker(RemoteWorker):
    """A process, and the thread that starts it, reads its answers and reaps it.

    It belongs to no event loop. It counts as `lost` only once it has been reaped, so the pool has
    nothing left to release.
    """

    def __init__(
        self,
        environment: dict[str, str],
        init: bytes | None,
        on_start: Callable[[Answer], object] = lambda _: None,
    ) -> None:
        """Start the process. `on_start` gets the outcome of the pickled `init`, in any thread."""
        super().__init__()
        self._lock = threading.Lock()
        self._request_ids = itertools.count()
        self._unanswered: dict[int, Callable[[Answer], object]] = {}
        self._process: Any = None
        self._grace = _GRACE_SECONDS
        self._cause_of_death = ""
        with contextlib.ExitStack() as sockets:
            # Nothing is sent over the monitor: its closing tells the process that we have died.
            ours, theirs = map(sockets.enter_context, socket.socketpair())
            monitor, their_monitor = map(sockets.enter_context, socket.socketpair())
            _sockets.update([ours, theirs, monitor, their_monitor])
            self._channel = Channel(ours)
            self._channel.send((self._expect(partial(self._started, on_start)), init))
            launch = partial(self._launch, theirs, their_monitor, environment)
            self._thread = _start_thread(partial(self._supervise, launch, monitor))
            sockets.pop_all()

    def send(self, *request: Any) -> asyncio.Future[Answer]:
        answer, request_id = self._future_answer()
        if request_id is not None:
            self._channel.send((request_id, request))
        return answer

    def stop(self) -> None:
        """Tell the process to exit, and kill it if it does not."""
        with self._lock:
            if not self.lost:
                self._channel.shut_down()

    async def wait(self) -> None:
        """Wait until the process has been reaped."""
        await asyncio.shield(self._future_answer()[0])
        self.join()  # This hardly blocks: the thread has nothing left to do but return.

    def join(self) -> None:
        """`wait`, for blocking use."""
        self._thread.join()

    def _kill(self) -> None:
        self._grace = 0
        self.stop()

    def _future_answer(self) -> tuple[asyncio.Future[Answer], int | None]:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Answer] = loop.create_future()
        return answer, self._expect(partial(post, loop, resolve, answer))

    def _expect(self, deliver: Callable[[Answer], object]) -> int | None:
        """The id for a request whose answer goes to `deliver`, or `None` if the worker is lost."""
        with self._lock:
            if not self.lost:
                self._unanswered[request_id := next(self._request_ids)] = deliver
                return request_id
        deliver(("lost", self._cause_of_death))
        return None

    def _started(self, on_start: Callable[[Answer], object], answer: Answer) -> None:
        if answer[0] == "error":
            self._cause_of_death = f"init raised {wire.unpack_error(answer[1])!r}"
            self.retired = True
            self.stop()
        on_start(answer)

    def _supervise(self, launch: Callable[[], None], monitor: socket.socket) -> None:
        writer = None
        try:
            launch()
            writer = _start_thread(self._channel.write)
            while self._deliver(self._channel.receive()):
                pass
        except Exception as error:
            self._cause_of_death = repr(error)
        finally:
            self.stop()
            ending = self._reap()
            if writer is not None:
                writer.join()
            with self._lock:
                self._cause_of_death = self._cause_of_death or ending
                self.lost = True
            monitor.close()
            self._channel.close()
            while self._unanswered:
                self._unanswered.popitem()[1](("lost", self._cause_of_death))

    def _deliver(self, message: tuple[int, Answer] | None) -> bool:
        """A call of its own, so that no variable holds an answer while the thread waits."""
        if message is not None:
            self._unanswered.pop(message[0])(message[1])
        return message is not None

    def _launch(self, end: socket.socket, monitor: socket.socket, env: dict[str, str]) -> None:
        with end, monitor:
            from loky.backend import get_context

            main = partial(process_main.main, end, monitor)
            # As a daemon, it does not hold up our exit if it was never closed.
            process = get_context("loky").Process(
                target=main, name="aiodataset", daemon=True, env=env
            )
            _processes.add(process)
            process.start()
        self._process = process

    def _reap(self) -> str:
        """Wait for the process to exit, or else kill it, and say how it ended."""
        if (process := self._process) is None:
            return "it did not start"
        process.join(self._grace)
        if process.exitcode is None:
            with contextlib.suppress(OSError):  # Any thread may have reaped it just now.
                os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        if (self.retired or process.exitcode != 0) and sys.platform != "win32":
            with contextlib.suppress(OSError):  # A call that hangs often waits for a child.
                os.killpg(process.pid, signal.SIGKILL)
        process.join()
        self._process = None
        if self.retired:
            return f"process {process.pid} was replaced, as a call in it hung"
        if (process.exitcode or 0) < 0:
            return f"process {process.pid} was killed by signal {-process.exitcode}"
        return f"process {process.pid} exited with code {process.exitcode}"


def _start_thread(job: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=job, name="aiodataset-channel", daemon=True)
    thread.start()
    return thread
