"""Datasets from files, local or at a URL."""

from __future__ import annotations

import codecs
import errno
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

import numpy as np

from ops.extras import require
from ops.files import cells, parquet
from ops.files.blocks import byte_blocks
from ops.files.compression import CHOICES
from ops.files.csv import CsvRows
from ops.files.fixed_length import FixedLength
from ops.files.jsonl import JsonLines
from ops.files.locations import Location, shown
from ops.files.parser import MAX_RECORD_BYTES, Parser
from ops.files.reader import Reader
from ops.files.text import Lines
from ops.files.tfrecord import TFRecords, crc32c
from ops.files.webdataset import Samples
from ops.kernels.spec import Spec
from ops.runtime.functions import Function
from ops.runtime.run import Scope
from ops.runtime.stage import Stage
from ops.runtime.steps import Step
from ops.stages.containers import Items
from ops.stages.map import Map
from pipeline.dsl import checks
from pipeline.dsl.base import Base
from pipeline.plan import Node, declare

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

T = TypeVar("T", covariant=True)

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path]
Compression: TypeAlias = Literal["infer", "gzip", "zlib", "bz2", "xz", "zstd"] | None
StorageOptions: TypeAlias = Mapping[str, Any] | None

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
        patterns = locations("pattern", pattern, storage_options)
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
                arguments={"paths": _summary(paths)},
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
        options = {"encoding": _encoding(encoding), "limit": _limit(max_record_bytes)}
        files = locations("paths", paths, storage_options)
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
        options = {"encoding": _encoding(encoding), "limit": _limit(max_record_bytes)}
        files = locations("paths", paths, storage_options)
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
        checks.one_of("decimal", decimal, (".", ","))
        if delimiter is not None and not (
            isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n'
        ):
            raise ValueError(f"delimiter must be one character, such as ';', not {delimiter!r}")
        types, converters = _column_types(columns)
        options: dict[str, Any] = {
            "columns": types,
            "delimiter": delimiter,
            "decimal": decimal,
            "na_values": frozenset(map(str.strip, _texts("na_values", na_values))),
            "skip_rows": checks.integer("skip_rows", skip_rows, least=0),
            "encoding": _encoding(encoding),
            "limit": _limit(max_record_bytes),
        }
        files = locations("paths", paths, storage_options)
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
        crc32c()
        options = {"limit": _limit(max_record_bytes)}
        files = locations("paths", paths, storage_options)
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
        sizes = {
            "record_bytes": checks.integer("record_bytes", record_bytes, least=1),
            "header_bytes": checks.integer("header_bytes", header_bytes, least=0),
            "footer_bytes": checks.integer("footer_bytes", footer_bytes, least=0),
        }
        files = locations("paths", paths, storage_options)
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
        require("pyarrow", extra="parquet", feature="Parquet")
        names = None if columns is None else _names(columns)
        size = checks.optional_integer("batch_size", batch_size, least=1)
        files = locations("paths", paths, storage_options)

        def build(scope: Scope) -> Stage[Any]:
            if size is None:
                return Reader(scope, files, partial(parquet.row_blocks, names), parquet.Rows)
            return Reader(scope, files, partial(parquet.batch_blocks, names, size), parquet.Batches)

        paths = _summary([file.path for file in files])
        arguments = {"paths": paths, "columns": names, "batch_size": size}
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
        options = {"limit": _limit(max_record_bytes)}
        files = locations("paths", paths, storage_options)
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
    arguments = {"paths": _summary([file.path for file in files]), "compression": compression}
    # The limit is left out, so that a run which it stopped can resume with a higher one.
    arguments |= {key: value for key, value in options.items() if key != "limit"}
    return Node(
        declare(operator, name),
        lambda scope: Reader(scope, files, split, new_parser),
        arguments=arguments,
        spec=spec,
    )


def locations(name: str, paths: Any, storage_options: StorageOptions) -> list[Location]:
    """Check a path, a URL or several."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
    if isinstance(paths, str | bytes | os.PathLike):
        paths = [paths]
    elif isinstance(paths, Base):
        raise TypeError(
            f"{name} cannot be a Dataset. To read the files that one gives, write "
            "files.flat_map(Dataset.from_text), or use interleave."
        )
    elif isinstance(paths, set | frozenset):
        paths = sorted(paths, key=str)
    elif not isinstance(paths, Iterable) or hasattr(paths, "read"):
        raise TypeError(f"{name} must be a path, a URL or a list, not a {type(paths).__name__}")
    return [Location(str(os.fsdecode(path)), storage_options) for path in paths]


def _summary(paths: list[str]) -> str:
    """A short text that differs for another list of paths."""
    if len(paths) < 2:
        return shown("".join(paths))
    checksum = zlib.crc32(os.fsencode("\0".join(map(shown, paths))))
    return f"{shown(paths[0])} and {len(paths) - 1} more ({checksum:08x})"


def _texts(name: str, values: Any) -> list[str]:
    if isinstance(values, str):
        raise TypeError(f"{name} must be a list of str: write {name}=[{values!r}]")
    texts = list(values)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{name} must hold only str, not {texts!r}")
    return texts


def _names(columns: Any) -> list[str]:
    names = _texts("columns", columns)
    if not names or len(set(names)) < len(names) or not all(map(str.strip, names)):
        raise ValueError(f"columns must name at least one column, and each once, not {names}")
    return names


def _column_types(columns: Any) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """The type of each CSV column, or `None` where it has a converter; and those converters."""
    if columns is None:
        return None, {}
    names = _names(columns)
    given = columns if isinstance(columns, Mapping) else dict.fromkeys(names, str)
    converters = {
        name: kind for name, kind in given.items() if not any(kind is own for own in cells.TYPES)
    }
    for name, convert in converters.items():
        if checks.function(f"columns[{name!r}]", convert).is_async:
            raise TypeError(f"columns[{name!r}] cannot be async. Await it in a map() instead.")
        if convert is np.bool_:
            raise TypeError(f"columns[{name!r}] would be true for any text. Ask for bool.")
    return {name: None if name in converters else given[name] for name in names}, converters


class _ConvertStep(Step):
    def blamed(self, element: Any) -> None:
        """None, as for any other error of a source."""


def _converted(rows: Node, converters: dict[str, Any]) -> Node:
    """Call the user's converters in a step, which keeps them off the loop if they are slow."""
    function = Function(partial(cells.apply_converters, converters), unpack=False)
    step, read = _ConvertStep(function, "auto", rows.label), rows.build
    assert read is not None
    return replace(rows, build=lambda scope: Map(scope, read(scope), [step]))


def _encoding(encoding: str) -> str:
    "".encode(encoding)  # Refuses a codec that is unknown, or is not for text.
    return codecs.lookup(encoding).name


def _limit(max_record_bytes: int) -> int:
    return checks.integer("max_record_bytes", max_record_bytes, least=1)
