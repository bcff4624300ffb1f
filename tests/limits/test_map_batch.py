"""`map_batch` gives what `map` would, with one call for many elements."""

import asyncio
import random
from datetime import timedelta

import numpy as np
import pytest

from pipeline import AUTOTUNE, Dataset, RateLimit
from tests.limits.helpers import DeadLetters, now, read, refusal

pytestmark = pytest.mark.usefixtures("virtual_clock")


class Api:
    """Negates numbers, and refuses a whole batch for one bad number."""

    __name__ = "api"

    def __init__(self, bad=(), errors=(), seconds=0):
        self.bad, self.errors, self.seconds = set(bad), list(errors), seconds
        self.batches, self.times = [], []

    async def __call__(self, batch):
        self.batches.append(list(batch))
        self.times.append(now())
        await asyncio.sleep(self.seconds)
        if self.errors:
            raise self.errors.pop(0)
        if bad := self.bad.intersection(batch):
            raise ValueError(f"bad {min(bad)}")
        return [-x for x in batch]


@pytest.mark.parametrize("seed", range(25))
async def test_it_equals_a_map_whatever_fails_and_wherever(seed):
    rng = random.Random(seed)
    broken, bad, marked = (set(rng.sample(range(60), rng.randint(0, 9))) for _ in range(3))
    answered = []

    def check(x):
        if x in broken:
            raise KeyError(x)
        return x

    def negate(batch):
        if found := bad.intersection(batch):
            raise ValueError(f"bad {min(found)}")
        answered.extend(batch)
        return [OSError(f"marked {x}") if x in marked else -x for x in batch]

    async def later(batch):
        await asyncio.sleep(rng.random())
        return negate(batch)

    def outcome(x):
        if x in broken or x in bad:
            return str(x) if x in broken else f"bad {x}"
        return f"marked {x}" if x in marked else -x

    dataset = Dataset.range(60).map(check)
    dataset = dataset.map_batch(
        rng.choice([negate, later]),
        rng.choice([1, 2, 7, 100]),
        split_on=ValueError,
        num_parallel_calls=rng.choice([None, 3, AUTOTUNE]),
        key=rng.choice([None, lambda x: x // 5]),
        limit=rng.choice([None, RateLimit(2), RateLimit(90).by(int)]),
        retries=rng.choice([0, 1]),
        wait=rng.choice([None, 0, 5]),
    )
    assert dataset.cardinality() == 60
    assert await read(dataset) == list(map(outcome, range(60)))
    assert sorted(answered) == sorted(set(range(60)) - broken - bad)


async def test_a_refused_batch_is_halved_and_not_sent_again_whole():
    api, dead = Api(bad=[5]), DeadLetters()
    dataset = Dataset.range(8).map_batch(api, 8, split_on=ValueError, retries=1, on_error=dead)
    assert (await dataset.collect(), dead) == ([0, -1, -2, -3, -4, -6, -7], [5])
    assert [len(batch) for batch in api.batches] == [8, 4, 4, 2, 1, 1, 1, 2]


async def test_any_other_error_fails_each_element_of_the_batch():
    api, dead = Api(errors=[OSError()]), DeadLetters()
    dataset = Dataset.range(5).map_batch(api, 3, split_on=ValueError, on_error=dead)
    async with dataset.open() as stream:
        assert [x async for x in stream] == [-3, -4]
    assert (dead, len(api.batches), stream.stats().stages[-1].errors) == ([0, 1, 2], 2, 3)


@pytest.mark.parametrize(
    ("error", "retry_on"),
    [
        (refusal(429, retry_after="3"), Exception),
        (refusal(500), lambda error: error.response.status_code == 500),
    ],
)
async def test_an_error_that_may_pass_is_retried_before_any_halving(error, retry_on):
    api = Api(errors=[error])
    await (
        Dataset.range(4)
        .map_batch(api, 4, split_on=type(error), retries=1, retry_on=retry_on)
        .drain()
    )
    assert api.batches == [[0, 1, 2, 3]] * 2


async def test_split_on_may_be_a_predicate():
    async def too_large(error):
        return error.response.status_code == 413

    api = Api(errors=[refusal(413), refusal(500)])
    assert await read(Dataset.range(4).map_batch(api, 4, split_on=too_large)) == [
        *["500"] * 2,
        *[-2, -3],
    ]


async def test_each_attempt_gets_a_list_of_its_own():
    def pop_all(batch):
        results = [batch.pop(0) for _ in batch[:]]
        return [1 // (len(attempts.append(0) or attempts) > 1) * x for x in results]

    attempts = []
    assert await Dataset.range(3).map_batch(pop_all, 3, retries=1).collect() == [0, 1, 2]


async def test_a_failure_upstream_does_not_cut_a_batch_short():
    api = Api()
    dataset = Dataset.from_iterable("01x23").map(int).map_batch(api, 5).ignore_errors()
    assert (await dataset.collect(), api.batches) == ([0, -1, -2, -3], [[0, 1, 2, 3]])


async def test_wait_closes_a_batch_that_long_after_its_first_element():
    async def trickle(x):
        return await asyncio.sleep(4, x)

    api = Api()
    numbers = Dataset.range(5).map(trickle)
    await numbers.map_batch(api, 100, wait=timedelta(seconds=9)).drain()
    assert (api.batches, api.times) == ([[0, 1, 2], [3, 4]], [13, 20])


async def test_a_call_costs_one_request_and_the_sum_of_its_elements():
    api = Api()
    limits = [RateLimit(3), RateLimit(12, per=10).by(lambda x: 2)]
    await Dataset.range(10).map_batch(api, 2, limit=limits).drain()
    assert api.times == [0, 0, 0, 10, 10]


async def test_a_batch_that_no_limit_would_allow_is_halved_before_it_is_sent():
    api, dead = Api(), DeadLetters()
    costs = Dataset.from_iterable([4, 5, 11, 6, 3])
    await costs.map_batch(api, 5, limit=RateLimit(10).by(int), on_error=dead).drain()
    assert (api.batches, api.times, dead) == ([[4, 5], [6, 3]], [0, 1], [11])


async def test_a_batch_waits_only_for_those_with_which_it_shares_a_key():
    api, keys = Api(seconds=10), "ab" "cd" "bc" "ef" "ca"  # fmt: skip
    await Dataset.range(10).map_batch(api, 2, num_parallel_calls=5, key=keys.__getitem__).drain()
    starts = {batch[0]: time for batch, time in zip(api.batches, api.times, strict=True)}
    assert starts == {0: 0, 2: 0, 4: 10, 6: 0, 8: 20}


async def test_arrays_go_in_and_rows_come_out_though_the_function_reuses_its_array():
    out = np.zeros(2)

    def model(batch):
        out[:] = batch["x"] * 2
        return {"y": out, "id": batch["x"].tolist()}

    rows = Dataset.range(4).map(lambda x: {"x": x}).map_batch(model, 2, collate=None)
    assert await rows.collect() == [{"y": 2.0 * x, "id": x} for x in range(4)]


async def test_rows_survive_a_function_that_reuses_its_tensor():
    torch = pytest.importorskip("torch")
    out = torch.zeros(2, 1, dtype=torch.bfloat16)  # numpy has no such type, so it stays a tensor.

    rows = Dataset.range(4).map_batch(lambda batch: out.copy_(torch.tensor(batch)[:, None]), 2)
    assert [row.tolist() for row in await rows.collect()] == [[0], [1], [2], [3]]


@pytest.mark.parametrize("library", ["numpy", "torch"])
async def test_views_inside_results_survive_a_function_that_reuses_their_array(library):
    out = pytest.importorskip(library).zeros((2, 1))

    def model(batch):
        out[0], out[1] = batch
        return [{"y": row} for row in out]

    rows = await Dataset.range(4).map_batch(model, 2).collect()
    assert [row["y"].tolist() for row in rows] == [[0], [1], [2], [3]]


async def test_results_may_be_yielded():
    dataset = Dataset.range(3).map_batch(lambda batch: (-x for x in batch), 2)
    assert await dataset.collect() == [0, -1, -2]


@pytest.mark.parametrize(
    ("result", "message"),
    [([1], "returned 1 results for 2 elements"), (None, "result of batch_func"), ("ab", "single")],
)
async def test_results_that_do_not_match_the_elements_fail_them_all(result, message):
    errors = await read(Dataset.range(2).map_batch(lambda batch: result, 2))
    assert [message in error for error in errors] == [True, True]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch_size": 0}, ValueError),
        ({"wait": -1}, ValueError),
        ({"collate": 3}, TypeError),
        ({"split_on": 400}, TypeError),
    ],
)
async def test_bad_arguments_fail_at_once(options, error):
    with pytest.raises(error, match=next(iter(options))):
        Dataset.range(1).map_batch(list, **{"batch_size": 2} | options)
