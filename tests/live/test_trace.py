"""`open(trace=)` shows what ran where and what waited, in a file that is always complete."""

import asyncio
import contextlib
import gc
import itertools
import os
import signal
import threading
import time
import weakref

import pytest

from ops.runtime import trace_file, tracer
from pipeline import Dataset, RateLimit
from tests.catalogue import every_operator, expected, same
from tests.processes import output_of, posix, started
from tests.traces import Trace, most_at_once


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


@pytest.fixture
def every_wait(monkeypatch):
    """A trace is in real time, of which a wait on the virtual clock takes next to none."""
    monkeypatch.setattr(tracer, "SHORTEST_WAIT", 0)


async def traced(dataset, path, **options):
    before = set(threading.enumerate())
    async with dataset.open(trace=path, **options) as stream:
        elements = [element async for element in stream]
    assert "aiodataset-trace" not in {each.name for each in set(threading.enumerate()) - before}
    return elements, Trace(path)


async def nap(x):
    await asyncio.sleep(1 + x * 7 % 5)
    return x


def doze(x):
    time.sleep(0.001)
    return x


@every_operator(lambda operator: not operator.timed)
async def test_tracing_changes_no_result(operator, path, virtual_clock):
    elements, trace = await traced(operator.apply(Dataset.range(40)), path)

    assert same(operator, elements, await expected(operator, 40))
    assert trace.marks == []


@pytest.mark.parametrize("options", [{}, {"timeout": 99}, {"key": abs}])
@pytest.mark.parametrize("parallelism", [1, 5])
async def test_calls_at_once_have_a_track_each(parallelism, options, path, virtual_clock):
    dataset = Dataset.range(30).map(nap, num_parallel_calls=parallelism, **options)

    _, trace = await traced(dataset, path)

    assert trace.calls("map(nap)") == 30
    assert most_at_once(trace.named("map(nap)")) == parallelism
    more = {f"map(nap) #{number}" for number in range(2, parallelism + 1)}
    assert trace.tracks_of("map(nap)") == {"map(nap)", *more}


async def test_more_calls_than_tracks_are_all_shown(path):
    everyone = asyncio.Barrier(300)

    async def meet(x):
        await everyone.wait()

    _, trace = await traced(Dataset.range(300).map(meet, num_parallel_calls=300), path)

    assert most_at_once(trace.named("map(meet)")) == trace.calls("map(meet)") == 300
    assert len(trace.tracks_of("map(meet)") - {None}) == 64


async def test_each_thread_has_a_track(path):
    both = threading.Barrier(2)

    def meet(_):
        both.wait(60)
        return threading.get_native_id()

    threads, trace = await traced(Dataset.range(2).map(meet, num_parallel_calls=2), path)

    assert trace.tracks_of("map(meet)") == {f"map(meet): thread {each}" for each in threads}
    assert most_at_once(trace.named("map(meet)")) == 2


async def test_quick_fused_calls_share_a_span_and_are_all_counted(path):
    dataset = Dataset.range(50_000).map(abs, executor="inline").filter(bool, executor="inline")

    _, trace = await traced(dataset, path)

    assert trace.calls("map(abs) + filter(bool)") + trace.calls("map(abs)") == 50_000
    assert len(trace.spans) < 10_000


async def test_sources_and_operators_show_their_own_work(path, tmp_path):
    async def numbers():
        yield "1"

    (file := tmp_path / "lines.txt").write_text("2\n3\n")
    dataset = Dataset.from_generator(numbers).concatenate(Dataset.from_text(file))
    dataset = dataset.concatenate(Dataset.from_iterable(iter("45"))).shuffle(9)

    _, trace = await traced(dataset, path)

    working = {span.name for span in trace.spans if span.kind == "work"}
    assert working >= {"from_generator(numbers)", "from_text", "from_iterable", "shuffle"}


async def test_inner_datasets_and_passes_share_tracks(path, virtual_clock, every_wait):
    def inner(x):
        return Dataset.range(2, name=f"part {x}").map(nap).map(abs)

    dataset = Dataset.range(100).interleave(inner, cycle_length=3, num_parallel_calls=3).repeat(2)

    _, trace = await traced(dataset, path)

    assert trace.calls("map(nap)") == 400
    assert len(trace.tracks_of("map(nap)")) == 3
    assert len(trace.tracks) < 50


async def test_a_slow_stage_makes_those_after_it_wait_for_input(path):
    _, trace = await traced(Dataset.range(6).map(doze).batch(2), path)

    waits = {(span.track, span.details["from"]) for span in trace.named("wait for input")}
    assert waits >= {("batch: waits", "map(doze)"), ("consumer: waits", "batch")}


@pytest.mark.parametrize("stage", ["prefetch", "map(nap)"])
async def test_a_slow_consumer_makes_stages_wait_for_room(stage, path, virtual_clock):
    numbers = Dataset.range(30)
    dataset = numbers.prefetch(2) if stage == "prefetch" else numbers.map(nap, 2)

    async with dataset.open(trace=path) as stream:
        async for x in stream:
            await asyncio.sleep(100)
            doze(x)

    assert Trace(path).tracks_of("wait for room") == {f"{stage}: waits"}


async def test_retries_and_limits_show_as_waits(path, virtual_clock, every_wait):
    attempts = itertools.count()

    async def flaky(x):
        if next(attempts) == 1:
            raise ConnectionError("a secret")

    dataset = Dataset.range(4).throttle(1, 1).map(flaky, retries=1, limit=RateLimit(1, 5))

    _, trace = await traced(dataset, path)

    errors = [span.details.get("error") for span in trace.named("map(flaky)")]
    assert errors == [None, "ConnectionError", None, None, None]
    assert [span.track for span in trace.named("wait to retry")] == ["map(flaky): waits"]
    assert trace.tracks_of("wait for rate limit") == {"map(flaky): waits", "throttle: waits"}
    assert b"secret" not in path.read_bytes()


async def test_checkpoints_and_restoring_show(path, virtual_clock):
    dataset = Dataset.range(9).map(nap, num_parallel_calls=2)
    async with dataset.open(trace=path) as stream:
        await stream.snapshot()
        await anext(stream)
        snapshot = await stream.snapshot()
    assert [span.track for span in Trace(path).named("checkpoint")] == ["consumer"] * 2

    elements, trace = await traced(dataset, path, restore=snapshot)

    assert elements == list(range(1, 9))
    assert [span.name for span in trace.spans if span.kind == "checkpoint"] == ["restore"]


def test_blocking_use(path):
    with Dataset.range(5).map(doze).open_sync(trace=str(path)) as stream:
        assert list(stream) == [0, 1, 2, 3, 4]

    assert Trace(path).calls("map(doze)") == 5


async def test_write_shows_its_sink_and_checkpoints(path, tmp_path):
    class Sink:
        async def write(self, elements):
            pass

    dataset = Dataset.range(6).map(doze)

    await dataset.write(Sink(), batch_size=2, wait=None, checkpoint=tmp_path / "at", trace=path)

    trace = Trace(path)
    assert (trace.calls("map(doze)"), trace.calls("sink.write")) == (6, 3)
    assert trace.calls("checkpoint") >= 3


@pytest.mark.parametrize("writer", ["to_jsonl", "to_csv", "to_parquet", "to_tfrecord"])
async def test_file_writers(writer, path, tmp_path):
    element = b"x" if writer == "to_tfrecord" else {"x": 1}
    dataset = Dataset.from_iterable([element] * 3).map(doze)

    assert await getattr(dataset, writer)(tmp_path / "out", trace=path) == 3

    assert Trace(path).calls("map(doze)") == 3
    assert {span.kind for span in Trace(path).named(writer)} == {"work"}


def test_a_loader_traces_its_latest_pass(path):
    pytest.importorskip("torch")
    from pipeline.torch import Loader

    loader = Loader(Dataset.range(6).map(doze).batch(2), trace=path)
    for _ in range(2):
        assert len(list(loader)) == 3
    loader.load_state_dict(loader.state_dict())

    assert Trace(path).calls("map(doze)") == 6


@pytest.mark.parametrize("name", ['"},{"ph":"X', "a\\", "</script>\n\0\ud800", "é😀", "x" * 9999])
async def test_names_stay_text(name, path):
    _, trace = await traced(Dataset.range(2).map(doze, name=name), path)

    shown = (name if name.isprintable() else repr(name))[:200]
    assert trace.calls(shown) == 2
    assert all(track.startswith(f"{shown}: thread") for track in trace.tracks_of(shown))


async def test_it_is_complete_after_an_error(path):
    with pytest.raises(ZeroDivisionError):
        await traced(Dataset.range(2, -1, -1).map(lambda x: 1 / x, name="invert"), path)

    details = [span.details for span in Trace(path).named("invert")]
    assert details == [{}, {}, {"error": "ZeroDivisionError"}]


async def test_it_is_complete_wherever_a_cancellation_comes(path):
    has_begun = asyncio.Event()

    async def hang(_):
        has_begun.set()
        await asyncio.Event().wait()

    before = threading.active_count()
    for turns in (1, 2, 3, 5, None):
        task = asyncio.create_task(traced(Dataset.range(1).map(hang), path))
        for _ in range(turns or 0):
            await asyncio.sleep(0)
        if turns is None:
            has_begun.clear()
            await has_begun.wait()
        while task.cancel():  # noqa: ASYNC110 - Again at every turn, until it has closed.
            await asyncio.sleep(0)

        trace = Trace(path)
        assert task.cancelled()
        assert threading.active_count() <= before
    assert [span.details for span in trace.named("map(hang)")] == [{"error": "CancelledError"}]


ENDLESS = """
    import asyncio, sys, time
    from pipeline import Dataset

    def stall(x):
        if x == 5:
            print("stalled")
            time.sleep(0.2 if sys.argv[2] == "SIGINT" else 1000)

    async def main():
        async with dataset.open(trace=sys.argv[1]) as stream:
            async for _ in stream:
                pass

    dataset = Dataset.counter().map(stall)
    if sys.argv[3] == "async":
        asyncio.run(main())
    with dataset.open_sync(trace=sys.argv[1]) as stream:
        list(stream)
"""


@posix
@pytest.mark.parametrize("use", ["async", "blocking"])
def test_it_is_complete_after_ctrl_c(use, path):
    with started(ENDLESS, path, "SIGINT", use) as process:
        assert process.stdout.readline() == "stalled\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")

    assert Trace(path).calls("map(stall)") >= 6


@posix
def test_a_killed_process_leaves_what_it_had_done(path):
    with started(ENDLESS, path, "SIGKILL", "blocking") as process:
        assert process.stdout.readline() == "stalled\n"
        for _ in range(6000):
            with contextlib.suppress(ValueError):  # It was read in the middle of a write.
                if Trace(path).calls("map(stall)") == 5:
                    break
            time.sleep(0.01)

    assert Trace(path).calls("map(stall)") == 5


def test_a_stream_that_is_open_at_exit_is_written_out(path):
    script = """
        import sys
        from pipeline import Dataset
        stream = Dataset.range(1).map(abs).open_sync(trace=sys.argv[1]).__enter__()
        print(next(stream))
    """

    assert output_of(script, path) == ["0"]
    assert Trace(path).calls("map(abs)") == 1


async def test_a_long_run_keeps_its_beginning_and_says_so(path, monkeypatch, virtual_clock):
    monkeypatch.setattr(tracer, "MAX_SPANS", 200)

    elements, trace = await traced(Dataset.range(500).map(nap), path)

    assert elements == list(range(500))
    assert len(trace.spans) == 200
    assert trace.marks == ["trace cut: only the first 200 spans are kept"]


async def test_a_disk_that_hangs_holds_up_neither_the_loop_nor_the_run(path, monkeypatch):
    write_at, writers, recovered = trace_file._write_at, set(), threading.Event()

    def hang(file, offset, data):
        writers.add(threading.current_thread())
        if offset:
            recovered.wait(60)
        write_at(file, offset, data)

    monkeypatch.setattr(trace_file, "_write_at", hang)
    async with Dataset.range(9).map(doze).open(trace=path, close_timeout=0.2) as stream:
        assert [x async for x in stream] == list(range(9))
    assert Trace(path).spans == []
    recovered.set()

    assert threading.current_thread() not in writers
    for thread in threading.enumerate():
        if thread.name == "aiodataset-trace":
            thread.join()
    assert Trace(path).calls("map(doze)") == 9


@posix
def test_a_disk_that_fills_ends_the_trace_but_not_the_run(path):
    script = """
        import logging, resource, sys
        from pipeline import Dataset

        async def same(x):
            return x

        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        dataset = Dataset.range(3000).map(same)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with dataset.open_sync(trace=sys.argv[1]) as stream:
            total = sum(stream)
        print(total)
    """

    warning, total = output_of(script, path)

    assert int(total) == sum(range(3000))
    assert warning.startswith(f"The trace {path} is cut short, and the run goes on")
    assert 100 < Trace(path).calls("map(same)") < 3000
    assert Trace(path).marks == ["trace cut: the file could not be written"]


async def test_it_holds_no_element(path):
    class Element:
        pass

    made = weakref.WeakSet()

    async def make(x):
        made.add(element := Element())
        if x == 3:
            raise ValueError(element)
        return element

    async with Dataset.range(9).map(make, 2).ignore_errors().open(trace=path) as stream:
        assert len([None async for _ in stream]) == 8
        gc.collect()
        assert not made


@posix
@pytest.mark.parametrize("target", ["missing/trace.json", "folder", "pipe"])
async def test_a_path_that_cannot_be_written_fails_before_any_call(target, tmp_path):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    calls, before = [], threading.active_count()

    with pytest.raises(OSError, match=r"cannot write the trace .* Pass trace= ") as raised:
        await traced(Dataset.range(3).map(calls.append), tmp_path / target)

    assert raised.value.filename == str(tmp_path / target)
    assert calls == []
    assert threading.active_count() <= before
    assert (tmp_path / "pipe").is_fifo()


def test_bad_arguments(path):
    dataset = Dataset.range(3)
    with pytest.raises(TypeError, match="trace must be a path, not a bool"):
        dataset.open(trace=True)
    with pytest.raises(ValueError, match="trace must be a local file"):
        dataset.open_sync(trace="s3://bucket/trace.json")
    with pytest.raises(ValueError, match="would overwrite the checkpoint"):
        dataset.open(trace=path, checkpoint=path)


@posix
async def test_of_two_runs_with_one_path_the_later_keeps_it(path):
    async with Dataset.range(50).map(doze, name="earlier").open(trace=path) as earlier:
        await traced(Dataset.range(2).map(doze, name="later"), path)
        assert len([x async for x in earlier]) == 50

    assert {span.name for span in Trace(path).spans if span.kind == "call"} == {"later"}
