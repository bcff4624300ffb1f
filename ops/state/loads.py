"""The loads that a table has in flight, so that a missing key is loaded once."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable
from types import TracebackType
from typing import Any, NamedTuple

from ops.elements.arrays import Array
from ops.state.callers import Caller
from ops.state.reply import Reply


class Loaded(NamedTuple):
    """What one load came to. A key that the loader omitted has the default value."""

    rows: dict[Any, int]
    values: Array


class _Load(Reply[Loaded | None]):
    """Gives the values of its keys, or `None` if it was cancelled, as when its loop shut down."""

    __slots__ = ("loop", "process", "traceback")

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        super().__init__()
        self.value = None
        self.traceback: TracebackType | None = None
        self.loop = loop
        self.process = os.getpid()


class Loads:
    """Invariant: a load stores its values before it gives up its keys.

    So a caller that missed a key finds either the load or, on looking again, the value.
    """

    def __init__(self) -> None:
        self._running: dict[Any, _Load] = {}

    async def get(
        self, keys: Iterable[Any], fetch: Callable[[list[Any]], Awaitable[Loaded]], caller: Caller
    ) -> list[Loaded]:
        """The loads that cover `keys`: those in flight, and a new `fetch` of the rest."""
        found = []
        while keys:
            shares, keys = self._share_out(keys, fetch, caller), []
            for load, its_keys in shares.items():
                await caller.wait(load)
                if load.error is not None:
                    raise load.error.with_traceback(load.traceback)  # Not every waiter's.
                if load.value is None:
                    keys += its_keys
                else:
                    found.append(load.value)
        return found

    def _share_out(
        self, keys: Iterable[Any], fetch: Callable[[list[Any]], Awaitable[Loaded]], caller: Caller
    ) -> dict[_Load, list[Any]]:
        loop = asyncio._get_running_loop()
        ours = _Load(None if caller.blocks else loop)
        shares: dict[_Load, list[Any]] = {ours: []}

        async def run() -> None:
            try:
                ours.value = await fetch(shares[ours])
            except asyncio.CancelledError as error:
                if not caller.blocks and (task := asyncio.current_task()) and task.cancelling():
                    raise
                # Only the loader was cancelled. Trying again could go on for ever.
                ours.error = RuntimeError("the loader was cancelled")
                ours.error.__cause__ = error
            except BaseException as error:
                ours.error, ours.traceback = error, error.__traceback__

        def end() -> None:
            for key in shares[ours]:
                if self._running.get(key) is ours:
                    self._running.pop(key, None)
            ours.announce()

        try:
            for key in keys:
                load = self._running.setdefault(key, ours)
                if load is not ours and _stuck(load, ours, loop if caller.blocks else None):
                    load = self._running[key] = ours
                shares.setdefault(load, []).append(key)
            if shares[ours]:
                caller.spawn(run(), end)
        except BaseException:
            end()
            raise
        return {load: its_keys for load, its_keys in shares.items() if its_keys}


def _stuck(load: _Load, ours: _Load, blocked: asyncio.AbstractEventLoop | None) -> bool:
    """Whether waiting for `load` would be waiting for ever."""
    if load.done or load.process != ours.process:
        return True
    return load.loop is not None and (load.loop is blocked or not load.loop.is_running())
