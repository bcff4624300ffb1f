"""Promise 10 for `finish(flush=False)`: the runs before and after give just what one would."""

import asyncio

import pytest

from pipeline import Dataset
from tests.brokers import Pager
from tests.catalogue import events_of, every_operator, faulty, read_events, same


@pytest.mark.parametrize("seconds", [0.5, 7.5])
@every_operator()
async def test_the_runs_together_equal_an_unbroken_one(virtual_clock, operator, seconds):
    def dataset():
        return operator.apply(Dataset.from_source(Pager(37, page=7, delay=3)).map(faulty))

    async with dataset().open(epoch=0) as stream:
        asyncio.get_running_loop().call_later(seconds, lambda: stream.finish(flush=False))
        first = await read_events(stream)
        snapshot = await stream.snapshot()
    async with dataset().open(restore=snapshot) as stream:
        rest = await read_events(stream)

    assert same(operator, first + rest, await events_of(dataset()))
