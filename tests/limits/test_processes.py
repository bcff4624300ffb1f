"""Calls in other processes keep to the limits of this one. A loaded machine only slows these."""

import os
import time

import pytest

from pipeline import Dataset, RateLimit
from tests.limits.helpers import DeadLetters, refusal

pytest.importorskip("loky")


async def test_limits_retries_and_dead_letters_stay_in_this_process(tmp_path):
    def call(x):
        if x == 3 and not (tmp_path / "refused").exists():
            (tmp_path / "refused").touch()
            raise refusal(retry_after="0.4")
        return time.monotonic(), os.getpid(), 1 / (x != 5)

    class Witness(DeadLetters):
        def __call__(self, error, element):
            self.append((element, type(error), os.getpid()))

    dead, limit = Witness(), RateLimit(2, per=0.1)
    dataset = Dataset.range(8).map(
        call, 2, executor="process", limit=limit.by(bool), retries=1, on_error=dead
    )
    start = time.monotonic()
    results = await dataset.collect()
    assert dead == [(5, ZeroDivisionError, os.getpid())]
    assert len(results) == 7
    assert os.getpid() not in {pid for _, pid, _ in results}
    refused_at = (tmp_path / "refused").stat().st_mtime - (time.time() - time.monotonic())
    assert results[3][0] - refused_at > 0.35
    assert results[-1][0] - start > 0.5


async def test_batches_are_halved_and_filters_judge():
    def invert(batch):
        return [refusal(400) if x == 4 else 12 // x for x in batch]

    dead, options = DeadLetters(), {"executor": "process", "timeout": 60}
    dataset = Dataset.range(7).map_batch(
        invert, 4, split_on=ZeroDivisionError, on_error=dead, **options
    )
    dataset = dataset.filter(lambda x: x != 6, limit=RateLimit(1000), **options)
    assert (await dataset.collect(), dead) == ([12, 4, 2, 2], [0, 4])


async def test_on_error_and_backoff_work_without_a_limit():
    dead = DeadLetters()
    dataset = Dataset.range(3).map(
        lambda x: 2 // x, executor="process", retries=1, backoff=lambda *_: 0, on_error=dead
    )
    assert (await dataset.collect(), dead) == ([2, 1], [0])
