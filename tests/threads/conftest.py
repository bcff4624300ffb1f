"""Makes threads meet: by running them side by side, or by pausing them between any two lines."""

import random
import sys
import threading
import time
from pathlib import Path

import pytest

import ops
from tests.libraries import FREE_THREADED

OURS = str(Path(ops.__file__).parent)


@pytest.fixture(autouse=True)
def _threads_run_side_by_side():
    if FREE_THREADED and sys._is_gil_enabled():
        pytest.fail("an extension has turned the GIL back on. Run the tests with PYTHON_GIL=0.")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def pause_in():
    """A function that makes every thread sleep, at random lines of the functions with these names.

    That turns a gap of nanoseconds into one that other threads get through, on any machine.
    """
    longest, rng = {}, random.Random(0)

    def pause_in(*names, seconds=0.0005):
        longest.update(dict.fromkeys(names, seconds))

    def at_line(frame, event, argument):
        if rng.random() < 0.3:
            time.sleep(rng.random() * longest[frame.f_code.co_name])
        return at_line

    def at_call(frame, event, argument):
        code = frame.f_code
        if code.co_name in longest and code.co_filename.startswith(OURS):
            reached.add(code.co_name)
            return at_line
        return None

    reached, before = set(), (sys.gettrace(), threading.gettrace())
    sys.settrace(at_call)
    threading.settrace(at_call)
    yield pause_in
    sys.settrace(before[0])
    threading.settrace(before[1])
    assert reached == set(longest), "a function was renamed, so the test no longer pauses in it"
