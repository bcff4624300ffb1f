"""Datasets from files, local or at a URL.

Each format but plain text is imported where it is used, so that `import pipeline` stays quick.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from ops.elements import Spec
from ops.extras import require
from ops.files.compression import CHOICES
from ops.files.locations import Location, shown
from ops.files.parser import MAX_RECORD_BYTES
from ops.files.reader import ListFiles, ReadCsv, ReadFiles, ReadParquet
from ops.files.text import Lines
from ops.runtime import Label
from pipeline.dsl import checks, file_checks
from pipeline.dsl.base import Base, T, declare
from pipeline.dsl.file_checks import Compression, Paths, StorageOptions

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


_TEXT = Spec((), str)
_BYTES = Spec((), bytes)


class Files(Base[T]):
    @classmethod
    def list_files(
        cls,
        pattern: Paths = checks.MISSING,
        shuffle: bool = False,
        seed: int | None = None,
        *,
        file_pattern: Paths = checks.MISSING,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[str]:
        """The files that match a glob pattern, or any of several, as sorted paths or whole URLs.

        `**` matches any depth of folders. The files are listed once, by this call, which blocks
        meanwhile. A pattern that matches none is a `FileNotFoundError`.

        >>> folder = getfixture("tmp_path")
        >>> for name in ("b.txt", "a.txt", "c.csv"):
        ...     (folder / name).touch()
        >>> [path[-5:] for path in Dataset.list_files(folder / "*.txt")]
        ['a.txt', 'b.txt']
        """
        pattern = checks.either("pattern", pattern, "file_pattern", file_pattern)
        patterns = file_checks.locations("pattern", pattern, storage_options)
        if not patterns:
            raise ValueError("list_files needs at least one pattern")
        checks.optional_integer("seed", seed)
        found: set[str] = set()
        for each in patterns:
            if not (matches := each.matches()):
                advice = " (for those in a folder, add /*)" if os.path.isdir(each.path) else ""
                raise FileNotFoundError(errno.ENOENT, f"No file matches{advice}", shown(each.path))
            found.update(matches)
        files = cls._of(ListFiles(declare("list_files", name), (), sorted(found)))
        return files.shuffle(len(found), seed) if shuffle else files

    @classmethod
    def from_text(
        cls,
        paths: Paths,
        *,
        encoding: str = "utf-8-sig",
        compression: Compression = "infer",
        max_record_bytes: int = MAX_RECORD_BYTES,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[str]:
        r"""The lines of one file or of several in turn, without their ends.

        Like every reader, it holds a few blocks of a file at most and never blocks the loop.
        A bad record is a `DataError` in its place, after which the stream can be read on.

        >>> path = getfixture("tmp_path") / "poem.txt"
        >>> _ = path.write_bytes(b"so much\r\ndepends")
        >>> list(Dataset.from_text(path))
        ['so much', 'depends']
        """
        options = file_checks.text_options(encoding, max_record_bytes)
        source = _source("from_text", name, paths, storage_options, compression)
        return cls._of(ReadFiles(*source, Lines, options, _TEXT))

    @classmethod
    def from_jsonl(
        cls,
        paths: Paths,
        *,
        encoding: str = "utf-8-sig",
        compression: Compression = "infer",
        max_record_bytes: int = MAX_RECORD_BYTES,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        r"""The JSON value on each line. Blank lines are skipped.

        >>> path = getfixture("tmp_path") / "events.jsonl"
        >>> _ = path.write_text('{"id": 1}\n{"id": 2}\n')
        >>> list(Dataset.from_jsonl(path))
        [{'id': 1}, {'id': 2}]
        """
        from ops.files.jsonl import JsonLines

        options = file_checks.text_options(encoding, max_record_bytes)
        source = _source("from_jsonl", name, paths, storage_options, compression)
        return cls._of(ReadFiles(*source, JsonLines, options, None))

    @classmethod
    def from_csv(
        cls,
        paths: Paths,
        *,
        columns: Mapping[str, Callable[..., Any]] | Sequence[str] | None = None,
        delimiter: str | None = None,
        decimal: Literal[".", ","] = ".",
        na_values: Iterable[str] = ("", "NA"),
        skip_rows: int = 0,
        encoding: str = "utf-8-sig",
        compression: Compression = "infer",
        max_record_bytes: int = MAX_RECORD_BYTES,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[dict[str, Any]]:
        r"""A dict for each row that has content, under the names in each file's header.

        No type is guessed: the values are text, unless `columns` maps names to `int`, `float`,
        `bool`, `date`, `datetime`, `str` or a function of the cell. Only those columns are then
        given, with `None` for `na_values` in all but `str`, and the header is the first row
        that has their names, in any case and spacing. The header shows the `delimiter`.

        >>> path = getfixture("tmp_path") / "prices.csv"
        >>> _ = path.write_text("Price list\nItem;Price\ntea;2,5\nmilk;NA\n")
        >>> list(Dataset.from_csv(path, columns={"item": str, "price": float}, decimal=","))
        [{'item': 'tea', 'price': 2.5}, {'item': 'milk', 'price': None}]
        """
        from ops.files.csv import CsvRows

        checks.one_of("decimal", decimal, (".", ","))
        single = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n'
        if not (single or delimiter is None):
            raise ValueError(f"delimiter must be one character, such as ';', not {delimiter!r}")
        types, converters = file_checks.column_types(columns)
        options: dict[str, Any] = {
            "columns": types,
            "delimiter": delimiter,
            "decimal": decimal,
            "na_values": frozenset(map(str.strip, file_checks.texts("na_values", na_values))),
            "skip_rows": checks.integer("skip_rows", skip_rows, least=0),
            **file_checks.text_options(encoding, max_record_bytes),
        }
        source = _source("from_csv", name, paths, storage_options, compression)
        return cls._of(ReadCsv(*source, CsvRows, options, None, converters))

    @classmethod
    def from_tfrecord(
        cls,
        paths: Paths,
        *,
        compression: Compression = "infer",
        max_record_bytes: int = MAX_RECORD_BYTES,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[bytes]:
        """The records of TFRecord files, with their checksums verified. See `parse_example`.

        >>> path = getfixture("tmp_path") / "two.tfrecord"
        >>> _ = asyncio.run(Dataset.from_iterable([b"a", b"b"]).to_tfrecord(path))
        >>> list(Dataset.from_tfrecord(path))
        [b'a', b'b']
        """
        from ops.files.tfrecord import TFRecords, crc32c

        crc32c()
        options = {"limit": file_checks.record_limit(max_record_bytes)}
        source = _source("from_tfrecord", name, paths, storage_options, compression)
        return cls._of(ReadFiles(*source, TFRecords, options, _BYTES))

    @classmethod
    def from_fixed_length(
        cls,
        paths: Paths,
        record_bytes: int,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        *,
        compression: Compression = "infer",
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[bytes]:
        """The records between each file's header and footer. Bytes left over are an error.

        >>> path = getfixture("tmp_path") / "pairs.bin"
        >>> _ = path.write_bytes(b"#aabb")
        >>> list(Dataset.from_fixed_length(path, 2, header_bytes=1))
        [b'aa', b'bb']
        """
        from ops.files.fixed_length import FixedLength

        sizes = {"record_bytes": checks.integer("record_bytes", record_bytes, least=1)}
        sizes["header_bytes"] = checks.integer("header_bytes", header_bytes, least=0)
        sizes["footer_bytes"] = checks.integer("footer_bytes", footer_bytes, least=0)
        source = _source("from_fixed_length", name, paths, storage_options, compression)
        return cls._of(ReadFiles(*source, FixedLength, sizes, _BYTES))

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

    @classmethod
    def from_webdataset(
        cls,
        paths: Paths,
        *,
        compression: Compression = "infer",
        max_record_bytes: int = MAX_RECORD_BYTES,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[dict[str, Any]]:
        """A dict for each run of files in a tar archive whose names agree up to their first dot.

        `"__key__"` is that part of the name, and each extension has its file's bytes.

        >>> import io, tarfile
        >>> path = getfixture("tmp_path") / "shard.tar"
        >>> with tarfile.open(path, "w") as archive:
        ...     for member in map(tarfile.TarInfo, ["cat.jpg", "cat.cls"]):
        ...         archive.addfile(member, io.BytesIO())
        >>> list(Dataset.from_webdataset(path))
        [{'__key__': 'cat', 'jpg': b'', 'cls': b''}]
        """
        from ops.files.webdataset import Samples

        options = {"limit": file_checks.record_limit(max_record_bytes)}
        source = _source("from_webdataset", name, paths, storage_options, compression)
        return cls._of(ReadFiles(*source, Samples, options, None))


def _source(
    operator: str, name: str | None, paths: Paths, storage: StorageOptions, compression: Compression
) -> tuple[Label, tuple[()], list[Location], Compression]:
    """The first fields of `ReadFiles`, checked."""
    checks.one_of("compression", compression, CHOICES)
    return declare(operator, name), (), file_checks.locations("paths", paths, storage), compression
