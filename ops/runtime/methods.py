"""Calls the methods of a user's source or sink, each of which may be sync or async."""

import asyncio
import contextlib
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Self

from ops.runtime.failure import explain_threads
from ops.runtime.shielding import see_through
from ops.runtime.threads import Worker

_THREAD_ADVICE = (
    "The sync methods of a source or a sink run in a thread of their own. If one needs the event "
    "loop, or an object that belongs to the thread of the loop, make it async. Or let it make "
    "that object itself, at its first call."
)


def entered(target: Any) -> contextlib.AbstractAsyncContextManager[object]:
    """`target`, if it is an async context manager, and otherwise one that does nothing."""
    return target if hasattr(target, "__aenter__") else contextlib.nullcontext()


async def awaited(result: Any) -> Any:
    """What a user's function has returned, awaited if the function was async."""
    return await result if inspect.isawaitable(result) else result


def _outcome(method: Callable[..., Any], args: tuple[object, ...]) -> list[Any]:
    """Whether it raised, and what it raised or returned. A thread's job may not raise itself."""
    try:
        return [False, method(*args)]
    except Exception as error:
        return [True, error]


class Methods:
    """Calls the methods of an object that outlives the run, and so has a thread of its own."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._worker: Worker | None = None

    async def call(self, name: str, *args: object) -> Any:
        """An async method runs in this task, and a sync one in the thread, since it may block."""
        if inspect.iscoroutinefunction(method := getattr(self._target, name)):
            return await method(*args)
        outcome = await self._in_thread(partial(_outcome, method, args))
        if outcome[0]:
            explain_threads(outcome[1], _THREAD_ADVICE)
            raise outcome.pop()
        return await awaited(outcome[1])

    def _in_thread(self, job: Callable[[], Any]) -> Awaitable[Any]:
        self._worker = self._worker or Worker(asyncio.get_running_loop())
        return asyncio.shield(self._worker.submit(partial(self._context.run, job)))

    async def __aenter__(self) -> Self:
        self._context = contextvars.copy_context()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Wait for a call that is still running, as it may need what is closed next."""
        if self._worker is not None and (cancelled := await see_through(self._worker.stop)):
            raise cancelled
