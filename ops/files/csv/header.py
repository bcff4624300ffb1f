"""What a CSV file's header says: how its lines are split, and where each column is."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ops.files.csv.options import excerpt


class Header(NamedTuple):
    """A row read as the header, with one of the possible delimiters."""

    names: list[str]
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter, and so is no part of a cell."""
    lines: int
    """How many lines it takes: more than one if a quoted name has a line break, and none if the
    names come from elsewhere."""

    def width(self) -> int:
        """How many cells a row needs. It may leave out those under trailing empty names."""
        width = len(self.names)
        while width and not self.names[width - 1]:
            width -= 1
        return width

    def fits(self, cells: list[str]) -> bool:
        """Whether a row has a cell for each name, and nothing beyond."""
        return len(cells) >= self.width() and not "".join(cells[len(self.names) :]).strip()

    def missing(self, columns: Iterable[str]) -> list[str]:
        """Those of `columns` that are not here."""
        keys = set(map(_fold, self.names))
        return [name for name in columns if _fold(name) not in keys]

    def positions(self, columns: Iterable[str] | None) -> dict[str, int]:
        """Where each of `columns` is, or else each name. Raises `ValueError` if one is repeated."""
        exact = _index(self.names)
        if columns is None:
            # A data frame's index comes first and has no name. Other such columns are padding.
            if exact.pop("", None) and not self.names[0] and self.names[1]:
                exact = {"": [0]} | exact
            found = exact
        else:
            folded = _index(map(_fold, self.names))
            found = {name: exact.get(name) or folded[_fold(name)] for name in columns}
        for name, places in found.items():
            if len(places) > 1:
                others = f", and in {len(places) - 2} more" if len(places) > 2 else ""
                raise ValueError(
                    f"the name {excerpt(name)} is repeated, in the columns {places[0] + 1} and "
                    f"{places[1] + 1}{others}. Rename one, or choose others with columns=. If this "
                    "row is a title, pass skip_rows=. If it is data, pass header=False; with "
                    "skip_rows= too, that reads the columns by their position."
                )
        return {name: places[0] for name, places in found.items()}


def _index(names: Iterable[str]) -> dict[str, list[int]]:
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[name].append(place)
    return places


def _fold(name: str) -> str:
    """A name without the differences of case, white space and Unicode composition."""
    return unicodedata.normalize("NFC", "".join(name.split())).casefold()
