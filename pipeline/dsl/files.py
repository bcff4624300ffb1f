"""Datasets from files, local or at a URL.

Each format but plain text is imported where it is used, so that `import pipeline` stays quick.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from ops.calls.functions import Function
from ops.calls.map import Map
from ops.calls.steps import Step
from ops.elements.spec import Spec
from ops.extras import require
from ops.files.blocks import byte_blocks
from ops.files.compression import CHOICES
from ops.files.locations import Location, shown
from ops.files.parser import MAX_RECORD_BYTES, Parser
from ops.files.reader import Reader
from ops.files.text import Lines
from ops.operators.containers import Items
from ops.runtime.run import Scope
from ops.runtime.stage import Stage
from pipeline.dsl import checks, file_checks
from pipeline.dsl.base import Base
from pipeline.dsl.file_checks import Compression, Paths, StorageOptions
from pipeline.plan import Node, declare

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

T = TypeVar("T", covariant=True)

_TEXT = Spec((), str)
_BYTES = Spec((), bytes)


class Files(Base[T]):
    @classmethod
    def list_files(
        cls,
        pattern: Paths,
        shuffle: bool = False,
        seed: int | None = None,
        *,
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
        paths = sorted(found)
        files = cls._of(
            Node(
                declare("list_files", name),
                lambda scope: Items(scope, paths),
                arguments={"paths": file_checks.summary(map(Location, paths))},
                cardinality=len(paths),
                spec=_TEXT,
            )
        )
        return files.shuffle(len(paths), seed) if shuffle else files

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
        files = file_checks.locations("paths", paths, storage_options)
        return cls._of(_reader("from_text", name, files, compression, Lines, options, _TEXT))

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
        files = file_checks.locations("paths", paths, storage_options)
        return cls._of(_reader("from_jsonl", name, files, compression, JsonLines, options))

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
        if delimiter is not None and not (
            isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n'
        ):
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
        files = file_checks.locations("paths", paths, storage_options)
        node = _reader("from_csv", name, files, compression, CsvRows, options)
        named = types and {key: kind.__name__ if kind else None for key, kind in types.items()}
        plain = {"columns": named, "na_values": sorted(options["na_values"])}
        node = replace(node, arguments={**node.arguments, **plain})
        return cls._of(_converted(node, converters) if converters else node)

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
        files = file_checks.locations("paths", paths, storage_options)
        node = _reader("from_tfrecord", name, files, compression, TFRecords, options, _BYTES)
        return cls._of(node)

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

        sizes = {
            "record_bytes": checks.integer("record_bytes", record_bytes, least=1),
            "header_bytes": checks.integer("header_bytes", header_bytes, least=0),
            "footer_bytes": checks.integer("footer_bytes", footer_bytes, least=0),
        }
        files = file_checks.locations("paths", paths, storage_options)
        node = _reader("from_fixed_length", name, files, compression, FixedLength, sizes, _BYTES)
        return cls._of(node)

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
        from ops.files import parquet

        require("pyarrow", extra="parquet", feature="Parquet")
        names = None if columns is None else file_checks.column_names(columns)
        size = checks.optional_integer("batch_size", batch_size, least=1)
        files = file_checks.locations("paths", paths, storage_options)

        def build(scope: Scope) -> Stage[Any]:
            if size is None:
                return Reader(scope, files, partial(parquet.row_blocks, names), parquet.Rows)
            return Reader(scope, files, partial(parquet.batch_blocks, names, size), parquet.Batches)

        arguments = {"paths": file_checks.summary(files), "columns": names, "batch_size": size}
        return cls._of(Node(declare("from_parquet", name), build, arguments=arguments))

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
        files = file_checks.locations("paths", paths, storage_options)
        return cls._of(_reader("from_webdataset", name, files, compression, Samples, options))


def _reader(
    operator: str,
    name: str | None,
    files: list[Location],
    compression: Compression,
    parser: Callable[..., Parser],
    options: dict[str, Any],
    spec: Any = None,
) -> Node:
    """The source that feeds the bytes of each file to `parser(path, **options)`."""
    checks.one_of("compression", compression, CHOICES)
    split, new_parser = partial(byte_blocks, compression), partial(parser, **options)
    arguments = {"paths": file_checks.summary(files), "compression": compression}
    # The limit is left out, so that a run which it stopped can resume with a higher one.
    arguments |= {key: value for key, value in options.items() if key != "limit"}
    return Node(
        declare(operator, name),
        lambda scope: Reader(scope, files, split, new_parser),
        arguments=arguments,
        spec=spec,
    )


class _ConvertStep(Step):
    def blamed(self, element: Any) -> None:
        """None, as for any other error of a source."""


def _converted(rows: Node, converters: dict[str, Any]) -> Node:
    """Call the user's converters in a step, which keeps them off the loop if they are slow."""
    from ops.files.cells import apply_converters

    function = Function(partial(apply_converters, converters), unpack=False)
    step, read = _ConvertStep(function, "auto", rows.label), rows.build
    assert read is not None
    return replace(rows, build=lambda scope: Map(scope, read(scope), [step]))
