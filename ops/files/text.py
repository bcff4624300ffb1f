"""Lines of text, which CSV and JSON Lines build on."""

import codecs
from abc import abstractmethod
from typing import Any, ClassVar

from ops.errors import DataError
from ops.files.parser import Parser, data_error, too_large

BAD_BYTES = "\udcff"
"""In decoded text, this marker stands on both sides of the hex digits of bytes that did not decode.

So decoding goes on, and only the record with the marker fails. It is a lone surrogate, which no
valid text has.
"""

NEWLINE_SAMPLE = 2**16
"""How many characters at the start of a file decide whether a lone CR ends a line."""


def _mark_bad_bytes(error: Any) -> tuple[str, int]:
    return f"{BAD_BYTES}{error.object[error.start : error.end].hex(' ')}{BAD_BYTES}", error.end


codecs.register_error("aiodataset.mark", _mark_bad_bytes)


class TextParser(Parser):
    """Decodes the content, and passes it to `parse` in whole lines."""

    saved: ClassVar[tuple[str, ...]] = ("line", "cr_ends", "_rest", "_skipping")

    def __init__(self, path: str, encoding: str, limit: int) -> None:
        super().__init__(path)
        self.limit = limit
        self.line = 1
        """The number of the first line that has not been parsed."""
        self.cr_ends: bool | None = None
        """Whether a lone CR ends a line, as it does in a file without LF. `None` until known."""
        self._encoding = encoding
        self._decoder = codecs.getincrementaldecoder(encoding)("aiodataset.mark")
        self._rest: list[str] = []
        """The parts of the unfinished line."""
        self._rest_length = 0
        self._skipping = False
        """Whether the unfinished line is too long, and is being dropped up to its end."""

    @abstractmethod
    def parse(self, text: str) -> None:
        """Take whole lines, and advance `line`. Only the last of a file can lack its line end."""

    def finish(self) -> None:
        self.feed(b"", final=True)

    def error(self, problem: str) -> DataError:
        return data_error(self.path, problem, line=self.line)

    def too_long(self) -> None:
        """Report a line that is longer than the limit."""
        self.reject(self.error(too_large("the line", self.limit)))

    def undecodable(self, text: str) -> DataError:
        """The error for a record that holds `BAD_BYTES`.

        If the record has NULs too, the whole file is binary or in another encoding. The error is
        then raised instead, since the lines that happened to decode would be garbage.
        """
        before, digits, _ = text.split(BAD_BYTES, 2)
        error = self.error(
            f"cannot decode the bytes <{digits}> after {before[-20:]!r} as {self._encoding}. Pass "
            'the encoding= that the file was saved in, such as "cp1252" or "utf-16", or its '
            "compression=."
        )
        if "\0" in text:
            raise error
        return error

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"decoder": list(self._decoder.getstate())}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._decoder.setstate(tuple(state["decoder"]))
        self._rest_length = sum(map(len, self._rest))

    def decode(self, piece: bytes, final: bool) -> str:
        """The text that this piece completes."""
        try:
            return self._decoder.decode(piece, final)
        except UnicodeError as error:
            raise self.error(f"{error}. Pass the encoding= that the file was saved in.") from None

    def feed(self, piece: bytes, *, final: bool = False) -> None:
        text = self.decode(piece, final)
        if self.cr_ends is None:  # Hold all text back until it shows how lines end.
            text = self._take_rest(text)
            if text.find("\n", 0, NEWLINE_SAMPLE) >= 0:
                self.cr_ends = False
            elif final or len(text) >= NEWLINE_SAMPLE:
                self.cr_ends = text.find("\r", 0, NEWLINE_SAMPLE - 1) >= 0
            else:
                self._rest = [text]
                return
        # A CR at the end of a piece is held back, since an LF may follow.
        if self._rest and self._rest[-1] == "\r":
            text = self._rest.pop() + text
        trailing_cr = ["\r"] if text.endswith("\r") and not final else []
        text = text[:-1] if trailing_cr else text
        if self._skipping:
            _, line_end, text = (_with_lf(text) if self.cr_ends else text).partition("\n")
            self._skipping = not line_end

        # Parse up to the last line end, and keep what follows for the next piece.
        end = max(text.rfind("\n"), text.rfind("\r") if self.cr_ends else -1) + 1
        end = len(text) if final else end
        if (end or final) and (lines := self._take_rest(text[:end])):
            self.parse(lines)
        if end < len(text):
            self._rest.append(text[end:])
            self._rest_length += len(text) - end
            if self._rest_length > self.limit + 1:  # One more for the CR of a CRLF.
                self._rest, self._rest_length, self._skipping = [], 0, True
                self.too_long()
                self.line += 1
        self._rest += trailing_cr

    def _take_rest(self, more: str = "") -> str:
        """The unfinished line and `more`, joined in one go so that a long line is copied once."""
        rest, self._rest, self._rest_length = self._rest, [], 0
        return "".join([*rest, more])


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


class Lines(TextParser):
    """Gives each line, without its end."""

    pieces = 2**13, 2**16

    def parse(self, text: str) -> None:
        if "\r" in text:
            text = _with_lf(text) if self.cr_ends else text.replace("\r\n", "\n")
        lines = text.split("\n")
        if not lines[-1]:
            lines.pop()
        if len(text) <= self.limit and BAD_BYTES not in text:
            self.accept(lines)
            return
        for line in lines:
            if len(line) > self.limit:
                self.too_long()
            elif BAD_BYTES in line:
                self.reject(self.undecodable(line))
            else:
                self.accept([line])
                continue
            self.line += 1

    def accept(self, lines: list[str]) -> None:
        """Take lines that have decoded and are within the limit, and advance `line`."""
        self.out += lines
        self.line += len(lines)
