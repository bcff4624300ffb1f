"""When a consumer is done with a message, `max_unacked`, and what checkpoints change."""

import asyncio
import contextlib
import gc
import subprocess
import sys
import threading
import time
import weakref

import pytest

from pipeline import Dataset
from tests.brokers import Broker, Crash, Pager
from tests.live.feeds import queue_of, taking
from tests.transforms import PairSums


async def test_an_element_is_done_when_its_reader_asks_again(virtual_clock):
    broker = Broker(range(100), pages=[100])

    async with Dataset.from_source(broker).map(abs).open() as stream:
        for count in range(40):
            await anext(stream)
            if count % 13 == 0:
                await asyncio.sleep(1)
                assert broker.acked == list(range(count))

    assert broker.acked == list(range(40))


async def test_a_quick_stream_acknowledges_in_long_lists(virtual_clock):
    broker = Broker(range(5000), pages=[500])

    assert await Dataset.from_source(broker, max_unacked=1000).drain() == 5000
    assert broker.acked == list(range(5000))
    assert len(broker.acks) <= 10


@pytest.mark.parametrize("leave", ["error", "cancel", "bare", "bare break", "aclosing"])
async def test_the_element_in_hand_is_not_acknowledged_after_an_error(virtual_clock, leave):
    broker = Broker(range(100), pages=[100])
    dataset = Dataset.from_source(broker).prefetch(20)

    async def consume():
        async with contextlib.AsyncExitStack() as stack:
            elements = dataset
            if leave == "aclosing":
                elements = await stack.enter_async_context(contextlib.aclosing(aiter(dataset)))
            elif not leave.startswith("bare"):
                elements = await stack.enter_async_context(dataset.open())
            async for x in elements:
                if x == 30 and leave == "bare break":  # It looks the same as an error.
                    break
                if x == 30:
                    raise asyncio.CancelledError if leave == "cancel" else Crash

    with contextlib.suppress(Crash, asyncio.CancelledError):
        await consume()
    await asyncio.sleep(1)

    assert broker.acked == list(range(30))
    assert not broker.entered


@pytest.mark.parametrize("reads_on", [False, True])
async def test_a_failed_element_is_done_only_if_the_consumer_reads_on(virtual_clock, reads_on):
    broker = Broker([2, 1, 0, 1])

    with contextlib.suppress(ZeroDivisionError):
        async with Dataset.from_source(broker).map(lambda x: 1 / x).open() as stream:
            with contextlib.suppress(*[ZeroDivisionError] * reads_on):
                [x async for x in stream]
            [x async for x in stream]

    assert broker.acked == ([2, 1, 0, 1] if reads_on else [2, 1])


@pytest.mark.parametrize(
    "read", [anext, lambda stream, end: asyncio.wait_for(anext(stream, end), 99)]
)
async def test_each_of_several_readers_has_its_own_element_in_hand(virtual_clock, read):
    finished = set()

    def check():
        assert set(broker.acked) <= finished

    async def work(stream):
        while (x := await read(stream, None)) is not None:
            await asyncio.sleep(x * 7 % 11)
            finished.add(x)

    broker = Broker(range(60), on_ack=check)
    async with Dataset.from_source(broker).open() as stream:
        await asyncio.gather(*[work(stream) for _ in range(4)])

    assert broker.acked == list(range(60))


async def test_a_reader_that_has_failed_blocks_its_message_and_the_error_says_so(virtual_clock):
    async def fail(stream):
        raise Crash(await anext(stream))

    broker = Broker(range(60))
    async with Dataset.from_source(broker, max_unacked=10).open() as stream:
        await anext(stream)
        await asyncio.gather(fail(stream), return_exceptions=True)
        with pytest.raises(RuntimeError, match="has failed with an element in hand"):
            [x async for x in stream]

    assert broker.acked == [0]


@pytest.mark.parametrize("leave", ["break", "error", "bare"])
def test_blocking_use_keeps_the_same_rules(leave):
    broker = Broker(range(100), pages=[100])
    dataset = Dataset.from_source(broker)

    with (
        contextlib.suppress(Crash),
        contextlib.nullcontext(dataset) if leave == "bare" else dataset.open_sync() as elements,
    ):
        for x in elements:
            if x == 30 and leave == "error":
                raise Crash
            if x == 30:
                break

    assert broker.acked == list(range(31 if leave == "break" else 30))


def test_each_thread_has_its_own_element_in_hand():
    acked = threading.Event()
    broker = Broker(range(50), on_ack=acked.set)

    with Dataset.from_source(broker).open_sync() as stream:
        assert [next(stream), next(stream)] == [0, 1]
        (other := threading.Thread(target=list, args=[stream])).start()
        other.join()
        acked.wait()
        time.sleep(0.05)
        assert broker.acked == [0]

    assert broker.acked == list(range(50))


@pytest.mark.parametrize(
    "then",
    [
        lambda d: d.prefetch(20).take(7),
        lambda d: d.map(taking(1), 8).take_while(lambda x: x < 7),
        lambda d: d.take_while(lambda x: x < 7),
        lambda d: Dataset.zip(d.prefetch(20), Dataset.range(7)),
    ],
)
async def test_what_was_only_read_ahead_is_not_acknowledged(virtual_clock, then):
    broker = Broker(range(15), pages=[15])

    assert await then(Dataset.from_source(broker)).drain() == 7
    assert broker.acked == list(range(7))


async def test_no_more_than_max_unacked_are_out(virtual_clock):
    out = []

    async def note(x):
        out.append(x + 1 - len(broker.acked))
        await asyncio.sleep(x % 5)

    broker = Broker(range(200), pages=[50])

    assert await Dataset.from_source(broker, max_unacked=12).map(note, 64).drain() == 200
    assert max(out) == 12


class Hoarder:
    def process(self, x):
        return []

    def flush(self):
        return []


NEEDING_MORE = {
    "batch": lambda d: d.batch(11),
    "shuffle": lambda d: d.map(taking(1), 4).shuffle(50).prefetch(2),
    "group_by_window": lambda d: d.group_by_window(bool, lambda _, xs: xs, 2),
    "window_by_time": lambda d: d.window_by_time(50, timestamp=float),
    "transform": lambda d: d.flat_map(lambda x: iter([x])).transform(Hoarder),
    "window": lambda d: Dataset.merge(d.window(20), Dataset.counter().map(taking(1))),
    "rebatch": lambda d: d.tap(lambda branch: branch.batch(2).rebatch(20)),
}


@pytest.mark.parametrize("stage", NEEDING_MORE)
async def test_needing_more_than_max_unacked_is_an_error_that_names_the_stage(virtual_clock, stage):
    source = Dataset.from_source(Broker(range(100)), max_unacked=10)

    with pytest.raises(RuntimeError, match=rf"max_unacked=10 .* the stage {stage}.* Raise max_"):
        async with asyncio.timeout(500):
            await NEEDING_MORE[stage](source).ignore_errors().drain()


async def slow_inner(x):
    await asyncio.sleep(100)
    yield x


MERELY_SLOW = {
    "exactly enough": lambda d: d.prefetch(3).batch(10).unbatch(),
    "timed batch": lambda d: d.batch(50, timeout=100).unbatch(),
    "arrival time": lambda d: d.window_by_time(100).flat_map(lambda window: window[2]),
    "calls": lambda d: d.map(taking(100), 64).batch(5).unbatch(),
    "throttle": lambda d: d.prefetch(50).throttle(1, per=100).batch(5).unbatch(),
    "inner iterators": lambda d: d.parallel_interleave(slow_inner, 20, sloppy=True),
    "another input": lambda d: Dataset.zip(d.prefetch(50), Dataset.counter().map(taking(100))),
    "branch": lambda d: d.prefetch(50).tap(lambda branch: branch.throttle(1, per=100)),
}


@pytest.mark.parametrize("shape", MERELY_SLOW)
async def test_a_pipeline_that_is_merely_slow_is_not_called_stuck(virtual_clock, shape):
    broker = Broker(range(35))

    assert await MERELY_SLOW[shape](Dataset.from_source(broker, max_unacked=10)).drain() == 35
    assert broker.acked == list(range(35))


async def test_a_source_that_acknowledges_is_read_once_in_a_run(virtual_clock):
    with pytest.raises(ValueError, match="second time in one run"):
        await Dataset.from_source(Broker(range(3))).repeat(2).drain()


async def test_inner_sources_are_exited_and_freed_as_they_end(virtual_clock):
    brokers, acked = weakref.WeakSet(), []

    def source(number):
        brokers.add(broker := Broker([number] * 3, delays=[1], on_ack=lambda: acked.append(number)))
        return Dataset.from_source(broker)

    async with Dataset.range(40).parallel_interleave(source, 2).batch(4).open() as stream:
        for _ in range(25):
            await anext(stream)
        gc.collect()
        assert len(brokers) < 10
        assert set(acked) >= set(range(30))


async def test_with_a_checkpoint_acknowledgement_waits_for_it(virtual_clock, tmp_path):
    broker = Broker(range(100), pages=[100])
    dataset = Dataset.from_source(broker).filter(lambda x: x % 2)

    async with dataset.open(checkpoint=tmp_path / "c") as stream:
        assert [await anext(stream) for _ in range(5)] == [1, 3, 5, 7, 9]
        await stream.snapshot()
        await asyncio.sleep(1)
        assert broker.acked == []

        await stream.save()
        await asyncio.sleep(1)
        assert 0 < len(broker.acked) <= 9  # The consumer is not done with 9.
        [x async for x in stream]
        await asyncio.sleep(1)
        assert len(broker.acked) <= 11

        await stream.save()

    assert broker.acked == list(range(100))


async def test_a_run_that_never_saves_says_why_it_has_stopped(virtual_clock, tmp_path):
    dataset = Dataset.from_source(Broker(range(100)), max_unacked=10)

    async with dataset.open(checkpoint=tmp_path / "c") as stream:
        with pytest.raises(UserWarning, match=r"wait for a checkpoint.*call save\(\)"):
            [x async for x in stream]


class ResumingBroker(Pager):
    def __init__(self, acked):
        super().__init__(40, delay=1)
        self.acked = acked

    async def ack(self, messages):
        self.acked.update(messages)


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("every", [1, 2, 5])
async def test_what_a_checkpoint_holds_is_neither_lost_nor_repeated(
    virtual_clock, tmp_path, has_state, every
):
    broker, acked, windows = Broker(range(40), delays=[1]), set(), []

    while len(windows) < 10:
        source = Dataset.from_source(ResumingBroker(acked) if has_state else broker)
        dataset = source.group_by_window(lambda x: x % 3, lambda _, xs: [xs], 4).prefetch(2)
        async with dataset.open(checkpoint=tmp_path / "c") as stream:
            for _ in range(every):
                windows += filter(None, [await anext(stream, None)])
            await stream.save()
        assert set(acked or broker.acked) <= {x for window in windows for x in window}
    async with dataset.open(checkpoint=tmp_path / "c") as stream:
        windows += [window async for window in stream]
        await stream.save()

    unbroken = Dataset.range(40).group_by_window(lambda x: x % 3, lambda _, xs: [xs], 4)
    assert windows == await unbroken.collect()
    assert sorted(acked or broker.acked) == list(range(40))


async def test_joining_a_queue_waits_for_the_whole_pipeline(virtual_clock):
    queue, written = queue_of(range(10)), []

    async def consume():
        dataset = Dataset.from_queue(queue, ack=True).map(taking(5), 10).batch(4, timeout=20)
        async for batch in dataset:
            await asyncio.sleep(1)
            written.extend(batch)

    task = asyncio.create_task(consume())
    await queue.join()

    assert written == list(range(10))
    task.cancel()
    await asyncio.wait([task])


async def test_a_sentinel_counts_as_done(virtual_clock):
    queue = queue_of([1, 2, None])

    assert await Dataset.from_queue(queue, sentinel=None, ack=True).collect() == [1, 2]
    await asyncio.wait_for(queue.join(), 1)


def test_a_run_with_no_such_source_loads_no_tracker():
    program = (
        "import sys; from pipeline import Dataset; list(Dataset.range(9).shuffle(3).batch(2));"
        "sys.exit('ops.acks' in sys.modules)"
    )

    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


async def test_a_resumed_transform_that_holds_nothing_delays_no_message(virtual_clock, tmp_path):
    class Idle(Pager):
        async def read(self):
            return await super().read() or await asyncio.sleep(50, [])

        async def ack(self, messages):
            acked.extend(messages)

    acked, dataset = [], Dataset.from_source(Idle(2)).transform(PairSums)
    async with dataset.open(checkpoint=tmp_path / "first") as stream:
        assert await anext(stream) == 1
        snapshot = await stream.snapshot()

    async with dataset.open(restore=snapshot) as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 10)
        assert acked == [0, 1]
