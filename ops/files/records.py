"""What the writers take as a row, and as a missing value."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any


def as_record(row: Any) -> Mapping[Any, Any]:
    """The values of a dict, a dataclass or a named tuple, under their names."""
    if dataclasses.is_dataclass(row) and not isinstance(row, type):
        row = fields_of(row)
    elif hasattr(row, "_asdict"):
        row = row._asdict()
    if not (isinstance(row, Mapping) and row):
        raise TypeError(
            f"a row must be a dict with at least one column, not {row!r:.60}. A dataclass or a "
            "named tuple will do too. Make one with map() first."
        )
    return row


def fields_of(instance: Any) -> dict[str, Any]:
    """A dataclass as a dict. Unlike `dataclasses.asdict`, this copies none of its values."""
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def is_missing_in_pandas(kind: type) -> bool:
    """Whether this is the type of pandas' `NA` or `NaT`."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and kind in (type(pandas.NaT), type(pandas.NA))
