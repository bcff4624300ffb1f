"""Times contenders in alternating rounds, so that the machine's drift hits them alike."""

import asyncio
import gc
import inspect
import statistics
from collections.abc import Callable
from time import perf_counter


def race(*contenders: Callable[[], object], rounds: int = 7) -> list[float]:
    """The median seconds of each contender, sync or async, after a round to warm up."""
    times: list[list[float]] = [[] for _ in contenders]
    with asyncio.Runner() as runner:
        for _ in range(rounds + 1):
            for contender, seconds in zip(contenders, times, strict=True):
                gc.collect()
                start = perf_counter()
                if inspect.iscoroutine(result := contender()):
                    runner.run(result)
                seconds.append(perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in times]


def report(
    job: str,
    value: float,
    *,
    least: float | None = None,
    most: float | None = None,
    unit: str = "x",
) -> None:
    """Print one figure beside its goal."""
    goal = ""
    if least is not None:
        goal = f"at least {least:g}{unit}" + ("" if value >= least else "  MISSED")
    elif most is not None:
        goal = f"at most {most:g}{unit}" + ("" if value <= most else "  MISSED")
    print(f"{job:<76} {value:8.2f}{unit:<4} {goal}", flush=True)
