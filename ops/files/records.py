"""What the writers of tables take as a row."""

import dataclasses
from collections.abc import Mapping
from typing import Any


def as_record(row: Any) -> Mapping[Any, Any]:
    """The values of a dict, a dataclass or a named tuple, under their names."""
    if dataclasses.is_dataclass(row) and not isinstance(row, type):
        row = {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
    elif hasattr(row, "_asdict"):
        row = row._asdict()
    if not (isinstance(row, Mapping) and row):
        raise TypeError(
            f"a row must be a dict with at least one column, not {row!r:.60}. A dataclass or a "
            "named tuple will do too. Make one with map() first."
        )
    return row
