"""Files on S3, and on any other of fsspec's stores."""

import errno
import io
from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any

from ops.files.stores.failures import Changed, Retrier
from ops.files.stores.remote_file import Source
from ops.files.versions import Stamp, bare
from ops.files.waiting import REQUEST_BYTES, Waiter
from ops.urls import CACHES

_CHUNK_BYTES = 2**19


def protocols(system: Any) -> set[str]:
    return {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)


def ask(system: Any, waiter: Waiter, method: str, *args: Any, **options: Any) -> Any:
    """Call a method of a file system: if it has an async twin, so that the wait can be stopped."""
    if type(system).async_impl and not system.asynchronous:
        return waiter.run(system.loop, partial(getattr(system, f"_{method}"), *args, **options))
    return getattr(system, method)(*args, **options)


def stamp_of(info: Mapping[str, Any]) -> Stamp:
    """The stamp of a file with this `info`, without a sample."""
    if info.get("type") == "directory":
        raise IsADirectoryError
    info = {key.lower(): value for key, value in info.items()}

    def first(*keys: str) -> str:
        return str(next(filter(None, map(info.get, keys)), ""))

    version = first("etag", "mtime", "lastmodified", "created")
    other = first("crc", "sha", "modify", "modified", "last_modified", "last-modified", "updated")
    return [info.get("size"), version, "" if version else other]


def store_source(system: Any, path: str, retrier: Retrier) -> Source:
    is_s3 = "s3" in protocols(system) and hasattr(system, "_call_s3")
    source = (S3Source if is_s3 else StoreSource)(system, path, retrier.waiter)
    retrier.connected = True
    return source


class StoreSource(Source):
    """Reads through the store's own file. After each request it asks for the version again."""

    def __init__(self, system: Any, path: str, waiter: Waiter) -> None:
        self._system, self._path, self._waiter = system, path, waiter
        self._file: Any = None
        self.stamp = self._current_stamp()
        self.size = self.stamp[0]
        self.ranged = self.size is not None and self._opened().seekable()
        self.exact = self.versioned = any(self.stamp[1:])

    def _current_stamp(self) -> Stamp:
        self._system.invalidate_cache()
        return stamp_of(ask(self._system, self._waiter, "info", self._path))

    def _opened(self) -> Any:
        if self._file is None:
            from fsspec.caching import BaseCache
            from fsspec.spec import AbstractBufferedFile

            file = self._file = self._system.open(self._path, "rb", block_size=REQUEST_BYTES)
            if isinstance(file, AbstractBufferedFile) and not protocols(self._system) & CACHES:
                file.cache = BaseCache(0, file.cache.fetcher, file.size)  # It reads nothing ahead.
        return self._file

    def chunks(self, start: int, stop: int | None) -> Generator[bytes]:
        try:
            if stop is None:
                self.close()
            while stop is None or start < stop:
                chunk = self._read(start, stop)
                if self._current_stamp() != self.stamp:
                    raise Changed
                if not chunk:
                    return
                start += len(chunk)
                yield chunk
        except Exception:
            self.close()  # A retry starts with a new connection.
            raise

    def _read(self, start: int, stop: int | None) -> bytes:
        file = self._opened()
        if stop is None:
            return bytes(file.read(REQUEST_BYTES))
        stop = min(stop, start + REQUEST_BYTES)
        if isinstance(file, io.BytesIO):  # All readers of a memory:// file share one position.
            with file.getbuffer() as content:
                return bytes(content[start:stop])
        file.seek(start)
        return bytes(file.read(stop - start))

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(Exception):  # Nothing was written, so nothing is lost.
                file.close()


class S3Source(Source):
    """Streams ranges through s3fs's client. Each response names its version."""

    ranged = True

    def __init__(self, system: Any, path: str, waiter: Waiter) -> None:
        self._system, self._waiter = system, waiter
        info = ask(system, waiter, "info", path)
        self.stamp = stamp_of(info)
        self.size = self.stamp[0]
        self._etag = info.get("ETag")
        self.versioned, self.exact = any(self.stamp[1:]), bool(self._etag)
        bucket, key, version = system.split_path(path)
        self._object = {"Bucket": bucket, "Key": key, **system.req_kw}
        if version := version or (system.version_aware and info.get("VersionId")):
            self._object["VersionId"] = version

    def chunks(self, start: int, stop: int | None) -> Generator[bytes]:
        assert stop is not None
        with closing(self._waiter.iterate(self._system.loop, self._get(start, stop))) as chunks:
            yield from chunks

    async def _get(self, start: int, stop: int) -> AsyncGenerator[bytes]:
        part = f"bytes={start}-{stop - 1}"
        response = await self._system._call_s3("get_object", Range=part, **self._object)
        with closing(response["Body"]) as body:
            etag, total = response.get("ETag"), response.get("ContentRange", "").partition("/")[2]
            if self._etag and etag and bare(etag) != bare(self._etag):
                raise Changed
            if total.isdecimal() and int(total) != self.size:
                raise Changed
            if response.get("ContentLength", 0) > stop - start:
                raise OSError(errno.EIO, "The store sent more than the range that was asked for")
            while chunk := await body.read(_CHUNK_BYTES):
                yield chunk
