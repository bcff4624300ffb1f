"""What each operator adds on small elements, beside one hand-written async generator in its place.

Both sides are read one element at a time, and the time without the operator is taken off each.
"""

import itertools
import random
import sys
from collections import deque

import numpy as np

from benchmarks.harness import race, report
from benchmarks.workloads import consume
from pipeline import Dataset

COUNT = 50_000


async def source(items):
    for item in items:
        yield item


async def passing(upstream):
    async for x in upstream:
        yield x


async def take(upstream):
    left = 10**9
    async for x in upstream:
        yield x
        if not (left := left - 1):
            return


async def skip(upstream):
    left = 10
    async for x in upstream:
        if left:
            left -= 1
        else:
            yield x


async def numbered(upstream):
    number = 0
    async for x in upstream:
        yield number, x
        number += 1


async def shard(upstream):
    number = 0
    async for x in upstream:
        if number % 2 == 0:
            yield x
        number += 1


async def split(upstream):
    draw = random.Random(0).random
    async for x in upstream:
        if draw() < 0.8:
            yield x


async def unique(upstream):
    seen = set()
    async for x in upstream:
        if x not in seen:
            seen.add(x)
            yield x


async def cache(upstream):
    seen = []
    async for x in upstream:
        seen.append(x)
        yield x


async def shuffle(upstream):
    held, draw = [], random.Random(0).randrange
    async for x in upstream:
        if len(held) < 1000:
            held.append(x)
        else:
            yield held[pick := draw(1000)]
            held[pick] = x
    for x in held:
        yield x


async def batch(upstream):
    held = []
    async for x in upstream:
        held.append(x)
        if len(held) == 32:
            yield np.array(held)
            held = []


async def window(upstream):
    held = deque(maxlen=4)
    async for x in upstream:
        held.append(x)
        if len(held) == 4:
            yield list(held)


async def unbatch(upstream):
    async for rows in upstream:
        for row in rows:
            yield row


async def rebatch(upstream):
    held, count = [], 0
    async for rows in upstream:
        held.append(rows)
        count += len(rows)
        if count >= 100:
            joined = np.concatenate(held)
            yield joined[:100]
            held, count = [joined[100:]], count - 100


async def zipped(upstream, other):
    async for x in upstream:
        yield x, await anext(other)


async def chosen(inputs, choices):
    for choice in choices:
        if (x := await anext(inputs[choice], None)) is None:
            return
        yield x


def cases(count):
    """For each operator: its input, ours as a function of a dataset, and the generator."""
    numbers, half = range(count), range(count // 2)
    batches = list(np.arange(count - count % 32).reshape(-1, 32))
    halves, draw = Dataset.from_iterable(half), random.Random(0).random

    def of_halves(choices):
        return lambda _: chosen([source(half), source(half)], choices())

    return {
        "take": (numbers, lambda d: d.take(10**9), take),
        "skip": (numbers, lambda d: d.skip(10), skip),
        "repeat": (numbers, lambda d: d.repeat(1), passing),
        "concatenate": (numbers, lambda d: d.concatenate(Dataset.range(0)), passing),
        "prefetch": (numbers, lambda d: d.prefetch(), passing),
        "ignore_errors": (numbers, lambda d: d.ignore_errors(), passing),
        "enumerate": (numbers, lambda d: d.enumerate(), numbered),
        "shard": (numbers, lambda d: d.shard(2, 0), shard),
        "split": (numbers, lambda d: d.split([0.8, 0.2])[0], split),
        "unique": (numbers, lambda d: d.unique(), unique),
        "cache": (numbers, lambda d: d.cache(), cache),
        "shuffle": (numbers, lambda d: d.shuffle(1000), shuffle),
        "batch": (numbers, lambda d: d.batch(32), batch),
        "window": (numbers, lambda d: d.window(4, 1), window),
        "unbatch": (batches, lambda d: d.unbatch(), unbatch),
        "rebatch": (batches, lambda d: d.rebatch(100), rebatch),
        "zip": (numbers, lambda d: Dataset.zip(d, d), lambda s: zipped(s, source(numbers))),
        "merge": (
            numbers,
            lambda _: Dataset.merge(halves, halves),
            of_halves(lambda: itertools.cycle((0, 1))),
        ),
        "choose_from_datasets": (
            numbers,
            lambda _: Dataset.choose_from_datasets(
                [halves] * 2, Dataset.from_iterable([0, 1] * len(half))
            ),
            of_halves(lambda: itertools.cycle((0, 1))),
        ),
        "sample_from_datasets": (
            numbers,
            lambda _: Dataset.sample_from_datasets([halves] * 2),
            of_halves(lambda: iter(lambda: draw() < 0.5, None)),
        ),
    }


def measure(name, small, large):
    items, ours, by_hand = small
    plain, generator, bare, operator, tenfold = race(
        lambda: consume(source(items)),
        lambda: consume(by_hand(source(items))),
        lambda: consume(Dataset.from_iterable(items)),
        lambda: consume(ours(Dataset.from_iterable(items))),
        lambda: consume(large[1](Dataset.from_iterable(large[0]))),
        rounds=5,
    )
    added = [1e9 * seconds / COUNT for seconds in (operator - bare, generator - plain)]
    report(f"{name}: time added to an element", added[0], most=round(added[1]), unit=" ns")
    report("  time at ten times the size", tenfold / operator, most=13)


if __name__ == "__main__":
    small, large = cases(COUNT), cases(10 * COUNT)
    for name in sys.argv[1:] or small:
        measure(name, small[name], large[name])
