"""Lines of text, which CSV and JSON Lines build on."""

import codecs
from abc import abstractmethod
from typing import Any, ClassVar

from ops.errors import DataError
from ops.files.parser import Parser, data_error, too_large

FLAW = "\udcff"
"""Stands around bytes that do not decode. It is a lone surrogate, which no valid text has."""

_LOOK_FOR_LF = 2**16


def _mark_flaw(error: Any) -> tuple[str, int]:
    return f"{FLAW}{error.object[error.start : error.end].hex(' ')}{FLAW}", error.end


codecs.register_error("aiodataset.flaw", _mark_flaw)


class Decoded(Parser):
    """Decodes the content, and hands it on in whole lines."""

    saved: ClassVar[tuple[str, ...]] = ("line", "cr_ends", "_rest", "_skipping")

    def __init__(self, path: str, encoding: str, limit: int) -> None:
        super().__init__(path)
        self.limit = limit
        self.line = 1
        """The number of the first line that has not been parsed."""
        self.cr_ends: bool | None = None
        """Whether a lone CR ends a line, as it does in a file without LF. `None` until known."""
        self._encoding = encoding
        self._decoder = codecs.getincrementaldecoder(encoding)("aiodataset.flaw")
        self._rest: list[str] = []
        """The parts of the unfinished line."""
        self._rest_length = 0
        self._skipping = False

    @abstractmethod
    def parse(self, text: str) -> None:
        """Take lines with their ends, which only the file's last can lack, and advance `line`."""

    def feed(self, piece: bytes) -> None:
        self._cut(piece, final=False)

    def finish(self) -> None:
        self._cut(b"", final=True)

    def error(self, problem: str) -> DataError:
        return data_error(self.path, problem, line=self.line)

    def overlong(self) -> None:
        """Deal with a line that is beyond the limit."""
        self.reject(self.error(too_large("the line", self.limit)))

    def undecodable(self, text: str) -> DataError:
        """The error for a record with a `FLAW`. It is raised here if the file is no such text."""
        before, flaw, _ = text.split(FLAW, 2)
        error = self.error(
            f"cannot decode the bytes <{flaw}> after {before[-20:]!r} as {self._encoding}. Pass "
            'the encoding= that the file was saved in, such as "cp1252" or "utf-16", or its '
            "compression=."
        )
        if "\0" in text:  # Those of its lines that happened to decode would be garbage.
            raise error
        return error

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"decoder": list(self._decoder.getstate())}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._decoder.setstate(tuple(state["decoder"]))
        self._rest_length = sum(map(len, self._rest))

    def _cut(self, piece: bytes, *, final: bool) -> None:
        try:
            text = self._decoder.decode(piece, final)
        except UnicodeError as error:
            raise self.error(f"{error}. Pass the encoding= that the file was saved in.") from None
        if self.cr_ends is None:
            text = self._take_rest() + text
            if text.find("\n", 0, _LOOK_FOR_LF) >= 0:
                self.cr_ends = False
            elif final or len(text) >= _LOOK_FOR_LF:
                self.cr_ends = text.find("\r", 0, _LOOK_FOR_LF - 1) >= 0
            else:
                self._rest = [text]
                return
        # A CR at the end of a piece is held back, since an LF may follow.
        if self._rest and self._rest[-1] == "\r":
            text = self._rest.pop() + text
        held = ["\r"] if text.endswith("\r") and not final else []
        text = text[:-1] if held else text
        if self._skipping:
            text = self._skip_line(text)

        end = max(text.rfind("\n"), text.rfind("\r") if self.cr_ends else -1) + 1
        if end or final:
            end = len(text) if final else end
            if lines := self._take_rest() + text[:end]:
                self.parse(lines)
        if end < len(text):
            self._rest.append(text[end:])
            self._rest_length += len(text) - end
            if self._rest_length > self.limit + 1:
                self._rest, self._rest_length, self._skipping = [], 0, True
                self.overlong()
                self.line += 1
        self._rest += held

    def _take_rest(self) -> str:
        rest, self._rest, self._rest_length = self._rest, [], 0
        return "".join(rest)

    def _skip_line(self, text: str) -> str:
        """What follows the first line end, if there is one."""
        _, end, after = (_with_lf(text) if self.cr_ends else text).partition("\n")
        self._skipping = not end
        return after


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


class Lines(Decoded):
    """Gives each line, without its end."""

    pieces = 2**13, 2**16

    def parse(self, text: str) -> None:
        if "\r" in text:
            text = _with_lf(text) if self.cr_ends else text.replace("\r\n", "\n")
        lines = text.split("\n")
        if not lines[-1]:
            lines.pop()
        if len(text) <= self.limit and FLAW not in text:
            self.accept(lines)
            return
        for line in lines:
            if len(line) > self.limit:
                self.overlong()
            elif FLAW in line:
                self.reject(self.undecodable(line))
            else:
                self.accept([line])
                continue
            self.line += 1

    def accept(self, lines: list[str]) -> None:
        """Take lines that are sound, and advance `line`."""
        self.out += lines
        self.line += len(lines)
