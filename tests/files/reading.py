"""What the tests of the readers share."""

from pathlib import Path

import pytest

from pipeline import DataError

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are absent")


async def outcomes(dataset):
    """The elements, with each error in its place."""
    found = []
    async with dataset.open() as stream:
        while True:
            try:
                found.append(await anext(stream))
            except StopAsyncIteration:
                return found
            except (DataError, OSError) as error:
                found.append(error)


def places(found):
    """`found`, with `("line", n)` or `("offset", n)` for each `DataError`."""
    return [_place(each) if isinstance(each, DataError) else each for each in found]


def _place(error):
    return ("offset", error.offset) if error.line is None else ("line", error.line)
