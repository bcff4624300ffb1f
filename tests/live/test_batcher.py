import asyncio
import contextvars
import gc
import random
import threading
import time
import weakref
from dataclasses import dataclass

import anyio
import numpy as np
import pytest

from pipeline import AUTOTUNE, Batcher, Dataset, Overloaded, pad_and_stack


def doubled(batch):
    return batch * 2


def slow(seconds, seen=None):
    async def model(batch):
        if seen is not None:
            seen.append(batch.tolist())
        await asyncio.sleep(seconds)
        return batch * 2

    return model


def ask_all(batcher, requests):
    return asyncio.gather(*map(batcher, requests), return_exceptions=True)


@pytest.mark.parametrize("executor", ["thread", "inline", "auto"])
@pytest.mark.parametrize("parallelism", [None, 1, 3, AUTOTUNE])
async def test_each_caller_gets_its_own_answer(executor, parallelism):
    async with Batcher(doubled, 7, executor=executor, num_parallel_calls=parallelism) as batcher:
        assert await ask_all(batcher, range(500)) == list(range(0, 1000, 2))
    assert batcher.stats().batch_sizes == {3: 1, 7: 71}


async def test_a_lone_request_waits_for_the_timeout_and_a_full_batch_does_not(virtual_clock):
    async with Batcher(doubled, 4, timeout=10) as batcher:
        await ask_all(batcher, range(4))
        assert virtual_clock.now == 0
        await asyncio.sleep(3)
        assert await batcher(5) == 10
        assert virtual_clock.now == 13


async def test_the_timeout_runs_from_the_oldest_request(virtual_clock):
    async def later(seconds):
        await asyncio.sleep(seconds)
        await batcher(seconds)
        return virtual_clock.now

    async with Batcher(doubled, 100, timeout=10) as batcher:
        assert await asyncio.gather(*map(later, [0, 4, 9, 11, 20])) == [10, 10, 10, 21, 21]


async def test_batches_grow_while_the_function_is_busy(virtual_clock):
    seen = []
    async with Batcher(slow(10, seen), 100, timeout=0) as batcher, asyncio.TaskGroup() as group:
        for number in range(5):
            group.create_task(batcher(number))
            await asyncio.sleep(1)
    assert seen == [[0], [1, 2, 3, 4]]
    assert virtual_clock.now == 20


async def test_parallel_calls_overlap_up_to_their_number(virtual_clock):
    async with Batcher(slow(10), 2, num_parallel_calls=3) as batcher:
        await ask_all(batcher, range(14))
    assert virtual_clock.now == 30
    assert batcher.stats().busy_seconds == 70


async def test_autotune_adds_slots_for_a_function_that_waits(virtual_clock):
    async with Batcher(slow(1), 2, num_parallel_calls=AUTOTUNE, max_pending=4000) as batcher:
        await ask_all(batcher, range(4000))
    assert virtual_clock.now < 100  # One slot would take 2,000.


async def test_it_can_be_the_function_of_a_map():
    async with Batcher(doubled, 4) as batcher:
        assert await Dataset.range(8).map(batcher, 4).collect() == list(range(0, 16, 2))
    assert max(batcher.stats().batch_sizes) > 1


async def test_requests_and_results_may_be_structures():
    @dataclass
    class Answer:
        total: float
        word: str

    def model(batch):
        vectors, words = batch["pair"]
        return Answer(vectors.sum(axis=1), [word.upper() for word in words])

    async with Batcher(model, 2) as batcher:
        answers = await ask_all(batcher, [{"pair": ([1, 2], "a")}, {"pair": ([3, 4], "b")}])
    assert answers == [Answer(3, "A"), Answer(7, "B")]


async def async_list(requests):
    return requests


@pytest.mark.parametrize("collate", [list, async_list, lambda requests: async_list(requests)])
async def test_collate_may_be_any_function_and_none_is_a_request_and_a_result(collate):
    async with Batcher(lambda batch: async_list(batch), 3, collate=collate) as batcher:
        assert await ask_all(batcher, [None, (1, 2), "a"]) == [None, (1, 2), "a"]


async def test_pad_and_stack_takes_requests_of_any_length():
    async with Batcher(lambda batch: batch.tolist(), 2, collate=pad_and_stack) as batcher:
        assert await ask_all(batcher, [[1], [2, 3]]) == [[1, 0], [2, 3]]


async def test_large_requests_get_their_answers():
    async with Batcher(lambda batch: batch.sum(axis=1), 3) as batcher:
        requests = [np.full(200_000, number) for number in range(3)]
        assert await ask_all(batcher, requests) == [0, 200_000, 400_000]


@pytest.mark.parametrize("form", [np.asarray, list, iter])
async def test_an_answer_survives_a_function_that_reuses_its_output(form):
    out = np.zeros((2, 1))
    async with Batcher(lambda batch: form(np.add(batch, 0, out=out)), 2) as batcher:
        answers = await ask_all(batcher, [[0], [1], [2], [3]])
    assert np.array(answers).tolist() == [[0], [1], [2], [3]]


async def test_a_result_that_is_an_exception_goes_to_its_caller_alone():
    error = KeyError("no such user")
    async with Batcher(lambda batch: [1, error, StopIteration()], 3) as batcher:
        first, second, third = await ask_all(batcher, range(3))
    assert (first, second) == (1, error)
    assert isinstance(third, RuntimeError)
    assert isinstance(third.__cause__, StopIteration)


@pytest.mark.parametrize("executor", ["thread", "inline"])
async def test_a_call_that_raises_fails_its_batch_and_no_other(executor):
    def model(batch):
        return [10 // int(number) for number in batch]

    async with Batcher(model, 2, executor=executor) as batcher:
        answers = await ask_all(batcher, [1, 2, 0, 5, 5, 10])
    assert answers[:2] + answers[4:] == [10, 5, 2, 1]
    assert [type(answer) for answer in answers[2:4]] == [ZeroDivisionError] * 2
    (note,) = answers[2].__notes__
    assert f"Batcher(model), declared at {__file__}" in note
    assert (batcher.stats().answered, batcher.stats().failed) == (4, 2)


@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
async def test_a_call_cannot_end_or_cancel_its_callers(error):
    def model(batch):
        raise error

    async with Batcher(model, 1) as batcher:
        with pytest.raises(RuntimeError, match=error.__name__):
            await batcher(1)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1], "1 results for 2 requests"),
        (np.zeros(3), "3 results for 2 requests"),
        ({"a": [1, 2], "b": [1]}, r"the result\['b'\] has 1"),
        (None, "the result is a single NoneType"),
        ("ab", "the result is a single str"),
        ((1, 2), "a tuple is structure"),
    ],
)
async def test_a_result_of_the_wrong_length_fails_its_batch(result, message):
    results = iter([result, [7, 8]])
    async with Batcher(lambda batch: next(results), 2) as batcher:
        answers = await ask_all(batcher, range(4))
    assert answers[2:] == [7, 8]
    for answer in answers[:2]:
        with pytest.raises((TypeError, ValueError), match=message):
            raise answer


@pytest.mark.parametrize("position", range(5))
@pytest.mark.parametrize("odd", [[1, 2, 3], ["a", "b"], {"x": 1}, [1, [2]], None, [1, None]])
async def test_a_request_that_cannot_be_collated_fails_alone(odd, position):
    requests = [[number, 1] for number in range(4)]
    requests.insert(position, odd)
    async with Batcher(lambda batch: batch.sum(axis=1), 5) as batcher:
        answers = await ask_all(batcher, requests)
    assert "cannot stack" in str(answers.pop(position))
    assert answers == [1, 2, 3, 4]
    assert batcher.stats().batch_sizes == {4: 1}


async def test_a_good_request_is_answered_among_bad_ones():
    async with Batcher(lambda batch: batch @ np.ones(2), 5) as batcher:
        answers = await ask_all(batcher, [[1], [1], [1, 2, 3], [3, 4], [1, 2, 3, 4]])
    assert answers.pop(3) == 7
    assert all(isinstance(answer, ValueError) for answer in answers)


async def test_a_request_that_a_collate_function_refuses_fails_alone():
    async with Batcher(list, 4, collate=lambda texts: [int(text) for text in texts]) as batcher:
        answers = await ask_all(batcher, ["x", "1", "y", "2"])
    assert answers[1::2] == [1, 2]
    assert "'x'" in str(answers[0])
    assert "'y'" in str(answers[2])


async def test_overload_is_refused_at_once_and_passes(virtual_clock):
    async with Batcher(slow(10), 2, max_pending=3) as batcher:
        running = ask_all(batcher, range(2))
        await asyncio.sleep(1)
        waiting = ask_all(batcher, range(3))
        await asyncio.sleep(1)
        with pytest.raises(Overloaded, match="max_pending=3"):
            await batcher(9)
        assert virtual_clock.now == 2
        assert (batcher.stats().backlog, batcher.stats().refused) == (3, 1)
        assert await running + await waiting == [0, 2, 0, 2, 4]
        assert await batcher(9) == 18


async def test_a_request_cancelled_before_dispatch_is_dropped_and_frees_its_place(virtual_clock):
    seen = []
    async with Batcher(slow(1, seen), 8, timeout=10, max_pending=1) as batcher:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(batcher(1), 4)
        assert await batcher(2) == 4
    assert seen == [[2]]
    assert virtual_clock.now == 15
    assert batcher.stats().cancelled == 1


async def test_a_caller_who_leaves_during_the_call_disturbs_no_other(virtual_clock):
    async with Batcher(slow(10), 2) as batcher:
        staying = asyncio.create_task(batcher(1))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(batcher(2), 4)
        assert await staying == 2


async def test_a_normal_exit_drains_without_waiting_for_the_timeout(virtual_clock):
    async with Batcher(slow(10), 2, timeout=1000) as batcher:
        answers = ask_all(batcher, range(5))
    assert virtual_clock.now == 30
    assert await answers == [0, 2, 4, 6, 8]
    with pytest.raises(RuntimeError, match="closed"):
        await batcher(1)


async def test_an_exit_ends_when_the_last_request_has_just_been_cancelled(virtual_clock):
    async with Batcher(doubled, 2, timeout=1000) as batcher:
        task = asyncio.create_task(batcher(1))
        await asyncio.sleep(0)
        task.cancel()
    assert task.cancelled()
    assert batcher.stats().batch_sizes == {}


@pytest.mark.parametrize("how", ["error", "timeout", "anyio"])
async def test_any_other_exit_stops_the_call_and_tells_every_caller(virtual_clock, how):
    cleaned = []

    async def model(batch):
        try:
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(1)
            cleaned.append(virtual_clock.now)

    async def serve():
        nonlocal answers
        async with Batcher(model, 2) as batcher:
            answers = ask_all(batcher, range(3))
            await asyncio.sleep(2)
            if how == "error":
                raise TimeoutError

    async def serve_for_a_while():
        with anyio.fail_after(2.5 if how == "anyio" else None):
            await asyncio.wait_for(serve(), 2.5) if how == "timeout" else await serve()

    answers = None
    with pytest.raises(TimeoutError):
        await serve_for_a_while()
    assert cleaned == [3 if how == "error" else 3.5]
    assert ["closed before" in str(answer) for answer in await answers] == [True] * 3


async def test_a_call_that_will_not_stop_is_left_behind(virtual_clock):
    release, tasks = asyncio.Event(), []

    async def stubborn(batch):
        tasks.append(asyncio.current_task())
        try:
            await release.wait()
        finally:
            await release.wait()

    batcher = await Batcher(stubborn, 1).__aenter__()
    answers = ask_all(batcher, [1])
    await asyncio.sleep(1)
    with pytest.warns(RuntimeWarning, match="left behind"):
        await batcher.__aexit__(KeyError, KeyError(), None)
    assert virtual_clock.now == 6
    assert isinstance((await answers)[0], RuntimeError)
    release.set()
    await asyncio.wait(tasks)


async def test_callers_are_told_if_its_task_is_cancelled_from_outside(virtual_clock):
    async def model(batch):
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    async def serve():
        async with Batcher(model, 1) as batcher:
            answers.extend(await ask_all(batcher, range(3)))

    answers = []
    with pytest.raises(RuntimeError, match="cancelled from outside"):
        await serve()
    assert [type(answer) for answer in answers] == [RuntimeError] * 3


async def test_the_function_has_one_thread_of_its_own_and_the_context_of_the_opener():
    who = contextvars.ContextVar("who")
    threads = set(threading.enumerate())

    def model(batch):
        return [(threading.current_thread(), who.get())] * len(batch)

    who.set("opener")
    async with Batcher(model, 1) as batcher:
        who.set("caller")
        ((thread, name),) = {await batcher(number) for number in range(50)}
    assert name == "opener"
    assert thread not in threads
    assert not thread.is_alive()


async def test_the_loop_turns_between_batches_that_run_on_it():
    turns, seen = 0, []

    def model(batch):
        time.sleep(0.001)
        seen.append(turns)
        return batch

    async with Batcher(model, 1, executor="inline") as batcher:
        answers = ask_all(batcher, range(20))
        while not answers.done():
            turns += 1
            await asyncio.sleep(0)
    assert len(set(seen)) >= 10


async def test_nothing_of_a_request_is_kept_once_it_is_answered():
    class Request:
        pass

    gc.disable()
    try:
        async with Batcher(lambda batch: [1], 1, collate=list) as batcher:
            request = Request()
            alive = weakref.ref(request)
            await batcher(request)
            del request
            await asyncio.sleep(0.02)
            assert alive() is None
    finally:
        gc.enable()


async def test_it_can_be_opened_again_but_not_twice_at_once():
    batcher = Batcher(doubled, 1)
    assert batcher.stats().answered == 0
    with pytest.raises(RuntimeError, match="async with"):
        await batcher(1)
    for _ in range(2):
        async with batcher:
            assert await batcher(1) == 2
            with pytest.raises(RuntimeError, match="open already"):
                await batcher.__aenter__()


async def test_a_call_from_another_loop_is_refused():
    async with Batcher(doubled, 1) as batcher:
        with pytest.raises(RuntimeError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, batcher(1))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_func": 1},
        {"batch_size": 0},
        {"timeout": -1},
        {"timeout": None},
        {"max_pending": 0},
        {"num_parallel_calls": 0},
        {"collate": "list"},
        {"executor": "fibre"},
    ],
)
def test_a_bad_argument_fails_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Batcher(**{"batch_func": doubled, "batch_size": 2} | options)


@pytest.mark.parametrize("seed", range(20))
async def test_every_caller_is_accounted_for_under_random_load(virtual_clock, seed):
    rng = random.Random(seed)
    size, slots = rng.randint(1, 8), rng.randint(1, 3)
    running = most = 0

    async def model(batch):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await asyncio.sleep(rng.randint(0, 4))
        running -= 1
        return [KeyError(number) if number % 7 == 0 else -number for number in batch.tolist()]

    async def caller(number):
        await asyncio.sleep(rng.randint(0, 40))
        try:
            assert await asyncio.wait_for(batcher(number), rng.randint(1, 12)) == -number
        except (KeyError, Overloaded, TimeoutError) as error:
            return error.args[0] == number if type(error) is KeyError else type(error)
        return "answered"

    async with Batcher(model, size, 2, max_pending=10, num_parallel_calls=slots) as batcher:
        outcomes = await asyncio.gather(*map(caller, range(200)))
    stats = batcher.stats()
    counts = [outcomes.count(kind) for kind in ("answered", True, Overloaded, TimeoutError)]
    assert counts == [stats.answered, stats.failed, stats.refused, stats.cancelled]
    assert sum(counts) == 200
    assert most <= slots
    assert max(stats.batch_sizes) <= size
