"""WebDataset: a tar archive in which neighbouring files of the same stem make one sample."""

import re
import tarfile
from typing import Any

from ops.errors import DataError
from ops.files.framed import Framed
from ops.files.parser import too_large

_BLOCK = tarfile.BLOCKSIZE
_ABOUT_THE_NEXT = (tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_MAX_EXTENSION = 2**20
_STEM_AND_FIELD = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)


class Samples(Framed):
    """Gives a dict of bytes for each sample, once the next has begun or the archive has ended."""

    saved = (*Framed.saved, "_sample", "_spoilt", "_extension", "_ended")
    pieces = 2**12, 2**16

    def __init__(self, path: str, limit: int) -> None:
        super().__init__(path)
        self._limit = limit
        self._sample: dict[str, Any] = {}
        self._spoilt = False
        """Whether the sample has been rejected, so that the rest of its files are skipped."""
        self._extension: dict[str, str] = {}
        """What a header could not hold of the next member: its long name, or its size."""
        self._ended = False

    def parse(self, data: bytes) -> int:
        used, self.need = 0, _BLOCK
        while used + _BLOCK <= len(data):
            if (member := self._member(data[used : used + _BLOCK], used)) is None:
                used += _BLOCK
                continue
            body = used + _BLOCK
            end = body + member.size + -member.size % _BLOCK
            extends = member.type in _ABOUT_THE_NEXT
            field = None if extends else self._field(member, used)
            if (extends or field is not None) and end > len(data):
                self.need = end - used
                break
            if extends:
                self._extension |= _extension(member.type, data[body : body + member.size])
            else:
                self._extension = {}
                if field is not None:
                    self._sample[field] = data[body : body + member.size]
            used = end
        return used

    def _member(self, block: bytes, at: int) -> tarfile.TarInfo | None:
        """What a header says, or `None` at the end of an archive, which another may follow."""
        self._ended = block.count(0) == _BLOCK
        if self._ended:
            self._close_sample()
            return None
        try:
            member = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            if member.type not in _ABOUT_THE_NEXT:
                member.name = self._extension.get("path", member.name)
                member.size = int(self._extension.get("size", member.size))
            elif member.size > _MAX_EXTENSION:
                raise ValueError("its extension is too long")
            if member.size < 0:
                raise ValueError("its size is negative")
        except (tarfile.HeaderError, ValueError) as error:
            raise self.error(
                f"not a tar header ({error}). Unless the file is damaged, pass its compression=.",
                at,
            ) from None
        return member

    def _field(self, member: tarfile.TarInfo, at: int) -> str | None:
        """The key under which the member belongs in the current sample, unless it is skipped."""
        linked = member.islnk() or member.issym()
        if not ((member.isreg() or linked) and (match := _STEM_AND_FIELD.fullmatch(member.name))):
            return None
        stem, field = match[1], match[2].lower()
        if stem != self._sample.get("__key__"):
            self._close_sample()
            self._sample = {"__key__": stem}
        if self._spoilt:
            return None
        if field in self._sample:
            problem = f"the sample {stem!r} has {field!r} twice. Rename one of the files."
        elif linked or member.issparse() or "GNU.sparse.major" in self._extension:
            problem = (
                f"{member.name!r} is a link or is sparse. Pack the files with "
                "tar --dereference --hard-dereference, and without --sparse."
            )
        elif member.size + sum(map(len, self._sample.values())) - len(stem) > self._limit:
            problem = too_large(f"the sample {stem!r}", self._limit)
        else:
            return field
        self._spoilt = True
        self.reject(self.error(problem, at))
        return None

    def _close_sample(self) -> None:
        if self._sample and not self._spoilt:
            self.out.append(self._sample)
        self._sample, self._spoilt = {}, False

    def finish(self) -> None:
        if not self._ended:
            raise self.cut_short()

    def cut_short(self) -> DataError:
        return self.error("the tar archive is cut short. Fetch it again, or pass its compression=.")


def _extension(kind: bytes, body: bytes) -> dict[str, str]:
    """The attributes in a GNU long name, or in the `length key=value` records of a pax header."""
    if kind == tarfile.GNUTYPE_LONGNAME:
        return {"path": body.rstrip(b"\0").decode(errors="surrogateescape")}
    attributes, start = {}, 0
    while record := re.compile(rb"([1-9]\d{0,8}) ([^=]+)=").match(body, start):
        start += int(record[1])
        value = body[record.end() : start - 1]
        attributes[record[2].decode(errors="replace")] = value.decode(errors="surrogateescape")
    return attributes
