"""Arrays of rows: copying them and making room in them without hogging the GIL."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ops.pieces import PIECE, pieces

Array = NDArray[Any]
Rows = NDArray[np.intp]
Shape = tuple[int, ...]

HEADROOM = 16384
"""A batch of up to this many keys gets room for all, new or not. Otherwise a full table would
look about to grow at every batch, and none could ever run on the event loop."""

_NUMBERS_A_PIECE = 1 << 18


def row_pieces(array: Array, count: int) -> Iterable[slice]:
    """Slices that cover `count` rows like those of `array`, about a millisecond's work each."""
    elements = PIECE if array.dtype.hasobject else _NUMBERS_A_PIECE
    width = array.size // len(array) if array.size else 1
    return pieces(count, max(1, min(4 * PIECE, elements // width)))


def resized(array: Array, used: int, capacity: int) -> Array:
    """A new array of `capacity` rows: the first `used` of `array`, then zeros."""
    result = np.zeros((capacity, *array.shape[1:]), array.dtype)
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
    if not array.dtype.hasobject:
        return array.take(rows, 0, None, "clip")  # Quicker than "raise", and no row is bad.
    result = np.empty((len(rows), *array.shape[1:]), object)
    for piece in row_pieces(array, len(rows)):
        result[piece] = array.take(rows[piece], axis=0)
    return result


def put_rows(array: Array, rows: Rows, values: Array) -> None:
    """Overwrite the given rows. Of duplicates, the last wins."""
    for piece in row_pieces(array, len(rows)):
        array[rows[piece]] = values[piece]


def object_array(items: Sequence[object]) -> Array:
    """One object for each item, even if the items are sequences themselves."""
    result = np.empty(len(items), object)
    for piece in pieces(len(items)):
        result[piece] = np.fromiter(items[piece], object, piece.stop - piece.start)
    return result


def as_list(array: Array) -> list[Any]:
    """The elements as Python objects, in row-major order."""
    flat = array.reshape(-1)
    result: list[Any] = []
    for piece in pieces(len(flat)):
        result += flat[piece].tolist()
    return result
