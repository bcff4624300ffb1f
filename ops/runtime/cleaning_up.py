"""Tells whether a waiting task is in the middle of cleaning up, which cancelling would cut short.

Python has no way to ask that, so this reads the frames of the task and their bytecode.
"""

import asyncio
import dis
import gc
from collections.abc import Iterator
from functools import lru_cache
from types import AsyncGeneratorType, CodeType, FrameType
from typing import Any

_EXITS = ("__aexit__", "aclose")
_NOT_FINALLY = {"POP_TOP", "WITH_EXCEPT_START"}
"""How the handlers of a bare `except` and of a `with` begin."""
_MATCHES = {"CHECK_EXC_MATCH", "CHECK_EG_MATCH"}


def is_cleaning_up(task: asyncio.Task[Any]) -> bool:
    """Whether `task` waits in a user's `finally`, or in the exit of an `async with`."""
    cleaning = False
    for frame in _frames(task.get_coro()):
        code = frame.f_code
        if code.co_qualname == "TaskGroup.__aexit__":  # It waits there for the work itself.
            return cleaning
        if cleaning or str(frame.f_globals.get("__name__")).startswith("ops."):
            continue
        if code.co_exceptiontable and frame.f_lineno in _finally_lines(code):
            return True
        cleaning = code.co_name in _EXITS
    return cleaning


def _frames(awaited: Any) -> Iterator[FrameType]:
    """The frames that wait for one another, the outermost first."""
    while awaited is not None:
        if type(awaited).__name__.startswith("async_generator_a"):  # `asend` or `athrow`.
            [awaited] = [a for a in gc.get_referents(awaited) if type(a) is AsyncGeneratorType][:1]
        kind = "ag" if type(awaited) is AsyncGeneratorType else "cr"
        if (frame := getattr(awaited, f"{kind}_frame", None)) is None:
            return
        yield frame
        awaited = getattr(awaited, f"{kind}_await", None)


@lru_cache(maxsize=1024)
def _finally_lines(code: CodeType) -> frozenset[int | None]:
    """The lines of the `finally` blocks. Each is compiled once as the handler of an exception."""
    bytecode: Any = dis.Bytecode(code)
    listing = [(each.offset, each.opname, each.positions.lineno or 0) for each in bytecode]
    lines: set[int | None] = set()
    for entry in bytecode.exception_entries:
        # A handler is itself protected, and goes on up to the code that protects it.
        block = [(name, line) for at, name, line in listing if entry.start <= at < entry.target]
        if len(block) < 2 or block[0][0] != "PUSH_EXC_INFO" or block[1][0] in _NOT_FINALLY:
            continue
        first = block[1][1]
        if not any(name in _MATCHES and line <= first for name, line in block):
            lines.update(line for _, line in block if line >= first)
    return frozenset(lines)
