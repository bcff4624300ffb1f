"""The loads of `LookupTable.find_or_load`: a key is loaded once, and misses share a load."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Hashable, Iterable
from contextvars import ContextVar
from functools import partial
from types import FunctionType, MethodType, TracebackType
from typing import Any, NamedTuple

from ops.elements.arrays import Array
from ops.runtime.compat import running_loop
from ops.runtime.slices import current_slicer
from ops.state.clients import Client
from ops.state.reply import Reply

MAX_JOINED_KEYS = 1000
"""A load takes no further caller beyond so many keys, since databases limit a query's size."""

_MAX_GATHERING_SLICES = 3

_inside: ContextVar[tuple[int, ...]] = ContextVar("aiodataset_loading", default=())
"""The id of each `PendingLoads` whose loader has led to the present code."""


class Loaded(NamedTuple):
    """The result of one load: `values[rows[key]]`. A key that the loader omits has the default."""

    rows: dict[Any, int]
    values: Array


Fetch = Callable[[Any, list[Any], object], Awaitable[Loaded]]
"""Takes a loader, distinct keys, and the load that holds their leases."""


class _Load(Reply[Loaded | None]):
    """One call of a loader. Its value is `None` if it was cancelled, as when its loop shut down."""

    __slots__ = ("callers", "gathering", "keys", "loop", "pid", "traceback")

    def __init__(self, loop: asyncio.AbstractEventLoop | None, gathering: bool) -> None:
        super().__init__()
        self.value = None
        self.traceback: TracebackType | None = None
        self.loop = loop
        """The loop on which it runs as a task, or `None` if it runs in a thread."""
        self.pid = os.getpid()
        self.keys: dict[Any, None] = {}
        self.callers = 0
        """How many have added keys."""
        self.gathering = gathering
        """Whether other callers on its loop may still add keys."""

    async def run(self, fetch: Fetch, loader: Any, table: int) -> None:
        """Fetch the keys, and keep the result or the error."""
        _inside.set((*_inside.get(), table))
        try:
            if self.gathering:
                await self._gather()
            self.value = await fetch(loader, list(self.keys), self)
        except asyncio.CancelledError as error:
            if self.loop is not None and (task := asyncio.current_task()) and task.cancelling():
                raise
            # Nobody cancelled this task: the loader itself raised the error. If the waiters
            # took that for a cancelled load and tried again, it could go on for ever.
            self.error = RuntimeError("the loader was cancelled")
            self.error.__cause__ = error
        except BaseException as error:
            self.error, self.traceback = error, error.__traceback__

    async def _gather(self) -> None:
        """Let the callers who are ready to run add their keys. No timer is involved.

        One turn of the loop would not do: when a slice is spent, they wait in line for the next.
        """
        try:
            for _ in range(_MAX_GATHERING_SLICES):
                before = self.callers
                await current_slicer().next_slice()
                if self.callers == before:
                    return
        finally:
            self.gathering = False

    def will_finish(self, pid: int, blocked_loop: asyncio.AbstractEventLoop | None) -> bool:
        """Whether it is in flight, and will finish while a caller in process `pid` waits for it.

        It will not if a fork copied it, or if its loop has stopped or is the one that the
        caller blocks by waiting.
        """
        if self.done or self.pid != pid:
            return False
        return self.loop is None or (self.loop is not blocked_loop and self.loop.is_running())


class PendingLoads:
    """Finds the load that will give each missing key, or starts one.

    `leases` has the load in flight for each key, and is shared with the store. A write takes its
    keys out, so their load can neither store them nor be joined by a later caller.

    Invariant: a load keeps its leases until it stores its values. So a caller that missed a key
    finds either the load or, on looking in the table again, the value.
    """

    def __init__(self, leases: dict[Any, Any]) -> None:
        self._leases: dict[Any, _Load] = leases
        self._latest: dict[Hashable, _Load] = {}
        """The latest load of each loop and loader. Only that loop's thread touches its entry."""

    async def get(
        self, keys: Iterable[Any], loader: Any, fetch: Fetch, client: Client
    ) -> list[tuple[Loaded, list[Any]]]:
        """The results that cover `keys`, each with those of them for which it is current."""
        results = []
        while keys:
            loads, keys = self._join_or_start(list(keys), loader, fetch, client), []
            for load, its_keys in loads.items():
                await client.wait(load)
                if load.error is not None:
                    # Raising adds frames to the shared error. Drop those of the earlier waiters.
                    raise load.error.with_traceback(load.traceback)
                if load.value is None:  # It was cancelled, so its keys need another round.
                    keys += its_keys
                else:
                    results.append((load.value, its_keys))
        return results

    def _join_or_start(
        self, keys: list[Any], loader: Any, fetch: Fetch, client: Client
    ) -> dict[_Load, list[Any]]:
        """Group `keys` by the load that will give them. The rest go to one that has not begun."""
        loop, pid = running_loop(), os.getpid()
        blocked_loop = loop if client.blocks else None
        # A loader may look up other keys of its table. It must not wait for a load of several
        # callers, which could be its own, or be waiting for its own.
        nested = id(self) in _inside.get()
        group = None if client.blocks or nested else (loop, _identity(loader))
        own = self._latest.get(group)
        if not (own and own.gathering and len(own.keys) + len(keys) <= MAX_JOINED_KEYS):
            own = _Load(None if client.blocks else loop, gathering=group is not None)

        loads: dict[_Load, list[Any]] = {}
        is_new = not own.callers
        try:
            for key in keys:
                load = self._leases.setdefault(key, own)
                shared = load.gathering or load.callers > 1
                if load is own or (nested and shared) or not load.will_finish(pid, blocked_loop):
                    load = self._leases[key] = own
                    own.keys[key] = None
                loads.setdefault(load, []).append(key)
            own.callers += own in loads
            if is_new and own.keys:
                if group is not None:
                    self._latest[group] = own
                client.spawn(own.run(fetch, loader, id(self)), partial(self._end, own, group))
        except BaseException:
            if is_new:
                self._end(own, group, keys)
            raise
        return loads

    def _end(self, load: _Load, group: Hashable, keys: Iterable[Any] = ()) -> None:
        for key in keys or load.keys:
            if self._leases.get(key) is load:
                self._leases.pop(key, None)
        if self._latest.get(group) is load:
            del self._latest[group]
        load.gathering = False
        load.notify()


def _identity(loader: Any) -> Hashable:
    """What is equal for loaders that are sure to do the same, for as long as one is alive.

    Each caller makes a bound method, a `partial` or a `lambda` anew.
    """
    if type(loader) is MethodType:
        return id(loader.__func__), id(loader.__self__)
    if type(loader) is partial:
        keywords = [(name, id(value)) for name, value in loader.keywords.items()]
        return _identity(loader.func), *map(id, loader.args), *keywords
    if type(loader) is FunctionType and not loader.__kwdefaults__:
        try:
            captured = [cell.cell_contents for cell in loader.__closure__ or ()]
        except ValueError:  # One of its variables has no value yet.
            return id(loader)
        parts = loader.__code__, loader.__globals__, *captured, *(loader.__defaults__ or ())
        return tuple(map(id, parts))
    return id(loader)
