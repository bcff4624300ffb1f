"""`RateLimit` by itself, and shared by stages, pipelines, tasks and loops."""

import asyncio
import copy
import pickle
import random
import threading
import time
import tracemalloc
from datetime import timedelta

import pytest

from pipeline import AUTOTUNE, Dataset, RateLimit
from tests.limits.helpers import now

pytestmark = pytest.mark.usefixtures("virtual_clock")


async def take(limit, cost=1):
    await limit.acquire(cost)
    return now()


async def stamp(_):
    return now()


async def begun(*coroutines):
    tasks = list(map(asyncio.create_task, coroutines))
    await asyncio.sleep(0)
    return tasks


def busiest(events, per):
    """The most cost in any `per` seconds, of `(time, cost)` events."""
    return max(sum(c for t, c in events if start <= t < start + per - 1e-5) for start, _ in events)


async def test_it_allows_the_count_in_any_period_and_no_less():
    limit = RateLimit(3, per=timedelta(seconds=10))
    assert await take(limit) == 0
    await asyncio.sleep(4)
    assert [await take(limit) for _ in range(6)] == [4, 4, 10, 14, 14, 20]


async def test_small_costs_do_not_overtake_a_large_one():
    limit = RateLimit(10)
    assert await asyncio.gather(*[take(limit, c) for c in (4, 10, 1, 0, 9.0)]) == [0, 1, 2, 2, 2]


async def test_fractions_add_up_to_the_count():
    limit = RateLimit(0.3)
    assert [await take(limit, 0.1) for _ in range(4)] == [0, 0, 0, 1]


async def test_those_behind_a_cancelled_waiter_move_up():
    limit = RateLimit(10)
    await limit.acquire(5)
    large, small = await begun(take(limit, 10), take(limit, 5))
    await asyncio.sleep(0.25)
    large.cancel()
    assert await small == 0.25


async def test_one_that_is_cancelled_as_its_turn_comes_takes_nothing():
    limit = RateLimit(2)

    async def cancel_the_next():
        await limit.acquire()
        second.cancel()  # It has been granted its permit too, and has yet to wake.

    await limit.acquire(2)
    _, second, third = await begun(cancel_the_next(), take(limit), take(limit))
    assert await third == 1
    assert second.cancelled()


async def test_a_pause_holds_all_back_and_is_never_shortened():
    limit = RateLimit(1)
    await limit.acquire()
    waiting = await begun(take(limit), take(limit))
    limit.by(len).pause(timedelta(seconds=30))
    limit.pause(5)
    assert await asyncio.gather(*waiting) == [30, 31]


async def test_a_pause_also_holds_back_one_that_has_yet_to_wake():
    limit = RateLimit(2)

    async def pause():
        await limit.acquire()
        limit.pause(7)

    await limit.acquire(2)
    _, second = await begun(pause(), take(limit))
    assert await second == 8


async def test_a_function_can_pause_it_from_its_thread():
    limit = RateLimit(100)
    pausing = Dataset.range(3).map(lambda _: limit.pause(5), limit=limit)
    assert await pausing.map(stamp).collect() == [0, 5, 10]


@pytest.mark.parametrize("calls", [None, 1, 8, AUTOTUNE])
@pytest.mark.parametrize("operator", ["map", "filter", "random_map"])
async def test_every_operator_obeys_it(operator, calls):
    times = []

    async def call(x, rng=None):
        times.append(now())
        return True

    apply = getattr(Dataset.range(7), operator)
    assert len(await apply(call, num_parallel_calls=calls, limit=RateLimit(3)).collect()) == 7
    assert times == [0, 0, 0, 1, 1, 1, 2]


async def test_a_call_counts_until_its_end_but_not_for_much_longer():
    async def call(seconds):
        return await asyncio.sleep(seconds, now())

    calls = Dataset.from_iterable([0.5, 30, 500, 0]).map(call, 4, limit=RateLimit(1, per=100))
    assert await calls.collect() == [0, 100.5, 202.5, 304.5]


async def test_the_wait_is_outside_the_timeout_and_each_retry_waits_too():
    times = []

    async def call(x):
        times.append(now())
        return 1 / (len(times) % 2 == 0)

    await Dataset.range(2).map(call, timeout=1, retries=1, limit=RateLimit(1, per=60)).drain()
    assert times == [0, 60, 120, 180]


async def test_several_limits_are_taken_at_one_moment():
    requests, tokens = RateLimit(2), RateLimit(100)
    tokens.pause(10)
    calls = Dataset.range(4).map(stamp, 4, limit=[requests, tokens.by(lambda _: 5)])
    assert await calls.collect() == [10, 10, 11, 11]


async def test_one_limit_may_be_named_twice():
    limit = RateLimit(6)
    calls = Dataset.from_iterable([2, 2, 2, 6]).map(stamp, limit=(limit, limit.by(int)))
    assert await calls.take(3).collect() == [0, 0, 1]
    with pytest.raises(ValueError, match=r"cost of 7 is more than RateLimit\(6, per=1\)"):
        await calls.drain()


async def test_stages_and_tasks_take_turns_however_many_calls_each_has():
    limit, order = RateLimit(1), []

    def calls(name, count):
        return Dataset.range(40).map(lambda _: order.append(name), count, limit=limit).drain()

    async def task():
        await limit.acquire()
        order.append("task")

    await asyncio.gather(calls("wide", 32), calls("narrow", 2), *[task() for _ in range(40)])
    assert [order[3:33].count(name) for name in ("wide", "narrow", "task")] == [10, 10, 10]


async def test_a_stage_that_waits_for_its_own_limit_does_not_hold_up_a_shared_one():
    shared, own = RateLimit(1), RateLimit(1)
    own.pause(50)
    slow, quick = await asyncio.gather(
        Dataset.range(1).map(stamp, limit=[shared, own]).collect(),
        Dataset.range(60).map(stamp, 4, limit=shared).collect(),
    )
    assert slow == [50]
    assert quick[:49] == list(range(49))
    assert quick[-1] <= 61


async def test_one_that_needs_two_busy_limits_is_not_starved():
    first, second = RateLimit(1), RateLimit(1)

    async def later(dataset, seconds):
        await asyncio.sleep(seconds)
        return await dataset.collect()

    [both], *_ = await asyncio.gather(
        later(Dataset.range(1).map(stamp, limit=[first, second]), 0.75),
        later(Dataset.range(30).map(stamp, 4, limit=first), 0),
        later(Dataset.range(30).map(stamp, 4, limit=second), 0.5),
    )
    assert both < 4


async def test_a_stream_that_is_closed_leaves_its_turns_to_others():
    limit = RateLimit(1, per=10)
    async with Dataset.counter().map(stamp, 16, limit=limit).open() as stream:
        await anext(stream)
        await asyncio.sleep(1)
    assert await take(limit) == 10


@pytest.mark.parametrize("seed", range(15))
async def test_no_mixture_of_users_exceeds_a_limit_or_hangs(seed):
    rng = random.Random(seed)
    terms = [(rng.randint(5, 12), rng.choice([0.5, 1, 3])) for _ in range(3)]
    limits, used = [RateLimit(*each) for each in terms], [[], [], []]

    async def pipeline(chosen):
        async def call(cost):
            for index in chosen:
                used[index].append((now(), cost))
            await asyncio.sleep(rng.random())

        costs = Dataset.from_iterable([rng.randint(0, 5) for _ in range(20)])
        limit = [limits[index].by(int) for index in chosen]
        async with costs.map(call, rng.choice([None, 3, 9]), limit=limit).open() as stream:
            async for _ in stream:
                if rng.random() < 0.1:
                    await stream.snapshot()

    async def task(index, cost):
        await asyncio.sleep(20 * rng.random())
        if rng.random() < 0.1:
            limits[index].pause(rng.random())
        try:
            async with asyncio.timeout(3 * rng.random()):
                await limits[index].acquire(cost)
        except TimeoutError:
            return
        used[index].append((now(), cost))

    pipelines = [pipeline(rng.sample(range(3), rng.randint(1, 3))) for _ in range(4)]
    await asyncio.gather(*pipelines, *[task(i % 3, rng.randint(1, 5)) for i in range(30)])
    for (count, per), events in zip(terms, used, strict=True):
        assert busiest(events, per) <= count


class TestCosts:
    @pytest.mark.parametrize("calls", [None, 3])
    async def test_a_cost_is_found_once_and_charged_for_each_attempt(self, calls):
        priced, times = [], []

        async def price(name, size):
            priced.append(name)
            return size

        async def call(name, size):
            times.append(now())
            return 1 / (len(times) > 1)

        pairs = Dataset.from_tensors(("a", 6))
        await pairs.map(call, calls, retries=1, limit=RateLimit(10).by(price)).drain()
        assert (priced, times) == (["a"], [0, 1])

    async def test_a_sync_cost_function_stays_off_the_loop(self):
        threads = set()
        limit = RateLimit(10).by(lambda x: threads.add(threading.current_thread()) or x)
        await Dataset.range(5).random_map(lambda x, rng: x, limit=limit).drain()
        await Dataset.range(5).map(stamp, 2, limit=limit).drain()
        assert threads
        assert threading.current_thread() not in threads

    @pytest.mark.parametrize("cost", [11, -1, float("nan"), float("inf"), None, "3"])
    async def test_a_bad_cost_fails_its_element_alone(self, cost):
        dead = []
        costs = Dataset.from_iterable([1, cost, 10])
        limit = RateLimit(10).by(lambda x: x)
        calls = costs.map(stamp, limit=limit, retries=3, on_error=lambda *args: dead.append(args))
        assert await calls.collect() == [0, 1]
        [(error, element)] = dead
        assert element is cost
        assert "RateLimit(10, per=1)" in str(error)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: RateLimit(0), ValueError, "more than 0"),
        (lambda: RateLimit("9"), TypeError, "count must be a number"),
        (lambda: RateLimit(1, per=0), ValueError, "per must be more"),
        (lambda: RateLimit(1).pause(-1), ValueError, "not negative"),
        (lambda: RateLimit(1).by(3), TypeError, "cost_func must be a function"),
        (lambda: Dataset.range(1).map(int, limit=5), TypeError, "must be a RateLimit"),
        (lambda: Dataset.range(1).map(int, limit=RateLimit(0.5)), ValueError, "ever allows"),
        (lambda: Dataset.range(1).map(int, backoff=2), TypeError, "backoff must be a function"),
        (lambda: Dataset.range(1).map(int, on_error=[]), TypeError, "on_error must be a func"),
    ],
)
async def test_bad_arguments_fail_at_once(make, error, message):
    with pytest.raises(error, match=message):
        make()


async def test_a_cost_that_could_never_be_acquired_is_refused():
    with pytest.raises(ValueError, match="ever allows"):
        await RateLimit(10).acquire(11)


async def test_a_copy_shares_the_limit_and_a_pickle_is_refused():
    limit = RateLimit(1)
    dataset = Dataset.range(1).map(stamp, limit=limit)
    assert await copy.deepcopy(dataset).collect() == [0]
    assert await take(copy.deepcopy(limit)) == 1
    for each in (limit, dataset):
        with pytest.raises(TypeError, match="as many calls again"):
            pickle.dumps(each)


async def test_explain_names_it_and_stats_blames_the_stage_that_waits():
    dataset = Dataset.range(9).map(stamp, limit=RateLimit(2, per=60).by(bool)).map(str)
    assert "RateLimit(2, per=60).by(bool)" in dataset.explain()
    async with dataset.open() as stream:
        assert len([x async for x in stream]) == 9
    assert stream.stats().bottleneck.name == "map(stamp)"


async def test_a_large_quota_takes_little_memory(virtual_clock):
    limit = RateLimit(10**9, per=timedelta(days=1))
    tracemalloc.start()
    try:
        for _ in range(3000):
            virtual_clock.now += 0.1
            await limit.acquire()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 30_000


class TestAcrossLoops:
    @pytest.fixture
    def virtual_clock(self):
        """Loops share only the real one. A loaded machine can only make these tests slower."""

    async def test_blocking_use_in_threads_and_tasks_share_it(self):
        limit, start = RateLimit(5, per=0.05), time.monotonic()
        numbers = Dataset.range(10).map(abs, 3, limit=limit)
        results = await asyncio.gather(
            asyncio.to_thread(list, numbers),
            asyncio.to_thread(list, numbers),
            numbers.collect(),
            *[limit.acquire() for _ in range(10)],
        )
        assert results[:3] == [list(range(10))] * 3
        assert time.monotonic() - start > 7 * 0.05 - 0.002

    @pytest.mark.parametrize("closed", [False, True])
    def test_a_waiter_whose_loop_does_not_run_holds_up_nobody(self, closed):
        limit, loop = RateLimit(1, per=0.02), asyncio.new_event_loop()
        limit.pause(0.1)
        task = loop.create_task(limit.acquire())
        task._log_destroy_pending = False
        loop.run_until_complete(asyncio.sleep(0))
        if closed:
            loop.close()
        start = time.monotonic()
        assert list(Dataset.range(3).map(abs, limit=limit)) == [0, 1, 2]
        if not closed:  # Its permit has lapsed, so it needs another.
            loop.run_until_complete(task)
            loop.close()
            assert time.monotonic() - start > 3 * 0.02


@pytest.mark.parametrize(("seconds", "next_start"), [(0.07, 1.06), (0.5, 1.02)])
async def test_a_call_that_may_have_arrived_late_counts_for_longer(seconds, next_start):
    async def call(duration):
        start = now()
        await asyncio.sleep(duration)
        return start

    starts = (
        await Dataset.from_iterable([seconds, 0.01, 0, 0])
        .map(call, 4, limit=RateLimit(2))
        .collect()
    )

    # Calls that begin at one moment are counted together.
    assert starts == pytest.approx([0, 0, next_start, next_start])
