"""`from_source`: reading, retries, the source's lifetime and its state."""

import asyncio
import io
import sqlite3
import threading

import pytest

from pipeline import CheckpointError, Dataset
from tests.brokers import Broker, Pager
from tests.live.feeds import taking


class Script:
    """Each read takes a second, and gives or raises the next of `steps`."""

    def __init__(self, *steps):
        self.steps = list(steps)
        self.log = []

    async def __aenter__(self):
        self.log.append(("enter", asyncio.current_task()))

    async def __aexit__(self, *_):
        await asyncio.sleep(1)
        self.log.append(("exit", asyncio.current_task()))

    async def read(self):
        try:
            await asyncio.sleep(1)
        finally:
            self.log.append(("read", None))
        if isinstance(step := self.steps.pop(0), Exception):
            raise step
        return step

    @property
    def calls(self):
        return [name for name, _ in self.log]


async def test_it_gives_each_page_until_none(virtual_clock):
    source = Script([1, 2], [], (3,), None)

    assert await Dataset.from_source(source).collect() == [1, 2, 3]
    assert source.calls == ["enter", *["read"] * 4, "exit"]
    assert source.log[0][1] is source.log[-1][1]


async def test_no_page_is_read_before_it_is_needed(virtual_clock):
    source = Script([1, 2], [3], [4])

    assert await Dataset.from_source(source).take(3).collect() == [1, 2, 3]
    assert source.steps == [[4]]


async def test_it_is_entered_for_each_pass_and_exited_before_the_next(virtual_clock):
    source = Script([1], None, [2], None)

    assert await Dataset.from_source(source).repeat(2).collect() == [1, 2]
    assert source.calls == ["enter", "read", "read", "exit"] * 2


async def test_a_read_that_is_under_way_ends_before_the_source_is_exited(virtual_clock):
    source = Script([1], [2])

    async with Dataset.from_source(source).prefetch(2).open() as stream:
        await anext(stream)
        await asyncio.sleep(0.5)

    assert source.calls == ["enter", "read", "read", "exit"]
    assert virtual_clock.now == 2.5


async def test_a_source_with_nothing_to_give_does_not_spin(virtual_clock):
    class Empty:
        reads = 0

        async def read(self):
            self.reads += 1
            return []

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(10):
            await Dataset.from_source(source := Empty()).drain()

    assert 100 <= source.reads <= 110


async def test_sync_methods_share_one_thread():
    class Table:
        connection = None

        def read(self):
            if self.connection is None:
                self.connection, self.thread = sqlite3.connect(":memory:"), threading.get_ident()
                return self.connection.execute("select 1 union select 2").fetchall()
            return None

        def ack(self, messages):
            self.acked = self.connection.execute("select ?", [messages[-1][0]]).fetchone()
            if self.acked == (2,):
                self.connection.close()

    assert await Dataset.from_source(table := Table()).collect() == [(1,), (2,)]
    assert table.acked == (2,)
    assert table.thread != threading.get_ident()


async def test_finish_lets_a_read_end_and_gives_its_whole_page(virtual_clock):
    broker = Broker(range(100), pages=[30], delays=[10])

    async with Dataset.from_source(broker, max_unacked=4).open() as stream:
        asyncio.get_running_loop().call_later(5, stream.finish)
        assert [x async for x in stream] == list(range(30))

    assert broker.acked == list(range(30))


async def test_a_read_is_tried_again_after_its_backoff(virtual_clock):
    source = Script(OSError(), OSError(), [1], OSError(), None)
    dataset = Dataset.from_source(source, retries=2, backoff=lambda error, attempt: 10 * attempt)

    assert await dataset.collect() == [1]
    assert virtual_clock.now == 5 + (10 + 20 + 10) + 1


async def test_finish_does_not_wait_for_a_retry(virtual_clock):
    source = Script([1], OSError("down"), [2])

    async with Dataset.from_source(source, retries=5, backoff=lambda *_: 99).open() as stream:
        asyncio.get_running_loop().call_later(5, stream.finish)
        assert [x async for x in stream] == [1]
        assert virtual_clock.now == 5


async def test_a_failed_read_ends_the_run_after_all_earlier_elements(virtual_clock):
    source = Script([1, 2, 3], OSError("first"), OSError("second"))
    dataset = Dataset.from_source(source, retries=1).map(taking(30), 8).ignore_errors()

    async with dataset.open() as stream:
        assert [await anext(stream) for _ in range(3)] == [1, 2, 3]
        for _ in range(2):
            with pytest.raises(OSError, match=r"(?s)second.*2 attempts.*from_source"):
                await anext(stream)


async def test_a_failed_read_leaves_no_short_file(tmp_path):
    class Failing(Pager):
        async def read(self):
            return await super().read() or 1 / 0

    with pytest.raises(ZeroDivisionError):
        await Dataset.from_source(Failing(9)).to_jsonl(tmp_path / "out.jsonl")

    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("page", ["text", b"bytes", {"a": 1}, 7, iter([1])])
async def test_a_page_must_be_a_sequence(virtual_clock, page):
    with pytest.raises(TypeError, match="must return a list of elements"):
        await Dataset.from_source(Script(page)).collect()


@pytest.mark.parametrize("method", ["__aenter__", "__aexit__", "ack"])
async def test_no_error_of_the_source_is_lost_or_ignored(virtual_clock, method):
    async def fail(*_):
        raise OSError(method)

    broken = type("Broken", (Broker,), {method: fail})

    with pytest.raises(OSError, match=method) as caught:
        await Dataset.from_source(broken(range(3))).ignore_errors().collect()

    assert not any("also raised" in note for note in caught.value.__notes__)


async def test_a_failed_ack_is_tried_again_with_the_same_messages(virtual_clock):
    class Flaky(Broker):
        failures = 2

        async def ack(self, messages):
            if self.failures:
                self.failures -= 1
                messages.clear()
                raise OSError
            await super().ack(messages)

    await Dataset.from_source(broker := Flaky(range(20), delays=[9]), retries=2).drain()

    assert broker.acked == list(range(20))


async def test_an_ack_that_fails_at_the_very_end_is_tried_again_too(virtual_clock):
    class Flaky(Broker):
        failed = False

        async def ack(self, messages):
            if not self.failed:
                self.failed = True
                raise OSError
            await super().ack(messages)

    await Dataset.from_source(broker := Flaky(range(3)), retries=1).drain()

    assert broker.acked == [0, 1, 2]


@pytest.mark.parametrize("read", range(14))
async def test_a_source_with_state_resumes_anywhere(virtual_clock, read):
    def dataset():
        return Dataset.from_source(Pager(13, page=4, delay=3)).map(taking(1), 2)

    async with dataset().open() as stream:
        first = [await anext(stream) for _ in range(read)]
        before = virtual_clock.now
        snapshot = await stream.snapshot()
        assert virtual_clock.now - before <= 1  # It does not wait for a read.

    async with dataset().open(restore=snapshot) as stream:
        assert first + [x async for x in stream] == list(range(13))


async def test_a_source_that_cannot_resume_is_refused_before_it_is_read(tmp_path):
    source = Script([1])

    with pytest.raises(CheckpointError, match="Give Script state_dict"):
        async with Dataset.from_source(source).open(checkpoint=tmp_path / "c"):
            pass

    assert source.calls == []


@pytest.mark.parametrize("source", [[1], Pager, io.StringIO("text"), lambda: [1]])
def test_what_is_no_source_is_refused(source):
    with pytest.raises(TypeError, match=r"pipeline\.extend\.Source"):
        Dataset.from_source(source)


@pytest.mark.parametrize("option", [{"max_unacked": 0}, {"retries": -1}, {"backoff": 1}])
def test_bad_options_are_refused(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        Dataset.from_source(Pager(1), **option)
