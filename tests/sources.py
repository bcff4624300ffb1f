"""Sources that record what is done to them."""

import asyncio
import contextlib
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
        self._generators = []
        executor = "inline" if kind == "inline" else "auto"
        self.dataset = Dataset.from_generator(self.generate, executor=executor, resume="replay")

    def generate(self):
        """A new generator. It is kept alive, since dropping it would close it too."""
        self._generators.append(self._async() if self._kind == "async" else self._sync())
        return self._generators[-1]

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


class Cursor:
    """An endless iterator that, unlike a generator, holds something from the moment it is made."""

    def __init__(self):
        self.homes = {threading.get_ident()}
        self.closed = False

    def __iter__(self):
        return self

    def __next__(self):
        self.homes.add(threading.get_ident())
        return 0

    def close(self):
        self.homes.add(threading.get_ident())
        self.closed = True


NESTINGS = {
    "flat_map": lambda d, f, **options: d.flat_map(f, **options),
    "interleave": lambda d, f, **options: d.interleave(f, 3, **options),
    "interleave parallel": lambda d, f, **options: d.interleave(f, 3, 1, 2, **options),
    "parallel_interleave": lambda d, f, **options: d.parallel_interleave(f, 3, **options),
}

every_nesting = pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)


async def leave_after_a_cancelled_read(dataset):
    """Start a read and give it up, so that what it set going is never taken. For virtual time."""
    async with dataset.open() as stream:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await anext(stream)
        await asyncio.sleep(1)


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
