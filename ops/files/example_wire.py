"""What the two fast parsers of `Example` records know of protobuf's encoding.

protobuf parses quickly, but fetching a value from its messages costs a microsecond. The fast
parsers read the bytes with numpy instead. They know only the layout that every usual writer
produces, and give up on any other:

    0A size { 0A size { 0A size name  12 size { kind size { 0A size values } } } ... }

A *field* is a tag of one byte, a size, and that many bytes of content. A size, like an integer
value, is a *varint*: seven bits a byte, the lowest first, with the top bit set in all bytes but
the last. An *entry* is the field that holds one name and its feature. A *payload* is the content
of an innermost field: all the packed numbers of a feature, or one of its strings.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BYTES, FLOATS, INTEGERS = "bytes", "float32", "int64"

FIRST, SECOND = 0x0A, 0x12
"""The tags of a message's first and second field."""
KINDS = {0x0A: BYTES, 0x12: FLOATS, 0x1A: INTEGERS}
"""The kind of a feature's values, by the tag of their list."""

Indices = NDArray[np.intp]
Wanted = Collection[str] | None
"""The names of the features to parse, or `None` for all."""


class Column(NamedTuple):
    """One feature in every record of a batch."""

    kind: str | None
    values: Any
    counts: Indices
    """How many of the values belong to each record."""


class UnexpectedLayout(Exception):
    """A record is invalid, or is not laid out as expected. A slower parser will tell which."""
