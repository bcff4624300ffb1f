"""A stop or a checkpoint never has a call within a limit, or one of `map_batch`, made twice."""

import asyncio
from collections import Counter

import pytest

from pipeline import Dataset, RateLimit, Variable
from tests.limits.helpers import events, now, read, refusal

pytestmark = pytest.mark.usefixtures("virtual_clock")


class Bill(Counter):
    """How often each number was sent in a request that was not refused."""

    async def one(self, row):
        [result] = await self.many([row])
        return result

    async def many(self, rows):
        refused = len(rows) > 1 and any(row["id"] % 7 == 3 for row in rows)
        self.update([] if refused else [row["id"] for row in rows])
        await asyncio.sleep(1 + rows[0]["id"] * 7 % 5)
        if refused:
            raise ValueError
        return [row["id"] for row in rows]


def odd(row):
    return row["id"] % 2


STAGES = {
    "sequential": lambda d, b, limit: d.map(b.one, limit=limit).prefetch(),
    "ordered": lambda d, b, limit: d.map(b.one, 4, limit=limit),
    "unordered": lambda d, b, limit: d.map(b.one, 4, False, limit=limit),
    "keyed": lambda d, b, limit: d.map(b.one, 4, key=odd, limit=limit.by(odd)),
    "batches": lambda d, b, _: d.map_batch(b.many, 4, split_on=ValueError).prefetch(),
    "keyed batches": lambda d, b, limit: d.map_batch(
        b.many, 6, split_on=ValueError, num_parallel_calls=3, key=odd, limit=limit
    ),
}
every_stage = pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
ROWS = Dataset.range(24).map(lambda x: {"id": x}, executor="inline")


@every_stage
@pytest.mark.parametrize("graceful", [False, True])
async def test_a_run_that_stops_again_and_again_pays_once(stage, graceful):
    bill, given, snapshot = Bill(), [], None
    while len(given) < 24:
        dataset = stage(ROWS, bill, RateLimit(3, per=4))
        async with dataset.open(restore=snapshot) as stream:
            given.append(await anext(stream))
            await asyncio.sleep(1.5)
            if graceful:
                stream.finish()
                given += await events(stream)
            snapshot = await stream.snapshot()
    assert sorted(given) == list(range(24))
    assert bill == Counter(range(24))


@pytest.mark.parametrize("calls", [None, 4])
async def test_a_graceful_stop_has_only_one_round_of_calls_left_to_wait_for(calls):
    async def call(x):
        return x

    async with Dataset.counter().map(call, calls, limit=RateLimit(200, per=60)).open() as stream:
        for _ in range(200):
            await anext(stream)
        await asyncio.sleep(1)
        stream.finish()
        assert len(await events(stream)) <= (calls or 1)


@pytest.mark.parametrize("calls", [None, 4])
@pytest.mark.parametrize("state", [None, {"total": Variable(0)}])
async def test_a_checkpoint_waits_neither_for_a_limit_nor_for_a_retry(calls, state):
    errors = [refusal(retry_after="50")]

    async def call(x):
        if errors:
            raise errors.pop()
        return x

    dataset = Dataset.range(5).map(call, calls, retries=1, limit=RateLimit(1, per=9))
    async with dataset.open(state=state) as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 1)
        snapshot = await stream.snapshot()
        assert now() == 1
    assert await read(dataset, restore=snapshot, state=state) == list(range(5))


async def test_no_attempt_begins_during_a_checkpoint_nor_do_they_pile_up_behind_it():
    times = []

    async def call(x):
        times.append(now())
        await asyncio.sleep(20 if x == 0 else 0)

    async with Dataset.range(4).map(call, 4, limit=RateLimit(1, per=2)).open() as stream:
        reading = asyncio.create_task(events(stream))
        await asyncio.sleep(1)
        await stream.snapshot()
        await reading
    assert times == [0, 20, 22, 24]


async def test_a_batch_may_change_its_size_on_resuming():
    bill = Bill()
    async with ROWS.map_batch(bill.many, 9, split_on=ValueError, num_parallel_calls=2).open() as s:
        first = await anext(s)
        snapshot = await s.snapshot()
    rest = await read(ROWS.map_batch(bill.many, 2, split_on=ValueError), restore=snapshot)
    assert ([first, *rest], bill) == (list(range(24)), Counter(range(24)))
