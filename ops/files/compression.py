"""Compressed streams, a bounded block at a time."""

import importlib
import os
import sys
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, Protocol

from ops.extras import require
from ops.files.parser import Damage
from ops.urls import shown

_SUFFIXES = {
    "gzip": "gz gzip tgz",
    "zlib": "zlib zz",
    "bz2": "bz2 tbz2",
    "xz": "xz txz",
    "zstd": "zst zstd tzst",
    "zip": "zip",
}
SUFFIXES = {f".{suffix}": kind for kind, names in _SUFFIXES.items() for suffix in names.split()}
CHOICES = ("infer", None, *_SUFFIXES)

_WBITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}
"""The two formats that `zlib` handles, and the `wbits` argument that selects each."""

_FIRST_INPUT_BYTES = 2**11
"""How much input a member gets at first. It copies all that it was given beyond its end, so a
whole block for each of many small members would take time in the square of their number."""


def resolve(compression: str | None, path: str) -> str | None:
    """The compression of this file, given the user's option."""
    if compression != "infer":
        return compression
    return SUFFIXES.get(os.path.splitext(file_name(path))[1].lower())


def file_name(path: str) -> str:
    """The last part of a path. That of a URL has no query, nor the rest of a chain (`a::b`)."""
    return os.path.basename(shown(path).partition("://")[2].partition("::")[0] or path)


class Output(Protocol):
    """Takes the content of a compressed file."""

    def write(self, data: bytes, /) -> object: ...

    def close(self) -> None:
        """End the content. The file itself stays open."""


def compress(kind: str, file: BinaryIO, path: str) -> Output:
    """Begin the content of `file`, which will have this `path`. Every kind has a checksum."""
    if kind == "zip":
        from ops.files.zip_member import MemberOutput

        return MemberOutput(file, file_name(path))
    return _StreamOutput(file, _compressor(kind))


class _StreamOutput:
    def __init__(self, file: BinaryIO, compressor: Any) -> None:
        self._file = file
        self._compressor = compressor

    def write(self, data: bytes) -> None:
        self._file.write(self._compressor.compress(data))

    def close(self) -> None:
        self._file.write(self._compressor.flush())


def decompress(kind: str, blocks: Iterator[bytes], size: int) -> Iterator[bytes]:
    """The decompressed content, in blocks of at most `size` bytes.

    A file can hold several compressed streams in a row, its *members*, as `cat a.gz b.gz` makes.
    """
    members = _Members(kind)
    for block in blocks:
        members.feed(block)
        while content := members.read(size):
            yield content
    members.finish()


class _Members:
    """Decompresses one member after another, and joins what small ones give."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._member: Any = _decompressor(kind)
        self._input, self._used = b"", 0
        self._step = _FIRST_INPUT_BYTES
        self._error: Exception | None = None

    def feed(self, block: bytes) -> None:
        """Take more input, once `read` has given nothing."""
        self._input, self._used = block, 0

    def read(self, size: int) -> bytes:
        """Up to `size` bytes of content, or none if more input is needed."""
        parts = []
        while size and self._error is None and (data := self._next_input()) is not None:
            try:
                parts.append(self._member.decompress(data, size))
            except Exception as error:  # Each library has an exception of its own.
                self._error = error
            else:
                size -= len(parts[-1])
        # What came before the damage is given first.
        if not (content := b"".join(parts)) and self._error is not None:
            raise Damage(
                f"this is not a valid {self._kind} stream ({self._error}). Unless the file is "
                "damaged, pass the right compression=, or None."
            ) from self._error
        return content

    def finish(self) -> None:
        """Check that the input has ended with a member."""
        if not (self._member is None or self._member.eof):
            raise Damage(f"the {self._kind} stream is cut short. Fetch the file again.")

    def _next_input(self) -> bytes | None:
        """What to give the member now, which may be the next one. `None` if there is nothing."""
        if self._member is not None and self._member.eof:
            self._used -= len(self._member.unused_data)
            self._member, self._step = None, _FIRST_INPUT_BYTES
        if self._member is not None and not self._member.needs_input:
            return b""
        while data := self._input[self._used : self._used + self._step]:
            self._used += len(data)
            if self._member is not None:
                self._step = min(2 * self._step, len(self._input) + _FIRST_INPUT_BYTES)
                return data
            if data := data.lstrip(b"\0"):  # A member may be padded.
                self._member = _decompressor(self._kind)
                return data
        return None


def _compressor(kind: str) -> Any:
    if kind in _WBITS:
        return zlib.compressobj(wbits=_WBITS[kind])
    if kind == "zstd":  # The only one whose checksum is optional.
        return _zstd().ZstdCompressor(options={_zstd().CompressionParameter.checksum_flag: 1})
    return _standard(kind, "Compressor")


def _decompressor(kind: str) -> Any:
    if kind in _WBITS:
        return _Inflater(_WBITS[kind])
    if kind == "zstd":  # By default it refuses the long windows of `zstd --long`.
        window = _zstd().DecompressionParameter.window_log_max
        return _zstd().ZstdDecompressor(options={window: window.bounds()[1]})
    return _standard(kind, "Decompressor")


def _zstd() -> Any:
    name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return require(name, extra="zstd", feature="zstd compression")


def _standard(kind: str, role: str) -> Any:
    """A new "Compressor" or "Decompressor" of bz2 or xz, whose classes are named alike."""
    name = "lzma" if kind == "xz" else kind
    return getattr(importlib.import_module(name), name.upper() + role)()


class _Inflater:
    """zlib's decompressor, with the interface that the others share."""

    def __init__(self, wbits: int) -> None:
        self._inner = zlib.decompressobj(wbits)
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, size: int) -> bytes:
        inner = self._inner
        block = inner.decompress(inner.unconsumed_tail + data, size)
        self.needs_input = len(block) < size
        self.eof, self.unused_data = inner.eof, inner.unused_data
        return block
