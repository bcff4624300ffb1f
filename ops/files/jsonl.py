"""JSON Lines."""

import dataclasses
import datetime
import json
import os
import re
import sys
from typing import Any

import numpy as np

from ops.files.text import Lines

scan_value: Any = json.JSONDecoder().scan_once  # type: ignore[attr-defined]
"""The parser inside `json.loads`, without the Python code around it. Gives (value, end)."""

_CELLS = re.compile(r'(\w[^,;\t{[:]*|"[^"]*")[,;\t][^{[]*')
"""A line that may be the header or a row of a table."""
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"|NaN|Infinity')


class JsonLines(Lines):
    """Gives the value on each line that is not blank."""

    pieces = 2**12, 2**15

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


def json_lines(values: list[Any], nan: str = "NaN") -> bytes:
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
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "m":
        if value.dtype.kind == "M":  # `tolist` would make integers of nanoseconds.
            texts = np.asarray(value).astype(str).astype(object)
            texts[np.isnat(value)] = None
            return texts.tolist()
        return value.tolist()
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NaT or value is pandas.NA):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"JSON cannot hold a {type(value).__name__}. Convert it with map() first.")


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_to_json_value).encode
