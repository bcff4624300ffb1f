"""A zip archive with one member, as a kind of compression."""

import time
import zipfile
from collections.abc import Iterator
from typing import BinaryIO

from ops.files.parser import Damage

_SHOWN_NAMES = 3


def member_blocks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """The content of the only member, in blocks of at most `size` bytes."""
    if not file.seekable():
        raise Damage("a zip archive cannot be read from a pipe. Save it as a file first.")
    try:
        with zipfile.ZipFile(file) as archive, archive.open(_only_member(archive)) as member:
            while block := member.read(size):
                yield block
    except (Damage, MemoryError):
        raise
    except Exception as error:  # Each method of compression has an exception of its own.
        # That of bz2 is a bare OSError. Any other comes from the file system.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise Damage(
            f"cannot read the zip archive ({error}). Unless it is damaged or cut short, unpack "
            "it with another tool, or pass the right compression=, or None."
        ) from error


def _only_member(archive: zipfile.ZipFile) -> str:
    # macOS adds hidden files of its own to what it packs.
    names = [
        member.filename
        for member in archive.infolist()
        if not (member.is_dir() or member.filename.rpartition("/")[2].startswith(("._", ".DS_")))
    ]
    if len(names) != 1:
        raise Damage(
            f"the zip archive holds {len(names)} files, and not one: {names[:_SHOWN_NAMES]}. Name "
            'one as "zip://member::archive.zip", or find several with '
            'list_files("zip://**/*::archive.zip").'
        )
    return names[0]


class MemberOutput:
    """Writes an archive whose member has the archive's name, less `.zip`."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        name = name[:-4] if name.lower().endswith(".zip") else name
        info = zipfile.ZipInfo(name or "content", time.localtime()[:6])
        info.compress_type = zipfile.ZIP_DEFLATED
        self._archive = zipfile.ZipFile(file, "w")
        self._member = self._archive.open(info, "w", force_zip64=True)  # It may exceed 4 GiB.

    def write(self, data: bytes) -> None:
        """Add to the member."""
        self._member.write(data)

    def close(self) -> None:
        """End the member and the archive."""
        with self._archive:
            self._member.close()
