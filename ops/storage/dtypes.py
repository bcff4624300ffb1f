"""Describes numpy dtypes in plain values, and builds them again."""

from typing import Any, cast

import numpy as np


def describe(dtype: np.dtype[Any]) -> Any:
    """A description of `dtype`, or `None` if it is not one of numpy's own.

    Its type tells what it describes: a dict is a `StringDType`, a tuple a subarray, a list a
    structure, and a string any other dtype.
    """
    if isinstance(dtype, np.dtypes.StringDType):
        return {key: getattr(dtype, key) for key in ("coerce", "na_object") if hasattr(dtype, key)}
    if dtype.subdtype is not None:
        base = describe(dtype.subdtype[0])
        return base and (base, dtype.subdtype[1])
    if dtype.names is None or dtype.fields is None:
        return dtype.str if dtype.type.__module__ == "numpy" else None
    # After its dtype, each field has its offset, and its title if it has one.
    fields = [(name, describe(dtype[name]), *dtype.fields[name][1:]) for name in dtype.names]
    if any(field[1] is None for field in fields):
        return None
    return [dtype.itemsize, dtype.isalignedstruct, *fields]


def build(description: Any) -> np.dtype[Any]:
    """The dtype that `describe` described."""
    if isinstance(description, str):
        return np.dtype(description)
    if isinstance(description, dict):
        return np.dtypes.StringDType(**description)
    if isinstance(description, tuple):
        return np.dtype((build(description[0]), description[1]))
    itemsize, aligned, *fields = description
    layout: Any = {
        "names": [field[0] for field in fields],
        "formats": [build(field[1]) for field in fields],
        "offsets": [field[2] for field in fields],
        "titles": [field[3] if len(field) > 3 else None for field in fields],
        "itemsize": itemsize,
    }
    return cast(np.dtype[Any], np.dtype(layout, align=aligned))
