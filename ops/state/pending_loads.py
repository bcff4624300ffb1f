"""The loads that `LookupTable.find_or_load` has in flight, so that a key is loaded only once."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable
from types import TracebackType
from typing import Any, NamedTuple

from ops.elements.arrays import Array
from ops.runtime.compat import running_loop
from ops.state.clients import Client
from ops.state.reply import Reply


class Loaded(NamedTuple):
    """The result of one load: `values[rows[key]]`. A key that the loader omits has the default."""

    rows: dict[Any, int]
    values: Array


Fetch = Callable[[list[Any]], Awaitable[Loaded]]


class _Load(Reply[Loaded | None]):
    """One call of a loader. Its value is `None` if it was cancelled, as when its loop shut down."""

    __slots__ = ("loop", "pid", "traceback")

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        super().__init__()
        self.value = None
        self.traceback: TracebackType | None = None
        self.loop = loop
        """The loop on which it runs as a task, or `None` if it runs in a thread."""
        self.pid = os.getpid()

    async def run(self, fetch: Fetch, keys: list[Any]) -> None:
        """Fetch `keys`, and keep the result or the error."""
        try:
            self.value = await fetch(keys)
        except asyncio.CancelledError as error:
            if self.loop is not None and (task := asyncio.current_task()) and task.cancelling():
                raise
            # Nobody cancelled this task: the loader itself raised the error. If the waiters
            # took that for a cancelled load and tried again, it could go on for ever.
            self.error = RuntimeError("the loader was cancelled")
            self.error.__cause__ = error
        except BaseException as error:
            self.error, self.traceback = error, error.__traceback__

    def can_be_joined(self, pid: int, blocked_loop: asyncio.AbstractEventLoop | None) -> bool:
        """Whether it is in flight, and will finish while a caller in process `pid` waits for it.

        It will not if a fork copied it, or if its loop has stopped or is the one that the
        caller blocks by waiting.
        """
        if self.done or self.pid != pid:
            return False
        return self.loop is None or (self.loop is not blocked_loop and self.loop.is_running())


class PendingLoads:
    """The load in flight for each key.

    Invariant: a load stores its values in the table before its keys are removed from here. So a
    caller that missed a key finds either the load or, on looking in the table again, the value.
    """

    def __init__(self) -> None:
        self._by_key: dict[Any, _Load] = {}

    async def get(self, keys: Iterable[Any], fetch: Fetch, client: Client) -> list[Loaded]:
        """The results that cover `keys`: of loads in flight, and of a new `fetch` of the rest."""
        results = []
        while keys:
            loads, keys = self._join_or_start(keys, fetch, client), []
            for load, its_keys in loads.items():
                await client.wait(load)
                if load.error is not None:
                    # Raising adds frames to the shared error. Drop those of the earlier waiters.
                    raise load.error.with_traceback(load.traceback)
                if load.value is None:  # It was cancelled, so its keys need another round.
                    keys += its_keys
                else:
                    results.append(load.value)
        return results

    def _join_or_start(self, keys: Iterable[Any], fetch: Fetch, client: Client) -> dict[_Load, Any]:
        """Group `keys` by the load that will give them. Start one for those that have none."""
        loop = running_loop()
        new = _Load(None if client.blocks else loop)
        loads: dict[_Load, list[Any]] = {new: []}

        def finish() -> None:
            for key in loads[new]:
                if self._by_key.get(key) is new:
                    self._by_key.pop(key, None)
            new.notify()

        blocked_loop = loop if client.blocks else None
        try:
            for key in keys:
                load = self._by_key.setdefault(key, new)
                if load is not new and not load.can_be_joined(new.pid, blocked_loop):
                    load = self._by_key[key] = new
                loads.setdefault(load, []).append(key)
            if loads[new]:
                client.spawn(new.run(fetch, loads[new]), finish)
        except BaseException:
            finish()
            raise
        return {load: its_keys for load, its_keys in loads.items() if its_keys}
