"""The stream owns its processes, and none outlives it."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import pytest

from pipeline import Dataset
from tests.processes import output_of
from tests.scale.witness import eventually, is_running


async def test_one_pool_serves_every_pass_and_ends_with_the_stream():
    dataset = Dataset.range(4).map(lambda _: os.getpid(), 2, executor="process").repeat(5)

    async with dataset.open() as stream:
        pids = {pid async for pid in stream}
        assert all(map(is_running, pids))

    assert len(pids) == 2
    assert not any(map(is_running, pids))
    assert stream.stats().stages[1].executor == "process"
    assert "executor=process" in dataset.explain()


async def test_a_call_that_will_not_stop_is_killed(log):
    def stuck(_):
        log.add(os.getpid())
        time.sleep(1000)

    with pytest.warns(RuntimeWarning, match="close_timeout"):  # noqa: PT031
        async with Dataset.range(1).map(stuck, executor="process").open(close_timeout=0.05) as s:
            read = asyncio.ensure_future(anext(s))
            await eventually(log.lines)
            read.cancel()

    assert not is_running(*log.lines())


# No `if __name__ == "__main__"`, and a class and a closure that only `__main__` has.
SCRIPT = """
import os, sys, warnings
from pipeline import Dataset
warnings.simplefilter("ignore")

class Pid:
    def __init__(self):
        self.value = os.getpid()

def call(x):
    if x == 2 and sys.argv[1] == "SIGKILL":
        print("busy", flush=True)
        sum(range(10**15))  # It never lets go of the GIL.
    return Pid()

dataset = Dataset.counter().map(call, executor="process")
try:
    with dataset.open_sync(read_ahead=False) as stream:
        print(next(stream).value, flush=True)
        next(stream)
        if sys.argv[1] == "SIGINT":
            print("busy", flush=True)
        for pid in stream:
            assert type(pid) is Pid
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker needs the GIL to exit")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_no_worker_outlives_its_parent(name):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, name],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        worker = int(parent.stdout.readline())
        try:
            assert parent.stdout.readline() == "busy\n"
            # Ctrl-C reaches the whole group.
            (os.killpg if name == "SIGINT" else os.kill)(parent.pid, getattr(signal, name))
            output = parent.communicate(timeout=60)
            asyncio.run(eventually(lambda: not is_running(worker)))
        finally:
            if is_running(worker):
                os.kill(worker, signal.SIGKILL)

    assert output == ("interrupted\n" if name == "SIGINT" else "", "")


def test_a_stream_that_is_never_closed_does_not_hold_up_exit():
    script = """
from pipeline import Dataset
suspended = iter(Dataset.counter().map(abs, executor="process"))
print(next(suspended))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)

    assert (result.returncode, result.stdout.strip(), result.stderr) == (0, b"0", b"")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "loky", None)

    with pytest.raises(ModuleNotFoundError, match=r"aiodataset\[process\]"):
        Dataset.range(1).map(abs, executor="process")


async def test_a_worker_that_needs_no_numpy_does_not_take_the_time_to_load_it():
    loaded = Dataset.range(1).map(lambda _: "numpy" in sys.modules, executor="process")

    assert await loaded.collect() == [False]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_may_name_what_only_a_type_checker_imports():
    script = """
        import dataclasses
        from pipeline import Dataset

        @dataclasses.dataclass
        class Sum:
            value: Tensor

        class Adder:
            def __call__(self, a: Tensor, b: Tensor, *, more: Tensor = 10) -> Sum:
                return Sum(a + b + more)

        pairs = Dataset.range(2).enumerate()
        for executor in "thread", "process":
            print([each.value for each in pairs.map(Adder(), executor=executor)])
    """

    assert output_of(script) == ["[10, 12]"] * 2
