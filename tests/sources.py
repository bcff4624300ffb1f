"""Sources that record what is done to them."""

import asyncio
import contextvars
import itertools
import threading

import pytest

from pipeline import Dataset

private = contextvars.ContextVar("private")


class Probe:
    """The ints below `count`, from a generator that runs in a task, a thread or on the loop."""

    def __init__(self, kind, count=None, *, pause=0):
        self.made = self.opened = self.closed = 0
        self.homes = set()
        self._count, self._pause, self._kind = count, pause, kind
        generator = self._async if kind == "async" else self._sync
        executor = "inline" if kind == "inline" else "auto"
        self.dataset = Dataset.from_generator(generator, executor=executor, resume="replay")

    def _visit(self):
        self.homes.add(asyncio.current_task() if self._kind == "async" else threading.get_ident())

    def _sync(self):
        self.opened += 1
        token = private.set("set")
        try:
            for x in itertools.islice(itertools.count(), self._count):
                self._visit()
                self.made += 1
                yield x
        finally:
            self._visit()
            private.reset(token)  # This fails in another context.
            self.closed += 1

    async def _async(self):
        numbers = self._sync()
        try:
            for x in numbers:
                if self._pause:
                    await asyncio.sleep(self._pause * (x % 3))
                yield x
        finally:
            await asyncio.sleep(0)  # This fails if cancelled again.
            numbers.close()


every_kind = pytest.mark.parametrize("kind", ["async", "thread", "inline"])


def worker_threads():
    return [each for each in threading.enumerate() if each.name == "aiodataset-worker"]


async def read_on(stream):
    """The rest of a stream, with each error in its place."""
    seen = []
    while True:
        try:
            seen.append(await anext(stream))
        except StopAsyncIteration:
            return seen
        except Exception as error:
            seen.append(error)
            assert len(seen) < 100_000
