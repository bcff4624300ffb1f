"""Converts the text of a CSV cell to the type that was asked for. What is ambiguous is refused."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time
from functools import partial
from typing import Any

from ops.elements.block import Kind
from ops.errors import DataError, fault
from ops.files.csv.options import CsvOptions, excerpt
from ops.files.parser import data_error

KINDS: dict[Any, Kind] = {int: "int", float: "float", bool: "bool"}
KINDS |= dict.fromkeys((str, date, datetime), "atom")
"""For each type that a column can be converted to, what it is in a block."""
TYPES = tuple(KINDS)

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

_SIGNS = str.maketrans("\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH FULL STOP}", "--.")
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
SEPARATORS = {mark: marks for marks in (",", ".", "_", _SPACES, _APOSTROPHES) for mark in marks}
"""For each value of `thousands`, the characters that it stands for: those that look alike."""


def converter(kind: type | None, options: CsvOptions) -> Callable[[str], Any] | None:
    """The function that converts a cell to `kind`. It may raise `ValueError` or `KeyError`.

    A column of `str` has none, since its cells stay exactly as they are. The kind `None` is text
    for the user's own converter, which is stripped and may be missing like any converted cell.
    """
    decimal, thousands = options.decimal, options.thousands
    if kind in (int, float):
        number: Callable[[str], Any] = _float if decimal == "." else _float_with_comma
        if kind is int:
            number = partial(_int, (f"{decimal}0", f"{decimal}00"))
        if thousands is None:
            return number
        marks = SEPARATORS[thousands]
        return partial(_ungrouped, number, _grouped(marks, decimal), str.maketrans("", "", marks))
    if kind in (date, datetime):
        pattern = options.date_format
        moment = _datetime if pattern is None else partial(_local_datetime, pattern)
        return moment if kind is datetime else partial(_date, moment)
    others: dict[Any, Any] = {None: str, bool: _bool}
    return others.get(kind)


def _grouped(marks: str, decimal: str) -> re.Pattern[str]:
    """Matches a number whose digits are in threes, or in twos before the last three as in India."""
    mark = f"[{re.escape(marks)}]"
    whole = rf"[1-9]\d{{0,2}}(?:{mark}\d{{3}})+|[1-9]\d?(?:{mark}\d\d)+{mark}\d{{3}}"
    return re.compile(rf"[-+\N{{MINUS SIGN}}]?(?:{whole})(?:{re.escape(decimal)}\d*)?")


def _ungrouped(
    number: Callable[[str], Any], grouped: re.Pattern[str], no_marks: dict[int, Any], cell: str
) -> Any:
    # Marks in any other place stay, and fail: 1,5 is not fifteen.
    return number(cell.translate(no_marks) if grouped.fullmatch(cell) else cell)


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
    if "." in cell or "\N{FULLWIDTH FULL STOP}" in cell:
        raise ValueError(cell)
    return _float(cell.replace(",", "."))


def _normalized(number: str) -> str:
    """The number as `int` and `float` take it, with typographic and wide signs replaced."""
    if "_" in number:  # Python would take 2024_01 for a number.
        raise ValueError(number)
    return number if number.isascii() else number.translate(_SIGNS)


def _bool(cell: str) -> bool:
    return _BOOLEANS[cell.lower()]


def _date(parse: Callable[[str], datetime], cell: str) -> date:
    moment = parse(cell)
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


def _local_datetime(pattern: str, cell: str) -> datetime:
    """A date in the user's format, perhaps with a time after it, or else one that needs none."""
    with suppress(ValueError):
        return datetime.strptime(cell, pattern)
    if parts := re.fullmatch(r"(.{1,60}?)(?:T|,? +)(\d\d?)(:.*)", cell):
        with suppress(ValueError):
            day = datetime.strptime(parts[1], pattern)
            return datetime.combine(day, time.fromisoformat(f"{parts[2]:0>2}{parts[3]}"))
    if re.match(r"%Y.?%d", pattern):  # It looks like ISO 8601, but has the day first.
        raise ValueError(cell)
    return _datetime(cell)


def check_date_format(pattern: str) -> None:
    """Raise `ValueError` unless `strptime` can find a date with this pattern."""
    moment = datetime(2001, 2, 3, 4, 5, 6, tzinfo=UTC)
    with suppress(ValueError, re.error):
        has_year = re.search("%[YyGcx]", pattern)
        if has_year and datetime.strptime(moment.strftime(pattern), pattern).year == moment.year:
            return
    raise ValueError(
        f'date_format must be a pattern for strptime with a year, as "%d/%m/%Y", not {pattern!r}'
    )


def cell_error(path: str, line: int, column: str, cell: str, why: str) -> DataError:
    """The error for one cell."""
    return data_error(path, f"{excerpt(cell)} in the column {excerpt(column)} {why}", line=line)


def why_invalid(cell: str, kind: type, options: CsvOptions) -> str:
    """The end of the message for a cell that is not of this type, with the likeliest remedy."""
    advice = None
    if len(cell) <= 100 and kind in (int, float):
        advice = _number_advice(cell, kind, options)
    elif len(cell) <= 100 and kind in (date, datetime):
        advice = _date_advice(cell, kind, options.date_format)
    usual = "If it stands for a missing value, add it to na_values=; otherwise give a converter."
    return f"is not a valid {kind.__name__}. {advice or usual}"


def _number_advice(cell: str, kind: type, options: CsvOptions) -> str | None:
    if not re.fullmatch(rf"[-+\u2212]?[\d.,{_SPACES}{_APOSTROPHES}]*\d([eE][-+]?\d+)?", cell):
        return None
    advice = []
    other = "," if options.decimal == "." else "."
    if re.fullmatch(rf"[-+\u2212]?\d*[{other}]\d+([eE].*)?", cell):
        advice.append(f'If "{other}" is its decimal mark, pass decimal="{other}".')
    if kind is int and options.decimal in cell:
        advice.append("If it has a fraction, ask for float.")
    for mark in ",. '":
        decimals = [each for each in (options.decimal, other) if each != mark]
        fitting = [each for each in decimals if _grouped(SEPARATORS[mark], each).fullmatch(cell)]
        if fitting and (mark, fitting[0]) != (options.thousands, options.decimal):
            also = "" if fitting[0] == options.decimal else f' and decimal="{fitting[0]}"'
            advice.append(f'If its digits are grouped, pass thousands="{mark}"{also}.')
    if options.thousands is not None:
        advice.append(f"With thousands={options.thousands!r}, digits are grouped in threes.")
    return " ".join([*advice, "Otherwise give a converter."]) if advice else None


def _date_advice(cell: str, kind: type, date_format: str | None) -> str | None:
    timed = "If it has a time of day, ask for datetime; otherwise give a converter."
    has_time = kind is date and ":" in cell
    if date_format is not None:
        cure = timed if has_time else "Correct that, add it to na_values=, or give a converter."
        return f"The pattern is date_format={date_format!r}. {cure}"
    if parts := re.match(r"\d\d?([-/.])\d\d?\1(\d+)", cell):
        year = "%Y" if len(parts[2]) == 4 else "%y"
        first, second = (parts[1].join([*order, year]) for order in (("%d", "%m"), ("%m", "%d")))
        return (
            f'The order of day and month is never guessed. Pass date_format="{first}", or '
            f'date_format="{second}".'
        )
    if has_time:
        return timed
    return "Pass its date_format=, add it to na_values= if it is missing, or give a converter."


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
                advice = "If it is missing, add it to na_values=."
                why = f"made its converter raise {error!r:.200}. {advice}"
                raise cell_error(path, line, name, cell, why) from error
            if hasattr(type(row[name]), "__await__"):
                getattr(row[name], "close", list)()
                problem = f"columns[{name!r}] returned an awaitable. Await it in a map() instead."
                raise fault(TypeError(problem))
    return row
