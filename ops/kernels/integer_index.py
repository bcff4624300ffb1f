"""An index of integer keys: a cuckoo hash table in numpy arrays.

A key lives in one of its two slots. So a batch is found in two vectorised rounds, with no
tail of long probes, and a removal leaves no tombstone.
"""

import os
from typing import Any

import numpy as np

from ops.kernels.arrays import HEADROOM, Array, Rows, Shape, with_room
from ops.kernels.convert import as_numbers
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
        self._key_at = self._keys.data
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
        self._repoint(rows, 0)
        self._repoint(movers, holes)
        self._keys[holes] = self._keys[movers]
        self._count -= len(rows)

    def keys(self, rows: Rows) -> Array:
        keys = self._keys.take(rows)
        return keys.view(self._dtype) if self._dtype.itemsize == 8 else keys.astype(self._dtype)

    def has_room(self, count: int) -> bool:
        count += self._count
        return count < len(self._keys) and count * _SLOTS_A_KEY <= len(self._slots)

    def _mix(self, keys: Array) -> Array:
        # One multiplication alone leaves sequential and strided ids in patterns that
        # make cuckoo hashing fail.
        mixed: Array = keys * self._factors[0]
        mixed ^= mixed >> _HALF
        mixed *= self._factors[1]
        return mixed

    def _first(self, mixed: Array) -> Array:
        return (mixed >> self._shift).view(np.int64)

    def _second(self, mixed: Array) -> Array:
        return self._first(mixed * self._factors[2])

    def _both(self, key: int) -> tuple[int, int]:
        """`_first` and `_second` of one key."""
        a, b, c, shift = self._constants
        mixed = key * a & _MASK
        mixed = (mixed ^ mixed >> 32) * b & _MASK
        return mixed >> shift, (mixed * c & _MASK) >> shift

    def _row(self, key: int) -> int:
        a, b, c, shift = self._constants  # `_both`, but the second slot is seldom needed.
        mixed = key * a & _MASK
        mixed = (mixed ^ mixed >> 32) * b & _MASK
        if (row := self._row_at[mixed >> shift]) and self._key_at[row] == key:
            return row
        row = self._row_at[(mixed * c & _MASK) >> shift]
        return row if self._key_at[row] == key else 0

    def _probe(self, keys: Array) -> Rows:
        mixed = self._mix(keys)
        rows = self._matches(self._first(mixed), keys)
        rest = (rows == 0).nonzero()[0]
        rows[rest] = self._matches(self._second(mixed.take(rest)), keys.take(rest))
        return rows

    def _matches(self, slots: Array, keys: Array) -> Rows:
        """The row in each slot if it holds that key, or else 0."""
        rows: Rows = self._slots.take(slots, mode="clip").astype(np.intp)
        rows *= self._keys.take(rows, mode="clip") == keys
        return rows

    def _repoint(self, rows: Rows, targets: Rows | int) -> None:
        mixed = self._mix(self._keys.take(rows))
        first = self._first(mixed)
        self._slots[np.where(self._slots.take(first) == rows, first, self._second(mixed))] = targets

    def _reserve(self, count: int) -> None:
        needed = self._count + count
        self._keys = with_room(self._keys, self._count + 1, needed + 1)
        self._key_at = self._keys.data
        if needed * _SLOTS_A_KEY > len(self._slots):
            self._rehash((needed * _SLOTS_A_KEY).bit_length())

    def _rehash(self, bits: int) -> None:
        """Place every key anew. Random factors, so that no choice of keys can always collide."""
        while True:
            self._slots = np.empty(1 << bits, np.int32 if bits <= 32 else np.int64)
            for piece in pieces(1 << bits, 1 << 19):  # Or one piece of keys would fault it all in.
                self._slots[piece] = 0
            self._row_at = self._slots.data
            factors = [int.from_bytes(os.urandom(8)) | 1 for _ in range(3)]
            self._constants = (*factors, 64 - bits)
            self._factors = [np.array(factor, np.uint64) for factor in factors]
            self._shift = np.array(64 - bits, np.uint64)
            if all(
                self._place(np.arange(piece.start + 1, piece.stop + 1))
                for piece in pieces(self._count, _PIECE)
            ):
                return

    def _add_one(self, key: int) -> int:
        if row := self._row(key):
            return row
        row = self._count = self._count + 1
        self._key_at[row] = key
        if not self._place_one(row, self._both(key)[0]):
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
        slots = self._first(self._mix(self._keys.take(rows)))
        for _ in range(_ROUNDS):
            if len(rows) <= _FEW:
                break
            pushed_out = self._slots.take(slots)
            self._slots[slots] = rows
            rows = np.where(self._slots.take(slots) == rows, pushed_out, rows)
            homeless = rows.nonzero()[0]
            rows = rows.take(homeless)
            mixed = self._mix(self._keys.take(rows))
            slots = self._first(mixed) + self._second(mixed) - slots.take(homeless)
        return all(map(self._place_one, rows.tolist(), slots.tolist()))

    def _place_one(self, row: int, slot: int) -> bool:
        for _ in range(_KICKS):
            row, self._row_at[slot] = self._row_at[slot], row
            if not row:
                return True
            slot = sum(self._both(self._key_at[row])) - slot
        return False
