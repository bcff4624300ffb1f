"""Copies the views in elements that are kept for long, so that their storage can be freed.

A crop, or one token's vector from a model's output, holds on to all that it was cut from. But
copying every view would double an array whose rows are all kept, and multiply one that is seen
through a sliding window. So views are copied only until they add up to a share of their storage.
One that is viewed more than that stays, at the cost of that share.
"""

import sys
import weakref
from collections.abc import Iterable
from operator import is_
from typing import Any

import numpy as np

from ops import tensors
from ops.elements import structure

_SHARE = 0.25
_MIN_STORAGE = 4096
"""A smaller storage is not worth the time."""
_MAX_COPY = 4 * 2**20
"""A larger view stays, since copying it would hold the loop for over a millisecond."""
_MAX_DEPTH = 8


class ViewCopier:
    """Takes the chunks of one pass. `held` has values that stay alive whatever is copied."""

    def __init__(self, held: Iterable[Any]) -> None:
        self.room = 1
        """How many elements the next chunk may have, for its copies to be quick."""
        self._copied: dict[int, int] = {}
        """The bytes copied from each storage that is still alive, by its `id`."""
        self._watchers: dict[int, Any] = {}
        """A weak reference to each of those, which drops its entries before the `id` is reused."""
        self._total = 0
        for value in held:
            for _, leaf in structure.leaves(value):
                if type(leaf) is np.ndarray:
                    storage, size = _storage(leaf) or (leaf, leaf.nbytes)
                    self._copied[id(storage)] = size

    def chunk(self, elements: list[Any]) -> list[Any]:
        """The elements, with copies for their views. The first and the last speak for all."""
        before = self._total
        ends = [self._element(element) for element in elements[:: len(elements) - 1 or 1]]
        if self._total == before:
            self.room = sys.maxsize
            return elements
        elements = [ends[0], *map(self._element, elements[1:-1]), *ends[1:]]
        self.room = max(1, len(elements) * _MAX_COPY // (self._total - before))
        return elements

    def _element(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            base = _storage(value)
            return value.copy("K") if base is not None and self._pays(value, *base) else value
        if tensors.is_tensor_type(kind):
            if value.requires_grad or not tensors.is_dense(value):
                return value
            storage = value.untyped_storage()
            return tensors.compact(value) if self._pays(value, storage, storage.nbytes()) else value
        if depth == _MAX_DEPTH or not (parts := _parts(value)):
            return value
        new = [self._element(part, depth + 1) for part in parts]
        if all(map(is_, new, parts)):
            return value
        return new if kind is list else structure.rebuild(value, new)

    def _pays(self, view: Any, storage: Any, size: int) -> bool:
        """Whether to copy this view of a storage of `size` bytes. If so, it is counted."""
        key, own = id(storage), max(1, view.nbytes)
        copied = self._copied.get(key, 0) + own
        if size < _MIN_STORAGE or own > _MAX_COPY or copied > size * _SHARE:
            return False
        if key not in self._watchers:
            counts, watchers = self._copied, self._watchers
            watchers[key] = weakref.ref(storage, lambda _: (counts.pop(key), watchers.pop(key)))
        self._copied[key] = copied
        self._total += own
        return True


def _storage(array: Any) -> tuple[Any, int] | None:
    """The array or the tensor's storage that `array` is a view of, and its size."""
    base = array.base
    if type(base) is np.ndarray and tensors.is_tensor(base.base):
        base = base.base
    if tensors.is_tensor(base):
        return base.untyped_storage(), base.untyped_storage().nbytes()
    return (base, base.nbytes) if type(base) is np.ndarray else None


def _parts(value: Any) -> list[Any]:
    """The parts of a container that can be rebuilt with nothing lost."""
    kind = type(value)
    if kind is list:  # A long one is mostly of numbers or text, and its first item tells.
        first = type(value[0]) if value else int
        return [] if issubclass(first, int | float | str | bytes | np.generic) else value
    if not structure.is_structure(kind) or structure.is_other_mapping(kind):
        return []
    is_own_tuple = issubclass(kind, tuple) and kind is not tuple and not hasattr(kind, "_make")
    return [] if is_own_tuple else structure.parts(value)
