"""The main function of a worker process."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from ops.remote import functions, wire
from ops.remote.channel import Channel
from ops.remote.pool import Answer
from ops.remote.server import Server, working_directory


def main(end: socket.socket, parent_monitor: socket.socket) -> None:
    """Answer the requests that come over `end`, until the parent closes its own end, or dies.

    `parent_monitor` carries no data. Its other end closes when the parent dies.
    """
    _tie_to_parent(end, parent_monitor)
    _keep_freed_memory()
    channel = Channel(end)
    threading.Thread(target=channel.write, daemon=True).start()
    request_id, init = channel.receive() or _exit()
    server = Server(working_directory())
    with asyncio.Runner() as runner:
        channel.send((request_id, answer := _initialize(init, runner)))
        if answer[0] == "value":
            runner.run(_serve(channel, server))
    _read(channel, lambda *_: None)


def _tie_to_parent(end: socket.socket, parent_monitor: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which closes us.
    multiprocessing.current_process().daemon = False  # Users' code may start processes.
    end.set_inheritable(False)
    if sys.platform != "win32":
        os.setpgid(0, 0)  # Those processes are then killed with us.
        # The parent learns of our death when this socket closes, so no fork may keep it open.
        os.register_at_fork(after_in_child=end.close)
    if sys.platform == "linux":
        import fcntl

        # The kernel then ends our group with SIGIO when the parent dies, even if a call holds
        # the GIL.
        fcntl.fcntl(parent_monitor, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent_monitor, fcntl.F_SETFL, os.O_ASYNC)


def _keep_freed_memory() -> None:
    """Spare each chunk's results a page fault for every 4 KB.

    glibc gives free memory back to the system once there is twice as much as the largest block
    that has been freed, up to 32 MiB. A chunk's results are freed together, and would exceed that.
    So this frees a large block, which costs nothing as its pages are never touched.
    """
    bytes(31 * 2**20)


def _initialize(data: bytes | None, runner: asyncio.Runner) -> Answer:
    """Call the pickled `init`, if any. The loop is not running yet, so that it may block."""
    try:
        if data is not None:
            with functions.loading_init(data) as init:
                if asyncio.iscoroutine(result := init()):
                    runner.run(result)
    except BaseException as error:
        return "error", wire.pack_error(error)
    return "value", None


async def _serve(channel: Channel, server: Server) -> None:
    loop = asyncio.get_running_loop()
    tasks = set()  # The loop itself holds a task only weakly.

    async def answer(request_id: int, request: tuple[Any, ...]) -> None:
        channel.send((request_id, await server.handle(*request)))

    def begin(message: Any) -> None:
        tasks.add(task := loop.create_task(answer(*message)))
        task.add_done_callback(tasks.discard)

    def hand_to_loop(message: Any) -> None:
        loop.call_soon_threadsafe(begin, message)

    threading.Thread(target=_read, args=(channel, hand_to_loop), daemon=True).start()
    await loop.create_future()


def _read(channel: Channel, handle: Callable[[Any], None]) -> NoReturn:
    """Pass on each message, and exit after the last."""
    try:
        while True:
            handle(channel.receive() or _exit())
    except BaseException:
        traceback.print_exc()
        _exit(1)


def _exit(code: int = 0) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code)  # A call that is stuck must not keep us alive.
