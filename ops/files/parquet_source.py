"""The operator behind `from_parquet`."""

from functools import partial

from ops.files.reader import FileSource, ReaderStage
from ops.runtime import Scope, Stage


class ReadParquet(FileSource):
    """Gives rows or, with `batch_size`, batches of arrays."""

    columns: list[str] | None
    batch_size: int | None

    def lower(self, scope: Scope) -> Stage:
        from ops.files import parquet  # Not at the top, so that importing stays quick.

        if self.batch_size is None:
            split = partial(parquet.row_blocks, self.columns)
            return ReaderStage(scope, self, split, parquet.Rows)
        split = partial(parquet.batch_blocks, self.columns, self.batch_size)
        return ReaderStage(scope, self, split, parquet.Batches)
