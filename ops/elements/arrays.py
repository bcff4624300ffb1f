"""Copies and grows large arrays without holding the GIL for long.

A *row* is one position along an array's first axis. One numpy call can hold the GIL for as long as
it runs, so the work here is cut into pieces of about a millisecond, between which an event loop in
another thread can run.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ops.pieces import PIECE, pieces

Array = NDArray[Any]
Rows = NDArray[np.intp]
"""Row numbers."""
Shape = tuple[int, ...]

HEADROOM = 16384
"""A table reserves room for all the keys of a batch up to this size, whether or not they are new.

A batch runs on the event loop only if the table is sure not to grow. Without the spare room, a full
table might have to grow at any batch, and so every batch would go to a thread.
"""

_NUMBERS_PER_PIECE = 1 << 18

LIGHT_BYTES = 2**20
"""About as much as numpy copies within a time slice."""


def row_pieces(array: Array, count: int) -> Iterable[slice]:
    """Slices that cover `count` rows like those of `array`, about a millisecond's work each."""
    elements = PIECE if array.dtype.hasobject else _NUMBERS_PER_PIECE
    width = array.size // len(array) if array.size else 1
    return pieces(count, max(1, min(4 * PIECE, elements // width)))


def resized(array: Array, used: int, capacity: int) -> Array:
    """A new array of `capacity` rows: the first `used` of `array`, then zeros."""
    shape = capacity, *array.shape[1:]
    result = _zero_objects(shape) if array.dtype == object else np.zeros(shape, array.dtype)
    for piece in row_pieces(array, used):
        result[piece] = array[piece]
    return result


def with_room(array: Array, used: int, needed: int) -> Array:
    """`array` if it has `needed` rows, or else a copy that is larger by a half at least."""
    if needed <= len(array):
        return array
    return resized(array, used, max(needed, len(array) * 3 // 2))


def take_rows(array: Array, rows: Rows) -> Array:
    """A copy of the given rows."""
    if not array.dtype.hasobject or len(rows) * prod(array.shape[1:]) <= PIECE:
        return array.take(rows, 0, None, "clip")  # Skips the check: all rows are in range.
    shape = len(rows), *array.shape[1:]
    parts = (array.take(rows[piece], 0).ravel().tolist() for piece in row_pieces(array, len(rows)))
    return objects_from(parts, prod(shape)).reshape(shape)


def put_rows(array: Array, rows: Rows, values: Array) -> None:
    """Overwrite the given rows. Of duplicates, the last wins."""
    for piece in row_pieces(array, len(rows)):
        array[rows[piece]] = values[piece]


def objects(values: Sequence[Any] | Array) -> Array:
    """An array of just these objects, even if they are sequences."""
    return np.fromiter(values, object, len(values))


def object_array(items: Sequence[object]) -> Array:
    """As `objects`, in pieces."""
    return objects_from(map(items.__getitem__, pieces(len(items))), len(items))


def objects_from(parts: Iterable[Iterable[object]], count: int) -> Array:
    """An array of the `count` objects in these parts.

    `np.empty` is no way to start, since it fills an object array with `None` in one long call.
    """
    return np.fromiter(chain.from_iterable(parts), object, count)


def _zero_objects(shape: Shape) -> Array:
    count = prod(shape)
    zeros = (repeat(0, piece.stop - piece.start) for piece in pieces(count))
    return objects_from(zeros, count).reshape(shape)


def as_list(array: Array) -> list[Any]:
    """The elements as Python objects, in row-major order."""
    flat = array.reshape(-1)
    result: list[Any] = []
    for piece in pieces(len(flat)):
        result += flat[piece].tolist()
    return result
