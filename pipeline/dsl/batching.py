"""The operators that make batches, and take them apart."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ops.calls.map import Map, SizedMap
from ops.calls.steps import PairStep, Step
from ops.elements import rows, structure
from ops.elements.collate import concatenate, stack
from ops.elements.padding import Lengths, as_shapes, pad, pad_and_stack
from ops.elements.spec import Spec
from ops.operators.batch import Batch, TimedBatch, is_heavy
from ops.operators.unbatch import Rebatch, Unbatch, are_heavy
from ops.operators.window import GroupByKey
from ops.runtime.meter import Label
from ops.runtime.run import Scope
from ops.runtime.stage import Source, Stage
from pipeline.dsl import checks
from pipeline.dsl.base import Base, finite, own, reshaped
from pipeline.plan import INFINITE, UNKNOWN, declare

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

T = TypeVar("T", covariant=True)
U = TypeVar("U")

_KEEP_ROWS = {stack.__code__, pad_and_stack.__code__}


class Batching(Base[T]):
    @overload
    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        *,
        timeout: float | None = None,
        collate: None = None,
        name: str | None = None,
    ) -> Dataset[Any]: ...
    @overload
    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        *,
        timeout: float | None = None,
        collate: Callable[[list[T]], Coroutine[Any, Any, U]],
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        *,
        timeout: float | None = None,
        collate: Callable[[list[T]], U],
        name: str | None = None,
    ) -> Dataset[U]: ...
    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        *,
        timeout: float | None = None,
        collate: Callable[[list[T]], Any] | None = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Stack `batch_size` consecutive elements, leaf by leaf, into numpy arrays.

        Text, bytes and other objects get `dtype=object`. `collate` takes the list of elements
        instead: `collate=list` gives plain lists. `timeout` closes a batch that many seconds
        after its first element. An error upstream leaves the unfinished batch as it is.

        >>> [batch.tolist() for batch in Dataset.range(5).batch(2)]
        [[0, 1], [2, 3], [4]]
        """
        size = checks.integer("batch_size", batch_size, least=1)
        label = declare("batch", name)
        if timeout is not None:
            timeout = checks.seconds("timeout", timeout)
            if drop_remainder:
                raise ValueError("timeout gives short batches, which drop_remainder forbids")
        if collate is None or collate is pad_and_stack:
            step = own(collate or stack, label)
        else:
            step = Step(checks.function("collate", collate, unpack=False), "auto", label)
        first = size if drop_remainder else None
        spec = None if collate else reshaped(self._node.spec, lambda shape: (first, *shape))
        return self._batched(step, size, bool(drop_remainder), timeout, spec)

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Dataset[Any]:
        """As `batch`, but first pad each leaf at the end of each axis. See `pad_and_stack`.

        >>> [batch.tolist() for batch in Dataset.from_iterable([[1], [2, 3]]).padded_batch(2)]
        [[[1, 0], [2, 3]]]
        """
        size = checks.integer("batch_size", batch_size, least=1)
        shapes = _shapes(padded_shapes)
        collate = partial(pad_and_stack, padded_shapes=shapes, padding_values=padding_values)
        spec = _padded_spec(self._node.spec, shapes, size if drop_remainder else None)
        step = own(collate, declare("padded_batch", name))
        return self._batched(step, size, bool(drop_remainder), None, spec)

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Any],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        *,
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Make padded batches of elements of similar length.

        A length equal to a boundary goes in the upper bucket. A full bucket comes out at once,
        and at the end the unfinished ones follow in order. `pad_to_bucket_boundary` pads the
        axes of unknown length to one less than the bucket's upper boundary.

        >>> words = Dataset.from_iterable([[1], [2, 2, 2], [3, 3], [4, 4, 4, 4]])
        >>> [batch.shape for batch in words.bucket_by_sequence_length(len, [3], [2, 2])]
        [(2, 2), (2, 4)]
        """
        function = checks.function("element_length_func", element_length_func)
        bounds = [checks.integer("bucket_boundaries", bound) for bound in bucket_boundaries]
        sizes = [checks.integer("bucket_batch_sizes", size, least=1) for size in bucket_batch_sizes]
        if any(low >= high for low, high in pairwise(bounds)):
            raise ValueError(f"bucket_boundaries must increase, but are {bounds}")
        if len(sizes) != len(bounds) + 1:
            raise ValueError(
                f"{len(bounds)} bucket_boundaries make {len(bounds) + 1} buckets, but there are "
                f"{len(sizes)} bucket_batch_sizes"
            )
        label, shapes = declare("bucket_by_sequence_length", name), _shapes(padded_shapes)

        def assign(pair: tuple[int, Any]) -> tuple[int, tuple[int, Any]]:
            bucket = bisect.bisect_right(bounds, pair[0])
            if pad_to_bucket_boundary and bucket == len(bounds):
                raise ValueError(
                    f"with pad_to_bucket_boundary, the length {pair[0]} must be below the last "
                    f"of bucket_boundaries={bounds}"
                )
            return sizes[bucket], (bucket, pair[1])

        def collate(group: tuple[int, list[Any]]) -> Any:
            bucket, elements = group
            if no_padding:
                return stack(elements)
            least = bounds[bucket] - 1 if pad_to_bucket_boundary else None
            return pad(elements, shapes, padding_values, least)

        def build(scope: Scope, source: Source) -> Stage[Any]:
            lengths = Map(scope, source(scope), [PairStep(function, "auto", label)])
            assigned = Map(scope, lengths, [own(assign, label, paired=True)])
            groups = GroupByKey(scope, assigned, drop_remainder)
            return SizedMap(scope, groups, own(collate, label), lambda group: is_heavy(group[1]))

        return self._then(
            label,
            build,
            arguments={"boundaries": bounds, "sizes": sizes, "drop_remainder": drop_remainder},
            cardinality=INFINITE if self._node.cardinality == INFINITE else UNKNOWN,
            spec=_padded_spec(self._node.spec, shapes, None),
        )

    def unbatch(self, name: str | None = None) -> Dataset[Any]:
        """Give the rows of each element, as `from_tensor_slices` would.

        >>> list(Dataset.from_iterable([[1, 2], [3]]).unbatch())
        [1, 2, 3]
        """
        label, spec = declare("unbatch", name), self._node.spec
        lengths = {leaf.shape[0] for _, leaf in structure.leaves(spec) if leaf and leaf.shape}
        length = next(iter(lengths - {None}), self._node.rows)
        return self._then(
            label,
            lambda scope, source: Unbatch(scope, _with_lengths(scope, source, label)),
            cardinality=finite(self._node.cardinality, length.__mul__) if length else UNKNOWN,
            spec=reshaped(spec, lambda shape: shape[1:]),
        )

    def rebatch(
        self, batch_size: int | Sequence[int], drop_remainder: bool = False, name: str | None = None
    ) -> Dataset[Any]:
        """As `unbatch` and then `batch`, without cutting rows apart. Several sizes take turns.

        >>> [batch.tolist() for batch in Dataset.range(6).batch(2).rebatch(3)]
        [[0, 1, 2], [3, 4, 5]]
        """
        wanted: Any = batch_size if hasattr(batch_size, "__len__") else [batch_size]
        sizes = [checks.integer("batch_size", size, least=1) for size in wanted]
        if not sizes:
            raise ValueError("batch_size must hold at least one size")
        label = declare("rebatch", name)
        first = sizes[0] if drop_remainder and len(set(sizes)) == 1 else None

        def build(scope: Scope, source: Source) -> Stage[Any]:
            pieces = Rebatch(scope, _with_lengths(scope, source, label), sizes, drop_remainder)
            return SizedMap(scope, pieces, own(concatenate, label), are_heavy)

        return self._then(
            label,
            build,
            arguments={"batch_size": sizes, "drop_remainder": drop_remainder},
            cardinality=UNKNOWN,
            spec=reshaped(self._node.spec, lambda shape: (first, *shape[1:])),
        )

    def _batched(
        self, collate: Step, size: int, drop_remainder: bool, timeout: float | None, spec: Any
    ) -> Dataset[Any]:
        function = collate.function

        def build(scope: Scope, source: Source) -> Stage[Any]:
            if timeout is None:
                groups = Batch(scope, source(scope), size, drop_remainder)
            else:
                groups = TimedBatch(scope, source(scope), size, timeout)
            if function.original is list:
                return groups
            if collate.executor == "inline" and not function.is_async:
                return SizedMap(scope, groups, collate, is_heavy)
            return Map(scope, groups, [collate])

        cardinality = self._node.cardinality
        if timeout is not None and cardinality > 1:
            cardinality = UNKNOWN
        return self._then(
            collate.label,
            build,
            arguments={
                "batch_size": size,
                "drop_remainder": drop_remainder,
                "collate": None if function.original is stack else function.name,
            },
            tuning={"timeout": timeout},
            rows=size if drop_remainder and collate.function.code in _KEEP_ROWS else None,
            cardinality=finite(
                cardinality, lambda n: n // size if drop_remainder else -(-n // size)
            ),
            spec=spec,
        )


def _with_lengths(scope: Scope, source: Source, label: Label) -> Stage[Any]:
    return Map(scope, source(scope), [own(rows.count, label, PairStep)])


def _shapes(padded_shapes: Any) -> Any:
    """Check the shapes, in which a tuple of lengths is a shape rather than structure."""
    shapes = as_shapes(padded_shapes)
    for path, shape in structure.leaves(shapes, "padded_shapes"):
        for length in shape or ():
            checks.optional_integer(path, length, least=-1)
    return shapes


def _padded_spec(spec: Any, shapes: Any, first: int | None) -> Any:
    if structure.is_structure(type(spec)):
        if isinstance(spec, tuple) and isinstance(shapes, Lengths) and len(shapes) == len(spec):
            shapes = tuple([as_shapes(length) for length in shapes])
        nested = structure.alike(spec, shapes)
        return structure.rebuild(
            spec,
            [
                _padded_spec(get(spec), get(shapes) if nested else shapes, first)
                for get in (structure.getter(spec, key) for key in structure.keys(spec))
            ],
        )
    if spec is None or not isinstance(shapes, list):
        return reshaped(spec, lambda shape: (first, *shape))
    return Spec((first, *shapes), spec.dtype)
