"""Writes the loop that takes elements through several steps, with nothing in between.

A loop over a list of steps costs more than a cheap function does. So each sequence of step
kinds gets a loop of its own, which does what `Chain.call` does, but for the timing.
"""

from collections.abc import Callable
from functools import lru_cache
from textwrap import indent
from typing import Any, cast

from ops.calls.steps import DROP, END

Sweep = Callable[..., tuple[int, Any] | None]
"""Takes `(chain, inputs, blocks, stride, deadline, append, dropped)`, and reads the clock after
each block of `stride` inputs. If an element needs more than the loop can do, it returns the
step's index and the outcome: a `Failure`, `Suspended` or `END`."""

_LOOP = """
from itertools import islice
from time import perf_counter
def sweep(chain, inputs, blocks, stride, deadline, append, dropped):
    type_, steps = type, chain.steps
    {prelude}
    step, x = 0, None
    try:
        for _ in range(blocks):
            for x in islice(inputs, stride):
{body}
                append(x)
            if perf_counter() > deadline:
                break
    except BaseException as error:
        if chain.is_ctrl_c(error):
            raise
        return step, chain.fail(step, x, error)
    finally:
        dropped[:] = {counters},
"""

_PRELUDE = "call{i}, finish{i}, dropped{i}, plain{i} = steps[{i}].call, steps[{i}].finish, 0, None"
_CALL = "step = {i}; y = call{i}(x)"

# Results are mostly of one type, so the last type that needed no awaiting is remembered.
_CHECK = """
if type_(y) is not plain{i}:
    if steps[{i}].must_await(type_(y)):
        return step, chain.suspend(step, x, y)
    plain{i} = type_(y)"""

_FILTER = """
if y is not True:
    if not y:
        dropped{i} += 1
        continue"""

_GENERAL = """
x = finish{i}(x, y)
if x is DROP:
    dropped{i} += 1
    continue
if x is END:
    return step, END"""

_FINISH = {
    "map": _CHECK + "\nx = y",
    "filter": _FILTER + indent(_CHECK, " " * 4),
    "general": _CHECK + _GENERAL,
}


@lru_cache(maxsize=256)
def fuse(kinds: tuple[str, ...]) -> Sweep:
    """The loop for steps of these kinds. No text of a user's goes into its source."""
    numbers = range(len(kinds))
    body = "\n".join((_CALL + _FINISH[kinds[i]]).format(i=i) for i in numbers)
    prelude = "; ".join(_PRELUDE.format(i=i) for i in numbers)
    counters = ", ".join(f"dropped{i}" for i in numbers)
    source = _LOOP.format(prelude=prelude, body=indent(body, " " * 16), counters=counters)
    names: dict[str, Any] = {"DROP": DROP, "END": END}
    exec(compile(source, f"<fused {', '.join(kinds)}>", "exec"), names)
    return cast(Sweep, names["sweep"])
