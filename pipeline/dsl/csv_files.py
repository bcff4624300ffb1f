"""Reading and writing CSV."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ops.files.csv_source import ReadCsv
from ops.files.parser import MAX_RECORD_BYTES
from pipeline.dsl import checks, file_checks
from pipeline.dsl.base import T
from pipeline.dsl.file_checks import Compression, Paths, StorageOptions
from pipeline.dsl.files import source_fields
from pipeline.dsl.writers import Writers

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


class CsvFiles(Writers[T]):
    @classmethod
    def from_csv(
        cls,
        paths: Paths,
        *,
        columns: Mapping[str, Callable[..., Any]] | Sequence[str] | None = None,
        delimiter: str | None = None,
        decimal: Literal[".", ","] = ".",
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

        >>> path = getfixture("tmp_path") / "prices.csv"
        >>> _ = path.write_text("Price list\nItem;Price\ntea;2,5\nmilk;NA\n")
        >>> list(Dataset.from_csv(path, columns={"item": str, "price": float}, decimal=","))
        [{'item': 'tea', 'price': 2.5}, {'item': 'milk', 'price': None}]
        """
        from ops.files.csv import CsvRows

        checks.one_of("decimal", decimal, (".", ","))
        single = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n'
        if not (single or delimiter is None):
            raise ValueError(f"delimiter must be one character, such as ';', not {delimiter!r}")
        types, converters = _column_types(columns)
        options: dict[str, Any] = {
            "columns": types,
            "delimiter": delimiter,
            "decimal": decimal,
            "na_values": frozenset(map(str.strip, file_checks.texts("na_values", na_values))),
            "skip_rows": checks.integer("skip_rows", skip_rows, least=0),
            **file_checks.text_options(encoding, max_record_bytes),
        }
        source = source_fields("from_csv", name, paths, storage_options, compression)
        return cls._of(ReadCsv(*source, CsvRows, options, None, converters))


def _column_types(columns: Any) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """The type of each CSV column, or `None` where it has a converter; and those converters."""
    from ops.files.cells import TYPES

    if columns is None:
        return None, {}
    names = file_checks.column_names(columns)
    given = columns if isinstance(columns, Mapping) else dict.fromkeys(names, str)
    converters = {name: f for name, f in given.items() if not any(f is own for own in TYPES)}
    for name, convert in converters.items():
        if checks.function(f"columns[{name!r}]", convert).is_async:
            raise TypeError(f"columns[{name!r}] cannot be async. Await it in a map() instead.")
        if convert is np.bool_:
            raise TypeError(f"columns[{name!r}] would be true for any text. Ask for bool.")
    return {name: None if name in converters else given[name] for name in names}, converters
