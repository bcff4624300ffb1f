"""Sources and sinks of a user's own."""

import asyncio
import itertools


class Broker:
    """Keeps each message until it is acknowledged, and delivers it again to the next run.

    After the last message it ends or, with `ends=False`, stays silent.
    """

    def __init__(self, messages, pages=(5,), delays=(0,), ends=True, on_ack=lambda: None):
        self.messages = list(messages)
        self.acks = []
        """The list of each call."""
        self.delivered = 0
        self.ends = ends
        self.entered = False
        self._pages, self._delays = itertools.cycle(pages), itertools.cycle(delays)
        self._on_ack = on_ack

    @property
    def acked(self):
        return list(itertools.chain(*self.acks))

    async def __aenter__(self):
        assert not self.entered
        self.entered, self.delivered = True, len(self.acked)

    async def __aexit__(self, *_):
        self.entered = False

    async def read(self):
        assert self.entered
        await asyncio.sleep(next(self._delays))
        if not (page := self.messages[self.delivered :][: next(self._pages)]):
            return None if self.ends else await asyncio.sleep(50, [])
        self.delivered += len(page)
        return page

    async def ack(self, messages):
        assert self.entered
        self.acks.append(messages)
        self._on_ack()


class Pager:
    """Gives the numbers below `count`, and can resume. It moves on before its page is back."""

    def __init__(self, count, page=5, delay=0):
        self.next = 0
        self._count, self._page, self._delay = count, page, delay

    async def read(self):
        start, self.next = self.next, min(self._count, self.next + self._page)
        await asyncio.sleep(self._delay)
        return list(range(start, self.next)) or None

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Recorder:
    """A sink that keeps each list with the time at which it came."""

    def __init__(self, seconds=0):
        self.batches = []
        self.times = []
        self._seconds = seconds

    @property
    def elements(self):
        return list(itertools.chain(*self.batches))

    async def write(self, elements):
        self.times.append(asyncio.get_running_loop().time())
        await asyncio.sleep(self._seconds)
        self.batches.append(elements)


class Crash(Exception):
    pass


class Database:
    """A sink that commits. Its call number `crash_at` fails, before or after it takes effect."""

    def __init__(self):
        self.rows = []
        self.crash_at = None
        self._snapshot = None

    async def __aenter__(self):
        self._uncommitted, self._moments = [], itertools.count()

    async def __aexit__(self, *_):
        del self._uncommitted

    async def _moment(self):
        await asyncio.sleep(1)
        if next(self._moments) == self.crash_at:
            raise Crash

    async def write(self, elements):
        await self._moment()
        self._uncommitted += elements

    async def commit(self, snapshot):
        await self._moment()
        self.rows += self._uncommitted
        self._uncommitted, self._snapshot = [], snapshot
        await self._moment()

    async def restore(self):
        return self._snapshot
