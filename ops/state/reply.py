"""An outcome that any thread can give, and any number of tasks and threads can wait for."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from ops.runtime.threads import post, resolve

T = TypeVar("T")


class Reply(Generic[T]):
    """Like `concurrent.futures.Future`, but a waiter holds no lock that the giver needs.

    So a `KeyboardInterrupt` in a waiter, wherever it lands, cannot hang the giver.
    """

    __slots__ = ("_listeners", "done", "error", "value")

    value: T

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self._listeners: list[Callable[[], object]] = []

    def compute(self, function: Callable[..., T], *args: Any) -> None:
        """Call `function`, and keep what it returns or raises. It is not announced yet."""
        try:
            self.value = function(*args)
        except BaseException as error:
            self.error = error

    def announce(self) -> None:
        """Wake the waiters, now that `value` or `error` is set."""
        # A waiter lists itself and then reads `done`; this does the reverse. One sees the other.
        self.done = True
        for listener in self._listeners:
            listener()

    async def wait(self) -> None:
        """Return once it is done."""
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        self._listeners.append(partial(post, loop, resolve, woken))
        if not self.done:
            await woken

    def block(self) -> None:
        """`wait`, for a thread."""
        woken = threading.Lock()
        woken.acquire()
        self._listeners.append(woken.release)
        if not self.done:
            woken.acquire()

    def take(self) -> T:
        """The outcome, for a sole waiter. An error is let go of, as its traceback leads here."""
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            self.error = None
