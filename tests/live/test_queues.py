import asyncio
import queue as blocking

import anyio
import numpy as np
import pytest

from pipeline import Dataset
from tests.live.feeds import left_in, queue_of, taking, timed


async def test_an_item_comes_out_the_moment_that_it_is_put(virtual_clock):
    queue, loop = asyncio.Queue(), asyncio.get_running_loop()
    for time, item in [(1, "a"), (5, None), (5, "b"), (9, "end")]:
        loop.call_at(time + (item == "b"), queue.put_nowait, item)
    dataset = Dataset.from_queue(queue, sentinel="end").map(taking(0), 4).prefetch()
    assert await timed(dataset) == [(1, "a"), (5, None), (6, "b")]
    assert virtual_clock.now == 9


async def test_task_done_is_called_for_each_item_and_the_sentinel():
    queue = queue_of([1, 2, None])
    assert await Dataset.from_queue(queue, sentinel=None).drain() == 2
    await asyncio.wait_for(queue.join(), 1)


async def test_what_follows_the_sentinel_is_left_for_the_next_run():
    dataset = Dataset.from_queue(queue_of([1, None, 2, 3, None]), sentinel=None)
    assert [await dataset.collect(), await dataset.collect()] == [[1], [2, 3]]


async def test_an_item_that_merely_compares_equal_is_not_the_sentinel():
    items = [False, 0.0, np.zeros(3), 0]
    assert await Dataset.from_queue(queue_of(items), sentinel=0).drain() == 3


@pytest.mark.skipif(not hasattr(asyncio, "QueueShutDown"), reason="needs Python 3.13")
async def test_a_queue_that_is_shut_down_gives_its_rest_and_ends():
    queue = queue_of([1, 2])
    queue.shutdown()
    assert await Dataset.from_queue(queue).collect() == [1, 2]


async def test_take_leaves_the_rest_in_the_queue():
    queue = queue_of(range(100))
    assert await Dataset.from_queue(queue).map(abs).take(3).collect() == [0, 1, 2]
    assert left_in(queue) == list(range(3, 100))


async def test_a_slow_pipeline_holds_its_producer_back(virtual_clock):
    queue, put = asyncio.Queue(2), []

    async def produce():
        for number in range(100):
            await queue.put(number)
            put.append(number)

    producer = asyncio.create_task(produce())
    async with Dataset.from_queue(queue).map(taking(1)).open() as stream:
        for _ in range(10):
            await anext(stream)
        assert len(put) <= 10 + 2 + 1
    producer.cancel()
    await asyncio.wait([producer])


async def test_two_streams_share_a_queue(virtual_clock):
    dataset = Dataset.from_queue(queue_of([*range(10), None, None]), sentinel=None).map(taking(1))
    first, second = await asyncio.gather(dataset.collect(), dataset.collect())
    assert sorted(first + second) == list(range(10))
    assert virtual_clock.now == 5


def test_a_blocking_queue_is_refused_with_the_way_to_read_it():
    with pytest.raises(TypeError, match="from_iterable"):
        Dataset.from_queue(blocking.Queue())


@pytest.mark.parametrize("capacity", [0, 2, 100])
async def test_a_memory_stream_is_read_until_its_sender_closes(virtual_clock, capacity):
    send, receive = anyio.create_memory_object_stream(capacity)

    async def produce():
        with send:
            for number in range(1, 4):
                await asyncio.sleep(1)
                await send.send(number)

    with receive:
        seen, _ = await asyncio.gather(timed(Dataset.from_iterable(receive)), produce())
    assert seen == [(1, 1), (2, 2), (3, 3)]


async def test_a_memory_stream_stays_open_with_what_was_not_taken():
    send, receive = anyio.create_memory_object_stream(10)
    with send, receive:
        for number in range(5):
            send.send_nowait(number)
        dataset = Dataset.from_iterable(receive).take(2)
        assert [await dataset.collect(), await dataset.collect()] == [[0, 1], [2, 3]]
        assert receive.receive_nowait() == 4


async def test_a_memory_stream_that_its_owner_has_closed_is_an_error():
    send, receive = anyio.create_memory_object_stream()
    receive.close()
    with send, pytest.raises(anyio.ClosedResourceError):
        await Dataset.from_iterable(receive).collect()
