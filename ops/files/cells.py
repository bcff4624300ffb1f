"""Converts the text of a CSV cell to the type that was asked for. What is ambiguous is refused."""

import re
from collections.abc import Callable
from datetime import date, datetime, time
from functools import partial
from typing import Any

from ops.errors import DataError, fault
from ops.files.parser import data_error

TYPES = (str, int, float, bool, date, datetime)

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, None)
}
# The dates that are accepted besides ISO 8601. In each, the order of day and month is certain.
_DATE_PATTERNS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<day>\d\d?)\.?[- ](?P<month>[a-z]+)\.?[- ](?P<year>\d{4})",
    r"(?P<month>[a-z]+)\.? (?P<day>\d\d?),? (?P<year>\d{4})",
)
_TIME = r"(?:(?:t|,? +)(?P<hour>\d\d?)(?P<rest>:.*))?"


def converter(kind: type | None, decimal: str) -> Callable[[str], Any] | None:
    """The function that converts a cell to `kind`. It may raise `ValueError` or `KeyError`.

    A column of `str` has none, since its cells stay exactly as they are. The kind `None` is text
    for the user's own converter, which is stripped and may be missing like any converted cell.
    """
    if kind is int:
        return partial(_int, (f"{decimal}0", f"{decimal}00"))
    if kind is float:
        return _float if decimal == "." else _float_with_comma
    others: dict[Any, Any] = {None: str, bool: _bool, date: _date, datetime: _datetime}
    return others.get(kind)


def _int(zero_fractions: tuple[str, ...], cell: str) -> int:
    if cell.isdigit():
        return int(cell)
    # pandas writes 12.0 for 12 in a column with missing values. 12.000 is refused, since that
    # may mean twelve thousand.
    if cell.endswith(zero_fractions):
        cell = cell.rstrip("0")[:-1]
    return int(_normalized(cell))


def _float(cell: str) -> float:
    return float(cell if cell.isascii() and "_" not in cell else _normalized(cell))


def _float_with_comma(cell: str) -> float:
    if "." in cell:
        raise ValueError(cell)
    return _float(cell.replace(",", "."))


def _normalized(number: str) -> str:
    """The number as `int` and `float` take it, with a typographic minus sign replaced."""
    if "_" in number:  # Python would take 2024_01 for a number.
        raise ValueError(number)
    return number.replace("\N{MINUS SIGN}", "-")


def _bool(cell: str) -> bool:
    return _BOOLEANS[cell.lower()]


def _date(cell: str) -> date:
    moment = _datetime(cell)
    if moment.time() != time.min:
        raise ValueError(cell)
    return moment.date()


def _datetime(cell: str) -> datetime:
    if len(cell) > 8 and cell[:9].isdigit():  # Python would find a date in some Unix times.
        raise ValueError(cell)
    try:
        return datetime.fromisoformat(cell)
    except ValueError:
        for pattern in _DATE_PATTERNS:
            if parts := re.fullmatch(pattern + _TIME, cell, re.IGNORECASE):
                month = parts["month"].lower()
                day = date(int(parts["year"]), int(_MONTHS.get(month, month)), int(parts["day"]))
                clock = f"{parts['hour'] or 0:0>2}{parts['rest'] or ''}"
                return datetime.combine(day, time.fromisoformat(clock))
        raise


def cell_error(path: str, line: int, column: str, cell: str, why: str) -> DataError:
    """The error for one cell."""
    shown = repr(cell) if len(cell) <= 60 else f"{cell[:60]!r}..."
    return data_error(path, f"{shown} in the column {column!r} {why}", line=line)


def why_invalid(cell: str, kind: type, decimal: str) -> str:
    """The end of the message for a cell that is not of this type, with the likeliest remedy."""
    advice = "If it stands for a missing value, add it to na_values=; otherwise give a converter."
    if kind in (int, float) and re.fullmatch(r"[-+]?[\d.,' \xa0\u202f]*\d([eE][-+]?\d+)?", cell):
        other = "," if decimal == "." else "."
        advice = "If its digits are grouped, give a converter that removes the separator."
        if kind is int:
            advice = f"If it has a fraction, ask for float. {advice}"
        if cell.count(other) == 1 and decimal not in cell.partition(other)[2]:
            advice = f'If "{other}" is its decimal mark, pass decimal="{other}". {advice}'
    elif kind in (date, datetime) and (parts := re.match(r"\d\d?([-/.])\d\d?\1(\d+)", cell)):
        pattern = parts[1].join(["%d", "%m", "%Y" if len(parts[2]) == 4 else "%y"])
        advice = (
            "The order of day and month is never guessed. Give a converter, such as "
            f'lambda cell: datetime.strptime(cell, "{pattern}"){".date()" * (kind is date)}.'
        )
    elif kind is date and ":" in cell:
        advice = "If it has a time of day, ask for datetime; otherwise give a converter."
    return f"is not a valid {kind.__name__}. {advice}"


def apply_converters(
    converters: dict[str, Callable[[str], Any]], located: tuple[dict[str, Any], str, int]
) -> dict[str, Any]:
    """Call the user's own converters on a row that has come with its path and line."""
    row, path, line = located
    row = dict(row)
    for name, convert in converters.items():
        if (cell := row[name]) is not None:
            try:
                row[name] = convert(cell)
            except Exception as error:
                why = f"made its converter raise {error!r}. If it is missing, add it to na_values=."
                raise cell_error(path, line, name, cell, why) from error
            if hasattr(type(row[name]), "__await__"):
                getattr(row[name], "close", list)()
                problem = f"columns[{name!r}] returned an awaitable. Await it in a map() instead."
                raise fault(TypeError(problem))
    return row
