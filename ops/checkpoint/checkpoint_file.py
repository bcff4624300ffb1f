"""The file that a run resumes from and saves to. All I/O here blocks."""

import contextlib
import os
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from ops.errors import CheckpointError
from ops.storage import atomic, locks

_Version = tuple[int, bytes]
"""A file's size and its last bytes, which are the checksum of all of it."""
_CHECKSUM_BYTES = 4
_LOCK_ATTEMPTS = 10
"""On a file system whose files have no lasting identity, no lock ever seems to be in place."""


class CheckpointFile:
    """Lets any number of runs read a checkpoint, and one at a time write it.

    The lock is on a hidden file beside it, since the checkpoint is another file after each save.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._own: list[_Version] = []
        """What this run has read or written. Anything else in the file is another run's."""
        self._lock: tuple[Path, BinaryIO] | None = None
        self._unlock: Callable[[], object] = lambda: None

    def read(self, load: Callable[[BinaryIO], Any]) -> Any:
        """What `load` makes of the file, or `None` if there is none yet."""
        try:
            with open(self.path, "rb") as file:
                saved = load(file)
                self._own = [_version(file)]
        except FileNotFoundError:
            if os.path.isdir(os.path.dirname(self.path)):
                return None
            raise CheckpointError(f"the checkpoint's folder does not exist: {self.path}") from None
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"cannot resume from {self.path}: {error}") from error
        return saved

    def write(self, data: bytes) -> None:
        """Replace the file, unless that would undo the work of another run."""
        self.claim()
        try:
            self._check_unchanged()
            # The write can still fail once the new file is in place.
            self._own.append(version := (len(data), data[-_CHECKSUM_BYTES:]))
            with atomic.atomic_write(self.path) as file:
                file.write(data)
        except OSError as error:
            raise CheckpointError(f"cannot write the checkpoint {self.path}: {error}") from error
        self._own = [version]

    def claim(self) -> None:
        """Become the one run that may save here, until `release`."""
        try:
            # Also if the lock's file has been removed, by its last holder or with its folder.
            for _ in range(_LOCK_ATTEMPTS):
                if self._lock is not None and locks.still_names(*self._lock):
                    return
                self.release()
                self._take_lock()
        except BlockingIOError:
            raise CheckpointError(
                f"another live run is saving to the checkpoint {self.path}. Wait until it has "
                "ended, or give each run a checkpoint of its own."
            ) from None
        except OSError:  # There are no locks here, or else the write will say what is wrong.
            pass

    def release(self) -> None:
        """Give up the lock, if this run has it, and remove its file."""
        self._lock = None
        self._unlock()

    def _take_lock(self) -> None:
        path = _lock_path(self.path)
        try:
            file = locks.open_lockable(path, "ab")
        except PermissionError:  # It is another user's, and may be left from a run that died.
            file = locks.open_lockable(path, "rb")
        try:
            locks.lock(file)
        except BlockingIOError:
            file.close()
            raise
        except OSError:
            locks.discard(path, file)
            raise
        self._lock = path, file
        # Also for a stream that is never closed.
        self._unlock = weakref.finalize(self, locks.discard, path, file)

    def _check_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self.path, "rb") as file:
            if _version(file) not in self._own:
                self.release()
                raise CheckpointError(
                    f"another run has replaced the checkpoint {self.path} since this one read it, "
                    "and saving would undo its progress. Open the dataset again to resume from it."
                )


def _version(file: BinaryIO) -> _Version:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _CHECKSUM_BYTES))
    return size, file.read()


def _lock_path(path: str) -> Path:
    target = Path(os.path.realpath(path))
    name = target.name
    if len(name) > atomic.NAME_LENGTH:  # Names that begin alike must not share a lock.
        name = f"{name[: atomic.NAME_LENGTH]}.{zlib.crc32(os.fsencode(name)):08x}"
    return target.with_name(f".{name}.lock")
