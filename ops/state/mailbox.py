"""Applies an actor's messages one at a time, in order of arrival, on whichever thread suits.

A message is a plain function and its arguments. Its `cost`, a function of the same arguments,
estimates in nanoseconds how long it would take now. The cost decides where it runs:

- A small message that finds the mailbox idle is applied at once, by its sender.
- Any other waits in the backlog. Small ones at its front are applied in the next time slice of
  their sender's event loop, and the rest by a thread that the mailbox starts when it needs one.
"""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from math import inf
from typing import Any, TypeVar
from weakref import WeakSet

from ops.elements.convert import detached
from ops.pieces import Pacer
from ops.runtime import JobThread, compat, start_thread
from ops.runtime.slices import SLICE, current_slicer, has_time
from ops.state.reply import Reply

T = TypeVar("T")
Cost = Callable[..., float]

_MAX_COST_ON_LOOP = 1_000_000
"""The cost up to which a message may run on an event loop."""

_LIKELY_TO_END_SLICE = SLICE * 1e9 / 4
"""The cost from which a message is likely to use up what is left of a slice."""

_IDLE_TIMEOUT = 0.05
"""Seconds for which a mailbox's thread waits for more work before it exits."""

NOT_SENT: Any = object()
"""What `try_send` returns in place of a result, if the message would have had to wait."""


class _QueuedMessage(Reply[T]):
    """A message in the backlog. It copies its arguments, which the sender may change meanwhile."""

    __slots__ = ("apply", "args", "cost", "waiting")

    def __init__(self, cost: Cost, apply: Callable[..., T], args: tuple[Any, ...]) -> None:
        super().__init__()
        self.cost = cost
        self.apply = apply
        self.args = [detached(arg) for arg in args]
        self.waiting = True
        """True until it starts to be applied, or its sender is cancelled and withdraws it."""

    def is_small(self) -> bool:
        return self.cost(*self.args) <= _MAX_COST_ON_LOOP


class Mailbox:
    """Only the holder of `_lock`, a sender or the mailbox's thread, may touch the actor's store.

    Invariant: a message leaves `_backlog` only after it was applied, and nobody goes ahead of
    the backlog. Otherwise a small message could overtake a large one that came first.
    """

    def __init__(self) -> None:
        self.messages = 0
        self._reset()
        _fork_guard().watch(self)

    def _reset(self) -> None:
        # An RLock knows its owner, so `release` can be tried blindly in a `finally`. With any
        # test before it, a KeyboardInterrupt could land in between and leave the actor locked.
        # In Python 3.14 it can do that to `with lock` too, just as that has acquired it.
        self._lock: Any = threading.RLock()
        self._backlog: deque[_QueuedMessage[Any]] = deque()
        self._thread: JobThread | None = None

    @property
    def backlog(self) -> int:
        """How many messages are waiting."""
        return sum(message.waiting for message in compat.copy_deque(self._backlog))

    def try_send(self, apply: Callable[[Any], T], argument: Any) -> T:
        """`send`, for a message that is known to be tiny, unless it would have to wait.

        A coroutine, an estimate and `*args` together take longer than finding a key does.
        """
        if has_time() and not self._backlog:
            try:
                if self._lock.acquire(False):
                    self.messages += 1
                    return apply(argument)
            finally:
                try:  # noqa: SIM105 (`contextlib.suppress` is too slow for this path.)
                    self._lock.release()
                except RuntimeError:
                    pass
        return NOT_SENT  # type: ignore[no-any-return]

    async def send(self, cost: Cost, apply: Callable[..., T], *args: Any) -> T:
        """Apply a message without holding up the loop. If cancelled in time, it is withdrawn."""
        if has_time() and not self._backlog:
            price = inf
            try:
                if self._lock.acquire(False) and (price := cost(*args)) <= _MAX_COST_ON_LOOP:
                    self.messages += 1
                    result = apply(*args)
            finally:
                try:  # noqa: SIM105 (`contextlib.suppress` is too slow for this path.)
                    self._lock.release()
                except RuntimeError:
                    pass
            if price <= _MAX_COST_ON_LOOP:
                if price > _LIKELY_TO_END_SLICE and not has_time():
                    # Waiting now spares the next message the copying of its arguments.
                    await current_slicer().next_slice()
                return result
        message = _QueuedMessage(cost, apply, args)
        small = message.is_small()
        try:
            self._backlog.append(message)
            if small:  # The loop's next slice comes sooner than a thread's answer.
                await current_slicer().next_slice()
                self._drain_within_slice()
            if not message.done:
                self._wake_thread()
                await message.wait()
        finally:
            message.waiting = False
        return message.take()

    def call(self, cost: Cost, apply: Callable[..., T], *args: Any, inline: bool) -> T:
        """Apply a message, blocking. It may run in the calling thread only if `inline` is set."""
        if compat.is_owned(self._lock):
            raise RuntimeError(
                "an actor was called in the middle of one of its own messages, as from a signal "
                "handler. Let the handler set a flag or raise, and call the actor afterwards."
            )
        if inline and not self._backlog:
            try:
                self._lock.acquire()
                self.messages += 1
                return apply(*args)
            finally:
                try:  # noqa: SIM105 (An interrupt could land in `contextlib.suppress`.)
                    self._lock.release()
                except RuntimeError:
                    pass
        message = _QueuedMessage(cost, apply, args)
        try:
            self._backlog.append(message)
            try:
                self._wake_thread()
            except RuntimeError:  # No thread can be started while the interpreter exits.
                self._drain()
            message.block()
        finally:
            message.waiting = False
        return message.take()

    def _drain_within_slice(self) -> None:
        """Apply small messages on the loop, for as long as its slice lasts."""
        try:
            if self._lock.acquire(False):
                while self._backlog and self._backlog[0].is_small():
                    self._apply_first().notify()
                    if not has_time():
                        break
        finally:
            with contextlib.suppress(RuntimeError):
                self._lock.release()

    def _drain(self) -> None:
        """Apply the whole backlog, with pauses that let other threads have the GIL."""
        pacer = Pacer()
        while self._backlog:
            with self._lock:
                if not self._backlog:
                    return
                message = self._apply_first()
            # Wake the sender only after the lock is released. Otherwise it would find the actor
            # busy, and have to queue its next message too.
            message.notify()
            pacer.pause()

    def _apply_first(self) -> _QueuedMessage[Any]:
        """Apply the first message, unless it was withdrawn, and take it off the backlog."""
        message = self._backlog[0]
        if message.waiting:
            message.waiting = False
            self.messages += 1
            message.compute(message.apply, *message.args)
        return self._backlog.popleft()

    def _wake_thread(self) -> None:
        """Have a thread drain the backlog."""
        # Senders that race here may each start a thread. That is harmless, as `_drain` locks.
        if self._thread is None or not self._thread.put(self._drain):
            self._thread = start_thread("aiodataset-actor", self._drain, _IDLE_TIMEOUT)


class _ForkGuard:
    """Lets a fork happen only between messages.

    A fork copies memory, but no other thread. In the middle of a message, it would give the child
    a half-written store, and a lock that nobody releases.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._mailboxes: WeakSet[Mailbox] = WeakSet()
        self._locked: list[Mailbox] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._lock_all, after_in_parent=self._unlock_all, after_in_child=self._reset
            )

    def watch(self, mailbox: Mailbox) -> None:
        with self._lock:
            self._mailboxes.add(mailbox)

    def _lock_all(self) -> None:
        self._lock.acquire()
        for mailbox in list(self._mailboxes):
            mailbox._lock.acquire()
            self._locked.append(mailbox)

    def _unlock_all(self) -> None:
        while self._locked:
            self._locked.pop()._lock.release()
        self._lock.release()

    def _reset(self) -> None:
        """Empty the child's mailboxes: the senders of what was queued exist only in the parent."""
        while self._locked:
            self._locked.pop()._reset()
        self._lock = threading.RLock()


_fork_guard = functools.cache(_ForkGuard)
