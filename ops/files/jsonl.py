"""JSON Lines."""

import codecs
import dataclasses
import datetime
import io
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ops.elements.foreign import as_numeric
from ops.files.records import fields_of, is_missing_in_pandas
from ops.files.text import Lines

_MAX_REFUSALS = 3
"""After msgspec has refused this many lines of a piece, `json` gets the rest. A refusal takes as
long as several lines, and some files have one on every line."""

scan_value: Any = json.JSONDecoder().scan_once  # type: ignore[attr-defined]
"""The parser inside `json.loads`, without the Python code around it. Gives (value, end)."""

_CELLS = re.compile(r'(\w[^,;\t{[:]*|"[^"]*")[,;\t][^{[]*')
"""A line that may be the header or a row of a table."""
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"|NaN|Infinity')


def _msgspec_loads() -> Callable[[bytes], Any] | None:
    """msgspec's parser, if a version is installed that can be trusted."""
    try:
        import msgspec
    except ImportError:
        return None
    # Another package may have installed one before 0.19, which wraps some integers of 65 bits.
    version = [int(number) for number in re.findall(r"\d+", msgspec.__version__)]
    return msgspec.json.decode if version >= [0, 19] else None


_fast_loads = _msgspec_loads()


class JsonLines(Lines):
    """Gives the value on each line that is not blank.

    `json` defines every value and error. msgspec, if installed, is only a quicker way to the same
    values: it refuses all that it would read differently, such as NaN, a float that overflows or
    a lone surrogate. (orjson would not do, since it rounds large integers without a word.)
    """

    pieces = 2**12, 2**16

    def __init__(self, path: str, encoding: str, limit: int) -> None:
        super().__init__(path, encoding, limit)
        self._is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")

    def feed(self, piece: bytes, *, final: bool = False) -> None:
        if _fast_loads is not None and self._is_utf8:
            piece = self._take_whole_lines(piece, _fast_loads)
        super().feed(piece, final=final)

    def _take_whole_lines(self, piece: bytes, loads: Callable[[bytes], Any]) -> bytes:
        """Parse lines straight from their bytes, and return what is left of the piece.

        Decoding and splitting the text first would take about as long as parsing it.
        """
        lines = io.BytesIO(piece).readlines()  # Three times quicker than `split`.
        if len(lines) < 3 or (longest := max(map(len, lines))) > self.limit:
            return piece
        # msgspec cuts an exponent off after five digits, which changes a float only if it has
        # over 9,000 digits itself. Every 64th byte is enough to rule such a number out.
        if longest > 9000 and re.search(rb"\d{64}", piece[::64]):
            return piece
        # The first line may have begun in an earlier piece, and the last may end in a later one.
        # After a line end the base class holds nothing back, so lines can then go past it.
        super().feed(lines[0])
        at, last = 1, len(lines) - 1
        for _ in range(0 if self.cr_ends else _MAX_REFUSALS):
            before = len(self.out)
            # msgspec's errors have no one base class. `extend` keeps the values before an error.
            with suppress(Exception):
                self.out.extend(map(loads, lines[at:last]))
            at += len(self.out) - before
            self.line += len(self.out) - before
            if at == last:
                break
            super().feed(lines[at])
            at += 1
        return b"".join(lines[at:])

    def accept(self, lines: list[str]) -> None:
        append, first = self.out.append, self.line
        for number, line in enumerate(lines, first):
            # The fast path takes a line that is one value and nothing else, not even a space.
            try:
                value, end = scan_value(line, 0)
                if end == len(line):
                    append(value)
                    continue
            except (StopIteration, ValueError, RecursionError):
                pass
            self.line = number
            self._load(line.removeprefix("\ufeff"))  # Joining files leaves their BOMs inside.
        self.line = first + len(lines)

    def _load(self, line: str) -> None:
        """The slow path, for a line that is blank, padded or invalid."""
        try:
            if line.strip():
                self.out.append(json.loads(line))
        except json.JSONDecodeError as error:
            advice = "Each line must hold one whole value; to skip others, add ignore_errors()."
            if "\0" in line:
                advice = 'Pass the encoding= that the file was saved in, such as "utf-16-le".'
            elif _CELLS.fullmatch(line):
                advice = f"If the file is CSV, read it with from_csv. {advice}"
            self.reject(self.error(f"not JSON at column {error.colno}: {error.msg}. {advice}"))
        except (ValueError, RecursionError) as error:
            self.reject(self.error(f"cannot load the value: {error}"))


def json_lines(values: list[Any], nan: str) -> bytes:
    """A line for each value, with `nan` for each float that is not a number."""
    text = "\n".join([*map(_encode, values), ""])
    if nan == "null" and ("NaN" in text or "Infinity" in text):
        text = _STRING_OR_CONSTANT.sub(_strict, text)
    # A lone surrogate can only stand inside a string, where this is its JSON escape.
    return text.encode(errors="backslashreplace")


def _strict(token: re.Match[str]) -> str:
    if token[0] == "Infinity":
        raise ValueError(
            'strict JSON cannot hold an infinity. Convert it with map(), or pass nan="NaN".'
        )
    return "null" if token[0] == "NaN" else token[0]


def _to_json_value(value: Any) -> Any:
    """Convert a value that `json` does not know to one that it does."""
    # `tolist` would make bare numbers of durations, and leaves long doubles as they are.
    if isinstance(value, np.ndarray | np.generic) and value.dtype.char not in "mgG":
        if value.dtype.kind == "M":  # `tolist` would make integers of nanoseconds.
            texts = np.asarray(value).astype(str).astype(object)
            texts[np.isnat(value)] = None
            return texts.tolist()
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if (array := as_numeric(value)) is not None:
        return array
    if is_missing_in_pandas(type(value)):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value):
        return fields_of(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}. Convert it with map() first.")


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_to_json_value).encode
