"""Times contenders in alternating rounds, so that the machine's drift hits them alike."""

import asyncio
import gc
import inspect
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter


@contextmanager
def timer() -> Iterator[Callable[[Callable[[], object]], float]]:
    """Gives a function that times one run of a contender, sync or async."""

    def seconds_of(contender: Callable[[], object]) -> float:
        gc.collect()
        start = perf_counter()
        if inspect.iscoroutine(result := contender()):
            runner.run(result)
        return perf_counter() - start

    gc.collect()
    gc.freeze()  # Or each collection would go through the peers' modules and all the data again.
    try:
        with asyncio.Runner() as runner:
            yield seconds_of
    finally:
        gc.unfreeze()


def race(*contenders: Callable[[], object], rounds: int = 7) -> list[float]:
    """The median seconds of each contender, after a round to warm up."""
    with timer() as seconds_of:
        _, *times = [list(map(seconds_of, contenders)) for _ in range(rounds + 1)]
    return list(map(statistics.median, zip(*times, strict=True)))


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
