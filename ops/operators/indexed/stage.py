"""The one stage that an indexed dataset runs as. Its whole state is a position."""

from collections import Counter, defaultdict, deque
from typing import TYPE_CHECKING, Any

import numpy as np

from ops.operators.indexed.tracing import Tracer
from ops.plan import Op
from ops.runtime import MOMENT, ChunkSizer, Failure, Scope, Signal, Snapshot, Stage, State
from ops.runtime.chunk_stage import take_first

if TYPE_CHECKING:
    from ops.operators.indexed.operators import IndexedSource

_LEAST_STEP, _MOST_STEP = 1024, 4096
"""How many positions are traced at once. Fewer would not be worth the fixed cost."""
_MOST_AHEAD = 2**16
"""How many positions may be traced and not yet delivered. It bounds how far readers work ahead."""


class _Agenda:
    """The positions that come next, traced to rows. That is mere arithmetic: nothing is read."""

    def __init__(self, scope: Scope, tracer: Tracer) -> None:
        self.position = 0
        """That of the next element to deliver."""
        self.sources: list[int] = []
        """The source of each position from there on."""
        self.unread: defaultdict[int, list[int]] = defaultdict(list)
        """For each source, the rows that its reader has not taken yet."""
        self.moved = Signal(scope.run)
        self._tracer = tracer
        self._sizer = ChunkSizer(scope.run.loop, 2 * MOMENT)

    @property
    def is_complete(self) -> bool:
        return self.position + len(self.sources) >= self._tracer.length

    def has_room(self) -> bool:
        return len(self.sources) < _MOST_AHEAD

    def extend(self) -> None:
        """Trace as many more positions as is quick."""
        start = self.position + len(self.sources)
        least = max(_LEAST_STEP // len(self._tracer.sources), 16)  # Each source adds to that cost.
        count = min(max(least, self._sizer.size), _MOST_STEP, self._tracer.length - start)
        sources = np.empty(count, np.intp)
        self._sizer.start()
        for source, offsets, rows in self._tracer.trace(start, start + count):
            sources[offsets] = source
            self.unread[source] += rows.tolist()
        self.sources += sources.tolist()
        self._sizer.stop(count)
        self.moved.notify()

    def advance(self, count: int) -> None:
        self.position += count
        del self.sources[:count]
        self.moved.notify()


class RowQueue(Stage):
    """Gives one source's reader the numbers of the rows to read."""

    passive = drains = True

    def __init__(self, scope: Scope, agenda: _Agenda, source: int) -> None:
        super().__init__(scope)
        self._agenda = agenda
        self._rows = agenda.unread[source]

    async def _pull(self, n: int) -> list[Any]:
        agenda = self._agenda
        while not ((rows := await self.pull_traced(n)) or agenda.is_complete):
            await agenda.moved.until(lambda: self._rows or agenda.has_room())
        return rows

    async def pull_traced(self, n: int) -> list[int]:
        """As `pull`, but give nothing rather than wait for other sources' rows to be delivered."""
        agenda, slicer = self._agenda, self.run.slicer
        while not (self._rows or agenda.is_complete) and agenda.has_room():
            if slicer.spent():
                await slicer.next_slice()
            else:
                agenda.extend()
        return take_first(self._rows, n)


class IndexedStage(Stage):
    """Has each source read its rows, and gives them in the order of their positions.

    A failed element uses up its position. Nothing that has been read ahead is saved.
    """

    def __init__(self, scope: Scope, op: Op) -> None:
        super().__init__(scope)
        self._tracer = Tracer(scope, op)
        self._agenda = _Agenda(scope, self._tracer)
        self._readers: dict[int, Stage] = {}
        self._held: defaultdict[int, deque[Any]] = defaultdict(deque)
        """For each source, the elements that wait for those of other sources."""
        self._sources_pause = any(op.pauses(at) for op, at in self._tracer.sources.values())

    @property
    def pauses(self) -> bool:
        return self._sources_pause and self._agenda.position < self._tracer.length

    @property
    def buffered(self) -> int:
        return sum(map(len, self._held.values()))

    async def _pull(self, n: int) -> list[Any]:
        agenda = self._agenda
        if self.run.finishing and self.pauses:
            return []
        if len(agenda.sources) < n and not agenda.is_complete:
            agenda.extend()
        if not (sources := agenda.sources[:n]):
            return await self._end()
        if not self._held[first := sources[0]]:
            chunk = await self._read(first, sources.count(first))
            if sources[: len(chunk)].count(first) == len(chunk):
                return self._deliver(chunk, {first: len(chunk)})
            self._held[first] += chunk
        chunk = []
        for source in sources:
            if not self._held[source]:
                break
            chunk.append(self._held[source].popleft())
        return self._deliver(chunk, Counter(sources[: len(chunk)]))

    def needed_together(self, count: int) -> None:
        if len(self._tracer.sources) == 1:
            for reader in self._readers.values():
                reader.needed_together(count)

    async def _end(self) -> list[Any]:
        await self._close_readers(keep=set())
        if self.scope.keeper is None:
            self.run.threads.retire_idle(self.meter)
        return []

    def _new_reader(self, op: "IndexedSource", scope: Scope, rows: RowQueue) -> Stage:
        return op.reader(scope, rows)

    async def _read(self, source: int, count: int) -> list[Any]:
        if source not in self._readers:
            op, scope = self._tracer.sources[source]
            if self._readers:  # So a long concatenation does not end up with all of them open.
                await self._close_readers(keep=set(self._agenda.sources))
            if len(self._tracer.sources) > 1:  # One that is opened again finds its thread.
                scope = scope._replace(keeper=scope.keeper or self.meter)
            self._readers[source] = self._new_reader(
                op, scope, RowQueue(scope, self._agenda, source)
            )
            self.inputs.append(self._readers[source])
        try:
            return await self._readers[source].pull(count)
        except Failure:
            self._agenda.advance(1)
            raise

    async def _close_readers(self, keep: set[int]) -> None:
        # All stop before any wait, in which one could take rows that have been traced meanwhile.
        readers = [self._readers.pop(source) for source in self._readers.keys() - keep]
        for reader in readers:
            reader.stop()
        for reader in readers:
            await self.drop(reader)

    def _deliver(self, chunk: list[Any], counts: dict[int, int]) -> list[Any]:
        self._agenda.advance(sum(counts.values()))
        for source, count in counts.items():
            for meter in self._tracer.meters(source):
                meter.elements += count
        return chunk

    def on_stop(self) -> None:
        self._held.clear()

    def rewindable(self) -> Stage:
        return self

    def save(self, snapshot: Snapshot) -> State:
        return {"position": self._agenda.position - snapshot.rewound(self)}

    async def _restore(self, state: State) -> None:
        self._agenda.position = state["position"]


class IndexedBlocksStage(IndexedStage):
    """Gives the rows in blocks of columns. The dataset must have a single source."""

    def _new_reader(self, op: "IndexedSource", scope: Scope, rows: RowQueue) -> Stage:
        return op.block_reader(scope, rows)

    async def _pull(self, n: int) -> list[Any]:
        if self.run.finishing and self.pauses:
            return []
        if self._agenda.position >= self._tracer.length:
            return await self._end()
        [source] = self._tracer.sources
        blocks = await self._read(source, n)
        return self._deliver(blocks, {source: sum(map(len, blocks))})
