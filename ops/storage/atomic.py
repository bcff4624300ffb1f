"""Writes a local file whole or not at all."""

import contextlib
import itertools
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl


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
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                file.close()
            if file.closed or _still_names(draft, file):
                draft.unlink()
        raise
    finally:
        with contextlib.suppress(OSError):  # On a full disk, closing tries to flush once more.
            file.close()
    _sync_folder(target.parent)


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


def _new_draft(target: Path) -> tuple[Path, BinaryIO]:
    """Create and lock the first of the target's numbered drafts that no live writer holds.

    Invariant: only the holder of a draft's lock renames or removes it. A lock ends with its
    process, which is how a dead writer's draft is told from a live one's.
    """
    drafts = (target.with_name(f".{target.name[:50]}.{n}.draft") for n in itertools.count())
    while True:
        draft = next(drafts)
        _remove_if_abandoned(draft)
        try:
            file = draft.open("xb")
        except FileExistsError:
            continue
        try:
            _lock(file)
        except BlockingIOError:  # Another writer has taken it for abandoned.
            file.close()
            continue
        except OSError:  # The file system has no locks, so nobody can take it for abandoned.
            pass
        if _still_names(draft, file):  # It may have been removed before we had the lock.
            break
        file.close()
    for later in itertools.takewhile(os.path.lexists, drafts):
        _remove_if_abandoned(later)
    return draft, file


def _remove_if_abandoned(draft: Path) -> None:
    """Remove a draft, unless a live writer holds its lock."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":  # It refuses to remove a file that is open.
            draft.unlink()
            return
        with draft.open("r+b") as file:
            _lock(file)
            if _still_names(draft, file):
                draft.unlink()


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _still_names(path: Path, file: BinaryIO) -> bool:
    """Whether `path` is still the open `file`, and has not been removed or made anew."""
    try:
        return os.path.samestat(path.lstat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def _sync_folder(folder: Path) -> None:
    """Make a rename in this folder survive a loss of power."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
