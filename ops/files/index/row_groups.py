"""Tables that can be read a *group* of rows at a time: Parquet, Arrow IPC and data frames.

Making one finds the size of each group, and blocks meanwhile.
"""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, BinaryIO

from ops.errors import DataError
from ops.files.arrow import ipc, parquet
from ops.files.arrow.cutting import Columns, checked_columns
from ops.files.arrow.frames import Frame
from ops.files.arrow.input import RangeReader
from ops.files.arrow.parquet_folders import Entry, expand
from ops.files.arrow.types import arrow
from ops.files.index.open_files import for_each
from ops.files.locations import Location
from ops.files.parser import Damage, data_error
from ops.files.versions import Stamp
from ops.files.waiting import Waiter
from ops.urls import is_url, shown

Group = list[Any]
"""The record batches of one group. They may still have dictionaries."""


class RowGroupFiles(ABC):
    """Some files, each as it was when this was made."""

    def __init__(self, files: list[Location], columns: Columns) -> None:
        self.files = files
        self._columns = columns
        found = for_each(self._survey, files)
        self.stamps = [stamp for stamp, _ in found]
        self.sizes = [sizes for _, sizes in found]
        """For each file, the number of rows in each of its groups."""

    def _survey(self, location: Location) -> tuple[Stamp, list[int]]:
        with location.open_version() as opened:
            try:
                return opened.stamp()[:3], self._sizes_in(location, opened.file)
            except Damage as error:
                raise data_error(shown(location.path), str(error), line=None) from None

    @abstractmethod
    def _sizes_in(self, location: Location, file: BinaryIO) -> list[int]: ...

    @abstractmethod
    def load(self, number: int, file: BinaryIO, groups: list[int]) -> Iterator[Group]:
        """Each of these groups of one file. It may raise `Damage`."""

    def cost(self, group: Group) -> int:
        """How many bytes it takes to keep this group."""
        return sum(batch.get_total_buffer_size() for batch in group)


class ParquetFiles(RowGroupFiles):
    def __init__(self, entries: list[Entry], columns: Columns) -> None:
        self._partitions = [entry.partition for entry in entries]
        super().__init__([entry.location for entry in entries], columns)

    @classmethod
    def of(cls, paths: list[Location], partitions: bool | None, columns: Columns) -> "ParquetFiles":
        """The files at these paths, of which any may be a folder."""
        entries = expand(paths, partitions, Waiter())
        for entry in entries:
            if entry.error is not None:
                raise entry.error
        return cls(entries, columns)

    def _sizes_in(self, location: Location, file: BinaryIO) -> list[int]:
        with (reader := RangeReader(file)).reporting_damage("Parquet"):
            metadata = parquet.read_footer(reader)
            if metadata.num_columns:  # This checks the names in `columns`.
                self._row_groups(0, reader, metadata)  # All files have the same partition keys.
            return [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]

    def load(self, number: int, file: BinaryIO, groups: list[int]) -> Iterator[Group]:
        with (reader := RangeReader(file)).reporting_damage("Parquet"):
            source = self._row_groups(number, reader, parquet.read_footer(reader))
            if is_url(self.files[number].path):
                source.plan(groups)
            for group in groups:
                yield list(source.read(group))

    def _row_groups(self, number: int, reader: RangeReader, metadata: Any) -> parquet.RowGroups:
        return parquet.RowGroups(reader, metadata, self._columns, self._partitions[number])


class MappedFiles(RowGroupFiles):
    """Local files in Arrow's file format. A group is a record batch."""

    @classmethod
    def of(cls, files: list[Location], columns: Columns) -> "MappedFiles | None":
        """`None` if any is something else. A reader then streams it, or says what is wrong."""
        if all(not is_url(file.path) and os.path.isfile(file.path) for file in files):
            with contextlib.suppress(OSError, DataError):
                return cls(files, columns)
        return None

    def _sizes_in(self, location: Location, file: BinaryIO) -> list[int]:
        with RangeReader(file).reporting_damage("Arrow IPC"), _mapped(location) as source:
            names = checked_columns(arrow().ipc.open_file(source).schema.names, self._columns)
            return list(map(len, ipc.file_batches(source, names[:1])))

    def load(self, number: int, file: BinaryIO, groups: list[int]) -> Iterator[Group]:
        with RangeReader(file).reporting_damage("Arrow IPC"), _mapped(self.files[number]) as source:
            for batch in ipc.file_batches(source, self._columns, groups):
                batch.validate(full=True)  # A damaged offset would crash the process.
                yield [batch]

    def cost(self, group: Group) -> int:
        # What is only mapped is immutable, and takes no memory of ours.
        buffers = [each for column in group[0].columns for each in column.buffers() if each]
        return sum(each.size if each.is_mutable else 200 for each in buffers)


def _mapped(location: Location) -> Any:
    return arrow().memory_map(os.fsencode(location.path))


class WholeFrame(RowGroupFiles):
    """A table in memory, as the only group of its only file."""

    def __init__(self, place: Location, frame: Frame, columns: Columns) -> None:
        self._frame = frame
        super().__init__([place], columns)

    def _sizes_in(self, location: Location, file: BinaryIO) -> list[int]:
        return [self._frame.length() or 0]

    def load(self, number: int, file: BinaryIO, groups: list[int]) -> Iterator[Group]:
        yield list(self._frame.batches(self._columns, 0))
