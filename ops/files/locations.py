"""Local paths and fsspec URLs: finding, opening and naming them. All I/O here blocks."""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

from ops.extras import require

_URL = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")
_PASSWORD = re.compile(r"(?<=://)[^/@]*:[^/@]*@|(?<=https://)[^/@]*@")
_QUERY = re.compile(r"(https?://[^?]*)\?.*")

_REQUEST_BYTES = 8 * 2**20
"""How much of a remote file one request fetches, and so how much of it is held."""

_UPLOAD = "aiodataset-{}.upload"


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

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The file, for reading. A local one is unbuffered."""
        if is_url(self.path):
            # Keep `system` alive: that of an archive closes its files when it is collected.
            system, inner = self.remote()
            with system.open(inner, "rb", block_size=_REQUEST_BYTES) as file:
                yield file
            return
        try:
            with open(self.path, "rb", buffering=0) as file:
                yield file
        except (FileNotFoundError, IsADirectoryError) as error:
            if isinstance(error, IsADirectoryError) or glob.has_magic(self.path):
                error.add_note("A reader takes files. To find them, use Dataset.list_files().")
            raise

    def stamp(self) -> list[Any]:
        """The file's size and version, as plain data. By it a resumed run notices a change."""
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
        entries = system.glob(inner, detail=True)
        found = [path for path, info in entries.items() if info["type"] == "file"]
        # fsspec gives paths without their protocol. To make URLs again, put back what it removed
        # from the pattern, which may include a host, or the outer part of a chain (`a::b`).
        url, chained, outer = self.path.partition("::")
        if not is_url(url):
            return [f"{url}::{system.fs.unstrip_protocol(path)}" for path in found]
        start = url.rstrip("/").removesuffix(inner.lstrip("/"))
        if start == url.rstrip("/"):  # fsspec has rewritten the path, as it does a relative one.
            return list(map(system.unstrip_protocol, found))
        return [f"{start}{path.lstrip('/')}{chained}{outer}" for path in found]

    def local_path(self) -> str | None:
        """Its path on this machine, or `None` if it has to be uploaded."""
        if not is_url(self.path):
            return self.path
        system, path = self.remote()
        return path if getattr(system, "local_file", False) and "::" not in self.path else None

    @contextlib.contextmanager
    def create(self) -> Iterator[BinaryIO]:
        """A file that takes this place only if the block ends without an exception."""
        from ops.storage.atomic import atomic_write  # Importing stays quick without it.

        if (path := self.local_path()) is None:
            # Upload a finished local file. Closing one of fsspec's own files would publish it,
            # however little had been written.
            system, path = self.remote()
            with _upload_draft() as (draft, file):
                yield file
                file.flush()
                system.put_file(draft, path)
            return
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with atomic_write(path) as file:
            yield file


def missing(files: Iterable[Location]) -> list[str]:
    """The paths of those that do not exist. A store is asked once for each folder."""
    gone, listings = [], dict[str, set[str]]()
    for file in files:
        if not is_url(file.path):
            found = os.path.exists(file.path)
        else:
            system, inner = file.remote()
            folder, _, name = inner.rpartition("/")
            if folder not in listings:
                listings[folder] = set()
                with contextlib.suppress(FileNotFoundError):
                    entries = system.ls(folder, detail=False)
                    listings[folder] = {entry.rpartition("/")[2] for entry in entries}
            found = name in listings[folder]
        if not found:
            gone.append(file.path)
    return gone


def remove_abandoned_uploads() -> None:
    """Remove what killed processes had made for uploading."""
    from pathlib import Path

    from ops.storage import locks

    for draft in Path(tempfile.gettempdir()).glob(_UPLOAD.format("*")):
        locks.remove_if_abandoned(draft)


@contextlib.contextmanager
def _upload_draft() -> Iterator[tuple[str, BinaryIO]]:
    """A temporary file and its path. It is locked, so that it is not taken for abandoned."""
    from pathlib import Path

    from ops.storage import locks

    file = None
    while file is None:
        draft = Path(tempfile.gettempdir(), _UPLOAD.format(os.urandom(8).hex()))
        file = locks.create_locked(draft, permissions=0o600)
    try:
        yield str(draft), file
    finally:
        locks.discard(draft, file)
