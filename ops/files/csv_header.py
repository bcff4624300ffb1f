"""What a CSV file's header says: how its lines are split, and where each column is."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.util import find_spec, module_from_spec
from typing import Any, NamedTuple

DELIMITERS = ",;\t|"

MAX_HEADER_LINES = 100
"""The most lines over which the quoted names of one header can run."""


@cache
def csv_module() -> Any:
    """A private instance of the standard library's parser, without its limit on a cell.

    In the instance that `csv` shares, that limit is a setting of the whole process.
    """
    spec: Any = find_spec("_csv")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


def is_unfinished(error: Exception) -> bool:
    """Whether the parser's error says that its lines ended inside quotes."""
    return "unexpected end of data" in str(error)


class Header(NamedTuple):
    """A row read as the header, with one of the possible delimiters."""

    names: list[str]
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter, and so is no part of a cell."""
    lines: int
    """How many lines it takes, which is more than one if a quoted name has a line break."""

    def positions(self, wanted: str) -> list[int]:
        """The columns with this very name or, failing that, with another spelling of it."""
        exact = [i for i, name in enumerate(self.names) if name == wanted]
        return exact or [i for i, name in enumerate(self.names) if _fold(name) == _fold(wanted)]

    def missing(self, columns: Iterable[str]) -> list[str]:
        """Those of `columns` that are not here."""
        keys = set(map(_fold, self.names))
        return [name for name in columns if _fold(name) not in keys]


def _fold(name: str) -> str:
    """A name without the differences of case, white space and Unicode composition."""
    return unicodedata.normalize("NFC", "".join(name.split())).casefold()


def candidate_headers(lines: Sequence[str], delimiters: str, *, final: bool) -> list[Header] | None:
    """The first row as each delimiter splits it, leaving out those that make it invalid CSV.

    Returns `None` if the row goes on beyond `lines`, unless they are the `final` ones of the file.
    """
    found, module = [], csv_module()
    for delimiter in delimiters:
        spaced = lines[0].count(delimiter) == lines[0].count(f"{delimiter} ") > 0
        reader = module.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        try:
            names = [name.strip() for name in next(reader)]
            found.append(Header(names, delimiter, spaced, reader.line_num))
        except module.Error as error:
            if is_unfinished(error) and not final and len(lines) < MAX_HEADER_LINES:
                return None
    return found
