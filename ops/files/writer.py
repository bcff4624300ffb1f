"""Writes a dataset to files."""

import asyncio
import glob
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from ops.files.encoders import FileEncoder
from ops.files.listing import missing
from ops.files.locations import Location
from ops.files.waiting import Waiter
from ops.plan import Op, opaque, tuning
from ops.runtime import (
    MOMENT,
    ChunkSizer,
    Deadline,
    Failure,
    Holding,
    Scope,
    Snapshot,
    Stage,
    State,
    annotate,
    blame,
)
from ops.runtime.checkpoint_timing import CHECKPOINT_SECONDS, checkpoint_delay, skips_checkpoints
from ops.urls import ARCHIVES, WEB, is_url, protocol, shown, split_options

SHARD = re.compile(r"\{shard(?::(\d*d?))?\}")
_NUMBER = re.compile(r"[ \d]*\d")


def shard_path(path: str, shard: int) -> str:
    """The path of one shard. Unless told otherwise, its number is padded so that names sort."""
    return SHARD.sub(lambda field: format(shard, field[1] or "05d"), path)


def _remove_abandoned(target: Location) -> None:
    """Remove the drafts that killed runs left of any shard, whether or not it is written again."""
    from ops.storage.atomic import NAME_LENGTH, sweep  # Importing stays quick without it.

    if (path := target.local_path()) is None:
        from ops.files.stores.uploads import remove_abandoned_uploads

        remove_abandoned_uploads()
        return
    folders, name = os.path.split(os.path.abspath(path))
    ours = _NUMBER.sub("0", shard_path(name, 0))

    def is_ours(start: str) -> bool:
        found = _NUMBER.sub("0", start)
        return ours.startswith(found) if len(start) == NAME_LENGTH else found == ours

    for folder in glob.glob(SHARD.sub("*", glob.escape(folders))):
        sweep(folder, is_ours)


def _check_target(target: Location, sharded: bool) -> None:
    """Refuse an archive that cannot take the files, or would keep only the last of them."""
    url, options = (target := target.without_caches()).path, target.storage_options or {}
    if not is_url(url) or protocol(url) not in ARCHIVES:
        return
    mode = split_options(url, options)[0].get("mode")
    if protocol(url) == "zip" and (mode == "a" or (mode == "w" and not sharded)):
        return
    cure = "Write the files to a folder, and pack them afterwards"
    if protocol(url) == "zip":
        cure += ', or add them to the zip with storage_options={"zip": {"mode": "a"}}'
    raise ValueError(f"cannot write into the archive {shown(url)}. {cure}.")


class WriteFiles(Op):
    """Gives the number of elements written so far, after each file."""

    target: Location = opaque()
    rows_per_file: int | None
    seconds_per_file: float | None = tuning()
    compression: str | None
    new_encoder: Callable[[], FileEncoder] = opaque()
    """Not compared, so that a run which failed for want of a schema can resume with one."""

    always_saves = True
    """So its run claims the checkpoint as it opens, and not at the first save."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_target(self.target, sharded=self.rotates)

    @property
    def rotates(self) -> bool:
        """Whether a file can be complete before the run ends."""
        return self.rows_per_file is not None or self.seconds_per_file is not None

    def make_room_for(self, checkpoint: str) -> None:
        """Make the checkpoint's folder, if the first file would make it anyway. It blocks.

        Any other that is missing is an error: it may be a volume that is not mounted, and the run
        would start again from nothing.
        """
        folder = os.path.dirname(checkpoint)
        with suppress(Exception):  # Reading the checkpoint will then say what is wrong.
            path = self.target.local_path()
            if path and Path(os.path.abspath(shard_path(path, 0))).is_relative_to(folder):
                os.makedirs(folder, exist_ok=True)

    def arguments(self) -> dict[str, Any]:
        return {"path": shown(self.target.path)} | super().arguments()

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return WriterStage(scope, upstream, self)


class WriterStage(Stage):
    """Each pull writes one whole file: until it is full or old, or the input ends or pauses.

    A checkpoint is taken only between pulls, and so after the file is in place. If the process
    dies between the two, the next run writes that file again, and replaces it.

    Unlike other stages it cannot go on after a failure or a cancelled pull. Its file is discarded.
    """

    saved = ("written", "_shard")
    how_to_hold_less = "pass seconds_per_file=, with which a file is then completed early"

    def __init__(self, scope: Scope, upstream: Stage, op: WriteFiles) -> None:
        super().__init__(scope, upstream)
        self.written = 0
        self._target = op.target
        self._rows_per_file = op.rows_per_file
        self._seconds_per_file = op.seconds_per_file
        self._is_sharded = SHARD.search(op.target.path) is not None
        self._unpublished = 0
        """How many elements have been taken for the file that is being written."""
        self._deadline = Deadline(self.run.loop)
        """When that file is to be completed or, before it has begun, a checkpoint taken."""
        self._has_ended = False
        """Whether the input has ended or paused."""
        self._encoder = op.new_encoder()
        self._encoder.warn = self.meter.label.warn
        self._shard = 0
        self._thread = self.thread()
        self._sizer = ChunkSizer(self.run.loop, 2 * MOMENT)
        self._least = 1
        """How many elements to wait for: as many as the encoder likes, if they are small."""
        self._file = ExitStack()
        self._writing: asyncio.Future[None] | None = None
        self._tidied = False
        self._waiter = Waiter()

    def holding(self, supplier: Stage) -> Holding:
        return Holding(self._unpublished)

    async def _pull(self, n: int) -> list[int]:
        self._deadline.clear()
        if not self._tidied:
            self._tidied, self.run.on_hold_up = True, self._hold_up
            await self._thread.call(self._tidy)
        room = self._rows_per_file or (sys.maxsize if self._is_sharded or not self._shard else 0)
        elements = await self._gather(room)
        if room and not (elements or self._has_ended):
            return [self.written]  # No file is due, but a checkpoint is.
        # Only an empty dataset makes an empty file. A run that is stopped before its first element
        # must not replace a file with one.
        if not elements and (self._shard or self.is_paused()):
            return []
        await self._in_thread(self._begin)
        await self._jobs_done()
        parts, size = [], 0
        while elements:
            part, part_size = self._encode(elements)
            parts.append(part)
            size += part_size
            room -= len(elements)
            elements = await self._gather(room)
            if size >= self._encoder.write_bytes or not elements:
                await self._in_thread(self._encoder.write, parts)
                parts, size = [], 0
        await self._in_thread(self._commit)
        await self._jobs_done()
        self._shard += 1
        self._unpublished = 0
        return [self.written]

    async def _gather(self, most: int) -> list[Any]:
        """The elements for one part: as many as can be encoded quickly."""
        least = min(most, self._least)
        most = min(most, max(least, self._sizer.size))
        elements: list[Any] = []
        while len(elements) < least and (more := await self._take(most - len(elements))):
            elements += more
        return elements

    async def _take(self, n: int) -> list[Any] | None:
        """Up to `n` more elements for this file, or `None` if its time is up."""
        while (chunk := await self._deadline.pull(self.upstream, n)) is None:
            if not (self._unpublished and skips_checkpoints(self.run)):
                return None
            # No checkpoint would count this file. The next run may fit its rows into fewer files,
            # and so not replace it. A full file has no such risk.
            self._deadline.clear()
            self._deadline.within(CHECKPOINT_SECONDS)
        self._has_ended = not chunk
        # After a source has failed, the file is not whole, unless a later run will add the rest.
        can_resume = self.run.is_durable and self._is_sharded
        if self._has_ended and not can_resume and (error := self.run.final_error) is not None:
            self.run.abort(error)
            raise error
        if not self._unpublished:
            self._deadline.clear()
            if self._seconds_per_file is not None:
                self._deadline.within(self._seconds_per_file)
        self._unpublished += len(chunk)
        return chunk

    def _hold_up(self, is_full: bool, needs_checkpoint: bool) -> None:
        if self._unpublished:
            if is_full and self._seconds_per_file is not None:
                self._deadline.within(checkpoint_delay(self.run, 0))
        elif needs_checkpoint:
            self._deadline.within(checkpoint_delay(self.run, 0 if is_full else CHECKPOINT_SECONDS))

    def _encode(self, elements: list[Any]) -> tuple[Any, int]:
        start = perf_counter()
        self._sizer.start()
        try:
            encoded = self._encoder.encode(elements)
        except Exception as error:
            last = self.written + len(elements) - 1
            annotate(error, f"While encoding the elements {self.written} to {last}")
            raise blame(self.meter, error) from None
        self._sizer.stop(len(elements))
        self._least = max(1, min(self._encoder.least_rows, 2**16 * len(elements) // encoded[1]))
        self.written += len(elements)
        self.meter.add_work(perf_counter() - start)
        return encoded

    async def _in_thread(self, job: Callable[..., None], *args: object) -> None:
        """Start a job once the last has succeeded, so that encoding overlaps writing."""
        await self._jobs_done()
        self._writing = self._thread.submit(self._guarded, job, *args)

    async def _jobs_done(self) -> None:
        if self._writing is not None:
            await asyncio.shield(self._writing)

    def _guarded(self, job: Callable[..., None], *args: object) -> None:
        try:
            job(*args)
        except Exception as error:
            annotate(error, f"While writing {shown(shard_path(self._target.path, self._shard))}")
            raise blame(self.meter, error) from None

    def _location(self, shard: int) -> Location:
        return self._target._replace(path=shard_path(self._target.path, shard))

    def _tidy(self) -> None:
        with suppress(Exception):  # If the target cannot be reached, writing will say so.
            _remove_abandoned(self._target)

    def _missing_files(self) -> list[str]:
        if protocol(self._target.without_caches().path) in WEB:  # It need not serve what it takes.
            return []
        with suppress(Exception):  # A store may let us write, but not list.
            written = list(map(self._location, range(self._shard)))
            return [file.path for file in missing(written, self._waiter)]
        return []

    def _begin(self) -> None:
        location = self._location(self._shard)
        file = self._file.enter_context(location.create(self._waiter))
        self._encoder.start(file, shown(location.path))

    def _commit(self) -> None:
        self._encoder.end()
        self._file.close()

    def _discard(self) -> None:
        self._encoder.abandon()
        self._file.__exit__(Failure, Failure(RuntimeError("the writer was stopped")), None)

    def on_stop(self) -> None:
        self.run.on_hold_up = None
        self._waiter.stop()
        if self._writing is not None:
            self._thread.submit(self._discard)

    def save(self, snapshot: Snapshot) -> State:
        return super().save(snapshot) | {"carried": self._encoder.carried}

    async def _restore(self, state: State) -> None:
        await super()._restore(state)
        self._encoder.carried = state["carried"]
        if gone := await self._thread.call(self._missing_files):
            self.meter.label.warn(
                f"{self.meter.label.name}: {len(gone)} of the {self._shard} files that its "
                f"checkpoint counts as written are gone, starting with {shown(gone[0])}. Their "
                "rows are not written again. To write them all anew, delete the checkpoint."
            )
