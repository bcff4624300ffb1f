"""The file behind `index=`. All I/O here blocks. docs/formats.md describes its layout."""

import contextlib
import json
import mmap
import os
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ops.files.blocks import byte_blocks
from ops.files.compression import file_name
from ops.files.index.open_files import for_each
from ops.files.index.scanning import Scanner, Spans
from ops.files.locations import Location
from ops.files.parser import Damage, data_error
from ops.files.signatures import HEAD_BYTES, accepted_by, identify
from ops.files.versions import Stamp
from ops.urls import is_url, shown

_MAGIC = b"aiodataset index 1\n"
_TRAILER = struct.Struct("<QI")
"""The length of the description, and the checksum of the spans and the description."""
_COPY_BYTES = 2**20
_SPAN_BYTES = 24
_INDEX_SUFFIXES = "", ".bin", ".idx", ".index", ".offsets"


class Corpus(NamedTuple):
    """What an index is of."""

    files: list[Location]
    reader: str
    encoding: str | None
    new_scanner: Callable[[str], Scanner]


class RecordIndex:
    """Where each record of some files is. Making one loads the index, or else builds it.

    It keeps a private copy, outside memory if that is large. So whatever happens to the index
    file later, only what has been checked is used.
    """

    def __init__(self, path: Location, corpus: Corpus) -> None:
        self._arguments = path, corpus
        versions = for_each(_version, corpus.files)
        self.stamps: list[Stamp] = [version[:-1] for version in versions]
        names = [shown(file.path) for file in corpus.files]
        subject = [corpus.reader, corpus.encoding, names, versions]
        with tempfile.SpooledTemporaryFile(_COPY_BYTES) as copy:
            if (counts := _load(path, subject, corpus, copy)) is None:
                counts = _build(path, subject, corpus, self.stamps, copy)
            self.ends = np.cumsum(counts, dtype=np.int64)
            """For each file, the number of records in it and in those before it."""
            self.spans = _mapped(copy, sum(counts))

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordIndex, self._arguments


def _version(file: Location) -> list[Any]:
    """The stamp without its sample, and what shows a rewrite that has kept the size and time."""
    with file.open_version() as opened:
        stamp = opened.stamp()[:3]
        if is_url(file.path):
            return [*stamp, None if any(stamp[1:]) else zlib.crc32(opened.file.read(2**16))]
        if not opened.file.seekable():
            raise ValueError(f"index= needs files, and {file.path} is a pipe")
        return [*stamp, os.fstat(opened.file.fileno()).st_ctime_ns]


def _load(path: Location, subject: list[Any], corpus: Corpus, copy: Any) -> list[int] | None:
    """Copy the spans, and return each file's count. `None` if the index has to be built."""
    with contextlib.suppress(FileNotFoundError), path.open() as file:
        if (start := file.read(len(_MAGIC))) != _MAGIC:
            _refuse_data(path, start + file.read(HEAD_BYTES), corpus)
            return None
        if (stop := file.seek(0, os.SEEK_END) - _TRAILER.size) < len(_MAGIC):
            return None
        file.seek(stop)
        length, checksum = _TRAILER.unpack(file.read(_TRAILER.size))
        if length > stop - len(_MAGIC):
            return None
        file.seek(stop - length)
        description, found = file.read(length), 0
        if not description.startswith(_description(subject, [])[:-2]):
            return None
        file.seek(len(_MAGIC))
        for left in range(stop - length - len(_MAGIC), 0, -_COPY_BYTES):
            copy.write(block := file.read(min(left, _COPY_BYTES)))
            found = zlib.crc32(block, found)
        if zlib.crc32(description, found) == checksum:
            counts: list[int] = json.loads(description)[-1]
            return counts
    return None


def _refuse_data(path: Location, head: bytes, corpus: Corpus) -> None:
    """A file that is no index is taken for a damaged one, unless it is plainly data.

    That is so if it has a known format, text included, and is not named as an index would be.
    """
    own, *others = [os.path.splitext(file_name(file.path))[1] for file in (path, *corpus.files)]
    if (own not in _INDEX_SUFFIXES or (own and own in others)) and identify(head):
        raise ValueError(
            f"index={shown(path.path)!r} is a file of data, and would be written over. Name a "
            'file for the index alone, such as "corpus.index".'
        )


def _description(subject: list[Any], counts: list[int]) -> bytes:
    return json.dumps([*subject, counts]).encode()


def _build(
    path: Location, subject: list[Any], corpus: Corpus, stamps: list[Stamp], copy: Any
) -> list[int]:
    """Scan the files into `copy`, and replace the index. Processes may do so side by side."""
    copy.seek(0)
    copy.truncate()
    counts, checksum = [], 0
    with path.create() as index:
        index.write(_MAGIC)
        for file, stamp in zip(corpus.files, stamps, strict=True):
            counts.append(0)
            for spans in _scan(file, stamp, corpus):
                counts[-1] += len(spans)
                checksum = zlib.crc32(block := spans.astype("<i8").tobytes(), checksum)
                index.write(block)
                copy.write(block)
        description = _description(subject, counts)
        index.write(description)
        index.write(_TRAILER.pack(len(description), zlib.crc32(description, checksum)))
    return counts


def _scan(file: Location, stamp: Stamp, corpus: Corpus) -> Iterator[Spans]:
    name = shown(file.path)
    with file.open_version() as opened:
        blocks = byte_blocks(None, accepted_by(corpus.reader), file.path, opened.file, 0)
        try:
            yield from corpus.new_scanner(name).scan(blocks)
        except Damage as error:
            raise data_error(name, str(error), line=None) from None
        opened.check()
    if _version(file)[:-1] != stamp:
        raise data_error(name, "the file changed while it was being indexed.", line=None)


def _mapped(copy: Any, count: int) -> Spans:
    copy.seek(0)
    if count * _SPAN_BYTES <= _COPY_BYTES:
        content = copy.read()
    else:
        content = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(content, "<i8").reshape(count, 3)
