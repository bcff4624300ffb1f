"""`list_files`: finds the files that match patterns."""

import errno
import glob
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ops.elements import Spec
from ops.files.locations import Location
from ops.files.reader import summary
from ops.files.waiting import Waiter
from ops.operators.sources.in_memory import InMemory, ItemsStage
from ops.plan import Properties, opaque
from ops.runtime import Scope, Stage
from ops.urls import WEB, is_url, protocol, shown

_RANGE = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")
_MOST_MEMBERS = 1_000_000


class ListFiles(InMemory):
    """The paths that were found as the pipeline was built."""

    paths: list[str] = opaque()

    def derive(self, given: Properties) -> Properties:
        return Properties(len(self.paths), Spec((), str))

    def arguments(self) -> dict[str, Any]:
        return {"paths": summary(self.paths)}

    def listed(self) -> Sequence[Any]:
        return self.paths

    def read(self, numbers: list[int]) -> list[Any]:
        return [self.paths[number] for number in numbers]

    def lower(self, scope: Scope) -> Stage:
        return ItemsStage(scope, self.paths)


def find_files(patterns: Iterable[Location]) -> list[str]:
    """The sorted paths or URLs of the files that match. Each pattern must match at least one."""
    found: set[str] = set()
    for pattern in patterns:
        found.update(_find_ranges(pattern) if _RANGE.search(pattern.path) else _find(pattern))
    return sorted(found)


def missing(files: Sequence[Location], waiter: Waiter | None = None) -> Iterator[Location]:
    """Those that do not exist, of some files that are all local or all remote."""
    if files and is_url(files[0].path):
        from ops.files import remote_listing  # Importing stays quick without it.

        return remote_listing.absent(files, waiter)
    return (file for file in files if not os.path.exists(file.path) or os.path.isdir(file.path))


def _find(pattern: Location) -> list[str]:
    if is_url(pattern.path):
        from ops.files import remote_listing

        found = remote_listing.matches(pattern)
    else:
        found = _local_matches(pattern.path)
    if not found:
        is_plain_url = is_url(pattern.path) and not _has_wildcards(pattern)
        could_be_folder = is_plain_url or os.path.isdir(pattern.path)
        advice = " (for those in a folder, add /*)" if could_be_folder else ""
        raise FileNotFoundError(errno.ENOENT, f"No file matches{advice}", shown(pattern.path))
    return found


def _local_matches(pattern: str) -> list[str]:
    found = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
    if not found:  # `glob` passes over a folder that it may not read.
        folder = os.path.dirname(re.split(r"[*?[]", pattern)[0])
        with suppress(FileNotFoundError, NotADirectoryError):
            os.scandir(folder or ".").close()
    return [path for path in found if not os.path.isdir(path)]


def _has_wildcards(pattern: Location) -> bool:
    if not is_url(pattern.path):
        return glob.has_magic(pattern.path)
    from ops.files import remote_listing

    return remote_listing.has_wildcards(pattern)


def _find_ranges(pattern: Location) -> list[str]:
    """The files that are really named so, or else those of the ranges."""
    # Some web servers answer to any name, so there the ranges come first.
    ranges_first = protocol(pattern.without_caches().path) in WEB
    if not ranges_first and (found := _find_quietly(pattern)):
        return found
    try:
        return _find_members(pattern)
    except FileNotFoundError:
        if ranges_first and (found := _find_quietly(pattern)):
            return found
        raise


def _find_quietly(pattern: Location) -> list[str]:
    # A store that may not be listed refuses a name that it lacks. The members will tell.
    with suppress(OSError):
        return _find(pattern)
    return []


def _find_members(pattern: Location) -> list[str]:
    members = [pattern._replace(path=path) for path in _expand(pattern.path)]
    if _has_wildcards(pattern):
        return [path for member in members for path in _find(member)]
    for member in missing(members):
        message = "No such file, though it is in the range"
        raise FileNotFoundError(errno.ENOENT, message, shown(member.path))
    return [member.path for member in members]


def _expand(pattern: str) -> list[str]:
    """The pattern with each number of each range, as a shell gives them."""
    parts = _RANGE.split(pattern)
    texts, ranges = parts[::3], list(zip(parts[1::3], parts[2::3], strict=True))
    count = math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges)
    if count > _MOST_MEMBERS:
        raise ValueError(
            f"the ranges in {shown(pattern)} name more than {_MOST_MEMBERS:,} files. "
            "Narrow them, or use a wildcard such as *."
        )
    paths = texts[:1]
    for ends, text in zip(ranges, texts[1:], strict=True):
        padded = any(len(end) > 1 and end.startswith("0") for end in ends)
        width = max(map(len, ends)) if padded else 0
        low, high = sorted(map(int, ends))
        paths = [f"{path}{n:0{width}}{text}" for path in paths for n in range(low, high + 1)]
    return paths
