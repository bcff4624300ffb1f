"""An index of integer keys: a cuckoo hash table in numpy arrays.

A key lives in one of its two slots. So a batch is found in two vectorised rounds, with no
tail of long probes, and a removal leaves no tombstone.

Both hashes are one to one. The top bits of a hash choose the slot, and the slot's *entry* holds:

    the other bits of the hash | whether it is the second hash | the key's row

So a slot alone tells whether it holds a key, and finding one costs one cache miss, not two. The
row fits because there are more than two slots for each. An empty slot is a second entry of row 0.
"""

import os
from typing import Any

import numpy as np

from ops.elements.arrays import HEADROOM, Array, Rows, Shape, with_room
from ops.elements.convert import as_numbers
from ops.pieces import pieces

_SLOTS_A_KEY = 3  # Cuckoo hashing breaks down at two.
_FEW = 8  # Up to this many keys, Python's arithmetic beats numpy's fixed costs.
_ROUNDS = 16
_KICKS = 200
_PIECE = 16384
_MASK = 2**64 - 1
_HALF = np.array(32, np.uint64)


class IntegerIndex:
    """See `Index`. Keys of every integer type are held as the 64 bits of their value."""

    scalar: type = int
    nanoseconds = 50

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._least, self._most = np.iinfo(dtype).min, np.iinfo(dtype).max
        self._count = 0
        self._keys: Array = np.zeros(8, np.uint64)
        self._rehash(bits=5)

    def __len__(self) -> int:
        return self._count

    def parse(self, keys: Any, what: str) -> tuple[Array, Shape]:
        array = as_numbers(keys, self._dtype, what, bools=False)
        flat = array.ravel()
        return flat.view(np.uint64) if flat.itemsize == 8 else flat.astype(np.uint64), array.shape

    def plain(self, key: np.uint64) -> int:
        return int(key) if int(key) <= self._most else int(key) - 2**64

    def find(self, keys: Array) -> Rows:
        if len(keys) <= _FEW:
            return np.array([self._row(key) for key in keys.tolist()], np.intp)
        if len(keys) <= _PIECE:
            return self._probe(keys)
        return np.concatenate([self._probe(keys[piece]) for piece in pieces(len(keys), _PIECE)])

    def find_one(self, key: int) -> int:
        if not self._least <= key <= self._most:
            raise OverflowError(f"the key {key} does not fit in {self._dtype}")
        return self._row(key & _MASK)

    def add_one(self, key: int) -> int:
        self._reserve(1)
        return self.find_one(key) or self._add_one(key & _MASK)

    def add(self, keys: Array) -> Rows:
        rows = self.find(keys)
        absent = (rows == 0).nonzero()[0]
        self._reserve(max(len(absent), min(len(keys), HEADROOM)))
        if len(absent) <= _FEW:
            for position in absent.tolist():
                rows[position] = self._add_one(keys.item(position))
            return rows
        for piece in pieces(len(absent), _PIECE):
            positions = absent[piece]
            if piece.start:  # An earlier piece may have added some of these.
                rows[positions] = found = self._probe(keys[positions])
                positions = positions[found == 0]
            rows[positions] = self._append(keys[positions])
        return rows

    def remove(self, rows: Rows, holes: Rows, movers: Rows) -> None:
        self._slots[self._slots_of(rows)] = self._second
        self._slots[self._slots_of(movers)] ^= (movers ^ holes).astype(np.uint64)
        self._keys[holes] = self._keys[movers]
        self._count -= len(rows)

    def keys(self, rows: Rows) -> Array:
        keys = self._keys.take(rows)
        return keys.view(self._dtype) if self._dtype.itemsize == 8 else keys.astype(self._dtype)

    def has_room(self, count: int) -> bool:
        count += self._count
        return count < len(self._keys) and count * _SLOTS_A_KEY <= len(self._slots)

    def _hashes(self, keys: Array) -> Array:
        """The first hash of each key. The second is that times the last factor."""
        # One multiplication alone leaves sequential and strided ids in patterns that
        # make cuckoo hashing fail.
        hashes: Array = keys * self._factors[0]
        hashes ^= hashes >> _HALF
        hashes *= self._factors[1]
        return hashes

    def _slot_numbers(self, hashes: Array) -> Array:
        return (hashes >> self._shift).view(np.int64)

    def _row(self, key: int) -> int:
        """`_probe`, for one key."""
        a, b, c, bits, shift, second = self._constants
        hashed = key * a & _MASK
        hashed = (hashed ^ hashed >> 32) * b & _MASK
        if (row := self._entry_at[hashed >> shift] ^ hashed << bits & _MASK) < second:
            return row
        hashed = hashed * c & _MASK
        row = self._entry_at[hashed >> shift] ^ hashed << bits & _MASK ^ second
        return row if row < second else 0

    def _probe(self, keys: Array) -> Rows:
        hashes = self._hashes(keys)
        rows = self._unmasked(hashes)
        rest = (rows >= self._second).nonzero()[0]
        others = self._unmasked(hashes.take(rest) * self._factors[2])
        others ^= self._second
        others *= others < self._second
        rows[rest] = others
        return rows.view(np.int64)

    def _unmasked(self, hashes: Array) -> Array:
        """Each one's entry. If that is of the same hash, only its flag and its row are left."""
        entries: Array = self._slots.take(self._slot_numbers(hashes), mode="clip")
        entries ^= hashes << self._bits
        return entries

    def _slots_of(self, rows: Rows) -> Array:
        hashes = self._hashes(self._keys.take(rows))
        in_first = self._unmasked(hashes) < self._second
        return self._slot_numbers(np.where(in_first, hashes, hashes * self._factors[2]))

    def _reserve(self, count: int) -> None:
        needed = self._count + count
        self._keys = with_room(self._keys, self._count + 1, needed + 1)
        if needed * _SLOTS_A_KEY > len(self._slots):
            self._rehash((needed * _SLOTS_A_KEY).bit_length())

    def _rehash(self, bits: int) -> None:
        """Place every key anew. Random factors, so that no choice of keys can always collide."""
        while True:
            factors = [int.from_bytes(os.urandom(8)) | 1 for _ in range(3)]
            self._slots = np.empty(1 << bits, np.uint64)
            self._entry_at = self._slots.data
            self._constants = (*factors, bits, 64 - bits, 1 << bits - 1)
            *self._factors, self._bits, self._shift, self._second = [
                np.array(constant, np.uint64) for constant in self._constants
            ]
            for piece in pieces(1 << bits, 1 << 18):
                self._slots[piece] = self._second
            if all(
                self._place(np.arange(piece.start + 1, piece.stop + 1))
                for piece in pieces(self._count, _PIECE)
            ):
                return

    def _add_one(self, key: int) -> int:
        if row := self._row(key):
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
        """Give each row a slot. Whoever is pushed out of one goes to its other one."""
        second, flagged = self._second, rows.astype(np.uint64)
        row_mask, flag_and_row = second - 1, 2 * second - 1
        for _ in range(_ROUNDS):
            if len(flagged) <= _FEW:
                break
            hashes = self._hashes(self._keys.take((flagged & row_mask).view(np.int64)))
            hashes = np.where(flagged < second, hashes, hashes * self._factors[2])
            slots, entries = self._slot_numbers(hashes), hashes << self._bits | flagged
            pushed_out = self._slots.take(slots)
            self._slots[slots] = entries
            homeless = np.where(self._slots.take(slots) == entries, pushed_out, entries)
            flagged = homeless.take((homeless != second).nonzero()[0]) & flag_and_row ^ second
        return all(map(self._place_one, flagged.tolist()))

    def _place_one(self, flagged: int) -> bool:
        """`_place`, for one row with the flag of the slot to try first."""
        a, b, c, bits, shift, second = self._constants
        for _ in range(_KICKS):
            hashed = self._keys.item(flagged & second - 1) * a & _MASK
            hashed = (hashed ^ hashed >> 32) * (b if flagged < second else b * c) & _MASK
            pushed_out = self._entry_at[hashed >> shift]
            self._entry_at[hashed >> shift] = hashed << bits & _MASK | flagged
            if pushed_out == second:
                return True
            flagged = pushed_out & 2 * second - 1 ^ second
        return False
