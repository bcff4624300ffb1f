"""A trace shows what each worker process did, on the consumer's clock."""

import os
import time

from pipeline import Dataset, RateLimit
from tests.traces import Trace


def pid_after_a_while(_):
    time.sleep(0.005)
    return os.getpid()


async def traced(dataset, path):
    async with dataset.open(trace=path) as stream:
        await stream.snapshot()
        elements = [element async for element in stream]
        await stream.snapshot()
    return elements, Trace(path)


async def test_each_call_stands_in_its_worker(executor, tmp_path):
    dataset = Dataset.range(20).map(pid_after_a_while, 2, executor=executor, name="plain")
    limited = Dataset.range(3).map(
        pid_after_a_while, executor=executor, name="limited", limit=RateLimit(99, 1), timeout=60
    )

    pids, trace = await traced(dataset.concatenate(limited), tmp_path / "trace.json")

    calls = trace.named("plain") + trace.named("limited")
    assert sorted(span.pid for span in calls) == sorted(pids)
    assert trace.processes == {os.getpid(): "pipeline"} | dict.fromkeys(pids, "worker")
    first, last = trace.named("checkpoint")
    assert all(first.end < span.start < span.end < last.start for span in calls)


async def test_the_stages_of_inner_datasets_stand_in_their_workers(executor, tmp_path):
    def inner(_):
        return Dataset.range(2).map(pid_after_a_while, name="inner")

    dataset = Dataset.range(12).interleave(inner, 2, num_parallel_calls=2, executor=executor)

    pids, trace = await traced(dataset, tmp_path / "trace.json")

    assert sorted(span.pid for span in trace.named("inner")) == sorted(pids)
    assert trace.tracks_of("inner") <= {"inner", "inner #2"}


async def test_checkpoints_cost_an_inner_dataset_none_of_its_spans(workers, tmp_path):
    def inner(_):
        return Dataset.range(60).map(pid_after_a_while, name="inner")

    dataset = Dataset.range(1).parallel_interleave(inner, 1, executor=workers)
    async with dataset.open(trace=tmp_path / "trace.json") as stream:
        snapshots = [await stream.snapshot() async for _ in stream]

    assert len(Trace(tmp_path / "trace.json").named("inner")) == len(snapshots) == 60
