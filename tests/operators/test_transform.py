"""Operators of the user's own. The promises also run over `transform`."""

import asyncio
import gc
import threading

import pytest

from pipeline import CheckpointError, Dataset
from tests.catalogue import copies, events_of, faulty, generate, generate_slowly, slowly
from tests.checkpoints.test_resuming import interrupted, resumed
from tests.promises.test_clean_end import WAYS_OF_LEAVING
from tests.reference import BadElement, Failed
from tests.sources import every_nesting, leave_after_a_cancelled_read
from tests.transforms import PairSums, stateless

pytestmark = pytest.mark.usefixtures("virtual_clock")

every_executor = pytest.mark.parametrize("executor", ["auto", "inline", "thread"])

FORMS = {
    "list": copies,
    "generator": generate,
    "async def": slowly(copies),
    "async generator": generate_slowly,
    "async def of an async generator": slowly(generate_slowly),
    "now and then a coroutine": lambda x: slowly(copies)(x) if x % 3 else copies(x),
    "dataset": lambda x: Dataset.from_iterable(copies(x)),
}


class Connected(PairSums):
    """Logs its life, and fails in the step that is named."""

    def __init__(self, log, failing=None):
        super().__init__()
        self.log, self.failing = log, failing
        self.step("make")

    def step(self, name):
        self.log.append(name)
        if name == self.failing:
            raise BadElement(name)

    async def __aenter__(self):
        await asyncio.sleep(1)
        self.task = asyncio.current_task()
        self.step("enter")

    async def __aexit__(self, *_):
        assert self.task is asyncio.current_task()
        await asyncio.sleep(0.25)
        self.step("exit")

    def state_dict(self):
        assert self.log[-1] != "exit"
        return super().state_dict()


def connected(dataset, log, failing=None, **options):
    return dataset.transform(lambda: Connected(log, failing), **options)


async def connect():
    return await asyncio.sleep(1, PairSums())


LIFE = ["make", "enter", "exit"]


@every_executor
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
async def test_process_and_flush_may_take_any_form(form, executor):
    class Copies:
        process = staticmethod(form)

        def flush(self):
            return form(103)

    dataset = Dataset.range(30).transform(Copies, executor=executor)

    assert await dataset.collect() == [y for x in [*range(30), 103] for y in copies(x)]


async def test_an_empty_input_is_flushed_and_one_that_is_left_is_not():
    flushed = []

    class Footer(PairSums):
        def flush(self):
            flushed.append(True)
            return ["end"]

        def process(self, x):
            return [x]

    assert await Dataset.range(9).transform(Footer).take(2).collect() == [0, 1]
    assert not flushed
    assert await Dataset.range(0).transform(Footer).collect() == ["end"]


async def test_elements_are_given_as_they_are():
    elements = [(), (1, 2), None, [], ValueError()]
    dataset = Dataset.from_iterable(elements).transform(stateless(lambda x: [x]))

    assert await dataset.collect() == elements


async def test_the_list_that_process_returns_may_be_used_again():
    out = []

    def process(x):
        out[:] = [x, -x]
        return out

    dataset = Dataset.range(50).transform(stateless(process))

    assert await dataset.collect() == [y for x in range(50) for y in (x, -x)]


async def test_each_run_and_pass_has_an_object_of_its_own():
    log = []
    dataset = connected(Dataset.range(1, 4), log)

    assert await dataset.repeat(2).collect() == [3, 3] * 2
    assert log == LIFE * 2
    assert await Dataset.zip(dataset, dataset).collect() == [(3, 3)] * 2
    assert sorted(log) == sorted(LIFE * 4)


async def test_the_factory_may_be_async():
    for factory in (connect, lambda: connect()):
        assert await Dataset.range(5).transform(factory).collect() == [1, 5, 4]


@pytest.mark.parametrize("executor", ["inline", "thread"])
async def test_the_object_is_made_and_called_where_the_executor_says(executor):
    class Threads:
        def __init__(self):
            self.pair = {threading.get_ident()}

        def process(self, _):
            self.pair.add(threading.get_ident())
            yield from ()

        def flush(self):
            return {*self.pair, threading.get_ident()}

    [thread] = await Dataset.range(99).transform(Threads, executor=executor).collect()

    assert (thread == threading.get_ident()) == (executor == "inline")


@every_executor
@pytest.mark.parametrize("leave", WAYS_OF_LEAVING)
async def test_it_is_exited_once_however_the_run_is_left(leave, executor):
    log = []

    await leave(connected(Dataset.counter(), log, executor=executor))

    assert log == LIFE


async def test_it_is_exited_when_an_error_ends_the_run():
    log = []

    with pytest.raises(BadElement):
        await connected(Dataset.counter().map(faulty), log).drain()

    assert log == LIFE


async def test_it_is_exited_after_the_call_that_was_running():
    class Slow(Connected):
        async def process(self, _):
            try:
                await asyncio.sleep(1000)
            finally:
                await asyncio.sleep(2)
                self.step("call")

    log = []
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(Dataset.counter().transform(lambda: Slow(log)).drain(), 10)

    assert log == ["make", "enter", "call", "exit"]


@pytest.mark.parametrize(("seconds", "life"), [(0.5, ["make"]), (1.1, LIFE)])
async def test_leaving_cuts_entering_short_but_not_exiting(seconds, life):
    log = []

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(connected(Dataset.range(0), log).drain(), seconds)

    assert log == life


@every_executor
@pytest.mark.parametrize(
    "factory", [stateless(slowly(copies)), lambda: connect()], ids=["process", "factory"]
)
async def test_leaving_at_any_moment_leaves_no_coroutine_unawaited(factory, executor):
    dataset = Dataset.counter().transform(factory, executor=executor)

    await leave_after_a_cancelled_read(dataset)
    for turns in range(12):
        async with dataset.open() as stream:
            read = asyncio.ensure_future(anext(stream))
            for _ in range(turns):
                await asyncio.sleep(0)
            read.cancel()
        await asyncio.wait([read])
    del read, stream
    gc.collect()  # Warnings are errors.


@every_nesting
async def test_each_inner_dataset_has_its_own_and_resumes(nest):
    log = []
    dataset = nest(Dataset.range(4), lambda x: connected(Dataset.range(x, x + 3), log))
    whole = await dataset.collect()

    assert sorted(whole) == sorted(y for x in range(4) for y in (2 * x + 1, x + 2))
    assert sorted(log) == sorted(LIFE * 4)
    for position in range(9):
        events, snapshot = await interrupted(dataset, position)
        assert events + await resumed(dataset, snapshot) == whole
    assert log.count("enter") == log.count("exit")


def fails_half_way(x):
    yield x
    yield faulty(x)


async def fails_half_way_slowly(x):
    for item in fails_half_way(x):
        yield await asyncio.sleep(1, item)


@pytest.mark.parametrize("process", [fails_half_way, fails_half_way_slowly])
async def test_an_error_comes_after_what_was_yielded_also_on_resuming(process):
    dataset = Dataset.range(2, 6).transform(stateless(process))
    whole = [2, 2, 3, Failed("3"), 4, Failed("4"), 5, 5]

    assert await events_of(dataset) == whole
    for position in range(len(whole) + 1):
        events, snapshot = await interrupted(dataset, position)
        assert events + await resumed(dataset, snapshot) == whole


@pytest.mark.parametrize("process", [fails_half_way, fails_half_way_slowly, lambda x: [faulty(x)]])
async def test_an_error_names_its_element_and_its_stage(process):
    dataset, blamed = Dataset.range(6).transform(stateless(process), name="mine"), []

    await dataset.ignore_errors(on_error=lambda _, x: blamed.append(x)).drain()

    assert blamed == [3, 4]
    with pytest.raises(BadElement, match="mine"):
        await dataset.drain()


async def test_an_error_in_flush_comes_once_and_the_object_is_exited():
    class Failing(Connected):
        def process(self, x):
            return [x]

        def flush(self):
            self.step("flush")

    log = []
    dataset = Dataset.range(2).transform(lambda: Failing(log, "flush"))

    assert await events_of(dataset) == [0, 1, Failed("flush")]
    assert log == ["make", "enter", "flush", "exit"]


@every_executor
@pytest.mark.parametrize("failing", LIFE)
async def test_an_error_of_no_element_cannot_be_ignored(failing, executor):
    log, seen = [], []
    dataset = connected(Dataset.range(3), log, failing, executor=executor).ignore_errors()

    with pytest.raises(BadElement, match=failing):
        await dataset.map(seen.append).drain()

    assert log == LIFE[: LIFE.index(failing) + 1]
    assert seen == ([1, 2] if failing == "exit" else [])


async def test_an_error_in_exiting_ends_the_run_whatever_is_ignored():
    with pytest.raises(BadElement, match="exit"):
        await connected(Dataset.range(5), [], "exit").prefetch(9).ignore_errors().drain()


@pytest.mark.parametrize("count", [1, 99])
async def test_an_error_in_exiting_is_not_lost_when_the_run_is_left(count):
    with pytest.raises(BadElement, match="exit"):
        await connected(Dataset.counter(), [], "exit").take(count).drain()


@pytest.mark.parametrize("result", [None, 5, "text", b"bytes", {"a": 1}])
@pytest.mark.parametrize("form", [lambda f: f, slowly], ids=["sync", "async"])
async def test_a_result_that_is_no_series_of_elements_is_an_error(result, form):
    with pytest.raises(TypeError, match=f"returned a {type(result).__name__}.*list of one"):
        await Dataset.range(1).transform(stateless(form(lambda _: result))).drain()


async def test_what_is_no_factory_of_a_transform_is_refused():
    with pytest.raises(TypeError, match=r"transform\(PairSums\)"):
        Dataset.range(1).transform(PairSums())
    with pytest.raises(TypeError, match="factory"):
        Dataset.range(1).transform(None)
    with pytest.raises(ValueError, match="executor"):
        Dataset.range(1).transform(PairSums, executor="process")
    with pytest.raises(TypeError, match="no method process"):
        await Dataset.range(1).transform(dict).drain()


@pytest.mark.parametrize("after", [lambda d: d, lambda d: d.prefetch(2)], ids=["plain", "ahead"])
async def test_it_resumes_from_every_position_with_another_executor(after):
    class Totals(Connected):
        def process(self, x):
            self.pair.append(x)
            return [sum(self.pair)] * (x % 3)

        def flush(self):
            return [-x for x in self.pair]

    def build(executor):
        return after(Dataset.range(5).transform(lambda: Totals([]), executor=executor).repeat(2))

    whole = [1, 3, 3, 10, 0, -1, -2, -3, -4] * 2
    for position in range(len(whole) + 1):
        events, snapshot = await interrupted(build("inline"), position)
        _, snapshot = await interrupted(build("auto"), 0, restore=snapshot)
        assert events + await resumed(build("thread"), snapshot) == whole


@pytest.mark.parametrize("seconds", [0.5, 1.1, 2])
async def test_a_checkpoint_may_come_while_it_is_entered_or_exited(seconds):
    log = []
    dataset = connected(Dataset.range(3), log).prefetch(9)

    async with dataset.open() as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.1)
        await asyncio.sleep(seconds - 0.1)
        snapshot = await stream.snapshot()

    assert await resumed(dataset, snapshot) == [1, 2]
    assert log.count("enter") == log.count("exit")


async def test_finish_flushes_and_a_resumed_run_flushes_again():
    log = []
    dataset = connected(Dataset.from_queue(queue := asyncio.Queue(), sentinel=None), log)
    for x in (1, 2, 4):
        queue.put_nowait(x)

    async with dataset.open() as stream:
        asyncio.get_running_loop().call_later(9, stream.finish)
        assert [x async for x in stream] == [3, 4]
        snapshot = await stream.snapshot()
    for x in (8, 16, 32, None):
        queue.put_nowait(x)

    assert await resumed(dataset, snapshot) == [24, 32]
    assert log == LIFE * 2


async def test_what_is_held_for_a_flush_is_not_silently_left_out_of_a_checkpoint():
    class Unsaved:
        __init__, process, flush = PairSums.__init__, PairSums.process, PairSums.flush

    async with Dataset.range(5).transform(Unsaved).open() as stream:
        await anext(stream)
        with pytest.raises(CheckpointError, match="Give Unsaved state_dict"):
            await stream.snapshot()
        assert [x async for x in stream] == [5, 4]


async def test_an_async_load_state_dict_is_awaited():
    class Loading(PairSums):
        async def load_state_dict(self, state):
            await asyncio.sleep(1)
            self.pair = [100]

    dataset = Dataset.range(4).transform(Loading)
    async with dataset.open(read_ahead=False) as stream:
        assert await anext(stream) == 1
        snapshot = await stream.snapshot()
    async with dataset.open(restore=snapshot) as stream:
        assert [x async for x in stream] == [102, 3]


async def test_an_async_state_dict_is_refused_with_the_cure():
    class Saving(PairSums):
        async def state_dict(self):
            return {}

    async with Dataset.range(4).transform(Saving).open() as stream:
        await anext(stream)
        with pytest.raises(CheckpointError, match=r"Saving\.state_dict a plain def"):
            await stream.snapshot()
