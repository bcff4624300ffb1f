"""The main function of a worker process."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import socket
import sys
from typing import Any

from ops.remote.channel import Channel
from ops.remote.server import Server


def main(end: socket.socket, parent_monitor: socket.socket) -> None:
    """Answer the requests that come over `end`, until the parent closes its own end, or dies.

    `parent_monitor` carries no data. Its other end closes when the parent dies.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which closes us.
    multiprocessing.current_process().daemon = False  # Users' code may start processes.
    end.set_inheritable(False)
    if sys.platform != "win32":
        # The parent learns of our death when this socket closes, so no fork may keep it open.
        os.register_at_fork(after_in_child=end.close)
    if sys.platform == "linux":
        import fcntl

        # The kernel then ends us with SIGIO when the parent dies, even if a call holds the GIL.
        fcntl.fcntl(parent_monitor, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent_monitor, fcntl.F_SETFL, os.O_ASYNC)
    asyncio.run(_serve(end))


async def _serve(end: socket.socket) -> None:
    channel, server = await Channel.over(end), Server()
    tasks = set()  # The loop itself holds a task only weakly.

    async def answer(request_id: int, request: tuple[Any, ...]) -> None:
        channel.send((request_id, await server.handle(*request)))

    while message := await channel.receive():
        tasks.add(task := asyncio.create_task(answer(*message)))
        task.add_done_callback(tasks.discard)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(0)  # A call that is stuck must not keep us alive.
