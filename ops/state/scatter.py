"""Applies updates to rows of an array, with the result of doing so one at a time, in order.

Every function takes a C-contiguous `target` of shape (rows, width), indices that are known to
be in range, and `updates` of shape (indices, width) or (). None of them warns.

`target[indices] += updates` would lose the updates of duplicate indices. `ufunc.at` keeps them, but
is slow on wide rows, so those are grouped by index and updated as whole rows instead.
"""

from typing import Any

import numpy as np

from ops.elements.arrays import Array, Rows, row_pieces
from ops.pieces import pieces

_FLAT_PIECE = 1 << 16  # Elements for one call of `ufunc.at`, which holds the GIL.
_WIDE = 8  # From this width on, whole rows beat `ufunc.at` on single elements.
_FEW_ELEMENTS = 4096  # Up to this many, grouping by index costs more than it saves.
_BLOCK = 1 << 15  # Elements that stay in the cache from being fetched to being put back.
_POSITION_BITS = 14  # `_by_row` packs an update's position into this many bits beside its index.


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
                part = updates[piece] if updates.ndim else updates
                _by_element(ufunc, target, indices[piece], part)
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
    """`combine`, for wide rows."""
    # Sort the updates by index, and equal indices by position. The updates of one row then form
    # a run, `positions[start : start + count]`, in the order in which they must be applied.
    tagged = indices << _POSITION_BITS | np.arange(len(indices))
    tagged.sort()  # Several times as fast as a stable argsort.
    positions, ordered = tagged & (1 << _POSITION_BITS) - 1, tagged >> _POSITION_BITS
    edges = np.concatenate(([True], ordered[1:] != ordered[:-1], [True])).nonzero()[0]
    starts, counts = edges[:-1], edges[1:] - edges[:-1]

    # The chosen rows are copied out, updated in order and put back. If nearly all indices differ,
    # it is quicker to choose only the repeated ones, and to apply all updates in one pass. That
    # pass gets the repeated rows wrong, but their copies then overwrite them.
    mostly_distinct = 8 * len(starts) > 7 * len(indices)
    repeated = (counts > 1).nonzero()[0]
    chosen = repeated[counts.take(repeated).argsort()[::-1]]
    if not mostly_distinct:
        chosen = np.concatenate((chosen, (counts == 1).nonzero()[0]))
    starts, counts = starts.take(chosen), counts.take(chosen)
    touched = ordered.take(starts)
    rows = target.take(touched, axis=0)
    if mostly_distinct:
        _all_at_once(ufunc, target, indices, updates)
    if len(rows):
        _in_rounds(ufunc, rows, updates, positions, starts, counts)
        _put_whole_rows(target, touched, rows)


def _all_at_once(ufunc: np.ufunc, target: Array, indices: Rows, updates: Array) -> None:
    """Apply the updates in one pass. Only rows whose index is not repeated come out right."""
    step = max(1, _BLOCK // target.shape[1])
    for start in range(0, len(indices), step):
        block = indices[start : start + step]
        rows = target.take(block, axis=0)
        _put_whole_rows(target, block, ufunc(rows, updates[start : start + step], out=rows))


def _in_rounds(
    ufunc: np.ufunc, rows: Array, updates: Array, positions: Rows, starts: Rows, counts: Rows
) -> None:
    """Apply the updates of `rows` in order: round k applies the k-th update of every row.

    One row with many updates would need as many rounds, so the busiest rows are instead reduced
    one by one. A row's updates are at `positions[start : start + count]`. `counts` is descending.
    """
    # With i rows reduced, counts[i] rounds are left. A reduction costs about as much as two
    # rounds. Choose the i with the least total cost.
    reduced = int((np.append(counts, 0) + 2 * np.arange(len(counts) + 1)).argmin())
    for row, start, count in zip(rows[:reduced], starts, counts, strict=False):
        _reduce_into(ufunc, row, updates.take(positions[start : start + count], axis=0))
    rows, starts = rows[reduced:], starts[reduced:]
    unfinished = len(rows) - np.bincount(counts[reduced:]).cumsum()[:-1]
    for done, left in enumerate(unfinished.tolist()):
        part = rows[:left]
        ufunc(part, updates.take(positions[done:].take(starts[:left]), axis=0), out=part)


def _reduce_into(ufunc: np.ufunc, row: Array, stack: Array) -> None:
    # numpy reduces the slow axis of a C-contiguous array row by row, so the order is kept.
    if stack.shape[1] != len(row):
        stack = stack.repeat(len(row), axis=1)
    ufunc(row, stack[0], out=stack[0])
    ufunc.reduce(stack, axis=0, dtype=row.dtype, out=row, initial=None)


def _put_whole_rows(target: Array, indices: Rows, rows: Array) -> None:
    """`target[indices] = rows`, but quicker: each row is copied as one opaque element."""
    whole_row: Any = np.dtype((np.void, target.shape[1] * target.itemsize))
    target.view(whole_row).put(indices, rows.view(whole_row))
