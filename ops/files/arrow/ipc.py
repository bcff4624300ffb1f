"""Reads Arrow IPC, in its file format (Feather) or its stream format."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from ops.files.arrow.cutting import Columns, checked_columns, plain_blocks
from ops.files.arrow.input import MOST_REQUEST_BYTES, Cursor, RangeReader
from ops.files.arrow.types import arrow
from ops.files.parser import Damage
from ops.files.signatures import HEAD_BYTES, Format, refuse_other_formats
from ops.urls import is_url

_FILE_START = b"ARROW1"
_STREAM_START = b"\xff\xff\xff\xff"


def row_blocks(columns: Columns, path: str, file: BinaryIO, offset: int) -> Iterator[Any]:
    """The `Split` for rows: Arrow record batches."""
    pa, reader = arrow(), RangeReader(file)
    with reader.reporting_damage("Arrow IPC"), contextlib.ExitStack() as stack:
        is_stream = not file.seekable() or _is_stream(reader)
        if not is_url(path) and os.path.isfile(path):
            # Batches that are still in use keep the mapping alive after it is closed.
            source = stack.enter_context(pa.memory_map(os.fsencode(path)))
        elif is_stream:
            source = pa.BufferedInputStream(pa.PythonFile(Cursor(reader), "r"), MOST_REQUEST_BYTES)
        else:
            source = Cursor(reader)
        batches = (_stream_batches if is_stream else file_batches)(source, columns)
        yield from plain_blocks(_validated(batches, offset), offset)


def _is_stream(reader: RangeReader) -> bool:
    start = reader.read(0, len(_FILE_START))
    if start.startswith(b"FEA1"):
        raise Damage("the file is Feather version 1. Load it with pyarrow.feather.read_table.")
    if not start.startswith((_FILE_START, _STREAM_START)):
        refuse_other_formats(reader.read(0, HEAD_BYTES), {Format.ARROW})
        raise Damage("the file is not Arrow IPC: it starts like neither a file nor a stream")
    return start != _FILE_START


def _stream_batches(source: Any, columns: Columns) -> Iterator[Any]:
    stream = arrow().ipc.open_stream(source)
    names = checked_columns(stream.schema.names, columns)
    for batch in stream:
        yield batch.select(names)


def file_batches(source: Any, columns: Columns, numbers: list[int] | None = None) -> Iterator[Any]:
    """The record batches with these numbers, or all. They have not been validated."""
    ipc = arrow().ipc
    schema = ipc.open_file(source).schema
    names = checked_columns(schema.names, columns)
    fields = sorted(map(schema.get_field_index, columns or ()))
    options = ipc.IpcReadOptions(included_fields=fields, use_threads=False)
    file = ipc.open_file(source, options=options)
    for number in range(file.num_record_batches) if numbers is None else numbers:
        yield file.get_batch(number).select(names)


def _validated(batches: Iterator[Any], offset: int) -> Iterator[Any]:
    """Arrow trusts the offsets in a file, and one that is damaged would crash the process."""
    for batch in batches:
        if (offset := offset - len(batch)) < 0:
            batch.validate(full=True)
        yield batch
