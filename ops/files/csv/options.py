"""What `from_csv` was told, and the words that its messages share."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

TITLE_ADVICE = "If the header is further down, pass skip_rows= or comment=, or name the columns=."
QUOTE_ADVICE = "If quotes mean nothing in this file, pass quoting=False."


class CsvOptions(NamedTuple):
    """The arguments of `from_csv`, checked."""

    warn: Callable[[str], None]
    """Gives a warning at the user's line."""
    columns: Mapping[str, type | None] | None = None
    """A type of `None` leaves the text for the user's converter."""
    header: bool | None = None
    delimiter: str | None = None
    quoting: bool = True
    comment: str | None = None
    decimal: str = "."
    thousands: str | None = None
    date_format: str | None = None
    na_values: frozenset[str] = frozenset()
    skip_rows: int = 0


def is_tsv(path: str) -> bool:
    """Whether the name promises tabs, as `a.tsv` and `a.tsv.gz` do."""
    return re.search(r"\.(tsv|tab)(\.(?!csv)\w+)?($|::|\?)", path, re.IGNORECASE) is not None


def excerpt(text: str) -> str:
    """Text of any length, as a message quotes it."""
    return repr(text) if len(text) <= 60 else f"{text[:60]!r}..."


def excerpts(texts: Sequence[str]) -> str:
    """A list of any length, as a message quotes it."""
    shown = ""
    for count, text in enumerate(texts):
        if len(shown) > 240:
            return f"[{shown[2:]} and {len(texts) - count} more]"
        shown += f", {excerpt(text)}"
    return f"[{shown[2:]}]"
