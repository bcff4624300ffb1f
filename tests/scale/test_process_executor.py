"""A `ProcessExecutor` outlives runs, and replaces the workers that die or hang."""

import asyncio
import functools
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline import AUTOTUNE, Dataset, Variable
from pipeline.distributed import ProcessExecutor
from tests.processes import output_of, posix
from tests.scale.witness import eventually, is_running, outcomes_of
from tests.sources import read_on


def pids_of(workers):
    return Dataset.range(8).map(lambda _: os.getpid(), AUTOTUNE, executor=workers)


def test_the_same_workers_serve_every_run_on_any_loop_and_end_with_the_block():
    with ProcessExecutor(2) as workers, ThreadPoolExecutor(2) as threads:
        dataset = pids_of(workers)
        pids = set(dataset)
        next(iter(dataset))  # A run that is abandoned.
        assert set(asyncio.run(dataset.collect())) == pids
        assert list(threads.map(set, [dataset, pids_of(workers)])) == [pids, pids]
        assert len(pids) == 2
        assert all(map(is_running, pids))

    assert not any(map(is_running, pids))
    with pytest.raises(RuntimeError, match="not open"):
        list(dataset)


async def test_one_that_died_between_runs_is_replaced_and_initialized(log):
    async with ProcessExecutor(1, init=lambda: log.add(os.getpid())) as workers:
        [first] = log.lines()
        os.kill(int(first), signal.SIGKILL)
        [second] = set(await pids_of(workers).collect())

    assert log.lines() == [first, str(second)]
    assert not is_running(second)


def test_the_error_of_init_is_raised_and_no_worker_is_left(log):
    def init():
        log.add(os.getpid())
        raise KeyError("no such model")

    with pytest.raises(KeyError, match="no such model"), ProcessExecutor(1, init=init):
        pass

    assert [is_running(pid) for pid in log.lines()] == [False]


def test_a_worker_keeps_a_function_between_runs_until_it_changes(workers):
    class Scaled:
        factor, calls = 1, 0

        def __call__(self, x):
            self.calls += 1
            return self.factor * x, self.calls

    dataset = Dataset.range(1, 3).map(scaled := Scaled(), executor=workers)

    assert [*dataset, *dataset] == [(1, 1), (2, 2), (1, 3), (2, 4)]
    scaled.factor = 10
    assert list(dataset) == [(10, 1), (20, 2)]


def test_a_new_function_that_looks_like_an_old_one_starts_afresh(workers):
    def first_seen():
        seen = set()
        return Dataset.range(3).filter(lambda x: not (x in seen or seen.add(x)), executor=workers)

    assert list(first_seen()) == list(first_seen()) == [0, 1, 2]


def test_what_only_a_script_defines_reaches_the_workers():
    script = """
        import functools, typing
        from pipeline import Dataset
        from pipeline.distributed import ProcessExecutor

        Id = typing.NewType("Id", int)
        model = None

        def load():
            global model
            model = "loaded"

        @functools.lru_cache(maxsize=None)
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @functools.singledispatch
        def kind(x):
            return "other"

        kind.register(int, lambda x: "int")

        class Tokenizer:
            @functools.cached_property
            def size(self):
                return 3

            @functools.cache
            def twice(self, x):
                return 2 * x

            @staticmethod
            @functools.cache
            def name():
                return "tokenizer"

            @functools.singledispatchmethod
            def encode(self, x):
                return None

            @encode.register
            def _(self, x: int):
                return -x

        def call(x):
            t = Tokenizer()
            return fibonacci(x), kind(x), t.size, t.twice(x), t.name(), t.encode(x), Id(x), model

        with ProcessExecutor(1, init=load) as workers:
            for function in (call, fibonacci):
                print(*Dataset.range(80, 81).map(function, executor=workers))
    """

    assert output_of(script) == [
        "(23416728348467685, 'int', 3, 160, 'tokenizer', -80, 80, 'loaded')",
        "23416728348467685",
    ]


def test_a_scripts_later_changes_reach_the_workers_and_theirs_do_not_come_back(tmp_path):
    script = """
    import os, sys
    from pipeline import Dataset
    from pipeline.distributed import ProcessExecutor

    class Sample:
        def scaled(self):
            return scale

    def load():
        global model
        model = [0] * scale
        remembered("large")

    def remembered(name, names=[]):
        names.append(name)
        return names[0]

    scale, model = 1, None
    with ProcessExecutor(1, init=load) as workers:
        look = lambda _: (Sample(), scale, model, remembered(""), os.getcwd())
        seen = Dataset.range(1).map(look, executor=workers)
        list(seen)
        scale = 2
        os.chdir(sys.argv[1])
        [(sample, *rest)] = seen
    scale = 3
    print(sample.scaled(), *rest)
    """

    assert output_of(script, str(tmp_path)) == [f"3 2 [0] large {tmp_path}"]


@pytest.mark.parametrize(("given", "threads"), [(None, "1"), ("3", "3")])
def test_workers_share_out_the_cores_unless_told_how_many_threads_to_use(
    given, threads, monkeypatch
):
    names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"
    for name in names:
        monkeypatch.delenv(name, raising=False)
    if given:
        monkeypatch.setenv("OMP_NUM_THREADS", given)
    settings = Dataset.range(1).map(
        lambda _: [os.environ[name] for name in names], os.cpu_count(), executor="process"
    )

    assert list(settings) == [[threads] * 4]
    assert "MKL_NUM_THREADS" not in os.environ


def sleep():
    time.sleep(1000)


def hold_the_gil():
    sum(range(10**15))


def hang_at_2(hang, log, x):
    if x == 2:
        log.add(os.getpid())
        hang()
    return x


async def block_the_loop_at_2(log, x):
    return hang_at_2(sleep, log, x)


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(hang_at_2, sleep),
        functools.partial(hang_at_2, hold_the_gil),
        block_the_loop_at_2,
    ],
    ids=["asleep", "holding the GIL", "blocking the loop"],
)
async def test_a_call_that_hangs_fails_alone_and_its_worker_is_replaced(function, log):
    async with ProcessExecutor(1) as workers:
        dataset = Dataset.range(8).map(
            functools.partial(function, log), executor=workers, timeout=0.3
        )
        events = await outcomes_of(dataset)
        await eventually(lambda: not any(map(is_running, log.lines())))

        assert type(events.pop(2)) is TimeoutError
        assert events == [0, 1, 3, 4, 5, 6, 7]
        assert len(set(await pids_of(workers).collect())) == 1


async def test_a_retry_of_a_hung_call_gets_a_new_worker_and_the_old_ones_children_end(log):
    def call(x):
        import subprocess

        if not log.lines():
            with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]) as child:
                log.add(child.pid)
        return x

    dataset = Dataset.range(3).map(call, executor="process", timeout=0.5, retries=1)

    async with dataset.open() as stream:
        assert await read_on(stream) == [0, 1, 2]
        await eventually(lambda: not is_running(*log.lines()))


async def test_a_call_that_outlasts_its_stream_does_not_hold_up_later_runs(log):
    async with ProcessExecutor(1) as workers:
        stuck = Dataset.range(2, 3).map(
            functools.partial(hang_at_2, hold_the_gil, log), executor=workers
        )
        with pytest.warns(RuntimeWarning, match="close_timeout"):  # noqa: PT031
            async with stuck.open(close_timeout=0.05) as stream:
                read = asyncio.ensure_future(anext(stream))
                await eventually(log.lines)
                read.cancel()

        assert int(*log.lines()) not in await pids_of(workers).collect()
        await eventually(lambda: not is_running(*log.lines()))


@posix
def test_a_forked_child_is_refused_and_leaves_the_workers_to_its_parent():
    script = """
        import os, sys
        from pipeline import Dataset
        from pipeline.distributed import ProcessExecutor

        with ProcessExecutor(1) as workers:
            pids = Dataset.range(1).map(lambda _: os.getpid(), executor=workers)
            before = list(pids)
            if not os.fork():
                try:
                    list(pids)
                except RuntimeError as error:
                    print(error)
                sys.exit()
            os.wait()
            print(list(pids) == before)
    """
    refusal, same_worker = output_of(script)

    assert "Open another here" in refusal
    assert same_worker == "True"


@pytest.mark.parametrize("named", [False, True], ids=["no state", "named state"])
async def test_a_stream_that_outlives_it_can_be_saved_but_not_read_on(named, log):
    def work(number):
        if number and os.getpid() != parent:
            log.add(number)
            time.sleep(60)
        return number

    def numbers(executor):
        return Dataset.range(6).map(work, 2, executor=executor).prefetch(2)

    parent, state = os.getpid(), {"steps": Variable(0)} if named else None
    workers = await ProcessExecutor(2).__aenter__()
    async with numbers(workers).open(state=state) as stream:
        try:
            assert await anext(stream) == 0
            await eventually(log.lines)
        finally:
            await workers.__aexit__()
        snapshot = await stream.snapshot()
        with pytest.raises(RuntimeError, match=r"executor was closed.*inside"):
            await anext(stream)

    async with numbers("thread").open(restore=snapshot, state=state) as stream:
        assert [number async for number in stream] == [1, 2, 3, 4, 5]
