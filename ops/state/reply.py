"""A result or error that one thread sets, and any number of tasks and threads can wait for."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from ops.runtime.threads import post, resolve

T = TypeVar("T")


class Reply(Generic[T]):
    """Like `concurrent.futures.Future`, but a waiter holds no lock that the setter needs.

    So a `KeyboardInterrupt` in a waiter, wherever it lands, cannot hang the thread that sets it.
    """

    __slots__ = ("_callbacks", "done", "error", "value")

    value: T

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self._callbacks: list[Callable[[], object]] = []

    def compute(self, function: Callable[..., T], *args: Any) -> None:
        """Call `function`, and keep what it returns or raises. Waiters sleep on until `notify`."""
        try:
            self.value = function(*args)
        except BaseException as error:
            self.error = error

    def notify(self) -> None:
        """Wake the waiters, now that `value` or `error` is set."""
        # A waiter adds its callback and then reads `done`; this sets `done` and then reads the
        # callbacks. So at least one sees what the other did, and no lock is needed.
        self.done = True
        for callback in self._callbacks:
            callback()

    async def wait(self) -> None:
        """Return once it is done."""
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        self._callbacks.append(partial(post, loop, resolve, woken))
        if not self.done:
            await woken

    def block(self) -> None:
        """`wait`, for a thread."""
        woken = threading.Lock()
        woken.acquire()
        self._callbacks.append(woken.release)
        if not self.done:
            woken.acquire()

    def take(self) -> T:
        """Return the result or raise the error. Only one waiter may call this.

        The error is dropped, since its traceback refers to this object, which would be a cycle.
        """
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            self.error = None
