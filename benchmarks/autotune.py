"""AUTOTUNE beside the best fixed `num_parallel_calls`, on loads that want different settings.

Run it with `python -m benchmarks.autotune`. A tuned run starts cold, and its climb is counted.
"""

import asyncio
import random
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

from benchmarks.harness import report
from pipeline import AUTOTUNE, Dataset

SECONDS = 4.0
ROUNDS = 3


async def distant(element: int) -> None:
    await asyncio.sleep(random.uniform(0.01, 0.03))


class Server:
    """Takes 10 ms a call up to `capacity` calls. Beyond that it thrashes, and gets less done."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.calls = 0

    async def __call__(self, element: int) -> None:
        self.calls += 1
        try:
            load = max(1, self.calls / self.capacity)
            await asyncio.sleep(random.uniform(0.008, 0.012) * load**1.5)
        finally:
            self.calls -= 1


NUMBERS = np.random.default_rng(0).random(200_000)


def crunch(element: int) -> float:
    return float(np.sin(NUMBERS + element).sum())


async def rate(function: Callable[[int], object], parallelism: int, seconds: float) -> float:
    count = 0
    async with Dataset.counter().map(function, parallelism).open() as stream:
        start = perf_counter()
        async for _ in stream:
            count += 1
            if (elapsed := perf_counter() - start) > seconds:
                break
    return count / elapsed


async def compare(load: str, function: Callable[[int], object], settings: Sequence[int]) -> None:
    rates = {setting: await rate(function, setting, SECONDS / 4) for setting in settings}
    best = max(rates, key=rates.__getitem__)
    ratios = [
        await rate(function, AUTOTUNE, SECONDS) / await rate(function, best, SECONDS / 4)
        for _ in range(ROUNDS)
    ]
    job = f"AUTOTUNE over the best fixed setting ({best}), {load}"
    report(job, statistics.median(ratios), least=0.8)


async def back_off() -> None:
    server = Server(48)
    async with Dataset.counter().map(server, AUTOTUNE).open() as stream:
        for server.capacity in (48, 12, 48):
            seen, start = [], perf_counter()
            async for _ in stream:
                if (elapsed := perf_counter() - start) > SECONDS:
                    break
                if elapsed > SECONDS / 2:
                    seen.append(server.calls)
            job = f"Calls in flight, once the server's capacity has become {server.capacity}"
            report(job, statistics.median(seen), most=2 * server.capacity, unit="")


async def main() -> None:
    await compare("calls that wait 20 ms", distant, [64, 256, 512, 1024, 2048])
    await compare("a server that saturates at 48", Server(48), [16, 32, 48, 64, 128])
    await compare("numpy work", crunch, [1, 2, 3, 4, 8, 16])
    await back_off()


if __name__ == "__main__":
    asyncio.run(main())
