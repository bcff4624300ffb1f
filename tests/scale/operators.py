"""Every operator that takes a remote executor. Each is compared with itself, run locally.

Workers import this module, so it imports little.
"""

import asyncio


class Refused(Exception):
    """Plain pickle cannot rebuild it, for its `__init__`."""

    def __init__(self, element, reason):
        super().__init__(f"{element} is {reason}")
        self.element = element


def check(x):
    if x % 10 in (3, 4):
        raise Refused(x, "bad")
    return x


async def check_later(x):
    await asyncio.sleep(0.001 * (x % 3))
    return check(x)


def generate(x):
    for i in range(check(x) % 5):
        yield check(x + i)


async def generate_later(x):
    for i in range(x % 5):
        yield await check_later(x + i)


def as_dataset(x):
    from pipeline import Dataset

    return Dataset.range(check(x), x + x % 6).shuffle(3, seed=1).map(check).prefetch(2)


OPERATORS = {
    "map": lambda d, e: d.map(check, executor=e),
    "map parallel": lambda d, e: d.map(check, 2, executor=e),
    "map async": lambda d, e: d.map(check_later, 5, executor=e, retries=1, retry_on=KeyError),
    "map coroutine": lambda d, e: d.map(lambda x: check_later(x) if x % 3 else x, executor=e),
    "map keyed": lambda d, e: d.map(check, 2, key=lambda x: x % 3, executor=e),
    "filter": lambda d, e: d.filter(lambda x: check(x) % 3, num_parallel_calls=2, executor=e),
    "random_map": lambda d, e: d.random_map(
        lambda x, rng: check(x) + int(rng.integers(99)), seed=1, executor=e
    ),
    "flat_map": lambda d, e: d.flat_map(as_dataset, executor=e),
    "interleave": lambda d, e: d.interleave(
        lambda x: generate(x) if x % 2 else [check(x)] * (x % 3), 3, 2, executor=e, resume="replay"
    ),
    "interleave parallel": lambda d, e: d.interleave(
        generate_later, 3, 2, 2, executor=e, resume="replay"
    ),
    "parallel_interleave": lambda d, e: d.parallel_interleave(as_dataset, 3, 2, executor=e),
}
