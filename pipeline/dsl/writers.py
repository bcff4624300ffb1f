"""Running a dataset into files. As for the readers, each format is imported where it is used."""

import asyncio
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, cast

from ops.files.compression import CHOICES, resolve
from ops.files.encoders import ByteEncoder
from ops.files.locations import Location
from ops.files.writer import SHARD, WriteFiles, WriterStage
from ops.plan import INFINITE, Plan
from ops.runtime import Label, compat
from pipeline.dsl import checks
from pipeline.dsl.base import Base, T, declare
from pipeline.dsl.file_checks import Compression, Path, StorageOptions, locations
from pipeline.stream import Options, Stream

_NOT_THE_USERS = ("pipeline", "asyncio", "anyio", "uvloop")


class Writers(Base[T]):
    async def to_jsonl(
        self,
        path: Path,
        *,
        rows_per_file: int | None = None,
        seconds_per_file: checks.Seconds | None = None,
        stop: asyncio.Event | None = None,
        nan: Literal["NaN", "null"] = "NaN",
        compression: Compression = "infer",
        storage_options: StorageOptions = None,
        checkpoint: Path | None = None,
        state: Mapping[str, object] | None = None,
        allow_pickle: bool = False,
        trace: Path | None = None,
        name: str | None = None,
    ) -> int:
        """Write each element as a line of JSON, and return how many there were.

        A file is complete when it has `rows_per_file` elements, or `seconds_per_file` after its
        first, and `"{shard}"` in the path becomes its number. A local file appears whole or not at
        all. Setting `stop` finishes the run gracefully, and completes the last file.

        With `checkpoint`, which is saved with `state` after each file, a run that was stopped in
        any way resumes with no row lost or written twice. Without it, each run starts at file 0.
        With `nan="null"` the output is strict JSON, which every reader takes. `trace` is that of
        `open`.

        >>> folder = getfixture("tmp_path")
        >>> asyncio.run(Dataset.range(3).to_jsonl(folder / "{shard}.jsonl", rows_per_file=2))
        3
        >>> sorted(file.name for file in folder.iterdir())
        ['00000.jsonl', '00001.jsonl']
        """
        from ops.files.jsonl import json_lines

        files = target_fields(path, storage_options, rows_per_file, seconds_per_file, compression)
        checks.one_of("nan", nan, ("NaN", "null"))
        encoder = partial(ByteEncoder, partial(json_lines, nan=nan), files.compression)
        op = WriteFiles(writer_label("to_jsonl", name), (self._op,), *files, encoder)
        return await self._write(op, stop, checkpoint, state, allow_pickle, trace)

    async def to_tfrecord(
        self,
        path: Path,
        *,
        rows_per_file: int | None = None,
        seconds_per_file: checks.Seconds | None = None,
        stop: asyncio.Event | None = None,
        compression: Compression = "infer",
        storage_options: StorageOptions = None,
        checkpoint: Path | None = None,
        state: Mapping[str, object] | None = None,
        allow_pickle: bool = False,
        trace: Path | None = None,
        name: str | None = None,
    ) -> int:
        """As `to_jsonl`, for elements that are bytes, such as those of `encode_example`.

        >>> examples = Dataset.range(3).map(lambda x: encode_example({"x": x}))
        >>> asyncio.run(examples.to_tfrecord(getfixture("tmp_path") / "x.tfrecord"))
        3
        """
        from ops.files.tfrecord import crc32c, framed

        crc32c()
        files = target_fields(path, storage_options, rows_per_file, seconds_per_file, compression)
        encoder = partial(ByteEncoder, framed, files.compression)
        op = WriteFiles(writer_label("to_tfrecord", name), (self._op,), *files, encoder)
        return await self._write(op, stop, checkpoint, state, allow_pickle, trace)

    async def _write(
        self, op: WriteFiles, stop: Any, checkpoint: Any, state: Any, allow_pickle: bool, trace: Any
    ) -> int:
        if not isinstance(stop, asyncio.Event | None):
            raise TypeError(f"stop must be an asyncio.Event, not a {type(stop).__name__}")
        if not op.rotates and stop is None and self._op.properties.cardinality == INFINITE:
            raise ValueError(
                "an endless dataset never completes a file: pass rows_per_file=, "
                "seconds_per_file= or stop="
            )
        if stop is not None and checkpoint is not None:
            _check_sharded(op.target, "going on from a checkpoint after stop")
        given = Options(checkpoint=checkpoint, allow_pickle=allow_pickle, trace=trace)
        # It counts as a run of `self`.
        async with Stream[int](Plan(op), self._epochs, checks.run_options(given, state)) as stream:
            if stop is not None:
                await stream._finish_on(stop)
            while True:
                more = await stream._pull(1)
                # At the end too: functions may have run for elements that were then dropped.
                await stream._save_progress(optional=bool(more))
                if not more:
                    return cast(WriterStage, stream._root).written


def writer_label(operator: str, name: str | None) -> Label:
    """A writer that is a task of its own is called by the loop: name the line that runs that."""
    frame = compat.calling_frame(1)
    while frame.f_back and str(frame.f_globals.get("__package__")).split(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    return declare(operator, name)._replace(file=frame.f_code.co_filename, line=frame.f_lineno)


class TargetFields(NamedTuple):
    """The fields of `WriteFiles` that say where the elements go."""

    target: Location
    rows_per_file: int | None
    seconds_per_file: float | None
    compression: str | None


def target_fields(
    path: Path,
    storage_options: StorageOptions,
    rows_per_file: int | None,
    seconds_per_file: checks.Seconds | None,
    compression: Compression,
) -> TargetFields:
    """The arguments that all writers share, checked."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a path or a URL, not a {type(path).__name__}")
    [target] = locations("path", path, storage_options)
    checks.one_of("compression", compression, CHOICES)
    rows = checks.optional_integer("rows_per_file", rows_per_file, least=1)
    if rows is not None:
        _check_sharded(target, "rows_per_file")
    if seconds_per_file is not None:
        seconds_per_file = checks.seconds("seconds_per_file", seconds_per_file, positive=True)
        _check_sharded(target, "seconds_per_file")
    return TargetFields(target, rows, seconds_per_file, resolve(compression, target.path))


def _check_sharded(target: Location, reason: str) -> None:
    if not SHARD.search(target.path):
        raise ValueError(f'{reason} needs "{{shard}}" in the path, as in "part-{{shard}}.x"')
