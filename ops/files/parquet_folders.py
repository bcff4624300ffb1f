"""Finds the files in a folder of Parquet, and the columns that `key=value` folders give them."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from ops.files.locations import Location, is_url, shown
from ops.pieces import pieces

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_WEB = re.compile(r"(\w+::)*https?://", re.IGNORECASE)


class PartitionValue(NamedTuple):
    """What a column holds in every row of one file."""

    value: int | str | None
    type_name: str
    """Arrow's name for the column's type, which is the same in all the files."""


class Entry(NamedTuple):
    """A file to read, or a folder that could not be listed."""

    location: Location
    partition: dict[str, PartitionValue]
    error: Exception | None = None


def is_folder(location: Location) -> bool:
    """Whether it is known to be a folder. If it cannot be reached, reading it will say why."""
    if not is_url(location.path):
        return os.path.isdir(location.path)
    if _WEB.match(location.path):  # The web has no folders, only pages that may list some files.
        return False
    try:
        system, inner = location.remote()
        return bool(system.isdir(inner))
    except Exception:
        return False


def expand(locations: Sequence[Location], partitions: bool | None) -> list[Entry]:
    """The files, with those of each folder in its place."""
    entries, texts = [], []
    for location in locations:
        try:
            names = _names_in(location) if is_folder(location) else None
        except Exception as error:
            entries.append(Entry(location, {}, error))
            texts.append(_keys_in(""))
            continue
        if names is None:
            entries.append(Entry(location, {}))
            texts.append(_keys_in(_plain_path(location) if partitions else ""))
            continue
        above = f"{_plain_path(location)}/" if partitions else ""
        for part in pieces(len(names), 128):
            for name in names[part]:
                entries.append(Entry(_child(location, name), {}))
                texts.append(_keys_in("" if partitions is False else above + name))
    for key in dict.fromkeys(key for each in texts for key in each):
        values = _typed({each.get(key) for each in texts})
        for entry, each in zip(entries, texts, strict=True):
            entry.partition[key] = values[each.get(key)]
    return entries


def _names_in(folder: Location) -> list[str]:
    """The sorted paths of the data files at any depth, relative to the folder."""
    if is_url(folder.path):
        system, inner = folder.remote()
        start = inner.strip("/")
        paths = [path.lstrip("/").removeprefix(start).lstrip("/") for path in system.find(inner)]
        names = [path for path in paths if _is_data(path)]
    else:
        names = list(_walk(folder.path, ""))
    if not names:
        raise FileNotFoundError(errno.ENOENT, "The folder has no data files", shown(folder.path))
    return sorted(names)


def _walk(folder: str, prefix: str) -> Iterator[str]:
    with os.scandir(folder) as scan:
        entries = list(scan)
    for entry in entries:
        if not entry.is_dir():
            if _is_data(entry.name):
                yield prefix + entry.name
        elif _is_data_folder(entry.name):
            yield from _walk(entry.path, f"{prefix}{entry.name}/")


def _is_data(path: str) -> bool:
    *folders, name = path.split("/")
    # In an object store, an empty object with one of these names stands for a folder.
    if not name or name.endswith("_$folder$"):
        return False
    is_data = not name.startswith((".", "_")) and not name.endswith(".crc")
    return is_data and all(map(_is_data_folder, folders))


def _is_data_folder(name: str) -> bool:
    return not name.startswith(".") and (not name.startswith("_") or "=" in name)


def _child(folder: Location, name: str) -> Location:
    if not is_url(folder.path):
        return folder._replace(path=os.path.join(folder.path, name))
    # In a chain such as `zip://folder::s3://archive`, the path is in the first link that has one.
    links = folder.path.split("::")
    at = next(index for index, link in enumerate(links) if "://" in link)
    links[at] += name if links[at].endswith("/") else f"/{name}"
    return folder._replace(path="::".join(links))


def _plain_path(location: Location) -> str:
    if is_url(location.path):
        return next(link for link in shown(location.path).split("::") if "://" in link)
    return location.path.replace(os.sep, "/")


def _keys_in(path: str) -> dict[str, str | None]:
    """What the `key=value` folders in the path of a file say."""
    pairs = [folder.partition("=") for folder in path.split("/")[:-1]]
    return {
        _unescaped(key): None if value == _NULL else _unescaped(value)
        for key, equals, value in pairs
        if key and equals
    }


def _unescaped(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # It was never escaped, and only looks so.
        return text


def _typed(texts: set[str | None]) -> dict[str | None, PartitionValue]:
    """The value for each text of one key: integers, if that changes none as it would `007`."""
    given = [text for text in texts if text is not None]
    numeric = given and all(_INTEGER.fullmatch(x) and -(2**63) <= int(x) < 2**63 for x in given)
    name = "int64" if numeric else "string"
    values = {text: PartitionValue(int(text) if numeric else text, name) for text in given}
    return {None: PartitionValue(None, name), **values}  # type: ignore[dict-item]
