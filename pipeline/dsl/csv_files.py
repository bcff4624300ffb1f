"""Reading and writing CSV."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ops.files.csv.source import ReadCsv, WriteCsv
from ops.files.parser import MAX_RECORD_BYTES
from pipeline.dsl import checks, file_checks
from pipeline.dsl.base import T
from pipeline.dsl.file_checks import Compression, Path, Paths, StorageOptions
from pipeline.dsl.files import source_fields
from pipeline.dsl.writers import Writers, target_fields, writer_label

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


class CsvFiles(Writers[T]):
    @classmethod
    def from_csv(
        cls,
        paths: Paths,
        *,
        columns: Mapping[str, Callable[..., Any]] | Sequence[str] | None = None,
        header: bool | None = None,
        delimiter: str | None = None,
        quoting: bool = True,
        comment: str | None = None,
        decimal: Literal[".", ","] = ".",
        thousands: str | None = None,
        date_format: str | None = None,
        na_values: Iterable[str] = ("", "NA"),
        skip_rows: int = 0,
        encoding: str = "utf-8-sig",
        compression: Compression = "infer",
        max_record_bytes: int = MAX_RECORD_BYTES,
        storage_options: StorageOptions = None,
        name: str | None = None,
    ) -> Dataset[dict[str, Any]]:
        r"""A dict for each row that has content, under the names in each file's header.

        No type is guessed: the values are text, unless `columns` maps names to `int`, `float`,
        `bool`, `date`, `datetime`, `str` or a function of the cell. Only those columns are then
        given, with `None` for `na_values` in all but `str`, and the header is the first row
        that has their names, in any case and spacing. The header shows the `delimiter`.

        With `header=False`, `columns` names every cell in order, or else they are `"0"`, `"1"`
        and so on. `None` means `True`, with a warning if the names look like data. Lines that
        start with `comment` are skipped, and without `quoting` a quote is ordinary text.
        `decimal`, `thousands` and `date_format`, a pattern for `strptime`, say how the converted
        cells are spelled.

        >>> path = getfixture("tmp_path") / "prices.csv"
        >>> _ = path.write_text("Price list\nItem;Price\ntea;2,5\nmilk;NA\n")
        >>> list(Dataset.from_csv(path, columns={"item": str, "price": float}, decimal=","))
        [{'item': 'tea', 'price': 2.5}, {'item': 'milk', 'price': None}]
        """
        from ops.files.csv.parser import CsvRows

        checks.one_of("decimal", decimal, (".", ","))
        _check_syntax(header, delimiter, quoting, comment)
        _check_spelling(decimal, thousands, date_format)
        types, converters = _column_types(columns, by_position=header is False)
        source = source_fields("from_csv", name, paths, storage_options, compression)
        options: dict[str, Any] = {
            "warn": source[0].warn,
            "columns": types,
            "delimiter": delimiter,
            "header": header,
            "quoting": quoting,
            "comment": comment,
            "decimal": decimal,
            "thousands": thousands,
            "date_format": date_format,
            "na_values": frozenset(map(str.strip, file_checks.texts("na_values", na_values))),
            "skip_rows": checks.integer("skip_rows", skip_rows, least=0),
            **file_checks.text_options(encoding, max_record_bytes),
        }
        return cls._of(ReadCsv(*source, CsvRows, options, None, converters))

    async def to_csv(
        self,
        path: Path,
        *,
        columns: Sequence[str] | None = None,
        delimiter: str = ",",
        escape_formulas: bool = True,
        rows_per_file: int | None = None,
        seconds_per_file: checks.Seconds | None = None,
        stop: asyncio.Event | None = None,
        compression: Compression = "infer",
        storage_options: StorageOptions = None,
        checkpoint: Path | None = None,
        state: Mapping[str, object] | None = None,
        allow_pickle: bool = False,
        trace: Path | None = None,
        name: str | None = None,
    ) -> int:
        r"""As `to_jsonl`, for dicts, dataclasses or named tuples, with a header in each file.

        The columns are those of the first row, unless `columns` chooses them. A missing value is
        an empty cell, and one that a cell cannot keep, such as a list, is refused.
        `escape_formulas` puts an apostrophe before text that a spreadsheet would run.

        >>> path = getfixture("tmp_path") / "notes.csv"
        >>> rows = [{"n": -1, "note": "=A1"}, {"n": None, "note": "tea, hot"}]
        >>> asyncio.run(Dataset.from_iterable(rows).to_csv(path))
        2
        >>> print(path.read_text(), end="")
        n,note
        -1,'=A1
        ,"tea, hot"
        """
        from ops.files.csv.encoder import CsvEncoder

        single = isinstance(delimiter, str) and len(delimiter) == 1
        if not single or delimiter.isalnum() or delimiter in '"\r\n\0\ufeff':
            raise ValueError(f"delimiter must be one character, such as ';', not {delimiter!r}")
        _check_flag("escape_formulas", escape_formulas)
        names = None if columns is None else file_checks.column_names(columns, order_matters=True)
        files = target_fields(path, storage_options, rows_per_file, seconds_per_file, compression)
        encoder = partial(CsvEncoder, names, delimiter, escape_formulas, files.compression)
        if names is not None:
            encoder().use_columns(names)  # So that a bad name fails before anything runs.
        label = writer_label("to_csv", name)
        op = WriteCsv(label, (self._op,), *files, encoder, delimiter, escape_formulas)
        return await self._write(op, stop, checkpoint, state, allow_pickle, trace)


def _check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def _check_syntax(header: Any, delimiter: Any, quoting: Any, comment: Any) -> None:
    """Check the options that say how a file is divided into rows and cells."""
    from ops.files.csv.dialect import WHITE_SPACE

    if not isinstance(header, bool | None):  # pandas takes a row number, and 0 is not False.
        raise TypeError(
            f"header must be True, False or None, not {header!r}. To pass over lines, use "
            "skip_rows=, and to name the columns, columns=."
        )
    _check_flag("quoting", quoting)
    if delimiter not in (None, WHITE_SPACE, "\\") and not _is_mark(delimiter, but='"\r\n\\'):
        raise ValueError(
            f"delimiter must be plain text, such as ';', '\\t' or '::', or r'{WHITE_SPACE}' for "
            f"aligned columns, not {delimiter!r}"
        )
    if comment is not None and (
        not _is_mark(comment, but='"\r\n') or comment.isspace() or comment == delimiter
    ):
        raise ValueError(f"comment must be what such lines start with, as '#', not {comment!r}")


def _is_mark(text: Any, but: str) -> bool:
    return isinstance(text, str) and bool(text) and set(text).isdisjoint(but)


def _check_spelling(decimal: str, thousands: Any, date_format: Any) -> None:
    """Check the options that say how numbers and dates are written."""
    from ops.files.csv.cells import SEPARATORS, check_date_format

    if thousands not in (None, *SEPARATORS):
        raise ValueError(f"""thousands must be ",", ".", " ", "'" or "_", not {thousands!r}""")
    if thousands == decimal:
        other = "," if decimal == "." else "."
        raise ValueError(f'thousands="{thousands}" is the decimal mark too: pass decimal="{other}"')
    if date_format is not None:
        if not isinstance(date_format, str):
            raise TypeError(f'date_format must be a str, such as "%d/%m/%Y", not {date_format!r}')
        check_date_format(date_format)


def _column_types(columns: Any, by_position: bool) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """The type of each CSV column, or `None` where it has a converter; and those converters."""
    from ops.files.csv.cells import TYPES

    if columns is None:
        return None, {}
    names = file_checks.column_names(columns, order_matters=by_position)
    if not all(map(str.strip, names)):
        raise ValueError(
            "columns cannot have a blank name. To read a column that has none, name all of them "
            "in order, with header=False and skip_rows=1."
        )
    given = columns if isinstance(columns, Mapping) else dict.fromkeys(names, str)
    converters = {name: f for name, f in given.items() if not any(f is own for own in TYPES)}
    for name, convert in converters.items():
        if checks.function(f"columns[{name!r}]", convert).is_async:
            raise TypeError(f"columns[{name!r}] cannot be async. Await it in a map() instead.")
        if convert is np.bool_:
            raise TypeError(f"columns[{name!r}] would be true for any text. Ask for bool.")
    return {name: None if name in converters else given[name] for name in names}, converters
