"""The operators that group elements into batches or windows, and take batches apart."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, overload

from ops.elements.padding import Side, as_side
from ops.operators.batch import PAD_AND_STACK, STACK, Batch, PaddedBatch
from ops.operators.grouping import BucketBySequenceLength, GroupByWindow
from ops.operators.unbatch import Rebatch, Unbatch
from ops.operators.window import Window
from pipeline.dsl import checks
from pipeline.dsl.base import Base, OfElement, Result, T, U, declare
from pipeline.dsl.nesting import Inner

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


class Batching(Base[T]):
    @overload
    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        *,
        timeout: checks.Seconds | None = None,
        collate: None = None,
        name: str | None = None,
    ) -> Dataset[Any]: ...
    @overload
    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        *,
        timeout: checks.Seconds | None = None,
        collate: Callable[[list[T]], Awaitable[U]],
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        *,
        timeout: checks.Seconds | None = None,
        collate: Callable[[list[T]], Result[U]],
        name: str | None = None,
    ) -> Dataset[U]: ...
    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        *,
        timeout: checks.Seconds | None = None,
        collate: Callable[[list[T]], Any] | None = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Stack `batch_size` consecutive elements, leaf by leaf, into numpy arrays.

        PyTorch's tensors of one shape become a tensor. Text, bytes and other objects get
        `dtype=object`. So does a leaf with `None` in it, unless its other values are floats: then
        `None` is NaN. `collate` takes the list of elements instead: `collate=list` gives plain
        lists. `timeout` closes a batch that many seconds after its first element. An error
        upstream leaves the unfinished batch as it is.

        >>> [batch.tolist() for batch in Dataset.range(5).batch(2)]
        [[0, 1], [2, 3], [4]]
        """
        size = checks.integer("batch_size", batch_size, least=1)
        if timeout is not None:
            timeout = checks.seconds("timeout", timeout)
            if drop_remainder:
                raise ValueError("timeout gives short batches, which drop_remainder forbids")
        function = checks.optional_function("collate", collate, unpack=False) or STACK
        label = declare("batch", name)
        return self._then(label, Batch, size, bool(drop_remainder), function, timeout)

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
        name: str | None = None,
        *,
        side: Side = "right",
    ) -> Dataset[Any]:
        """As `batch`, but first pad each leaf along each axis, on that `side`. See `pad_and_stack`.

        >>> [batch.tolist() for batch in Dataset.from_iterable([[1], [2, 3]]).padded_batch(2)]
        [[[1, 0], [2, 3]]]
        """
        size = checks.integer("batch_size", batch_size, least=1)
        batching = size, bool(drop_remainder), PAD_AND_STACK, None
        shapes, label = checks.padded_shapes(padded_shapes), declare("padded_batch", name)
        return self._then(label, PaddedBatch, *batching, shapes, padding_values, as_side(side))

    def bucket_by_sequence_length(
        self,
        element_length_func: OfElement[T, object],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        *,
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
        side: Side = "right",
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
        shapes = checks.padded_shapes(padded_shapes)
        batching = shapes, padding_values, pad_to_bucket_boundary, no_padding, drop_remainder
        label = declare("bucket_by_sequence_length", name)
        buckets = function, bounds, sizes
        return self._then(label, BucketBySequenceLength, *buckets, *batching, as_side(side))

    @overload
    def unbatch(self: Batching[list[U]], name: str | None = None) -> Dataset[U]: ...
    @overload
    def unbatch(self, name: str | None = None) -> Dataset[Any]: ...
    def unbatch(self, name: str | None = None) -> Dataset[Any]:
        """Give the rows of each element, as `from_tensor_slices` would.

        >>> list(Dataset.from_iterable([[1, 2], [3]]).unbatch())
        [1, 2, 3]
        """
        return self._then(declare("unbatch", name), Unbatch)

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
        return self._then(declare("rebatch", name), Rebatch, sizes, drop_remainder)

    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Dataset[list[T]]:
        """Start a list of `size` every `shift` elements, taking every `stride`-th from there.

        >>> list(Dataset.range(5).window(3, shift=1, drop_remainder=True))
        [[0, 1, 2], [1, 2, 3], [2, 3, 4]]
        """
        size = checks.integer("size", size, least=1)
        step = checks.optional_integer("shift", shift, least=1) or size
        stride = checks.integer("stride", stride, least=1)
        return self._then(declare("window", name), Window, size, step, stride, drop_remainder)

    def group_by_window(
        self,
        key_func: OfElement[T, object],
        reduce_func: Callable[[Any, list[T]], Inner[U]],
        window_size: int | None = None,
        window_size_func: Callable[[Any], Any] | None = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """Gather elements by key, and give the elements of each `reduce_func(key, window)`.

        A window is a list of `window_size` elements, or of `window_size_func(key)`. At the end
        the unfinished windows follow, in the order of their keys.

        >>> sums = Dataset.range(6).group_by_window(lambda x: x % 2, lambda _, xs: [sum(xs)], 2)
        >>> list(sums)
        [2, 4, 4, 5]
        """
        if (window_size is None) == (window_size_func is None):
            raise ValueError("pass either window_size or window_size_func")
        key = checks.function("key_func", key_func)
        reduce = checks.function("reduce_func", reduce_func, unpack=False)
        size = checks.optional_integer("window_size", window_size, least=1)
        sizes = checks.optional_function("window_size_func", window_size_func, unpack=False)
        return self._then(declare("group_by_window", name), GroupByWindow, key, reduce, size, sizes)
