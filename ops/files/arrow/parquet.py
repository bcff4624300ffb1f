"""Reads Parquet. pyarrow decodes it in the thread, a part of a row group at a time."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO

from ops.files.arrow import int96
from ops.files.arrow.cutting import (
    MAX_BLOCK_ROWS,
    Columns,
    checked_columns,
    plain_blocks,
)
from ops.files.arrow.input import Cursor, RangeReader
from ops.files.arrow.parquet_folders import PartitionValue
from ops.files.arrow.parquet_steps import Steps
from ops.files.arrow.types import arrow, children
from ops.files.parser import Damage
from ops.files.signatures import HEAD_BYTES, Format, refuse_other_formats
from ops.pieces import Pacer
from ops.urls import is_url

_BUFFER_BYTES = 2**18


def row_blocks(
    columns: Columns,
    partition: Mapping[str, PartitionValue],
    path: str,
    file: BinaryIO,
    offset: int,
) -> Iterator[Any]:
    """The `Split` for rows: Arrow record batches. Row groups before `offset` are not read."""
    reader = RangeReader(file)
    with reader.reporting_damage("Parquet"):
        metadata = read_footer(reader)
        if not (metadata.num_columns or metadata.num_rows):  # What an empty run writes.
            return
        source = RowGroups(reader, metadata, columns, partition)
        first = 0
        while first < metadata.num_row_groups and offset >= metadata.row_group(first).num_rows:
            offset -= metadata.row_group(first).num_rows
            first += 1
        numbers = range(first, metadata.num_row_groups)
        if is_url(path):
            source.plan(numbers)
        for number in numbers:
            yield from plain_blocks(source.read(number), offset)
            offset = 0


def read_footer(reader: RangeReader) -> Any:
    """The file's metadata. pyarrow would fetch 64 KiB for it, however small it is."""
    pa, size = arrow(), reader.size()
    tail = reader.read(max(0, size - 8), min(8, size))
    length = int.from_bytes(tail[:4], "little")
    if tail[4:] == b"PARE":
        raise Damage("the file is encrypted. Open it with pyarrow.parquet, and use from_arrow.")
    if tail[4:] != b"PAR1" or length > size - 12:
        refuse_other_formats(reader.read(0, min(size, HEAD_BYTES)), {Format.PARQUET})
        raise Damage("the file is cut short, or is not Parquet: it does not end in a footer")
    footer = reader.read(size - 8 - length, length)
    return pa.parquet.read_metadata(pa.BufferReader(b"PAR1" + footer + tail))


class RowGroups:
    """The chosen columns of one file, from which any row group can be read.

    Parquet stores *leaves*: a nested column has several. A *chunk* is one leaf of one row group.
    """

    def __init__(
        self,
        reader: RangeReader,
        metadata: Any,
        columns: Columns,
        partition: Mapping[str, PartitionValue],
    ) -> None:
        self._reader = reader
        self._metadata = metadata
        self._decoders: dict[str, tuple[Any, Any]] = {}
        plain = self._decoder("main")
        stored = plain.schema_arrow.names
        self._partition = {key: value for key, value in partition.items() if key not in stored}
        self._names = checked_columns([*stored, *self._partition], columns)
        wanted = set(self._names)
        owners = {leaf: path[0] for leaf, path in enumerate(plain.column_paths)}
        self._leaves = [leaf for leaf, name in owners.items() if name in wanted]
        self._schemas = {leaf: metadata.schema.column(leaf) for leaf in self._leaves}
        times = {owners[i] for i in self._leaves if self._schemas[i].physical_type == "INT96"}
        self._int96_leaves = [leaf for leaf in self._leaves if owners[leaf] in times]

    def _decoder(self, role: str, **options: Any) -> Any:
        """pyarrow's reader for this role. Any but the main one reads ahead of that."""
        options = {name: value for name, value in options.items() if value}
        if role not in self._decoders or self._decoders[role][0] != options:
            file = arrow().parquet.ParquetFile(
                Cursor(self._reader, again=role != "main"),
                metadata=self._metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                **options,
            )
            self._decoders[role] = options, file.reader
        return self._decoders[role][1]

    def _chunks(self, number: int) -> dict[int, Any]:
        group = self._metadata.row_group(number)
        return {leaf: group.column(leaf) for leaf in self._leaves}

    def plan(self, numbers: Sequence[int]) -> None:
        """Have the chunks of these row groups fetched in few requests, as they are needed."""
        ranges, pacer, size = list[range](), Pacer(), self._reader.size()
        for number in numbers:
            ranges += map(_byte_range, self._chunks(number).values())
            pacer.pause()
        inside = [each for each in ranges if 0 <= each.start < each.stop <= size]
        self._reader.plan(inside, len(self._leaves))

    def read(self, number: int) -> Iterator[Any]:
        """One row group, as record batches of bounded size, in which dictionaries may remain."""
        pa, count = arrow(), self._metadata.row_group(number).num_rows
        batches = self._decode(number, count) if self._leaves and count else _no_columns(count)
        for batch in batches:
            for key, value in self._partition.items():
                if key in self._names:
                    constant = pa.scalar(value.value, value.type_name)
                    batch = batch.append_column(key, pa.repeat(constant, len(batch)))
            count -= len(batch)
            yield batch.select(self._names)
        if count:
            raise Damage(f"the file is damaged: row group {number} lacks {count} of its rows")

    def _decode(self, number: int, count: int) -> Iterator[Any]:
        chunks = self._chunks(number)
        self._reader.drop_before(min(_byte_range(chunk).start for chunk in chunks.values()))
        steps = Steps(count, chunks, self._schemas, partial(self._dictionary, number))
        main = self._decoder("main", read_dictionary=steps.encoded)
        decoders = {main: self._leaves}
        if self._int96_leaves:
            coarse = self._decoder(
                "int96", read_dictionary=steps.encoded, coerce_int96_timestamp_unit="ms"
            )
            decoders = {coarse: self._int96_leaves} | decoders
        readings = [
            decoder.iter_batches(steps.rows, [number], leaves, use_threads=False)
            for decoder, leaves in decoders.items()
        ]
        for *times, batch in zip(*readings, strict=False):
            for name in times[0].schema.names if times else ():
                exact = int96.combine(batch[name], times[0][name])
                batch = batch.set_column(batch.schema.get_field_index(name), name, exact)
            steps.learn_from(batch)
            for decoder in decoders:
                decoder.set_batch_size(steps.rows)
            yield batch

    def _dictionary(self, number: int, leaf: int) -> Any:
        """The dictionary of one chunk, or `None`."""
        decoder = self._decoder("dictionary", read_dictionary=self._leaves)
        for batch in decoder.iter_batches(1, [number], [leaf], use_threads=False):
            # It comes with the first value, and the rows before that may have none.
            if (dictionary := _dictionary_in(batch.column(0))) is None or len(dictionary):
                return dictionary
            decoder.set_batch_size(1024)
        return None


def _dictionary_in(column: Any) -> Any:
    """The dictionary of a column that has one leaf, or `None` if it has none."""
    while column.type.num_fields:
        column = children(column)[0]
    return getattr(column, "dictionary", None)


def _no_columns(count: int) -> Iterator[Any]:
    pa = arrow()
    for start in range(0, count, MAX_BLOCK_ROWS):
        yield pa.record_batch({"": pa.nulls(min(MAX_BLOCK_ROWS, count - start))}).select([])


def _byte_range(chunk: Any) -> range:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return range(start, start + chunk.total_compressed_size)
