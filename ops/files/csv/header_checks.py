"""Signs, in the first rows of a CSV file, that what was taken as its header is something else.

These only ever decide an error or a warning. What a row holds never depends on them.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

from ops.files.csv.dialect import DELIMITERS, WHITE_SPACE
from ops.files.csv.doubts import Table, TableWatch
from ops.files.csv.header import Header
from ops.files.csv.options import TITLE_ADVICE, CsvOptions, excerpt, excerpts
from ops.files.csv.sample import LOOKAHEAD, Sample, as_header

_NUMBER = re.compile(r"[-+]?(\d{1,30}([.,]\d{0,30})?|\.\d{1,30})([eE][-+]?\d{1,3})?")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ]\d\d?:.*)?")
_YEAR = re.compile(r"(1[89]|2[01])\d\d")
_RARE_DELIMITERS = ":^~\x01\x1f\N{BROKEN BAR}\N{FULLWIDTH COMMA}"
_SAMPLE_ROWS = 100


def doubt_about(header: Header, comment: str, sample: Sample, options: CsvOptions) -> str | None:
    """The warning for a header that is probably data or a title. `comment` stands above it."""
    if _is_under_its_names(header, comment, options):
        problem = "may be data, under the comment {}. To take the names from that, pass columns=."
        problem = problem.format(excerpt(comment))
    elif _is_data(header, sample):
        problem = "looks like data. If it is, pass header=False."
    elif _is_title(header, sample):
        problem = f"looks like a title. {TITLE_ADVICE}"
    else:
        return None
    return f"the header {excerpts(header.names)} {problem} If it is the header, pass header=True."


def _is_under_its_names(header: Header, comment: str, options: CsvOptions) -> bool:
    """Whether the comment has other names for the same columns, as `#name,city` has."""
    above = as_header(comment, header.delimiter, options)
    if above is None or not 1 < above.width() == header.width() or not above.missing(header.names):
        return False
    spaced = comment.startswith(" ") or f"{header.delimiter} " in comment
    prose = spaced and header.delimiter != "\t"
    has_values = any(map(_is_value, header.names[:100]))
    return not any(map(_is_value, above.names[:100])) and (has_values or not prose)


def _is_data(header: Header, sample: Sample) -> bool:
    """Whether the names have values that are written as those of the next row are."""
    if not _look_like_data(names := header.names[:100]):
        return False
    own = sample.first_row(sample.dialect_of(header)) or ""
    text, cells = next(iter(sample.below(header, 1)), ("", names))
    return any(
        _is_value(name) and _is_value(cell) and (f'"{name}"' in own) == (f'"{cell}"' in text)
        for name, cell in zip(names, map(str.strip, cells), strict=False)
    )


def _is_title(header: Header, sample: Sample) -> bool:
    """Whether it is spaced as prose is, while the next row is not, and looks like a header."""
    if not header.spaced or len(rows := sample.below(header, 2)) < 2:
        return False
    (text, second), (_, third) = rows
    if f"{header.delimiter} " in text or not header.fits(second) or any(map(_is_value, second)):
        return False
    return any(map(_is_value, third)) or header.names[0].startswith("# ")


def _is_value(cell: str) -> bool:
    """Whether a cell is a number or a date, as names seldom are."""
    return bool(_NUMBER.fullmatch(cell) or _DATE.fullmatch(cell))


def _look_like_data(names: Sequence[str]) -> bool:
    """Whether a header has values, other than such as wide tables name their columns with."""
    values = list(filter(_is_value, names))
    if not values:
        return False
    leading = _is_value(names[0])
    if all(_YEAR.fullmatch(value) or _DATE.fullmatch(value) for value in values):
        return leading and len(values) == 1
    if not all(map(_NUMBER.fullmatch, values)):
        return True
    numbers = [float(value.replace(",", ".")) for value in values]
    if values == list(map(str, range(len(values)))):  # A data frame's default names.
        return leading and len(values) == 1 < len(names)
    if leading:
        return True
    steps = [after - before for before, after in pairwise(numbers)]
    is_scale = steps == [1] or (len(steps) > 1 and min(steps) > 0)  # Such as days, or quantiles.
    return not is_scale and 6 * len(values) >= len(names)


def hidden_table(sample: Sample, options: CsvOptions) -> Table | None:
    """For a first row of one cell: the table that it is a title of, or an unsplit row of."""
    has_header = options.header is not False
    rows = sample.bare_rows(_SAMPLE_ROWS)
    if not (body := rows[has_header:]):
        return None
    commas_are_content = options.columns and "," in (options.decimal, options.thousands)
    watch = TableWatch(DELIMITERS.replace(",", "") if commas_are_content else DELIMITERS, False)
    table = next(filter(None, (watch.see(row, line) for line, row in body)), None)
    if len(rows) < _SAMPLE_ROWS and sum(len(row) for _, row in rows) < LOOKAHEAD / 2:
        table = table or watch.end(body[-1][0] + 1)
    if options.columns is not None:
        # The user has named the column, so under a header only a table that has it too is a rival.
        if table and has_header and not as_header(dict(body)[table.line], table.delimiter, options):
            return None
        return table
    if has_header and len(body) == 1:  # It may be the header of a table without rows.
        line, row = body[0]
        for delimiter in DELIMITERS:
            if delimiter in row.strip()[:-1]:
                return Table(delimiter, 2, line, line, 1)
    return table or _unusual_table(rows)


def _unusual_table(rows: Sequence[tuple[int, str]]) -> Table | None:
    """A table with a delimiter that is not looked for, which these rows with their lines end in.

    The rows' quoted cells have been emptied. The first row is the one that was taken as the header.
    """
    for delimiter in (*_RARE_DELIMITERS, WHITE_SPACE):
        separator = None if delimiter == WHITE_SPACE else delimiter
        split = [row.strip().split(separator, 100) for _, row in rows]
        width, start = len(split[-1]), len(rows) - 1
        while start and len(split[start - 1]) == width:
            start -= 1
        names, *body = split[start:]
        if width < 2 or len(body) <= min(start, 10):
            continue
        # Words and times have spaces and colons too, so those need more than agreeing counts.
        has_numbers = any(all(map(_NUMBER.fullmatch, column)) for column in zip(*body, strict=True))
        if delimiter == WHITE_SPACE:
            aligned = sum("  " in row.strip() for _, row in rows[start:]) > len(body) / 2 + 0.5
            # Without names above them, whole numbers may be phone numbers or addresses.
            measured = all("." in cell and _NUMBER.fullmatch(cell) for cell in names)
            named = not (start and any(map(_is_value, names)))
            found = aligned or (has_numbers and (named or measured))
        elif delimiter == ":":
            found = not any(map(_is_value, names)) and (has_numbers or (not start and width > 2))
        else:
            found = not start or has_numbers
        if found:
            return Table(delimiter, width, rows[start][0], rows[-1][0], len(rows) - start)
    return None
