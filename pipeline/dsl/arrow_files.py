"""Reading and writing the formats that pyarrow handles."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, get_args

from ops.extras import require
from ops.files.arrow.parquet_source import ReadParquet
from ops.files.arrow.source import NoFile, ReadArrow, ReadFrame
from ops.files.parser import Damage
from ops.files.writer import WriteFiles
from pipeline.dsl import checks, file_checks
from pipeline.dsl.base import Base, T, declare
from pipeline.dsl.file_checks import Path, Paths, StorageOptions
from pipeline.dsl.writers import Writers, target_fields, writer_label

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

ParquetCompression: TypeAlias = Literal["snappy", "zstd", "gzip", "brotli", "lz4"]


class ArrowStream(Protocol):
    """A table of any library that speaks Arrow's PyCapsule interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


class ArrowFiles(Writers[T]):
    @classmethod
    def from_parquet(
        cls,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        batch_size: int | None = None,
        partitions: bool | None = None,
        index: bool = False,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[dict[str, Any]]:
        """A dict for each row or, with `batch_size`, of arrays for that many rows of one file.

        Only the `columns` asked for are read, and only a part of one row group at a time. A path
        may be a folder. The `key=value` folders below it give columns; with `partitions=True` so do
        all those in a path, and with `False` none.

        With `index` the dataset is indexed, so `shuffle()` permutes all its rows. This call then
        blocks while it reads each file's footer.

        >>> path = getfixture("tmp_path") / "points.parquet"
        >>> _ = asyncio.run(Dataset.range(3).map(lambda x: {"x": x, "y": -x}).to_parquet(path))
        >>> list(Dataset.from_parquet(path, columns=["y"], batch_size=2))
        [{'y': array([ 0, -1])}, {'y': array([-2])}]
        """
        require("pyarrow", extra="parquet", feature="Parquet")
        if not isinstance(partitions, bool | None):
            raise TypeError(f"partitions must be True, False or None, not {partitions!r:.60}")
        names = None if columns is None else file_checks.column_names(columns)
        size = checks.optional_integer("batch_size", batch_size, least=1)
        files = file_checks.locations("paths", paths, storage_options)
        label = declare("from_parquet", name)
        reader = ReadParquet(label, (), files, names, size, partitions)
        if not isinstance(index, bool):
            raise TypeError("index must be True or False: Parquet needs no file of offsets")
        if not index:
            return cls._of(reader)
        if size is not None:
            raise ValueError("index=True gives rows. For batches, write .shuffle().batch(size).")
        from ops.files.index.row_groups import ParquetFiles
        from ops.files.index.tables import ReadTable

        return cls._of(ReadTable(label, (), (reader,), ParquetFiles.of(files, partitions, names)))

    @classmethod
    def from_arrow(
        cls,
        source: Paths | ArrowStream,
        *,
        columns: Sequence[str] | None = None,
        batch_size: int | None = None,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[dict[str, Any]]:
        """As `from_parquet`, for Arrow IPC files and streams, or for a table or a data frame.

        A local file is mapped into memory. Any object with `__arrow_c_stream__` is a table; if it
        is a `RecordBatchReader`, the dataset can be run only once. Without `batch_size`, tables
        and local files that are not streams are indexed.

        >>> import pyarrow as pa
        >>> list(Dataset.from_arrow(pa.table({"x": [1, 2], "word": ["a", None]})))
        [{'x': 1, 'word': 'a'}, {'x': 2, 'word': None}]
        """
        from ops.files.arrow.cutting import checked_columns
        from ops.files.arrow.frames import frame_of
        from ops.files.index.row_groups import MappedFiles, WholeFrame
        from ops.files.index.tables import ReadTable

        require("pyarrow", extra="parquet", feature="Arrow")
        names = None if columns is None else file_checks.column_names(columns)
        size = checks.optional_integer("batch_size", batch_size, least=1)
        label = declare("from_arrow", name)
        if not hasattr(type(source), "__arrow_c_stream__"):
            files = file_checks.locations("source", _checked_paths(source), storage_options)
            reader = ReadArrow(label, (), files, names, size)
            mapped = None if size else MappedFiles.of(files, names)
            return cls._of(ReadTable(label, (), (reader,), mapped) if mapped else reader)
        if storage_options is not None:
            raise ValueError("storage_options is for URLs, and the source is not one")
        frame = frame_of(source)
        if (present := frame.names()) is not None:
            try:
                checked_columns(present, names)
            except Damage as error:
                raise ValueError(str(error)) from None
        place = NoFile(f"the {type(source).__name__}")
        reader = ReadFrame(label, (), [place], names, size, frame)
        if size or frame.length() is None:
            return cls._of(reader)
        return cls._of(ReadTable(label, (), (reader,), WholeFrame(place, frame, names)))

    async def to_parquet(
        self,
        path: Path,
        *,
        rows_per_file: int | None = None,
        seconds_per_file: checks.Seconds | None = None,
        stop: asyncio.Event | None = None,
        schema: Any = None,
        compression: ParquetCompression | None = "snappy",
        storage_options: StorageOptions = None,
        checkpoint: Path | None = None,
        state: Mapping[str, object] | None = None,
        allow_pickle: bool = False,
        trace: Path | None = None,
        name: str | None = None,
    ) -> int:
        """As `to_jsonl`, for elements that are dicts or dataclasses, each of which is one row.

        The columns' types follow from the values, unless `schema`, a `pyarrow.Schema`, gives them.
        A value that its column would change is a `TypeError`.

        >>> rows = Dataset.range(3).map(lambda x: {"id": x, "vector": np.zeros(4, "float32")})
        >>> asyncio.run(rows.to_parquet(getfixture("tmp_path") / "rows.parquet"))
        3
        """
        from ops.files.arrow.parquet_encoder import ParquetEncoder

        pyarrow = require("pyarrow", extra="parquet", feature="Parquet")
        if not isinstance(schema, pyarrow.Schema | None):
            raise TypeError(f"schema must be a pyarrow.Schema, not a {type(schema).__name__}")
        checks.one_of("compression", compression, (*get_args(ParquetCompression), None))
        files = target_fields(path, storage_options, rows_per_file, seconds_per_file, None)
        encoder = partial(ParquetEncoder, schema, compression)
        op = WriteFiles(writer_label("to_parquet", name), (self._op,), *files, encoder)
        return await self._write(op, stop, checkpoint, state, allow_pickle, trace)


def _checked_paths(source: Any) -> Any:
    """`source`, if it is one path or several, as opposed to data in some other form."""
    if isinstance(source, str | bytes | os.PathLike | Base):
        return source
    if isinstance(source, Iterable) and not (
        isinstance(source, Mapping) or hasattr(source, "read")
    ):
        paths = []
        for path in source:  # No further than the first that is none: a dataset may be endless.
            if not isinstance(path, str | bytes | os.PathLike):
                break
            paths.append(path)
        else:
            return source if isinstance(source, set | frozenset) else paths
    raise TypeError(
        "source must be a path, a list of paths, or one object with __arrow_c_stream__, such as a "
        f"pyarrow.Table or a DataFrame (collect() a lazy one), not this {type(source).__name__}"
        ". For a dataset of Hugging Face or PyTorch, use from_indexable or from_iterable."
    )
