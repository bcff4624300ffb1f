"""What earlier releases stored must still open. The files in `stored/` are never made again."""

from pathlib import Path

import numpy as np
import pytest

from ops.storage import codec
from pipeline import Dataset, Variable
from tests.catalogue import OPERATORS, expected, faulty, read_events, same

STORED = Path(__file__).with_name("stored")
VERSION_1 = codec.loads((STORED / "checkpoints-v1").read_bytes(), kind="test")


def build(operator):
    return operator.apply(Dataset.range(40).map(faulty)).prefetch(2)


@pytest.mark.parametrize("name", VERSION_1)
async def test_a_version_1_checkpoint_of_each_operator_resumes(name, virtual_clock):
    [operator] = [each for each in OPERATORS if each.name == name]
    read, snapshot = VERSION_1[name]
    counter = Variable(0)

    async with build(operator).open(restore=snapshot, state={"counter": counter}) as stream:
        rest = await read_events(stream)

    whole = await expected(operator, 40, faulty)
    assert same(operator, read + list(map(repr, rest)), list(map(repr, whole)))
    assert await counter.read() == 7


async def test_a_version_1_cache_is_read():
    [(number, text, array)] = await Dataset.range(0).cache(STORED / "cache-v1").collect()

    assert (number, text, array.dtype, array.tolist()) == (1, "two", np.float32, [3, 3])
