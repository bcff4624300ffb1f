"""Writes to URLs: a finished local file is uploaded."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ops import urls
from ops.files.stores import http
from ops.files.stores.remote import Remote
from ops.storage import locks

_DRAFT = "aiodataset-{}.upload"


@contextlib.contextmanager
def upload(target: Remote) -> Iterator[BinaryIO]:
    """A file that is uploaded if the block ends without an exception.

    Closing one of fsspec's own files would publish it, however little had been written.
    """
    file = None
    while file is None:  # It is locked, so that it is not taken for abandoned.
        draft = Path(tempfile.gettempdir(), _DRAFT.format(os.urandom(8).hex()))
        file = locks.create_locked(draft, permissions=0o600)
    try:
        yield file
        file.flush()
        _put(str(draft), target)
    finally:
        locks.discard(draft, file)


def _put(draft: str, target: Remote) -> None:
    system, path = target.system()

    def add_to_zip() -> None:
        # Left to the garbage collector, a failure to finish the archive would go unreported.
        with contextlib.closing(system.fo), contextlib.closing(system):
            system.put_file(draft, path)

    if target.protocol in urls.WEB:
        target.retrier.call(http.post, system, path, draft, target.retrier)
    elif target.protocol == "zip":
        target.retrier.call(add_to_zip, retry=False)
    else:
        target.retrier.call(system.put_file, draft, path)


def remove_abandoned_uploads() -> None:
    """Remove what killed processes had made for uploading."""
    for draft in Path(tempfile.gettempdir()).glob(_DRAFT.format("*")):
        locks.remove_if_abandoned(draft)
