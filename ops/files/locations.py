"""Local paths and fsspec URLs: opening and creating them. All I/O here blocks.

What URLs need is imported where it is used, so that importing stays quick.
"""

import contextlib
import glob
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from ops.files.versions import LocalVersion, OpenFile, Stamp, local_stamp
from ops.files.waiting import Waiter
from ops.urls import ARCHIVES, is_url, protocol, shown, without_caches

if TYPE_CHECKING:
    from ops.files.stores.remote import Remote


class Location(NamedTuple):
    """Where a file is, and how to reach it. A `waiter` lets another thread stop a call's waits."""

    path: str
    storage_options: Mapping[str, Any] | None = None
    compression: str | None = "infer"
    """The reader's option. A web server may call a gzip file's own compression an encoding,
    which is then left for the reader to undo."""
    resumed_from: Stamp | None = None
    """The stamp that the file must still have when it is opened."""

    def __repr__(self) -> str:
        return f"Location({shown(self.path)!r})"

    def remote(self, waiter: Waiter | None = None) -> "Remote":
        from ops.files.stores.remote import Remote

        return Remote.of(self.path, self.storage_options, waiter)

    def without_caches(self) -> "Location":
        """What a chain such as `simplecache::s3://...` stands for."""
        if not is_url(self.path):
            return self
        return Location(*without_caches(self.path, self.storage_options or {}))

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The file, for reading. A local one is unbuffered, and see `RemoteFile` for a URL."""
        with self.open_version() as opened:
            yield opened.file

    @contextlib.contextmanager
    def open_version(self, waiter: Waiter | None = None) -> Iterator[OpenFile]:
        """The file, with the means to tell whether it changes."""
        try:
            if is_url(self.path):
                with self.remote(waiter).open(self.compression) as opened:
                    yield opened
                return
            with open(self.path, "rb", buffering=0) as file:
                version = LocalVersion(file, self.path)
                yield OpenFile(file, local_stamp(version.status).copy, version.check)
        except (FileNotFoundError, IsADirectoryError) as error:
            name = shown(self.path)
            if isinstance(error, IsADirectoryError) or glob.has_magic(name) or "{" in name:
                error.add_note("A reader takes files. To find them, use Dataset.list_files().")
            raise

    def local_path(self) -> str | None:
        """The path on this machine to which it is written, or `None` if it has to be uploaded."""
        target = self.without_caches()
        if not is_url(target.path):
            return target.path
        if protocol(target.path) in ARCHIVES:  # Even making its file system would empty it.
            return None
        remote = target.remote()
        system, path = remote.system()
        return path if remote.is_local(system) else None

    @contextlib.contextmanager
    def create(self, waiter: Waiter | None = None) -> Iterator[BinaryIO]:
        """A file that takes this place only if the block ends without an exception."""
        if (path := self.local_path()) is None:
            from ops.files.stores.uploads import upload

            with upload(self.without_caches().remote(waiter)) as file:
                yield file
            return
        from ops.storage.atomic import atomic_write

        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with atomic_write(path) as file:
            yield file
