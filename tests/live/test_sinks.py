"""`write`."""

import asyncio
import contextlib
import sqlite3

import pytest

from pipeline import Dataset, Variable
from tests.brokers import Broker, Crash, Database, Pager, Recorder
from tests.catalogue import faulty
from tests.live.feeds import queue_of, taking
from tests.reference import BadElement


async def test_it_writes_lists_of_batch_size_and_returns_the_count():
    sink = Recorder()

    assert await Dataset.range(7).write(sink, batch_size=3) == 7
    assert sink.batches == [[0, 1, 2], [3, 4, 5], [6]]


async def test_nothing_is_written_of_an_empty_dataset():
    assert await Dataset.range(0).write(sink := Recorder()) == 0
    assert sink.batches == []


@pytest.mark.parametrize(
    ("wait", "times"), [(2.5, [3.5, 6.5, 7]), (None, [7])], ids=["wait", "no wait"]
)
async def test_a_list_goes_wait_seconds_after_its_first_element(virtual_clock, wait, times):
    sink = Recorder()

    await Dataset.range(7).map(taking(1)).write(sink, wait=wait)

    assert sink.times == times
    assert sink.elements == list(range(7))


async def test_stop_writes_all_that_was_read(virtual_clock):
    broker, sink, stop = Broker(range(1000), delays=[1]), Recorder(2), asyncio.Event()
    asyncio.get_running_loop().call_later(10.5, stop.set)

    count = await Dataset.from_source(broker).map(taking(3), 8).shuffle(5).write(sink, stop=stop)

    assert 0 < count == broker.delivered < 1000
    assert sorted(sink.elements) == broker.acked == list(range(count))


async def test_a_stop_that_is_already_set_reads_nothing():
    (stop := asyncio.Event()).set()
    queue = queue_of([1])

    assert await Dataset.from_queue(queue).write(Recorder(), stop=stop) == 0
    assert queue.qsize() == 1


async def test_a_message_is_acknowledged_only_once_it_is_written(virtual_clock):
    def check():
        assert set(broker.acked) <= set(sink.elements)

    broker, sink = Broker(range(50), delays=[0, 3], on_ack=check), Recorder(5)

    await Dataset.from_source(broker).prefetch(10).write(sink, batch_size=7)

    assert broker.acked == list(range(50))


async def test_a_failed_write_acknowledges_only_earlier_ones(virtual_clock):
    class Full(Recorder):
        async def write(self, elements):
            if len(self.batches) == 2:
                raise Crash
            await super().write(elements)

    broker = Broker(range(50))
    with pytest.raises(Crash):
        await Dataset.from_source(broker).write(Full(), batch_size=4)

    assert broker.acked == list(range(8))


async def test_the_elements_before_a_failure_are_written(virtual_clock):
    broker, sink = Broker(range(50)), Recorder()

    with pytest.raises(BadElement, match="3"):
        await Dataset.from_source(broker).map(faulty).write(sink)

    assert sink.elements == broker.acked == [0, 1, 2]


async def test_a_full_source_cuts_a_list_short(virtual_clock):
    broker, sink = Broker(range(25)), Recorder()

    await Dataset.from_source(broker, max_unacked=10).write(sink, wait=None)

    assert list(map(len, sink.batches)) == [10, 10, 5]
    assert virtual_clock.now < 0.1


@pytest.mark.parametrize("crash_at", range(12))
async def test_a_sink_that_commits_gets_each_element_once(virtual_clock, crash_at):
    database, attempts = Database(), 0
    database.crash_at = crash_at
    total = Variable(0)

    async def count(x):
        await total.assign_add(x)
        return x

    while True:
        attempts += 1
        dataset = Dataset.from_source(Pager(30, delay=1)).map(count, 3).shuffle(4, seed=1)
        if await database.restore() is None:
            await total.assign(0)
        with contextlib.suppress(Crash):
            written = await dataset.write(database, batch_size=4, wait=None, state={"n": total})
            break
        database.crash_at = None if attempts > 3 else crash_at

    assert attempts > 1
    assert database.rows == await Dataset.range(30).shuffle(4, seed=1).collect()
    assert (written, await total.read()) == (30, sum(range(30)))


async def test_acknowledgement_waits_for_the_commit(virtual_clock):
    def check():
        assert set(broker.acked) <= set(database.rows)

    broker, database = Broker(range(30), on_ack=check), Database()

    await Dataset.from_source(broker).write(database, batch_size=4)

    assert broker.acked == list(range(30))


@pytest.mark.parametrize("max_unacked", [10, 1000])
async def test_messages_that_are_all_dropped_still_get_their_checkpoint(virtual_clock, max_unacked):
    broker, stop = Broker(range(35), ends=False), asyncio.Event()
    dataset = Dataset.from_source(broker, max_unacked=max_unacked).filter(lambda _: False)
    writing = asyncio.create_task(dataset.write(Database(), stop=stop))

    await asyncio.sleep(30)

    assert broker.acked == list(range(35))
    stop.set()
    assert await writing == 0


async def test_stop_leaves_open_windows_for_the_next_run(virtual_clock, tmp_path):
    broker, sink = Broker(range(40), pages=[3], delays=[1]), Recorder()
    windows = Dataset.from_source(broker).window_by_time(10, timestamp=float)
    dataset = windows.map(lambda window: window[2])

    for _ in range(7):
        asyncio.get_running_loop().call_later(4.5, (stop := asyncio.Event()).set)
        await dataset.write(sink, stop=stop, checkpoint=tmp_path / "c")

    assert sink.elements == [list(range(start, start + 10)) for start in range(0, 40, 10)]
    assert broker.acked == list(range(40))


async def test_a_second_run_tries_a_failed_element_again(virtual_clock, tmp_path):
    broken, sink = {6}, Recorder()
    dataset = Dataset.range(10).map(lambda x: x if x not in broken else 1 / 0)

    with pytest.raises(ZeroDivisionError):
        await dataset.write(sink, batch_size=4, checkpoint=tmp_path / "c")
    broken.clear()

    assert await dataset.write(sink, batch_size=3, checkpoint=tmp_path / "c") == 10
    assert sink.elements == list(range(10))


async def test_a_sink_with_state_is_part_of_the_checkpoint(tmp_path):
    class Appending:
        """Cuts off what it wrote after the checkpoint, so that a file has each element once."""

        def __init__(self, file, fail_at=None):
            self.file, self.fail_at = file, fail_at

        async def write(self, elements):
            self.file += elements
            if self.fail_at in elements:
                raise Crash

        def state_dict(self):
            return len(self.file)

        def load_state_dict(self, length):
            del self.file[length:]

    file, options = [], {"batch_size": 3, "checkpoint": tmp_path / "c"}
    with pytest.raises(Crash):
        await Dataset.range(10).write(Appending(file, fail_at=7), **options)
    await Dataset.range(10).write(Appending(file), **options)

    assert file == list(range(10))


async def test_a_sync_sink_has_one_thread(tmp_path):
    class Table:
        def restore(self):
            self.db = sqlite3.connect(tmp_path / "db")
            self.db.execute("create table numbers (x)")

        def write(self, elements):
            self.db.executemany("insert into numbers values (?)", zip(elements))

        def commit(self, snapshot):
            self.db.commit()
            self.count = self.db.execute("select count(*) from numbers").fetchone()
            self.commits = getattr(self, "commits", 0) + 1
            if self.commits == 4:
                self.db.close()

    assert await Dataset.range(9).write(table := Table(), batch_size=3) == 9
    assert table.count == (9,)


async def test_cancelling_exits_the_sink_and_the_source(virtual_clock):
    broker, database = Broker(range(50)), Database()

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(4.5):
            await Dataset.from_source(broker).write(database, batch_size=4)

    assert database.rows == broker.acked == [0, 1, 2, 3]
    assert not broker.entered
    assert not hasattr(database, "_uncommitted")


class HalfCommitting(Recorder):
    async def commit(self, snapshot):
        pass


@pytest.mark.parametrize(
    ("sink", "options", "message"),
    [
        ("out.txt", {}, "a method write"),
        (Recorder, {}, "a method write"),
        (HalfCommitting(), {}, "both commit and restore"),
        (Database(), {"checkpoint": "c"}, "leave out checkpoint="),
        (Recorder(), {"batch_size": 0}, "batch_size"),
        (Recorder(), {"stop": True}, "asyncio.Event"),
    ],
)
async def test_bad_arguments_are_refused(sink, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        await Dataset.range(3).write(sink, **options)


@pytest.mark.parametrize(
    "then",
    [
        lambda d: d,
        lambda d: d.prefetch(30),
        lambda d: d.ignore_errors(KeyError),
        lambda d: d.map(abs, on_error=lambda error, element: None),
    ],
)
async def test_a_failure_that_was_read_ahead_does_not_end_every_later_run(virtual_clock, then):
    broken, database = {25}, Database()

    async def call(x):
        return x if x not in broken else 1 / 0

    dataset = then(Dataset.range(40).map(call, 4))
    with pytest.raises(ZeroDivisionError):
        await dataset.write(database, batch_size=10)
    broken.clear()

    assert await dataset.write(database, batch_size=10) == 40
    assert database.rows == list(range(40))


@pytest.mark.parametrize(
    "mapped",
    [
        lambda d: d.map(faulty, 4).prefetch(20).ignore_errors(on_error=lambda *_: None),
        lambda d: d.map(faulty, 4, on_error=lambda *_: None),
        lambda d: d.map_batch(each_of(faulty), 20, on_error=lambda *_: None),
    ],
)
async def test_failures_that_will_be_dropped_hold_up_no_commit(virtual_clock, mapped):
    database = Database()
    database.crash_at = 3 * 4

    with pytest.raises(Crash):
        await mapped(Dataset.range(99)).write(database, batch_size=5)

    assert len(database.rows) == 4 * 5


@pytest.mark.parametrize(
    "calling",
    [
        lambda d, call: d.map_batch(each_of(call), 20),
        lambda d, call: d.map_batch(each_of(call), 8, num_parallel_calls=4),
        lambda d, call: d.map_batch(each_of(call), 8, num_parallel_calls=4, key=int),
        lambda d, call: d.map(call).map_batch(list, 20),
        lambda d, call: d.batch(20, collate=list).transform(lambda: Unbatch(call)),
    ],
)
async def test_nor_does_a_failure_inside_a_batch_of_results(virtual_clock, calling):
    broken, database = {25}, Database()
    dataset = calling(Dataset.range(40), lambda x: x if x not in broken else 1 / 0)

    with pytest.raises(ZeroDivisionError):
        await dataset.write(database, batch_size=3)
    broken.clear()

    assert await dataset.write(database, batch_size=3) == 40
    assert database.rows == list(range(40))


def each_of(call):
    def outcome(x):
        try:
            return call(x)
        except (ZeroDivisionError, BadElement) as error:
            return error

    return lambda batch: list(map(outcome, batch))


class Unbatch:
    def __init__(self, call):
        self._call = call

    def process(self, batch):
        yield from map(self._call, batch)


@pytest.mark.parametrize("wait", [0, 1, None])
async def test_nor_does_one_behind_a_slow_call_while_messages_wait(virtual_clock, wait):
    broken, database = {5}, Database()

    async def call(x):
        await asyncio.sleep(20 if x == 3 else 0)
        return x if x not in broken else 1 / 0

    dataset = Dataset.from_source(Broker(range(12)), max_unacked=8).map(call, 8)

    # A run that asked for checkpoints without a pause would keep the virtual clock from moving.
    with pytest.raises(ZeroDivisionError):
        await dataset.write(database, wait=wait)
    broken.clear()

    await dataset.write(database, wait=wait)
    assert database.rows == list(range(12))
