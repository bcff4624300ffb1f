"""Reading and writing the formats that pyarrow handles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ops.extras import require
from ops.files.parquet_source import ReadParquet
from ops.files.writer import WriteFiles
from pipeline.dsl import checks, file_checks
from pipeline.dsl.base import T, declare
from pipeline.dsl.file_checks import Path, Paths, StorageOptions
from pipeline.dsl.writers import Writers, target_fields, writer_label

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


class ArrowFiles(Writers[T]):
    @classmethod
    def from_parquet(
        cls,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        batch_size: int | None = None,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[dict[str, Any]]:
        """A dict for each row or, with `batch_size`, of arrays for that many rows of one file.

        Only the `columns` asked for are read, and only a part of one row group at a time.

        >>> path = getfixture("tmp_path") / "points.parquet"
        >>> _ = asyncio.run(Dataset.range(3).map(lambda x: {"x": x, "y": -x}).to_parquet(path))
        >>> list(Dataset.from_parquet(path, columns=["y"], batch_size=2))
        [{'y': array([ 0, -1])}, {'y': array([-2])}]
        """

        require("pyarrow", extra="parquet", feature="Parquet")
        names = None if columns is None else file_checks.column_names(columns)
        size = checks.optional_integer("batch_size", batch_size, least=1)
        files = file_checks.locations("paths", paths, storage_options)
        return cls._of(ReadParquet(declare("from_parquet", name), (), files, names, size))

    async def to_parquet(
        self,
        path: Path,
        *,
        rows_per_file: int | None = None,
        schema: Any = None,
        storage_options: StorageOptions = None,
        checkpoint: Path | None = None,
        state: Mapping[str, object] | None = None,
        allow_pickle: bool = False,
        name: str | None = None,
    ) -> int:
        """As `to_jsonl`, for elements that are dicts or dataclasses, each of which is one row.

        The columns' types follow from the values, unless `schema`, a `pyarrow.Schema`, gives them.

        >>> rows = Dataset.range(3).map(lambda x: {"id": x, "vector": np.zeros(4, "float32")})
        >>> asyncio.run(rows.to_parquet(getfixture("tmp_path") / "rows.parquet"))
        3
        """
        from ops.files.parquet_encoder import ParquetEncoder

        pyarrow = require("pyarrow", extra="parquet", feature="Parquet")
        if not isinstance(schema, pyarrow.Schema | None):
            raise TypeError(f"schema must be a pyarrow.Schema, not a {type(schema).__name__}")
        target, rows, packing = target_fields(path, storage_options, rows_per_file, None)
        encoder = partial(ParquetEncoder, schema)
        op = WriteFiles(
            writer_label("to_parquet", name), (self._op,), target, rows, packing, encoder
        )
        return await self._write(op, checkpoint, state, allow_pickle)
