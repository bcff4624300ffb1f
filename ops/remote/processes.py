"""`executor="process"`: a pool of local processes, started by loky."""

import asyncio
import itertools
import os
import signal
import socket
from typing import Any

from ops.remote import child
from ops.remote.channel import Channel
from ops.remote.pool import Answer, Pool, Worker
from ops.runtime import threads

_GRACE = 0.5
"""Seconds that a worker gets to flush its output and exit, before it is killed."""


class ProcessWorker(Worker):
    """One process, and the task that starts it, reads its answers and sees it to its end."""

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Answer]] = {}
        self._unsent: list[object] = []
        self._channel: Channel | None = None
        self._process: Any = None
        self._dismissed = False
        self._fate = ""
        self.task = self._loop.create_task(self._live(), name="aiodataset: process")

    def send(self, *request: Any) -> asyncio.Future[Answer]:
        answer: asyncio.Future[Answer] = self._loop.create_future()
        if self.lost:
            answer.set_result(("lost", self._fate))
            return answer
        self._waiting[number := next(self._numbers)] = answer
        if self._channel is None:
            self._unsent.append((number, request))
        else:
            self._channel.send((number, request))
        return answer

    def dismiss(self) -> None:
        """Make the process exit, and then `task` end."""
        self._dismissed = True
        if self._channel is not None:
            self._channel.close()

    async def _live(self) -> None:
        thread = threads.Worker(self._loop)  # Starting and joining a process both block.
        ends: list[socket.socket] = []
        cause = None
        try:
            thread.start()
            await asyncio.shield(thread.submit(lambda: self._launch(ends)))
            self._channel = channel = await Channel.over(ends[0])
            while self._unsent:
                channel.send(self._unsent.pop(0))
            while not self._dismissed and (message := await channel.receive()):
                self._waiting.pop(message[0]).set_result(message[1])
        except Exception as error:
            cause = repr(error)
        finally:
            self.dismiss()
            try:
                if thread.is_alive():
                    reaped = thread.submit(self._reap)
                    await thread.stop()
                    cause = cause or reaped.result()
            finally:
                for end in ends:
                    end.close()
                self.lost = True
                self._fate = cause or "it did not start"
                while self._waiting:
                    self._waiting.popitem()[1].set_result(("lost", self._fate))

    def _launch(self, ends: list[socket.socket]) -> None:
        from loky.backend import get_context

        (ours, theirs), (our_lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        ends += ours, our_lifeline
        with theirs, their_lifeline:
            # As a daemon, it does not hold up our exit if a stream was never closed.
            process = get_context("loky").Process(
                target=child.main, args=(theirs, their_lifeline), name="aiodataset", daemon=True
            )
            process.start()
        self._process = process

    def _reap(self) -> str:
        if (process := self._process) is None:
            return "it did not start"
        process.join(_GRACE)
        if process.is_alive():
            os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            process.join()
        if process.exitcode < 0:
            return f"process {process.pid} was killed by signal {-process.exitcode}"
        return f"process {process.pid} exited with code {process.exitcode}"


class ProcessPool(Pool[ProcessWorker]):
    """Belongs to one run, and so to one loop."""

    name = "process"

    def _start(self) -> ProcessWorker:
        return ProcessWorker()

    def _bury(self, worker: ProcessWorker) -> None:
        """Its task has done all that: it counts as lost only once it has been reaped."""

    async def close(self) -> None:
        self.closed = True
        for worker in self.workers:
            worker.dismiss()
        if self.workers:
            await asyncio.wait([worker.task for worker in self.workers])
