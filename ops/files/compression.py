"""Compressed streams, a bounded block at a time."""

import importlib
import os
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from ops.extras import require
from ops.files.locations import shown
from ops.files.parser import Damage

_SUFFIXES = {"gzip": "gz gzip tgz", "zlib": "zlib zz", "bz2": "bz2", "xz": "xz", "zstd": "zst zstd"}
SUFFIXES = {f".{suffix}": kind for kind, names in _SUFFIXES.items() for suffix in names.split()}
CHOICES = ("infer", None, *_SUFFIXES)

_WBITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}
"""The two formats that `zlib` handles, and the `wbits` argument that selects each."""


def resolve(compression: str | None, path: str) -> str | None:
    """The compression of this file, given the user's option."""
    if compression != "infer":
        return compression
    # Of a URL, look at the name alone: not at a query, or the rest of a chain such as `a::b`.
    name = shown(path).partition("://")[2].partition("::")[0] or path
    return SUFFIXES.get(os.path.splitext(name)[1].lower())


def compressor(kind: str) -> Any:
    """An object with `compress` and `flush`."""
    return zlib.compressobj(wbits=_WBITS[kind]) if kind in _WBITS else _new(kind, "Compressor")


def decompress(kind: str, blocks: Iterator[bytes], size: int) -> Iterator[bytes]:
    """The decompressed content, in blocks of at most `size` bytes.

    A file can hold several compressed streams in a row, its *members*, as `cat a.gz b.gz` makes.
    """
    data = next(blocks, b"")
    while True:
        member = _Inflater(_WBITS[kind]) if kind in _WBITS else _new(kind, "Decompressor")
        while not member.eof:
            if member.needs_input and not (data := data or next(blocks, b"")):
                raise Damage(f"the {kind} stream is cut short. Fetch the file again.")
            try:
                block, data = member.decompress(data, size), b""
            except Exception as error:  # Each library has an exception of its own.
                raise Damage(
                    f"this is not a valid {kind} stream ({error}). Unless the file is damaged, "
                    "pass the right compression=, or None."
                ) from error
            if block:
                yield block
        data = member.unused_data
        while not (data := data.lstrip(b"\0")):  # A member may be padded.
            if not (data := next(blocks, b"")):
                return


def _new(kind: str, role: str) -> Any:
    """A new "Compressor" or "Decompressor" of bz2, xz or zstd, whose classes are named alike."""
    if kind == "zstd":
        name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        module, prefix = require(name, extra="zstd", feature="zstd compression"), "Zstd"
    else:
        name = "lzma" if kind == "xz" else kind
        module, prefix = importlib.import_module(name), name.upper()
    return getattr(module, prefix + role)()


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
