"""The block reader: one file's content, fetched in a thread and one step ahead of its use."""

import asyncio
import errno
import io
from collections import deque
from collections.abc import Callable, Container, Generator, Iterator
from functools import partial
from time import perf_counter
from typing import Any, BinaryIO

import aiofiles.threadpool

from ops.files import compression
from ops.files.locations import Location
from ops.files.signatures import Format, refuse_other_formats
from ops.files.versions import CHANGED, OpenFile, Stamp
from ops.files.waiting import Waiter
from ops.runtime import Signal, Stage, StageThread
from ops.urls import is_url, shown

BLOCK_BYTES = 2**19
"""Enough to keep the loop parsing while the thread, which has to wait for the GIL, gets more."""

Split = Callable[[str, BinaryIO, int], Iterator[Any]]
"""Given a path, its open file and an offset, gives the blocks from there on. A block is
whatever has a length and can be sliced, and offsets count its items: bytes, or rows."""


def byte_blocks(
    option: str | None,
    accepted: Container[Format],
    path: str,
    file: BinaryIO,
    offset: int,
    scale: int = 1,
) -> Generator[bytes]:
    """The `Split` for bytes. It seeks if it can, and otherwise reads up to `offset` again.

    `option` is the user's `compression`. Content of a format that is not `accepted` is refused.
    A block has up to `scale` times the usual size.
    """
    size = scale * BLOCK_BYTES
    blocks: Iterator[bytes] = iter(partial(getattr(file, "read1", file.read), size), b"")
    at_start = not offset
    if (kind := compression.resolve(option, path)) == "zip":
        from ops.files.zip_member import member_blocks

        blocks = member_blocks(file, size)
    elif kind is not None:
        blocks = compression.decompress(kind, blocks, size)
    elif offset and file.seekable():
        file.seek(offset)
        offset = 0
    for block in blocks:
        if at_start:
            at_start = False
            refuse_other_formats(block, accepted)
        # Even an empty block: between two of them, a long catch-up can be stopped.
        yield block[offset:]
        offset = max(0, offset - len(block))


class Content(io.BufferedIOBase):
    """A blocking file that opens at the first read, and closes at its end or at an error.

    So a small file costs one trip to the thread, rather than four.
    """

    def __init__(self, location: Location, split: Split, offset: int) -> None:
        self.stamp: Stamp | None = None
        """That of the version that was opened, once there has been a block."""
        self.waiter = Waiter()
        self.error: Exception | None = None
        self.seconds = 0.0
        self.is_pipe = False
        self._steady = False
        """Whether a read never waits for a writer, as that of a pipe does."""
        self._blocks = self._read_blocks(location, split, offset)

    def _read_blocks(self, location: Location, split: Split, offset: int) -> Generator[Any]:
        with location.open_version(self.waiter) as opened:
            if location.resumed_from and opened.change_since(location.resumed_from):
                raise OSError(errno.ESTALE, CHANGED, shown(location.path))
            self.is_pipe = not opened.file.seekable()
            self._steady = not (self.is_pipe or is_url(location.path))
            yield from self._checked(split(location.path, opened.file, offset), opened)

    def _checked(self, blocks: Iterator[Any], opened: OpenFile) -> Iterator[Any]:
        """Each block, once it is known to be of the version that was opened."""
        try:
            for block in blocks:
                opened.check()
                self.stamp = self.stamp or opened.stamp()
                yield block
        except Exception:
            opened.check()  # What looks like damage may be a change, or a failed request.
            raise
        finally:
            if isinstance(blocks, Generator):  # It must end before its file does.
                blocks.close()
        opened.check()

    def read(self, size: int | None = -1) -> Any:
        """The next block, and the one after it if that shows the end at no great cost."""
        start = perf_counter()
        blocks = []
        try:
            blocks.append(next(self._blocks))
            if self._steady and type(blocks[0]) is bytes and len(blocks[0]) < BLOCK_BYTES:
                blocks.append(next(self._blocks))
        except StopIteration:
            self.close()
        except Exception as error:
            self.error = error
            self.close()
        self.seconds = perf_counter() - start
        return blocks

    def close(self) -> None:
        self._blocks.close()
        super().close()


class _Executor:
    """What aiofiles needs to use a stage's thread, and not the host's pool."""

    def __init__(self, thread: StageThread) -> None:
        self._thread = thread

    def submit(self, job: Callable[..., Any], *args: object) -> asyncio.Future[Any]:
        return asyncio.shield(self._thread.submit(job, *args))


class Blocks:
    """Reads one file for a stage. `changed` is notified when `ready` may have become true."""

    def __init__(self, stage: Stage, thread: StageThread, changed: Signal, content: Content):
        self._stage = stage
        self._thread = thread
        self._changed = changed
        self.content = content
        loop, executor = stage.run.loop, _Executor(thread)
        self._file: Any = aiofiles.threadpool.wrap(content, loop=loop, executor=executor)
        self._held: deque[Any] = deque()
        self._used = 0
        """How much of the first block has been taken."""
        self._fetching = self._ended = False
        self._fetch_ahead()

    @property
    def stamp(self) -> list[Any] | None:
        """The file's stamp, once there has been a block."""
        return self.content.stamp

    def ready(self) -> bool:
        """Whether `take` has an answer."""
        return self._ended or bool(self._held)

    def waits_for_writer(self) -> bool:
        """Whether this is a pipe, of which all that has come has been taken."""
        return self.content.is_pipe and not self.ready()

    def take(self, most: int) -> Any:
        """Up to `most` items of the content. At its end: `None`, or the error that ended it."""
        if not self._held:
            if self.content.error is not None:
                raise self.content.error
            return None
        block = self._held[0]
        piece = block[self._used : self._used + most]
        self._used += most
        if self._used >= len(block):
            self._held.popleft()
            self._used = 0
            self._fetch_ahead()
        return piece

    def close(self) -> None:
        """Have the thread close the file, after any read that is under way."""
        self._held.clear()
        if not self._ended:
            self._ended = True
            self.content.waiter.stop()
            self._thread.submit(self.content.close)

    def _fetch_ahead(self) -> None:
        if not (self._fetching or self._ended or len(self._held) > 1):
            self._fetching = True
            self._stage.spawn(self._fetch())

    async def _fetch(self) -> None:
        while not self._ended and len(self._held) <= 1:
            self._held += filter(len, await self._file.read())
            self._ended |= self.content.closed
            self._stage.meter.add_work(self.content.seconds)
            self._changed.notify()
        self._fetching = False
