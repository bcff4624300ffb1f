"""The items of a JSON array that may be far larger than memory, and on a single line."""

import json
import re
from typing import Any

from ops.files.jsonl import scan_value
from ops.files.parser import too_large
from ops.files.text import BAD_BYTES, TextParser

_SPACE: Any = re.compile(r"[ \t\r\n]*").match
_COMMA = re.compile(r"[ \t\r\n]*,[ \t\r\n]*").match
_AFTER_A_NUMBER = tuple(" \t\r\n,]")

_LONGEST_TOKEN = len(r"\ud83d\ude00")
"""An error further than this from the end of the text is not for want of the next piece."""

# What may come next.
_START, _FIRST, _ITEM, _SEPARATOR, _NOTHING = "start", "first", "item", "separator", "nothing"


class _Incomplete(Exception):
    """The text ends inside an item."""


class JsonItems(TextParser):
    """Gives each item. Bad JSON ends the file, as there is no telling where the next one starts."""

    saved = (*TextParser.saved, "_expecting", "_retry_at")

    def __init__(self, path: str, encoding: str, limit: int) -> None:
        super().__init__(path, encoding, limit)
        self._expecting = _START
        self._retry_at = 0
        """How long the unfinished item must be before it is parsed again. This doubles, or a
        large item would be parsed from its start for each piece."""

    def feed(self, piece: bytes, *, final: bool = False) -> None:
        self._rest.append(text := self.decode(piece, final))
        self._rest_length += len(text)
        if final or self._rest_length >= self._retry_at:
            self.parse(self._take_rest(), final)

    def settle(self) -> None:
        self.parse(self._take_rest())

    def finish(self) -> None:
        super().finish()
        if self._expecting != _NOTHING:
            raise self.error("the JSON array is cut short. Fetch the file again.")

    def parse(self, text: str, final: bool = False) -> None:
        at = 0
        try:
            while (at := _SPACE(text, at).end()) < len(text):
                if self._expecting == _ITEM or (self._expecting == _FIRST and text[at] != "]"):
                    at = self._take_items(text, at, final)
                else:
                    self._punctuation(text, at)
                    at += 1
        except _Incomplete:
            self._rest, self._rest_length = [text[at:]], len(text) - at
        self.line += text.count("\n", 0, at)
        self._retry_at = min(2 * self._rest_length, self.limit + _LONGEST_TOKEN)

    def _punctuation(self, text: str, at: int) -> None:
        found, expecting = text[at], self._expecting
        if expecting == _START and found == "\ufeff":
            return
        if expecting == _START and found == "[":
            self._expecting = _FIRST
        elif expecting == _SEPARATOR and found == ",":
            self._expecting = _ITEM
        elif expecting in (_FIRST, _SEPARATOR) and found == "]":
            self._expecting = _NOTHING
        elif expecting == _SEPARATOR:
            raise self._invalid(text, at, "not JSON: expecting ',' or ']'. Mend the file.")
        else:
            problem = "is not a JSON array" if expecting == _START else "goes on after its array"
            advice = "For a value on each line, use from_jsonl; for one object, json.load."
            raise self._invalid(text, at, f"the file {problem}. {advice}")

    def _take_items(self, text: str, at: int, final: bool) -> int:
        """Take at least the item at `at`, and return the place after what was taken."""
        trusted = len(text) <= self.limit and BAD_BYTES not in text
        start, append = at, self.out.append
        # The fast path takes items that a comma follows, which shows that they are complete.
        while trusted:
            try:
                value, end = scan_value(text, at)
            except (StopIteration, ValueError, RecursionError):
                break
            if not (comma := _COMMA(text, end)):
                break
            append(value)
            at, self._expecting = comma.end(), _ITEM
        return at if at > start else self._take_item(text, at, final)

    def _take_item(self, text: str, at: int, final: bool) -> int:
        try:
            value, end = _decode(text, at)
            if type(value) in (int, float) and not text.startswith(_AFTER_A_NUMBER, end):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)  # It may go on.
        except json.JSONDecodeError as error:
            unclosed = error.msg.startswith("Unterminated")
            end = len(text) if unclosed else error.pos
            if end - at <= self.limit:
                if end == len(text) or (not final and len(text) - end < _LONGEST_TOKEN):
                    raise _Incomplete from None
                problem = f"not JSON: {error.msg.removesuffix(' at')}. Mend the file."
                raise self._invalid(text, end, problem) from None
        except (ValueError, RecursionError) as error:
            raise self._invalid(text, at, f"cannot load the item: {error}") from None
        if end - at > self.limit:
            raise self._invalid(text, at, too_large("the item", self.limit))
        if (bad := text.find(BAD_BYTES, at, end)) < 0:
            self.out.append(value)
        else:
            self.line += (lines := text.count("\n", 0, bad))
            self.reject(self.undecodable(text[at:end]))
            self.line -= lines
        self._expecting = _SEPARATOR
        return end

    def _invalid(self, text: str, at: int, problem: str) -> Exception:
        """The error that ends the file at this place."""
        self.line += text.count("\n", 0, at)
        if text.startswith(BAD_BYTES, at):
            return self.undecodable(text[at:])
        if text.startswith("\0", at):
            return self.error('the text has NULs. Pass its encoding=, such as "utf-16-le".')
        return self.error(f"at {text[at : at + 1]!r}, {problem}")


_decode = json.JSONDecoder().raw_decode
