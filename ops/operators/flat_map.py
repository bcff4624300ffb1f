"""`flat_map`: one inner dataset after another."""

import re
from functools import cached_property
from pathlib import PurePath
from typing import Any

from ops.calls import Executor, Function, Workers
from ops.errors import CheckpointError
from ops.operators.inner_datasets import Opened, OpenerStage, OpenStep, inner_scope
from ops.operators.sources.iterator_position import Resume
from ops.operators.sources.sync_reading import SyncIteratorStage
from ops.plan import Op, opaque
from ops.runtime import Determinism, Feed, Holding, Scope, Snapshot, Stage, State

_TABLE_NAME = r"(?i)\.(csv|tsv|parquet|pq|arrows?|feather|ipc)(\.\w+)?/?($|\?|::)"
"""It decides which stages a checkpoint holds, so a change needs a new name for the rewrite."""


class FlatMap(Op):
    """Gives the elements of the inner dataset that the function makes of each element."""

    function: Function = opaque()
    executor: Executor = opaque()
    workers: Workers | None = opaque()
    resume: Resume = opaque()

    selects_by_value = has_inner_datasets = makes_columns = True

    @property
    def keeps_columns(self) -> bool:  # type: ignore[override]
        """Whether its input comes from a list of files that are named as tables are.

        What the function returns is not known before it is called. So this is a guess that the
        inner datasets are tables, which decides how quickly they are read, and nothing else.
        """
        if self.function.yields or not len(names := self.inputs[0].origin().listed()):
            return False
        return isinstance(names[0], str | PurePath) and bool(re.search(_TABLE_NAME, str(names[0])))

    def pass_on(self, given: Determinism) -> Determinism:
        """Timed batches are taken to be flattened into their rows."""
        return super().pass_on(given.unbatched() if given.timed_levels else given)

    def cannot_be_saved(self) -> bool:
        return self.function.yields and self.resume is None

    def settings(self) -> dict[str, Any]:
        return {"executor": str(self.workers.executor) if self.workers else self.executor}

    @cached_property
    def step(self) -> OpenStep:
        """The same for every pass, so that it is sent to a worker only once."""
        return OpenStep(self.function, self.executor, self.label, self.resume)

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        scope = inner_scope(scope, self, *self.properties.shards)
        if self.workers is not None:
            return self.workers.nesting_stage(scope, upstream, self.step, None)
        return FlatMapStage(scope, upstream, self.step)


class FlatMapStage(Stage):
    """Opens one input at a time. While the function returns lists, it is called in chunks."""

    def __init__(self, scope: Scope, upstream: Stage, step: OpenStep) -> None:
        self._opener = OpenerStage(scope, upstream, step)
        super().__init__(scope, self._opener)
        self._opened: list[Opened] = []
        self._count = 0
        """How many inner datasets have been begun. Each is seeded with its number."""
        self._reader: Stage | None = None
        self._reading = Opened(None, None)
        self._list_length = 0
        """The mean length of the latest inner lists, plus one; or 0 after anything else."""

    def holding(self, supplier: Stage) -> Holding:
        unfinished = len(self._opened) + (self._reader is not None)
        return Holding(unfinished if supplier is self._opener else 0)

    async def _pull(self, n: int) -> list[Any]:
        while True:
            if self._reader is not None:
                if chunk := await self._reader.pull(n):
                    return chunk
                if self._reader.is_paused():
                    return []
                await self._drop_reader(self._reader)
            elif not self._opened:
                lists = self._list_length and not self.scope.on_demand
                self._opened = await self._opener.pull(1 + n // self._list_length if lists else 1)
                if not self._opened:
                    return []
            elif chunk := self._join_lists(n):
                return chunk
            elif self._opened:
                self._reader = self._read(self._opened.pop(0))

    async def open_feed(self) -> Feed | None:
        return None if self._list_length else await self.pass_feed(self._feed_of_reader())

    async def _feed_of_reader(self) -> Feed | None:
        while not (self.stopped or self._list_length or self.run.finishing):
            if (reader := self._reader) is None:
                self._opened = self._opened or await self._opener.pull(1)
                if not self._opened or type(self._opened[0].inner) in (list, tuple):
                    break
                self._reader = self._read(self._opened.pop(0))
            elif isinstance(reader, SyncIteratorStage) and reader.is_used_up():
                await self._drop_reader(reader)
            else:
                return await reader.open_feed()
        return None

    async def _drop_reader(self, reader: Stage) -> None:
        await self.drop(reader)
        self._reader, self._reading = None, Opened(None, None)

    def _read(self, opened: Opened) -> Stage:
        inner, _, _ = self._reading = opened
        scope = self.scope.inside(self._count)
        self.inputs.append(self._opener.reader_for(scope, opened, in_flight=True))
        self._count += 1
        self._list_length = len(inner) + 1 if type(inner) in (list, tuple) else 0
        return self.inputs[-1]

    def _join_lists(self, n: int) -> list[Any]:
        """The items of the next inner datasets, as far as those are lists that fit in a chunk."""
        chunk: list[Any] = []
        count = 0
        for inner, _, _ in self._opened:
            if type(inner) not in (list, tuple) or len(chunk) + len(inner) > n:
                break
            chunk += inner
            count += 1
        if count:
            del self._opened[:count]
            self._count += count
            self._list_length = len(chunk) // count + 1
        return chunk

    def on_stop(self) -> None:
        self._opener.give_back(self._opened)
        self._opened, self._reading = [], Opened(None, None)

    def save(self, snapshot: Snapshot) -> State:
        opener, reader = self._opener, self._reader
        reading = reader and opener.save_reading(self._reading, reader, snapshot)
        opened = [opener.save_unread(each, snapshot) for each in self._opened]
        inputs = [snapshot.of(opener)]
        return {"count": self._count, "reading": reading, "opened": opened, "inputs": inputs}

    async def _restore(self, state: State) -> None:
        if "slots" in state:
            raise CheckpointError(
                f"the checkpoint of {self.meter.label} was taken with a remote executor, and a "
                "flat_map can resume it only with one"
            )
        self._count = state["count"]
        if reading := state["reading"]:
            self._count -= 1
            self._reader = self._read(await self._opener.reopen(reading["opened"]))
            await self._reader.restore(reading["reader"])
        self._opened = [await self._opener.reopen(entry) for entry in state["opened"]]
        await self._opener.restore(*state["inputs"])
