"""Estimates, in nanoseconds, by which a mailbox decides where a message runs."""

from math import prod
from typing import Any

import numpy as np

from ops.elements.convert import SCALARS, shape_of

BYTE_COST = 0.6
"""To move or combine one byte of an array."""

OBJECT_COST = 30
"""To check or convert one Python object."""


def free(*args: Any) -> float:
    """The cost of a message that takes no time to speak of."""
    return 0


def heavy(*args: Any) -> float:
    """The cost of a message that must never run on an event loop."""
    return float("inf")


def measure(argument: Any) -> tuple[int, float]:
    """How many elements an array-like argument has, and the cost of converting it."""
    if type(argument) is np.ndarray:
        size = argument.size
        return size, 0 if argument.dtype.kind in "biufc" else 2 * OBJECT_COST * size
    if isinstance(argument, SCALARS):
        return 1, 0
    if type(argument) is list and argument and isinstance(argument[0], SCALARS):
        size = len(argument)
    else:
        size = prod(shape_of(argument))
    return size, OBJECT_COST * size
