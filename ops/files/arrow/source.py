"""The operators behind `from_arrow`."""

import contextlib
import io
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from ops.files.block_reader import BlockReaderStage
from ops.files.blocks import Split
from ops.files.locations import Location
from ops.files.reader import FileSource, ReaderStage
from ops.files.versions import OpenFile
from ops.files.waiting import Waiter
from ops.plan import UNKNOWN, ColumnSource, Properties, opaque
from ops.runtime import Scope, Stage

if TYPE_CHECKING:
    from ops.files.arrow.frames import Frame


class ReadArrow(FileSource, ColumnSource):
    """Gives the rows of IPC files or, with `batch_size`, batches of arrays."""

    columns: list[str] | None
    batch_size: int | None

    @property
    def keeps_columns(self) -> bool:  # type: ignore[override]
        return self.batch_size is None

    def row_blocks(self) -> Split:
        """What cuts a file into blocks of rows."""
        from ops.files.arrow import ipc  # Not at the top, so that importing stays quick.

        return partial(ipc.row_blocks, self.columns)

    def lower(self, scope: Scope) -> Stage:
        from ops.files.arrow.convert import Batches, Rows, batch_blocks

        if self.batch_size is None:
            return ReaderStage(scope, self, self.row_blocks(), Rows)
        split = partial(batch_blocks, self.row_blocks(), self.batch_size)
        return ReaderStage(scope, self, split, Batches)

    def lower_to_blocks(self, scope: Scope) -> Stage:
        from ops.files.arrow.columns import ColumnBlocks, as_blocks

        split = partial(as_blocks, self.row_blocks())
        return BlockReaderStage(scope, self, split, ColumnBlocks)


class NoFile(Location):
    """Stands where the reader expects a file. Its path is how messages refer to the data.

    Its stamp is empty, since there is nothing to check.
    """

    @contextlib.contextmanager
    def open_version(self, waiter: Waiter | None = None) -> Iterator[OpenFile]:
        yield OpenFile(io.BytesIO(), list, lambda: None)


class ReadFrame(ReadArrow):
    """The same for an object with `__arrow_c_stream__`. Its one file is a `NoFile`."""

    frame: "Frame" = opaque()

    holds_data = True

    def derive(self, given: Properties) -> Properties:
        rows = self.frame.length()
        return Properties(UNKNOWN if rows is None else -(-rows // (self.batch_size or 1)))

    def arguments(self) -> dict[str, Any]:
        shape = {"rows": self.frame.length(), "columns": self.columns or self.frame.names()}
        return super().arguments() | {"paths": None} | shape

    def row_blocks(self) -> Split:
        return partial(self.frame.row_blocks, self.columns)
