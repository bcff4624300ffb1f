"""Datasets from files, local or at a URL.

Each format but plain text is imported where it is used, so that `import pipeline` stays quick.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ops.elements import Spec
from ops.files.compression import CHOICES
from ops.files.listing import ListFiles, find_files
from ops.files.locations import Location
from ops.files.parser import MAX_RECORD_BYTES
from ops.files.reader import ReadFiles
from ops.files.text import Lines
from ops.plan import Op
from ops.runtime import Label
from pipeline.dsl import checks, file_checks
from pipeline.dsl.base import Base, T, declare
from pipeline.dsl.file_checks import Compression, Path, Paths, StorageOptions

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
        found = find_files(patterns)
        files = cls._of(ListFiles(declare("list_files", name), (), found))
        return files.shuffle(len(found), seed) if shuffle else files

    @classmethod
    def from_text(
        cls,
        paths: Paths,
        *,
        encoding: str = "utf-8-sig",
        compression: Compression = "infer",
        max_record_bytes: int = MAX_RECORD_BYTES,
        index: Path | None = None,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[str]:
        r"""The lines of one file or of several in turn, without their ends.

        Like every reader, it holds a few blocks of a file at most and never blocks the loop.
        A bad record is a `DataError` in its place, after which the stream can be read on.

        With `index`, the path of a file of offsets, the dataset is indexed: `shuffle()` permutes
        all its records. This call then blocks while it checks that file, or builds it.

        >>> path = getfixture("tmp_path") / "poem.txt"
        >>> _ = path.write_bytes(b"so much\r\ndepends")
        >>> list(Dataset.from_text(path))
        ['so much', 'depends']
        """
        options = file_checks.text_options(encoding, max_record_bytes)
        source = source_fields("from_text", name, paths, storage_options, compression)
        return cls._of(
            _with_index(ReadFiles(*source, Lines, options, _TEXT), index, storage_options)
        )

    @classmethod
    def from_jsonl(
        cls,
        paths: Paths,
        *,
        encoding: str = "utf-8-sig",
        compression: Compression = "infer",
        max_record_bytes: int = MAX_RECORD_BYTES,
        index: Path | None = None,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        r"""The JSON value on each line. Blank lines are skipped. For `index`, see `from_text`.

        >>> path = getfixture("tmp_path") / "events.jsonl"
        >>> _ = path.write_text('{"id": 1}\n{"id": 2}\n')
        >>> list(Dataset.from_jsonl(path))
        [{'id': 1}, {'id': 2}]
        """
        from ops.files.jsonl import JsonLines

        options = file_checks.text_options(encoding, max_record_bytes)
        source = source_fields("from_jsonl", name, paths, storage_options, compression)
        return cls._of(
            _with_index(ReadFiles(*source, JsonLines, options, None), index, storage_options)
        )

    @classmethod
    def from_json(
        cls,
        paths: Paths,
        *,
        encoding: str = "utf-8-sig",
        compression: Compression = "infer",
        max_record_bytes: int = MAX_RECORD_BYTES,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """The items of the JSON array that each file is. Only an item need fit in memory.

        >>> path = getfixture("tmp_path") / "events.json"
        >>> _ = path.write_text('[{"id": 1}, {"id": 2}]')
        >>> list(Dataset.from_json(path))
        [{'id': 1}, {'id': 2}]
        """
        from ops.files.json_array import JsonItems

        options = file_checks.text_options(encoding, max_record_bytes)
        source = source_fields("from_json", name, paths, storage_options, compression)
        return cls._of(ReadFiles(*source, JsonItems, options, None))

    @classmethod
    def from_tfrecord(
        cls,
        paths: Paths,
        *,
        compression: Compression = "infer",
        max_record_bytes: int = MAX_RECORD_BYTES,
        index: Path | None = None,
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
        source = source_fields("from_tfrecord", name, paths, storage_options, compression)
        return cls._of(
            _with_index(ReadFiles(*source, TFRecords, options, _BYTES), index, storage_options)
        )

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
        source = source_fields("from_fixed_length", name, paths, storage_options, compression)
        return cls._of(ReadFiles(*source, FixedLength, sizes, _BYTES))

    @classmethod
    def from_webdataset(
        cls,
        paths: Paths,
        *,
        compression: Compression = "infer",
        max_record_bytes: int = MAX_RECORD_BYTES,
        index: Path | None = None,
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
        source = source_fields("from_webdataset", name, paths, storage_options, compression)
        return cls._of(
            _with_index(ReadFiles(*source, Samples, options, None), index, storage_options)
        )


def source_fields(
    operator: str, name: str | None, paths: Paths, storage: StorageOptions, compression: Compression
) -> tuple[Label, tuple[()], list[Location], Compression]:
    """The first fields of `ReadFiles`, checked."""
    checks.one_of("compression", compression, CHOICES)
    files = file_checks.locations("paths", paths, storage, compression)
    return declare(operator, name), (), files, compression


def _with_index(reader: ReadFiles, index: Path | None, storage: StorageOptions) -> Op:
    if index is None:
        return reader
    if not isinstance(index, str | os.PathLike):
        raise TypeError(f'index must be the path of a file, such as "corpus.index", not {index!r}')
    from ops.files.index.records import indexed

    return indexed(reader, *file_checks.locations("index", index, storage))
