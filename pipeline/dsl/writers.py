"""Running a dataset into files. As for the readers, each format is imported where it is used."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from ops.extras import require
from ops.files.compression import CHOICES, resolve
from ops.files.encoders import ByteEncoder, FileEncoder
from ops.files.locations import Location, shown
from ops.files.writer import SHARD, Writer
from ops.runtime.run import Scope
from ops.runtime.stage import Source
from pipeline.dsl import checks
from pipeline.dsl.base import Base
from pipeline.dsl.file_checks import Compression, Path, StorageOptions, locations
from pipeline.plan import INFINITE, declare

T = TypeVar("T", covariant=True)


class Writers(Base[T]):
    async def to_jsonl(
        self,
        path: Path,
        *,
        rows_per_file: int | None = None,
        compression: Compression = "infer",
        storage_options: StorageOptions = None,
        checkpoint: Path | None = None,
        state: Mapping[str, object] | None = None,
        allow_pickle: bool = False,
        name: str | None = None,
    ) -> int:
        """Write each element as a line of JSON, and return how many there were.

        With `rows_per_file`, `"{shard}"` in the path becomes each file's number. A local file
        appears whole or not at all. With `checkpoint`, which is saved with `state` after each
        file, a run that was stopped in any way resumes with no row lost or written twice.

        >>> folder = getfixture("tmp_path")
        >>> asyncio.run(Dataset.range(3).to_jsonl(folder / "{shard}.jsonl", rows_per_file=2))
        3
        >>> sorted(file.name for file in folder.iterdir())
        ['00000.jsonl', '00001.jsonl']
        """
        from ops.files.jsonl import json_lines

        target = _target(path, storage_options)
        packing = _packing(compression, target)
        return await self._write(
            "to_jsonl",
            name,
            target,
            rows_per_file,
            lambda: ByteEncoder(json_lines, packing),
            {"compression": packing},
            {"checkpoint": checkpoint, "state": state, "allow_pickle": allow_pickle},
        )

    async def to_tfrecord(
        self,
        path: Path,
        *,
        rows_per_file: int | None = None,
        compression: Compression = "infer",
        storage_options: StorageOptions = None,
        checkpoint: Path | None = None,
        state: Mapping[str, object] | None = None,
        allow_pickle: bool = False,
        name: str | None = None,
    ) -> int:
        """As `to_jsonl`, for elements that are bytes, such as those of `encode_example`.

        >>> examples = Dataset.range(3).map(lambda x: encode_example({"x": x}))
        >>> asyncio.run(examples.to_tfrecord(getfixture("tmp_path") / "x.tfrecord"))
        3
        """
        from ops.files.tfrecord import crc32c, framed

        crc32c()
        target = _target(path, storage_options)
        packing = _packing(compression, target)
        return await self._write(
            "to_tfrecord",
            name,
            target,
            rows_per_file,
            lambda: ByteEncoder(framed, packing),
            {"compression": packing},
            {"checkpoint": checkpoint, "state": state, "allow_pickle": allow_pickle},
        )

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
        return await self._write(
            "to_parquet",
            name,
            _target(path, storage_options),
            rows_per_file,
            lambda: ParquetEncoder(schema),
            {},  # Not the schema, so that a run which failed for want of one can resume with it.
            {"checkpoint": checkpoint, "state": state, "allow_pickle": allow_pickle},
        )

    async def _write(
        self,
        operator: str,
        name: str | None,
        target: Location,
        rows_per_file: int | None,
        new_encoder: Callable[[], FileEncoder],
        arguments: dict[str, Any],
        resuming: dict[str, Any],
    ) -> int:
        rows = checks.optional_integer("rows_per_file", rows_per_file, least=1)
        if rows and not SHARD.search(target.path):
            raise ValueError('rows_per_file needs "{shard}" in the path, as in "part-{shard}.x"')
        if not rows and self._node.cardinality == INFINITE:
            raise ValueError("an endless dataset never completes a file: pass rows_per_file=")

        def build(scope: Scope, source: Source) -> Writer:
            return Writer(scope, source(scope), target, rows, new_encoder())

        arguments = {"path": shown(target.path), "rows_per_file": rows, **arguments}
        files = self._then(declare(operator, name), build, arguments=arguments)
        async with files.open(**resuming) as stream:
            while True:
                more = await stream._pull(1)
                # At the end too: functions may have run for elements that were then dropped.
                if resuming["checkpoint"] is not None:
                    await stream.save()
                if not more:
                    return cast(Writer, stream._root).written


def _target(path: Path, storage_options: StorageOptions) -> Location:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a path or a URL, not a {type(path).__name__}")
    return locations("path", path, storage_options)[0]


def _packing(compression: Compression, target: Location) -> str | None:
    checks.one_of("compression", compression, CHOICES)
    return resolve(compression, target.path)
