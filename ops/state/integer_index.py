"""An index of integer keys: a cuckoo hash table in numpy arrays.

A key lives in one of its two slots. So a batch is found in two vectorised rounds, with no
tail of long probes, and a removal leaves no tombstone.

Both hash functions are bijections of 64-bit integers, so two keys are equal if their hashes are.
With `2**bits` slots, the top `bits` bits of a hash choose the slot, and the slot's *entry* holds:

    the other bits of the hash | a flag: whether it is the second hash | the key's row
          64 - bits                              1                         bits - 1

So a slot alone tells whether it holds a key, and finding one costs one cache miss, not two. The
row fits because there are more than two slots for each. An empty slot has only the flag set: if a
key happens to match it, the answer is row 0, which means absent.

Probing and placing are each written twice: with numpy for batches, and with Python's integers
for single keys, where numpy's fixed cost for each call would dominate.
"""

import os
from typing import Any

import numpy as np

from ops.elements.arrays import HEADROOM, Array, Rows, Shape, with_room
from ops.elements.convert import as_numbers
from ops.pieces import pieces

_SLOTS_PER_KEY = 3  # Cuckoo hashing breaks down at two, when half of the slots are full.
_FEW = 8  # Up to this many keys, Python's arithmetic beats numpy's fixed costs.
_MAX_ROUNDS = 16  # Vectorised rounds of placing. What is left then is placed key by key.
_MAX_EVICTIONS = 200  # A longer chain of evictions is taken for a cycle, and forces a rehash.
_PIECE = 16384
_MASK = 2**64 - 1
_HALF_WIDTH = np.array(32, np.uint64)


class IntegerIndex:
    """See `Index`. Keys of every integer type are held as the 64 bits of their value."""

    scalar: type = int
    key_cost = 50

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._min_key, self._max_key = np.iinfo(dtype).min, np.iinfo(dtype).max
        self._count = 0
        self._keys: Array = np.zeros(8, np.uint64)
        self._rehash(bits=5)

    def __len__(self) -> int:
        return self._count

    def parse(self, keys: Any, what: str) -> tuple[Array, Shape]:
        array = as_numbers(keys, self._dtype, what, bools=False)
        flat = array.ravel()
        return flat.view(np.uint64) if flat.itemsize == 8 else flat.astype(np.uint64), array.shape

    def to_scalar(self, key: np.uint64) -> int:
        return int(key) if int(key) <= self._max_key else int(key) - 2**64

    def find(self, keys: Array) -> Rows:
        if len(keys) <= _FEW:
            return np.array([self._probe_one(key) for key in keys.tolist()], np.intp)
        if len(keys) <= _PIECE:
            return self._probe(keys)
        return np.concatenate([self._probe(keys[piece]) for piece in pieces(len(keys), _PIECE)])

    def find_one(self, key: int) -> int:
        if not self._min_key <= key <= self._max_key:
            raise OverflowError(f"the key {key} does not fit in {self._dtype}")
        return self._probe_one(key)

    def add_one(self, key: int) -> int:
        self._reserve(1)
        return self.find_one(key) or self._find_or_append(key & _MASK)

    def add(self, keys: Array) -> Rows:
        rows = self.find(keys)
        absent = (rows == 0).nonzero()[0]
        self._reserve(max(len(absent), min(len(keys), HEADROOM)))
        if len(absent) <= _FEW:
            for position in absent.tolist():
                rows[position] = self._find_or_append(keys.item(position))
            return rows
        for piece in pieces(len(absent), _PIECE):
            positions = absent[piece]
            if piece.start:  # An earlier piece may have added some of these.
                rows[positions] = found = self._probe(keys[positions])
                positions = positions[found == 0]
            rows[positions] = self._append(keys[positions])
        return rows

    def remove(self, rows: Rows, holes: Rows, moved: Rows) -> None:
        self._slots[self._slots_of(rows)] = self._second_flag
        # XOR takes the old row out of each entry and puts the new one in.
        self._slots[self._slots_of(moved)] ^= (moved ^ holes).astype(np.uint64)
        self._keys[holes] = self._keys[moved]
        self._count -= len(rows)

    def keys(self, rows: Rows) -> Array:
        keys = self._keys.take(rows)
        return keys.view(self._dtype) if self._dtype.itemsize == 8 else keys.astype(self._dtype)

    def has_room(self, count: int) -> bool:
        count += self._count
        return count < len(self._keys) and count * _SLOTS_PER_KEY <= len(self._slots)

    def _hashes(self, keys: Array) -> Array:
        """The first hash of each key. The second is that times the last factor."""
        # One multiplication alone leaves sequential and strided ids in patterns that
        # make cuckoo hashing fail.
        hashes: Array = keys * self._factors[0]
        hashes ^= hashes >> _HALF_WIDTH
        hashes *= self._factors[1]
        return hashes

    def _slot_numbers(self, hashes: Array) -> Array:
        return (hashes >> self._shift).view(np.int64)

    def _probe_one(self, key: int) -> int:
        """`_probe`, for one key. Only its low 64 bits count, so it may be negative."""
        a, b, c, bits, shift, second = self._constants
        hashed = key * a & _MASK
        hashed = (hashed ^ hashed >> 32) * b & _MASK
        if (row := self._entry_at[hashed >> shift] ^ hashed << bits & _MASK) < second:
            return row
        hashed = hashed * c & _MASK
        row = self._entry_at[hashed >> shift] ^ hashed << bits & _MASK ^ second
        return row if row < second else 0

    def _probe(self, keys: Array) -> Rows:
        """The row of each key, or 0. Those not in their first slot are tried in their second."""
        hashes = self._hashes(keys)
        rows = self._compare_entries(hashes)
        rest = (rows >= self._second_flag).nonzero()[0]
        others = self._compare_entries(hashes.take(rest) * self._factors[2])
        others ^= self._second_flag
        others *= others < self._second_flag
        rows[rest] = others
        return rows.view(np.int64)

    def _compare_entries(self, hashes: Array) -> Array:
        """The entry in each hash's slot, XORed with the bits of the hash that an entry holds.

        If the entry is of that hash, they cancel out, and only its flag and its row are left.
        Otherwise a higher bit is set, so the result is greater than any flag and row.
        """
        entries: Array = self._slots.take(self._slot_numbers(hashes), mode="clip")
        entries ^= hashes << self._bits
        return entries

    def _slots_of(self, rows: Rows) -> Array:
        """The number of the slot that holds each row."""
        hashes = self._hashes(self._keys.take(rows))
        in_first = self._compare_entries(hashes) < self._second_flag
        return self._slot_numbers(np.where(in_first, hashes, hashes * self._factors[2]))

    def _reserve(self, count: int) -> None:
        needed = self._count + count
        self._keys = with_room(self._keys, self._count + 1, needed + 1)
        if needed * _SLOTS_PER_KEY > len(self._slots):
            self._rehash((needed * _SLOTS_PER_KEY).bit_length())

    def _rehash(self, bits: int) -> None:
        """Place every key anew in `2**bits` slots, with new hash functions until all fit.

        The factors are random, so that no choice of keys can always collide, and odd, so that
        multiplying by them is a bijection.
        """
        while True:
            factors = [int.from_bytes(os.urandom(8)) | 1 for _ in range(3)]
            self._slots = np.empty(1 << bits, np.uint64)
            # Single keys use a memoryview and Python's integers. Batches need them as arrays.
            self._entry_at = self._slots.data
            self._constants = (*factors, bits, 64 - bits, 1 << bits - 1)
            *self._factors, self._bits, self._shift, self._second_flag = [
                np.array(constant, np.uint64) for constant in self._constants
            ]
            for piece in pieces(1 << bits, 1 << 18):
                self._slots[piece] = self._second_flag
            if all(
                self._place(np.arange(piece.start + 1, piece.stop + 1))
                for piece in pieces(self._count, _PIECE)
            ):
                return

    def _find_or_append(self, key: int) -> int:
        if row := self._probe_one(key):
            return row
        row = self._count = self._count + 1
        self._keys[row] = key
        if not self._place_one(row):
            self._rehash(len(self._slots).bit_length() - 1)
        return row

    def _append(self, keys: Array) -> Rows:
        """Give rows to keys that are all absent, but may repeat."""
        start = self._count + 1
        ordered = np.sort(keys)
        if (ordered[1:] == ordered[:-1]).any():
            _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
            rows = start + firsts.argsort().argsort()[inverse]
            keys = keys[np.sort(firsts)]
        else:
            rows = np.arange(start, start + len(keys))
        self._keys[start : start + len(keys)] = keys
        self._count += len(keys)
        if not self._place(np.arange(start, start + len(keys))):
            self._rehash(len(self._slots).bit_length() - 1)
        return rows

    def _place(self, rows: Rows) -> bool:
        """Give each row a slot, or return `False` if that fails and a rehash is needed.

        In each round, all rows are written to their slots at once. The entries that they evict,
        and the rows that lost a slot to another in the same round, try their other slot in the
        next. `flagged` holds those rows, each with the flag of the slot that it is to try.
        """
        second, flagged = self._second_flag, rows.astype(np.uint64)
        row_mask, flag_and_row = second - 1, 2 * second - 1
        for _ in range(_MAX_ROUNDS):
            if len(flagged) <= _FEW:
                break
            hashes = self._hashes(self._keys.take((flagged & row_mask).view(np.int64)))
            hashes = np.where(flagged < second, hashes, hashes * self._factors[2])
            slots, entries = self._slot_numbers(hashes), hashes << self._bits | flagged
            evicted = self._slots.take(slots)
            self._slots[slots] = entries
            unplaced = np.where(self._slots.take(slots) == entries, evicted, entries)
            flagged = unplaced.take((unplaced != second).nonzero()[0]) & flag_and_row ^ second
        return all(map(self._place_one, flagged.tolist()))

    def _place_one(self, flagged: int) -> bool:
        """`_place`, for one row with the flag of the slot to try first."""
        a, b, c, bits, shift, second = self._constants
        for _ in range(_MAX_EVICTIONS):
            hashed = self._keys.item(flagged & second - 1) * a & _MASK
            hashed = (hashed ^ hashed >> 32) * (b if flagged < second else b * c) & _MASK
            evicted = self._entry_at[hashed >> shift]
            self._entry_at[hashed >> shift] = hashed << bits & _MASK | flagged
            if evicted == second:
                return True
            flagged = evicted & 2 * second - 1 ^ second
        return False
