"""Applies an actor's messages one at a time, in order of arrival, on whichever thread suits.

A message is a plain function and its arguments. Its `cost`, a function of the same arguments,
estimates in nanoseconds how long it would take now.
"""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from math import inf
from queue import Empty, SimpleQueue
from typing import Any, TypeVar
from weakref import WeakSet

from ops.elements.convert import detached
from ops.pieces import Pacer
from ops.runtime.slices import SLICE, current_slicer, has_time
from ops.state.reply import Reply

T = TypeVar("T")
Cost = Callable[..., float]

_SMALL = 1_000_000
"""The cost up to which a message may run on an event loop."""

_ENDS_SLICES = SLICE * 1e9 / 4
"""The cost from which a message is likely to use up what is left of a slice."""

_LINGER = 0.05


class _Letter(Reply[T]):
    """A message that has to wait, with its own copy of the arguments."""

    __slots__ = ("apply", "args", "cost", "waiting")

    def __init__(self, cost: Cost, apply: Callable[..., T], args: tuple[Any, ...]) -> None:
        super().__init__()
        self.cost = cost
        self.apply = apply
        self.args = [detached(arg) for arg in args]
        self.waiting = True
        """Until it is taken up, or its sender withdraws it."""

    def is_small(self) -> bool:
        return self.cost(*self.args) <= _SMALL


class Mailbox:
    """Whoever holds `_owner` may touch the actor's state: a caller, or the worker.

    Invariant: a letter leaves `_backlog` only after it was applied, and nobody goes ahead of
    the backlog. Otherwise a small message could overtake a large one that came first.
    """

    def __init__(self) -> None:
        self.messages = 0
        self._reset()
        _fork_guard().watch(self)

    def _reset(self) -> None:
        # An RLock knows its owner, so `release` can be tried blindly in a `finally`. With any
        # test before it, a KeyboardInterrupt could land in between and leave the actor locked.
        self._owner: Any = threading.RLock()
        self._backlog: deque[_Letter[Any]] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._attended = False

    @property
    def backlog(self) -> int:
        """How many messages are waiting."""
        return sum(letter.waiting for letter in self._backlog.copy())

    async def send(self, cost: Cost, apply: Callable[..., T], *args: Any) -> T:
        """Apply a message without holding up the loop. If cancelled in time, it is withdrawn."""
        if has_time() and not self._backlog:
            price = inf
            try:
                if self._owner.acquire(False) and (price := cost(*args)) <= _SMALL:
                    self.messages += 1
                    result = apply(*args)
            finally:
                try:  # noqa: SIM105
                    self._owner.release()
                except RuntimeError:
                    pass
            if price <= _SMALL:
                if price > _ENDS_SLICES and not has_time():
                    # Waiting now spares the next message the copying of its arguments.
                    await current_slicer().next_slice()
                return result
        letter = _Letter(cost, apply, args)
        small = letter.is_small()
        try:
            self._backlog.append(letter)
            if small:  # The loop's next slice comes sooner than a thread's answer.
                await current_slicer().next_slice()
                self._drain_within_slice()
            if not letter.done:
                self._ring()
                await letter.wait()
        finally:
            letter.waiting = False
        return letter.take()

    def call(self, cost: Cost, apply: Callable[..., T], *args: Any, here: bool) -> T:
        """Apply a message, blocking. Unless `here` is set, this thread only waits for it."""
        if self._owner._is_owned():
            raise RuntimeError(
                "an actor was called in the middle of one of its own messages, as from a signal "
                "handler. Let the handler set a flag or raise, and call the actor afterwards."
            )
        if here and not self._backlog:
            with self._owner:
                self.messages += 1
                return apply(*args)
        letter = _Letter(cost, apply, args)
        try:
            self._backlog.append(letter)
            try:
                self._ring()
            except RuntimeError:  # No thread can be started while the interpreter exits.
                self._drain()
            letter.block()
        finally:
            letter.waiting = False
        return letter.take()

    def _drain_within_slice(self) -> None:
        """Apply small letters on the loop, for as long as its slice lasts."""
        try:
            if self._owner.acquire(False):
                while self._backlog and self._backlog[0].is_small():
                    self._apply_first().announce()
                    if not has_time():
                        break
        finally:
            with contextlib.suppress(RuntimeError):
                self._owner.release()

    def _drain(self) -> None:
        pacer = Pacer()
        while self._backlog:
            with self._owner:
                if not self._backlog:
                    return
                letter = self._apply_first()
            # Only now: a sender that woke to find the actor busy would queue its next message too.
            letter.announce()
            pacer.pause()

    def _apply_first(self) -> _Letter[Any]:
        letter = self._backlog[0]
        if letter.waiting:
            letter.waiting = False
            self.messages += 1
            letter.compute(letter.apply, *letter.args)
        return self._backlog.popleft()

    def _ring(self) -> None:
        # Two workers at once are harmless, so no lock is needed to make sure of one.
        self._bell.put(None)
        if not self._attended:
            _Worker(self).start()


class _Worker(threading.Thread):
    """Drains one mailbox, and ends when that has been idle for a moment."""

    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__(name="aiodataset-actor", daemon=True)
        self._mailbox = mailbox
        self._draining = False

    @property
    def busy(self) -> bool:
        """Whether a message is running or waiting."""
        return self._mailbox.backlog > 0 or self._draining

    def run(self) -> None:
        mailbox = self._mailbox
        while True:
            mailbox._attended = True
            with contextlib.suppress(Empty):
                while True:
                    mailbox._bell.get(timeout=_LINGER)
                    self._draining = True
                    mailbox._drain()
                    self._draining = False
            mailbox._attended = False
            if mailbox._bell.empty():  # Read after the flag is down, or a ring could go unheard.
                return


class _ForkGuard:
    """Lets a fork happen only between messages, so that the child's actors are whole and idle."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._mailboxes: WeakSet[Mailbox] = WeakSet()
        self._held: list[Mailbox] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._hold, after_in_parent=self._release, after_in_child=self._renew
            )

    def watch(self, mailbox: Mailbox) -> None:
        with self._lock:
            self._mailboxes.add(mailbox)

    def _hold(self) -> None:
        self._lock.acquire()
        for mailbox in list(self._mailboxes):
            mailbox._owner.acquire()
            self._held.append(mailbox)

    def _release(self) -> None:
        while self._held:
            self._held.pop()._owner.release()
        self._lock.release()

    def _renew(self) -> None:
        while self._held:
            self._held.pop()._reset()
        self._lock = threading.RLock()


_fork_guard = functools.cache(_ForkGuard)
