"""After a timeout around a read, the next read gets that element."""

import asyncio

import pytest

from tests.catalogue import every_operator, expected, faulty, next_event, same
from tests.sources import Probe


@every_operator()
@pytest.mark.parametrize(("kind", "timeout"), [("async", 0.3), ("async", 0), ("thread", 0)])
async def test_a_cancelled_read_loses_nothing(operator, kind, timeout, virtual_clock):
    dataset = operator.apply(Probe(kind, 30, pause=1).dataset.map(faulty))
    events, timeouts = [], 0

    async with dataset.open() as stream:
        while None not in events:
            try:
                async with asyncio.timeout(timeout):
                    events.append(await next_event(stream))
            except TimeoutError:
                timeouts += 1
                await asyncio.sleep(0.2)

    assert timeouts
    assert same(operator, events[:-1], await expected(operator, 30, faulty))


@every_operator()
async def test_several_tasks_can_share_a_stream(operator, virtual_clock):
    async def read(stream):
        return [x async for x in stream if not await asyncio.sleep(1)]

    async with operator.apply(Probe("async", 30, pause=1).dataset).open() as stream:
        shares = await asyncio.gather(*[read(stream) for _ in range(3)])

    assert sorted(x for share in shares for x in share) == sorted(await expected(operator, 30))
