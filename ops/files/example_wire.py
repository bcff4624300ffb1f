"""What the quick ways to parse `Example` records know of protobuf's encoding.

protobuf parses quickly, but every value costs a microsecond to fetch from it. The quick ways
know only the layout that every usual writer produces, and give up on any other:

    0A size { 0A size { 0A size name  12 size { kind size { 0A size values } } } ... }

Each name with its feature is an *entry*. Packed numbers are one *run* of values, and each
string is a run of its own.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BYTES, FLOATS, INTEGERS = "bytes", "float32", "int64"

FIRST, SECOND = 0x0A, 0x12
"""The tags of a message's first and second field."""
KINDS = {0x0A: BYTES, 0x12: FLOATS, 0x1A: INTEGERS}

Places = NDArray[np.intp]


class Column(NamedTuple):
    """One feature in every record of a batch."""

    kind: str | None
    values: Any
    counts: Places
    """How many of the values belong to each record."""


class Unusual(Exception):
    """A record is invalid, or is not laid out as expected. A slower way will tell which."""
