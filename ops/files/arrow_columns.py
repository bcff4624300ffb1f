"""Turns Arrow data into blocks of columns that stand for the very rows of `arrow_convert`."""

from typing import Any

import numpy as np

from ops.elements.block import Column


def number_column(array: Any) -> Column:
    """The kind and the arrays for Arrow's floats, or integers that fit int64."""
    missing = np.zeros(len(array), bool)
    if array.null_count:
        missing = array.is_null().to_numpy(zero_copy_only=False)
    if str(array.type) in ("float", "double"):
        return "float", [array.to_numpy(zero_copy_only=False).astype(float, copy=False), missing]
    values = (array.fill_null(0) if array.null_count else array).to_numpy()
    return "int", [values.astype(np.int64, copy=False), missing]
