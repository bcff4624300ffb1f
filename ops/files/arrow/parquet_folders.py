"""Finds the files in a folder of Parquet, and the columns that `key=value` folders give them."""

import errno
import glob
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ops import urls
from ops.files.locations import Location
from ops.files.waiting import Waiter
from ops.pieces import pieces
from ops.urls import is_url, shown

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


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


def is_folder(location: Location, waiter: Waiter) -> bool:
    """Whether it is known to be a folder. If it cannot be reached, reading it will say why."""
    if not is_url(location.path):
        return os.path.isdir(location.path)
    target = location.without_caches()
    if urls.protocol(target.path) in urls.WEB:  # It has no folders, only pages with links.
        return False
    if urls.protocol(target.path) in urls.ARCHIVES:  # To ask would be to read the archive twice.
        return _link(location).endswith("/")
    try:
        with target.open_version(waiter):
            return False
    except Exception as error:
        return isinstance(error, IsADirectoryError)


def expand(locations: Sequence[Location], partitions: bool | None, waiter: Waiter) -> list[Entry]:
    """The files, with those of each folder in its place."""
    entries: list[Entry] = []
    texts: list[dict[str, str | None]] = []
    for location in locations:
        above = _link(location) if partitions else ""
        try:
            files = _files_in(location, waiter) if is_folder(location, waiter) else None
        except Exception as error:
            entries.append(Entry(location, {}, error))
            texts.append({})
            continue
        if files is None:
            entries.append(Entry(location, {}))
            texts.append(_keys_in(above))
            continue
        for part in pieces(len(files), 128):
            for name, path in files[part]:
                entries.append(Entry(location._replace(path=path), {}))
                texts.append({} if partitions is False else _keys_in(f"{above}/{name}"))
    for key in dict.fromkeys(key for each in texts for key in each):
        values = _typed({each.get(key) for each in texts})
        for entry, each in zip(entries, texts, strict=True):
            entry.partition[key] = values[each.get(key)]
    return entries


def _files_in(folder: Location, waiter: Waiter) -> list[tuple[str, str]]:
    """The data files at any depth, sorted: the path of each within the folder, and its whole."""
    if is_url(folder.path):
        files = [file for file in _remote_files(folder, waiter) if _is_data(file[0])]
    else:
        files = [(name, os.path.join(folder.path, name)) for name in _walk(folder.path, "")]
    if not files:
        raise FileNotFoundError(errno.ENOENT, "The folder has no data files", shown(folder.path))
    return sorted(files)


def _remote_files(folder: Location, waiter: Waiter) -> Iterator[tuple[str, str]]:
    from ops.files.remote_listing import matches  # It needs fsspec.

    target = folder.without_caches()
    link = urls.split_query(urls.split_chain(target.path)[0])[0]
    host, path = re.split(r"(?<=://)(?:[^/]*@)?", link, maxsplit=1)
    escaped = link.removesuffix(path) + glob.escape(path)
    pattern = folder.path.replace(
        link, f"{escaped}**" if link.endswith("/") else f"{escaped}/**", 1
    )
    start = _link(folder)
    for url in matches(folder._replace(path=pattern), waiter):
        found = _link(Location(url))
        if not found.startswith(start):  # fsspec has rewritten it, as it does a relative path.
            start = host + target.remote(waiter).system()[1]
        yield found.removeprefix(start).lstrip("/"), url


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


def _link(location: Location) -> str:
    """The part of a path or a chain of URLs that has the folders in it."""
    if is_url(location.path):
        return shown(urls.split_chain(location.without_caches().path)[0])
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
    from urllib.parse import unquote  # Not at the top, so that importing stays quick.

    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # It was never escaped, and only looks so.
        return text


def _typed(texts: set[str | None]) -> dict[str | None, PartitionValue]:
    """The value for each text of one key: integers, if that changes none as it would `007`."""
    given = [text for text in texts if text is not None]
    numeric = given and all(_INTEGER.fullmatch(x) and -(2**63) <= int(x) < 2**63 for x in given)
    name = "int64" if numeric else "string"
    return {x: PartitionValue(int(x) if x and numeric else x, name) for x in texts}
