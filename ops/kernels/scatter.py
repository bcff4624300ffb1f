"""Applies updates to rows of an array, with the result of doing so one at a time, in order.

Every function takes a C-contiguous `target` of shape (rows, width), indices that are known to
be in range, and `updates` of shape (indices, width) or (). None of them warns.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ops.kernels.arrays import Array, Rows, row_pieces
from ops.pieces import pieces

_FLAT_PIECE = 1 << 16
_WIDE = 8  # From this width on, whole rows beat `ufunc.at` on single elements.
_FEW_ELEMENTS = 4096
_BLOCK = 1 << 15  # Elements that stay in the cache from being fetched to being put back.
_POSITION_BITS = 14


def update(target: Array, indices: Rows, updates: Array) -> None:
    """Overwrite rows. Of duplicates, the last wins."""
    for piece in row_pieces(target, len(indices)):
        target[indices[piece]] = updates[piece] if updates.ndim else updates


def combine(ufunc: np.ufunc, target: Array, indices: Rows, updates: Array) -> None:
    """Replace each row by `ufunc(row, update)`."""
    width = target.shape[1]
    with np.errstate(all="ignore"):
        if width < _WIDE or len(indices) * width <= _FEW_ELEMENTS:
            for piece in pieces(len(indices), max(1, _FLAT_PIECE // max(1, width))):
                _by_element(
                    ufunc, target, indices[piece], updates[piece] if updates.ndim else updates
                )
        else:
            if not updates.ndim:
                updates = np.broadcast_to(updates, (len(indices), 1))
            for piece in pieces(len(indices), 1 << _POSITION_BITS):
                _by_row(ufunc, target, indices[piece], np.ascontiguousarray(updates[piece]))


def divide(target: Array, indices: Rows, divisors: Array) -> None:
    """Divide rows by divisors that are not zero. Integers are rounded toward zero.

    Raises `OverflowError`, with nothing changed, if the least integer is divided by -1.
    """
    if target.dtype.kind != "i":
        ufunc = np.floor_divide if target.dtype.kind == "u" else np.divide
        return combine(ufunc, target, indices, divisors)
    # Rounding toward zero treats magnitude and sign apart, and numpy has a ufunc for each.
    touched, indices = np.unique(indices, return_inverse=True)
    rows = target.take(touched, axis=0)
    _refuse_overflow(rows, indices, divisors)
    unsigned = np.dtype(f"u{target.itemsize}")
    signs, magnitudes = np.sign(rows), np.abs(rows)
    divisor_magnitudes = np.asarray(np.abs(divisors)).view(unsigned)
    combine(np.floor_divide, magnitudes.view(unsigned), indices, divisor_magnitudes)
    combine(np.multiply, signs, indices, np.asarray(np.sign(divisors)))
    return update(target, touched, magnitudes * signs)


def _refuse_overflow(rows: Array, indices: Rows, divisors: Array) -> None:
    least = np.iinfo(rows.dtype).min
    if not (at_risk := rows == least).any():
        return
    # An element stays the least integer until its first divisor other than 1.
    divisors = np.broadcast_to(divisors, (len(indices), rows.shape[1]))
    positions, columns = (at_risk[indices] & (divisors != 1)).nonzero()
    firsts = np.unique(indices[positions] * rows.shape[1] + columns, return_index=True)[1]
    if (divisors[positions[firsts], columns[firsts]] == -1).any():
        raise OverflowError(f"{least} / -1 does not fit in {rows.dtype}")


def _by_element(ufunc: np.ufunc, target: Array, indices: Rows, updates: Array) -> None:
    # `ufunc.at` is fast on one dimension only.
    if (width := target.shape[1]) != 1:
        indices = (indices[:, None] * width + np.arange(width)).ravel()
    ufunc.at(target.reshape(-1), indices, updates.ravel() if updates.ndim else updates)


def _by_row(ufunc: np.ufunc, target: Array, indices: Rows, updates: Array) -> None:
    """Round k applies the k-th update of every index. A frequent index is folded by itself."""
    tagged = indices << _POSITION_BITS | np.arange(len(indices))
    tagged.sort()  # Several times as fast as a stable argsort.
    positions, ordered = tagged & (1 << _POSITION_BITS) - 1, tagged >> _POSITION_BITS
    edges = np.concatenate(([True], ordered[1:] != ordered[:-1], [True])).nonzero()[0]
    starts, counts = edges[:-1], edges[1:] - edges[:-1]

    if 8 * len(starts) > 7 * len(indices):
        # Nearly all differ, and reading the updates in place saves more than a few wasted rows.
        starts, counts = starts[counts > 1], counts[counts > 1]
        repeated = ordered.take(starts)
        before = target.take(repeated, axis=0)
        _round(ufunc, target, indices, updates.__getitem__)
        target[repeated] = before
        if not len(repeated):
            return

    # A round costs about as much as two folds. Choose the number of rounds that costs least.
    folds_left = len(counts) - np.bincount(counts).cumsum()
    rounds = int((2 * np.arange(len(folds_left)) + folds_left).argmin())

    frequent = counts > rounds
    for start, count in zip(starts[frequent].tolist(), counts[frequent].tolist(), strict=True):
        _fold(ufunc, target[ordered[start]], updates, positions[start : start + count])
    starts, counts = starts[~frequent], counts[~frequent]
    for done in range(rounds):
        if done:
            more = counts > done
            starts, counts = starts[more] + 1, counts[more]
        _round(ufunc, target, ordered.take(starts), partial(_some, updates, positions.take(starts)))


def _some(updates: Array, positions: Rows, block: slice) -> Array:
    return updates.take(positions[block], axis=0)


def _round(
    ufunc: np.ufunc, target: Array, indices: Rows, updates: Callable[[slice], Array]
) -> None:
    """Update rows all at once. A row whose index is repeated ends up wrong."""
    whole_row: Any = np.dtype((np.void, target.shape[1] * target.itemsize))
    step = max(1, _BLOCK // target.shape[1])
    for start in range(0, len(indices), step):
        block = slice(start, start + step)
        rows = target.take(indices[block], axis=0)
        ufunc(rows, updates(block), out=rows)
        target.view(whole_row).put(indices[block], rows.view(whole_row))


def _fold(ufunc: np.ufunc, row: Array, updates: Array, positions: Rows) -> None:
    # numpy reduces the slow axis of a C-contiguous array row by row, so the order is kept.
    stack = updates.take(positions, axis=0)
    if stack.shape[1] != len(row):
        stack = stack.repeat(len(row), axis=1)
    ufunc(row, stack[0], out=stack[0])
    ufunc.reduce(stack, axis=0, dtype=row.dtype, out=row, initial=None)
