"""CPython's private names, and where its builds differ, so that each is checked in one place."""

import asyncio
import inspect
import operator
import sys
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any, Final, TypeVar

T = TypeVar("T")

FREE_THREADED: Final = "free-threading" in sys.version
"""Whether this build can run without the GIL. Safety goes by this, and only speed by `has_gil`."""

has_gil: Callable[[], bool] = getattr(sys, "_is_gil_enabled", lambda: True)
"""Whether threads take turns just now. Importing an older extension turns the GIL back on."""

running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
"""The loop that is running in this thread, or `None`, without the cost of an exception."""

calling_frame: Callable[[int], FrameType] = sys._getframe
"""The frame so many calls up the stack."""

is_owned: Callable[[Any], bool] = operator.methodcaller("_is_owned")
"""Whether this thread holds an `RLock`."""


def copy_deque(queue: deque[T]) -> deque[T]:
    """A copy of a deque that another thread may be changing."""
    while True:
        try:
            return queue.copy()
        except RuntimeError:  # It is not atomic in the first free-threaded releases of 3.14.
            pass


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, also if an annotation names what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def disown(task: asyncio.Task[Any]) -> None:
    """Keep `asyncio.run` from waiting for `task` at exit, and from complaining of it."""
    asyncio._unregister_task(task)
    task._log_destroy_pending = False  # type: ignore[attr-defined]


def is_waiting(task: asyncio.Task[Any]) -> bool:
    """Whether `task` waits for something that has not happened yet."""
    future = getattr(task, "_fut_waiter", None)
    return future is not None and not future.done()


def has_raised(task: asyncio.Task[Any]) -> bool:
    """Whether a finished `task` has an exception, which asyncio will still report if unseen."""
    return task._exception is not None


def after_next_step(task: asyncio.Task[Any], callback: Callable[[], object]) -> None:
    """Call back once `task` has been woken, and has run up to its next wait or its end."""
    if is_waiting(task):
        task._fut_waiter.add_done_callback(lambda _: callback())  # type: ignore[attr-defined]
    else:
        task.get_loop().call_soon(callback)


def disown_process(process: Any) -> None:
    """Keep `multiprocessing` from ending `process` when this one exits."""
    sys.modules["multiprocessing.process"]._children.discard(process)
