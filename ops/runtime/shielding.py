"""Waits that a cancellation must not cut short."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable


async def see_through(wait: Callable[[], Awaitable[object]]) -> asyncio.CancelledError | None:
    """Repeat `wait` until it is not cancelled. Return any cancellation, for raising later."""
    cancelled = None
    with _shield_from_anyio():
        while True:
            try:
                await wait()
            except asyncio.CancelledError as error:
                cancelled = error
            else:
                return cancelled


def _shield_from_anyio() -> contextlib.AbstractContextManager[object]:
    """A cancelled scope would cancel every attempt at once."""
    if "anyio" not in sys.modules:  # There is no scope, and loading anyio would stall the loop.
        return contextlib.nullcontext()
    import anyio

    return anyio.CancelScope(shield=True)
