"""Finds the header of a CSV file, and with it the delimiter.

The header may come after comments, and after *titles*, the lines of free text that exports often
begin with. Where the header alone leaves a doubt, the rows under it are consulted.
"""

import re
from collections.abc import Collection
from typing import Any

from ops.errors import DataError
from ops.files.csv.dialect import DELIMITERS, WHITE_SPACE, line_end
from ops.files.csv.header import Header
from ops.files.csv.header_checks import doubt_about, hidden_table
from ops.files.csv.options import QUOTE_ADVICE, TITLE_ADVICE, CsvOptions, excerpts, is_tsv
from ops.files.csv.sample import MAX_COLUMNS, NeedMore, Sample, as_header
from ops.files.parser import data_error, too_large
from ops.files.text import BAD_BYTES, TextParser

_MAX_TITLE_ROWS = 10_000
"""How many rows of several cells may lack the `columns`, before it is clear that all will."""
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;]*\s*', re.IGNORECASE)


class HeaderFinder:
    """Passes over the start of `file`, advancing its `line`, until it has the `header`."""

    def __init__(self, file: TextParser, options: CsvOptions) -> None:
        self.header: Header | None = None
        self.doubt = False
        """Whether the file seems to have one column, and nothing has confirmed that."""
        self._file = file
        self._options = options
        self._tsv = is_tsv(file.path)
        usual = "\t,;|" if self._tsv else DELIMITERS if options.decimal == "." else ";,\t|"
        self._delimiters = (options.delimiter,) if options.delimiter else tuple(usual)
        """The delimiters to try. A header with a single name has none, and gets the first."""
        marks = re.escape(DELIMITERS)
        given = re.escape(options.delimiter or ",")
        self._blank = re.compile(rf"(?:[\s{marks}]|{given})*+")
        self._titles = 0
        self._closest: tuple[list[str], int, list[str]] | None = None
        """For the error if no row has all `columns`: the names that the closest row lacks, its
        line, and its cells."""
        self._comment = ""
        """The comment that is likeliest to be the header, without its mark."""

    def snapshot(self) -> dict[str, Any]:
        return {
            "delimiters": list(self._delimiters),
            "titles": self._titles,
            "closest": self._closest,
            "comment": self._comment,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._delimiters = tuple(state["delimiters"])
        self._titles, self._closest = state["titles"], state["closest"]
        self._comment = state.get("comment", "")

    def find(self, text: str, *, final: bool) -> int:
        """Take whole lines. Return how much has been used up: the rest is rows, or is undecided."""
        file, start = self._file, 0
        while self.header is None and start < len(text):
            while text.startswith("\ufeff", start):  # Joining files leaves their BOMs inside.
                start += 1
            if (end := line_end(text, start)) - start > file.limit:
                raise file.error(too_large("the line", file.limit))
            sample = Sample(text, start, file.line, self._options, file.limit, final)
            try:
                lines = 1 if self._skips(text[start:end]) else self._examine(sample)
            except NeedMore:
                break
            for _ in range(lines):
                start = line_end(text, start)
            file.line += lines
        return start

    def finish(self) -> None:
        """At the end of a file without a header, which is in order only if it had no rows."""
        if self._closest is not None:
            raise self._no_header_error()

    def _skips(self, line: str) -> bool:
        """Whether this line is certainly neither the header nor a row."""
        options = self._options
        if self._file.line <= options.skip_rows:
            return True
        if options.comment is not None and line.startswith(options.comment):
            text = line.removeprefix(options.comment).rstrip()
            if options.columns is None:
                self._comment = text if re.search(r"\w", text) else self._comment
            elif any(as_header(text, each, options) for each in self._delimiters):
                self._comment = text
            return True
        if self._blank.fullmatch(line):
            return True
        if hint := _EXCEL_HINT.fullmatch(line):
            self._delimiters = (options.delimiter or hint[1],)
        return hint is not None

    def _examine(self, sample: Sample) -> int:
        """Take the first row as the header, or pass over it. Return how many lines that used."""
        options, delimiters = self._options, self._delimiters
        bare = sample.outside_quotes(delimiters)
        if BAD_BYTES in bare and (options.header is not False or "\0" in bare):
            raise self._file.undecodable(bare)
        if "\0" in bare:
            raise self._file.error('the text has NULs. Pass its encoding=, such as "utf-16-le".')
        if max(map(bare.count, delimiters)) >= MAX_COLUMNS:
            raise self._file.error(
                f"the row has more than {MAX_COLUMNS} cells. Pass the right delimiter=, or "
                "split the lines of from_text."
            )
        present = [each for each in delimiters if each in bare] or [delimiters[0]]
        if options.columns is not None:  # A single name may have a delimiter in it.
            present += [each for each in delimiters if each not in present][:1]
        found = list(filter(None, [sample.header(each, bare) for each in present]))
        found.sort(key=lambda header: -header.width())
        if options.header is not False and found and not found[0].width():
            return found[0].lines
        if options.header is False:
            header: Header | None = self._without_header(found, sample)
        elif options.columns is None:
            header = self._best(found, sample)
        else:
            header = self._matching(found, options.columns, sample)
        if header is None:
            return 1
        if BAD_BYTES in (names := "".join(header.names)):
            raise self._file.undecodable(names)
        single = bool(header.names[0]) and not any(header.names[1:])
        if single and len(delimiters) > 1:
            if table := hidden_table(sample, options):
                problem = table.problem(options.header is not False)
                raise data_error(self._file.path, problem, table.line)
            self.doubt = options.columns is None or options.header is False
        elif single and options.columns is None and options.header is not False:
            others = [each for each in DELIMITERS if each in bare and each != header.delimiter]
            if others and not (self._tsv and header.delimiter == "\t"):
                self._warn(
                    f"delimiter={header.delimiter!r} gives one column, whose name has a "
                    f"{others[0]!r}. Correct delimiter=, or confirm that name with columns=."
                )
        unconfirmed = options.columns is None and options.header is None
        if unconfirmed and (doubt := doubt_about(header, self._comment, sample, options)):
            self._warn(doubt)
        self.header = header
        return header.lines

    def _best(self, found: list[Header], sample: Sample) -> Header:
        """The one candidate that the rows under it agree with. They come with the widest first."""
        if not found:
            raise self._file.error(
                f"the first row has a stray quote, or one that is not closed within "
                f"max_record_bytes={self._file.limit}. {QUOTE_ADVICE} {TITLE_ADVICE}"
            )
        if self._tsv and len(self._delimiters) > 1:
            if tabbed := [header for header in found if header.delimiter == "\t"]:
                return tabbed[0]
            doubt = (
                f"its name says TSV, but the first row has {found[0].delimiter!r} and no tab. Pass "
                f"delimiter={found[0].delimiter!r}, or delimiter='\\t' if it is one column."
            )
            if found[0].spaced:  # As in prose.
                raise self._file.error(doubt)
            self._warn(doubt)
        rivals = [header for header in found if header.width() > 1]
        if len(rivals) < 2 or not sample.below(rivals[0], 1):
            return found[0]
        scores = [(sum(h.fits(cells) for _, cells in sample.below(h, 20)), h) for h in rivals]
        (fitting, best), (next_fitting, rival), *_ = sorted(scores, key=lambda pair: -pair[0])
        if fitting > next_fitting * (1 if best.width() > rival.width() else 2):
            return best
        if best.width() > rival.width() and _is_punctuation(rival, best):
            return best
        raise self._file.error(
            f"the rows could be split at {best.delimiter!r} or at {rival.delimiter!r}. Pass "
            f"delimiter=. {TITLE_ADVICE}"
        )

    def _without_header(self, found: list[Header], sample: Sample) -> Header:
        """Names for the cells of a file whose first row is data."""
        if (columns := self._options.columns) is None:
            first = self._best(found, sample)
            return first._replace(names=list(map(str, range(len(first.names)))), lines=0)
        named = [header._replace(names=list(columns), lines=0) for header in found]
        if fitting := [h for h, first in zip(named, found, strict=True) if h.fits(first.names)]:
            return fitting[0] if len(fitting) == 1 else self._best(fitting, sample)
        if len(self._delimiters) == 1:  # Nothing depends on the first row, so it fails alone.
            return Header(list(columns), self._delimiters[0], False, 0)
        first = (found or [self._best(found, sample)])[0]
        raise self._file.error(
            f"with header=False, columns= names every cell in order. It has {len(columns)} names, "
            f"but this row has {excerpts(first.names)}. Correct it, or pass delimiter=, skip_rows= "
            "or comment=."
        )

    def _matching(
        self, found: list[Header], columns: Collection[str], sample: Sample
    ) -> Header | None:
        """The first candidate that has all `columns`. Without one, the row counts as a title."""
        for header in sorted(found, key=lambda header: self._tsv and header.delimiter != "\t"):
            if not (lacking := header.missing(columns)):
                return header
            if self._closest is None or len(lacking) < len(self._closest[0]):
                self._closest = lacking, self._file.line, header.names[:50]
        for row in found if self._comment else ():
            header_above = as_header(self._comment, row.delimiter, self._options)
            if header_above and header_above.fits(row.names):
                # Unless the comment only announces a header that is still to come.
                later = (row._replace(names=cells) for _, cells in sample.below(row, 20))
                if all(each.missing(columns) for each in later):
                    return header_above._replace(spaced=row.spaced)
        self._closest = self._closest or (list(columns), self._file.line, [])
        self._titles += not found or found[0].width() > 1
        if self._titles > _MAX_TITLE_ROWS:
            raise self._no_header_error()
        return None

    def _no_header_error(self) -> DataError:
        assert self._closest is not None
        lacking, self._file.line, names = self._closest
        aligned = len(names) == 1 and " " in names[0]
        return self._file.error(
            f"no row has all the names in columns=. This one comes closest, but lacks "
            f"{excerpts(lacking)}: it has {excerpts(names)}. Correct columns=, or pass delimiter="
            + (f'r"{WHITE_SPACE}"' if aligned else "")
            + " or skip_rows=. If the file has no header, pass header=False."
        )

    def _warn(self, doubt: str) -> None:
        self._options.warn(str(self._file.error(doubt)))


def _is_punctuation(rival: Header, wider: Header) -> bool:
    """Whether the delimiter of `rival` is text, as the comma of `Item;Price, net;Count` is."""
    if rival.delimiter == "\t" or wider.spaced:
        return False
    return wider.delimiter == "\t" or rival.spaced or wider.width() > 2 * rival.width()
