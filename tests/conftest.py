"""Virtual time, and a check for leaked tasks after every async test."""

import asyncio
import functools
import gc
import inspect
import signal
import threading

import pytest


class VirtualClock:
    """Makes a loop skip ahead to its next timer whenever nothing else can happen."""

    def __init__(self, loop):
        self.now = 0.0
        self._select = loop._selector.select
        loop._selector.select = self._select_or_skip
        loop.time = lambda: self.now

    def _select_or_skip(self, timeout):
        if not timeout:
            return self._select(timeout)
        # Work in the library's threads takes no virtual time.
        while any(getattr(thread, "busy", False) for thread in threading.enumerate()):
            if events := self._select(0.0005):
                return events
        if not (events := self._select(0)):
            self.now += timeout
        return events


@pytest.fixture
async def virtual_clock():
    loop = asyncio.get_running_loop()
    yield VirtualClock(loop)
    # From Python 3.12 on, the loop then waits for its executor's threads with a timeout.
    del loop._selector.select


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_works():
    """A shell starts background jobs with SIGINT ignored, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Spares every full collection pytest's records of thousands of tests, and the libraries.

    Once would not do, as earlier tests import large ones, such as PyTorch.
    """
    gc.collect()
    gc.freeze()


def _checked_for_leaks(test):
    @functools.wraps(test)
    async def checked(*args, **kwargs):
        before = asyncio.all_tasks()
        await test(*args, **kwargs)
        assert asyncio.all_tasks() <= before, "the test left tasks behind"

    return checked


@pytest.hookimpl(tryfirst=True)  # pytest-xdist reads the groups in this same hook.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "scale":  # They share one Ray.
            item.add_marker(pytest.mark.xdist_group("scale"))
        if inspect.iscoroutinefunction(getattr(item, "obj", None)):
            item.obj = _checked_for_leaks(item.obj)
