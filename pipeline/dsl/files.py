"""Datasets from files, local or at a URL."""

from __future__ import annotations

import codecs
import errno
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from ops.files.blocks import byte_blocks
from ops.files.compression import CHOICES
from ops.files.locations import Location, shown
from ops.files.parser import MAX_RECORD_BYTES, Parser
from ops.files.reader import Reader
from ops.files.text import Lines
from ops.kernels.spec import Spec
from ops.stages.containers import Items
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


def _encoding(encoding: str) -> str:
    "".encode(encoding)  # Refuses a codec that is unknown, or is not for text.
    return codecs.lookup(encoding).name


def _limit(max_record_bytes: int) -> int:
    return checks.integer("max_record_bytes", max_record_bytes, least=1)
