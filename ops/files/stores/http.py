"""Files on web servers.

This uses the session of fsspec's HTTP file system, so that its options apply, but not its files.
They take every refusal for a missing file, and mix up compressed and plain ranges.
"""

import asyncio
import errno
import gzip
import io
import re
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from ops.extras import require
from ops.files.stores.failures import BadStatus, Changed, Retrier
from ops.files.stores.remote_file import RemoteFile, Source
from ops.files.versions import bare

STALL_SECONDS = 60
_PROBE_SECONDS = 0.2
_CHUNK_BYTES = 2**18
_CONTENT_RANGE = re.compile(r"(?:bytes[ =])?(\d+)-\d+/(\d+|\*)")
_GZIP = ("gzip", "x-gzip")
_GZIP_MAGIC = b"\x1f\x8b"


def web_system(options: Mapping[str, Any]) -> Any:
    """fsspec's HTTP file system."""
    fsspec = require("fsspec", extra="remote", feature="A URL")
    require("aiohttp", extra="remote", feature="An HTTP URL")
    return fsspec.filesystem("https", **{"get_client": _new_session, **options})


async def _new_session(**options: Any) -> Any:
    aiohttp = require("aiohttp", extra="remote", feature="An HTTP URL")
    if "connector" not in options:
        # Each open file may hold a connection, so with a limit they could wait for one another.
        options["connector"] = aiohttp.TCPConnector(limit=0)
    # The default limits a whole request, however well it is going.
    stall = aiohttp.ClientTimeout(connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    return aiohttp.ClientSession(**{"timeout": stall, **options})


class _Head(NamedTuple):
    """What the headers of a response say."""

    status: int
    length: int | None
    start: int | None
    """This and `total` are from `Content-Range`."""
    total: int | None
    encoding: str
    etag: str
    modified: str

    @classmethod
    def of(cls, status: int, headers: Mapping[str, str]) -> "_Head":
        length = headers.get("Content-Length", "")
        part = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())
        return cls(
            status,
            int(length) if length.isdecimal() else None,
            int(part[1]) if part else None,
            int(part[2]) if part and part[2] != "*" else None,
            headers.get("Content-Encoding", "").strip().lower().removeprefix("identity"),
            headers.get("ETag", ""),
            headers.get("Last-Modified", ""),
        )


class _Response(NamedTuple):
    head: _Head
    body: Generator[bytes]


async def _exchange(
    system: Any, method: str, url: str, headers: dict[str, str], **more: Any
) -> AsyncGenerator[Any]:
    """Gives the `_Head` of a response, and then the chunks of its body."""
    options = {"allow_redirects": True, **system.kwargs, "raise_for_status": False, **more}
    ours = {"Accept-Encoding": "identity", **headers}
    theirs = dict(options.pop("headers", None) or {})
    headers = {name: theirs[name] for name in theirs if name.title() not in ours} | ours
    session = await system.set_session()
    async with session.request(method, system.encode_url(url), headers=headers, **options) as reply:
        if reply.status >= 300:
            raise BadStatus(reply.status, {"retry-after": reply.headers.get("Retry-After", "")})
        if reply.content_length == 1:  # Once a probe's byte has come, its connection is reused.
            with suppress(Exception):
                await asyncio.wait_for(reply.content.wait_eof(), _PROBE_SECONDS)
        yield _Head.of(reply.status, reply.headers)
        while chunk := await reply.content.readany():
            yield chunk


def post(system: Any, url: str, path: str, retrier: Retrier) -> None:
    """Upload a local file. A redirect is refused, since following it could drop the content."""
    with open(path, "rb") as file:
        headers = {"Content-Type": "application/octet-stream"}
        if any(name.title() in headers for name in system.kwargs.get("headers") or {}):
            headers = {}
        exchange = _exchange(system, "POST", url, headers, data=file, allow_redirects=False)
        with closing(retrier.waiter.iterate(system.loop, exchange)) as response:
            next(response)


class WebSource(Source):
    """The bytes that a server sends. Every response is checked against the first.

    Opening asks for the first byte, which tells the size, the version and whether there are
    ranges. It works where `HEAD` does not, as on a signed URL.
    """

    def __init__(self, system: Any, url: str, retrier: Retrier) -> None:
        self._system, self._url, self._retrier = system, url, retrier
        self._unread: _Response | None = None
        """A response with the whole file, if opening came by one."""
        self._first = head = self._probe()
        self.encoding = head.encoding
        """Of the ranges. A response with the whole file is decoded here."""
        if self.encoding and not self.ranged:
            self.size = None
        self.versioned = bool(head.etag or head.modified)
        self.exact = bool(head.etag) and not head.etag.startswith("W/")
        size = None if self.encoding else self.size
        self.stamp = [size, head.etag, "" if self.exact else head.modified]
        self.keeps_gzip = False
        """Whether a gzip encoding is left as it is."""
        retrier.connected = True

    def _probe(self) -> _Head:
        try:
            head, body = self._request("GET", {"Range": "bytes=0-0"})
        except BadStatus as error:
            if error.status not in (400, 405, 406, 416, 501):  # It is empty, or refuses ranges.
                raise
            return self._open_whole(None)
        # An encoded response of any length could be that one byte, compressed.
        if (
            head.status == 200
            and head.start is None
            and (head.length or 0) > 1
            and not head.encoding
        ):
            self.size, self._unread = head.length, _Response(head, body)
            return head
        body.close()
        if head.length == 1 or (head.status == 206 and not head.encoding):
            self.size = head.total or self._size("HEAD", head) or self._size("GET", head)
            self.ranged = self.size is not None and head.encoding in ("", *_GZIP)
            return head if self.ranged else self._open_whole(None)
        # Without a size, a response that is cut short may look complete.
        return self._open_whole(None if head.encoding else self._size("HEAD", head))

    def _open_whole(self, size: int | None) -> _Head:
        self._unread = self._request("GET", {})
        head = self._unread.head
        self.size = size if head.length is None else head.length
        return head

    def _size(self, method: str, like: _Head) -> int | None:
        """The length of a response without a range, if it has the same encoding."""
        try:
            head, body = self._request(method, {})
        except Exception:
            if method == "HEAD":  # Many servers refuse it, and the file can be read without.
                return None
            raise
        body.close()
        return head.length or None if head.encoding == like.encoding else None

    def _request(self, method: str, headers: dict[str, str], decode: bool = False) -> _Response:
        exchange = _exchange(self._system, method, self._url, headers, auto_decompress=decode)
        items = self._retrier.waiter.iterate(self._system.loop, exchange)
        return _Response(next(items), items)

    def chunks(self, start: int, stop: int | None) -> Generator[bytes]:
        return self._whole() if stop is None else self._range(start, stop)

    def _range(self, start: int, stop: int) -> Generator[bytes]:
        while start < stop:  # A server may send less than it was asked for.
            head, body = self._request("GET", {"Range": f"bytes={start}-{stop - 1}"})
            with closing(body):
                self._check_version(head)
                if not self._is_range(head, start, stop):
                    # The retry reads the whole file, in the encoding that the ranges had.
                    self.ranged, self.keeps_gzip = False, bool(self.encoding)
                    raise ConnectionError("the server has stopped serving ranges")
                if head.total not in (None, self.size) or head.length == 0:
                    raise Changed
                for chunk in body:
                    start += len(chunk)
                    yield chunk
            if head.length is None:  # Whether that was all, only the caller's count can tell.
                return

    def _is_range(self, head: _Head, start: int, stop: int) -> bool:
        """Whether a response is that range, or the start of it. Some servers do not say so."""
        says_so = head.status == 206 or head.start is not None or head.length == stop - start
        fits = head.start in (None, start) and (head.length or 0) <= stop - start
        return says_so and fits and head.encoding == self.encoding

    def _whole(self) -> Generator[bytes]:
        (head, body), self._unread = self._unread or self._request("GET", {}), None
        if head.encoding not in ("", *_GZIP):  # aiohttp knows some more.
            body.close()
            head, body = self._request("GET", {}, decode=True)
        with closing(body):
            self._check_version(head)
            if (
                not head.encoding
                and None not in (head.length, self.size)
                and head.length != self.size
            ):
                raise Changed
            yield from _gunzip(body) if head.encoding in _GZIP and not self.keeps_gzip else body

    def _check_version(self, head: _Head) -> None:
        first = self._first
        if first.etag and head.etag:
            if bare(first.etag) != bare(head.etag):
                raise Changed
            if self.exact:
                return
        if first.modified and head.modified and first.modified != head.modified:
            raise Changed

    def close(self) -> None:
        if self._unread is not None:
            self._unread.body.close()
            self._unread = None


class _Decoded(Source):
    """The content of a file that is stored with a gzip encoding, and so has ranges of that."""

    def __init__(self, encoded: WebSource, retrier: Retrier) -> None:
        self._encoded, self._retrier = encoded, retrier
        self.versioned, self.exact, self.stamp = encoded.versioned, encoded.exact, encoded.stamp

    def chunks(self, start: int, stop: int | None) -> Generator[bytes]:
        with RemoteFile(self._encoded, self._retrier) as file:
            yield from _gunzip(iter(partial(file.read1, _CHUNK_BYTES), b""))


def open_web_file(system: Any, url: str, retrier: Retrier, gzipped: bool) -> RemoteFile:
    """The content at `url`. `gzipped` is whether its reader expects that to be a gzip file."""
    source = retrier.call(WebSource, system, url, retrier)
    stored_encoded = source.ranged and source.encoding
    file = RemoteFile(_Decoded(source, retrier) if stored_encoded else source, retrier)
    if not (gzipped and source.encoding in _GZIP):
        return file
    # Some servers compress a gzip file again. Others call its own compression an encoding.
    if file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC:
        file.seek(0)
        return file
    file.close()
    source.keeps_gzip = True
    return RemoteFile(source, retrier)


def _gunzip(chunks: Iterator[bytes]) -> Generator[bytes]:
    """Unlike aiohttp's decoder, this raises `EOFError` if the stream is cut short."""
    with gzip.GzipFile(fileobj=_PromptReader(_ChunkReader(chunks))) as file:
        try:
            while chunk := file.read1(_CHUNK_BYTES):
                yield chunk
        except gzip.BadGzipFile:
            raise OSError(errno.EIO, "The response is not the gzip that it claims to be") from None


class _PromptReader(io.BufferedReader):
    """Gives gzip what has arrived. From Python 3.12 on, that would wait for 128 KiB at a time."""

    def read(self, size: int | None = -1, /) -> bytes:
        # gzip expects the few bytes of a header's field to come whole.
        return self.read1(size) if size and size > 16 else super().read(size)


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count
