"""The operator behind `from_parquet`, and its stage, which finds the files in folders."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ops.errors import CheckpointError
from ops.files.arrow.parquet_folders import Entry, expand, is_folder
from ops.files.block_reader import BlockReaderStage
from ops.files.blocks import Split
from ops.files.locations import Location
from ops.files.parser import Parser
from ops.files.reader import FileSource, ReaderStage, summary
from ops.files.waiting import Waiter
from ops.plan import ColumnSource
from ops.runtime import Scope, Snapshot, Stage, State, blame
from ops.urls import is_url, shown


class ReadParquet(FileSource, ColumnSource):
    """Gives rows or, with `batch_size`, batches of arrays."""

    columns: list[str] | None
    batch_size: int | None
    partitions: bool | None

    def arguments(self) -> dict[str, Any]:
        # `False` would be left out, as if it were the default.
        return super().arguments() | ({"partitions": "never"} if self.partitions is False else {})

    @property
    def keeps_columns(self) -> bool:  # type: ignore[override]
        return self.batch_size is None

    # The formats are not imported at the top, so that importing stays quick.

    def lower(self, scope: Scope) -> Stage:
        from ops.files.arrow.convert import Batches, Rows, batch_blocks

        if (size := self.batch_size) is None:
            return _ParquetStage(scope, self, self._row_blocks, Rows)
        return _ParquetStage(
            scope, self, lambda entry: partial(batch_blocks, self._row_blocks(entry), size), Batches
        )

    def lower_to_blocks(self, scope: Scope) -> Stage:
        from ops.files.arrow.columns import ColumnBlocks, as_blocks

        return _ParquetBlockStage(
            scope, self, lambda entry: partial(as_blocks, self._row_blocks(entry)), ColumnBlocks
        )

    def _row_blocks(self, entry: Entry) -> Split:
        from ops.files.arrow import parquet

        return partial(parquet.row_blocks, self.columns, entry.partition)


class _Listing(NamedTuple):
    """The files that the paths from `start` on stand for."""

    start: int
    entries: list[Entry]
    summary: str


def _list(op: ReadParquet, start: int, waiter: Waiter) -> _Listing:
    entries = expand(op.files[start:], op.partitions, waiter)
    return _Listing(start, entries, summary(entry.location.path for entry in entries))


def _list_if_needed(op: ReadParquet, start: int, waiter: Waiter) -> _Listing | None:
    # Local paths are quick to ask, so the files before a local folder get its keys too.
    local = [] if start else [file for file in op.files[1:] if not is_url(file.path)]
    needed = op.partitions or any(is_folder(file, waiter) for file in [op.files[start], *local])
    return _list(op, start, waiter) if needed else None


class _ParquetStage(ReaderStage):
    """Hands the reader one file at a time.

    Each URL is looked at only when its turn has come, so that a long list of URLs starts at
    once. From the first folder on, all are listed together, since a key's type depends on all.
    """

    def __init__(
        self, scope: Scope, op: ReadParquet, split: Callable[[Entry], Split], parser: type[Parser]
    ) -> None:
        super().__init__(scope, op, split(Entry(Location(""), {})), parser)
        self._split_for = split
        self._op = op
        self._waiter = Waiter()
        self._files = []
        """Those that have been begun."""
        self._listing: _Listing | None = None
        self._looking: asyncio.Future[_Listing | None] | None = None

    def _entry(self, index: int) -> Entry | None:
        if (listing := self._listing) is not None and index >= listing.start:
            index -= listing.start
            return listing.entries[index] if index < len(listing.entries) else None
        return Entry(self._op.files[index], {}) if index < len(self._op.files) else None

    async def _pull(self, n: int) -> list[Any]:
        while not (chunk := await super()._pull(n)):
            if self.stopped or self.run.finishing or self._entry(self._index) is None:
                break
            if self._listing is None:
                # The job is kept, or pulls that are cancelled in turn would start it for ever.
                if self._looking is None:
                    self._looking = self._thread.submit(
                        _list_if_needed, self._op, self._index, self._waiter
                    )
                self._listing = await asyncio.shield(self._looking)
                self._looking = None
            if not self.stopped:
                self._begin_next()
        return chunk

    def _begin_next(self) -> None:
        entry = self._add_file()
        if entry.error is not None:
            self._go_to(self._index + 1)
            raise blame(self.meter, entry.error)
        self._go_to(self._index)

    def _add_file(self) -> Entry:
        entry = self._entry(len(self._files))
        assert entry is not None
        self._files.append(entry.location)
        self._split = self._split_for(entry)
        return entry

    def on_stop(self) -> None:
        self._waiter.stop()
        super().on_stop()

    def save(self, snapshot: Snapshot) -> State:
        state = super().save(snapshot)
        if self._listing is not None:
            state["listing"] = [self._listing.start, self._listing.summary]
        return state

    async def _restore(self, state: State) -> None:
        if "listing" in state:
            start, before = state["listing"]
            self._listing = now = await self._thread.call(_list, self._op, start, self._waiter)
            if now.summary != before:
                for entry in now.entries:
                    # If a store will not say what it has, the checkpoint may still be good.
                    if entry.error and not isinstance(entry.error, FileNotFoundError):
                        raise entry.error
                raise CheckpointError(
                    f"cannot resume {self.meter.label}: the files in "
                    f"{shown(self._op.files[start].path)} have changed from {before} to "
                    f"{now.summary}. Put back those that were there, or start afresh."
                )
        entries = map(self._entry, range(state["file"]))
        self._files = [entry.location for entry in entries if entry is not None]
        if state["stamp"] is not None:  # The next one had been begun.
            self._add_file()
        await super()._restore(state)


class _ParquetBlockStage(_ParquetStage, BlockReaderStage):
    """The same, for blocks of columns."""
