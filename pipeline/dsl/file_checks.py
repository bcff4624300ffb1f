"""The arguments of readers and writers: their types and their checks."""

import codecs
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

from ops.files.locations import Location
from pipeline.dsl import checks
from pipeline.dsl.base import Base

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path]
Compression: TypeAlias = Literal["infer", "gzip", "zlib", "bz2", "xz", "zstd", "zip"] | None
StorageOptions: TypeAlias = Mapping[str, Any] | None


def locations(
    name: str, paths: Any, storage_options: StorageOptions, compression: Compression = "infer"
) -> list[Location]:
    """Check a path, a URL or several, and expand `~`."""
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
    expanded = (os.path.expanduser(str(os.fsdecode(path))) for path in paths)
    return [Location(path, storage_options, compression) for path in expanded]


def texts(name: str, values: Any) -> list[str]:
    if isinstance(values, str):
        raise TypeError(f"{name} must be a list of str: write {name}=[{values!r}]")
    given = list(values)
    if not all(isinstance(text, str) for text in given):
        raise TypeError(f"{name} must hold only str, not {given!r}")
    return given


def column_names(columns: Any, *, order_matters: bool = False) -> list[str]:
    names = texts("columns", columns)
    if isinstance(columns, set | frozenset):
        if order_matters:
            raise TypeError("columns must be a list here, since a set has no order")
        names.sort()  # So that it is the same in every process.
    if not names or len(set(names)) < len(names):
        raise ValueError(f"columns must name at least one column, and each once, not {names}")
    return names


def text_options(encoding: str, max_record_bytes: int) -> dict[str, Any]:
    """The options that every parser of text takes."""
    "".encode(encoding)  # Refuses a codec that is unknown, or is not for text.
    return {"encoding": codecs.lookup(encoding).name, "limit": record_limit(max_record_bytes)}


def record_limit(max_record_bytes: int) -> int:
    return checks.integer("max_record_bytes", max_record_bytes, least=1)
