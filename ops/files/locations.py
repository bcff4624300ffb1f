"""Local paths and fsspec URLs: finding, opening and naming them. What does I/O here blocks."""

import glob
import os
import re
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from ops.extras import require

_URL = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")
_PASSWORD = re.compile(r"(?<=://)[^/@]*@")
_QUERY = re.compile(r"(https?://[^?]*)\?.*")

_REQUEST_BYTES = 8 * 2**20
"""How much of a remote file one request fetches, and so how much of it is held."""


def is_url(path: str) -> bool:
    """Whether `path` is for fsspec."""
    return _URL.match(path) is not None


def shown(path: str) -> str:
    """`path` for messages and checkpoints: without the parts of a URL that can hold a secret."""
    return _QUERY.sub(r"\1", _PASSWORD.sub("", path)) if is_url(path) else path


class Location(NamedTuple):
    """Where a file is, and how to reach it."""

    path: str
    storage_options: Mapping[str, Any] | None = None

    def remote(self) -> tuple[Any, str]:
        """The file system of a URL, and the path within it."""
        fsspec = require("fsspec", extra="remote", feature="A URL")
        system, inner = fsspec.url_to_fs(self.path, **self.storage_options or {})
        system.invalidate_cache()  # Its listings would otherwise date from an earlier run.
        return system, inner

    def open(self) -> BinaryIO:
        """The file, for reading. A local one is unbuffered."""
        if is_url(self.path):
            system, inner = self.remote()
            file: BinaryIO = system.open(inner, "rb", block_size=_REQUEST_BYTES)
            return file
        try:
            return open(self.path, "rb", buffering=0)
        except (FileNotFoundError, IsADirectoryError) as error:
            if isinstance(error, IsADirectoryError) or glob.has_magic(self.path):
                error.add_note("A reader takes files. To find them, use Dataset.list_files().")
            raise

    def stamp(self) -> list[Any]:
        """Plain data that changes when the file does."""
        if not is_url(self.path):
            status = os.stat(self.path)
            return [status.st_size, status.st_mtime_ns]
        system, inner = self.remote()
        info = {key.lower(): value for key, value in system.info(inner).items()}
        versions = [info.get(key) for key in ("etag", "mtime", "lastmodified", "created")]
        return [info.get("size"), str(next(filter(None, versions), ""))]

    def matches(self) -> list[str]:
        """The files that match this path as a pattern, each as a path or a whole URL."""
        if not is_url(self.path):
            pattern = os.path.expanduser(self.path)
            found = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
            return [path for path in found if not os.path.isdir(path)]
        system, inner = self.remote()
        found = [
            path for path, info in system.glob(inner, detail=True).items() if info["type"] == "file"
        ]
        # fsspec gives bare paths. What it stripped may include a host, or the rest of a chain.
        url, chained, outer = self.path.partition("::")
        if not is_url(url):
            return [f"{url}::{system.fs.unstrip_protocol(path)}" for path in found]
        start = url.rstrip("/").removesuffix(inner.lstrip("/"))
        return [f"{start}{path.lstrip('/')}{chained}{outer}" for path in found]
