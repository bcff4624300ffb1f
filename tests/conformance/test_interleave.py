import asyncio
import random

import pytest

from pipeline import Dataset
from tests.conformance.recorded import load


@pytest.mark.parametrize("case", load("interleave"))
async def test_the_order_is_tensorflows_whatever_the_timing(case, virtual_clock):
    rng, lengths = random.Random(0), case["lengths"]
    options = {k: v for k, v in case.items() if k not in ("op", "lengths", "expected")}

    def numbers(i):
        return range(i * 1000, i * 1000 + lengths[i])

    async def at_random_times(i):
        for x in numbers(i):
            await asyncio.sleep(rng.choice([0, 1, 20]))
            yield x

    def blocking(i):
        yield from numbers(i)

    inputs = Dataset.range(len(lengths))
    for inner in (at_random_times, blocking, lambda i: Dataset.from_iterable(numbers(i))):
        assert await getattr(inputs, case["op"])(inner, **options).collect() == case["expected"]
    cycle, block = case["cycle_length"], case["block_length"]
    assert await inputs.interleave(at_random_times, cycle, block, 2).collect() == case["expected"]
