"""The source behind every file format."""

import os
import zlib
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from ops.errors import CheckpointError, DataError
from ops.files.blocks import Blocks, Content, Split, byte_blocks
from ops.files.locations import Location
from ops.files.parser import Damage, Parser
from ops.files.signatures import accepted_by
from ops.files.small_files import SmallFile, SmallFiles, read_if_small
from ops.files.versions import change, local_stamp
from ops.files.waiting import Waiter
from ops.operators.preloading import Preloadable, Preloaded
from ops.plan import Properties, opaque
from ops.runtime import MOMENT, ChunkSizer, Scope, Signal, Snapshot, Stage, State, blame
from ops.urls import is_url, shown


def summary(paths: Iterable[str]) -> str:
    """A short text that differs for another list of files."""
    if len(names := list(map(shown, paths))) < 2:
        return "".join(names)
    checksum = zlib.crc32(os.fsencode("\0".join(names)))
    return f"{names[0]} and {len(names) - 1} more ({checksum:08x})"


class FileSource(Preloadable):
    """Reads files one after another."""

    files: list[Location] = opaque()

    def arguments(self) -> dict[str, Any]:
        return {"paths": summary(file.path for file in self.files)} | super().arguments()


class ReadFiles(FileSource):
    """Feeds the bytes of each file to `parser(path, **options)`."""

    compression: str | None
    parser: Callable[..., Parser] = opaque()
    options: dict[str, Any] = opaque()
    spec: Any = opaque()

    def derive(self, given: Properties) -> Properties:
        return Properties(spec=self.spec)

    def arguments(self) -> dict[str, Any]:
        # The limit is left out, so that a run which it stopped can resume with a higher one.
        return super().arguments() | self.options | {"limit": None}

    def split(self) -> Callable[..., Generator[bytes]]:
        """What cuts a file into blocks of its content."""
        return partial(byte_blocks, self.compression, accepted_by(self.label.operator))

    def preload(self) -> SmallFile | None:
        return read_if_small(self.files[0], self.split()) if self.files else None

    def parse_preloaded(self, content: SmallFile) -> list[Any] | None:
        if len(self.files) > 1 or not self.only_parses:
            return None
        try:
            parser = self.parser(shown(self.files[0].path), **self.options)
            if len(content.data) > 2 * parser.pieces[0]:
                return None
            parser.feed(content.data)
            parser.finish()
        except Exception:  # The stage will come upon it too, and report it in its place.
            return None
        return None if parser.rejected else parser.out

    @property
    def only_parses(self) -> bool:
        """Whether its elements are those of the parser. A subclass's stages may do more."""
        return type(self).lower is ReadFiles.lower

    def lower(self, scope: Scope) -> Stage:
        return ReaderStage(scope, self, self.split(), partial(self.parser, **self.options))


class ReaderStage(Stage):
    """A thread fetches blocks, and the loop parses them in pieces.

    Parsing holds the GIL, so in a thread it would delay the host more than it does in slices.

    The position is a *mark*, from which the file can be parsed again, and the number of
    outcomes since then that have been delivered. The mark moves only past a piece that gave
    an outcome, so the unfinished record that it holds is never longer than one piece.
    """

    passive = True
    saved = ("_stamp", "_mark", "_delivered")

    def __init__(self, scope: Scope, op: FileSource, split: Split, parser: Callable[[str], Parser]):
        super().__init__(scope)
        self.meter.executor = "thread"
        self._files = op.files
        self._split = split
        self._new_parser = parser
        self._thread = self.thread()
        self._changed = Signal(self.run)
        self._sizer = ChunkSizer(self.run.loop, MOMENT)
        self._blocks: Blocks | SmallFile | None = None
        self._may_be_small = getattr(split, "func", None) is byte_blocks
        """Whether small files are read whole. For other formats, decoding outweighs the trip."""
        self._small_files: SmallFiles | None = None
        self._go_to(0)
        if self._may_be_small:
            self.start_from(Preloaded.take(scope, op))

    def start_from(self, content: SmallFile | None) -> None:
        """Take the content of the first file, if it has been read already."""
        self._blocks = content

    def _go_to(self, index: int) -> None:
        if self._blocks is not None:
            self._blocks.close()
        self._index = index
        self._blocks = None
        self._stamp: list[Any] | None = None
        self._mark: State | None = None
        self._delivered = 0
        self._offset = 0
        """How much of the content the parser has been fed."""
        self._ended = False
        self._damage: Exception | None = None
        """What ended the file early. It comes after all that the parser has given."""
        if index < len(self._files):
            self._parser = self._new_parser(shown(self._files[index].path))
            self._sizer.size = self._parser.pieces[0]

    @property
    def buffered(self) -> int:
        reading = self._index < len(self._files)
        return max(0, len(self._parser.out) - self._delivered) if reading else 0

    async def _pull(self, n: int) -> list[Any]:
        run = self.run
        while not run.finishing:
            if self._index >= len(self._files):
                await self._thread.idle()  # It may be closing a file that was given up.
                break
            if self._delivered < len(self._parser.out):
                return self._deliver(n)
            if self._ended:
                damage = self._damage
                self._go_to(self._index + 1)
                if damage is not None:
                    raise blame(self.meter, damage)
            elif self._blocks is None:
                await self._open()
            elif not self._blocks.ready():
                await self._changed.until(self._can_go_on)
            elif run.slicer.spent():
                await run.slicer.next_slice()
            else:
                self._parse(self._blocks)
        return []

    async def _open(self) -> None:
        """Take a step towards having the `_blocks` of the present file."""
        index, file = self._index, self._files[self._index]
        if not self._may_be_small or self._stamp is not None or is_url(file.path):
            self._blocks = self._stream(file)
            return
        if (small := self._small_files) is None:
            small = SmallFiles(self, self._thread, self._changed, self._files, self._split)
            self._small_files = small
        if small.has_tried(index):
            self._blocks = small.take(index) or self._stream(file)
        elif small.busy:
            await self._changed.until(
                lambda: small.has_tried(index) or not small.busy or self.run.finishing
            )
        elif small.can_start():
            small.start(index)
        else:
            await self.run.slicer.next_slice()

    def _stream(self, file: Location) -> Blocks:
        return Blocks(self, self._thread, self._changed, Content(file, self._split, self._offset))

    def _can_go_on(self) -> bool:
        return self.run.finishing or self._blocks is None or self._blocks.ready()

    def _deliver(self, n: int) -> list[Any]:
        out, rejected, start = self._parser.out, self._parser.rejected, self._delivered
        if rejected and rejected[-1] >= start:
            n = min(n, rejected[bisect_left(rejected, start)] - start)
            if not n:
                self._delivered += 1
                raise blame(self.meter, out[start])
        chunk = out[start : start + n]
        self._delivered += len(chunk)
        return chunk

    def _parse(self, blocks: Blocks | SmallFile) -> None:
        parser, start = self._parser, perf_counter()
        if parser.out:
            self._delivered -= len(parser.out)
            parser.out, parser.rejected = [], []
            self._mark = {"offset": self._offset, "parser": parser.snapshot()}
        try:
            if (piece := self._next_piece(blocks)) is None:
                self._ended = True
                parser.finish()
            else:
                self._sizer.start()
                parser.feed(piece)
                self._sizer.stop(len(piece))
                # A piece has a fixed cost too, which smaller ones would only pay more often.
                self._sizer.size = max(self._sizer.size, parser.pieces[0])
                self._offset += len(piece)
                if blocks.waits_for_writer():
                    parser.settle()
        except Damage as error:
            self._ended, self._damage = True, parser.error(str(error))
            self._damage.__cause__ = error.__cause__
        except Exception as error:
            self._ended, self._damage = True, error
        self._stamp = self._stamp or blocks.stamp
        self.meter.add_work(perf_counter() - start)

    def _next_piece(self, blocks: Blocks | SmallFile) -> Any:
        try:
            return blocks.take(min(self._sizer.size, self._parser.pieces[1]))
        except Exception:
            with suppress(DataError):  # What has ended the file is the better explanation.
                self._parser.settle()
            raise

    def on_stop(self) -> None:
        self._go_to(len(self._files))
        if self._small_files is not None:
            self._small_files.close()
        self._changed.notify()

    def save(self, snapshot: Snapshot) -> State:
        return {"file": self._index} | super().save(snapshot)

    async def _restore(self, state: State) -> None:
        self._go_to(state["file"])
        await super()._restore(state)
        if self._stamp:
            file, waiter = self._files[self._index], Waiter()
            try:
                problem = await self._thread.call(_change, file, self._stamp, waiter)
            finally:
                waiter.stop()
            if isinstance(problem, Exception):
                raise problem
            if problem:
                raise CheckpointError(
                    f"cannot resume {self.meter.label}: {shown(file.path)} {problem}. "
                    "Put back the file that was being read, or start afresh."
                )
            self._files = list(self._files)  # It could still change before the first read.
            self._files[self._index] = file._replace(resumed_from=self._stamp)
        if self._mark is not None:
            self._offset = self._mark["offset"]
            self._parser.restore(self._mark["parser"])


def _change(file: Location, stamp: list[Any], waiter: Waiter) -> str | Exception | None:
    """What has happened to the file since it had this stamp, or why its store will not say."""
    try:
        if not is_url(file.path) and not os.path.isfile(file.path):  # Opening a pipe would wait.
            return change(stamp, local_stamp(os.stat(file.path)))
        with file.open_version(waiter) as opened:
            return opened.change_since(stamp)
    except Exception as error:
        if is_url(file.path) and not isinstance(error, FileNotFoundError | IsADirectoryError):
            return error  # The checkpoint may be good, so do not advise to give it up.
        return f"cannot be read ({type(error).__name__})"
