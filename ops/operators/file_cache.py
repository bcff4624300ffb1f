"""`cache`, in a file: a header, a record for each chunk of elements, and an end mark."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, BinaryIO

from ops.errors import CheckpointError, fault
from ops.operators.cache import Cache, Memory
from ops.plan import opaque, tuning
from ops.runtime import Failure, Holding, Run, Scope, Signal, Stage, State, blame, take_first
from ops.storage import codec
from ops.storage.atomic import atomic_write, remove_abandoned_drafts

_KIND = "cache"
_VERSION = 1


class FileCache(Cache):
    """Keeps them in a local file. A checkpoint knows that by its identity, not by its path."""

    path: str = tuning()
    allow_pickle: bool = opaque()

    kept = None
    """Its `memory` holds no elements, and is no part of a checkpoint."""

    def arguments(self) -> dict[str, Any]:
        return {"in_file": True}

    def lower(self, scope: Scope) -> Stage:
        return _FileCacheStage(scope, self)


@lru_cache(maxsize=256)
def memory_of(path: str) -> Memory:
    """The one for all that cache in this file, such as the inner datasets of a `flat_map`."""
    return Memory()


class _Abandoned(Exception):
    """Ends a draft's `with` block in a way that removes the draft."""


class _CacheFile:
    """The blocking side of one pass. Only the stage's thread calls it."""

    _file: BinaryIO

    def __init__(self, op: FileCache) -> None:
        self.path, self._allow_pickle = op.path, op.allow_pickle
        self._resources = contextlib.ExitStack()

    def open(self, offset: int = 0) -> tuple[bytes, int] | None:
        """The finished cache's identity and the offset to read from, or `None` if there is none."""
        remove_abandoned_drafts(self.path)
        try:
            self._file = self._resources.enter_context(open(self.path, "rb"))  # noqa: SIM115
        except FileNotFoundError:
            return None
        header = self._load()
        if header["version"] > _VERSION:
            raise CheckpointError(f"the cache {self.path} is from a newer release of aiodataset")
        return header["id"], self._file.seek(offset or self._file.tell())

    def read(self) -> tuple[list[Any], int]:
        """The next chunk, which is empty at the end, and the offset after it."""
        return self._load(), self._file.tell()

    def begin(self) -> None:
        self._file = self._resources.enter_context(atomic_write(self.path))
        self.write({"version": _VERSION, "id": os.urandom(16)})

    def write(self, record: object) -> None:
        codec.dump(record, self._file, kind=_KIND, allow_pickle=self._allow_pickle)

    def publish(self) -> None:
        self.write([])
        self._resources.close()

    def abandon(self) -> None:
        with contextlib.suppress(_Abandoned), self._resources:
            raise _Abandoned

    def _load(self) -> Any:
        try:
            return codec.load(self._file, kind=_KIND, allow_pickle=self._allow_pickle)
        except (CheckpointError, EOFError) as error:
            reason = "it is cut short" if isinstance(error, EOFError) else error
            raise CheckpointError(
                f"cannot read the cache {self.path}: {reason}. Delete it to have it made again."
            ) from error


def _report(run: Run, job: asyncio.Future[Any]) -> None:
    if isinstance(failure := job.exception(), Failure):
        run.cleanup.errors.append(failure.error)


class _FileCacheStage(Stage):
    """One pass: reads the file if it exists, and otherwise the input, to write the file.

    Trouble with writing is one failure. The elements then pass on, and nothing is cached.
    """

    saved = ("_held", "_identity", "_offset", "_over")

    def __init__(self, scope: Scope, op: FileCache) -> None:
        super().__init__(scope)
        self.meter.executor = "thread"
        self._op = op
        self._file = _CacheFile(op)
        self._thread = self.thread()
        self._job: tuple[str, asyncio.Future[Any]] | None = None
        self._done = Signal(self.run)
        self._held: list[Any] = []
        self._identity: bytes | None = None
        """That of the file being read."""
        self._offset = 0
        self._written = 0
        self._writing = self._over = self._file_in_use = False

    def holding(self, supplier: Stage) -> Holding:
        return Holding(len(self._held))

    async def _pull(self, n: int) -> list[Any]:
        while self._job is not None or not (self._held or self._over):
            if self._job is not None:
                await self._complete(*self._job)
            elif self.inputs:
                await self._take_in(n)
                if not (self._held or self._job):
                    return []
            elif self.run.finishing:
                return []
            elif self._identity is None:
                self._start("open", self._file.open)
            else:
                self._start("read", self._file.read)
        return take_first(self._held, n)

    async def _take_in(self, n: int) -> None:
        try:
            self._held = await self.inputs[0].pull(n)
        except Failure:
            self._stop_writing()  # Later passes would lack the element, and even its error.
            raise
        if self._writing and self._held:
            # Before the elements go on, as whoever gets them may change them.
            self._start("write", self._file.write, self._held)
            self._written += len(self._held)
        elif self._writing and self.inputs[0].is_whole():
            self._writing = False
            self._start("write", self._file.publish)

    def _start(self, kind: str, job: Callable[..., Any], *args: object) -> None:
        self._job = kind, self._submit(job, *args)

    def _submit(self, job: Callable[..., Any], *args: object) -> asyncio.Future[Any]:
        def guarded() -> Any:
            try:
                return job(*args)
            except (CheckpointError, OSError) as error:
                raise blame(self.meter, error) from None

        self._file_in_use = True
        future, done = self._thread.submit(guarded), self._done
        future.add_done_callback(lambda _: done.notify())
        return future

    async def _complete(self, kind: str, job: asyncio.Future[Any]) -> None:
        await self._done.until(job.done)
        self._job = None
        if job.exception() is not None:
            self._over = kind != "write"
            self._stop_writing()
            if self._over and isinstance(failure := job.exception(), Failure):
                fault(failure.error)  # Trouble with writing loses no element, but this does.
        result = job.result()
        if kind == "read":
            self._held, self._offset = result
            self._over = not self._held
        elif kind == "open" and result is not None:
            self._identity, self._offset = result
        elif kind == "open":
            self.inputs.append(self._op.begin_pass(self.scope))
            self._writing = True
            self._start("write", self._file.begin)

    def _stop_writing(self) -> None:
        self._writing = False
        self.on_stop()

    def on_stop(self) -> None:
        # A write that is under way might yet fail, and leave a gap.
        sound = self._writing and not self._job
        if sound and self._op.keeps_stopped_pass(self.scope, self._written):
            self._submit(self._file.publish).add_done_callback(partial(_report, self.run))
        if self._file_in_use:
            self._thread.submit(self._file.abandon)

    async def _restore(self, state: State) -> None:
        if "inputs" in state:  # The draft is gone, so this pass goes on without writing.
            self.inputs.append(self._op.begin_pass(self.scope))
        await super()._restore(state)
        if self._identity is not None and not self._over:
            job = self._submit(self._file.open, self._offset)
            await self._done.until(job.done)
            if job.exception() is not None or job.result() != (self._identity, self._offset):
                raise CheckpointError(f"the cache {self._op.path} has changed since the checkpoint")
