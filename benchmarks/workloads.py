"""What several benchmarks run."""


def inc(x):
    return x + 1


def even(x):
    return x % 2 == 0


async def consume(dataset):
    """Read as a user would, one element at a time."""
    async for _ in dataset:
        pass
