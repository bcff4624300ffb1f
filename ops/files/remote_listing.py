"""Finds files on stores, in archives and on web servers.

fsspec's own `glob` passes over a folder that it fails to list, and so can lose files in silence.
"""

import base64
import contextlib
import glob
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote

from ops import urls
from ops.files.locations import Location
from ops.files.stores import sources
from ops.files.stores.failures import Retrier
from ops.files.stores.http import WebSource, web_system
from ops.files.stores.remote import Remote
from ops.files.waiting import REQUESTS_AT_ONCE, Waiter, side_by_side

_FLAT_STORES = frozenset({"s3", "gs", "az", "abfs"})
"""They list a whole tree, or the names with some prefix, in one series of requests."""

Entries = dict[str, str]
"""The type of each path: `"file"`, `"directory"` or another."""


def matches(pattern: Location, waiter: Waiter | None = None) -> list[str]:
    """The whole URLs of the files that match. The wildcards are in the first link but caches."""
    target = pattern.without_caches()
    link, _, behind = target.path.partition("::")
    caches = pattern.path.split("::")[: pattern.path.count("::") - target.path.count("::")]
    remote = target.remote(waiter)
    if remote.protocol in urls.WEB:
        found, behind = _web_matches(remote), ""
    else:
        with _system(remote) as (system, path):
            found = _store_matches(_Tree(system, remote.retrier), link, path)
    return ["::".join(filter(None, [*caches, each, behind])) for each in found]


def has_wildcards(pattern: Location) -> bool:
    link = urls.shown(urls.split_chain(pattern.without_caches().path)[0])
    return glob.has_magic(re.sub(r"://\[[\da-fA-F:.]+\]", "", link))  # Not an IPv6 address.


def absent(files: Sequence[Location], waiter: Waiter | None = None) -> Iterator[Location]:
    """Those of some similar URLs that are not files. A store is asked once for each folder."""
    if files and urls.protocol(files[0].without_caches().path) in urls.WEB:
        for start in range(0, len(files), REQUESTS_AT_ONCE):
            some = files[start : start + REQUESTS_AT_ONCE]
            found = side_by_side(matches, some, remote=True)
            yield from (file for file, each in zip(some, found, strict=True) if not each)
        return
    listings: dict[str, Entries | None] = {}
    for file in files:
        remote = file.without_caches().remote(waiter)
        link, rest = urls.split_chain(remote.url)
        folder, _, name = urls.split_query(link)[0].rpartition("/")
        if (key := f"{folder}::{rest}") not in listings:
            with _system(remote) as (system, path):
                try:
                    entries = _Tree(system, remote.retrier).children(path.rpartition("/")[0])
                    listings[key] = {_name(each): kind for each, kind in entries.items()}
                except PermissionError:  # A store may let us read, but not list.
                    listings[key] = None
        listing = listings[key]
        if not (matches(file, waiter) if listing is None else listing.get(name) == "file"):
            yield file


@contextlib.contextmanager
def _system(remote: Remote) -> Iterator[tuple[Any, str]]:
    if remote.protocol in urls.ARCHIVES and (rest := remote.rest()):
        with remote.archive(rest) as (system, path, _):
            yield system, path
    else:
        yield remote.system()


def _store_matches(tree: "_Tree", link: str, path: str) -> list[str]:
    link, query = urls.split_query(link)
    bare = path.removesuffix(query)
    found = tree.glob(bare) if glob.has_magic(bare) else []
    if not found and tree.is_file(path):  # Its name may look like a pattern.
        found = [bare]
    # fsspec gives paths without their protocol. To make URLs again, put back what it removed
    # from the pattern, which may include a host.
    start = link.rstrip("/").removesuffix(bare.lstrip("/"))
    if start == link.rstrip("/"):  # fsspec has rewritten the path, as it does a relative one.
        return [tree.system.unstrip_protocol(each) + query for each in found]
    return [f"{start}{each.lstrip('/')}{query}" for each in found]


def _web_matches(remote: Remote) -> list[str]:
    retrier = remote.retrier
    if not has_wildcards(Location(remote.url)):
        system, url = remote.system()
        return [url] if _Tree(system, retrier).is_file(url) else []
    # fsspec reads the links of index pages, and logs each page's URL. So secrets go apart from it.
    url, query = urls.split_query(remote.url)
    public, options = urls.shown(url), remote.own_options()
    scheme = f"{remote.protocol}://"
    userinfo = url.removeprefix(scheme).removesuffix(public.removeprefix(scheme))
    if userinfo:
        user, _, password = map(unquote, userinfo[:-1].partition(":"))
        basic = base64.b64encode(f"{user}:{password}".encode()).decode()
        options["headers"] = {**options.get("headers", {}), "Authorization": f"Basic {basic}"}
    if query:
        options["params"] = parse_qsl(query[1:], keep_blank_values=True)
    found = _Tree(retrier.call(web_system, options), retrier).glob(public)
    return [f"{scheme}{userinfo}{each.removeprefix(scheme)}{query}" for each in found]


def _name(path: str) -> str:
    return path.rpartition("/")[2]


class _Tree:
    """The folders of one file system."""

    def __init__(self, system: Any, retrier: Retrier) -> None:
        self.system, self._retrier = system, retrier
        self._is_flat = bool(sources.protocols(system) & _FLAT_STORES)
        self._is_web = bool(sources.protocols(system) & urls.WEB)

    def _ask(self, method: str, path: str, **options: Any) -> Any:
        """The answer, or `None` if there is no such path."""
        ask = partial(sources.ask, self.system, self._retrier.waiter, method, path, **options)
        try:
            return self._retrier.call(ask)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def is_file(self, path: str) -> bool:
        if self._is_web:
            try:
                self._retrier.call(WebSource, self.system, path, self._retrier).close()
            except FileNotFoundError:
                return False
            return True
        return bool((self._ask("info", path) or {}).get("type") == "file")

    def children(self, folder: str) -> Entries:
        listing = self._ask("ls", f"{folder}/" if self._is_web else folder, detail=True) or []
        entries = {each["name"].rstrip("/"): each["type"] for each in listing}
        return {
            path: kind
            for path, kind in entries.items()
            if path.rpartition("/")[0].strip("/") == folder.strip("/")
            and _name(path) not in ("", ".", "..")
            and not (
                self._is_web and _name(path).startswith(("?", "#"))
            )  # Links that sort the page.
        }

    def glob(self, pattern: str) -> list[str]:
        """The files that match a pattern with at least one wildcard."""
        parts = pattern.split("/")
        first = next(index for index, part in enumerate(parts) if glob.has_magic(part))
        root = "/".join(parts[:first]) or ("/" if first else "")
        return list(self._glob(root, parts[first:]))

    def _glob(self, folder: str, parts: list[str]) -> Iterator[str]:
        part, *later = parts
        if part == "**":
            yield from self._glob_deep(folder, later or ["*"])
        elif not glob.has_magic(part):
            path = f"{folder}/{part}"
            yield from self._glob(path, later) if later else filter(self.is_file, [path])
        else:
            for path, kind in self._candidates(folder, part).items():
                if fnmatchcase(_name(path), part) and kind == ("directory" if later else "file"):
                    yield from self._glob(path, later) if later else [path]

    def _candidates(self, folder: str, part: str) -> Entries:
        has_prefix = not glob.has_magic(folder + part[0])
        # With one folder to list, `glob` finds nothing if that fails, and `children` says why.
        if self._is_flat and has_prefix and folder:
            found = self._ask("glob", f"{folder}/{part}", detail=True)
            if found:
                return {path: info["type"] for path, info in found.items()}
        return self.children(folder)

    def _glob_deep(self, folder: str, parts: list[str]) -> Iterator[str]:
        if self._is_flat:
            from fsspec.utils import glob_translate

            wanted = re.compile(glob_translate("/".join(["**", *parts])))
            for path, info in (self._ask("find", folder, detail=True) or {}).items():
                below = path.removeprefix(f"{folder}/")
                if info["type"] == "file" and below != path and wanted.match(below):
                    yield path
            return
        yield from self._glob(folder, parts)
        for path, kind in self.children(folder).items():
            if kind == "directory":
                yield from self._glob_deep(path, parts)
