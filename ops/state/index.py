"""The interface of an index, which gives keys the row numbers 1, 2, 3 and so on, without gaps.

Row 0 stands for a key that is absent. A table keeps its default value there, so that one
`take` answers hits and misses alike.
"""

from typing import Any, Protocol

import numpy as np

from ops.elements.arrays import Array, Rows, Shape
from ops.elements.convert import ElementType, type_name
from ops.state.integer_index import IntegerIndex
from ops.state.text_index import TextIndex


class Index(Protocol):
    """Maps keys to rows. Its methods take keys in the flat form that `parse` gives."""

    scalar: type
    """The Python type of one key."""

    key_cost: int
    """Roughly the nanoseconds that it takes to find one key."""

    def __len__(self) -> int: ...

    def parse(self, keys: Any, what: str) -> tuple[Any, Shape]:
        """Check array-like keys, and return them flat, with their shape."""

    def to_scalar(self, key: Any) -> Any:
        """One of the keys that `parse` gave, as a `scalar`."""

    def find(self, keys: Any) -> Rows:
        """The row of each key, or 0."""

    def find_one(self, key: Any) -> int:
        """The row of one key of type `scalar`, or 0."""

    def add(self, keys: Any) -> Rows:
        """The row of each key. New keys get the next rows, in order of appearance."""

    def add_one(self, key: Any) -> int:
        """`add`, for one key of type `scalar`."""

    def remove(self, rows: Rows, holes: Rows, moved: Rows) -> None:
        """Forget the keys of `rows`, and close the gaps: row `moved[i]` becomes row `holes[i]`."""

    def keys(self, rows: Rows) -> Array:
        """The key of each row."""

    def has_room(self, count: int) -> bool:
        """Whether `count` more keys fit without growing, which takes time for every key."""


def new_index(key_type: ElementType) -> Index:
    """An empty index for keys of that type."""
    if key_type is str or key_type is bytes:
        return TextIndex(key_type)
    if isinstance(key_type, np.dtype) and key_type.kind in "iu":
        return IntegerIndex(key_type)
    raise TypeError(f"keys must be integers, str or bytes, not {type_name(key_type)}")
