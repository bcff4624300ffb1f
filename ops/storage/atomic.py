"""Writes a local file whole or not at all."""

import contextlib
import itertools
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from ops.storage import locks

NAME_LENGTH = 50
"""How much of a file's name goes into that of a hidden file beside it, which must fit too."""

_DRAFT = re.compile(r"\.(.+)\.\d+\.draft", re.DOTALL)
_MAX_GAP = 8
"""Drafts are numbered from 0, but those of writers that have ended leave gaps."""


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that replaces `path`, durably, if the block ends without an exception.

    Until then it is a hidden draft beside `path`. A draft that a killed process left behind is
    removed by the next write to the same path. Of writers that overlap, the last to end wins.
    """
    target = Path(os.path.realpath(path))
    mode = _existing_permissions(target)
    try:
        draft, file = _new_draft(target)
    except OSError as error:  # Name the path that the user gave, and not the draft.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        if mode is not None:
            draft.chmod(mode)
        yield file
        file.flush()
        os.fsync(file.fileno())
        if sys.platform == "win32":  # It cannot rename an open file.
            file.close()
        draft.replace(target)
    except BaseException:
        locks.discard(draft, file)
        raise
    file.close()
    _sync_folder(target.parent)


def remove_abandoned_drafts(path: str | os.PathLike[str]) -> None:
    """Remove the drafts that killed processes left of `path`, without listing its folder."""
    gap = 0
    for draft in _drafts(Path(os.path.realpath(path))):
        if os.path.lexists(draft):
            locks.remove_if_abandoned(draft)
            gap = 0
        elif (gap := gap + 1) == _MAX_GAP:
            return


def sweep(folder: str, is_ours: Callable[[str], bool]) -> None:
    """Remove the abandoned drafts in `folder`. `is_ours` gets the start of their target's name."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if (match := _DRAFT.fullmatch(entry.name)) and is_ours(match[1]):
                locks.remove_if_abandoned(Path(entry.path))


def _existing_permissions(target: Path) -> int | None:
    """The permissions of the file that is to be replaced, or `None` if there is none."""
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        error = IsADirectoryError if stat.S_ISDIR(mode) else OSError
        raise error(f"cannot replace {target}, which is not a regular file")
    return stat.S_IMODE(mode)


def _drafts(target: Path) -> Iterator[Path]:
    return (target.with_name(f".{target.name[:NAME_LENGTH]}.{n}.draft") for n in itertools.count())


def _new_draft(target: Path) -> tuple[Path, BinaryIO]:
    """Create and lock the first of the target's numbered drafts that no live writer holds."""
    remove_abandoned_drafts(target)
    drafts = _drafts(target)
    while (file := locks.create_locked(draft := next(drafts))) is None:
        pass
    return draft, file


def _sync_folder(folder: Path) -> None:
    """Make a rename in this folder survive a loss of power, where that can be done.

    Windows, some shared folders and a folder that may not be listed all refuse, each in its own
    way. The file is whole and in place by now, so the write has succeeded regardless.
    """
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
