"""What is known of a dataset before it runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ops.elements import Spec, structure
from ops.plan.ranks import Share, common_share
from ops.runtime import DETERMINISTIC, Determinism, Scope

INFINITE = -1
UNKNOWN = -2

Shape = tuple[int | None, ...]


class Properties(NamedTuple):
    """Each operator derives those of its output from those of its input."""

    cardinality: int = UNKNOWN
    spec: Any = None
    rows: int | None = None
    """The length of every element's first axis, if that is fixed, even where `spec` is not."""
    determinism: Determinism = DETERMINISTIC
    shards: tuple[int, ...] = ()
    """The index of each `shard` upstream, so that each worker draws its own random numbers."""
    splits: int = 0
    """How many there are upstream. A part that is split again must meet other hashes."""
    indexed: bool = False
    """Whether any element can be read without those before it. See `ops.plan.picking`."""
    columns: bool = False
    """Whether its rows could be given as blocks of columns. See `ops.operators.columns`."""
    share: Share | None = None
    """Where its elements stand in the whole, if `distribute` has dealt them out."""

    def numbering(self, scope: Scope) -> tuple[tuple[int, ...], int, int]:
        """What seeds each element: the shards, the first one's number, and the step to the next."""
        if self.share is None:
            return self.shards, 0, 1
        return self.share.shards, *self.share.positions(scope)

    def with_count(self, cardinality: int) -> Properties:
        """For that many of the same elements."""
        return self._replace(cardinality=cardinality)

    def recounted(self, count: Callable[[int], int]) -> Properties:
        """For `count(cardinality)` elements. What is infinite or unknown stays so."""
        return self.with_count(count(self.cardinality)) if self.cardinality >= 0 else self

    def with_spec(self, spec: Any) -> Properties:
        """For as many elements of another kind."""
        return self._replace(spec=spec, rows=None)

    def reshaped(self, change: Callable[[Shape], Shape]) -> Properties:
        """For as many elements, with `change` applied to every shape that is known."""
        return self.with_spec(reshape(self.spec, change))


def reshape(spec: Any, change: Callable[[Shape], Shape]) -> Any:
    """The spec with `change` applied to every shape that is known."""

    def reshape_leaf(leaf: Spec | None) -> Spec | None:
        return leaf if leaf is None or leaf.shape is None else Spec(change(leaf.shape), leaf.dtype)

    return structure.map_leaves(reshape_leaf, spec)


def union(parts: Sequence[Properties]) -> Properties:
    """Those of a dataset that gives all the elements of all the parts."""
    if len(parts) == 1:
        return parts[0]
    counts = [part.cardinality for part in parts]
    count = INFINITE if INFINITE in counts else UNKNOWN if UNKNOWN in counts else sum(counts)
    spec = reduce(_common_spec, [part.spec for part in parts])
    determinism = reduce(Determinism.union, {part.determinism for part in parts})
    shards = tuple([index for part in parts for index in part.shards])
    splits = sum(part.splits for part in parts)
    indexed, columns = all(part.indexed for part in parts), all(part.columns for part in parts)
    share = common_share([part.share for part in parts])
    return Properties(count, spec, None, determinism, shards, splits, indexed, columns, share)


def _common_spec(first: Any, second: Any) -> Any:
    """The narrowest spec that the elements of both fit."""
    if first is second:
        return first
    if isinstance(first, Spec) and isinstance(second, Spec):
        shape, one, other = None, first.shape, second.shape
        if one is not None and other is not None and len(one) == len(other):
            shape = [a if a == b else None for a, b in zip(one, other, strict=True)]
        return Spec(shape, first.dtype if repr(first.dtype) == repr(second.dtype) else None)
    if not (structure.is_structure(type(first)) and structure.alike(first, second)):
        return None
    getters = [structure.getter(first, key) for key in structure.keys(first)]
    return structure.rebuild(first, [_common_spec(get(first), get(second)) for get in getters])
