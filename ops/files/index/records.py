"""Text, JSON Lines, TFRecord and WebDataset files, read by way of an index."""

import codecs
import copy
import os
import tarfile
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ops.elements.permutation import Numbers
from ops.errors import DataError
from ops.files import compression
from ops.files.binary import BinaryParser
from ops.files.index.index_file import Corpus, RecordIndex
from ops.files.index.open_files import OpenFiles
from ops.files.index.scanning import LineScanner, Scanner, Spans, TarScanner, TFRecordScanner
from ops.files.index.stage import FETCH_BYTES, Fetcher, FetchingStage
from ops.files.locations import Location
from ops.files.parser import Parser, too_large
from ops.files.reader import ReadFiles
from ops.files.text import TextParser
from ops.files.waiting import side_by_side
from ops.operators.indexed.operators import IndexedSource
from ops.operators.indexed.stage import RowQueue
from ops.pieces import Pacer, pieces
from ops.plan import Properties, checksum, opaque
from ops.runtime import Scope, Stage
from ops.urls import shown

_MOST_GAP = 2**14
"""Records with no more than this between them are read together."""
_MOST_HEADERS = 2**21
"""Room for what a record's span holds besides its content."""
_RECORDS_PER_PIECE = 256
_STATEFUL = ("utf-7", "hz", "iso2022")


def indexed(reader: ReadFiles, path: Location) -> "ReadRecords":
    """The operator that reads the same by position. This loads the index, or builds it."""
    for file in reader.files:
        if compression.resolve(reader.compression, file.path) is not None:
            raise ValueError(
                f"index= is for uncompressed files, and {shown(file.path)} is compressed. "
                "Unpack it, or shuffle the list of files and then use a buffer_size."
            )
        if os.path.realpath(file.path) == os.path.realpath(path.path):
            raise ValueError("index= must be a file of its own, as it is written over")
    encoding = reader.options.get("encoding")
    if encoding and (encoding.startswith(_STATEFUL) or b"{\n".decode(encoding, "ignore") != "{\n"):
        raise ValueError(f"index= cannot find the lines of {encoding}. Save the files as UTF-8.")
    scanner = partial(_new_scanner, reader.label.operator, reader.options)
    corpus = Corpus(reader.files, reader.label.operator, encoding, scanner)
    return ReadRecords(reader.label, (), (reader,), RecordIndex(path, corpus))


def _new_scanner(reader: str, options: dict[str, Any], path: str) -> Scanner:
    if "encoding" in options:
        return LineScanner(options["encoding"], blanks=reader == "from_text")
    return (TFRecordScanner if reader == "from_tfrecord" else TarScanner)(path, options["limit"])


class ReadRecords(IndexedSource):
    """Gives what its sequential reader gives, since that one's parser decodes each record."""

    parts: tuple[ReadFiles] = opaque()
    index: RecordIndex = opaque()

    def derive(self, given: Properties) -> Properties:
        return Properties(len(self.index.spans), self.parts[0].spec)

    def arguments(self) -> dict[str, Any]:
        versions = checksum(repr(self.index.stamps))
        return self.parts[0].arguments() | {"rows": self.length(), "file_versions": versions}

    def reader(self, scope: Scope, rows: RowQueue) -> Stage:
        return FetchingStage(scope, rows, _RecordFetcher(self.parts[0], self.index))


class _Read(NamedTuple):
    """One stretch of a file, and the records in it, by their places in the window."""

    file: int
    start: int
    stop: int
    places: list[int]


class _RecordFetcher(Fetcher):
    def __init__(self, reader: ReadFiles, index: RecordIndex) -> None:
        self._reader = reader
        self._index = index
        self.files = OpenFiles(reader.files, index.stamps)

    def fetch(self, rows: Numbers) -> "_Records":
        spans = self._index.spans[rows]
        sizes = spans[:, 1] - spans[:, 0]
        # A character has four bytes at most. What is sure to be over the limit is not read.
        sizes[sizes > min(4 * self._reader.options["limit"] + _MOST_HEADERS, 2**62)] = 0
        count = max(1, int(np.searchsorted(np.cumsum(sizes), FETCH_BYTES)))
        files = np.searchsorted(self._index.ends, rows[:count], "right")
        records = _Records(self._reader, files, spans[:count])

        places = np.argsort(rows[:count])
        reads = _plan(places[sizes[places] > 0], files, spans)
        # Requests go side by side. Of a local file, all reads are made while it is borrowed once.
        firsts = np.flatnonzero(np.diff([read.file for read in reads], prepend=-1)).tolist()
        bounds = range(len(reads) + 1) if self.files.remote else [*firsts, len(reads)]
        tasks = [reads[start:stop] for start, stop in pairwise(bounds)]
        failed: dict[int, Exception] = {}
        side_by_side(partial(self._read, records, failed), tasks, remote=self.files.remote)
        return records

    def _read(self, records: "_Records", failed: dict[int, Exception], reads: list[_Read]) -> None:
        """A file that has `failed` is not tried again in this window, as each try may take long."""
        contents, pacer, number = records.contents, Pacer(), reads[0].file
        if number not in failed:
            try:
                with self.files.borrow(number) as (file, _, _):
                    for _, start, stop, places in reads:
                        file.seek(start)
                        data = file.read(stop - start)
                        for part in pieces(len(places), _RECORDS_PER_PIECE):
                            bounds = (records.spans[places[part], :2] - start).tolist()
                            for place, (first, last) in zip(places[part], bounds, strict=True):
                                contents[place] = data[first:last]
                        pacer.pause()
                return
            except Exception as error:
                failed[number] = error.with_traceback(None)
        for read in reads:
            for place in read.places:
                contents[place] = failed[number]


def _plan(places: Numbers, files: Numbers, spans: Spans) -> list[_Read]:
    """The reads for these places, which come in the order of the files."""
    if not len(places):
        return []
    files, starts, stops = files[places], spans[places, 0], spans[places, 1]
    apart = (np.diff(files) != 0) | (starts[1:] - stops[:-1] > _MOST_GAP)
    apart |= np.diff(starts // (FETCH_BYTES // 4)) != 0
    cuts = np.flatnonzero(np.concatenate([[True], apart, [True]]))
    firsts, afters, reads = cuts[:-1], cuts[1:], list[_Read]()
    for part in pieces(len(firsts), _RECORDS_PER_PIECE):
        first, after = firsts[part], afters[part]
        groups = [places[a:b].tolist() for a, b in zip(first.tolist(), after.tolist(), strict=True)]
        columns = files[first].tolist(), starts[first].tolist(), stops[after - 1].tolist()
        reads += map(_Read, *columns, groups)
    return reads


class _Records:
    """The bytes of each record; or the error in reading it; or `None` if it is too large."""

    def __init__(self, reader: ReadFiles, files: Numbers, spans: Spans) -> None:
        self.contents: list[Any] = [None] * len(spans)
        self.spans = spans
        self._files = files
        self._reader = reader
        # An empty block ends a tar archive, and so its last sample.
        self._ending = bytes(tarfile.BLOCKSIZE) * (reader.label.operator == "from_webdataset")

    def __len__(self) -> int:
        return len(self.contents)

    def decode(self, start: int, most: int) -> tuple[list[Any], int]:
        # All at once, as if they were a file. Only an error needs to know its record's place.
        contents = self.contents[start : start + most]
        if set(map(type, contents)) == {bytes}:
            parser = self._parse(start, self._ending.join(contents))
            if len(parser.out) == len(contents) and not parser.rejected:
                return parser.out, len(contents)
        return list(map(self._decode_one, range(start, start + len(contents)))), len(contents)

    def _decode_one(self, place: int) -> Any:
        if isinstance(content := self.contents[place], Exception):
            return copy.copy(content)
        parser = self._parse(place, content or b"")
        if content is None:
            return parser.error(too_large("the record", self._reader.options["limit"]))
        return parser.out[0] if parser.out else parser.error("the index does not fit the file.")

    def _parse(self, place: int, content: bytes) -> Parser:
        """A parser that has been fed `content`, as if from the place of this record."""
        options, (offset, _, line) = self._reader.options, self.spans[place].tolist()
        if options.get("encoding") == "utf-8-sig":  # Or one that is content would be dropped.
            content = codecs.BOM_UTF8 + content
        parser = self._reader.parser(shown(self._reader.files[self._files[place]].path), **options)
        if isinstance(parser, TextParser):
            parser.line, parser.cr_ends = line, False
        elif isinstance(parser, BinaryParser):
            parser.offset = offset
        try:
            parser.feed(content + self._ending)
            parser.finish()
        except DataError as error:
            parser.reject(error)
        return parser
