"""Opens a URL link by link, so that a file in an archive or a cache is retried and checked too."""

import contextlib
import io
import os
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, BinaryIO, NamedTuple, cast

from ops import urls
from ops.extras import require
from ops.files.compression import resolve
from ops.files.stores import sources
from ops.files.stores.failures import Retrier
from ops.files.stores.http import open_web_file, web_system
from ops.files.stores.remote_file import ReadAhead, RemoteFile
from ops.files.versions import SAMPLE_BYTES, LocalVersion, OpenFile, take_sample
from ops.files.waiting import REQUEST_BYTES, Waiter
from ops.storage.atomic import atomic_write

_ARCHIVE_BUFFER_BYTES = 2**16


class Remote(NamedTuple):
    """A URL or the rest of a chain, with its options and the retrier of the whole URL."""

    url: str
    options: Mapping[str, Any]
    retrier: Retrier

    @classmethod
    def of(
        cls, url: str, options: Mapping[str, Any] | None, waiter: Waiter | None = None
    ) -> "Remote":
        require("fsspec", extra="remote", feature="A URL")
        return cls(url, options or {}, Retrier(url, options, waiter))

    def __repr__(self) -> str:
        return f"Remote({urls.shown(self.url)!r})"

    @property
    def protocol(self) -> str:
        return urls.protocol(self.url)

    def rest(self) -> "Remote | None":
        """What the first link of a chain reads from."""
        if not (rest := urls.split_chain(self.url)[1]):
            return None
        return Remote(rest, urls.split_options(self.url, self.options)[1], self.retrier)

    def own_options(self) -> dict[str, Any]:
        return urls.split_options(self.url, self.options)[0]

    def system(self) -> tuple[Any, str]:
        """The file system as fsspec makes it, and the path within it."""
        return self.retrier.call(self._system)

    def _system(self) -> tuple[Any, str]:
        import fsspec

        if self.protocol in urls.WEB:
            return web_system(self.own_options()), self.url
        # Copies, since fsspec changes the options of a link in place.
        options = {key: dict(v) if type(v) is dict else v for key, v in self.options.items()}
        system, path = fsspec.url_to_fs(self.url, **options)
        system.invalidate_cache()  # Its listings would otherwise date from an earlier run.
        return system, path

    def is_local(self, system: Any) -> bool:
        is_link = "::" in self.url or self.protocol in urls.CACHES  # A cache claims to be local.
        return getattr(system, "local_file", False) and not is_link

    @contextlib.contextmanager
    def open(self, compression: str | None = "infer") -> Iterator[OpenFile]:
        """The file, for reading. See `Location` for `compression`."""
        rest = self.rest()
        if rest and self.protocol in urls.ARCHIVES:
            opening = self._open_member(rest)
        elif rest and self.protocol in urls.CACHES:
            opening = self._open_cached(rest, compression)
        else:
            opening = self._open_plain(compression)
        with opening as opened:
            yield opened

    @contextlib.contextmanager
    def _open_plain(self, compression: str | None) -> Iterator[OpenFile]:
        system, path = self.system()
        if self.is_local(system):
            with self.retrier.call(io.FileIO, path) as local:
                version = LocalVersion(local, urls.shown(self.url))
                stamp = [version.status.st_size, str(version.status.st_mtime)]
                yield OpenFile(local, stamp.copy, version.check)
            return
        if self.protocol in urls.WEB:
            gzipped = resolve(compression, self.url) == "gzip"
            file = open_web_file(system, path, self.retrier, gzipped)
        else:
            source = self.retrier.call(sources.store_source, system, path, self.retrier)
            file = RemoteFile(source, self.retrier)
        with file:
            yield OpenFile(cast(BinaryIO, file), file.stamp, self.retrier.raise_failure)

    @contextlib.contextmanager
    def archive(self, rest: "Remote") -> Iterator[tuple[Any, str, OpenFile]]:
        """The file system of the first link, the path within it, and the archive's own file."""
        import fsspec

        with rest.open(None if self.protocol == "zip" else "infer") as opened:
            raw: Any = opened.file
            if isinstance(raw, RemoteFile):  # fsspec tells a tar's compression by the name.
                raw = ReadAhead(raw, urls.shown(urls.split_chain(rest.url)[0]))
            if isinstance(raw, io.RawIOBase):
                raw = io.BufferedReader(raw, _ARCHIVE_BUFFER_BYTES)
            options = self.own_options() | {"fo": raw, "skip_instance_cache": True}
            options.pop("mode", None)  # A writer's options would empty the archive.
            make = partial(fsspec.filesystem, self.protocol, **options)
            system = self.retrier.call(make, retry=False)
            yield system, system._strip_protocol(urls.split_chain(self.url)[0]), opened

    @contextlib.contextmanager
    def _open_member(self, rest: "Remote") -> Iterator[OpenFile]:
        with self.archive(rest) as (system, path, archive):
            stamp = self.retrier.call(lambda: sources.stamp_of(system.info(path)), retry=False)
            # A member of a zip has a checksum. For any other, the archive has to be the same.
            stamp[2] = stamp[2] or repr(archive.stamp()[:3])
            with self.retrier.call(system.open, path, "rb", retry=False) as file:
                yield OpenFile(file, stamp.copy, archive.check)

    @contextlib.contextmanager
    def _open_cached(self, rest: "Remote", compression: str | None) -> Iterator[OpenFile]:
        of_blocks = self.protocol not in ("filecache", "simplecache")
        with rest.open(compression) as original:  # A refusal shows here as what it is.
            stamp = [*original.stamp(), ""][:3]
            system, path = self.system()
            if not (of_blocks or system.compression):
                self._fill_cache(system, path, original)
        if of_blocks:
            with self._open_plain(compression) as opened:
                yield opened._replace(stamp=stamp.copy)
            return
        with self.retrier.call(system.open, path, "rb") as file:
            stamp.append(take_sample(file, 0, SAMPLE_BYTES))  # The copy may be an older version.
            yield OpenFile(file, stamp.copy, self.retrier.raise_failure)

    def _fill_cache(self, system: Any, path: str, original: OpenFile) -> None:
        """Download a file that is not cached. fsspec would keep a broken download as the file."""
        path = system._strip_protocol(path)
        if self.retrier.call(system._check_file, path):
            return
        with atomic_write(os.path.join(system.storage[-1], system.hash_name(path))) as copy:
            shutil.copyfileobj(original.file, copy, REQUEST_BYTES)
            original.check()
        self.retrier.call(system._make_local_details, path)
        system.save_cache()
