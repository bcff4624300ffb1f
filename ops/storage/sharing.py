"""Stores an object that stands in several places of a value only once. See docs/formats.md.

Each object that could stand in another place too gets a number when its encoding is complete,
and any later place holds a reference to that number.

Invariant: objects are numbered in the order in which the decoder will complete them, since it
finds their numbers by counting.
"""

import io
import pickle
from collections.abc import Callable
from itertools import count
from typing import Any

from ops.storage import tags
from ops.storage.encoder import PICKLE_PROTOCOL, Encoder, Packed
from ops.storage.frames import FRAME

_WORTH_SHARING = 64
"""The length from which a string, or an integer in bytes, is shared. A shorter one is written
again each time, which is several times quicker than keeping track of it."""


class SharingEncoder(Encoder):
    """An `Encoder` that writes a reference for an object that it has written before."""

    def __init__(self, write: Callable[[Any], object], *, allow_pickle: bool) -> None:
        super().__init__(write, allow_pickle=allow_pickle)
        self._numbers: dict[int, int] = {}
        """The number of each object that has one, by its `id`."""
        self._objects: list[Any] = []
        """The objects by number. This keeps temporaries alive, so that no `id` is used twice."""

    def value(self, value: Any) -> None:
        if _is_small(value):
            super().value(value)
            return
        if (number := self._numbers.get(id(value))) is not None:
            self.pending.append(tags.REFERENCE)
        else:
            self.pending.append(tags.NUMBERED)
            super().value(value)
            # A value that contains itself has meanwhile got a number inside a pickle. That copy
            # is the one that its parts refer to, so the decoder is told to use it here too.
            number = self._numbers.setdefault(id(value), len(self._objects))
            self._objects.append(value)
        self._size(number)
        if len(self.pending) >= FRAME:
            self._flush()

    def _pack_strings(self, items: list[Any], lengths: list[int]) -> Packed | None:
        if max(lengths) < _WORTH_SHARING:
            return super()._pack_strings(items, lengths)
        # A packed block cannot hold references, so all its long strings must be new.
        ids = [id(item) for item in items if len(item) >= _WORTH_SHARING]
        if len(set(ids)) < len(ids) or not self._numbers.keys().isdisjoint(ids):
            return None
        if packed := super()._pack_strings(items, lengths):
            self.pending.append(tags.NUMBERED)
            self._number_all(items)
        return packed

    def _try_encode(self, *values: Any) -> bytes:
        start = len(self._objects)
        if not (data := super()._try_encode(*values)):
            # What was written before the failure is dropped, so nothing may refer to it.
            while len(self._objects) > start:
                self._numbers.pop(id(self._objects.pop()), None)
        return data

    def _pickled(self, value: Any) -> bytes:
        # Sharing works both ways. The pickle refers to numbered objects by persistent ids, and
        # the objects in its memo, which the unpickler rebuilds in the same order, get numbers.
        pickler = _ReferringPickler(file := io.BytesIO(), PICKLE_PROTOCOL)
        pickler.numbers = self._numbers
        pickler.dump(value)
        self._number_all([item for _, item in sorted(pickler.memo.copy().values())])
        return file.getvalue()

    def _number_all(self, items: list[Any]) -> None:
        self._numbers.update(zip(map(id, items), count(len(self._objects))))
        self._objects += items


class _ReferringPickler(pickle.Pickler):
    numbers: dict[int, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.numbers.get(id(value))


def _is_small(value: Any) -> bool:
    """Whether `value` is immutable, and so short that it is simply written again."""
    cls = type(value)
    if cls is str or cls is bytes:
        return len(value) < _WORTH_SHARING
    if cls is int:
        return int.bit_length(value) < 8 * _WORTH_SHARING
    return cls is float or cls is bool or value is None
