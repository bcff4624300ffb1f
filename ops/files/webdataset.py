"""WebDataset: a tar archive in which neighbouring files of the same stem make one sample."""

import re
import tarfile
from typing import Any

from ops.files.binary import BinaryParser
from ops.files.parser import too_large

_BLOCK = tarfile.BLOCKSIZE
_EXTENSION_TYPES = (tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
"""The types of member that are no file, but extend the header of the next member."""
_MAX_EXTENSION_BYTES = 2**20
_STEM_AND_FIELD = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__($|/)")
"""The start of the names that WebDataset keeps for data about the archive."""
_PAX_RECORD = re.compile(rb"([1-9]\d{0,8}) ([^=]{1,999})=")
_SPARSE_KEYS = "GNU.sparse.major", "GNU.sparse.size"
"""Each of GNU's three ways to store a sparse file in a pax archive has one of these."""
_PAX_KEYS = (b"path", b"size", *map(str.encode, _SPARSE_KEYS))
_BYTES_PER_FIELD = 200
"""About what a file of a sample takes in memory, beside its name and its content."""
_FREE_NAMES = 2**20
"""The names in a sample have a limit of their own, which is greater by this than the content's."""


def stem_and_field(member: tarfile.TarInfo) -> tuple[str, str] | None:
    """The key of the member's sample and its own key in that, unless it belongs to none."""
    is_file = member.isreg() or member.islnk() or member.issym()
    match = _STEM_AND_FIELD.fullmatch(member.name)
    if not (is_file and match) or _METADATA.match(member.name):
        return None
    return match[1], match[2].lower()


class Samples(BinaryParser):
    """Gives a dict of bytes for each sample, once the next has begun or the archive has ended."""

    saved = (*BinaryParser.saved, "_sample", "_spoilt", "_extension", "_ended")
    pieces = 2**12, 2**16

    def __init__(self, path: str, limit: int) -> None:
        super().__init__(path)
        self._limit = limit
        self._sample: dict[str, Any] = {}
        """The sample that is being gathered: its `__key__`, and the content of each file."""
        self._content_bytes = self._name_bytes = 0
        """What the sample's files take, and what their names do."""
        self._spoilt = False
        """Whether the sample has been rejected, so that the rest of its files are skipped."""
        self._extension: dict[str, str] = {}
        """What a header could not hold of the next member: its long name, or its size."""
        self._ended = False
        """Whether the last block was one of the empty ones that end an archive."""

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        for field, content in self._sample.items():
            if field != "__key__":
                self._count(field, content)

    def _count(self, field: str, content: bytes) -> None:
        self._content_bytes += len(content)
        self._name_bytes += len(field) + _BYTES_PER_FIELD

    def parse(self, data: bytes) -> int:
        used, self.need = 0, _BLOCK
        while used + _BLOCK <= len(data):
            if (member := self._parse_header(data[used : used + _BLOCK], used)) is None:
                used += _BLOCK
                continue
            body = used + _BLOCK
            end = body + member.size + -member.size % _BLOCK  # Content is padded to blocks.
            is_extension = member.type in _EXTENSION_TYPES
            field = None if is_extension else self._field_for(member, used)
            # Wait for content that is needed. Any other is skipped without being buffered.
            if (is_extension or field is not None) and end > len(data):
                self.need = end - used
                break
            if is_extension:
                self._extend(member.type, data[body : body + member.size], used)
            else:
                self._extension = {}
                if field is not None:
                    self._sample[field] = data[body : body + member.size]
                    self._count(field, self._sample[field])
            used = end
        return used

    def _parse_header(self, block: bytes, at: int) -> tarfile.TarInfo | None:
        """What a header says, or `None` at the end of an archive, which another may follow."""
        self._ended = block.count(0) == _BLOCK
        if self._ended:
            self._complete_sample()
            return None
        try:
            member = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            if member.type not in _EXTENSION_TYPES:
                member.name = self._extension.get("path", member.name)
                member.size = int(self._extension.get("size", member.size))
            elif member.size > _MAX_EXTENSION_BYTES:
                raise ValueError("its extension is too long")
            if member.size < 0:
                raise ValueError("its size is negative")
        except (tarfile.HeaderError, ValueError) as error:
            raise self.error(
                f"not a tar header ({error}). Unless the file is damaged, pass its compression=.",
                at,
            ) from None
        return member

    def _extend(self, kind: bytes, body: bytes, at: int) -> None:
        """Note a GNU long name, or what we need of a pax header's `length key=value` records."""
        if kind == tarfile.GNUTYPE_LONGNAME:
            self._extension["path"] = body.rstrip(b"\0").decode(errors="surrogateescape")
            return
        start, stop = 0, len(body.rstrip(b"\0"))
        while start < stop:
            record = _PAX_RECORD.match(body, start)
            if not record or not record.end() < (start := start + int(record[1])) <= stop:
                raise self.error("a pax header of the tar archive is damaged. Fetch it again.", at)
            if record[2] in _PAX_KEYS:
                value = body[record.end() : start - 1]
                self._extension[record[2].decode()] = value.decode(errors="surrogateescape")

    def _field_for(self, member: tarfile.TarInfo, at: int) -> str | None:
        """The key under which the member belongs in its sample, or `None` to skip the member.

        A new stem completes the current sample. A member that cannot be read rejects its own.
        """
        if (names := stem_and_field(member)) is None:
            return None
        stem, field = names
        if stem != self._sample.get("__key__"):
            self._complete_sample()
            self._sample = {"__key__": stem}
        if self._spoilt:
            return None
        if field in self._sample:
            problem = f"the sample {stem!r} has {field!r} twice. Rename one of the files."
        elif (
            member.islnk()
            or member.issym()
            or member.issparse()
            or any(key in self._extension for key in _SPARSE_KEYS)
        ):
            problem = (
                f"{member.name!r} is a link or is sparse. Pack the files with "
                "tar --dereference --hard-dereference, and without --sparse."
            )
        elif max(self._content_bytes + member.size, self._name_bytes - _FREE_NAMES) > self._limit:
            problem = too_large(f"the sample {stem!r}", self._limit)
        else:
            return field
        self._spoilt = True
        self.reject(self.error(problem, at))
        return None

    def _complete_sample(self) -> None:
        if self._sample and not self._spoilt:
            self.out.append(self._sample)
        self._sample, self._spoilt = {}, False
        self._content_bytes = self._name_bytes = 0

    def finish(self) -> None:
        if not self._ended or any(part.strip(b"\0") for part in self._parts):
            raise self.error("the tar archive is cut short. Fetch it again, or pass compression=.")
