"""Permutations that are computed for any position on its own, and so take no memory.

Users' checkpoints and seeded orders rely on these values, so they must never change. Each
position comes with its own key, since one chunk can span many passes over a small dataset.
"""

from math import isqrt

import numpy as np
from numpy.typing import NDArray

from ops.elements.draws import draw_each

Numbers = NDArray[np.int64]
Keys = NDArray[np.uint64]

BLOCKS_AT_A_TIME = 16

_SORTED_UP_TO = 64
"""A Feistel network reaches too few of the orders of a small set, and not equally often."""
_ROUNDS = 8


def permute(positions: Numbers, keys: Keys, length: int) -> Numbers:
    """What stands at each position, in the permutation of `range(length)` that its key picks."""
    if length <= _SORTED_UP_TO:
        distinct, which = np.unique(keys, return_inverse=True)
        ranks = draw_each(distinct[:, None], np.arange(length))
        orders: Numbers = np.argsort(ranks, kind="stable")[which, positions]
        return orders
    # The network permutes a grid that is a little larger than `length`. Applied again to a number
    # that falls outside, it comes back inside, and that too is a permutation: *cycle walking*.
    width = (isqrt(length) + 1) // 2 * 2  # Rows of odd length would give only even permutations.
    height = -(-length // width)
    numbers = _feistel(positions, keys, width, height)
    while len(outside := np.flatnonzero(numbers >= length)):
        numbers[outside] = _feistel(numbers[outside], keys[outside], width, height)
    return numbers


def _feistel(numbers: Numbers, keys: Keys, width: int, height: int) -> Numbers:
    """Shift each number along its row by a hash of the row, then along its column, and so on."""
    row, column = np.divmod(numbers, width)
    for round_ in range(_ROUNDS):
        # Both are below 2**32, so the top half of a hash, scaled, is a shift within the width.
        hashes = draw_each(keys, row + (round_ << 32)) >> np.uint64(32)
        column += (hashes * np.uint64(width) >> np.uint64(32)).view(np.int64)
        column -= width * (column >= width)
        row, column, width, height = column, row, height, width
    permuted: Numbers = row * width + column
    return permuted


def permute_by_blocks(positions: Numbers, keys: Keys, length: int, block: int) -> Numbers:
    """As `permute`: first the blocks of `block` neighbours, then all within each *window* of 16.

    The last block may be short. It takes a random slot among the others, so its window is short.
    """
    whole, rest = divmod(length, block)
    if not whole:
        return permute(positions, keys, length)
    slots = whole + bool(rest)
    span, gap = min(BLOCKS_AT_A_TIME, slots) * block, -rest % block
    short = (draw_each(keys, 0) % np.uint64(slots)).view(np.int64) if rest else np.int64(whole)

    short_window = short // BLOCKS_AT_A_TIME
    window = (positions + gap * (positions >= (short_window + 1) * span - gap)) // span
    start = window * span - gap * (window > short_window)
    sizes = np.minimum((window + 1) * span - gap * (window >= short_window), length) - start
    places, window_keys = start.copy(), draw_each(keys, window + 2)
    for size in np.unique(sizes).tolist():
        alike = sizes == size
        places[alike] += permute((positions - start)[alike], window_keys[alike], size)

    # These are places in the row of permuted blocks. Take the short block out of that row.
    within_short = places - short * block
    in_short = (within_short >= 0) & (within_short < rest)
    slot, offset = np.divmod(np.where(in_short, 0, places - rest * (within_short >= rest)), block)
    numbers = permute(slot, draw_each(keys, 1), whole) * block + offset
    return np.where(in_short, whole * block + within_short, numbers)
