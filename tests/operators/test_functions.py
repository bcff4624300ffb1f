"""How functions are called: what counts as one, unpacking, parallel calls, timeouts, retries."""

import asyncio
import functools
import operator
import threading

import pytest

from pipeline import Dataset
from tests.catalogue import events_of
from tests.reference import BadElement, Failed


async def add(a, b):
    return a + b


class Doubler:
    async def __call__(self, x):
        return 2 * x


@pytest.mark.parametrize("executor", ["auto", "inline", "thread"])
@pytest.mark.parametrize(
    "function",
    [Doubler(), Doubler().__call__, functools.partial(operator.mul, 2), lambda x: add(x, x)],
)
async def test_any_callable_will_do(function, executor):
    dataset = Dataset.range(100).map(function, executor=executor).map(abs, executor=executor)

    assert await dataset.collect() == list(range(0, 200, 2))


async def test_a_function_may_return_its_first_coroutine_late():
    async def refuse():
        return False

    dataset = Dataset.range(5000).filter(lambda x: x != 4321 or refuse(), executor="inline")
    dataset = dataset.map(lambda x: add(x, 0) if x == 4500 else x, executor="inline")

    assert await dataset.collect() == [x for x in range(5000) if x != 4321]


@pytest.mark.parametrize(
    ("function", "result"),
    [
        (lambda a, b: a - b, 3),
        (add, 7),
        (operator.sub, 3),
        (lambda pair: pair, (5, 2)),
        (lambda pair, scale=1: pair, (5, 2)),
        (lambda *args: args, ((5, 2),)),
        (functools.partial(lambda scale, pair: pair, 1), (5, 2)),
        (functools.wraps(add)(lambda *args: add(*args)), 7),
        (max, 5),
    ],
)
async def test_a_tuple_is_unpacked_only_for_several_required_parameters(function, result):
    assert await Dataset.from_tensors((5, 2)).map(function).collect() == [result]


async def nap(seconds):
    await asyncio.sleep(seconds)
    return seconds


@pytest.mark.parametrize(("ordered", "order"), [(True, [30, 10, 20]), (False, [10, 20, 30])])
async def test_calls_overlap(ordered, order, virtual_clock):
    assert await Dataset.from_iterable([30, 10, 20]).map(nap, 3, ordered).collect() == order
    assert virtual_clock.now == 30


async def test_blocking_calls_overlap():
    together = threading.Barrier(3, timeout=30)

    results = await Dataset.range(3).map(lambda _: together.wait(), 3).collect()

    assert sorted(results) == [0, 1, 2]


async def test_prefetch_overlaps_the_pipeline_with_its_consumer(virtual_clock):
    async for _ in Dataset.from_iterable([10] * 5).map(nap).prefetch(1):
        await asyncio.sleep(10)

    assert virtual_clock.now == 60


@pytest.mark.parametrize("calls", [None, 2])
async def test_a_timeout_is_for_each_attempt(calls, virtual_clock):
    delays = iter([9, 9, 4])
    dataset = Dataset.range(1).map(lambda _: nap(next(delays)), calls, timeout=5, retries=2)

    assert await dataset.collect() == [4]
    assert 14.15 <= virtual_clock.now <= 14.3
    with pytest.raises(TimeoutError, match="timeout=5"):
        await Dataset.from_tensors(9).map(nap, calls, timeout=5).collect()


@pytest.mark.parametrize("calls", [None, 1])
async def test_a_sync_call_that_timed_out_keeps_its_slot(calls):
    release, started = threading.Event(), []

    def call(x):
        started.append(x)
        release.wait(30)

    async with Dataset.range(2).map(call, calls, timeout=0.01).open() as stream:
        with pytest.raises(TimeoutError):
            await anext(stream)
        with pytest.raises(TimeoutError) as caught:
            await asyncio.wait_for(anext(stream), 0.05)
        assert "timeout=" not in str(caught.value)
        assert started == [0]
        release.set()


async def is_bad(error):
    return isinstance(error, BadElement)


@pytest.mark.parametrize(
    ("retry_on", "attempts"),
    [(Exception, 4), ((KeyError, BadElement), 4), (KeyError, 1), (is_bad, 4), (lambda _: False, 1)],
)
async def test_retries_back_off_and_then_give_the_last_error(retry_on, attempts, virtual_clock):
    times = []

    async def failing(_):
        times.append(virtual_clock.now)
        raise BadElement(len(times))

    dataset = Dataset.range(1).map(failing, retries=3, retry_on=retry_on)

    assert await events_of(dataset) == [Failed(str(attempts))]
    for i in range(1, attempts):
        assert 0.05 * 2 ** (i - 1) <= times[i] - times[i - 1] <= 0.1 * 2 ** (i - 1)


async def test_a_rejected_input_goes_to_the_dead_letters(caplog):
    dead = []

    async def bury(error, element):
        dead.append((type(error), element))

    def source():
        yield from (" 1", " x", " 3")
        raise OSError

    parsed = (
        Dataset.from_generator(source).map(str.strip).map(int).prefetch().batch(2, collate=list)
    )

    assert await parsed.ignore_errors(on_error=bury, log_warning=True).collect() == [[1, 3]]
    assert dead == [(ValueError, "x"), (OSError, None)]
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2
    with pytest.raises(OSError):  # noqa: PT011
        await parsed.ignore_errors(ValueError).collect()
    with pytest.raises(OSError, match="max_errors=1"):
        await parsed.ignore_errors(max_errors=1).collect()
    with pytest.raises(ZeroDivisionError):
        await parsed.ignore_errors(on_error=lambda error, element: 1 / 0).collect()


async def test_scan_starts_each_run_from_its_own_state():
    def remember(seen, x):
        seen.append(x)
        return seen, len(seen)

    assert await Dataset.range(2).scan([], remember).repeat(2).collect() == [1, 2, 1, 2]
    with pytest.raises(TypeError, match="new_state, output"):
        await Dataset.range(2).scan(0, operator.add).collect()


async def test_reduce_takes_either_kind_of_function():
    assert await Dataset.range(5000).reduce(0, operator.add) == sum(range(5000))
    assert await Dataset.range(5).reduce(0, add) == 10
    assert await Dataset.range(0).reduce("initial", add) == "initial"


async def test_unique_forgets_the_least_recently_seen():
    assert await Dataset.from_iterable("abacba").unique(max_size=2).collect() == list("abcba")
    with pytest.raises(TypeError, match="unhashable"):
        await Dataset.from_iterable([1, 2, []]).unique().collect()


async def test_a_cache_keeps_only_a_whole_and_faultless_pass():
    calls = []

    def flaky(x):
        calls.append(x)
        if len(calls) == 2:
            raise BadElement(x)
        return x

    cached = Dataset.range(3).map(flaky).cache()

    assert await cached.take(1).collect() == [0]
    assert await events_of(cached) == [Failed("0"), 1, 2]
    assert await cached.repeat(3).collect() == [0, 1, 2] * 3
    assert len(calls) == 1 + 3 + 3


async def test_progress_counts_on_standard_error(capsys):
    await Dataset.range(7).progress("counting").drain()

    assert "counting: 100%" in capsys.readouterr().err


async def test_a_failed_task_group_is_not_taken_for_the_end_of_the_run(virtual_clock):
    attempts = []

    async def child(x):
        attempts.append(x)
        await asyncio.sleep(1)
        if len(attempts) == 1:
            raise BadElement

    async def call(x):
        async with asyncio.TaskGroup() as group:
            group.create_task(child(x))
        async with asyncio.timeout(5):
            return await nap(x)

    assert await Dataset.from_iterable([1, 9, 2]).map(
        call, 1, retries=1
    ).ignore_errors().collect() == [1, 2]


@pytest.mark.parametrize("ordered", [True, False])
async def test_parallel_threads_go_on_while_the_loop_is_held_up(ordered):
    held_up, all_called = threading.Event(), threading.Barrier(2, timeout=30)

    def call(x):
        if x:
            assert held_up.wait(30)
        if x == 7:  # The last of the window, which is four for each call.
            all_called.wait()
        return x

    async with Dataset.range(8).map(call, 2, ordered, executor="thread").open() as stream:
        first = await anext(stream)
        for _ in range(20):  # What the first result has made room for is admitted.
            await asyncio.sleep(0)
        held_up.set()
        all_called.wait()

        assert sorted([first, *[x async for x in stream]]) == list(range(8))


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_function_in_threads_may_return_a_coroutine_at_any_time(ordered):
    def call(x):
        return asyncio.sleep(0, x) if x % 50 == 49 else x

    results = await Dataset.range(200).map(call, 4, ordered, executor="thread").collect()

    assert (results if ordered else sorted(results)) == list(range(200))
