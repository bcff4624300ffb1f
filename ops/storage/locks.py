"""Locks on files that end with their process, and so tell a live run's files from a dead one's.

Invariant: only the holder of a file's lock renames or removes it.
"""

import contextlib
import os
import sys
import threading
import weakref
from pathlib import Path
from typing import BinaryIO, cast

if sys.platform != "win32":
    import fcntl

_files: weakref.WeakSet[BinaryIO] = weakref.WeakSet()
_no_fork = threading.RLock()
"""Keeps a fork from coming between the opening of a file and its entry in `_files`."""


def open_lockable(path: Path, mode: str, permissions: int = 0o666) -> BinaryIO:
    """Open a binary file that no forked child keeps, since the child would keep its lock too."""
    with _no_fork:
        file = open(path, mode, opener=lambda name, flags: os.open(name, flags, permissions))  # noqa: SIM115
        _files.add(binary := cast(BinaryIO, file))
    return binary


def lock(file: BinaryIO) -> None:
    """Raise `BlockingIOError` if another holds it, or another `OSError` if there are no locks."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def create_locked(path: Path, permissions: int = 0o666) -> BinaryIO | None:
    """A new file that nobody will take for abandoned, or `None` if another name must be tried."""
    try:
        file = open_lockable(path, "xb", permissions)
    except FileExistsError:
        return None
    try:
        lock(file)
    except BlockingIOError:  # It has just been taken for abandoned.
        file.close()
        return None
    except OSError:  # The file system has no locks, so nobody can take it for abandoned.
        pass
    if still_names(path, file):  # It may have been removed before we had the lock.
        return file
    file.close()
    return None


def remove_if_abandoned(path: Path) -> None:
    """Remove a file, unless a live process holds its lock."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":  # It refuses to remove a file that is open.
            path.unlink()
            return
        with open_lockable(path, "r+b") as file:
            lock(file)
            if still_names(path, file):
                path.unlink()


def discard(path: Path, file: BinaryIO) -> None:
    """Remove and close a file of our own. In a forked child, it stays."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            file.close()
        if file.closed or still_names(path, file):
            path.unlink()
    with contextlib.suppress(OSError):  # On a full disk, closing tries to flush once more.
        file.close()


def still_names(path: Path, file: BinaryIO) -> bool:
    """Whether `path` is still the open `file`, and has not been removed or made anew."""
    try:
        return os.path.samestat(path.lstat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def _let_go_in_child() -> None:
    """Point the descriptors elsewhere. Closing the files would write their buffers twice."""
    _no_fork.release()
    if files := [file for file in _files if not file.closed]:
        with open(os.devnull, "r+b") as nowhere:
            for file in files:
                os.dup2(nowhere.fileno(), file.fileno(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_let_go_in_child
    )
