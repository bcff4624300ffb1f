import asyncio
import contextvars
import gc
import itertools
import signal
import sys
import threading
import time

import pytest

from pipeline import Dataset
from tests.processes import output_of, posix


def wait_for_threads(before):
    while set(threading.enumerate()) - before:
        time.sleep(0.001)


class CtrlC:
    """Sends SIGINT at one of the places where the interpreter looks for signals, by its number."""

    def __init__(self, place):
        self.left = place

    def __enter__(self):
        gc.disable()  # A collection would run the finalizers of other tests' objects.
        sys.setprofile(self._count)

    def __exit__(self, *_):
        sys.setprofile(None)
        gc.enable()

    def _count(self, frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self.left -= 1
            if self.left == -1:
                signal.raise_signal(signal.SIGINT)


def interrupted(work, place):
    """Whether `work` got as far as `place`. If so, it must have ended in KeyboardInterrupt."""
    ctrl_c = CtrlC(place)
    try:
        with ctrl_c:
            work()
    except KeyboardInterrupt:
        return True
    assert ctrl_c.left >= 0, "the interrupt was swallowed"
    return False


def test_ctrl_c_at_any_step_of_a_run_ends_it(tmp_path):
    dataset, before = Dataset.range(2).map(abs, executor="thread"), set(threading.enumerate())
    streams = []

    def run():
        with streams[0] as stream:
            next(stream)
            stream.save()

    for place in itertools.count():
        streams.append(dataset.open_sync(checkpoint=tmp_path / f"{place}"))
        hit = interrupted(run, place)
        streams.clear()  # One whose `__exit__` could not even begin is closed as it is dropped.
        wait_for_threads(before)
        assert not list(tmp_path.glob(".*"))
        if not hit:
            break
    assert place > 50


@pytest.mark.parametrize("fails", [False, True])
def test_ctrl_c_at_any_step_of_a_read_loses_nothing(fails):
    def read():
        try:
            for element in stream:
                found.extend([element])
        except ZeroDivisionError:
            found.append("error")

    dataset = Dataset.range(3).map(lambda x: x // (not fails or x != 1))
    for place in itertools.count():
        found = []
        with dataset.open_sync() as stream:
            hit = interrupted(read, place)
            read()
            read()
        assert found == [0, "error" if fails else 1, 2], place
        if not hit:
            break
    assert place > 20


def test_ctrl_c_cancels_an_opening_that_waits():
    class Stuck:
        def state_dict(self):
            return 0

        async def load_state_dict(self, state):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()

    dataset, before = Dataset.range(3), set(threading.enumerate())
    with dataset.open_sync(state={"stuck": Stuck()}) as stream:
        saved = stream.snapshot()

    with (
        pytest.raises(KeyboardInterrupt),
        dataset.open_sync(restore=saved, state={"stuck": Stuck()}),
    ):
        pass

    assert set(threading.enumerate()) <= before


@posix
def test_a_forked_child_leaves_its_parents_runs_alone():
    script = """
        import os, sys
        from pipeline import Dataset

        def numbers():
            try:
                yield from range(5000)
            finally:
                print("closed in", "parent" if os.getpid() == parent else "child")

        parent, dataset = os.getpid(), Dataset.from_generator(numbers)
        dropped, iterator = iter(Dataset.counter()), iter(Dataset.counter())
        with dataset.open_sync() as stream:
            for _ in range(10):
                next(dropped), next(iterator), next(stream)
            if not os.fork():
                del dropped
                for use in (iterator.__next__, stream.__next__, stream.snapshot):
                    try:
                        use()
                    except RuntimeError as error:
                        print("Open the dataset again" in str(error))
                stream.finish()
                print(list(Dataset.range(2)))
                sys.exit()
            print(os.wait()[1], next(dropped), next(iterator))
            assert list(stream) == list(range(10, 5000))
    """

    assert output_of(script) == [*["True"] * 3, "[0, 1]", "0 10 10", "closed in parent"]


@pytest.mark.parametrize(
    ("method", "executor"), [("__next__", "inline"), ("snapshot", "inline"), ("__next__", "thread")]
)
def test_a_function_that_uses_its_own_stream_is_told(method, executor):
    dataset = Dataset.range(3).map(lambda _: getattr(stream, method)(), executor=executor)

    with dataset.open_sync() as stream, pytest.raises(RuntimeError, match="own stream"):
        next(stream)


def test_an_async_function_that_reads_its_own_stream_is_told():
    async def read(_):
        return next(stream)

    with (
        Dataset.range(3).map(read).open_sync() as stream,
        pytest.raises(RuntimeError, match="own stream"),
    ):
        next(stream)


def test_a_stream_that_is_dropped_on_its_own_loop_closes():
    before, dropped = set(threading.enumerate()), threading.Event()
    may_drop = threading.Event()

    async def drop(x):
        while x and not may_drop.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        if x:
            holder.clear()
            dropped.set()

    holder = [iter(Dataset.range(2).map(drop).prefetch(2))]
    next(holder[0])
    may_drop.set()

    dropped.wait()
    wait_for_threads(before)


def test_a_request_runs_in_its_callers_context():
    variable = contextvars.ContextVar("variable")

    class Reader:
        state_dict = load_state_dict = staticmethod(lambda: seen.append(variable.get()))

    seen = []
    with Dataset.range(1).open_sync(state={"reader": Reader}) as stream:
        variable.set("set after opening")
        stream.snapshot()

    assert seen == ["set after opening"]


def test_entering_twice_is_refused_and_harmless():
    with Dataset.range(2).open_sync() as stream:
        with pytest.raises(RuntimeError, match="only once"), stream:
            pass
        assert list(stream) == [0, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
@pytest.mark.parametrize("room_for_threads", [0, 1])
def test_opening_raises_if_no_thread_can_be_started(room_for_threads):
    script = """
        import resource, sys, threading
        from pipeline import Dataset

        threading.stack_size(stack := 2**30)
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        room = stack * int(sys.argv[1]) + stack // 2
        resource.setrlimit(resource.RLIMIT_AS, (used + room, limits[1]))
        try:
            list(Dataset.range(3))
        except RuntimeError as error:
            print(error, threading.active_count())
        resource.setrlimit(resource.RLIMIT_AS, limits)
        print(list(Dataset.range(3)))
    """

    assert output_of(script, room_for_threads) == ["can't start new thread 1", "[0, 1, 2]"]
