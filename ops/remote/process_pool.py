"""`executor="process"`: a pool of local processes, started by loky."""

import asyncio
import itertools
import os
import signal
import socket
from functools import partial
from typing import Any

from ops.remote import process_main
from ops.remote.channel import Channel
from ops.remote.pool import Answer, Pool, RemoteWorker
from ops.runtime.threads import Worker

_GRACE_SECONDS = 0.5
"""Seconds that a worker gets to flush its output and exit, before it is killed."""


class ProcessWorker(RemoteWorker):
    """One process, and the task that starts it, reads its answers and reaps it.

    It counts as `lost` only once it has been reaped, so the pool has nothing left to release.
    """

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._request_ids = itertools.count()
        self._unanswered: dict[int, asyncio.Future[Answer]] = {}
        self._unsent: list[object] = []
        """The requests that came before the process was up."""
        self._channel: Channel | None = None
        self._process: Any = None
        self._stopping = False
        self._cause_of_death = "it did not start"
        self.task = self._loop.create_task(self._supervise(), name="aiodataset: process")

    def send(self, *request: Any) -> asyncio.Future[Answer]:
        answer: asyncio.Future[Answer] = self._loop.create_future()
        if self.lost:
            answer.set_result(("lost", self._cause_of_death))
            return answer
        self._unanswered[request_id := next(self._request_ids)] = answer
        if self._channel is None:
            self._unsent.append((request_id, request))
        else:
            self._channel.send((request_id, request))
        return answer

    def stop(self) -> None:
        """Tell the process to exit, after which `task` ends."""
        self._stopping = True
        if self._channel is not None:
            self._channel.close()

    async def _supervise(self) -> None:
        thread = Worker(self._loop)  # Starting and joining a process both block.
        sockets: list[socket.socket] = []
        cause = None
        try:
            await asyncio.shield(thread.submit(lambda: self._launch(sockets)))
            self._channel = channel = await Channel.over(sockets[0])
            while self._unsent:
                channel.send(self._unsent.pop(0))
            while not self._stopping and (message := await channel.receive()):
                self._unanswered.pop(message[0]).set_result(message[1])
        except Exception as error:
            cause = repr(error)
        finally:
            self.stop()
            try:
                if thread.is_alive():
                    reaped = thread.submit(self._reap)
                    await thread.stop()
                    cause = cause or reaped.result()
            finally:
                for each in sockets:
                    each.close()
                self.lost = True
                self._cause_of_death = cause or self._cause_of_death
                while self._unanswered:
                    self._unanswered.popitem()[1].set_result(("lost", self._cause_of_death))

    def _launch(self, sockets: list[socket.socket]) -> None:
        """Start the process. This blocks.

        Our sockets go into `sockets` first, so that they are closed even if starting fails. One
        carries the messages. Nothing is ever sent over the other: its closing tells the process
        that we have died.
        """
        from loky.backend import get_context

        (ours, theirs), (our_monitor, their_monitor) = socket.socketpair(), socket.socketpair()
        sockets += ours, our_monitor
        with theirs, their_monitor:
            # As a daemon, it does not hold up our exit if a stream was never closed.
            main = partial(process_main.main, theirs, their_monitor)
            process = get_context("loky").Process(target=main, name="aiodataset", daemon=True)
            process.start()
        self._process = process

    def _reap(self) -> str | None:
        """Wait for the process to exit, or else kill it, and say how it ended. This blocks."""
        if (process := self._process) is None:
            return None
        process.join(_GRACE_SECONDS)
        if process.is_alive():
            os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            process.join()
        if process.exitcode < 0:
            return f"process {process.pid} was killed by signal {-process.exitcode}"
        return f"process {process.pid} exited with code {process.exitcode}"


class ProcessPool(Pool[ProcessWorker]):
    """Belongs to one run, and so to one loop."""

    name = "process"
    worker_type = ProcessWorker

    async def close(self) -> None:
        self.closed = True
        for worker in self.workers:
            worker.stop()
        if self.workers:
            await asyncio.wait([worker.task for worker in self.workers])
