"""The `Batcher`'s `cost` and `call_timeout`."""

import asyncio
import random
import threading
from datetime import timedelta

import pytest

from pipeline import Batcher
from tests.live.test_batcher import ask_all


def recording(batches, seconds=0):
    async def echo(requests):
        batches.append(requests)
        await asyncio.sleep(seconds)
        return requests

    return echo


async def length(text):
    return len(text)


@pytest.mark.parametrize("cost", [len, length])
@pytest.mark.parametrize("seed", range(3))
async def test_a_batch_is_the_oldest_requests_that_fit_the_budget(virtual_clock, seed, cost):
    texts = ["x" * size for size in random.Random(seed).choices([0, 1, 3, 6, 10, 25], k=200)]
    expected, batches = [[]], []
    for text in texts:
        if expected[-1] and sum(map(len, expected[-1])) + len(text) > 10:
            expected.append([])
        expected[-1].append(text)

    async with Batcher(recording(batches), 10, collate=list, cost=cost) as batcher:
        assert await ask_all(batcher, texts) == texts

    assert batches == expected


@pytest.mark.parametrize(("costs", "seconds"), [([4, 5], 60), ([4, 6], 0), ([99], 0)])
async def test_a_batch_waits_only_while_its_budget_has_room(virtual_clock, costs, seconds):
    async with Batcher(recording([]), 10, timedelta(minutes=1), collate=list, cost=abs) as batcher:
        assert await ask_all(batcher, costs) == costs
        assert virtual_clock.now == seconds


async def test_a_cancelled_request_gives_its_cost_back(virtual_clock):
    async with Batcher(recording([]), 10, 60, collate=list, cost=abs) as batcher:
        stays, leaves = (asyncio.create_task(batcher(cost)) for cost in (1, 8))
        await asyncio.sleep(1)
        leaves.cancel()
        await asyncio.sleep(1)
        assert (await batcher(2), await stays, virtual_clock.now) == (2, 1, 60)


async def test_a_request_with_no_proper_cost_fails_alone():
    async with Batcher(recording([]), 10, collate=list, cost=lambda x: x["n"]) as batcher:
        requests = [{"n": 1}, {}, {"n": -1}, {"n": float("nan")}, {"n": "1"}, {"n": 0.5}]
        answers = await ask_all(batcher, requests)
    assert list(map(type, answers)) == [dict, KeyError, ValueError, ValueError, TypeError, dict]


async def test_a_call_that_takes_too_long_is_cancelled_and_fails_only_its_batch(virtual_clock):
    ended = []

    async def nap(requests):
        try:
            return await asyncio.sleep(max(requests), requests)
        finally:
            ended.append(virtual_clock.now)

    async with Batcher(nap, 2, collate=list, call_timeout=timedelta(seconds=5)) as batcher:
        first, second, *others = await ask_all(batcher, [1, 99, 4, 4, 3, 3])

    assert type(first) is type(second) is TimeoutError
    assert "call_timeout=5" in str(first)
    assert (others, ended) == ([4, 4, 3, 3], [5, 9, 12])
    assert (batcher.stats().failed, batcher.stats().answered) == (2, 4)


async def test_the_functions_own_timeout_is_raised_as_it_is():
    def fail(requests):
        raise TimeoutError("of the database")

    async with Batcher(fail, 1, call_timeout=60) as batcher:
        with pytest.raises(TimeoutError, match="database"):
            await batcher(1)


class Hanging:
    """Blocks its thread on the request "hang", until it is let go."""

    def __init__(self):
        self.let_go = threading.Event()
        self.seen = []
        self.thread = None

    def __call__(self, requests):
        self.seen += requests
        if requests == ["hang"]:
            self.thread = threading.current_thread()
            self.let_go.wait(60)
        return requests


@pytest.fixture
def model(monkeypatch):
    """Virtual time waits for busy threads, so the one that hangs is hidden from it."""
    model, threads = Hanging(), threading.enumerate

    def visible():
        return [each for each in threads() if each is not model.thread or model.let_go.is_set()]

    monkeypatch.setattr(threading, "enumerate", visible)
    yield model
    model.let_go.set()
    model.thread.join()


async def test_no_caller_hangs_with_a_thread_and_no_call_overlaps_it(virtual_clock, model):
    async with Batcher(model, 1, 0, collate=list, call_timeout=5) as batcher:
        with pytest.raises(TimeoutError, match="took longer"):
            await batcher("hang")
        await asyncio.sleep(2)
        answers = await ask_all(batcher, "abc")
        assert [type(answer) for answer in answers] == [TimeoutError] * 3
        assert "cannot be stopped" in str(answers[0])
        assert (virtual_clock.now, model.seen) == (12, ["hang"])

        model.let_go.set()
        assert await batcher("d") == "d"


async def test_the_other_slots_serve_while_one_thread_hangs(virtual_clock, model):
    async with Batcher(model, 1, 0, collate=list, call_timeout=5, num_parallel_calls=2) as batcher:
        with pytest.raises(TimeoutError):
            await batcher("hang")
        assert await ask_all(batcher, "abcdef") == list("abcdef")
        assert virtual_clock.now == 5
        model.let_go.set()


async def test_closing_leaves_a_hanging_thread_behind(virtual_clock, model):
    with pytest.warns(RuntimeWarning, match="left behind"):
        async with Batcher(model, 1, 0, collate=list, call_timeout=5) as batcher:
            answers = ask_all(batcher, ["hang", "a"])
    assert list(map(type, await answers)) == [TimeoutError] * 2


@pytest.mark.parametrize("options", [{"call_timeout": 0}, {"call_timeout": "1"}, {"cost": 1}])
def test_a_bad_option_fails_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Batcher(len, 8, **options)
